"""Each method's statistics, aggregated over its tasks."""

from dataclasses import dataclass

import numpy as np

from qfleet.results.aggregation.comparison import Comparison
from qfleet.results.aggregation.statistics import (
    Estimate,
    compute_interquartile_mean,
    compute_probability_of_improvement,
)
from qfleet.results.loading.run import WIN_RATE, FloatArray

SCALED_SCORE = "scaled score"


@dataclass(frozen=True)
class MethodScore:
    """One method's interquartile mean (IQM) and probability of improvement over the baseline."""

    method: str
    task_count: int
    run_count: int
    iqm: Estimate
    shared_task_count: int
    """The number of the method's tasks on which the baseline also has a score."""
    improvement: Estimate | None
    """The probability of improvement. None for the baseline, and if `shared_task_count` is 0."""


@dataclass(frozen=True)
class AggregateScores:
    """The statistics of all methods that have an included run."""

    method_scores: list[MethodScore]
    baseline: str
    task_count: int
    metric: str
    """The metric of the IQMs. It is SCALED_SCORE if the tasks' scores had to be normalized for pooling."""


def _get_normalization(comparison: Comparison, task: str) -> tuple[float, float]:
    """Return the minimum and the range of the included runs' curves on `task`, or (0, 1) for a win rate."""
    if comparison.get_metric(task) == WIN_RATE:
        return 0.0, 1.0
    values = np.concatenate(
        [scored.get_curve()[1] for group in comparison.tasks[task].values() for scored in group.included_runs]
    )
    return values.min(), np.ptp(values) or 1.0


def compute_aggregate_scores(comparison: Comparison, baseline: str) -> AggregateScores:
    """Return each method's statistics in `comparison`, with `baseline` as the reference method."""
    groups_by_method = {
        method: groups for method in comparison.methods if (groups := comparison.get_scored_groups(method))
    }
    tasks = {task for groups in groups_by_method.values() for task in groups}
    metrics = {comparison.get_metric(task) for task in tasks}
    is_scaled = len(tasks) > 1 and metrics != {WIN_RATE}
    normalizations = {
        task: _get_normalization(comparison, task) if is_scaled else (0.0, 1.0) for task in tasks
    }

    def normalize_scores(method: str, task: str) -> FloatArray:
        minimum, value_range = normalizations[task]
        return (groups_by_method[method][task].scores - minimum) / value_range

    method_scores = []
    for method, groups in groups_by_method.items():
        task_scores = [normalize_scores(method, task) for task in groups]
        shared_tasks = [task for task in groups if task in groups_by_method[baseline]]
        improvement = None
        if shared_tasks and method != baseline:
            improvement = compute_probability_of_improvement(
                [normalize_scores(method, task) for task in shared_tasks],
                [normalize_scores(baseline, task) for task in shared_tasks],
            )
        method_scores.append(
            MethodScore(
                method,
                task_count=len(task_scores),
                run_count=sum(map(len, task_scores)),
                iqm=compute_interquartile_mean(task_scores),
                shared_task_count=len(shared_tasks),
                improvement=improvement,
            )
        )
    return AggregateScores(method_scores, baseline, len(tasks), SCALED_SCORE if is_scaled else metrics.pop())
