"""A serial run that is resumed after any `stop_at` is bit-identical to the uninterrupted run."""

import random
from unittest.mock import PropertyMock, patch

import pytest
import safetensors.numpy

import qfleet
from qfleet.learner.training.trainer import Trainer
from qfleet.runs.checkpoints import CheckpointManager
from qfleet.system.signals import StopSignal
from qfleet.system.storage import LocalStorage
from tests.support.cli import SMALL_RUN_OVERRIDES, read_metrics, read_repeatable_outputs

STEPS = 480
BASE_OVERRIDES = [
    *SMALL_RUN_OVERRIDES,
    *("env=skirmish/terran_4_vs_3", "runtime=serial", f"steps={STEPS}", "actors.epsilon_steps=300"),
    *("learner.batch_size=4", "learner.episodes_per_update=5", "learner.sync_episodes=7"),
    *("replay.capacity=12", "eval.interval=150", "eval.episodes=2", "log_interval=40", "learner.threads=1"),
]


def train_until(output_directory, stop_at, *overrides):
    return qfleet.train(
        *BASE_OVERRIDES, *overrides, stop_at=stop_at, out=output_directory, resume=True, progress=False
    )


def load_run_state(output_directory):
    """Return the metrics, the final and best weights, and the last checkpoint's tensors and counters."""
    checkpoint = CheckpointManager(LocalStorage(output_directory)).load_latest(pytest.fail).state
    tensors = safetensors.numpy.load_file(output_directory / checkpoint.tensors.name)
    assert any(name.endswith("exp_avg") for name in tensors)
    return (
        *read_repeatable_outputs(output_directory),
        {name: array.tobytes() for name, array in tensors.items()},
        checkpoint.counters,
    )


def test_resume_after_20_random_stops_is_bit_identical(tmp_path):
    overrides = "actors.envs=3", "log_interval=1"
    train_until(tmp_path / "expected", STEPS, *overrides)
    expected, training_rows = load_run_state(tmp_path / "expected"), read_metrics(tmp_path / "expected")[0]
    assert len({row["ep_length_mean"] for row in training_rows}) > 3
    for stop_at in random.Random(0).sample(range(1, training_rows[-2]["env_steps"]), 20):
        output_directory = tmp_path / str(stop_at)
        summary = train_until(output_directory, stop_at, *overrides)
        last_step = min(row["env_steps"] for row in training_rows if row["env_steps"] >= stop_at)
        assert (summary["status"], summary["test_env_steps"]) == ("finished", stop_at)
        assert summary["env_steps"] == summary["checkpoint_env_steps"] == last_step
        train_until(output_directory, STEPS, *overrides)
        assert load_run_state(output_directory) == expected, f"stop_at={stop_at}"


@pytest.mark.parametrize(
    "overrides",
    [
        ["algo=gvr", "actors.envs=2"],
        ["actors.envs=16", "learner.diagnostics.target_error=true", "learner.diagnostics.unseen=true"],
        [
            "algo=facmac",
            "actors.envs=2",
            "eval.interval=25",
            "eval.episodes=1",
            "checkpoint.interval_s=0.001",
        ],
    ],
    ids=" ".join,
)
def test_resume_after_consecutive_stops_is_bit_identical(tmp_path, overrides):
    """The stops include adjacent episodes, steps before the first batch, and an evaluation step."""
    train_until(tmp_path / "expected", STEPS, *overrides)
    env_steps = 0
    for stop_at in 1, 1, 1, 150, 150, 410, STEPS:
        env_steps = train_until(tmp_path / "actual", max(stop_at, env_steps + 1), *overrides)["env_steps"]
    assert load_run_state(tmp_path / "actual") == load_run_state(tmp_path / "expected")


def test_resume_after_interrupted_final_evaluation_is_bit_identical(tmp_path):
    def record_and_step(trainer, timeout_s):
        pending_counts.append(trainer.get_metrics()["pending_evaluations"] * trainer.has_reached_stop_at)
        return step(trainer, timeout_s)

    train_until(tmp_path / "expected", 333)
    step, pending_counts = Trainer.step, []
    reason = PropertyMock(side_effect=lambda: "max_wall_s" if any(pending_counts) else None)
    with patch.object(Trainer, "step", record_and_step), patch.object(StopSignal, "reason", reason):
        assert train_until(tmp_path / "actual", 333)["status"] == "interrupted"
    assert train_until(tmp_path / "actual", 333)["status"] == "finished"
    assert load_run_state(tmp_path / "actual") == load_run_state(tmp_path / "expected")
