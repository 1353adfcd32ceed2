"""End-to-end runs with real Ray, gRPC and Redis, through the command line."""

import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import urllib.request
from contextlib import closing, suppress

import psutil
import pytest
import redis

import qfleet
from qfleet.cluster.ray_runtime.redis_store import RedisServer
from tests.support.cli import (
    CLI_COMMAND,
    SMALL_RUN_OVERRIDES,
    assert_schedule_invariants,
    find_marked_processes,
    read_metrics,
    run_cli,
    run_training,
    start_training,
    wait_for_pid,
)
from tests.support.faulty_env import FAULTY_ENV, read_leftover_resources
from tests.support.processes import has_exited, wait_until
from tests.support.requirements import require_module, require_program

SCHEDULE_OVERRIDES = [*SMALL_RUN_OVERRIDES, "steps=2500", "eval.interval=400", "log_interval=1"]


def test_five_actors_and_three_shards_follow_schedule_with_external_redis(tmp_path):
    require_program("redis-server")
    with (
        closing(RedisServer("127.0.0.1", "a-password")) as server,
        redis.Redis.from_url(server.url) as client,
    ):
        client.set("unrelated", "key")
        run_training(
            tmp_path,
            *SCHEDULE_OVERRIDES,
            "actors.count=5",
            "actors.envs=3",
            "replay.shards=3",
            f"redis={server.url}",
        )
        assert client.info("commandstats")["cmdstat_hset"]["calls"] > 50
        assert client.keys() == [b"unrelated"]
    assert_schedule_invariants(tmp_path)
    assert max(row["policy_lag"] for row in read_metrics(tmp_path)[0]) > 0
    assert not any(b"a-password" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_run_without_redis_follows_schedule_and_prints_notice(tmp_path):
    result = run_training(tmp_path / "run", *SCHEDULE_OVERRIDES, env={"PATH": str(tmp_path)})
    assert "no redis-server" in result.stderr
    assert_schedule_invariants(tmp_path / "run")


def test_gvr_collects_greedy_and_superior_episodes_from_several_actors_and_shards(tmp_path):
    local_optimum = "env=matrix/3x3", "learner.start_action=2", "actors.epsilon_start=0.2", "stop_at=3000"
    run_training(tmp_path, *local_optimum, "algo=gvr", "actors.count=2", "replay.shards=2")
    summary, (rows, evaluations) = qfleet.status(tmp_path), read_metrics(tmp_path)
    assert (evaluations[0]["test_return_mean"], evaluations[-1]["test_return_mean"]) == (6, 8)
    assert summary["updates"] == (summary["episodes"] - 32) // 8 + 1
    assert summary["env_steps"] == summary["episodes"] + evaluations[-1]["greedy_steps"] == 3000
    assert evaluations[-1]["greedy_steps"] == pytest.approx(summary["episodes"] / 5, abs=10)
    assert max(row.get("superior_episodes", 0) for row in rows) > 0


def test_run_connects_only_to_loopback(tmp_path):
    require_program("strace")
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace, "-e", "trace=connect,bind,sendto,sendmmsg"]
    fresh_home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": ""}
    run_training(tmp_path / "run", *SMALL_RUN_OVERRIDES, "steps=300", env=fresh_home, prefix=strace)
    calls = re.findall(r'(\w+)\(.*port=htons\((\d+)\).*?"([\d.:a-f]+)"', trace.read_text())
    assert len(calls) > 20
    # A bind that only finds a free port does not listen. The Ctrl-C test checks the listening sockets.
    assert {call for call in calls if call[0] != "bind" and not is_loopback(call[2])} == set()


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def query_prometheus(port, query):
    with (
        suppress(OSError),
        urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/query?query={query}") as response,
    ):
        return {
            sample["metric"]["slot"]: float(sample["value"][1])
            for sample in json.load(response)["data"]["result"]
        }
    return {}


def assert_prometheus_scrapes_every_process(directory, out):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    job = {
        "job_name": "qfleet",
        "scrape_interval": "1s",
        "file_sd_configs": [{"files": [f"{out}/prometheus.json"]}],
    }
    (directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    expected = {
        "qfleet_actor_steps_total": {"actor-0", "actor-1"},
        "qfleet_shard_bytes": {"shard-0", "shard-1"},
        "qfleet_learner_updates_total": {"learner-0"},
        "qfleet_run_loss": {"driver"},
    }
    with subprocess.Popen(["prometheus", *flags], cwd=directory, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(
                lambda: all(
                    query_prometheus(port, f"{name}>0").keys() == slots for name, slots in expected.items()
                ),
                90,
            )
        finally:
            server.terminate()


def test_football_run_uses_redis_is_scraped_and_stops_cleanly_on_ctrl_c(tmp_path):
    require_module("gfootball", "make grf")
    require_program("redis-server")
    require_program("prometheus")
    out = tmp_path / "run"
    overrides = ["env=grf/academy_3_vs_1_with_keeper", "actors.count=2", "replay.shards=2", "actors.envs=2"]
    size_overrides = [
        "learner.batch_size=4",
        "learner.episodes_per_update=2",
        "eval.episodes=2",
        "log_interval=100",
    ]
    with start_training(out, *overrides, *size_overrides, env={"QFLEET_TEST_MARK": str(tmp_path)}) as driver:
        status = json.loads(run_cli("status", out, "--json").stdout)
        roles = sorted(process["role"] for process in status["processes"])
        assert (status["status"], roles) == (
            "running",
            ["actor", "actor", "learner", "redis", "shard", "shard"],
        )
        assert status["versions"]["gfootball"] == "2.10.2"

        processes_by_role = {
            process["role"]: psutil.Process(process["pid"]) for process in status["processes"]
        }
        all_processes = {
            *find_marked_processes(tmp_path),
            *processes_by_role.values(),
            *psutil.Process(driver.pid).children(True),
        }
        listeners = [
            connection.laddr
            for process in all_processes
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert len(listeners) > 10
        assert [address for address in listeners if not is_loopback(address.ip)] == []
        assert processes_by_role["redis"].name() == "redis-server"
        with pytest.raises(redis.AuthenticationError):
            redis.Redis(*processes_by_role["redis"].net_connections()[0].laddr).ping()
        assert_prometheus_scrapes_every_process(tmp_path, out)

        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(60) == 130
        assert "Traceback" not in driver.stdout.read()
    assert [process for process in all_processes if not has_exited(process.pid)] == []
    summary = qfleet.status(out)
    assert (summary["status"], summary["updates"]) == ("interrupted", (summary["episodes"] - 4) // 2 + 1)
    assert (out / "checkpoints" / "final.safetensors").exists()


def test_always_failing_environment_fails_run_with_traceback(tmp_path):
    result = run_cli("train", f"env={FAULTY_ENV}", "env_args.fault=raise", "actors.envs=2", f"out={tmp_path}")
    assert result.returncode == 1
    assert re.search(r"faulty_env\.py.*the simulator broke", result.stderr, re.DOTALL)
    assert qfleet.status(tmp_path)["status"] == "failed"


def test_killed_actor_or_driver_leaks_no_process_or_directory(tmp_path):
    out, overrides = (
        tmp_path / "run",
        [*SMALL_RUN_OVERRIDES, f"env={FAULTY_ENV}", f"env_args.leak_directory={tmp_path}", "actors.envs=2"],
    )

    def wait_for_cleanup(listed_pids):
        pids, directories = leftovers
        assert len(directories) >= 2
        wait_until(
            lambda: (
                all(map(has_exited, [*pids, *listed_pids])) and not any(path.exists() for path in directories)
            )
        )

    with start_training(out, *overrides, "steps=1G") as driver:
        leftovers, actor_pid = read_leftover_resources(tmp_path), wait_for_pid(out, "actor")
        os.kill(actor_pid, signal.SIGKILL)
        wait_for_cleanup([actor_pid])
        wait_until(lambda: len(read_leftover_resources(tmp_path)[1]) >= len(leftovers[1]) + 2, timeout_s=60)
        leftovers, listed_pids = (
            read_leftover_resources(tmp_path),
            [process["pid"] for process in qfleet.status(out)["processes"]],
        )
        ray_pids = [process.pid for process in psutil.Process(driver.pid).children(recursive=True)]
        driver.kill()
    wait_for_cleanup(listed_pids)
    wait_until(lambda: all(map(has_exited, ray_pids)), timeout_s=120)  # Ray's two agents exit after a minute.


def test_sigterm_during_ray_startup_stops_cleanly(tmp_path):
    with subprocess.Popen([*CLI_COMMAND, "train", f"out={tmp_path}"]) as driver:
        wait_until(
            lambda: any(child.name() == "gcs_server" for child in psutil.Process(driver.pid).children())
        )
        driver.terminate()
        assert driver.wait(120) == 130
    assert qfleet.status(tmp_path)["reason"] == "Stopped by SIGTERM."
