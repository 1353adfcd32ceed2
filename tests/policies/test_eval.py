"""Tests of `qfleet eval` and `qfleet.evaluate`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import qfleet
from qfleet.cli import app
from qfleet.formats import weights
from qfleet.policies import intervals, onnx_graph
from qfleet.policies.api import evaluate
from tests.policies.conftest import train_small_run
from tests.results.run_factories import load_comparison
from tests.support.cli import REPOSITORY_ROOT, run_cli
from tests.support.faulty_env import FAULTY_ENV


def read_seeds(seed_log):
    return [int(line) for line in Path(seed_log).read_text().split()]


@pytest.mark.parametrize(("wins", "episodes"), [(0, 1), (1, 1), (0, 32), (7, 32), (199, 200), (200, 200)])
def test_wilson_interval_matches_scipy(wins, episodes):
    expected = stats.binomtest(wins, episodes).proportion_ci(method="wilson")
    assert intervals.compute_wilson_interval(wins, episodes) == pytest.approx(list(expected), abs=1e-12)


def test_evaluate_depends_on_seed_and_not_on_env_count(battle_run):
    result = evaluate(battle_run, episodes=20, seed=3)
    assert evaluate(battle_run, episodes=20, seed=3) == result
    assert evaluate(battle_run, "actors.envs=3", episodes=9, seed=3)["returns"] == result["returns"][:9]
    assert evaluate(battle_run, episodes=20, seed=4)["returns"] != result["returns"]
    assert result["test_return_mean"] == pytest.approx(np.mean(result["returns"]))
    expected = stats.ttest_1samp(result["returns"], 0).confidence_interval()
    assert result["test_return_interval"] == pytest.approx(list(expected))
    assert evaluate(battle_run, episodes=1)["test_return_interval"] is None


def test_evaluate_scores_issued_episodes_with_seeds_unused_in_training(custom_env_run, tmp_path):
    seed_log = tmp_path / "seeds"
    result = evaluate(custom_env_run, env_args={"seed_log": str(seed_log), "win_delay_s": 0.02}, episodes=25)
    seeds = read_seeds(seed_log)
    assert len(set(seeds)) == len(seeds) == 25
    assert sorted(result["returns"]) == sorted(1 + seed % 9 for seed in seeds)
    assert result["wins"] == [int(length > 4) for length in result["returns"]]
    assert result["test_battle_won_mean"] == np.mean(result["wins"])
    assert result["test_battle_won_interval"] == intervals.compute_wilson_interval(sum(result["wins"]), 25)
    assert not set(seeds) & set(read_seeds(custom_env_run.parent / "seeds"))


def test_evaluate_retries_and_counts_aborted_episodes(custom_env_run, tmp_path, capsys):
    args = {"fault": "raise", "every": 4, "leak_directory": str(tmp_path)}
    result = evaluate(custom_env_run, env=FAULTY_ENV, env_args=args, episodes=10)
    assert (result["returns"], result["wins"]) == ([3] * 10, [1] * 10)
    assert result["aborted_episodes"] == result["restarts"] > 0
    assert capsys.readouterr().err.count("retrying its episode") == result["restarts"]


def test_eval_command_saves_result_without_importing_ray(battle_run, tmp_path):
    run = shutil.copytree(battle_run, tmp_path / "run")
    for name in ("ray", "redis"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    arguments = "eval", run, "--episodes", 5, "--weights", "best", "--seed", 2, "--json", "--save"
    completed = run_cli(
        *arguments, env={"PYTHONPATH": ":".join([str(tmp_path), str(REPOSITORY_ROOT), *sys.path])}
    )
    assert (completed.returncode, completed.stderr) == (0, "")
    saved = json.loads((run / "evaluation.json").read_text())
    assert saved == evaluate(run, episodes=5, weights="best", seed=2, save=True)
    assert (saved["weights"], saved["episodes"], len(saved.pop("returns")), len(saved.pop("wins"))) == (
        "best",
        5,
        5,
        5,
    )
    assert json.loads(completed.stdout) == saved
    assert {name for name in qfleet.status(run) if name.startswith("test_")} - set(saved) == {
        "test_env_steps"
    }


def test_evaluate_omits_win_rate_without_win_flag(tmp_path):
    run = train_small_run(tmp_path, "env=predator_prey/small")
    result = evaluate(run, "env_args.size=7", "env_args.episode_limit=5", episodes=3)
    assert (result["wins"], result["test_ep_length_mean"]) == (None, 5)
    assert "test_battle_won_mean" not in result
    stdout = CliRunner().invoke(app, ["eval", str(run), "--episodes", "3"]).stdout
    assert ("win rate" in stdout, "95% interval" in stdout) == (False, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["env=skirmish/protoss_5_vs_5"], "obs_size=92, expected 82"),
        (["env=skirmish/terran_10_vs_10"], "n_agents=10, expected 5; n_actions=16, expected 11"),
        (["env=skirmish/zerg_5_vs_5", "--save"], "env and env_args must be unchanged"),
        (["env_args.step_dealy=1"], "Did you mean 'env_args.step_delay'"),
        (["learner.hidden=8"], "not 'learner.hidden'"),
        (["--episodes", "0"], "Bad value for 'episodes'"),
        (["--seed", "-1"], "Bad value for 'seed'"),
        (["--weights", "bets"], "Did you mean 'best'"),
    ],
)
def test_eval_command_reports_invalid_arguments(battle_run, arguments, message):
    completed = CliRunner().invoke(app, ["eval", str(battle_run), *arguments])
    assert (completed.exit_code, message in completed.stderr) == (2, True), completed.stderr
    assert not (battle_run / "evaluation.json").exists()


def test_evaluate_accepts_other_env_with_same_sizes(battle_run):
    other_result = evaluate(battle_run, env="skirmish/zerg_5_vs_5", episodes=4)
    assert other_result["env"] == "skirmish/zerg_5_vs_5"
    assert other_result["returns"] != evaluate(battle_run, episodes=4)["returns"]


def test_evaluate_does_not_overwrite_foreign_file(battle_run, tmp_path):
    run = shutil.copytree(battle_run, tmp_path / "run")
    (run / "evaluation.json").write_text('{"custom": 1}')
    with pytest.raises(qfleet.ConfigError, match="not written by qfleet"):
        evaluate(run, save=True)
    assert (run / "evaluation.json").read_text() == '{"custom": 1}'


def test_report_uses_saved_evaluation_only_for_same_weights(battle_run, tmp_path):
    run = shutil.copytree(battle_run, tmp_path / "run")
    result = evaluate(run, episodes=2, weights="best", save=True)
    assert load_comparison(run).runs[0].best_evaluation.returns == result["returns"]

    data = (path := run / "checkpoints" / "best.safetensors").read_bytes()
    other_arrays = {name: array + 1 for name, array in weights.deserialize_arrays(data).items()}
    path.write_bytes(weights.serialize_arrays(other_arrays, **weights.read_metadata(data)))
    (loaded,) = load_comparison(run).runs
    assert (loaded.best_evaluation, "not of the current best weights" in loaded.reason) == (None, True)


def test_evaluation_and_export_redact_credentials(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "build_onnx_model", lambda run: b"model")
    overrides = "env=python/tests.policies.authenticated_env:AuthenticatedEnv", "env_args.api_key=hunter2x"
    run = train_small_run(tmp_path / "run", *overrides, "env_args.costs={0: .inf}", "actors.envs=1")
    result = CliRunner().invoke(app, ["eval", str(run), "--episodes", "1", "--json", "--save"])
    qfleet.export(run, tmp_path / "export")
    for text in (
        result.stdout,
        *(path.read_text() for path in (run / "evaluation.json", tmp_path / "export" / "policy.json")),
    ):
        assert "hunter2x" not in text
        assert json.loads(text, parse_constant=pytest.fail)["env_args"]["api_key"] == "***"

    failed_result = CliRunner().invoke(app, ["eval", str(run), "env_args.api_key=revoked2x"])
    assert "was refused" in failed_result.output
    assert "revoked2x" not in failed_result.output
