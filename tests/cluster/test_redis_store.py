"""`RedisStore` and `RedisMonitor` against a real server: commands, expiry, `maxmemory` and passwords."""

import socket
import traceback
from contextlib import closing
from urllib.parse import quote

import pytest
import redis

import qfleet
from qfleet.cluster.ray_runtime.redis_monitor import RedisMonitor
from qfleet.cluster.ray_runtime.redis_store import RedisServer, RedisStore, check_reachable
from qfleet.cluster.serial_runtime import SerialRuntime
from qfleet.config.run_config import SupervisionConfig
from qfleet.system.managed_process import ManagedProcess
from tests.support.requirements import require_program

REDIS_6_0_MAX_ARGUMENT_COUNTS = {
    "MULTI": 0,
    "EXEC": 0,
    "PING": 0,
    "AUTH": 2,
    "HELLO": 4,
    "SCAN": 5,
    "DEL": 1,
    "EXPIRE": 2,
    "GET": 1,
    "SET": 2,
    "GETSET": 2,
    "HGET": 2,
    "HSET": 3,
    "HDEL": 2,
    "RPUSH": 2,
    "LPOP": 1,
    "LRANGE": 3,
}
"""Commands that Redis 6.0 accepts with up to this many arguments."""


@pytest.fixture
def server():
    require_program("redis-server")
    with closing(RedisServer("127.0.0.1", "a-password")) as server:
        yield server


@pytest.fixture
def client(server):
    with redis.Redis.from_url(server.url, protocol=2) as client:
        yield client


@pytest.fixture
def monitor(server):
    with closing(RedisMonitor(server.url, None, SupervisionConfig())) as monitor:
        yield monitor


def test_store_sends_only_redis_6_0_commands(server, client):
    client.config_set("slowlog-log-slower-than", 0)
    check_reachable(server.url)
    with closing(RedisMonitor(server.url, None, SupervisionConfig())) as monitor:
        store = monitor.store
        store.put("key", b"1")
        assert (store.get_and_set("key", b"2"), store.get("key"), store.get_and_set("other", b"3")) == (
            b"1",
            b"2",
            None,
        )
        store.delete("key")
        for value in b"a", b"b":
            store.push("queue", value)
        assert (store.get("key"), store.pop_all("queue"), store.pop_all("queue")) == (None, [b"a", b"b"], [])
        store.push("queue", b"c")
        assert monitor.check_health(1.0) is None
    commands = [entry["command"].decode().upper().split() for entry in client.slowlog_get(128)]
    commands = [argv for argv in commands if argv[0] != "CONFIG" and argv[:2] != ["CLIENT", "SETINFO"]]
    assert len(commands) > 10
    assert [argv for argv in commands if len(argv) > REDIS_6_0_MAX_ARGUMENT_COUNTS.get(argv[0], -1) + 1] == []
    assert client.keys() == []


@pytest.mark.parametrize("method", ["put", "get_and_set", "push"])
def test_store_keys_have_a_ttl(server, client, method):
    getattr(RedisStore(server.url, "qfleet/run/"), method)("key", b"value")
    (key,) = client.keys()
    assert 0 < client.ttl(key) <= 3600


def test_health_check_renews_ttl(client, monitor):
    monitor.store.put("key", b"value")
    (key,) = client.keys()
    client.expire(key, 5)
    monitor.check_health(1.0)
    assert client.ttl(key) > 3000


def test_maxmemory_error_names_redis_and_gives_a_hint(server, client, monitor):
    client.config_set("maxmemory", 1)
    for write in monitor.store.put, monitor.store.get_and_set, monitor.store.push:
        with pytest.raises(qfleet.RunError, match=r"Redis has reached maxmemory.*omit redis=") as raised:
            write("key", b"value")
        assert raised.type is qfleet.RunError  # A RecoverableError would restart the learner.
    with pytest.raises(qfleet.ConfigError, match="Redis has reached maxmemory"):
        check_reachable(server.url)


def test_monitor_raises_on_repeated_eviction(client, monitor):
    client.config_set("maxmemory-policy", "volatile-lru")
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 2**20)

    def write_until_evicted():
        for _ in range(10):
            for index in range(64):
                monitor.store.put(f"weights/{index}", bytes(2**15))
            monitor.check_health(1.0)

    with pytest.raises(qfleet.RunError, match=r"Redis .*maxmemory"):
        write_until_evicted()


def format_connection_error(url):
    with pytest.raises(qfleet.ConfigError) as raised:
        check_reachable(url)
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "template",
    [
        *(f"redis://:XQX{character}ZQZ@{{}}" for character in "/#?[@ ℀"),
        "redis://{}?password=XQX&ZQZ=1",
        "redis://{}?password=XQX&db=ZQZ",
    ],
)
def test_connection_error_contains_no_part_of_the_password(server, template):
    text = format_connection_error(template.format(server.url.rpartition("@")[2]))
    assert ("XQX" in text, "ZQZ" in text) == (False, False)


def test_connection_error_omits_password_echoed_by_server():
    require_program("redis-server")
    with socket.create_server(("127.0.0.1", 0)) as free_port_socket:
        host, port = free_port_socket.getsockname()
    config_text = f'bind {host}\nport {port}\nsave ""\nrename-command AUTH ""\nrename-command HELLO ""\n'
    process = ManagedProcess(["redis-server", "-"], stdin_text=config_text)
    try:
        process.wait_for_port(host, port, 30)
        text = format_connection_error(f"redis://:{quote('XQX/ ' * 40, safe='')}@{host}:{port}")
    finally:
        process.terminate()
        process.wait()
    assert ("unknown command" in text, "XQX" in text) == (True, False)


def test_run_failure_cause_is_redacted(tmp_path, monkeypatch):
    def raise_with_password(self, plan, *arguments):
        raise OSError(f"rejected {plan.config.redis.split(':')[2].split('@')[0]}")

    monkeypatch.setattr(SerialRuntime, "run", raise_with_password)
    overrides = "env=matrix/3x3", "runtime=serial", "redis=redis://:XQX-password@127.0.0.1"
    with pytest.raises(qfleet.RunError, match="rejected") as raised:
        qfleet.train(*overrides, out=tmp_path, progress=False)
    assert "XQX" not in "".join(traceback.format_exception(raised.value))
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"XQX" in path.read_bytes()] == []
