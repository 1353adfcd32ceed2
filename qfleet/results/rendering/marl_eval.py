"""Export to marl-eval's JSON format: {family: {task: {method: {run: {step: {metric: [values]}}}}}}.

marl-eval requires the same methods on each task of a family, with the same number of runs and of steps.
"""

from itertools import starmap
from typing import Any

import numpy as np

from qfleet.results.aggregation.comparison import Comparison
from qfleet.results.aggregation.labels import group_by
from qfleet.results.aggregation.scores import ScoredRun
from qfleet.results.formatting import format_count, format_truncated_list
from qfleet.results.loading.run import RETURN, WIN_RATE

MAX_POINT_COUNT = 101
_METRIC_NAMES = {RETURN: "return", WIN_RATE: "win_rate"}

RunGrid = dict[str, dict[str, list[ScoredRun]]]
"""Runs by task, and then by method."""


def _get_exportable_runs(comparison: Comparison, task: str) -> dict[str, list[ScoredRun]]:
    """Return the included runs of `task` that have a test return, by method."""
    runs_by_method = {
        method: [scored for scored in group.included_runs if scored.get_curve(RETURN)[0].size]
        for method, group in comparison.tasks[task].items()
    }
    return {method: runs for method, runs in runs_by_method.items() if runs}


def _select_complete_subgrid(grid: RunGrid) -> RunGrid:
    """Return a subgrid of `grid` that has the same methods and the same number of runs on every task.

    Each candidate covers the tasks on which one method has enough runs. The one with the most runs is chosen.
    """

    def build_subgrid(reference_method: str, run_count: int) -> RunGrid:
        def has_enough_runs(task: str, method: str) -> bool:
            return len(grid[task].get(method, [])) >= run_count

        tasks = [task for task in grid if has_enough_runs(task, reference_method)]
        methods = [
            method for method in grid[tasks[0]] if all(has_enough_runs(task, method) for task in tasks)
        ]
        return {task: {method: grid[task][method][:run_count] for method in methods} for task in tasks}

    candidates = sorted({(method, len(runs)) for groups in grid.values() for method, runs in groups.items()})
    return max(
        starmap(build_subgrid, candidates), key=lambda subgrid: len(_flatten_grid(subgrid)), default={}
    )


def _flatten_grid(grid: RunGrid) -> list[ScoredRun]:
    return [scored for groups in grid.values() for runs in groups.values() for scored in runs]


def _get_absolute_metrics(scored: ScoredRun, metrics: list[str]) -> dict[str, list[float]] | None:
    """Return `metrics` from the saved evaluation of the best weights, or None if it is missing or unusable.

    The best weights are selected over the whole run, so they do not apply to a smaller budget.
    """
    evaluation = scored.run.best_evaluation
    if (
        evaluation is None
        or scored.budget < scored.settings.budget
        or (WIN_RATE in metrics and not evaluation.wins)
    ):
        return None
    values = {RETURN: evaluation.returns, WIN_RATE: [float(np.mean(evaluation.wins or 0))]}
    return {_METRIC_NAMES[metric]: values[metric] for metric in metrics}


def _export_run(scored: ScoredRun, metrics: list[str], steps: list[int]) -> dict[str, Any]:
    curves = {
        _METRIC_NAMES[metric]: np.interp(steps, *scored.get_curve(metric)).tolist() for metric in metrics
    }
    points: dict[str, Any] = {
        f"step_{index}": {"step_count": step} | {name: [curve[index]] for name, curve in curves.items()}
        for index, step in enumerate(steps)
    }
    final_values = {_METRIC_NAMES[metric]: scored.get_final_values(metric).tolist() for metric in metrics}
    return points | {"absolute_metrics": _get_absolute_metrics(scored, metrics) or final_values}


def export_comparison(comparison: Comparison) -> tuple[dict[str, Any], list[str]]:
    """Return the contents of marl-eval.json, and notes on the runs and evaluations that it omits."""
    tasks_by_family = group_by(comparison.tasks, lambda task: task.partition("/")[0])
    grids = {
        family: _select_complete_subgrid({task: _get_exportable_runs(comparison, task) for task in tasks})
        for family, tasks in tasks_by_family.items()
    }
    exported_runs = [scored for grid in grids.values() for scored in _flatten_grid(grid)]
    point_count = min(
        MAX_POINT_COUNT, max([2, *(len(scored.get_curve(RETURN)[0]) for scored in exported_runs)])
    )
    data: dict[str, Any] = {}
    fallback_count = 0
    for family, grid in grids.items():
        family_runs = _flatten_grid(grid)
        metrics = [
            metric
            for metric in _METRIC_NAMES
            if all(scored.get_curve(metric)[0].size for scored in family_runs)
        ]
        fallback_count += sum(_get_absolute_metrics(scored, metrics) is None for scored in family_runs)
        for task, groups in grid.items():
            min_budget = min(runs[0].budget for runs in groups.values())
            steps = np.linspace(0, min_budget, point_count).round().astype(int).tolist()
            data.setdefault(family, {})[task.partition("/")[2]] = {
                method.replace(",", ";"): {
                    f"run_{index}": _export_run(scored, metrics, steps) for index, scored in enumerate(runs)
                }
                for method, runs in groups.items()
            }

    notes, exported_records = [], {scored.run for scored in exported_runs}
    if omitted_names := [
        scored.run.name
        for group in comparison.groups
        for scored in group.included_runs
        if scored.run not in exported_records
    ]:
        notes.append(
            "marl-eval requires the same methods and number of runs on every task, so marl-eval.json omits "
            f"{format_count(len(omitted_names), 'included run')}: {format_truncated_list(omitted_names)}."
        )
    if fallback_count:
        notes.append(
            "In marl-eval.json, absolute_metrics contains the final evaluations instead of a separate "
            f"evaluation of the best weights for {fallback_count:,} of "
            f"{format_count(len(exported_runs), 'run')}. To use the best weights, run "
            "'qfleet eval RUN --weights best --save' and report without --at-step."
        )
    return data, notes
