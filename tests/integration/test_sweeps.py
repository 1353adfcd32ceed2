"""Sweeps with real Ray Tune on one machine."""

import json
import os
import signal
import subprocess

import pytest
import yaml

import qfleet
from qfleet.cluster.driver import record_failure
from qfleet.runs.directory import RunDirectory
from tests.cli.test_cli import invoke_cli
from tests.support.cli import (
    CLI_COMMAND,
    REPOSITORY_ROOT,
    SMALL_RUN_OVERRIDES,
    assert_schedule_invariants,
    run_cli,
    wait_for_pid,
)
from tests.support.faulty_env import FAULTY_ENV
from tests.support.processes import wait_until


@pytest.mark.timeout(600)
def test_sweep_isolates_failed_runs_and_resumes_on_rerun(tmp_path):
    variants = [
        {"seed": 0, "env": "python/no_such_module:Env"},
        {
            "seed": 1,
            "env": FAULTY_ENV,
            "env_args.fault": "raise",
            "runtime": "serial",
            "actors.envs": 1,
        },
        {"seed": 2, "runtime": "serial", "env_args.step_delay": 0.004},
    ]
    path, out = tmp_path / "sweep.yaml", tmp_path / "sweep"
    base = {"steps": 9000, "log_interval": 1, "checkpoint.interval_s": 0.3, "eval.interval": 3000}
    arguments = ["sweep", path, *SMALL_RUN_OVERRIDES, f"out={out}", "sweep.concurrent=2", "sweep.retries=1"]
    path.write_text(yaml.safe_dump({"base": base, "grid": {"variant": variants}}))
    assert (invoke_cli(*arguments).exit_code, out.exists()) == (2, False)

    path.write_text(yaml.safe_dump({"base": base, "grid": {"variant": variants[1:]}}))
    failing_run, healthy_run = (out / run["name"] for run in qfleet.forecast(path, *arguments[2:])["runs"])
    with subprocess.Popen(
        [*CLI_COMMAND, *arguments], cwd=REPOSITORY_ROOT, stderr=subprocess.PIPE, text=True
    ) as sweep:
        wait_until(lambda: list(healthy_run.glob("checkpoints/*.jsonl")), 120)
        assert "in use" in invoke_cli(*arguments).output
        os.kill(first_pid := wait_for_pid(healthy_run, "learner"), signal.SIGKILL)
        wait_until(lambda: wait_for_pid(healthy_run, "learner") != first_pid, 120)
        sweep.terminate()
        assert sweep.wait(120) == 130
        assert f"{healthy_run.name}: will be retried. Its process" in sweep.stderr.read()
    assert qfleet.status(healthy_run)["status"] == "interrupted"
    assert "Resuming from the checkpoint" in (healthy_run / "log.txt").read_text()

    result = run_cli(*arguments)
    assert result.returncode == 1
    assert f"{failing_run.name}: failed. RuntimeError: the simulator broke" in result.stderr
    assert result.stdout.splitlines()[-1] == "1 failed, 1 finished"
    assert invoke_cli("status", out).output == result.stdout
    assert_schedule_invariants(healthy_run)

    rows_before = RunDirectory(healthy_run).read_metrics()
    path.write_text(yaml.safe_dump({"base": base, "grid": {"variant": variants[2:]}}))
    assert (invoke_cli(*arguments).exit_code, RunDirectory(healthy_run).read_metrics()) == (0, rows_before)
    changed_result = invoke_cli(*arguments, "learner.lr=0.5")
    assert (changed_result.exit_code, "learner.lr from 0.001 to 0.5" in changed_result.output) == (2, True)
    assert len(json.loads(invoke_cli("status", out, "--json").output)["runs"]) == 2


def test_run_that_never_started_is_recorded_as_failed(tmp_path):
    record_failure(qfleet.load_config(out=tmp_path / "one"), "No simulator.")
    assert "failed  0/150,000" in invoke_cli("status", tmp_path).output
    assert "failed. No simulator." in invoke_cli("status", tmp_path / "one").output


def test_evaluation_episodes_are_partitioned_among_started_actors(make_harness):
    harness = make_harness("actors.count=3")
    for assignment in harness.plan.actor_assignments[0], harness.plan.actor_assignments[2]:
        assert harness.get_evaluation_rows() == []
        actor = harness.make_actor(assignment)
        actor.sync_with_learner(active_ranks=(0, 2))
        while actor.step(0, evaluations_only=True):
            pass
        harness.run_trainer()
    assert [row["env_steps"] for row in harness.get_evaluation_rows()] == [0]


def test_wandb_receives_every_row_and_no_password(tmp_path):
    offline_variables = {"WANDB_MODE": "offline", "XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    arguments = (
        "runtime=serial",
        "env=matrix/3x3",
        "steps=200",
        "redis=redis://:a-password@x",
        "wandb.project=p",
    )
    result = run_cli(
        "train", *arguments, f"out={tmp_path}/run", env=offline_variables | {"WANDB_ERROR_REPORTING": "false"}
    )
    assert (result.returncode, result.stderr) == (0, "")
    (wandb_file,) = tmp_path.glob("qfleet/wandb/offline-*/*.wandb")
    evaluation_count = sum("test_return_mean" in row for row in RunDirectory(tmp_path / "run").read_metrics())
    assert wandb_file.read_bytes().count(b"test_return_mean") >= evaluation_count > 0
    assert not any(b"a-password" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
