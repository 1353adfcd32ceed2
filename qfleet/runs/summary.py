"""The contents of `summary.json` when a run starts or rolls back to a checkpoint."""

import platform
from collections.abc import Sequence

from qfleet.config.run_config import RunConfig
from qfleet.config.serialization import FORMAT
from qfleet.formats.manifest import Manifest
from qfleet.messaging.events import MetricsRow
from qfleet.runs.directory import Summary
from qfleet.system.dependencies import get_package_versions

_COUNTER_KEYS = "env_steps", "episodes", "updates"
_CUMULATIVE_KEYS = "aborted_episodes", "lost_episodes", "restarts", "wall_s"
"""Totals that neither a rollback nor a resume resets."""


def create_summary(config: RunConfig, previous_summary: Summary) -> Summary:
    """Return the summary of a starting run, with the cumulative totals of `previous_summary`."""
    package_versions = get_package_versions("qfleet", "torch", "numpy", "numba")
    return {
        "status": "running",
        "env": config.env,
        "algo": config.algo,
        "seed": config.seed,
        "out": config.out,
        "stop_at": config.last_step,
        **dict.fromkeys(_COUNTER_KEYS, 0),
        **{key: previous_summary.get(key, 0) for key in _CUMULATIVE_KEYS},
        "versions": {"format": FORMAT, "python": platform.python_version(), **package_versions}
        | config.env_config.family.get_versions(),
    }


def get_evaluation_metrics(row: MetricsRow) -> Summary:
    """Return the `test_*` metrics of `row` and its step as `test_env_steps`, or {} for a training row."""
    metrics = {name: value for name, value in row.items() if name.startswith("test_")}
    return metrics and metrics | {"test_env_steps": row["env_steps"]}


def roll_back_summary(summary: Summary, manifest: Manifest | None, rows: Sequence[MetricsRow]) -> Summary:
    """Return `summary` with the counters of `manifest` and the latest evaluation in `rows`."""
    summary = {key: value for key, value in summary.items() if not key.startswith("test_")}
    summary |= {key: getattr(manifest.state.counters, key) if manifest else 0 for key in _COUNTER_KEYS}
    for row in rows:
        summary |= get_evaluation_metrics(row) | {"wall_s": max(summary["wall_s"], row.get("wall_s", 0))}
    return summary
