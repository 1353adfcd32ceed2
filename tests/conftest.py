"""Fixtures shared by several test packages."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.processes import wait_until


@pytest.fixture(autouse=True, scope="session")
def isolate_trust_record(tmp_path_factory):
    """Keep the record of trusted code out of the developer's home directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def make_harness(tmp_path):
    """Yield a function that builds a TrainingHarness from config overrides."""
    # Imported here because the learner's tests also run where gRPC is not installed.
    from tests.support.training_harness import TrainingHarness

    with ExitStack() as exit_stack:
        yield lambda *overrides: TrainingHarness(exit_stack, tmp_path, *overrides)


@pytest.fixture
def bucket(monkeypatch):
    """Yield the S3 bucket `runs` in a moto server on loopback."""
    import boto3

    with socket.create_server(("127.0.0.1", 0)) as reserved_socket:
        port = reserved_socket.getsockname()[1]
    variables = {
        "ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "ACCESS_KEY_ID": "id",
        "SECRET_ACCESS_KEY": "key",
    }
    for name, value in (variables | {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    argv = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_listening)
            yield boto3.resource("s3").create_bucket(Bucket="runs")
        finally:
            server.terminate()
