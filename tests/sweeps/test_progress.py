"""A sweep's stored status, output and exit code agree with what Tune reports."""

import json
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

import qfleet
from qfleet.cluster.ray_runtime import tuner
from qfleet.cluster.ray_runtime.trial import TrialStatus
from qfleet.runs.directory import RunDirectory
from qfleet.runs.lease import Lease
from qfleet.runs.summary import create_summary
from qfleet.sweeps.progress import SweepProgress
from tests.cli.test_cli import invoke_cli


@pytest.fixture
def config(tmp_path):
    return qfleet.load_config("env=matrix/3x3", "runtime=serial", steps=1000, out=tmp_path / "run")


def write_summary(config, **values):
    summary = create_summary(config, {}) | {"checkpoint_env_steps": None, "written_at": time.time()} | values
    RunDirectory(config.out).storage.write("summary.json", [json.dumps(summary).encode()])


def open_progress(config, trial_count=1):
    trial_spec = SimpleNamespace(
        config=config, allocation=SimpleNamespace(learner={"GPU": 1}, actor={"CPU": 1})
    )
    return closing(
        SweepProgress(config.out.rpartition("/")[0], [trial_spec] * trial_count, 0, show_progress=True)
    )


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr("qfleet.sweeps.progress.time", SimpleNamespace(monotonic=lambda: clock.now_s))
    return clock


def test_failure_is_recorded_once_the_lease_is_released(config):
    write_summary(config)
    with open_progress(config) as progress, closing(Lease(RunDirectory(config.out).storage, print)):
        progress.on_failure(0, will_retry=False)
        time.sleep(0.3)
    assert qfleet.status(config.out)["status"] == "failed"


def test_failure_that_cannot_be_recorded_is_reported(config, monkeypatch, capsys):
    monkeypatch.setattr("qfleet.sweeps.progress._RECORD_TIMEOUT_S", 0.0)
    with closing(Lease(RunDirectory(config.out).storage, print)), open_progress(config) as progress:
        progress.on_failure(0, will_retry=False)
    assert "could not be recorded" in capsys.readouterr().err
    assert list(progress.failures) == [config.out]


@pytest.mark.parametrize(("stop_at", "expected"), [(500, "failed"), (2000, "failed"), (1000, "finished")])
def test_failure_replaces_finished_status_of_another_stop_at(config, capsys, stop_at, expected):
    write_summary(config, status="finished", stop_at=stop_at)
    with open_progress(config) as progress:
        progress.on_failure(0, will_retry=False)
    assert qfleet.status(config.out)["status"] == expected
    assert expected in capsys.readouterr().err.splitlines()[-1]


def test_run_awaiting_retry_is_interrupted_when_the_sweep_ends(config):
    write_summary(config)
    with open_progress(config) as progress:
        progress.on_failure(0, will_retry=True)
    assert qfleet.status(config.out)["status"] == "interrupted"


@pytest.mark.parametrize("address", ["local", "auto"])
def test_waiting_notice_requires_a_full_idle_interval(config, clock, capsys, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with open_progress(config, trial_count=2) as progress:
        clock.now_s = 59.0
        progress.on_status(0, TrialStatus({}, [], [], None))
        progress.on_complete(0)
        for clock.now_s, expected in (60.0, False), (120.0, True):
            progress.on_tick()
            assert ("Waiting for resources" in capsys.readouterr().err) == expected


def test_remaining_steps_of_a_queued_run_count_from_its_checkpoint(config, clock, capsys):
    write_summary(config, status="interrupted", env_steps=750, checkpoint_env_steps=700)
    with open_progress(config) as progress:
        clock.now_s = 60.0
        progress.on_tick()
    assert "1 queued; 300 steps remaining" in capsys.readouterr().err


def test_retries_back_off_and_failure_before_start_exits_with_1(config, tmp_path, monkeypatch):
    """The rerun cannot extend a finished run, whose checkpoint manifests are missing."""
    path, delay_s, durations_s = tmp_path / "sweep.yaml", 1.5, []
    path.write_text("base: {env: matrix/3x3, runtime: serial, steps: 40}\ngrid: {seed: [0]}")
    arguments = "sweep", path, f"out={tmp_path / 'sweep'}", "sweep.retries=1"
    assert invoke_cli(*arguments, "--index", "0").exit_code == 0
    for manifest in tmp_path.glob("sweep/*/checkpoints/*.jsonl"):
        manifest.unlink()
    on_trial_result = tuner._ListenerCallback.on_trial_result

    def record_result(self, iteration, trials, trial, result, **info):
        if result["trial_status"].failure:
            durations_s.append(result["time_total_s"])
        on_trial_result(self, iteration, trials, trial, result, **info)

    monkeypatch.setattr(tuner, "_RETRY_DELAYS_S", (delay_s,))
    monkeypatch.setattr(tuner._ListenerCallback, "on_trial_result", record_result)
    result = invoke_cli(*arguments, "stop_at=80")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "1 failed")
    (run,) = qfleet.status(tmp_path / "sweep")["runs"]
    assert (run["status"], "cannot be resumed" in run["reason"]) == ("failed", True)
    assert "Waiting 1.5 s before the retry" in result.stderr
    _, retry_duration_s = durations_s
    assert retry_duration_s > delay_s - 0.5
