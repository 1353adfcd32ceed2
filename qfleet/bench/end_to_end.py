"""Measures the throughput of a short training run."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from qfleet.cluster.driver import run_training
from qfleet.cluster.plan import RunPlan
from qfleet.messaging.events import MetricsRow
from qfleet.progress import ProgressDisplay
from qfleet.runs.directory import RunDirectory


def compute_steady_state(rows: Sequence[MetricsRow]) -> dict[str, float]:
    """Return the throughput between the first and the last of the `rows` that have an update.

    The keys are `steps_per_s`, `update_s` (the mean update time) and `first_update_s` (the wall time of the
    first such row). The result is empty unless there are two such rows with different wall times.
    """
    rows = [row for row in rows if "update_s" in row]
    if len(rows) < 2 or rows[0]["wall_s"] == rows[-1]["wall_s"]:
        return {}
    first, last = rows[0], rows[-1]
    busy_s = sum(b["update_s"] * (b["updates"] - a["updates"]) for a, b in pairwise(rows))
    return {
        "steps_per_s": (last["env_steps"] - first["env_steps"]) / (last["wall_s"] - first["wall_s"]),
        "update_s": busy_s / (last["updates"] - first["updates"]),
        "first_update_s": first["wall_s"],
    }


def measure_training(plan: RunPlan, seconds: float) -> dict[str, float]:
    """Train in a temporary directory for `seconds`, and return the run's `compute_steady_state`."""
    with tempfile.TemporaryDirectory(prefix="qfleet-bench-") as directory:
        config = plan.config.model_copy(update={"out": directory, "max_wall_s": seconds, "log_interval": 200})
        run_training(replace(plan, config=config), ProgressDisplay(config, show_progress=False))
        return compute_steady_state(RunDirectory(directory).read_metrics())
