"""Learning curves and interval plots, sized for a paper's column or page."""

import io
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, product
from math import ceil, isnan
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from qfleet.results.aggregation.aggregate_scores import AggregateScores
from qfleet.results.aggregation.comparison import Comparison
from qfleet.results.aggregation.statistics import Estimate
from qfleet.results.formatting import get_display_scale, get_metric_title
from qfleet.results.loading.run import STEPS, WALL_TIME, WIN_RATE
from qfleet.results.rendering.curves import Curve, compute_curves

MAX_METHODS, MAX_TASKS = 12, 15
"""The limits of one figure. Further methods and tasks continue in the next figure."""
_PAGE_WIDTH_IN, _DPI = 7.0, 200
_COLORS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#222222"),
    *("#56b4e9", "#882255", "#999933", "#332288", "#ee3377", "#888888"),
)
_DASHED, _DOTTED = (0, (4, 1.2)), (0, (1, 1.5))
_GRID_COLOR = "#e6e6e6"
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.labelsize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": _GRID_COLOR,
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "pdf.fonttype": 42,  # TrueType, because publishers reject Type 3 fonts.
    "text.parse_math": False,
}
_CHARACTERS_PER_INCH = 15

CurvesByTask = dict[str, dict[str, list[Curve]]]
"""Curves by task, and then by method."""


@dataclass(frozen=True)
class Plot:
    """A figure, rendered in both file formats."""

    name: str
    """The file name without its extension."""
    description: str
    width_in: float
    png: bytes
    pdf: bytes


def _render_figure(figure: Figure, name: str, description: str) -> Plot:
    png, pdf = io.BytesIO(), io.BytesIO()
    if engine := figure.get_layout_engine():  # Compute the layout once for both formats.
        engine.execute(figure)
    figure.set_layout_engine(None)
    figure.savefig(png, format="png")
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Plot(name, description, figure.get_figwidth(), png.getvalue(), pdf.getvalue())


def _wrap_text(text: str, width_in: float) -> str:
    """Wrap `text` to `width_in` inches at spaces and, if a word is too long, also after "/", ":" or "_"."""
    max_length = int(width_in * _CHARACTERS_PER_INCH)
    wrapper = textwrap.TextWrapper(max_length)
    wrapper.wordsep_re = re.compile(
        r"( |(?<=[/:_])(?=\S))" if len(max(text.split(), key=len)) > max_length else "( )"
    )
    return wrapper.fill(text)


def _get_line_style(method_index: int, is_included: bool = True) -> dict[str, Any]:
    """Return a curve's `Line2D` arguments. Methods 6 to 11 are dashed, since 12 colors look alike."""
    dashes = "-" if method_index < len(_COLORS) / 2 else _DASHED
    return {
        "color": _COLORS[method_index],
        "ls": dashes if is_included else _DOTTED,
        "lw": 1.2 if is_included else 0.8,
    }


def _draw_panel(
    axes: Axes, curves: list[tuple[int, Curve]], metric: str, x_column: str, x_unit: float
) -> None:
    """Draw one task's `curves`, each paired with its method's index, against `x_column` / `x_unit`."""
    for method_index, curve in curves:
        x, scale = curve.x_values[x_column] / x_unit, get_display_scale(metric)
        line_style = _get_line_style(method_index, curve.is_included)
        axes.plot(x, curve.mean * scale, marker="." if len(x) == 1 else "", **line_style)
        if curve.is_included:
            alpha = 0.2 if len(curves) <= 6 else 0.1
            axes.fill_between(
                x, curve.low * scale, curve.high * scale, color=_COLORS[method_index], alpha=alpha, lw=0
            )
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=x_column == STEPS))
    if x_column == STEPS:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if metric == WIN_RATE:
        axes.set(ylim=(-3, 103), yticks=range(0, 101, 25))


def _select_time_unit(max_time_s: float) -> tuple[int, str]:
    """Return the length in seconds and the name of the unit for a time axis that ends at `max_time_s`."""
    if max_time_s > 7200:
        return 3600, "hours"
    return (60, "minutes") if max_time_s > 180 else (1, "seconds")


def _build_curves_figure(
    comparison: Comparison, curves_by_task: CurvesByTask, methods: Sequence[str], x_column: str
) -> Figure:
    panels = {
        task: [(methods.index(method), curve) for method, curves in groups.items() for curve in curves]
        for task, groups in curves_by_task.items()
    }
    all_curves = [pair for curves in panels.values() for pair in curves]
    method_indices = sorted({index for index, _ in all_curves})
    legend = {_wrap_text(methods[index], 4): _get_line_style(index) for index in method_indices}
    if not all(curve.is_included for _, curve in all_curves):
        legend["excluded run"] = _get_line_style(_COLORS.index("#222222"), is_included=False)
    entry_width_in = (
        0.6 + max(len(line) for name in legend for line in name.splitlines()) / _CHARACTERS_PER_INCH
    )

    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count = ceil(len(panels) / column_count)
    width_in = (
        _PAGE_WIDTH_IN if column_count > 1 else max(5.0 if len(legend) > 4 else 3.5, entry_width_in + 0.2)
    )
    legend_column_count = max(1, min(len(legend), int(width_in / entry_width_in)))
    legend_height_in = (
        0.16 * ceil(len(legend) / legend_column_count) * max(name.count("\n") + 1 for name in legend)
    )
    panel_height_in = 1.5 if row_count > 2 else min(0.7 * width_in / column_count + 0.15, 3.0)
    figure = Figure(
        (width_in, row_count * panel_height_in + legend_height_in + 0.35), _DPI, layout="constrained"
    )

    x_unit, x_label = 1, "environment steps"
    if x_column == WALL_TIME:
        x_unit, unit_name = _select_time_unit(max(curve.x_values[WALL_TIME][-1] for _, curve in all_curves))
        x_label = f"wall time ({unit_name})"
    has_single_metric = len({comparison.get_metric(task) for task in panels}) == 1
    for panel_index, (task, curves) in enumerate(panels.items()):
        axes = figure.add_subplot(row_count, column_count, panel_index + 1)
        _draw_panel(axes, curves, comparison.get_metric(task), x_column, x_unit)
        axes.set_title(_wrap_text(task, width_in / column_count - 0.3))
        if panel_index % column_count == 0 or not has_single_metric:
            axes.set_ylabel(get_metric_title(comparison.get_metric(task)))
        if panel_index >= len(panels) - column_count:
            axes.set_xlabel(x_label)
    handles = [Line2D([], [], **line_style) for line_style in legend.values()]
    figure.legend(handles, legend, loc="outside lower center", ncols=legend_column_count, columnspacing=1.2)
    return figure


def _paginate_curves(
    comparison: Comparison, all_curves: CurvesByTask, x_column: str
) -> Iterator[tuple[CurvesByTask, Sequence[str]]]:
    """Yield each figure's curves and methods. A method's index, and so its style, is equal in all figures."""
    for methods in batched(comparison.methods, MAX_METHODS):
        curves_by_task: CurvesByTask = {}
        for task, method in product(all_curves, methods):
            if curves := [curve for curve in all_curves[task].get(method, []) if x_column in curve.x_values]:
                curves_by_task.setdefault(task, {})[method] = curves
        for tasks in batched(curves_by_task, MAX_TASKS):
            yield {task: curves_by_task[task] for task in tasks}, methods


def plot_learning_curves(comparison: Comparison) -> list[Plot]:
    """Return the learning curves against steps and then against wall time, with one panel per task."""
    all_curves = {
        task: {method: compute_curves(group) for method, group in groups.items()}
        for task, groups in comparison.tasks.items()
    }
    plots = []
    with style.context(["default", _STYLE]):
        for x_column, stem, x_title in (
            (STEPS, "curves-steps", "steps"),
            (WALL_TIME, "curves-time", "wall time"),
        ):
            for page_number, (curves, methods) in enumerate(
                _paginate_curves(comparison, all_curves, x_column), 1
            ):
                figure = _build_curves_figure(comparison, curves, methods, x_column)
                name = stem if page_number == 1 else f"{stem}-{page_number}"
                plots.append(_render_figure(figure, name, f"Learning curves against {x_title}"))
    return plots


def _draw_estimate(axes: Axes, row: int, estimate: Estimate, scale: float, color: str) -> None:
    if not isnan(estimate.low):
        bounds = [estimate.low * scale, estimate.high * scale]
        axes.plot(bounds, [row, row], color=color, alpha=0.5, lw=6, solid_capstyle="butt")
    axes.plot(estimate.value * scale, row, "o", color=color, markersize=4, clip_on=False)


def plot_statistics(comparison: Comparison, aggregate: AggregateScores) -> Plot:
    """Return the interval plot of each method's interquartile mean and probability of improvement."""
    has_improvement = any(score.improvement for score in aggregate.method_scores)
    task_count = aggregate.task_count
    names = [
        _wrap_text(
            score.method + f" ({score.task_count} of {task_count} tasks)" * (score.task_count < task_count),
            2.8,
        )
        for score in aggregate.method_scores
    ]
    height_in = 0.6 + len(names) * (0.08 + 0.12 * max(name.count("\n") + 1 for name in names))
    with style.context(["default", _STYLE]):
        figure = Figure(
            (_PAGE_WIDTH_IN if has_improvement else 5.0, max(height_in, 1.0)), _DPI, layout="constrained"
        )
        iqm_axes, *improvement_axes = figure.subplots(1, 1 + has_improvement, squeeze=False)[0]
        for row, score in enumerate(aggregate.method_scores):
            color = _COLORS[comparison.methods.index(score.method) % MAX_METHODS]
            _draw_estimate(iqm_axes, row, score.iqm, get_display_scale(aggregate.metric), color)
            if score.improvement:
                _draw_estimate(improvement_axes[0], row, score.improvement, 1, color)
        iqm_axes.set_yticks(range(len(names)), names)
        iqm_axes.set(xlabel=f"IQM of {get_metric_title(aggregate.metric)}", ylim=(len(names) - 0.5, -0.5))
        for axes in improvement_axes:
            axes.axvline(0.5, color="#888888", linewidth=0.8, zorder=1)
            axes.hlines(range(len(names)), -0.03, 1.03, _GRID_COLOR, linewidth=0.5, zorder=0)
            x_label = _wrap_text(f"probability of improvement over {aggregate.baseline}", 2.5)
            axes.set(xlabel=x_label, xlim=(-0.03, 1.03), ylim=iqm_axes.get_ylim(), yticks=[])
        return _render_figure(figure, "statistics", "Interquartile means and probabilities of improvement")
