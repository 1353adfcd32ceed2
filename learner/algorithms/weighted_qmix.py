"""Weighted QMIX: an unrestricted Q* provides the targets, and QMIX fits them under a weighted loss."""

from abc import abstractmethod

import torch
from torch import Tensor

from qfleet.learner.algorithms.base import AlgorithmContext, Metrics, UpdateContext
from qfleet.learner.algorithms.td import TargetValues
from qfleet.learner.algorithms.value_decomposition import ValueDecomposition, ValueDecompositionNetworks
from qfleet.learner.batch import Batch
from qfleet.learner.joint_actions import JointActions
from qfleet.learner.networks.agent import select_greedy_actions
from qfleet.learner.networks.factory import make_agent
from qfleet.learner.networks.layers import Mlp


class WeightedQmixNetworks(ValueDecompositionNetworks):
    """QMIX's networks, and those of Q*: one agent network, a feed-forward mixer and a state value."""

    def __init__(self, context: AlgorithmContext) -> None:
        super().__init__(context)
        spec, width = context.spec, context.config.weighted.width
        self.central_agent = make_agent(spec, context.algorithm_spec, context.config, 1)
        self.central_mixer = Mlp(spec.state_size + spec.n_agents, width, width, width, 1)
        self.central_value = Mlp(spec.state_size, width, 1)


class WeightedQmix(ValueDecomposition[WeightedQmixNetworks]):
    """The update of both variants. They differ in the transitions that get the loss weight 1."""

    networks_class = WeightedQmixNetworks

    @property
    def target_member_count(self) -> int:
        return 1

    @abstractmethod
    def get_full_weight_mask(
        self, taken: JointActions, values: Tensor, targets: Tensor, target_values: TargetValues
    ) -> Tensor:
        """Return a mask [M, T] or [T]: true for the loss weight 1, false for `learner.weighted.weight`."""

    def apply_td_update(self, batch: Batch, update_context: UpdateContext) -> tuple[Metrics, TargetValues]:
        online_output, taken = self.unroll(self.online.agent, batch), JointActions.from_batch(batch)
        target_values = self.compute_target_values(batch, online_output.utilities)
        targets = self.compute_targets(batch, target_values, update_context.td_lambda)
        values = self.mix_utilities(self.online.mixer, online_output.utilities, taken)
        has_full_weight = self.get_full_weight_mask(taken, values, targets, target_values)
        weights = torch.where(has_full_weight, 1.0, self.config.weighted.weight)
        weighted_errors = batch.compute_squared_error(values, targets, weights)
        central_errors = batch.compute_squared_error(
            self._compute_central_values(self.online, taken), targets
        )
        metrics = self.apply_loss(weighted_errors + central_errors, batch, online_output, values, targets)
        return metrics | {"attended_share": batch.mean(has_full_weight.float())}, target_values

    @torch.no_grad()
    def compute_target_values(self, batch: Batch, utilities: Tensor) -> TargetValues:
        """Evaluate the online greedy joint action with the target Q*."""
        greedy_actions = select_greedy_actions(utilities, batch.available)
        values = self._compute_central_values(self.target, JointActions(batch, greedy_actions))
        return TargetValues(greedy_actions, values, values[0])

    def _compute_central_values(self, networks: WeightedQmixNetworks, joint_actions: JointActions) -> Tensor:
        """Return Q* [1, K] of `joint_actions`."""
        batch, kernel = joint_actions.batch, self.context.kernels.unroll
        utilities = networks.central_agent.unroll(batch, kernel, return_hidden=False).utilities
        q, state = joint_actions.gather_utilities(utilities)[0], joint_actions.state
        values: Tensor = networks.central_mixer(state, q) + networks.central_value(state)
        return values[..., 0]


class OptimisticallyWeightedQmix(WeightedQmix):
    """OW-QMIX: full weight where QMIX underestimates the target."""

    def get_full_weight_mask(
        self, taken: JointActions, values: Tensor, targets: Tensor, target_values: TargetValues
    ) -> Tensor:
        return values < targets


class CentrallyWeightedQmix(WeightedQmix):
    """CW-QMIX: full weight where the joint action is greedy, or its target exceeds the greedy action's Q*."""

    def get_full_weight_mask(
        self, taken: JointActions, values: Tensor, targets: Tensor, target_values: TargetValues
    ) -> Tensor:
        is_greedy = (taken.actions == taken.select_rows(target_values.greedy_actions)).all(dim=-1)
        return is_greedy | (targets > taken.select_rows(target_values.bootstraps))
