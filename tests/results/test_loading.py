"""Discovery and loading of qfleet and sacred run directories."""

import json
import shutil

import pytest

import qfleet
from qfleet.results.aggregation.published import get_published_scores
from qfleet.results.api import load_metrics
from qfleet.results.loading.run import RETURN, WIN_RATE
from qfleet.results.rendering import dataframes, notes
from qfleet.runs.discovery import write_sweep_index
from qfleet.system.storage import open_storage
from tests.results.run_factories import (
    PYMARL2_RUN,
    get_run_counts,
    load_comparison,
    write_run,
    write_sacred_run,
)


def load_runs_frame(*directories, **options):
    return dataframes.build_runs_frame(load_comparison(*directories, **options)).set_index("run")


def test_partial_last_line_and_non_finite_values_are_tolerated(tmp_path):
    run = write_run(tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as file:
        file.write(
            '{"env_steps": 7, "loss": NaN, "late": Infinity}\n{"env_steps": 8, "test_battle_won_mean": 1'
        )
    metrics = load_metrics(run)
    assert (len(metrics), metrics["env_steps"].iloc[-1], metrics["loss"].count()) == (43, 7, 21)
    assert load_runs_frame(run).loc["run", "score"] == 0.5


def test_all_runs_are_listed_and_only_finished_runs_are_included(tmp_path):
    write_run(tmp_path / "valid", win_rate=0.25)
    for seed, status in enumerate(["running", "interrupted", "failed"], 1):
        write_run(tmp_path / status, f"seed={seed}", win_rate=1.0, status=status, max_progress=0.5)
    (write_run(tmp_path / "no metrics", status="failed") / "metrics.jsonl").unlink()
    (write_run(tmp_path / "no summary", "seed=4") / "summary.json").unlink()
    for name in "summary.json", "config.yaml", "metrics.jsonl":
        (write_run(tmp_path / f"bad {name}", "seed=5") / name).write_bytes(b"{\xff[\n")
    (tmp_path / "unrelated").mkdir()
    (tmp_path / "unrelated" / "summary.json").write_text('{"accuracy": 1}')
    queued_config = qfleet.load_config(env="smac/2s3z", algo="qmix")
    write_sweep_index(open_storage(tmp_path), {"valid": queued_config, "queued": queued_config})

    comparison, runs = load_comparison(tmp_path), load_runs_frame(tmp_path)
    unreadable_names = ["no summary", "unrelated", "bad summary.json", "bad config.yaml", "bad metrics.jsonl"]
    assert runs["status"].to_dict() == dict.fromkeys(unreadable_names, "unreadable") | {
        **{status: status for status in ("running", "interrupted", "failed")},
        "valid": "finished",
        "queued": "queued",
        "no metrics": "failed",
    }
    for name in unreadable_names[2:]:
        assert runs.loc[name, "reason"].startswith(f"{name[4:]} cannot be read")
    assert list(runs.index[runs["counted"]]) == ["valid"]
    assert dataframes.build_scores_frame(comparison)[["runs", "counted", "score"]].values.tolist() == [
        [9, 1, 0.25]
    ]
    (warning,) = notes.iter_warnings(comparison)
    assert "10 of 11 runs" in warning
    assert "--at-step 5025000 " in warning

    early_comparison = load_comparison(tmp_path, at_step=5_025_000)
    assert dataframes.build_scores_frame(early_comparison)[["counted", "score"]].values.tolist() == [
        [4, 3.25 / 4]
    ]
    assert (
        "though not finished: failed; interrupted; running." in list(notes.iter_warnings(early_comparison))[1]
    )
    late_runs = load_runs_frame(tmp_path, at_step=5_025_001)
    assert (late_runs["counted"].sum(), late_runs.loc["running", "reason"]) == (
        1,
        "Did not reach step 5025001.",
    )


def test_suggested_at_step_is_within_every_budget(tmp_path):
    write_sacred_run(tmp_path / "evaluated at 1001")
    write_run(tmp_path / "failed", status="failed", max_progress=0.5)
    assert "--at-step 1000 " in next(notes.iter_warnings(load_comparison(tmp_path)))


def test_run_with_several_paths_is_loaded_once(tmp_path):
    run = write_run(tmp_path / "sweep" / "run")
    (tmp_path / "link").symlink_to(run)
    assert len(load_comparison(run, tmp_path / "sweep", tmp_path / "link", f"{run}/../run/").runs) == 1


def test_load_metrics_errors_describe_the_cause(tmp_path):
    run = write_run(tmp_path / "run")
    with pytest.raises(qfleet.ConfigError, match="not the directory of a single qfleet or sacred run"):
        load_metrics(tmp_path)
    (run / "metrics.jsonl").write_text("")
    assert load_metrics(run).shape == (0, 1)
    (run / "metrics.jsonl").write_text('{"env_steps": 1}\n{"env_\n{"env_steps": 2}\n')
    with pytest.raises(qfleet.ConfigError, match=r"The metrics in .*/run cannot be read: .*JSON"):
        load_metrics(run)


def test_real_pymarl2_run_is_loaded():
    metrics = load_metrics(PYMARL2_RUN).set_index("env_steps")
    assert metrics[RETURN].dropna().to_dict() == {1: 0.0} | dict.fromkeys(range(251, 2502, 250), 12.0)
    assert (metrics.loc[16, "loss"], metrics.loc[500, "episodes"]) == (8.826845169067383, 500)
    assert not {"grad_norm", "wall_s"} & set(metrics)
    assert load_runs_frame(PYMARL2_RUN).loc["1", ["task", "method", "status", "score"]].tolist() == [
        *("pymarl/one_step_matrix_game", "pymarl:qmix_env=8_adam_td_lambda", "finished", 12.0)
    ]


def test_sacred_status_is_mapped_or_inferred(tmp_path):
    write_sacred_run(tmp_path / "exited", "RUNNING", max_step=900)
    write_sacred_run(tmp_path / "in progress", "RUNNING", max_step=700, seed=1)
    write_sacred_run(tmp_path / "crashed", "FAILED", seed=2)
    write_sacred_run(tmp_path / "replayed", evaluate=True)
    (write_sacred_run(tmp_path / "no metrics", "FAILED") / "info.json").unlink()
    (write_sacred_run(tmp_path / "truncated") / "info.json").write_text('{"loss": [1')
    (write_sacred_run(tmp_path / "unrelated") / "config.json").write_text("{}")
    assert load_runs_frame(tmp_path)["status"].to_dict() == {
        "exited": "finished",
        "in progress": "running",
        "crashed": "failed",
        "replayed": "skipped",
        "no metrics": "failed",
        "truncated": "unreadable",
        "unrelated": "unreadable",
    }


def test_epymarl_timestamps_become_wall_times(tmp_path):
    run = write_sacred_run(tmp_path / "1", env="gymma", env_args={"key": "lbf-2p", "time_limit": 50})
    (run / "info.json").unlink()
    times = ["2024-05-01T10:00:03", "2024-05-01T10:01:00.500000"]
    series = {"test_total_return_mean": {"steps": [50, 1000], "values": [1, 2.5], "timestamps": times}}
    (run / "metrics.json").write_text(json.dumps(series))
    assert load_metrics(run).to_dict("list") == {
        "env_steps": [50, 1000],
        RETURN: [1, 2.5],
        "wall_s": [2.5, 60],
    }
    assert get_run_counts(load_comparison(run)) == {"pymarl/gymma:lbf-2p": {"pymarl:qmix": 1}}


def test_sacred_runs_are_grouped_by_their_config_keys(tmp_path):
    for index, config in enumerate(
        [{"lr": 0.1}, {"lr": 0.1, "use_cuda": True}, {"lr": 0.2}, {"name": "vdn"}]
    ):
        write_sacred_run(tmp_path / str(index), seed=index, **config)
    shutil.copytree(PYMARL2_RUN, tmp_path / "other")
    expected = {"pymarl:qmix lr=0.1": 2, "pymarl:qmix lr=0.2": 1, "pymarl:vdn": 1}
    assert get_run_counts(load_comparison(tmp_path))["smac/2s3z"] == expected


def make_zerg_args(weights):
    teams = {"unit_types": ["zergling", "baneling", "hydralisk"], "weights": weights, "observe": True}
    capabilities = {"n_units": 10, "n_enemies": 11, "team_gen": teams, "start_positions": {"p": 0.5}}
    return {"map_name": "10gen_zerg", "capability_config": capabilities}


CORNER_ARGS = {"map_name": "academy_corner", "representation": "simple115", "time_limit": 150}
SC2_ARGS = {"map_name": "MMM2", "difficulty": "7", "game_version": None, "reward_win": 200, "seed": 5}


@pytest.mark.parametrize(
    ("native_env", "env", "args", "changed_args", "expected_scores"),
    [
        ("smac/MMM2", "sc2", SC2_ARGS, SC2_ARGS | {"heuristic_ai": True}, (0.989, 0.965)),
        (
            "smacv2/zerg_10_vs_11",
            "sc2wrapped",
            make_zerg_args([0.45, 0.1, 0.45]),
            make_zerg_args([0.45, 0.45, 0.1]),
            (0.499, 0.265),
        ),
        (
            "grf/academy_corner",
            "gfootball",
            CORNER_ARGS | {"num_agents": 10},
            CORNER_ARGS | {"num_agents": 4},
            (0.227, 0.195),
        ),
    ],
)
def test_sacred_run_shares_a_native_task_only_with_equal_env_args(
    tmp_path, native_env, env, args, changed_args, expected_scores
):
    metric = "test_score_reward_mean" if env == "gfootball" else WIN_RATE
    write_run(tmp_path / "native", f"env={native_env}")
    write_sacred_run(tmp_path / "same", env=env, env_args=args, metric=metric)
    write_sacred_run(tmp_path / "changed", env=env, env_args=changed_args, metric=metric)
    comparison = load_comparison(tmp_path)
    actual = {
        tuple(groups): tuple(get_published_scores(comparison, task).values())
        for task, groups in comparison.tasks.items()
    }
    assert actual == {("pymarl:qmix", "qmix"): expected_scores, ("pymarl:qmix",): ()}
    assert load_runs_frame(tmp_path).loc["same", "score"] == 0.25
