"""Computation of the learning curves that are plotted for a group of runs."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from qfleet.results.aggregation.comparison import SeedGroup
from qfleet.results.aggregation.scores import ScoredRun
from qfleet.results.aggregation.statistics import compute_confidence_band
from qfleet.results.loading.run import STEPS, WALL_TIME, FloatArray

MAX_BIN_COUNT = 100


@dataclass(frozen=True)
class Curve:
    """The mean curve of one or more runs, with its confidence band."""

    x_values: dict[str, FloatArray]
    """Each point's step under STEPS and, if every run recorded it, its mean time under WALL_TIME."""
    mean: FloatArray
    low: FloatArray
    high: FloatArray
    is_included: bool


def _downsample(values: FloatArray) -> FloatArray:
    """Return the first point of the last axis, followed by the means of at most MAX_BIN_COUNT equal bins."""
    point_count = values.shape[-1]
    bin_starts = np.r_[0, 1 : point_count : max(1, ceil((point_count - 1) / MAX_BIN_COUNT))]
    means: FloatArray = np.add.reduceat(values, bin_starts, axis=-1) / np.diff(bin_starts, append=point_count)
    return means


def _compute_mean_curve(scored_runs: list[ScoredRun], is_included: bool) -> Curve:
    """Return the mean of `scored_runs`, interpolated at the steps of the run with the most points."""
    run_curves = [scored.get_curve() for scored in scored_runs]
    grid = max((steps for steps, _ in run_curves), key=len)
    wall_times = [np.interp(grid, *scored.get_curve(value_column=WALL_TIME)) for scored in scored_runs]
    x_values = {STEPS: grid, WALL_TIME: np.mean(wall_times, axis=0)}
    mean, low, high = compute_confidence_band(
        _downsample(np.array([np.interp(grid, *curve) for curve in run_curves]))
    )
    finite_x_values = {
        name: _downsample(values) for name, values in x_values.items() if np.isfinite(values).all()
    }
    return Curve(finite_x_values, mean, low, high, is_included)


def compute_curves(group: SeedGroup) -> list[Curve]:
    """Return a curve for each excluded run of `group` that has data, then the mean of its included runs."""
    curves = [
        _compute_mean_curve([scored], is_included=False)
        for scored in group.excluded_runs
        if scored.get_curve()[0].size
    ]
    if group.included_runs:
        curves.append(_compute_mean_curve(group.included_runs, is_included=True))
    return curves
