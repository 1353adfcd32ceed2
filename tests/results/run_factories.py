"""Factories for run directories with synthetic curves, and helpers that group them without rendering."""

import json

import numpy as np

import qfleet
from qfleet.config.serialization import encode_config
from qfleet.results.aggregation.comparison import group_runs
from qfleet.results.loading.discovery import load_runs
from qfleet.results.loading.run import POLICY_LAG, RETURN, STEPS, WALL_TIME, WIN_RATE
from tests.support.cli import REPOSITORY_ROOT

PYMARL2_RUN = REPOSITORY_ROOT / "tests" / "data" / "sacred-pymarl2" / "1"


def write_run(directory, *overrides, win_rate=0.5, returns=10.0, status="finished", max_progress=1.0):
    """Write a qfleet run with an evaluation at every 5% of its budget, up to the fraction `max_progress`.

    `win_rate` and `returns` are constants, functions of the fraction of the budget, or None to omit them.
    """
    config = qfleet.load_config("env=smac/2s3z", "algo=qmix", *overrides, out=directory)
    rows = []
    for progress in (np.arange(round(20 * max_progress) + 1) / 20).tolist():
        counters = {STEPS: round(progress * config.last_step), WALL_TIME: 100 * progress}
        scores = {
            name: value(progress) if callable(value) else value
            for name, value in {WIN_RATE: win_rate, RETURN: returns}.items()
            if value is not None
        }
        rows += [counters | {POLICY_LAG: 4 * progress, "loss": 1 - progress}, counters | scores]
    directory.mkdir(parents=True)
    (directory / "config.yaml").write_bytes(encode_config(config))
    (directory / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (directory / "summary.json").write_text(json.dumps({"status": status, STEPS: rows[-1][STEPS]}))
    return directory


def write_runs(root, *override_strings):
    """Write one run under `root` for each string of space-separated overrides, named by its index."""
    return [
        write_run(root / str(index), *overrides.split()) for index, overrides in enumerate(override_strings)
    ]


def write_sacred_run(directory, status="COMPLETED", max_step=1000, metric=WIN_RATE, **config):
    """Write a PyMARL run that logs `metric` as 0.25 every 100 steps, from step 1 to `max_step` + 1."""
    steps = list(range(1, max_step + 2, 100))
    info = {metric: [0.25] * len(steps), f"{metric}_T": steps, RETURN: steps, f"{RETURN}_T": steps}
    defaults = {
        "name": "qmix",
        "env": "sc2",
        "env_args": {"map_name": "2s3z"},
        "t_max": 1000,
        "test_interval": 100,
    }
    state = {"status": status, "start_time": "2024-05-01T10:00:00.5"}
    directory.mkdir(parents=True)
    for name, value in {"config": defaults | config, "info": info, "run": state}.items():
        (directory / f"{name}.json").write_text(json.dumps(value))
    return directory


def load_comparison(*directories, at_step=None, metric=None, **options):
    """Return the `Comparison` of the runs under `directories`."""
    runs = load_runs(directories, {STEPS, WALL_TIME, WIN_RATE, RETURN, POLICY_LAG, "loss"})
    return group_runs(runs, at_step, metric, **options)


def get_run_counts(comparison):
    """Return the number of runs in `comparison` by task, and then by method."""
    return {
        task: {method: len(group.scored_runs) for method, group in groups.items()}
        for task, groups in comparison.tasks.items()
    }
