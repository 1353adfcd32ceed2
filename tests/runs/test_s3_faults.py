"""S3 outages, concurrent overwrites and upload traffic, through a proxy in front of moto's server."""

import json
import secrets
import time
from contextlib import closing, suppress
from unittest.mock import patch

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qfleet
from qfleet.runs.directory import RunDirectory
from qfleet.runs.metrics_writer import MetricsWriter
from qfleet.runs.staging import StagingDirectory
from qfleet.system.signals import StopSignal
from qfleet.system.storage import LocalStorage, MissingFileError, StorageError, open_storage
from tests.support.cli import SMALL_RUN_OVERRIDES
from tests.support.s3_proxy import S3Proxy

SERIAL_OVERRIDES = [*SMALL_RUN_OVERRIDES, "runtime=serial", "env=matrix/3x3", "steps=20"]


@pytest.fixture(scope="module")
def moto_url():
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    credentials = {"aws_access_key_id": "id", "aws_secret_access_key": "key", "region_name": "us-east-1"}
    with patch.dict("os.environ", AWS_EC2_METADATA_DISABLED="true"):
        boto3.client("s3", endpoint_url=url, **credentials).create_bucket(Bucket="runs")
        yield url
    server.stop()


@pytest.fixture
def proxy(moto_url, monkeypatch):
    with closing(S3Proxy(moto_url)) as proxy:
        variables = {"ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "key", "DEFAULT_REGION": "us-east-1"}
        for name, value in (variables | {"ENDPOINT_URL": proxy.url}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        yield proxy


@pytest.fixture
def out():
    return f"s3://runs/{secrets.token_hex(4)}"


@pytest.fixture
def set_outage_timeout(monkeypatch):
    from qfleet.system import outage

    monkeypatch.setattr(outage, "OUTAGE_TRACKER", outage.OutageTracker())
    monkeypatch.setattr(outage, "RETRY_INTERVAL_S", 0.01)
    return lambda timeout_s: monkeypatch.setattr(outage, "OUTAGE_TIMEOUT_S", timeout_s)


def fail_requests(proxy, methods, status, count):
    """Fail the next `count` requests of `methods`. The AWS SDK makes up to two for each call."""
    statuses = iter([status] * count)
    proxy.intercept = lambda method, path: next(statuses, None) if method in methods else None


@pytest.mark.parametrize(("method", "status"), [("HEAD", 503), ("GET", 502), ("PUT", 500)])
def test_5xx_response_is_retried_with_one_notice(proxy, out, method, status):
    storage, notices = open_storage(out), []
    storage.on_outage = notices.append
    deadline_s = time.monotonic() + 8
    proxy.intercept = lambda name, path: (
        name == method and not notices and time.monotonic() < deadline_s and status
    )
    storage.write("file", [b"contents"])
    assert storage.read("file", 100) == b"contents"
    assert [f"{out} is unavailable" in notice for notice in notices] == [True]


def test_403_response_is_neither_retried_nor_treated_as_missing(proxy, out):
    fail_requests(proxy, ["HEAD"], 403, count=1)
    with pytest.raises(StorageError, match="ACCESS_DENIED"):
        open_storage(out).read("file", 100)


def test_calls_share_one_outage_timeout(proxy, out, set_outage_timeout):
    set_outage_timeout(0.5)
    storage, other_storage, requests = open_storage(out), open_storage(f"{out}/other"), []
    proxy.intercept = lambda method, path: requests.append(path) or 503
    with pytest.raises(StorageError, match=r"unavailable for 0\.5 s"):
        storage.exists("file")
    request_count = len(requests)
    for call in storage.list_files, storage.delete, other_storage.exists:
        with pytest.raises(StorageError, match=r"unavailable for 0\.5 s"):
            call("file")
    assert len(requests) == request_count


def test_successful_reads_do_not_extend_write_outage_timeout(set_outage_timeout):
    from qfleet.system.outage import OutageTracker

    outage = OutageTracker()
    with patch("time.monotonic", side_effect=[0, 70, 121]):
        for _ in range(2):
            outage.record_failure("write", OSError())
            outage.record_success("read")
        with pytest.raises(OSError, match="unavailable for 120 s"):
            outage.record_failure("write", OSError())


def test_run_survives_an_outage_and_logs_it(proxy, out, capsys):
    def start_outage(stop):
        if next(is_first_call, False):
            fail_requests(proxy, ["HEAD"], 503, count=3)

    is_first_call = iter([True])
    with patch.object(StopSignal, "reason", property(start_outage)):
        assert qfleet.train(*SERIAL_OVERRIDES, out=out, progress=False)["status"] == "finished"
    assert "is unavailable; retrying" in capsys.readouterr().err
    assert b"is unavailable; retrying" in open_storage(out).read("log.txt", 10**6)


@pytest.mark.parametrize("new_contents", [b"a longer object", b"a", b"", None])
def test_overwrite_between_head_and_get_does_not_truncate(proxy, out, new_contents):
    def overwrite_once(method, path):
        if method == "GET":
            proxy.intercept = lambda method, path: None
            other_storage.delete("file") if new_contents is None else other_storage.write(
                "file", [new_contents]
            )

    storage, other_storage, contents = open_storage(out), open_storage(out), None
    storage.write("file", [b"first"])
    proxy.intercept = overwrite_once
    with suppress(MissingFileError):
        contents = storage.read("file", 100)
    assert contents == new_contents


def make_row(step, value=0.5):
    return {"env_steps": step, **{f"metric_{index}": value for index in range(20)}}


def append_and_upload(staging, writer, rows, rows_per_upload):
    for index, row in enumerate(rows, 1):
        writer.write_row(row)
        with (staging.path / "log.txt").open("a") as log:
            print(row, file=log)
        if index % rows_per_upload == 0:
            staging.sync()


def test_upload_traffic_is_near_linear(proxy, out, tmp_path):
    rows, storage = [make_row(step) for step in range(800)], open_storage(out)
    with closing(StagingDirectory(storage)) as staging, closing(MetricsWriter(staging, 0, 1, 0.0)) as writer:
        append_and_upload(staging, writer, rows, rows_per_upload=50)
        for name in "metrics.jsonl", "log.txt", "tfevents":
            size = sum(path.stat().st_size for path in staging.path.rglob(f"*{name}*"))
            assert sum(count for path, count in proxy.uploaded_bytes.items() if name in path) < 5 * size
    for name in storage.list_files("tensorboard"):
        LocalStorage(tmp_path).write(name, [storage.read(name, 10**7)], is_durable=False)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("metric_0")] == list(range(800))


def test_chunks_survive_kill_and_rollback_and_merge_on_final_sync(proxy, out, tmp_path):
    rows, storage = [make_row(step) for step in range(350)], open_storage(out)
    with closing(StagingDirectory(storage)) as staging, closing(MetricsWriter(staging, 0, 1, 0.0)) as writer:
        append_and_upload(staging, writer, rows, rows_per_upload=50)
        log = (staging.path / "log.txt").read_bytes()
    assert storage.list_files("chunks")
    assert RunDirectory(out).read_metrics() == rows

    local_storage = LocalStorage(tmp_path)
    for name in "metrics.jsonl", "log.txt", *storage.list_files("chunks"):
        local_storage.write(name, [storage.read(name, 10**7)], is_durable=False)
    assert RunDirectory(tmp_path).read_metrics() == rows
    StagingDirectory(local_storage).merge_local_chunks()
    assert (local_storage.list_files("chunks"), local_storage.read("log.txt", 10**7)) == ([], log)

    new_rows = [make_row(step, value=0.7) for step in range(310, 410)]
    with (
        closing(StagingDirectory(storage)) as staging,
        closing(MetricsWriter(staging, 310, 2, 0.0)) as writer,
    ):
        append_and_upload(staging, writer, new_rows, rows_per_upload=50)
        assert RunDirectory(out).read_metrics() == rows[:310] + new_rows
        staging.sync(is_final=True)
    assert list(map(json.loads, storage.read("metrics.jsonl", 10**7).splitlines())) == rows[:310] + new_rows
    assert storage.read("log.txt", 10**7).startswith(log)
    assert storage.list_files("chunks") == []
