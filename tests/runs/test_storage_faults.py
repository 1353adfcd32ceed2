"""Missing, unreadable and corrupt files, moved run directories, and credentials in a run's output."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest

import qfleet
from qfleet.cluster.driver import record_failure
from qfleet.messaging import events
from qfleet.runs.logger import RunLogger
from qfleet.system.storage import LocalStorage, StorageError, open_storage
from tests.runs.file_faults import inject_io_error, read_files
from tests.support.cli import SMALL_RUN_OVERRIDES

SERIAL_OVERRIDES = [
    *SMALL_RUN_OVERRIDES,
    "runtime=serial",
    "env=matrix/3x3",
    "steps=200",
    "checkpoint.interval_s=0.001",
]


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("original")
    qfleet.train(*SERIAL_OVERRIDES, "stop_at=60", out=out, progress=False)
    qfleet.resume(out, "stop_at=100", "checkpoint.interval_s=1000", progress=False)
    return out


@pytest.fixture
def out(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "run")


@pytest.mark.parametrize(
    ("owner", "function_name", "pattern"),
    [
        (Path, "read_bytes", "*/checkpoints/2-*.jsonl"),
        (Path, "read_bytes", "*/checkpoints/2-*.safetensors"),
        (Path, "read_bytes", "*/checkpoints/2-*.episodes"),
        (Path, "read_bytes", "*/summary.json"),
        (os, "stat", "*/checkpoints/2-*.safetensors"),
    ],
)
def test_unreadable_file_stops_a_resume_and_discards_nothing(out, owner, function_name, pattern):
    expected = read_files(out)
    with (
        inject_io_error(owner, function_name, pattern),
        pytest.raises((qfleet.ConfigError, qfleet.RunError), match="Input/output error"),
    ):
        qfleet.resume(out, "stop_at=120", progress=False)
    assert read_files(out) == expected


def test_transient_read_error_is_retried(out, capsys):
    with inject_io_error(Path, "read_bytes", "*/checkpoints/2-*.safetensors", count=1):
        qfleet.resume(out, "stop_at=120", progress=False)
    assert "corrupt" not in capsys.readouterr().err


def test_listing_of_unreadable_directory_raises(out):
    storage = LocalStorage(out)
    with inject_io_error(os, "scandir", "*/checkpoints"):
        for list_files in (
            lambda: storage.list_files("checkpoints"),
            lambda: storage.find_files(["summary.json"]),
        ):
            with pytest.raises(StorageError, match="Input/output error"):
                list_files()


def test_unreadable_summary_of_a_finished_run_is_not_overwritten(out):
    config = qfleet.load_config(*SERIAL_OVERRIDES, out=out)
    with inject_io_error(Path, "read_bytes", "*/summary.json"), suppress(StorageError):
        record_failure(config, "Its node failed.")
    assert qfleet.status(out)["status"] == "finished"


def test_worker_does_not_recreate_a_removed_run_directory(tmp_path):
    with pytest.raises(StorageError, match="moved or deleted"):
        open_storage(tmp_path / "run").write("checkpoints/1-1-0.episodes", [b""])
    assert list(tmp_path.iterdir()) == []


def test_moved_run_fails_and_resumes_from_its_new_path(tmp_path):
    def move_after_checkpoint(logger, event):
        if isinstance(event, events.CheckpointStartedEvent) and not moved_path.exists():
            logger._writer.flush()
            if logger._writer.checkpoints.latest:
                out.rename(moved_path)
        handle_event(logger, event)

    out, moved_path, handle_event = tmp_path / "run", tmp_path / "moved", RunLogger.handle_event
    with (
        patch.object(RunLogger, "handle_event", move_after_checkpoint),
        pytest.raises(qfleet.RunError, match="was moved or deleted"),
    ):
        qfleet.train(*SERIAL_OVERRIDES, "steps=1000", out=out, progress=False)
    assert not out.exists()
    assert qfleet.status(moved_path)["status"] == "interrupted"
    assert qfleet.resume(moved_path, "checkpoint.interval_s=60", progress=False)["status"] == "finished"


def test_credentials_are_redacted_in_notices_log_and_summary(tmp_path, capsys):
    def log_and_fail(logger, event):
        handle_event(logger, events.LogEvent("Login with hunter2-password was refused."))
        handle_event(logger, events.EnvRestartEvent(0, "Traceback: connect('hunter2-password')", False))
        raise qfleet.RunError("Cannot reach https://user:other-password@host with hunter2-password.")

    handle_event = RunLogger.handle_event
    with patch.object(RunLogger, "handle_event", log_and_fail), pytest.raises(qfleet.RunError):
        qfleet.train(
            *SERIAL_OVERRIDES, "redis=redis://:hunter2-password@127.0.0.1", out=tmp_path, progress=False
        )
    reason = json.loads((tmp_path / "summary.json").read_text())["reason"]
    for text in capsys.readouterr().err, (tmp_path / "log.txt").read_text(), reason:
        assert ("-password" in text, "***" in text) == (False, True)
