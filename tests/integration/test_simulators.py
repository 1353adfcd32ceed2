"""Each kind of external simulator, through `qfleet train`."""

import importlib.util

import pytest

import qfleet
from tests.envs.starcraft.fakes import install_fake_clients, install_fake_game_server
from tests.support.cli import SMALL_RUN_OVERRIDES, read_metrics, run_cli, run_training
from tests.support.requirements import require_module


def skip_without_client(name):
    is_missing = importlib.util.find_spec(name) is None
    return pytest.mark.skipif(is_missing, reason=f"needs the StarCraft II client {name}: make starcraft")


@pytest.mark.parametrize(
    ("install_fakes", "env"),
    [
        (install_fake_clients, "smacv2/protoss_5_vs_5"),
        pytest.param(install_fake_game_server, "smacv2/protoss_5_vs_5", marks=skip_without_client("smacv2")),
        pytest.param(install_fake_game_server, "smac/3m", marks=skip_without_client("smac")),
    ],
)
def test_aborted_battle_is_excluded_from_replay_and_win_rate(tmp_path, install_fakes, env):
    """Every battle that the game finishes is a win in six steps, so any other would change the means."""
    variables, out = (
        install_fakes(tmp_path, faults=["crash", "hang"], battles_before_fault=1, win_step=6),
        tmp_path / "run",
    )
    overrides = ["steps=900", "eval.interval=300", "log_interval=1", "actors.step_deadline_s=3"]
    run_training(out, f"env={env}", *SMALL_RUN_OVERRIDES, *overrides, "actors.envs=1", env=variables)
    summary, (training_rows, evaluation_rows) = qfleet.status(out), read_metrics(out)
    assert (summary["status"], summary["episodes"], summary["aborted_episodes"]) == ("finished", 150, 2)
    assert {(row["battle_won_mean"], row["ep_length_mean"]) for row in training_rows} == {(1, 6)}
    assert [(row["test_battle_won_mean"], row["test_ep_length_mean"]) for row in evaluation_rows] == [
        (1, 6)
    ] * 4
    assert any("4.10" in str(version) for version in summary["versions"].values())


def test_train_and_doctor_report_missing_game_identically(tmp_path):
    env = install_fake_clients(tmp_path) | {"SC2PATH": str(tmp_path / "nowhere")}
    train_result = run_cli("train", "env=smacv2/zerg_5_vs_5", f"out={tmp_path}/run", env=env)
    doctor_result = run_cli("doctor", "smacv2/zerg_5_vs_5", env=env)
    assert (train_result.returncode, doctor_result.returncode) == (2, 1)
    assert "make starcraft" in train_result.stderr
    assert all(
        line in doctor_result.stdout for line in train_result.stderr.removeprefix("Error: ").splitlines()
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env", "module", "install_command"),
    [
        ("smax/3m", "jaxmarl", "make smax"),
        ("pettingzoo/mpe2.simple_spread_v4", "mpe2", "make pettingzoo"),
        ("rllib/ray.rllib.examples.envs.classes.multi_agent:MultiAgentCartPole", "ray", "make install"),
    ],
)
def test_external_simulator_trains(tmp_path, env, module, install_command):
    require_module(module, install_command)
    run_training(
        tmp_path, f"env={env}", *SMALL_RUN_OVERRIDES, "steps=1000", "actors.envs=2", "runtime=serial"
    )
    assert read_metrics(tmp_path)[0][-1]["loss"] > 0
    assert qfleet.status(tmp_path)["restarts"] == 0
