"""The least-squares fit of a sum of utilities under ε-greedy exploration, with and without GVR's shaping."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from qfleet.learner.algorithms.gvr_formulas import compute_inferior_target

ValueTable = NDArray[np.float64]
"""One value for each joint action, with one axis for each agent."""
JointAction = tuple[int, ...]
"""One action for each agent."""


@dataclass(frozen=True)
class Shaping:
    """The parameters of GVR's inferior target shaping."""

    alpha: float
    """An inferior action's target is z − alpha·|z|, where z is the value of the greedy joint action."""
    margin: float
    """Relative gain over the greedy joint action's payoff above which a joint action is superior."""


def reshape_to_matrix(table: ValueTable) -> ValueTable:
    """Return `table` as a matrix: the first half of the agents index its rows, and the others its columns."""
    return table.reshape(math.prod(table.shape[: table.ndim // 2]), -1)


def compute_action_probabilities(
    action_counts: tuple[int, ...], epsilon: float, greedy: JointAction
) -> list[NDArray[np.float64]]:
    """Return each agent's ε-greedy distribution over its actions."""
    return [
        epsilon / action_count + (1 - epsilon) * (np.arange(action_count) == greedy_action)
        for action_count, greedy_action in zip(action_counts, greedy, strict=True)
    ]


def compute_additive_fit(
    targets: ValueTable, epsilon: float, greedy: JointAction, weights: ValueTable | None = None
) -> ValueTable:
    """Return the sum of utilities with the least squared error to `targets`, ε-greedy around `greedy`.

    `weights` are sample weights. Without them, the fit is Q(u) = Σ_i E[R | u_i] − (n − 1)·E[R].
    """
    policies = compute_action_probabilities(targets.shape, epsilon, greedy)
    probabilities = reduce(np.multiply.outer, policies)
    if weights is not None:
        agents = zip(targets.shape, np.indices(targets.shape), strict=True)
        design_matrix = np.hstack([np.eye(action_count)[actions.ravel()] for action_count, actions in agents])
        sqrt_weights = np.sqrt(probabilities * weights).ravel()
        utilities = np.linalg.lstsq(design_matrix * sqrt_weights[:, None], targets.ravel() * sqrt_weights)[0]
        return np.reshape(design_matrix @ utilities, targets.shape)
    weighted_targets = probabilities * targets
    conditional_means = [
        np.moveaxis(weighted_targets, agent, 0).reshape(len(policy), -1).sum(axis=1) / policy
        for agent, policy in enumerate(policies)
    ]
    fit: ValueTable = reduce(np.add.outer, conditional_means) - (targets.ndim - 1) * weighted_targets.sum()
    return fit


def get_superior_mask(payoff: ValueTable, greedy: JointAction, margin: float) -> NDArray[np.bool_]:
    """Return which joint actions pay more than `greedy`, by more than the fraction `margin`."""
    is_superior: NDArray[np.bool_] = payoff > payoff[greedy] + margin * abs(payoff[greedy])
    return is_superior


def compute_fixed_point_fit(
    payoff: ValueTable,
    epsilon: float,
    greedy: JointAction,
    shaping: Shaping | None = None,
    weights: ValueTable | None = None,
) -> ValueTable | None:
    """Return the limit of the additive fit while `greedy` stays greedy, or None if it diverges to −∞.

    With `shaping`, all inferior actions share one target that depends on the fit. The fit is linear in that
    target, so the fixed point has a closed form.
    """
    if shaping is None:
        return compute_additive_fit(payoff, epsilon, greedy, weights)
    is_inferior = ~get_superior_mask(payoff, greedy, shaping.margin)
    is_inferior[greedy] = False
    intercept = compute_additive_fit(np.where(is_inferior, 0, payoff), epsilon, greedy, weights)
    slope = compute_additive_fit(is_inferior.astype(np.float64), epsilon, greedy, weights)
    sign = 1.0 if intercept[greedy] >= 0 else -1.0
    feedback = slope[greedy] * compute_inferior_target(sign, shaping.alpha) * sign
    if feedback >= 1:
        return None
    fit: ValueTable = intercept + slope * compute_inferior_target(
        intercept[greedy] / (1 - feedback), shaping.alpha
    )
    return fit


def get_next_greedy_action(fit: ValueTable | None, greedy: JointAction) -> JointAction | None:
    """Return the argmax of `fit`, or None if `fit` is None. Ties prefer `greedy`, then the lowest index."""
    if fit is None:
        return None
    is_maximum = fit >= fit.max() - 1e-11 * abs(fit).max()
    return greedy if is_maximum[greedy] else tuple(np.argwhere(is_maximum)[0].tolist())


def compute_transitions(
    payoff: ValueTable, epsilon: float, shaping: Shaping | None = None
) -> dict[JointAction, JointAction | None]:
    """Map each greedy joint action to the next one, or to None if its fit diverges.

    A joint action that maps to itself is a self-transition node: training can converge to it.
    """
    return {
        node: get_next_greedy_action(compute_fixed_point_fit(payoff, epsilon, node, shaping), node)
        for node in np.ndindex(payoff.shape)
    }


def compute_expected_cover_time(item_count: int) -> float:
    """Return the expected number of uniform samples until each of `item_count` items has been sampled."""
    return float(item_count * (1 / np.arange(1, item_count + 1)).sum())
