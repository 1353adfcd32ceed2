"""The result of `qfleet analyze` for one payoff table, as JSON-compatible values."""

from typing import Any

import numpy as np

from qfleet.analysis import thresholds
from qfleet.analysis.additive_fit import (
    JointAction,
    Shaping,
    ValueTable,
    compute_expected_cover_time,
    compute_fixed_point_fit,
    compute_transitions,
    get_superior_mask,
)
from qfleet.core.errors import ConfigError

MAX_AGENTS, MAX_ACTIONS, MAX_JOINT_ACTIONS = 10, 32, 1024
MAX_REPORTED_NODES = 10
MIN_EPSILON = 0.001
"""With a smaller ε, rounding error exceeds the contribution of the rarest joint actions."""

AnalysisResult = dict[str, Any]
"""The return value of `qfleet.analyze`. Its keys are public."""


def analyze_payoff(payoff: ValueTable, epsilon: float, shaping: Shaping) -> AnalysisResult:
    """Analyze `payoff` at `epsilon`, without `shaping` (key `plain`) and with it (key `shaped`).

    Raises ConfigError if the game is too large or a parameter is out of range.
    """
    if payoff.size > MAX_JOINT_ACTIONS or max(payoff.shape) > MAX_ACTIONS or payoff.ndim > MAX_AGENTS:
        raise ConfigError(
            f"analyze takes up to {MAX_AGENTS} agents, {MAX_ACTIONS} actions each and "
            f"{MAX_JOINT_ACTIONS:,} joint actions, but the payoff is {'×'.join(map(str, payoff.shape))}."
        )
    if not MIN_EPSILON <= epsilon <= 1:
        raise ConfigError(f"epsilon should be from {MIN_EPSILON} to 1, not {epsilon}.")
    if not 0 < shaping.alpha < 1:
        raise ConfigError(f"alpha should be between 0 and 1, not {shaping.alpha}.")
    if not 0 <= shaping.margin < np.inf:
        raise ConfigError(f"margin should be a finite number, 0 or more, not {shaping.margin}.")
    return {
        "payoff": payoff.tolist(),
        "epsilon": epsilon,
        "alpha": shaping.alpha,
        "margin": shaping.margin,
        "optima": np.argwhere(payoff == payoff.max()).tolist(),
        "draws_to_cover": {
            "joint": compute_expected_cover_time(payoff.size),
            "own": compute_expected_cover_time(max(payoff.shape)),
        },
        "plain": _analyze_dynamics(payoff, epsilon, shaping.margin, None),
        "shaped": _analyze_dynamics(payoff, epsilon, shaping.margin, shaping),
    }


def _analyze_dynamics(
    payoff: ValueTable, epsilon: float, margin: float, shaping: Shaping | None
) -> dict[str, Any]:
    """Return the transition graph, its self-transition nodes (highest payoff first) and their details."""
    transitions = compute_transitions(payoff, epsilon, shaping)
    fixed_points = [node for node, successor in transitions.items() if node == successor]
    fixed_points.sort(key=lambda node: -payoff[node])
    return {
        "transitions": [
            [list(node), successor and list(successor)] for node, successor in transitions.items()
        ],
        "self_transition_nodes": [list(node) for node in fixed_points],
        "nodes": [
            _analyze_node(payoff, node, epsilon, margin, shaping)
            for node in fixed_points[:MAX_REPORTED_NODES]
        ],
    }


def _analyze_node(
    payoff: ValueTable, node: JointAction, epsilon: float, margin: float, shaping: Shaping | None
) -> dict[str, Any]:
    """Return the fit and the thresholds of `node`. GVR's estimates are None where they are undefined."""
    result = {
        "action": list(node),
        "payoff": float(payoff[node]),
        "fit": np.asarray(compute_fixed_point_fit(payoff, epsilon, node, shaping)).tolist(),
        "exact_epsilon": thresholds.find_epsilon_threshold(payoff, node, epsilon, shaping),
        "exact_weight": thresholds.find_weight_threshold(payoff, node, epsilon, margin, shaping),
        "epsilon_0": None,
        "weight_0": None,
    }
    is_square = payoff.ndim > 1 and len(set(payoff.shape)) == 1
    if shaping and is_square and payoff[node] > 0 and get_superior_mask(payoff, node, margin).any():
        n_agents, n_actions, gain = payoff.ndim, len(payoff), float(payoff.max() / payoff[node] - 1)
        result["epsilon_0"] = thresholds.estimate_epsilon_threshold(n_agents, n_actions, shaping.alpha, gain)
        result["weight_0"] = thresholds.estimate_weight_threshold(
            n_agents, n_actions, shaping.alpha, gain, epsilon
        )
    return result
