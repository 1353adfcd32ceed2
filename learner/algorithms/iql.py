"""Independent Q-learning (IQL): each agent's utility is trained on the team reward, without a mixer."""

import torch
from torch import Tensor

from qfleet.learner.algorithms.base import AlgorithmNetworks, Metrics, UpdateContext
from qfleet.learner.algorithms.td import TargetValues, TdAlgorithm
from qfleet.learner.batch import Batch
from qfleet.learner.joint_actions import JointActions
from qfleet.learner.networks.agent import select_greedy_actions


class Iql(TdAlgorithm[AlgorithmNetworks]):
    """Double Q-learning for each agent. Its values are [M, n, T], and its targets [n, T]."""

    def apply_td_update(self, batch: Batch, update_context: UpdateContext) -> tuple[Metrics, TargetValues]:
        """Make one step for all agents i and members j. A prime marks a target network.

        g_i = argmax_a mean_j Q^j(τ_i, a)                         over the available actions
        B_i = mean_j Q′^j(τ_i, g_i)                               `compute_target_values`
        y_{i,t} = r_t + γ·[(1 − λ)·B_{i,t+1} + λ·y_{i,t+1}]       `compute_targets`
        loss = `loss_scale`·Σ_j mean_{i,t} (Q^j(τ_i, a_i) − y_i)²
        """
        online_output = self.unroll(self.online.agent, batch)
        target_values = self.compute_target_values(batch, online_output.utilities)
        targets = self.compute_targets(batch, target_values, update_context.td_lambda)
        values = JointActions.from_batch(batch).gather_utilities(online_output.utilities).mT
        errors = batch.compute_squared_error(values, targets)
        return self.apply_loss(errors, batch, online_output, values, targets), target_values

    @torch.no_grad()
    def compute_target_values(self, batch: Batch, utilities: Tensor) -> TargetValues:
        """Evaluate each agent's online greedy action with its target utilities."""
        greedy = JointActions(batch, select_greedy_actions(utilities, batch.available))
        values = greedy.gather_utilities(self.unroll(self.target.agent, batch).utilities).mT
        return TargetValues(greedy.actions, values, values.mean(dim=0))
