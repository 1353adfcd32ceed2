"""The statistics of Agarwal et al., "Deep RL at the Edge of the Statistical Precipice" (2021).

Scores are passed as one array per task, with one value per seed. The bootstrap is stratified: seeds are
resampled within each task, and tasks are never resampled. Intervals are 95% percentile intervals.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qfleet.results.loading.run import FloatArray

_RESAMPLE_COUNT = 10_000
_BAND_RESAMPLE_COUNT = 1000
_INTERVAL_PERCENTILES = 2.5, 97.5


class Estimate(NamedTuple):
    """A point estimate and its confidence interval, whose bounds are NaN if any task has a single seed."""

    value: float
    low: float
    high: float


def _sample_bootstrap_weights(seed_count: int, resample_count: int, rng: np.random.Generator) -> FloatArray:
    """Return seed weights with shape [1 + resample_count, seed_count]. Row 0 is the original sample."""
    uniform = np.full(seed_count, 1 / seed_count)
    return np.vstack([uniform, rng.multinomial(seed_count, uniform, resample_count) / seed_count])


def _create_estimate(values: FloatArray, task_scores: Sequence[FloatArray]) -> Estimate:
    """Return the estimate from a statistic's `values` on the original sample and then on each resample."""
    has_interval = min(map(len, task_scores)) > 1
    low, high = np.percentile(values[1:], _INTERVAL_PERCENTILES) if has_interval else (np.nan, np.nan)
    return Estimate(float(values[0]), float(low), float(high))


def compute_interquartile_mean(task_scores: Sequence[FloatArray]) -> Estimate:
    """Return the mean of all n scores without the ⌊n/4⌋ lowest and highest, with equal weight per task."""
    rng, scores = np.random.default_rng(0), np.concatenate(task_scores)
    order, trim_fraction = np.argsort(scores), len(scores) // 4 / len(scores)
    task_weights = [_sample_bootstrap_weights(len(values), _RESAMPLE_COUNT, rng) for values in task_scores]
    weights = np.hstack(task_weights)[:, order] / len(task_scores)
    trimmed_weights = np.diff(
        np.clip(weights.cumsum(axis=1), trim_fraction, 1 - trim_fraction), prepend=trim_fraction
    )
    return _create_estimate(trimmed_weights @ scores[order] / (1 - 2 * trim_fraction), task_scores)


def compute_probability_of_improvement(
    task_scores: Sequence[FloatArray], baseline_task_scores: Sequence[FloatArray]
) -> Estimate:
    """Return the probability that a run scores above a baseline run, averaged over tasks. A tie is 0.5."""
    rng, total = np.random.default_rng(0), np.zeros(1 + _RESAMPLE_COUNT)
    for scores, baseline_scores in zip(task_scores, baseline_task_scores, strict=True):
        outcomes = (1 + np.sign(scores[:, None] - baseline_scores)) / 2
        weights = _sample_bootstrap_weights(len(scores), _RESAMPLE_COUNT, rng)
        baseline_weights = _sample_bootstrap_weights(len(baseline_scores), _RESAMPLE_COUNT, rng)
        total += (weights @ outcomes * baseline_weights).sum(axis=1)
    return _create_estimate(total / len(task_scores), [*task_scores, *baseline_task_scores])


def compute_confidence_band(curves: FloatArray) -> FloatArray:
    """Return the mean of `curves` [seeds, points] and its lower and upper bounds, with shape [3, points]."""
    means = _sample_bootstrap_weights(len(curves), _BAND_RESAMPLE_COUNT, np.random.default_rng(0)) @ curves
    return np.vstack([means[0], np.percentile(means[1:], _INTERVAL_PERCENTILES, axis=0)])
