"""Task and method labels."""

import pytest

from qfleet.results.aggregation.labels import get_natural_sort_key
from qfleet.results.loading.run import format_value
from qfleet.results.rendering import notes
from tests.results.run_factories import get_run_counts, load_comparison, write_run, write_runs

SMAC, ZERG = "smac/2s3z", "smacv2/zerg_5_vs_5"
CASES = {
    "keys without effect on results": (
        ["", "seed=1 learner.threads=3 log_interval=7 replay.shards=2 checkpoint.interval_s=1 max_wall_s=9"],
        {SMAC: {"qmix": 2}},
    ),
    "task-dependent defaults": (
        ["", "algo=aeqmix", f"env={ZERG}", f"env={ZERG} algo=aeqmix"],
        {SMAC: {"aeqmix": 1, "qmix": 1}, ZERG: {"aeqmix": 1, "qmix": 1}},
    ),
    "override shared by all runs of a task": (
        ["learner.lr=0.01", "algo=vdn learner.lr=0.01", f"env={ZERG} learner.lr=0.02"],
        {SMAC: {"qmix": 1, "vdn": 1}, ZERG: {"qmix": 1}},
    ),
    "one override and the defaults": (
        [f"env={env} {override}" for env in (SMAC, ZERG) for override in ("", "learner.td_lambda=0.9")],
        {env: {"qmix": 1, "qmix td_lambda=0.9": 1} for env in (SMAC, ZERG)},
    ),
    "grid that contains each task's default": (
        [f"env={env} learner.td_lambda={value}" for env in (SMAC, ZERG) for value in (0.4, 0.6)],
        {env: {"qmix td_lambda=0.4": 1, "qmix td_lambda=0.6": 1} for env in (SMAC, ZERG)},
    ),
    "variant without its base method on a task": (
        ["", "learner.lr=0.01", f"env={ZERG} learner.lr=0.01"],
        {SMAC: {"qmix": 1, "qmix lr=0.01": 1}, ZERG: {"qmix lr=0.01": 1}},
    ),
    "preset is one label item": (["", "preset=classic"], {SMAC: {"qmix": 1, "qmix preset=classic": 1}}),
    "execution settings": (
        [
            f"env=skirmish/quickstart {override}"
            for override in ("runtime=serial", "actors.count=4", "env_args.step_delay=0.1")
        ],
        {
            "skirmish/quickstart": {
                "qmix actors.count=4": 1,
                "qmix runtime=serial": 1,
                "qmix step_delay=0.1": 1,
            }
        },
    ),
    "budgets": (
        ["", "stop_at=10.05M seed=1", "stop_at=2M", "steps=500k"],
        {SMAC: {"qmix": 2, "qmix steps=500k": 1, "qmix stop_at=2M": 1}},
    ),
    "env_args separate tasks": (
        ["", "env_args.step_mul=4"],
        {f"{SMAC} step_mul=4": {"qmix": 1}, f"{SMAC} step_mul=8": {"qmix": 1}},
    ),
    "env_args implied by the algorithm": (["", "algo=facmac"], {SMAC: {"facmac": 1, "qmix": 1}}),
    "env_args implied by the seed": (
        [f"env=matrix/random seed={seed}" for seed in (0, 1)],
        {"matrix/random": {"qmix": 2}},
    ),
    "environment seed equal to one run's seed": (
        [f"env=matrix/random env_args.seed=1 seed={seed}" for seed in (0, 1)],
        {"matrix/random": {"qmix": 2}},
    ),
    "environment without a default payoff": (
        [
            f"env=matrix/custom env_args.payoff=[[{payoff}]] algo={algo}"
            for payoff in (1, 2)
            for algo in ("vdn", "aevdn")
        ],
        {f"matrix/custom payoff=[[{payoff}]]": {"aevdn": 1, "vdn": 1} for payoff in (1, 2)},
    ),
}


@pytest.mark.parametrize(("override_strings", "expected"), CASES.values(), ids=CASES)
def test_runs_get_the_expected_labels(tmp_path, override_strings, expected):
    write_runs(tmp_path, *override_strings)
    assert get_run_counts(load_comparison(tmp_path)) == expected


def test_at_step_ignores_the_budget_unless_it_sets_the_lambda_schedule(tmp_path):
    write_runs(
        tmp_path,
        "steps=1M",
        "steps=2M seed=1",
        "stop_at=3M seed=2",
        "algo=aqmix steps=1M",
        "algo=aqmix steps=2M",
    )
    expected = {"aqmix steps=1M": 1, "aqmix steps=2M": 1, "qmix": 3}
    assert get_run_counts(load_comparison(tmp_path, at_step=500_000)) == {SMAC: expected}


def test_missing_key_has_its_default_and_unknown_key_is_compared(tmp_path):
    _, older_config, newer_config = (
        run / "config.yaml" for run in write_runs(tmp_path, "", "seed=1", "seed=2")
    )
    older_config.write_text("env: smac/2s3z\nalgo: qmix\nsteps: 10050000\nseed: 1\n")
    newer_config.write_text(newer_config.read_text() + "learner.novelty: my_file:Custom\nwandb.color: red\n")
    assert get_run_counts(load_comparison(tmp_path)) == {SMAC: {"qmix": 2, "qmix novelty=my_file:Custom": 1}}


def test_notes_report_differences_omitted_from_labels(tmp_path):
    write_runs(tmp_path, "learner.lr=0.01", "algo=facmac learner.lr=0.01")
    write_run(tmp_path / "same_seed", "learner.lr=0.01", returns=11.0)
    comparison = load_comparison(tmp_path)
    assert "Changed from the defaults on every task: lr=0.01." in notes.iter_remarks(comparison, None)
    budget_warning, seed_warning = notes.iter_warnings(comparison)
    assert f"different budgets on {SMAC}" in budget_warning
    assert f"same seed are treated as independent in qmix on {SMAC}" in seed_warning


def test_formatted_values_are_short_distinct_and_sorted_naturally():
    assert [*map(format_value, (10_050_000, 10_050_001, 50_000, 2.0, True, None))] == [
        *("10.05M", "10050001", "50k", "2", "true", "null")
    ]
    assert format_value([0] * 999) != format_value([0] * 998 + [1])
    assert len(format_value([0] * 999)) < 60
    names = ["a 5e-05", "a 0.001", "a 0.01", "a 500k", "a 2M"]
    assert sorted(names, key=get_natural_sort_key) == names != sorted(names)
