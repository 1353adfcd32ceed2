"""The listeners of a real run reject calls without its secret, and no output contains the secret."""

import os
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
import redis

import qfleet
from tests.support.cli import SMALL_RUN_OVERRIDES, find_marked_processes, start_training, wait_for_pid
from tests.support.processes import wait_until
from tests.support.requirements import require_program

SECRET = "5ec7e7" * 10
DRIVER_SCRIPT = """
import secrets, sys, qfleet.cli
token_hex = secrets.token_hex
in_supervisor = lambda: sys._getframe(2).f_globals["__name__"] == "qfleet.cluster.ray_runtime.supervisor"
secrets.token_hex = lambda size=None: "5ec7e7" * 10 if size == 32 and in_supervisor() else token_hex(size)
qfleet.cli.main()
"""
GRPC_METHODS = [
    "/qfleet.Replay/FindMissing",
    "/ray.rpc.NodeManagerService/GetSystemConfig",
    "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo",
    "/ray.rpc.CoreWorkerService/GetCoreWorkerStats",
    "/ray.rpc.ObjectManagerService/Pull",
    "/ray.rpc.ReporterService/HealthCheck",
]


def get_grpc_status_codes(address, credential):
    metadata = (
        [("qfleet-secret", credential), ("authorization", f"Bearer {credential}")] if credential else []
    )
    with grpc.insecure_channel(address) as channel:
        return {channel.unary_unary(method).future(b"", 5, metadata).code() for method in GRPC_METHODS}


def get_http_response(host, port, path, credential):
    with socket.create_connection((host, port), timeout=5) as connection, suppress(OSError):
        token = f"Authorization: Bearer {credential}\r\n" if credential else ""
        connection.sendall(f"GET {path} HTTP/1.0\r\n{token}\r\n".encode())
        return connection.makefile("rb").read()
    return b""


def classify_listener(process, host, port, credential):
    """Return `rejected`, `metrics` for a Prometheus endpoint, or a description of any other response."""
    if process.name() == "redis-server":
        try:
            redis.Redis(host, port, password=credential, retry=None).ping()
        except redis.AuthenticationError:
            return "rejected"
        return "accepted"
    status_codes = get_grpc_status_codes(f"{host}:{port}", credential)
    if status_codes - {grpc.StatusCode.UNIMPLEMENTED} == {grpc.StatusCode.UNAUTHENTICATED}:
        return "rejected"
    response = get_http_response(host, port, "/metrics", credential)
    if b"process_cpu_seconds_total" in response and b"ray_" not in response:
        assert SECRET.encode() not in response
        return "metrics"
    return (
        "rejected"
        if response[9:12] in (b"401", b"403")
        else f"{process.name()}: {status_codes} {response[:80]}"
    )


def test_listeners_except_metrics_require_secret_and_secret_is_not_leaked(tmp_path):
    require_program("redis-server")
    out = tmp_path / "run"
    with tempfile.TemporaryDirectory() as ray_directory:
        env = {"QFLEET_TEST_MARK": str(tmp_path), "RAY_TMPDIR": ray_directory}
        with start_training(
            out,
            *SMALL_RUN_OVERRIDES,
            "steps=1G",
            "env_args.step_delay=0.01",
            env=env,
            program=[sys.executable, "-c", DRIVER_SCRIPT],
        ) as driver:
            for role in "shard", "redis":  # Error messages are the likeliest leak of a secret.
                os.kill(wait_for_pid(out, role), 9)
                wait_until(
                    lambda role=role: (
                        (out / "log.txt").exists() and role in (out / "log.txt").read_text().lower()
                    )
                )
            steps = qfleet.status(out)["env_steps"]
            wait_until(
                lambda: (
                    len(qfleet.status(out)["processes"]) == 4
                    and qfleet.status(out)["env_steps"] > steps + 500
                ),
                90,
            )
            server = psutil.Process(wait_for_pid(out, "redis"))
            all_processes = {
                *find_marked_processes(tmp_path),
                server,
                *psutil.Process(driver.pid).children(True),
            }
            listeners = {
                connection.laddr: process
                for process in all_processes
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
            for credential in None, "wrong-secret":
                outcomes = [
                    classify_listener(process, ip.removeprefix("::ffff:"), port, credential)
                    for (ip, port), process in listeners.items()
                ]
                assert (set(outcomes), outcomes.count("metrics")) == ({"rejected", "metrics"}, 4)
            assert redis.Redis(*server.net_connections()[0].laddr, password=SECRET).ping()
            assert not any(SECRET in str([process.cmdline(), process.environ()]) for process in all_processes)
            driver.terminate()
            assert SECRET not in driver.stdout.read()
        files = [
            path
            for directory in (out, Path(ray_directory))
            for path in directory.rglob("*")
            if path.is_file()
        ]
        assert len(files) > 30
        assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
