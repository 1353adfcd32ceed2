"""Layout of the report's results as tables of formatted text."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan, nan
from typing import Any, NamedTuple

import pandas as pd

from qfleet.results.aggregation.aggregate_scores import AggregateScores
from qfleet.results.aggregation.comparison import Comparison
from qfleet.results.aggregation.labels import group_by
from qfleet.results.aggregation.published import PUBLISHED_ALGORITHMS, get_published_scores
from qfleet.results.aggregation.statistics import Estimate
from qfleet.results.formatting import MISSING_VALUE, format_number, get_metric_title
from qfleet.results.loading.run import WIN_RATE, format_value

_MAX_METHOD_COLUMNS = 5
"""A task table is transposed if it has more methods than this, and more methods than tasks."""
_RUNS_HEADER = (
    "Run",
    "Task",
    "Method",
    "Status",
    "Seed",
    "Evaluated to",
    "Budget",
    "Score",
    "Area",
    "Policy lag",
)


class Cell(NamedTuple):
    """The unescaped text of a table cell, and its font weight."""

    text: str
    is_bold: bool = False


@dataclass(frozen=True)
class Table:
    """A table that is independent of the output format."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    text_column_count: int = 1
    """The number of left-aligned columns before the numeric ones."""


def _build_score_cell(record: dict[Any, Any], column: str, best_value: float, show_budget: bool) -> Cell:
    text = format_number(record[column], record["metric"])
    if record["counted"] > 1:
        text += f" ± {format_number(record[f'{column}_std'], record['metric'])}"
    annotations = [f"{record['counted']}" + f" of {record['runs']}" * (record["counted"] < record["runs"])]
    annotations += [f"at {format_value(record['budget'])}"] * show_budget
    return Cell(f"{text} ({', '.join(annotations)})", record[column] == best_value)


def _build_mean_cells(
    comparison: Comparison, tasks: list[str], values: dict[tuple[str, str], float], columns: list[str]
) -> list[Cell]:
    """Return each column's mean of `values` over `tasks`. A column that lacks one of them has no mean."""
    means = [sum(values.get((task, column), nan) for task in tasks) / len(tasks) for column in columns]
    return [Cell(format_number(mean, comparison.get_metric(tasks[0]))) for mean in means]


def build_task_table(comparison: Comparison, scores: pd.DataFrame, column: str) -> Table:
    """Return the `column` of `scores`, "score" or "auc", by task and method, as in the paper's Table 1."""
    published_scores = {
        task: get_published_scores(comparison, task) if column == "score" else {} for task in comparison.tasks
    }
    published_columns = {
        f"{algo.upper()}, published": algo for algo in PUBLISHED_ALGORITHMS if any(published_scores.values())
    }
    columns = [*comparison.methods, *published_columns]
    metrics = {comparison.get_metric(task) for task in comparison.tasks}
    budgets = set(scores["budget"][scores["counted"] > 0]) or set(scores["budget"])
    all_values: dict[tuple[str, str], float] = {}
    rows = []
    for task, records in group_by(scores.to_dict("records"), lambda record: record["task"]).items():
        values = {record["method"]: record[column] for record in records if record["counted"]}
        task_budgets = {record["budget"] for record in records if record["counted"] or not values}
        is_ranked = len(values) > 1 and len(task_budgets) == 1 and comparison.requested_metric is None
        best_value = max(values.values()) if is_ranked else nan
        cells = {
            record["method"]: _build_score_cell(record, column, best_value, show_budget=len(task_budgets) > 1)
            for record in records
        }
        for name, algo in published_columns.items():
            if algo in published_scores[task]:
                values[name] = published_scores[task][algo]
                cells[name] = Cell(format_number(values[name], WIN_RATE))
        all_values |= {(task, name): value for name, value in values.items()}
        annotations = [get_metric_title(comparison.get_metric(task))] * (len(metrics) > 1)
        if len(task_budgets) == 1 and task_budgets != budgets:
            annotations.append(f"at {format_value(min(task_budgets))}")
        rows.append([Cell(", ".join([task, *annotations])), *(cells.get(name, Cell("")) for name in columns)])

    win_rate_tasks = [task for task in comparison.scored_tasks if comparison.get_metric(task) == WIN_RATE]
    tasks_by_family = group_by(win_rate_tasks, lambda task: task.partition("/")[0])
    tasks_by_mean_row = {
        f"Mean of {family}": tasks for family, tasks in tasks_by_family.items() if len(tasks_by_family) > 1
    }
    tasks_by_mean_row["Mean" if len(metrics) == 1 else "Mean win rate"] = win_rate_tasks
    rows += [
        [Cell(name), *_build_mean_cells(comparison, tasks, all_values, columns)]
        for name, tasks in tasks_by_mean_row.items()
        if len(tasks) > 1
    ]

    metric_title = get_metric_title(next(iter(metrics))) if len(metrics) == 1 else "score"
    budget_text = f"{format_value(int(min(budgets)))} steps" if len(budgets) == 1 else "the budget"
    window = (
        f"in the last tenth of {budget_text}" if column == "score" else f"over the whole of {budget_text}"
    )
    caption = (
        f"Mean {metric_title} {window}, ± the standard deviation across seeds. "
        "The number of included runs is in parentheses."
    )
    if len(comparison.methods) <= max(_MAX_METHOD_COLUMNS, len(comparison.tasks)):
        return Table(caption, ["Task", *columns], rows)
    transposed_rows = [[Cell(name), *(row[index] for row in rows)] for index, name in enumerate(columns, 1)]
    return Table(caption, ["Method", *(row[0].text for row in rows)], transposed_rows)


def _format_estimate(estimate: Estimate, metric: str = "") -> str:
    value, low, high = (format_number(number, metric) if metric else f"{number:.2f}" for number in estimate)
    return value if isnan(estimate.low) else f"{value} [{low}, {high}]"


def build_statistics_table(aggregate: AggregateScores) -> Table:
    """Return each method's interquartile mean and probability of improvement."""
    rows = []
    for score in aggregate.method_scores:
        improvement = "baseline" if score.method == aggregate.baseline else MISSING_VALUE
        if score.improvement:
            improvement = _format_estimate(score.improvement)
            if score.shared_task_count < score.task_count:
                improvement += f" on {score.shared_task_count} of {score.task_count} tasks"
        task_count = f"{score.task_count}" + f" of {aggregate.task_count}" * (
            score.task_count < aggregate.task_count
        )
        iqm = _format_estimate(score.iqm, aggregate.metric)
        rows.append([*map(Cell, (score.method, task_count, str(score.run_count), iqm, improvement))])
    caption = (
        f"Interquartile mean (IQM) of the {get_metric_title(aggregate.metric)}, and the probability that a "
        f"run scores higher than a run of {aggregate.baseline}. "
        "95% stratified bootstrap intervals are in brackets."
    )
    return Table(caption, ["Method", "Tasks", "Runs", "IQM", "Probability of improvement"], rows)


def _format_optional(value: Any, format_spec: str = "") -> str:
    return "" if pd.isna(value) else format(value, format_spec)


def build_runs_table(runs: pd.DataFrame) -> Table:
    """Return the status and the scores of each row of `runs`, with the excluded runs first."""
    rows = []
    for record in runs.sort_values("counted", kind="stable").to_dict("records"):
        is_included, reason = record["counted"], record["reason"]
        status = record["status"] + ", excluded" * (not is_included) + f". {reason}" * bool(reason)
        scores = [
            format_number(record[name], record["metric"]) if is_included else "" for name in ("score", "auc")
        ]
        name_cells = [Cell(_format_optional(record[name])) for name in ("run", "task", "method")]
        steps = [_format_optional(record[name], ",") for name in ("evaluated_to", "budget")]
        numbers = (
            _format_optional(record["seed"]),
            *steps,
            *scores,
            _format_optional(record["policy_lag"], ".1f"),
        )
        rows.append([*name_cells, Cell(status, is_bold=not is_included), *map(Cell, numbers)])
    caption = "All runs that were found. Excluded runs are listed first."
    return Table(caption, _RUNS_HEADER, rows, text_column_count=4)
