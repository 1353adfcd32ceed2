"""TD targets, as pure functions over the T transitions of a batch."""

import torch
from torch import Tensor

from qfleet.learner.batch import Batch


def count_passes(max_length: int) -> int:
    """Return ⌈log₂ `max_length`⌉, the number of passes that `lambda_returns` makes."""
    return (max_length - 1).bit_length()


def lambda_returns(
    rewards: Tensor,
    bootstraps: Tensor,
    last: Tensor,
    terminal: Tensor,
    gamma: float,
    td_lambda: float | Tensor,
    max_length: int,
) -> Tensor:
    """Return Peng's Q(λ) targets [..., T] for concatenated episodes of at most `max_length` transitions.

    `bootstraps` is [..., T], and `bootstraps[..., t]` is B_{t+1}. `rewards`, `last` and `terminal` are [T].
    `last` marks the last transition of each episode, and `terminal` those that end in a terminal state.

        y_t = r_t                                     on a terminal step
        y_t = r_t + γ·B_{t+1}                         on the last step of a truncated episode
        y_t = r_t + γ·[(1 − λ)·B_{t+1} + λ·y_{t+1}]   otherwise

    This is the linear recurrence y_t = a_t + c_t·y_{t+1}, with c = 0 at the end of each episode. A parallel
    scan, whose stride doubles in each pass, solves it in `count_passes(max_length)` passes.
    """
    bootstraps = torch.where(terminal, 0.0, bootstraps)
    returns = rewards + gamma * torch.where(last, bootstraps, (1 - td_lambda) * bootstraps)
    coefficients = torch.where(last, 0.0, gamma * td_lambda).to(returns.dtype)
    for index in range(count_passes(max_length)):
        returns = returns + coefficients * returns.roll(-(2**index), dims=-1)
        coefficients = coefficients * coefficients.roll(-(2**index), dims=-1)
    return returns


def q_lambda(batch: Batch, bootstraps: Tensor, gamma: float, td_lambda: float | Tensor) -> Tensor:
    """Return the Q(λ) targets [..., T] of `batch`. This is the built-in `learner.target`."""
    max_length = int(batch.lengths.max())
    return lambda_returns(batch.rewards, bootstraps, batch.last, batch.terminal, gamma, td_lambda, max_length)
