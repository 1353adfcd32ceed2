"""Complete training runs on the serial runtime."""

import math

import pytest
import safetensors
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qfleet
from qfleet.learner.registry import ALGORITHMS
from tests.support.cli import (
    REPOSITORY_ROOT,
    SMALL_RUN_OVERRIDES,
    assert_schedule_invariants,
    read_metrics,
    read_repeatable_outputs,
    run_training,
)
from tests.support.faulty_env import FAULTY_ENV

SERIAL_OVERRIDES = [*SMALL_RUN_OVERRIDES, "runtime=serial", "steps=1500", "eval.interval=400"]


def train_serial(output_directory, *overrides):
    return qfleet.train(*SERIAL_OVERRIDES, *overrides, out=output_directory, progress=False)


def test_counters_follow_schedule_with_zero_policy_lag(tmp_path):
    train_serial(tmp_path, "log_interval=1", "learner.batch_size=9")
    assert_schedule_invariants(tmp_path)
    assert {row["policy_lag"] for row in read_metrics(tmp_path)[0]} == {0}


@pytest.mark.parametrize(
    ("env", "algo"),
    [
        ("skirmish/terran_5_vs_5", "aeqmix"),
        ("python/examples.own_environment:Rendezvous", "facmac"),
        ("predator_prey/small", "gvr"),
    ],
)
def test_config_yaml_reproduces_run_and_different_seed_does_not(tmp_path, monkeypatch, env, algo):
    monkeypatch.chdir(REPOSITORY_ROOT)
    first, repeated, other = (tmp_path / name for name in ("first", "repeated", "other"))
    train_serial(first, f"env={env}", f"algo={algo}", "seed=5", "actors.envs=3")
    run_training(repeated, first / "config.yaml")
    train_serial(other, f"env={env}", f"algo={algo}", "seed=6", "actors.envs=3")
    assert read_repeatable_outputs(first) == read_repeatable_outputs(repeated)
    assert all(
        first_output != other_output
        for first_output, other_output in zip(
            read_repeatable_outputs(first), read_repeatable_outputs(other), strict=True
        )
    )


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_trains(tmp_path, algo):
    summary = qfleet.train(algo=algo, runtime="serial", steps=1000, out=tmp_path, progress=False)
    (row,), algorithm_spec = read_metrics(tmp_path)[0], ALGORITHMS[algo]
    assert summary["updates"] > 0
    assert row["loss"] > 0
    assert all(map(math.isfinite, row.values()))
    constant_lambda = {"qtran": 0, "gvr": 0, "facmac": 0.8, "maddpg": 0.8}.get(algo, 0.6)
    assert row["td_lambda"] == (1.0 if algorithm_spec.is_annealed else constant_lambda)
    with safetensors.safe_open(tmp_path / "checkpoints" / "final.safetensors", "np") as file:
        critic_layers = {"facmac": "critics.utility.layers.0", "maddpg": "critics.joint.layers.0"}
        ensembled_layer = critic_layers.get(algo.removeprefix("ae"), "agent.output")
        assert len(file.get_tensor(f"{ensembled_layer}.bias")) == (8 if algorithm_spec.is_ensembled else 1)
        assert any(name.endswith("mixer.b1.bias") for name in file.keys()) == (algorithm_spec.mixer == "qmix")  # noqa: SIM118
        assert file.metadata() == {"format": "1", "epoch": "1", "updates": str(summary["updates"])}


LOCAL_OPTIMUM_OVERRIDES = [
    "env=matrix/3x3",
    "learner.start_action=2",
    "actors.epsilon_start=0.2",
    "stop_at=3000",
]


@pytest.mark.parametrize(("algo", "payoff"), [("gvr", 8), ("qmix", 6), ("vdn", 6)])
def test_only_gvr_escapes_suboptimal_joint_action(tmp_path, algo, payoff):
    qfleet.train(*LOCAL_OPTIMUM_OVERRIDES, algo=algo, runtime="serial", out=tmp_path, progress=False)
    first, *_, last = read_metrics(tmp_path)[1]
    assert (first["test_return_mean"], last["test_return_mean"]) == (6, payoff)


def test_target_error_greedy_episodes_do_not_count_toward_env_steps(tmp_path):
    train_serial(
        tmp_path, "log_interval=1", "learner.diagnostics.target_error=true", "learner.diagnostics.unseen=true"
    )
    assert_schedule_invariants(tmp_path)
    assert {"tee", "tee_one_step", "unseen_joint_share"} <= {
        name for row in read_metrics(tmp_path)[0] for name in row
    }


def test_documented_custom_environment_is_learned(tmp_path, monkeypatch):
    source = (REPOSITORY_ROOT / "examples" / "own_environment.py").read_text()
    assert source in (REPOSITORY_ROOT / "docs" / "environments.md").read_text()
    (tmp_path / "rendezvous.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    summary = qfleet.train(env="python/rendezvous:Rendezvous", steps="15k", runtime="serial", progress=False)
    assert read_metrics(summary["out"])[1][0]["test_battle_won_mean"] < 0.5
    assert summary["test_battle_won_mean"] >= 0.9


def test_aborted_episodes_are_excluded_from_replay_and_metrics(tmp_path):
    summary = train_serial(
        tmp_path, f"env={FAULTY_ENV}", "env_args.fault=raise", "env_args.every=6", "steps=120"
    )
    training_rows, evaluation_rows = read_metrics(tmp_path)
    assert (summary["env_steps"], summary["episodes"]) == (120, 40)
    assert summary["aborted_episodes"] == summary["restarts"] > 0
    assert {(row["return_mean"], row["battle_won_mean"]) for row in training_rows} == {(3, 1)}
    assert {(row["test_return_mean"], row["test_battle_won_mean"]) for row in evaluation_rows} == {(3, 1)}
    assert "the simulator broke" in (tmp_path / "log.txt").read_text()


def test_stop_at_ends_run_without_changing_schedules(tmp_path):
    summary = train_serial(tmp_path, "steps=1M", "stop_at=900")
    assert [row["env_steps"] for row in read_metrics(tmp_path)[1]] == [0, 400, 800, 900]
    assert summary["status"] == "finished"
    assert 0.99 < read_metrics(tmp_path)[0][-1]["td_lambda"] < 1


def test_max_wall_s_interrupts_run_and_saves_weights(tmp_path):
    summary = train_serial(tmp_path, "steps=1G", "max_wall_s=2")
    assert (summary["status"], summary["reason"]) == ("interrupted", "Stopped by max_wall_s.")
    assert (tmp_path / "checkpoints" / "final.safetensors").exists()


@pytest.mark.parametrize(
    ("override", "cause"), [("learner.lr=1e30", "not finite"), ("replay.max_bytes=20k", "shard is full")]
)
def test_failed_run_records_cause(tmp_path, override, cause):
    with pytest.raises(qfleet.RunError, match=cause):
        train_serial(tmp_path, override)
    status = qfleet.status(tmp_path)
    assert status["status"] == "failed"
    assert cause in status["reason"]
    assert "Traceback" not in status["reason"]


def test_tensorboard_events_match_metrics(tmp_path):
    train_serial(tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    actual = {event.step: event.value for event in events.Scalars("test_return_mean")}
    assert actual == pytest.approx(
        {row["env_steps"]: row["test_return_mean"] for row in read_metrics(tmp_path)[1]}
    )


def test_serial_runtime_imports_neither_ray_nor_redis(tmp_path):
    process = run_training(tmp_path, *SERIAL_OVERRIDES, "steps=200", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {row.rpartition("|")[2].strip() for row in process.stderr.splitlines()}
    assert "torch" in imported
    assert not {"ray", "redis"} & imported
