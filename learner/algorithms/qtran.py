"""QTRAN-base: TD learning of a joint value, and penalties that give the utilities' sum the same argmax."""

import torch
from torch import Tensor

from qfleet.learner.algorithms.base import AlgorithmContext, AlgorithmNetworks, Metrics, UpdateContext
from qfleet.learner.algorithms.td import TargetValues, TdAlgorithm
from qfleet.learner.batch import Batch
from qfleet.learner.joint_actions import JointActions
from qfleet.learner.networks.agent import select_greedy_actions
from qfleet.learner.networks.layers import Mlp


class QtranNetworks(AlgorithmNetworks):
    """The agent network, the joint value Q_jt with its per-agent encoder, and the state value V."""

    def __init__(self, context: AlgorithmContext) -> None:
        super().__init__(context)
        spec, width = context.spec, context.config.critic_width
        encoding_size = self.agent.hidden_size + spec.n_actions
        self.encoder = Mlp(encoding_size, encoding_size, encoding_size)
        self.joint = Mlp(spec.state_size + encoding_size, width, width, 1)
        self.value = Mlp(spec.state_size, width, width, 1)

    def compute_joint_values(self, hidden: Tensor, joint_actions: JointActions) -> Tensor:
        """Return Q_jt [M, K], given the agents' `hidden` states [M, K, n, H] at the same rows."""
        ensemble_size = len(hidden)
        encoding = self.encoder(hidden, joint_actions.one_hot.expand(ensemble_size, -1, -1, -1))[0].sum(dim=2)
        values: Tensor = self.joint(joint_actions.state.expand(ensemble_size, -1, -1), encoding)
        return values[0, ..., 0]


class Qtran(TdAlgorithm[QtranNetworks]):
    """QTRAN-base, with one joint value network for all members of the ensemble."""

    networks_class = QtranNetworks
    needs_hidden = True

    def apply_td_update(self, batch: Batch, update_context: UpdateContext) -> tuple[Metrics, TargetValues]:
        """Make one step on the sum of these squared errors, where sg stops the gradient.

        Q_jt(a) − y
        Σ_i Q_i(g) − sg Q_jt(g) + V           weighted by `learner.qtran.greedy_weight`
        min(0, Σ_i Q_i(a) − sg Q_jt(a) + V)   weighted by `learner.qtran.taken_weight`
        """
        online_output, taken = self.unroll(self.online.agent, batch), JointActions.from_batch(batch)
        utilities = online_output.utilities
        target_values = self.compute_target_values(batch, utilities)
        targets = self.compute_targets(batch, target_values, update_context.td_lambda)
        greedy = taken.with_actions(target_values.greedy_actions)
        hidden = taken.select_rows(online_output.hidden, dim=1)
        values = self.online.compute_joint_values(hidden, taken)
        state_values = self.online.value(taken.state)[..., 0]
        with torch.no_grad():
            greedy_values = self.online.compute_joint_values(hidden, greedy)
        greedy_gap = greedy.gather_utilities(utilities).sum(dim=-1) - greedy_values + state_values
        taken_gap = taken.gather_utilities(utilities).sum(dim=-1) - values.detach() + state_values
        errors = (
            batch.compute_squared_error(values, targets)
            + self.config.qtran.greedy_weight * batch.compute_squared_error(greedy_gap, 0.0)
            + self.config.qtran.taken_weight * batch.compute_squared_error(taken_gap.clamp(max=0), 0.0)
        )
        return self.apply_loss(errors, batch, online_output, values, targets), target_values

    @torch.no_grad()
    def compute_target_values(self, batch: Batch, utilities: Tensor) -> TargetValues:
        """Evaluate the online greedy joint action with the target Q_jt."""
        greedy_actions = select_greedy_actions(utilities, batch.available)
        hidden = self.unroll(self.target.agent, batch).hidden
        values = self.target.compute_joint_values(hidden, JointActions(batch, greedy_actions))
        return TargetValues(greedy_actions, values, values.mean(dim=0))
