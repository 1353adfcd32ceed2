"""Scores, statistics, tables and the marl-eval export."""

import json

import numpy as np
import pytest
from scipy import stats

from qfleet.envs.registry import resolve_env
from qfleet.results.aggregation.aggregate_scores import compute_aggregate_scores
from qfleet.results.aggregation.published import PUBLISHED_WIN_RATES, get_published_scores
from qfleet.results.aggregation.statistics import (
    compute_confidence_band,
    compute_interquartile_mean,
    compute_probability_of_improvement,
)
from qfleet.results.rendering import dataframes, marl_eval, tables
from qfleet.results.rendering.curves import compute_curves
from tests.results.run_factories import load_comparison, write_run, write_runs

SCORES = np.array([[0.9, 0.4, 0.7], [0.8, 0.5, 0.2], [1.0, 0.1, 0.6], [0.6, 0.45, 0.65], [0.85, 0.3, 0.75]])
BASELINE_SCORES = np.array([[0.7, 0.4, 0.3], [0.8, 0.2, 0.5], [0.95, 0.35, 0.1], [0.5, 0.15, 0.6]])
"""Scores with shape [seeds, tasks], including ties."""


def test_statistics_match_rliable():
    """The expected values are from rliable 1.2.0, with 50,000 and 10,000 resamples."""
    assert compute_interquartile_mean(list(SCORES.T)) == pytest.approx((0.60556, 0.49444, 0.67222), abs=0.006)
    assert compute_probability_of_improvement(list(SCORES.T), list(BASELINE_SCORES.T)) == pytest.approx(
        (0.725, 0.51667, 0.90833), abs=0.017
    )


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (5, 3), (4, 4), (7, 15)])
def test_point_estimates_match_scipy(shape):
    scores, baseline_scores = np.random.default_rng(1).integers(0, 6, (2, *shape)).astype(float)
    assert compute_interquartile_mean(list(scores.T)).value == pytest.approx(
        stats.trim_mean(scores, 0.25, axis=None)
    )
    expected_probability = stats.mannwhitneyu(scores, baseline_scores).statistic.mean() / shape[0] ** 2
    assert compute_probability_of_improvement(list(scores.T), list(baseline_scores.T)).value == pytest.approx(
        expected_probability
    )


def test_bootstrap_is_stratified_and_weights_tasks_equally():
    assert compute_interquartile_mean([np.zeros(2), np.ones(10)]) == pytest.approx((0.5, 0.5, 0.5))
    assert np.isnan(compute_interquartile_mean([np.arange(5.0), np.ones(1)])[1:]).all()
    assert compute_confidence_band(np.array([[0.0, 2.0], [1.0, 2.0]])).tolist() == [[0.5, 2], [0, 2], [1, 2]]


@pytest.mark.parametrize(
    ("at_step", "score", "auc", "lag"),
    [(None, 0.975, 0.5, 2), (500, 0.5, 0.25, 1), (90, 0.05, 3.25 / 90, 0.1)],
)
def test_run_score_auc_and_policy_lag(tmp_path, at_step, score, auc, lag):
    write_run(tmp_path / "run", "steps=1000", win_rate=lambda progress: progress)
    runs = dataframes.build_runs_frame(load_comparison(tmp_path, at_step=at_step))
    assert runs.loc[0, ["score", "auc", "policy_lag"]].tolist() == pytest.approx([score, auc, lag])


def test_run_is_excluded_if_its_metric_ends_early(tmp_path):
    write_run(
        tmp_path / "run", "steps=1000", win_rate=lambda progress: 1.0 if progress < 0.6 else float("nan")
    )
    runs = dataframes.build_runs_frame(load_comparison(tmp_path))
    assert runs.loc[0, ["counted", "reason"]].tolist() == [False, "No test_battle_won_mean near step 1000."]


def test_unfinished_run_has_a_separate_curve(tmp_path):
    write_run(tmp_path / "a", win_rate=0.25)
    write_run(tmp_path / "b", "seed=1", win_rate=0.75)
    write_run(tmp_path / "c", "seed=2", win_rate=1.0, status="failed", max_progress=0.5)
    excluded, included = compute_curves(load_comparison(tmp_path).groups[0])
    assert (excluded.is_included, set(excluded.mean), excluded.x_values["wall_s"][-1]) == (False, {1.0}, 50)
    assert [set(included.low), set(included.mean), set(included.high)] == [{0.25}, {0.5}, {0.75}]
    assert (included.x_values["env_steps"][-1], included.x_values["wall_s"][-1]) == (10_050_000, 100)


def test_returns_are_normalized_before_pooling_with_win_rates(tmp_path):
    write_run(tmp_path / "a", win_rate=0.25)
    write_run(
        tmp_path / "b", "env=predator_prey/easy", win_rate=None, returns=lambda progress: 100 + 40 * progress
    )
    write_run(tmp_path / "c", "env=predator_prey/easy", "algo=vdn", win_rate=None, returns=180)
    qmix, vdn = compute_aggregate_scores(load_comparison(tmp_path), "qmix").method_scores
    assert qmix.iqm.value == pytest.approx((0.25 + 39 / 80) / 2)
    assert (vdn.iqm.value, vdn.task_count, vdn.shared_task_count, vdn.improvement.value) == (1, 1, 1, 1)


def test_published_win_rates_have_valid_env_names_and_the_paper_means():
    assert all(resolve_env(env, {}).name == env for env in PUBLISHED_WIN_RATES)
    for family, means in {"smac": (95.85, 88.92), "smacv2": (62.63, 44.17), "grf": (58.42, 45.46)}.items():
        rows = [row for env, row in PUBLISHED_WIN_RATES.items() if env.startswith(f"{family}/")]
        assert np.mean(rows, axis=0) == pytest.approx(means, abs=0.005)


@pytest.mark.parametrize(
    "overrides", ["env=smax/2s3z", "env=skirmish/zerg_5_vs_5", "env=smac/3m", "env_args.difficulty=4"]
)
def test_published_scores_are_omitted_for_other_environments(tmp_path, overrides):
    comparison = load_comparison(*write_runs(tmp_path, overrides))
    assert get_published_scores(comparison, *comparison.tasks) == {}
    assert tables.build_task_table(comparison, dataframes.build_scores_frame(comparison), "score").header == [
        "Task",
        "qmix",
    ]


def test_task_table_has_scores_published_columns_and_means(tmp_path):
    for name, overrides, win_rate in [
        ("a", "", 0.2),
        ("b", "seed=1", 0.4),
        ("c", "algo=vdn", 0.5),
        ("d", "env=smac/corridor", 0.6),
    ]:
        write_run(tmp_path / name, *overrides.split(), win_rate=win_rate)
    write_run(tmp_path / "e", "algo=vdn", "env=smac/corridor", status="failed")
    comparison = load_comparison(tmp_path)
    table = tables.build_task_table(comparison, dataframes.build_scores_frame(comparison), "score")
    assert table.header == ["Task", "qmix", "vdn", "AEQMIX, published", "QMIX, published"]
    assert [["*" * is_bold + text for text, is_bold in row] for row in table.rows] == [
        ["smac/2s3z", "30.0 ± 14.1 (2)", "*50.0 (1)", "100.0", "100.0"],
        ["smac/corridor", "60.0 (1)", "n/a (0 of 1)", "94.6", "93.0"],
        ["Mean", "45.0", "n/a", "97.3", "96.5"],
    ]


def test_marl_eval_omits_a_method_with_few_seeds_to_keep_more_runs(tmp_path):
    write_runs(tmp_path, "algo=vdn", "seed=0", "seed=1", "seed=2")
    methods = marl_eval.export_comparison(load_comparison(tmp_path))[0]["smac"]["2s3z"]
    assert {name: len(runs) for name, runs in methods.items()} == {"qmix": 3}


def test_marl_eval_exports_a_complete_grid_with_saved_best_evaluations(tmp_path):
    overrides = [f"env=smac/{env} algo={algo}" for env in ("3m", "8m") for algo in ("qmix", "vdn")]
    best_run, last_run, corrupt_run, *_ = write_runs(
        tmp_path, *overrides, "env=smac/8m seed=1", "env=smac/8m algo=qplex"
    )
    evaluation = {"episodes": 2, "returns": [20.0, 5.0], "wins": [1, 1], "env_steps": 10_050_000}
    (best_run / "evaluation.json").write_text(json.dumps(evaluation | {"weights": "best"}))
    (last_run / "evaluation.json").write_text(json.dumps(evaluation | {"weights": "last"}))
    (corrupt_run / "evaluation.json").write_text("{")
    comparison = load_comparison(tmp_path)
    data, (omission_note, fallback_note) = marl_eval.export_comparison(comparison)
    assert {
        task: {name: list(runs) for name, runs in methods.items()} for task, methods in data["smac"].items()
    } == {task: {"qmix": ["run_0"], "vdn": ["run_0"]} for task in ("3m", "8m")}
    qmix, vdn = (runs["run_0"] for runs in data["smac"]["3m"].values())
    assert list(qmix) == [*(f"step_{index}" for index in range(21)), "absolute_metrics"]
    assert qmix["step_20"] == {"step_count": 10_050_000, "return": [10.0], "win_rate": [0.5]}
    assert qmix["absolute_metrics"] == {"return": [20.0, 5.0], "win_rate": [1.0]}
    assert vdn["absolute_metrics"] == {"return": [10.0, 10.0], "win_rate": [0.5, 0.5]}
    assert (omission_note.endswith("2 included runs: 4; 5."), "3 of 4 runs" in fallback_note) == (True, True)
    assert comparison.runs[2].reason.startswith("evaluation.json cannot be read")
    assert "4 of 4 runs" in marl_eval.export_comparison(load_comparison(tmp_path, at_step=2_000_000))[1][1]
