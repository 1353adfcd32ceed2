"""Helpers that run the qfleet CLI in a subprocess and check the run directory that it writes."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import safetensors.numpy
import yaml

import qfleet
from qfleet.runs.directory import RunDirectory
from tests.support.processes import wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]
CLI_COMMAND = [sys.executable, "-P", "-m", "qfleet"]
SMALL_RUN_OVERRIDES = [
    "learner.batch_size=8",
    "learner.episodes_per_update=3",
    "learner.sync_episodes=20",
    "learner.ensemble=2",
    "learner.hidden=16",
    "eval.episodes=7",
    "replay.capacity=40",
]


def run_cli(*arguments, env=None, cwd=REPOSITORY_ROOT, prefix=()):
    """Run `qfleet ARGUMENTS` to completion. `env` has extra variables, and `prefix` is a wrapper command."""
    argv = [*prefix, *CLI_COMMAND, *map(str, arguments)]
    return subprocess.run(argv, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True)


def run_training(out, *overrides, **options):
    """Run `qfleet train` with the `options` of `run_cli`, and assert that it succeeds."""
    result = run_cli("train", *overrides, f"out={out}", **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@contextmanager
def start_training(out, *overrides, env=None, program=CLI_COMMAND):
    """Start `qfleet train` in a new session, like a terminal's, and yield the process after one update."""
    with subprocess.Popen(
        [*program, "train", *overrides, f"out={out}"],
        env=os.environ | (env or {}),
        cwd=REPOSITORY_ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:

        def has_updated():
            assert process.poll() is None, process.stdout.read()
            with suppress(qfleet.ConfigError):
                return qfleet.status(out)["updates"] > 0

        try:
            wait_until(has_updated, timeout_s=180)
            yield process
        finally:
            process.terminate()


def find_marked_processes(mark):
    """Return every live process that inherited QFLEET_TEST_MARK=`mark`, even if it was reparented."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("QFLEET_TEST_MARK") == str(mark):
                processes.append(process)
    return processes


def wait_for_pid(out, role):
    """Wait until the run in `out` has a process with `role`, and return the first one's PID."""

    def list_pids():
        return [process["pid"] for process in qfleet.status(out)["processes"] if process["role"] == role]

    return wait_until(list_pids, timeout_s=60)[0]


def read_repeatable_outputs(out):
    """Return a serial run's deterministic outputs: its metrics without durations, final and best weights."""
    rows = [
        {name: value for name, value in row.items() if not name.endswith("_s")}
        for row in RunDirectory(out).read_metrics()
    ]
    weights = [
        safetensors.numpy.load_file(f"{out}/checkpoints/{name}.safetensors") for name in ("final", "best")
    ]
    return rows, *({name: array.tobytes() for name, array in arrays.items()} for arrays in weights)


def read_metrics(out):
    """Return the training rows and the evaluation rows of the run in `out`."""
    rows = RunDirectory(out).read_metrics()
    assert all({"env_steps", "wall_s"} <= row.keys() for row in rows)
    return [row for row in rows if "return_mean" in row], [row for row in rows if "test_return_mean" in row]


def assert_schedule_invariants(out):
    """Assert that a finished run's updates, evaluations, λ and ε follow their schedules.

    The run must have `log_interval=1`, so that each episode has a training row.
    """
    config, summary = yaml.safe_load(RunDirectory(out).read_config()), qfleet.status(out)
    learner_config, steps = config["learner"], config["steps"]
    training_rows, evaluation_rows = read_metrics(out)
    assert [row["episodes"] for row in training_rows] == list(range(1, summary["episodes"] + 1))
    assert sum(row["ep_length_mean"] for row in training_rows) == summary["env_steps"]
    assert training_rows[-2]["env_steps"] < steps <= summary["env_steps"]
    expected_evaluation_steps = [*range(0, steps, config["eval"]["interval"]), steps]
    assert [row["env_steps"] for row in evaluation_rows] == expected_evaluation_steps

    td_lambda, synced_at_episode, update_count = 1.0, 0, 0
    for row in training_rows:
        episodes_after_first_batch = row["episodes"] - learner_config["batch_size"]
        expected_update_count = max(
            0, episodes_after_first_batch // learner_config["episodes_per_update"] + 1
        )
        has_updated, update_count = expected_update_count > update_count, expected_update_count
        assert ("loss" in row) == has_updated
        if has_updated and row["episodes"] - synced_at_episode >= learner_config["sync_episodes"]:
            min_td_lambda, synced_at_episode = learner_config["td_lambda"], row["episodes"]
            td_lambda = min_td_lambda + (1 - min_td_lambda) / (1 + 10 * row["env_steps"] / steps)
        epsilon = max(0.05, 1 - 0.95 * row["env_steps"] / config["actors"]["epsilon_steps"])
        expected = update_count, td_lambda, epsilon
        assert (row["updates"], row["td_lambda"], row["epsilon"]) == pytest.approx(expected)
    assert td_lambda < 0.6
    assert (summary["status"], summary["updates"], summary["processes"]) == ("finished", update_count, [])
    assert summary["test_return_mean"] == evaluation_rows[-1]["test_return_mean"]
