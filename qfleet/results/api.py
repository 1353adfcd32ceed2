"""The Python API of `qfleet report`."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from qfleet.core.errors import ConfigError
from qfleet.core.settings import PositiveCount, Settings, format_suggestion
from qfleet.results.aggregation.aggregate_scores import compute_aggregate_scores
from qfleet.results.aggregation.comparison import group_runs
from qfleet.results.aggregation.labels import group_by
from qfleet.results.loading.discovery import load_runs, read_all_metrics
from qfleet.results.loading.run import POLICY_LAG, RETURN, STEPS, WALL_TIME, WIN_RATE, RunRecord
from qfleet.results.rendering import dataframes, markup, marl_eval, notes, tables
from qfleet.results.rendering.output import ReportDirectory

PAGE_FILE = "report.html"


class _Options(Settings):
    at_step: PositiveCount | None


@dataclass(frozen=True)
class Report:
    """The result of `report`."""

    page: str
    """The location of the HTML page. The other files are in the same directory."""
    notes: list[str]
    """Warnings and remarks on the validity of the comparison."""
    text: str = field(repr=False)
    """The tables and the notes, in Markdown."""
    scores: pd.DataFrame = field(repr=False)
    """The contents of table.csv: one row per task and method."""
    statistics: pd.DataFrame = field(repr=False)
    """The contents of statistics.csv: one row per method."""
    runs: pd.DataFrame = field(repr=False)
    """The contents of runs.csv: one row per run."""


def load_metrics(run: str | Path) -> pd.DataFrame:
    """Return the metrics of the directory `run`, with one column per metric and NaN for no finite value.

    `run` is a qfleet or sacred run, and may still be training. Raises ConfigError.
    """
    return read_all_metrics(run)


def _validate_metric(metric: str, runs: list[RunRecord]) -> None:
    """Raise ConfigError if no run logged `metric`. Suggestions are taken from one run per algorithm."""
    if any(run.has_metric(metric) for run in runs):
        return
    known_metrics: set[str] = set()
    nonempty_runs = [run for run in runs if len(run.metrics)]
    for algorithm_runs in group_by(nonempty_runs, lambda run: run.settings and run.settings.algo).values():
        with suppress(ConfigError):
            known_metrics |= set(read_all_metrics(algorithm_runs[0].location).columns)
    suggestion = format_suggestion(metric, sorted(known_metrics - {metric}))
    raise ConfigError(f"No run has a value for the metric '{metric}'. {suggestion}")


def report(
    *directories: str | Path,
    out: str | Path = "report",
    at_step: int | str | None = None,
    metric: str | None = None,
    baseline: str | None = None,
    ignore_keys: str | Iterable[str] = (),
) -> Report:
    """Write learning curves, tables and statistics for the runs under `directories` to `out`.

    `at_step` scores every run at that step instead of its last. `metric` replaces the win rate or the
    return. `baseline` is the method that the others are compared with. Runs that differ only in
    `ignore_keys` are treated as seeds of one method on one task. Raises ConfigError.
    """
    from qfleet.results.rendering import page, plots

    if not directories:
        raise ConfigError("Specify at least one directory that contains runs.")
    at_step = _Options.parse({"at_step": at_step}).at_step
    output_directory = ReportDirectory(out)
    runs = load_runs(directories, {STEPS, WALL_TIME, WIN_RATE, RETURN, POLICY_LAG, metric or RETURN})
    if metric:
        _validate_metric(metric, runs)
    comparison = group_runs(
        runs, at_step, metric or None, [ignore_keys] if isinstance(ignore_keys, str) else ignore_keys
    )
    baseline = comparison.resolve_baseline(baseline)
    aggregate = compute_aggregate_scores(comparison, baseline) if baseline else None

    marl_eval_data, marl_eval_notes = marl_eval.export_comparison(comparison)
    warnings = list(notes.iter_warnings(comparison))
    remarks = list(notes.iter_remarks(comparison, aggregate))
    frames = {
        "table": dataframes.build_scores_frame(comparison),
        "statistics": dataframes.build_statistics_frame(aggregate),
        "runs": dataframes.build_runs_frame(comparison),
    }
    text_tables = {"table": tables.build_task_table(comparison, frames["table"], "score")}
    curve_plots, statistics_plot = plots.plot_learning_curves(comparison), None
    if aggregate:
        text_tables["statistics"] = tables.build_statistics_table(aggregate)
        statistics_plot = plots.plot_statistics(comparison, aggregate)

    text_files = {f"{name}.csv": markup.format_csv(frame) for name, frame in frames.items()}
    for name, table in text_tables.items():
        text_files[f"{name}.md"] = markup.format_markdown(table, warnings + remarks)
        text_files[f"{name}.tex"] = markup.format_latex(table, warnings + remarks)
    if marl_eval_data:
        text_files["marl-eval.json"] = json.dumps(marl_eval_data, separators=(",", ":"))
    files = {name: text.encode(errors="replace") for name, text in text_files.items()}
    for plot in filter(None, [*curve_plots, statistics_plot]):
        files |= {f"{plot.name}.png": plot.png, f"{plot.name}.pdf": plot.pdf}
    files[PAGE_FILE] = page.render_page(
        comparison=comparison,
        warnings=warnings,
        remarks=remarks + marl_eval_notes,
        scores_table=text_tables["table"],
        statistics_table=text_tables.get("statistics"),
        auc_table=tables.build_task_table(comparison, frames["table"], "auc"),
        runs_table=tables.build_runs_table(frames["runs"]),
        curve_plots=curve_plots,
        statistics_plot=statistics_plot,
        files=files,
    ).encode(errors="replace")
    output_directory.replace_files(files)

    all_notes = warnings + remarks + marl_eval_notes
    *leading_tables, last_table = text_tables.values()
    text = "\n".join(
        [*map(markup.format_markdown, leading_tables), markup.format_markdown(last_table, all_notes)]
    )
    return Report(f"{output_directory.location}/{PAGE_FILE}", all_notes, text, *frames.values())
