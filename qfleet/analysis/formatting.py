"""Text output of an `AnalysisResult` for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qfleet.analysis.additive_fit import ValueTable, reshape_to_matrix
from qfleet.analysis.payoff_analysis import AnalysisResult

_MAX_TABLE_ENTRIES = 100
"""Larger tables appear only in the output of `--json`."""
_MAX_PRINTED_FITS = 3
_NODE_COLUMNS = (
    ("payoff", "payoff", ""),
    ("ε₀", "epsilon_0", "-"),
    ("exact ε", "exact_epsilon", "never"),
    ("w₀", "weight_0", "-"),
    ("exact w", "exact_weight", "never"),
)
"""Each column's header, its key in a node's result, and its text for None."""


def format_joint_action(action: Sequence[int]) -> str:
    """Return `action` in the form `(0,2)`."""
    return f"({','.join(map(str, action))})"


def _format_table(values: object) -> str:
    matrix = reshape_to_matrix(np.array(values))
    text = np.array2string(matrix, precision=4, suppress_small=True, max_line_width=120)
    return textwrap.indent(text, "    ")


def _format_cell(value: float | None, none_text: str) -> str:
    return f"{none_text if value is None else f'{value:.5g}':>10}"


def _format_dynamics(title: str, dynamics: dict[str, Any], payoff: ValueTable) -> Iterator[str]:
    """Yield the self-transition nodes of `dynamics`, with their thresholds and their fits."""
    nodes, node_count = dynamics["nodes"], len(dynamics["self_transition_nodes"])
    suffix = f". The best {len(nodes)}:" if len(nodes) < node_count else ""
    yield f"\n{title}: {node_count} self-transition node{'s' * (node_count != 1)}{suffix}"
    label_width = 2 * payoff.ndim + 3
    if nodes:
        yield f"  {'node':<{label_width}}" + "".join(f"{header:>10}" for header, _, _ in _NODE_COLUMNS)
    for node in nodes:
        cells = "".join(_format_cell(node[key], none_text) for _, key, none_text in _NODE_COLUMNS)
        yield f"  {format_joint_action(node['action']):<{label_width}}{cells}"
    if payoff.size <= _MAX_TABLE_ENTRIES:
        for node in nodes[:_MAX_PRINTED_FITS]:
            yield f"  The additive fit while {format_joint_action(node['action'])} is greedy:"
            yield _format_table(node["fit"])
    if divergent_count := sum(successor is None for _, successor in dynamics["transitions"]):
        yield f"  The fit diverges to −∞ for {divergent_count} greedy joint actions with a negative value."


def format_analysis(result: AnalysisResult) -> Iterator[str]:
    """Yield the text of `result` in pieces, which the caller joins with newlines."""
    payoff, cover_times = np.array(result["payoff"]), result["draws_to_cover"]
    yield (
        f"Payoff {'×'.join(map(str, payoff.shape))} at ε = {result['epsilon']:g}. "
        f"The maximum is {payoff.max():g}, at {' '.join(map(format_joint_action, result['optima'][:10]))}."
    )
    if payoff.size <= _MAX_TABLE_ENTRIES:
        yield _format_table(payoff)
        if payoff.ndim > 2:
            yield f"Agents with an index below {payoff.ndim // 2} select the row, and the others the column."
    yield (
        f"A uniform policy needs {cover_times['joint']:,.1f} episodes on average to sample every joint "
        f"action, and {cover_times['own']:,.1f} to sample every action of one agent."
    )
    yield from _format_dynamics("Without shaping", result["plain"], payoff)
    yield from _format_dynamics(f"With shaping (α = {result['alpha']:g})", result["shaped"], payoff)
    yield (
        "\nTraining can converge to a self-transition node. It escapes if the exploration rate exceeds the\n"
        "exact ε, or if the sample weight of the superior actions exceeds the exact w.\n"
        "ε₀ and w₀ are GVR's estimates of these two thresholds, with shaping."
    )
