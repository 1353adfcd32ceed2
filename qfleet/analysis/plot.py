"""The plot of the transition graph, overlaid on the payoff table."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from numpy.typing import NDArray

from qfleet.analysis.additive_fit import ValueTable, reshape_to_matrix
from qfleet.analysis.payoff_analysis import AnalysisResult
from qfleet.core.errors import ConfigError

_OPTIMAL_COLOR, _SUBOPTIMAL_COLOR, _ARROW_COLOR = "#0072b2", "#d55e00", "#333333"
_CIRCLE_RADIUS = 0.3
"""Radius of a node's circle, in cells."""

Points = NDArray[np.complex128]
"""Positions on the table, as the complex numbers column + row·i."""


def plot_transition_graph(result: AnalysisResult, path: Path) -> None:
    """Write the graphs without and with shaping to `path`. Raises ConfigError if it cannot be written."""
    payoff = np.array(result["payoff"])
    row_count, column_count = reshape_to_matrix(payoff).shape
    cell_inches = float(np.clip(9 / column_count, 0.4, 1.3))
    size_inches = 2 * max(cell_inches * column_count + 1, 4), cell_inches * row_count + 2
    figure = Figure(size_inches, dpi=130, layout="constrained")
    titles = {"plain": "Without shaping", "shaped": f"With shaping, α = {result['alpha']:g}"}
    panels = dict(zip(titles, figure.subplots(1, 2), strict=True))
    for key, axes in panels.items():
        _draw_table(axes, payoff)
        axes.set_title(titles[key])
    figure.suptitle(f"Transitions between greedy joint actions at ε = {result['epsilon']:g}")
    figure.supxlabel(
        "Numbers are payoffs. Circles are self-transition nodes: blue if optimal, orange if not.\n"
        "A dotted circle marks a fit that diverges to −∞.",
        fontsize=9,
    )
    figure.draw_without_rendering()  # Freeze the layout before there are thousands of artists to measure.
    figure.set_layout_engine(None)
    for key, axes in panels.items():
        _draw_graph(axes, payoff, result[key]["transitions"], cell_inches)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"Cannot write the plot '{path}': {error.strerror}.") from None


def _draw_table(axes: Axes, payoff: ValueTable) -> None:
    """Draw `payoff` as a heat map, with each axis labeled by its agents' actions."""
    row_agent_count, agents = payoff.ndim // 2, range(payoff.ndim)
    axes.imshow(reshape_to_matrix(payoff), cmap="Greens", alpha=0.45, interpolation="nearest")
    axes.autoscale(False)
    for axis, agent_slice in (axes.yaxis, slice(row_agent_count)), (axes.xaxis, slice(row_agent_count, None)):
        labels = [",".join(map(str, action)) for action in np.ndindex(payoff.shape[agent_slice])]
        axis.set_ticks(range(len(labels)), labels, fontsize=8)
        axis.set_label_text(f"agent {','.join(map(str, agents[agent_slice]))}" if agents[agent_slice] else "")
    axes.tick_params("x", labelrotation=90 if payoff.ndim > 4 else 0)


def _draw_graph(
    axes: Axes, payoff: ValueTable, transitions: list[list[list[int]]], cell_inches: float
) -> None:
    """Draw each node's payoff, and an arrow to its successor or else a circle."""
    column_count, font_size = reshape_to_matrix(payoff).shape[1], min(11, 14 * cell_inches)

    def get_position(action: list[int]) -> complex:
        row, column = divmod(int(np.ravel_multi_index(action, payoff.shape)), column_count)
        return complex(column, row)

    edges = []
    for node, successor in transitions:
        value, position = payoff[tuple(node)], get_position(node)
        center = position.real, position.imag
        axes.text(*center, f"{value:.3g}", ha="center", va="center", fontsize=font_size)
        if successor is None:
            axes.add_artist(Circle(center, _CIRCLE_RADIUS, fc="none", ec=_ARROW_COLOR, ls=":", lw=1))
        elif successor == node:
            color = _OPTIMAL_COLOR if value == payoff.max() else _SUBOPTIMAL_COLOR
            axes.add_artist(Circle(center, _CIRCLE_RADIUS, fc="none", ec=color, ls="-", lw=2.5))
        else:
            edges.append((position, get_position(successor)))
    starts, ends = np.array(edges, np.complex128).reshape(-1, 2).T
    _draw_arrows(axes, starts[:, None], ends[:, None], alpha=min(1.0, max(0.12, 25 / payoff.size)))


def _draw_arrows(axes: Axes, starts: Points, ends: Points, alpha: float) -> None:
    """Draw curved arrows as two collections, since each of matplotlib's arrow patches takes milliseconds."""
    offsets = ends - starts
    start_fractions, end_fractions = 0.7 * _CIRCLE_RADIUS / abs(offsets), 1 - _CIRCLE_RADIUS / abs(offsets)
    fractions = start_fractions + (end_fractions - start_fractions) * np.linspace(0, 1, 24)
    curves = starts + offsets * (fractions + 0.5j * fractions * (1 - fractions))
    tips, directions = curves[:, -1:], np.sign(curves[:, -1:] - curves[:, -2:-1])
    heads = tips + 0.1 * directions * np.array([0, -1 + 0.4j, -1 - 0.4j])
    for collection_class, points in (LineCollection, curves), (PolyCollection, heads):
        vertices = list(np.stack([points.real, points.imag], axis=-1))
        collection = collection_class(vertices, color=_ARROW_COLOR, alpha=alpha, linewidths=1, clip_on=False)
        axes.add_collection(collection, autolim=False)
