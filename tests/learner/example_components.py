"""Custom components for tests: valid ones first, then ones that violate their interface."""

import torch
from torch import nn


def mix_by_sum(q, state, *, scale: float = 1.0):
    return scale * q.sum(dim=-1), {"scale_used": scale}


def mix_with_log_state(q, state):
    return q.sum(dim=-1) * state[:, 0].log()


def compute_one_step_targets(batch, bootstraps, gamma):
    return batch.rewards + gamma * bootstraps * ~batch.terminal


def compute_targets_in_loop(batch, bootstraps, gamma, td_lambda):
    """Return the Q(λ) targets. Axis 0 of `bootstraps` must be time."""
    targets = torch.empty_like(batch.rewards)
    for t in reversed(range(len(targets))):
        next_value = bootstraps[t] if batch.last[t] else torch.lerp(bootstraps[t], targets[t + 1], td_lambda)
        targets[t] = batch.rewards[t] + gamma * next_value * ~batch.terminal[t]
    return targets


def log_td_lambda(batch, td_lambda):
    return batch.rewards, {"received_lambda": td_lambda}


def log_nonfinite_metrics(values):
    metrics = {"nan_metric": torch.nan, "auxiliary_loss": torch.inf, "finite_metric": 2.0}
    return 0 * values.sum(), metrics


def compute_zero_loss(utilities):
    return 0 * utilities.sum()


def compute_absolute_error(values, targets):
    return (values - targets).abs().mean()


class ScaledTarget(nn.Module):
    def __init__(self, trainable: bool = True):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()), requires_grad=trainable)

    def forward(self, batch):
        return self.scale * batch.rewards


def mix_with_extra_axis(q, state):
    return q.sum(dim=-1, keepdim=True)


def compute_targets_with_extra_axis(batch):
    return batch.rewards[:, None]


def compute_unreduced_loss(values, targets):
    return values - targets


def request_unknown_input(batch, weight=1.0):
    return batch.rewards.sum()


def log_reserved_metric(values):
    return values.mean(), {"epsilon": 1.0}


class WrongInputSizeMixer(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layer = nn.Linear(spec.state_size + 1, 1)

    def forward(self, q, state):
        return self.layer(state)


class MissingAxisAgent(nn.Module):
    hidden_size = 1

    def __init__(self, spec):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(spec.n_actions))

    def forward(self, inputs, state):
        return self.bias.expand(len(inputs), -1), state
