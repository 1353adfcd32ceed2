"""VDN, QMIX and QPLEX, with their ensembles and ablations."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from qfleet.learner.algorithms.base import AlgorithmContext, AlgorithmNetworks, Metrics, UpdateContext
from qfleet.learner.algorithms.td import TargetValues, TdAlgorithm
from qfleet.learner.batch import Batch
from qfleet.learner.joint_actions import JointActions
from qfleet.learner.networks.agent import select_greedy_actions
from qfleet.learner.networks.mixers import make_mixer


class ValueDecompositionNetworks(AlgorithmNetworks):
    """The agent network and one mixer, or a list of `learner.mixers` mixers."""

    def __init__(self, context: AlgorithmContext) -> None:
        super().__init__(context)
        name, config = context.algorithm_spec.mixer, context.config
        mixers = [make_mixer(name, context.spec, config) for _ in range(config.mixers)]
        self.mixer = mixers[0] if len(mixers) == 1 else nn.ModuleList(mixers)


class ValueDecomposition[NetworksT: ValueDecompositionNetworks](TdAlgorithm[NetworksT]):
    """Q-learning of a joint value that a mixer computes from the agents' utilities."""

    networks_class: ClassVar[type[Any]] = ValueDecompositionNetworks

    @property
    def target_member_count(self) -> int:
        return self.config.mixers * (1 if self.config.bootstrap == "average_first" else self.config.ensemble)

    def apply_td_update(self, batch: Batch, update_context: UpdateContext) -> tuple[Metrics, TargetValues]:
        """Make one step of AEQMIX, which is QMIX if M = 1. A prime marks a target network.

        g = argmax_a mean_j Q^j(τ, a)                 for each agent, over its available actions
        B = mean_j Mix′(s, Q′^j(τ, g))                `compute_target_values`
        y_t = r_t + γ·[(1 − λ)·B_{t+1} + λ·y_{t+1}]   `compute_targets`; the scheduler anneals λ
        loss = ½·Σ_j mean_t (Mix(s, Q^j(τ, a)) − y)²
        """
        online_output = self.unroll(self.online.agent, batch)
        target_values = self.compute_target_values(batch, online_output.utilities)
        targets = self.compute_targets(batch, target_values, update_context.td_lambda)
        values = self.mix_utilities(
            self.online.mixer, online_output.utilities, JointActions.from_batch(batch)
        )
        errors = batch.compute_squared_error(values, targets)
        return self.apply_loss(errors, batch, online_output, values, targets), target_values

    @torch.no_grad()
    def compute_target_values(self, batch: Batch, utilities: Tensor) -> TargetValues:
        """Evaluate the greedy joint action g, and reduce the members' values by `learner.bootstrap`.

        By default, g maximizes the mean of the online `utilities`, as in double Q-learning.
        """
        mode, target_utilities = self.config.bootstrap, self.unroll(self.target.agent, batch).utilities
        is_double_q = mode in ("double", "average_first")
        greedy_actions = select_greedy_actions(
            utilities if is_double_q else target_utilities, batch.available
        )
        if mode == "average_first":
            target_utilities = target_utilities.mean(dim=0, keepdim=True)
        values = self.mix_utilities(self.target.mixer, target_utilities, JointActions(batch, greedy_actions))
        if mode not in ("min", "max"):
            return TargetValues(greedy_actions, values, values.mean(dim=0))
        subset = values[torch.randperm(len(values), device=values.device)[: self.config.subset]]
        return TargetValues(
            greedy_actions, values, subset.amin(dim=0) if mode == "min" else subset.amax(dim=0)
        )

    def mix_utilities(self, mixer: nn.Module, utilities: Tensor, joint_actions: JointActions) -> Tensor:
        """Return the joint values [M, K] of `joint_actions`, or [mixers·M, K] for a list of mixers."""
        if isinstance(mixer, nn.ModuleList):
            return torch.cat([self.mix_utilities(member, utilities, joint_actions) for member in mixer])
        q = joint_actions.gather_utilities(utilities)

        def compute_max_utilities() -> Tensor:
            """Return each agent's maximum, or `q` where an episode's last row has no available action."""
            maxima = torch.where(joint_actions.batch.available, utilities.detach(), -torch.inf).amax(dim=-1)
            return torch.maximum(joint_actions.select_rows(maxima, dim=1), q.detach())

        return self.context.apply_mixer(
            mixer,
            q,
            joint_actions.state,
            best=compute_max_utilities,
            joint=lambda: joint_actions.one_hot.flatten(1),
        )
