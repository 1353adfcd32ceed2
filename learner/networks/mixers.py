"""Mixers, which map the chosen utilities q [M, T, n] and the states [T, state_size] to team values [M, T].

All M ensemble members share one mixer.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from qfleet.core.specs import EnvSpec
from qfleet.learner.components import build_component
from qfleet.learner.config import LearnerConfig
from qfleet.learner.networks.layers import Mlp
from qfleet.learner.registry import MixerName


def _make_hypernetwork(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    layers = OrderedDict(
        hidden=nn.Linear(input_size, hidden_size),
        relu=nn.ReLU(inplace=True),
        output=nn.Linear(hidden_size, output_size),
    )
    return nn.Sequential(layers)


class VdnMixer(nn.Module):
    """The mixer of VDN, which has no parameters."""

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        """Return the sum of `q` over the agents."""
        return q.sum(dim=-1)


def mix_monotonic(q: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, dropout: float = 0.0) -> Tensor:
    """Return ELU(q·|w1| + b1)·|w2| + b2, with `dropout` applied after the ELU.

    With E the mixing width, `q` is [M, T, n], `w1` [T, n, E], `b1` and `w2` [T, E], and `b2` [T].
    """
    hidden = functional.elu(torch.baddbmm(b1[:, None], q.transpose(0, 1), w1.abs()))
    return (functional.dropout(hidden, dropout) * w2.abs()[:, None]).sum(dim=-1).T + b2


class QmixMixer(nn.Module):
    """The mixer of QMIX. Its hypernetworks read only the state, so they run once for all members."""

    def __init__(self, spec: EnvSpec, config: LearnerConfig) -> None:
        super().__init__()
        mixing_width = config.mixing_width
        self.dropout = config.mixer_dropout
        self.w1 = _make_hypernetwork(spec.state_size, config.hypernet_width, spec.n_agents * mixing_width)
        self.b1 = nn.Linear(spec.state_size, mixing_width)
        self.w2 = _make_hypernetwork(spec.state_size, config.hypernet_width, mixing_width)
        self.b2 = _make_hypernetwork(spec.state_size, mixing_width, 1)

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        """Return `mix_monotonic` of `q`, with the weights that the hypernetworks compute from `state`."""
        w1 = self.w1(state).unflatten(1, (q.shape[-1], -1))
        return mix_monotonic(q, w1, self.b1(state), self.w2(state), self.b2(state)[:, 0], self.dropout)


def mix_duplex(scaled_q: Tensor, advantages: Tensor, weights: Tensor) -> Tensor:
    """Return Σ_i Q̃_i + Σ_i (c_i − 1)·stop_gradient(A_i).

    `scaled_q` is Q̃ [M, T, n], `advantages` is A [M, T, n] and `weights` is c [T, n].
    """
    return (scaled_q + (weights - 1) * advantages.detach()).sum(dim=-1)


class QplexMixer(nn.Module):
    """The duplex dueling mixer of QPLEX, with multi-head attention weights on the advantages."""

    def __init__(self, spec: EnvSpec, config: LearnerConfig) -> None:
        super().__init__()
        state_size, n_agents, head_count = spec.state_size, spec.n_agents, config.qplex.heads
        hidden_sizes = [config.hypernet_width] * config.qplex.layers
        self.scale_and_shift = Mlp(state_size, config.hypernet_width, n_agents, members=2)
        self.keys = Mlp(state_size, *hidden_sizes, 1, members=head_count)
        self.by_state = Mlp(state_size, *hidden_sizes, n_agents, members=head_count)
        self.by_action = Mlp(
            state_size + n_agents * spec.n_actions, *hidden_sizes, n_agents, members=head_count
        )

    def compute_weights(self, state: Tensor, joint: Tensor) -> Tensor:
        """Return the positive advantage weights c [T, n] for the one-hot joint actions `joint` [T, n·m]."""
        gates = self.by_state(state).sigmoid() * self.by_action(state, joint).sigmoid()
        weights: Tensor = ((self.keys(state).abs() + 1e-10) * gates).sum(dim=0)
        return weights

    def forward(self, q: Tensor, state: Tensor, best: Tensor, joint: Tensor) -> Tensor:
        """Return `mix_duplex` of `q`. `best` [M, T, n] is each agent's highest available utility."""
        raw_scale, shift = self.scale_and_shift(state)
        scale = raw_scale.abs() + 1e-10
        return mix_duplex(scale * q + shift, scale * (q - best), self.compute_weights(state, joint))


class QplexStarMixer(QplexMixer):
    """The QPLEX mixer with bounded advantage weights."""

    def compute_weights(self, state: Tensor, joint: Tensor) -> Tensor:
        """Return the sigmoid of QPLEX's weights, which lies in (0.5, 1)."""
        return super().compute_weights(state, joint).sigmoid()


_BUILT_IN_MIXERS = {"qmix": QmixMixer, "vdn": VdnMixer, "qplex": QplexMixer, "qplex_star": QplexStarMixer}


def make_mixer(default_name: MixerName | None, spec: EnvSpec, config: LearnerConfig) -> nn.Module:
    """Build the mixer that `learner.mixer` names, else the algorithm's `default_name`, else VDN's."""
    return build_component("mixer", config.mixer or default_name or "vdn", _BUILT_IN_MIXERS, spec, config)
