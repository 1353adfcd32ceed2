"""W&B's curve equals metrics.jsonl, with the real client and a mock server."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from functools import partial
from unittest.mock import patch

import pytest

import qfleet
from qfleet.core.errors import RecoverableError
from qfleet.messaging import events
from qfleet.runs.directory import RunDirectory
from qfleet.runs.logger import RunLogger
from qfleet.system.signals import StopSignal
from tests.support.cli import REPOSITORY_ROOT, SMALL_RUN_OVERRIDES
from tests.support.wandb_server import WandbServer

SERIAL_OVERRIDES = [
    *SMALL_RUN_OVERRIDES,
    "runtime=serial",
    "env=matrix/3x3",
    "steps=120",
    "log_interval=5",
    "wandb.project=p",
]


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wandb")
    with closing(WandbServer()) as server, pytest.MonkeyPatch.context() as monkeypatch:
        variables = {
            "BASE_URL": server.url,
            "API_KEY": "0" * 40,
            "ERROR_REPORTING": "false",
            "MODE": "online",
        }
        variables |= dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(directory))
        for name, value in (variables | {"X_DISABLE_STATS": "true", "DISABLE_GIT": "true"}).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setattr("qfleet.runs.wandb_writer.get_cache_directory", lambda: directory)
        yield server
        import wandb

        wandb.teardown()


@pytest.fixture
def runs(module_server):
    module_server.runs.clear()
    return module_server.runs


def train_and_read_rows(out, *overrides):
    qfleet.train(*SERIAL_OVERRIDES, *overrides, out=out, progress=False)
    return RunDirectory(out).read_metrics()


def train_until_signal(out):
    def get_stop_reason(stop_signal):
        return "SIGTERM" if (out / "metrics.jsonl").read_text().count("\n") >= 5 else None

    with patch.object(StopSignal, "reason", property(get_stop_reason)):
        train_and_read_rows(out)
    assert qfleet.status(out)["status"] == "interrupted"


def resume_and_read_rows(out, *overrides):
    qfleet.resume(out, *overrides, progress=False)
    return RunDirectory(out).read_metrics()


def get_curves(runs):
    return [run.rows for run in runs.values() if "superseded" not in run.tags]


def raise_after_uncommitted_rows(error):
    """Raise `error` once, at the second new row of the metrics."""

    def handle_event_or_raise(logger, event):
        nonlocal remaining_row_count
        handle_event(logger, event)
        remaining_row_count -= isinstance(event, events.MetricsEvent)
        if remaining_row_count == 0:
            remaining_row_count = -1
            raise error

    handle_event, remaining_row_count = RunLogger.handle_event, 2
    return patch.object(RunLogger, "handle_event", handle_event_or_raise)


def test_later_stop_at_leaves_one_current_curve(runs, tmp_path):
    train_and_read_rows(tmp_path, "stop_at=22")
    rows = resume_and_read_rows(tmp_path, "stop_at=40")
    assert get_curves(runs) == [rows]


def test_rerun_into_a_deleted_directory_and_a_copy_get_separate_curves(runs, tmp_path):
    first_rows = train_and_read_rows(tmp_path / "run", "stop_at=40")
    shutil.rmtree(tmp_path / "run")
    second_rows = train_and_read_rows(tmp_path / "run", "stop_at=40", "seed=1")
    copied_rows = resume_and_read_rows(shutil.copytree(tmp_path / "run", tmp_path / "copy"), "stop_at=80")
    assert get_curves(runs) == [first_rows, second_rows, copied_rows]


def test_rollback_and_resume_continue_one_run(runs, tmp_path):
    train_until_signal(tmp_path)
    with raise_after_uncommitted_rows(RecoverableError("The learner failed.")):
        rows = resume_and_read_rows(tmp_path)
    assert qfleet.status(tmp_path)["restarts"] == 1
    assert [run.rows for run in runs.values()] == [rows]


def test_resume_after_a_kill_sends_the_rows_missing_from_server(runs, tmp_path):
    train_until_signal(tmp_path)
    (run,) = runs.values()
    del run.history[-3:]
    rows = resume_and_read_rows(tmp_path)
    assert [run.rows for run in runs.values()] == [rows]


def test_resume_after_a_failure_supersedes_the_run_with_discarded_rows(runs, tmp_path):
    train_until_signal(tmp_path)
    with raise_after_uncommitted_rows(qfleet.RunError("Failed.")), pytest.raises(qfleet.RunError):
        resume_and_read_rows(tmp_path)
    assert get_curves(runs) == [RunDirectory(tmp_path).read_metrics()]
    rows = resume_and_read_rows(tmp_path)
    assert (get_curves(runs), len(runs)) == ([rows], 2)


@pytest.mark.parametrize("is_killed", [False, True])
def test_offline_starts_sync_to_one_curve(runs, tmp_path, monkeypatch, is_killed):
    import wandb

    monkeypatch.setattr("qfleet.runs.wandb_writer.get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(wandb, "init", partial(wandb.init, mode="offline"))
    train_until_signal(out := tmp_path / "run")
    if is_killed and (state := out / "wandb.json").exists():
        state.write_text(state.read_text().replace('"is_closed": true', '"is_closed": false'))
    rows = resume_and_read_rows(out)
    for path in sorted(tmp_path.glob("wandb/offline-*/*.wandb"), key=os.path.getmtime):
        subprocess.run([sys.executable, "-m", "wandb", "sync", path], cwd=tmp_path, check=True)
    assert (get_curves(runs), len(runs)) == ([rows], 1 + is_killed)


def test_format_1_resume_sends_the_whole_curve(runs, tmp_path):
    out = shutil.copytree(REPOSITORY_ROOT / "tests" / "data" / "run-format-1", tmp_path / "run")
    rows = resume_and_read_rows(out, "wandb.project=p")
    assert get_curves(runs) == [rows]


def test_config_has_no_credentials(runs, tmp_path, monkeypatch):
    source = (REPOSITORY_ROOT / "examples" / "own_environment.py").read_text()
    (tmp_path / "keyed_env.py").write_text(source.replace("cells=5", "cells=5, api_key=None"))
    monkeypatch.chdir(tmp_path)
    overrides = "env=python/keyed_env:Rendezvous", "env_args.api_key=hunter2-key", "actors.envs=1"
    train_and_read_rows(tmp_path / "run", *overrides, "stop_at=10")
    (run,) = runs.values()
    assert ("api_key" in run.config, "hunter2-key" in run.config) == (True, False)
