"""The exploration rate, or the sample weight of superior actions, at which training leaves a fixed point."""

from collections.abc import Callable, Iterable

import numpy as np

from qfleet.analysis.additive_fit import (
    JointAction,
    Shaping,
    ValueTable,
    compute_fixed_point_fit,
    get_next_greedy_action,
    get_superior_mask,
)
from qfleet.learner.algorithms.gvr_formulas import compute_joint_probabilities

MAX_WEIGHT = 2.0**40


def estimate_epsilon_threshold(n_agents: int, n_actions: int, alpha: float, gain: float) -> float:
    """Return GVR's ε₀ for a game with one superior joint action.

    That action differs from the greedy one for every agent, and pays 1 + `gain` times as much.
    """
    return float(n_actions / ((1 + gain / alpha) ** (1 / (n_agents - 1)) + n_actions - 1))


def estimate_weight_threshold(
    n_agents: int, n_actions: int, alpha: float, gain: float, epsilon: float
) -> float:
    """Return GVR's w₀ for the game that `estimate_epsilon_threshold` assumes."""
    eta_1, eta_2 = compute_joint_probabilities(epsilon, n_agents, n_actions)
    return alpha * (eta_2 - eta_1) / (gain * eta_1)


def _find_threshold(predicate: Callable[[float], bool], start: float, grid: Iterable[float]) -> float | None:
    """Return the smallest value ≥ `start` that satisfies `predicate`, or None if none in `grid` does.

    A scan of the increasing `grid` brackets the value, and bisection refines it.
    """
    if predicate(low := start):
        return start
    for high in grid:
        if predicate(high):
            for _ in range(32):
                middle = (low + high) / 2
                low, high = (low, middle) if predicate(middle) else (middle, high)
            return high
        low = high
    return None


def find_epsilon_threshold(
    payoff: ValueTable, node: JointAction, epsilon: float, shaping: Shaping | None
) -> float | None:
    """Return the smallest ε from `epsilon` to 1 at which `node` does not transition to itself, or None."""

    def is_unstable(candidate_epsilon: float) -> bool:
        fit = compute_fixed_point_fit(payoff, candidate_epsilon, node, shaping)
        return get_next_greedy_action(fit, node) != node

    return _find_threshold(is_unstable, epsilon, np.linspace(epsilon, 1, 201)[1:].tolist())


def find_weight_threshold(
    payoff: ValueTable, node: JointAction, epsilon: float, margin: float, shaping: Shaping | None
) -> float | None:
    """Return the smallest sample weight of superior actions at which `node` does not transition to itself.

    The result is None if no weight from 1 to MAX_WEIGHT suffices.
    """
    is_superior = get_superior_mask(payoff, node, margin)

    def is_unstable(weight: float) -> bool:
        fit = compute_fixed_point_fit(payoff, epsilon, node, shaping, np.where(is_superior, weight, 1.0))
        return get_next_greedy_action(fit, node) != node

    grid = np.geomspace(2, MAX_WEIGHT, 40).tolist() if is_superior.any() else []
    return _find_threshold(is_unstable, 1.0, grid)
