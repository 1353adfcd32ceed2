"""The report's CSV files as DataFrames. Values are not rounded, and win rates are fractions."""

from math import nan

import pandas as pd

from qfleet.results.aggregation.aggregate_scores import AggregateScores
from qfleet.results.aggregation.comparison import Comparison
from qfleet.results.aggregation.published import get_published_scores
from qfleet.results.loading.run import POLICY_LAG

_RUN_COLUMNS = [
    *("run", "task", "method", "seed", "status", "counted", "evaluated_to", "budget", "metric"),
    *("score", "auc", POLICY_LAG, "reason", "location"),
]
_SCORE_COLUMNS = [
    *("task", "method", "metric", "budget", "runs", "counted"),
    *("score", "score_std", "auc", "auc_std", "published"),
]
_STATISTICS_COLUMNS = [
    *("method", "tasks", "runs", "metric", "iqm", "iqm_low", "iqm_high"),
    *("baseline", "shared_tasks", "improvement", "improvement_low", "improvement_high"),
]


def build_runs_frame(comparison: Comparison) -> pd.DataFrame:
    """Return runs.csv, with one row per run. The column `counted` is whether the run is included."""
    grouped_runs = {
        scored.run: (group, scored) for group in comparison.groups for scored in group.scored_runs
    }
    rows = []
    for run in comparison.runs:
        row = {"run": run.name, "status": run.status, "counted": False, "reason": run.reason}
        row |= {"evaluated_to": run.last_evaluated_step, "location": run.redact_text(run.location)}
        if run in comparison.duplicates:
            row |= {"status": "duplicate", "reason": f"A copy of {comparison.duplicates[run].name}."}
        if run in grouped_runs:
            group, scored = grouped_runs[run]
            exclusion_reason, lags = group.exclusion_reasons[run], scored.get_curve(POLICY_LAG)[1]
            row |= {"task": group.label.task, "method": group.label.method, "seed": scored.settings.seed}
            row |= {"budget": scored.budget, "metric": scored.metric}
            row[POLICY_LAG] = lags.mean() if lags.size else nan
            if exclusion_reason is None:
                row |= {"counted": True, "score": scored.score, "auc": scored.auc}
            elif exclusion_reason != run.status:
                row["reason"] = f"{exclusion_reason[0].upper()}{exclusion_reason[1:]}. {run.reason}".strip()
        rows.append(row)
    dtypes = dict.fromkeys(("seed", "evaluated_to", "budget"), "Int64")
    dtypes |= dict.fromkeys(("score", "auc", POLICY_LAG), "float64")
    return pd.DataFrame(rows, columns=_RUN_COLUMNS, dtype=object).astype(dtypes).infer_objects()


def build_scores_frame(comparison: Comparison) -> pd.DataFrame:
    """Return table.csv, with one row per task and method. `counted` is the number of included runs."""
    rows = []
    for task, groups in comparison.tasks.items():
        published_scores = get_published_scores(comparison, task)
        for method, group in groups.items():
            scores = pd.Series(group.scores, dtype="float64")
            aucs = pd.Series([scored.auc for scored in group.included_runs], dtype="float64")
            run_counts = len(group.scored_runs), len(group.included_runs)
            statistics = scores.mean(), scores.std(), aucs.mean(), aucs.std()
            published_score = published_scores.get(group.scored_runs[0].settings.algo, nan)
            rows.append((task, method, group.metric, group.budget, *run_counts, *statistics, published_score))
    return pd.DataFrame(rows, columns=_SCORE_COLUMNS)


def build_statistics_frame(aggregate: AggregateScores | None) -> pd.DataFrame:
    """Return statistics.csv, with one row per method. It is empty if `aggregate` is None."""
    rows = []
    if aggregate:
        for score in aggregate.method_scores:
            improvement_values = (
                aggregate.baseline,
                score.shared_task_count,
                *(score.improvement or [nan] * 3),
            )
            rows.append(
                (
                    score.method,
                    score.task_count,
                    score.run_count,
                    aggregate.metric,
                    *score.iqm,
                    *improvement_values,
                )
            )
    return pd.DataFrame(rows, columns=_STATISTICS_COLUMNS)
