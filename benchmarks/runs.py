"""Temporary training runs for benchmarks."""

import tempfile

import qfleet
from qfleet.bench.end_to_end import compute_steady_state
from qfleet.runs.directory import RunDirectory


def measure_run(*sources, row_filter=lambda row: True):
    """Train, and return the summary plus the steady state of the metric rows that `row_filter` accepts."""
    with tempfile.TemporaryDirectory() as out:
        summary = qfleet.train(*sources, out=out, progress=False)
        return summary | compute_steady_state(list(filter(row_filter, RunDirectory(out).read_metrics())))
