"""Grouping of runs with copies, incomplete directories, machine-specific keys and credentials."""

import json
import shutil

import pytest

import qfleet
from qfleet.results.loading.run import RETURN, WIN_RATE
from qfleet.results.rendering import dataframes, notes, plots, tables
from tests.cli.test_cli import invoke_cli
from tests.results.run_factories import (
    get_run_counts,
    load_comparison,
    write_run,
    write_runs,
    write_sacred_run,
)

SMAC, CUSTOM_ENV = "smac/2s3z", "python/custom:Game"


def get_statuses(comparison):
    return dataframes.build_runs_frame(comparison).set_index("run")["status"].to_dict()


def join_notes(comparison):
    return " ".join([*notes.iter_warnings(comparison), *notes.iter_remarks(comparison, None)])


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture
def stub_plot_rendering(monkeypatch):
    monkeypatch.setattr(
        plots,
        "_render_figure",
        lambda figure, name, description: plots.Plot(
            name=name, description=description, png=b"", pdf=b"", width_in=1
        ),
    )


def test_machine_and_logging_keys_do_not_separate_sacred_runs(tmp_path):
    keys = "gpu_id", "device", "cuda_id", "wandb_run_name", "log_dir", "label", "hypergroup", "test_nepisode"
    for seed in range(3):
        env_args = {"map_name": "2s3z", "logdir": f"/logs/{seed}"}
        write_sacred_run(tmp_path / str(seed), seed=seed, env_args=env_args, **dict.fromkeys(keys, seed + 1))
    comparison = load_comparison(tmp_path)
    assert get_run_counts(comparison) == {SMAC: {"pymarl:qmix": 3}}
    assert "Runs that differ in label are averaged" in join_notes(comparison)


@pytest.mark.parametrize("key", ["log_std_init", "n_devices", "n_rollout_threads", "dataset_path", "Lambda"])
def test_hyperparameter_with_a_similar_name_separates_sacred_runs(tmp_path, key):
    for seed in range(2):
        write_sacred_run(tmp_path / str(seed), seed=seed, **{key: seed})
    assert load_comparison(tmp_path).methods == [f"pymarl:qmix {key}={value}" for value in range(2)]


def test_pretrained_seeds_are_one_separate_method(tmp_path):
    write_runs(tmp_path / "native", "", "seed=1 start_from=runs/1", "seed=2 start_from=runs/2")
    for seed, path in enumerate(["", "models/1", "models/2"]):
        write_sacred_run(tmp_path / str(seed), seed=seed, checkpoint_path=path, load_step=seed)
    comparison = load_comparison(tmp_path)
    assert get_run_counts(comparison)[SMAC] == {
        "qmix": 1,
        "qmix start_from=pretrained": 2,
        "pymarl:qmix": 1,
        "pymarl:qmix checkpoint_path=pretrained": 2,
    }
    assert "Runs that differ in start_from are averaged" in join_notes(comparison)


@pytest.mark.parametrize("changes", [{"t_max": 50}, {"env_args": {"map_name": "2s3z", "step_mul": 4}}])
def test_excluded_run_changes_no_label_and_no_mean(tmp_path, changes):
    write_sacred_run(tmp_path / "1")
    write_sacred_run(tmp_path / "2", env_args={"map_name": "8m"}, t_max=2000, max_step=2000)
    write_sacred_run(tmp_path / "3", "INTERRUPTED", max_step=0, **changes)
    comparison = load_comparison(tmp_path)
    scores = dataframes.build_scores_frame(comparison)
    included_rows = scores[scores["counted"] > 0][["task", "method", "runs"]].to_numpy().tolist()
    assert included_rows == [[SMAC, "pymarl:qmix", 1], ["smac/8m", "pymarl:qmix", 1]]
    assert [cell.text for cell in tables.build_task_table(comparison, scores, "score").rows[-1][:2]] == [
        "Mean",
        "25.0",
    ]
    assert "different budgets" not in join_notes(comparison)


def test_excluded_default_run_is_not_grouped_with_a_tuned_method(tmp_path):
    write_run(tmp_path / "tuned", "learner.lr=0.01")
    write_run(tmp_path / "default", "seed=1", status="failed")
    assert get_run_counts(load_comparison(tmp_path)) == {SMAC: {"qmix": 1, "qmix lr=0.001": 1}}


def test_copied_sacred_run_is_included_once(tmp_path):
    shutil.copytree(write_sacred_run(tmp_path / "all", seed=1), tmp_path / "selected")
    write_sacred_run(tmp_path / "a_backup", "RUNNING", max_step=900, seed=1)
    update_json(write_sacred_run(tmp_path / "rerun", seed=1) / "run.json", start_time="2024-06-01T10:00:00")
    comparison = load_comparison(tmp_path)
    assert get_run_counts(comparison) == {SMAC: {"pymarl:qmix": 2}}
    assert [run for run, status in get_statuses(comparison).items() if status == "duplicate"] == [
        "a_backup",
        "selected",
    ]
    assert "Excluded from all means" not in join_notes(comparison)


def test_copied_native_run_is_included_once(tmp_path):
    shutil.copytree(write_run(tmp_path / "original"), tmp_path / "second_copy")
    write_run(tmp_path / "backup", status="running", max_progress=0.5)
    metrics_path = write_run(tmp_path / "rerun") / "metrics.jsonl"
    metrics_path.write_text(metrics_path.read_text().replace('"wall_s": ', '"wall_s": 1'))
    comparison = load_comparison(tmp_path, at_step=1_000_000)
    assert dataframes.build_scores_frame(comparison)[["runs", "counted"]].to_numpy().tolist() == [[2, 2]]
    assert (
        dataframes.build_runs_frame(comparison).set_index("run").loc["backup", "reason"]
        == "A copy of original."
    )


def test_incomplete_sacred_directories_are_listed(tmp_path):
    for name, removed_stems in {
        "1": [],
        "2": ["config", "run"],
        "3": ["run", "info"],
        "best": ["config"],
    }.items():
        write_sacred_run(tmp_path / name)
        for stem in removed_stems:
            (tmp_path / name / f"{stem}.json").unlink()
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset" / "info.json").write_text("{}")
    comparison = load_comparison(tmp_path)
    assert get_statuses(comparison) == {
        "1": "finished",
        "2": "unreadable",
        "3": "running",
        "best": "unreadable",
    }
    assert "3 of 4 runs" in join_notes(comparison)


@pytest.mark.parametrize("name", ["metrics.json", "info.json", "run.json"])
def test_one_truncated_sacred_file_is_tolerated(tmp_path, name):
    run = write_sacred_run(tmp_path / "1")
    series = {WIN_RATE: {"steps": [501, 1001], "values": [0.0, 0.25]}}
    (run / "metrics.json").write_text(json.dumps(series))
    (run / name).write_text("")
    (row,) = dataframes.build_runs_frame(load_comparison(run)).to_dict("records")
    assert (row["counted"], row["score"], name in row["reason"]) == (True, 0.25, True)


def test_stale_metrics_file_does_not_hide_a_longer_series(tmp_path):
    run = write_sacred_run(tmp_path / "1")
    (run / "metrics.json").write_text(json.dumps({WIN_RATE: {"steps": [1], "values": [0.25]}}))
    assert qfleet.load_metrics(run)[WIN_RATE].count() == 11


def test_epymarl_smacv2_shares_the_task_of_pymarl2(tmp_path):
    write_sacred_run(tmp_path / "1", env="sc2v2", env_args={"map_name": "protoss_5_vs_5", "time_limit": 150})
    env_args = {"map_name": "10gen_protoss", "capability_config": {"n_units": 5}}
    write_sacred_run(tmp_path / "2", name="vdn", env="sc2wrapped", env_args=env_args)
    assert list(load_comparison(tmp_path).tasks) == ["smacv2/protoss_5_vs_5"]


@pytest.mark.parametrize(
    ("env", "metric", "note"),
    [("irrigation", RETURN, "Scored by return"), ("sc2", WIN_RATE, f"--metric {RETURN}")],
)
def test_constant_win_rate_is_ignored_only_for_custom_environments(tmp_path, env, metric, note):
    comparison = load_comparison(write_sacred_run(tmp_path / "1", env=env))
    assert (comparison.groups[0].metric, note in join_notes(comparison)) == (metric, True)


def test_nested_arguments_are_compared_by_value_and_key_type(tmp_path):
    mappings = "{0: .inf, 1: 2}", "{1: 2, 0: .inf}", "{'0': .inf, '1': 2}"
    for seed, mapping in enumerate(mappings):
        write_run(tmp_path / str(seed), f"env={CUSTOM_ENV}", f"seed={seed}", f"env_args.costs={mapping}")
    assert sorted(methods["qmix"] for methods in get_run_counts(load_comparison(tmp_path)).values()) == [1, 2]


@pytest.mark.usefixtures("stub_plot_rendering")
def test_ignore_key_option_merges_runs(tmp_path):
    for seed in range(2):
        write_run(tmp_path / f"native{seed}", f"env={CUSTOM_ENV}", f"seed={seed}", f"env_args.port={seed}")
        write_sacred_run(tmp_path / str(seed), seed=seed, cluster={"node": seed}, gpu_id=seed)
    options = [f"--ignore-key={key}" for key in ("port", "cluster", "gpu_id")]
    result = invoke_cli("report", str(tmp_path), "--out", str(tmp_path / "report"), *options)
    assert (result.exit_code, result.output.count("± 0.0 (2)")) == (0, 2), result.output
    assert "Runs that differ in env_args.port are averaged" in result.output


@pytest.mark.parametrize(
    ("key", "message"),
    [("learner.gama", "Did you mean 'learner.gamma'"), ("steps", "--at-step"), ("algo", "cannot be ignored")],
)
def test_invalid_ignored_key_is_rejected(tmp_path, key, message):
    with pytest.raises(qfleet.ConfigError, match=message):
        qfleet.report(write_run(tmp_path / "run"), out=tmp_path / "report", ignore_keys=[key])


@pytest.mark.usefixtures("stub_plot_rendering")
def test_report_contains_no_credentials(tmp_path):
    for seed, status in enumerate(["finished", "finished", "failed", "failed"]):
        credential = f"hunter2x{seed}"
        arguments = (
            f"api_key={credential}",
            f"credentials.user={credential}",
            f"url=tcp://me:{credential}@host",
        )
        overrides = f"env={CUSTOM_ENV}", f"seed={seed}", *(f"env_args.{argument}" for argument in arguments)
        native_run = write_run(tmp_path / "runs" / f"native{seed}", *overrides, status=status)
        update_json(native_run / "summary.json", reason=f"Login with {credential} was refused.")
        config = {"env": "custom", "env_args": {"password": credential}, "api_token": credential}
        sacred_run = write_sacred_run(
            tmp_path / "runs" / str(seed), "FAILED" if seed > 1 else "COMPLETED", **config, seed=seed
        )
        update_json(sacred_run / "run.json", fail_trace=[f"ValueError: {credential}"])
    (native_run / "config.yaml").write_text("[")
    report = qfleet.report(tmp_path / "runs", out=tmp_path / "report")
    texts = [report.text, repr(report), *(path.read_text() for path in (tmp_path / "report").iterdir())]
    assert not any("hunter2x" in text for text in texts)
    assert report.scores["counted"].tolist() == [2, 2]
    assert "Login with *** was refused." in report.runs["reason"].tolist()


def test_format_1_run_with_truncation_bootstrapping_is_a_separate_task(tmp_path):
    write_run(tmp_path / "new", f"env={CUSTOM_ENV}")
    config_path = write_run(tmp_path / "old", f"env={CUSTOM_ENV}", "seed=1") / "config.yaml"
    config_path.write_text(f"env: {CUSTOM_ENV}\nalgo: qmix\nseed: 1\nsteps: 1000\n")
    old_task, new_task = (
        dataframes.build_runs_frame(load_comparison(tmp_path)).set_index("run").loc[["old", "new"], "task"]
    )
    assert "bootstrap_on_truncation=true" in old_task
    assert "bootstrap_on_truncation=true" not in new_task
