"""Detection of run directories that are copies of one another."""

from collections.abc import Iterable

import numpy as np

from qfleet.results.aggregation.labels import group_by
from qfleet.results.aggregation.scores import ScoredRun
from qfleet.results.loading.run import RETURN, WALL_TIME, WIN_RATE, FloatArray, RunRecord


def _get_history(scored: ScoredRun) -> FloatArray:
    """Return the step, the value and the wall time of each evaluation, with shape [evaluations, 3]."""
    run = scored.run
    metric = next((name for name in (RETURN, WIN_RATE) if run.has_metric(name)), scored.metric)
    return np.column_stack([*run.get_series(metric), run.get_series(metric, value_column=WALL_TIME)[1]])


def _have_same_history(first: FloatArray, second: FloatArray) -> bool:
    """Return whether the histories are equal over the first half of the shorter one.

    Only half is compared because a copy can be older, and a resume discards the latest rows.
    """
    row_count = (min(len(first), len(second)) + 1) // 2
    # A copy of a sacred run can lack metrics.json, which has the times.
    column_count = 2 if np.isnan(first[:, 2]).all() or np.isnan(second[:, 2]).all() else 3
    compared_slice = np.s_[:row_count, :column_count]
    return row_count > 0 and np.array_equal(first[compared_slice], second[compared_slice], equal_nan=True)


def find_duplicates(scored_runs: Iterable[ScoredRun], has_fixed_step: bool) -> dict[RunRecord, RunRecord]:
    """Map each copy among the `scored_runs` of one method and task to the most complete copy of its run.

    Independent runs with the same seed differ in their wall times, or in sacred's `start_time`.
    """
    duplicates: dict[RunRecord, RunRecord] = {}
    for candidates in group_by(
        scored_runs, lambda scored: (scored.settings.seed, scored.run.start_time)
    ).values():
        if len(candidates) == 1:
            continue
        candidates.sort(
            key=lambda scored: (
                scored.get_exclusion_reason(has_fixed_step) is not None,
                -(scored.run.last_evaluated_step or 0),
                scored.run.best_evaluation is None,
                -scored.run.metrics.size,
            )
        )
        histories: dict[RunRecord, FloatArray] = {}
        for scored in candidates:
            history = _get_history(scored)
            if original := next(
                (run for run in histories if _have_same_history(history, histories[run])), None
            ):
                duplicates[scored.run] = original
            else:
                histories[scored.run] = history
    return duplicates
