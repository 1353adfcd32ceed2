"""GVR's formulas. They accept floats, arrays and tensors, so that `qfleet analyze` needs no torch."""

from typing import Any


def compute_inferior_target(greedy_value: Any, alpha: float) -> Any:
    """Return z − α·|z|, which is below z = `greedy_value` for either sign of z."""
    return greedy_value - alpha * abs(greedy_value)


def compute_joint_probabilities(epsilon: float, n_agents: int, n_actions: int) -> tuple[float, float]:
    """Return the probabilities that all other agents take given non-greedy (η₁) or greedy (η₂) actions."""
    non_greedy_probability = epsilon / n_actions
    return non_greedy_probability ** (n_agents - 1), (1 - epsilon + non_greedy_probability) ** (n_agents - 1)


def compute_replay_weight(margin: Any, alpha: float, epsilon: float, n_agents: int, n_actions: int) -> Any:
    """Return the loss weight of superior experience replay, (α/e₀)·(η₂ − η₁) − η₁ for e₀ = `margin`.

    The weight is negative if exploration at the rate `epsilon` suffices without replay.
    """
    eta_1, eta_2 = compute_joint_probabilities(epsilon, n_agents, n_actions)
    return alpha / margin * (eta_2 - eta_1) - eta_1
