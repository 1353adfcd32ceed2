"""Discrete FACMAC and MADDPG: a TD step of the critics, then a policy gradient step through them."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from qfleet.learner.algorithms.base import AlgorithmContext, AlgorithmNetworks, Metrics, UpdateContext
from qfleet.learner.algorithms.td import TargetValues, TdAlgorithm
from qfleet.learner.batch import Batch
from qfleet.learner.joint_actions import JointActions, encode_one_hot
from qfleet.learner.networks.agent import select_greedy_actions
from qfleet.learner.networks.layers import Mlp
from qfleet.learner.networks.mixers import make_mixer
from qfleet.learner.state_dict import Stateful


class Critics(nn.Module, ABC):
    """An ensemble of M action-value networks that are differentiable with respect to the actions."""

    @abstractmethod
    def forward(self, context: AlgorithmContext, rows: JointActions, actions: Tensor) -> Tensor:
        """Return Q [M, K] of the one-hot `actions` [K, n, m]. `rows` only selects the K batch rows."""

    def compute_actor_objective(
        self, context: AlgorithmContext, taken: JointActions, sampled_actions: Tensor
    ) -> Tensor:
        """Return the scalar that the actor maximizes, given its one-hot `sampled_actions` [T, n, m]."""
        return taken.batch.mean(self.forward(context, taken, sampled_actions))


class FacmacCritics(Critics):
    """M feed-forward utility networks of an agent's observation and action, which share one mixer."""

    def __init__(self, context: AlgorithmContext) -> None:
        super().__init__()
        spec, config, width = context.spec, context.config, context.config.critic_width
        self.utility = Mlp(spec.obs_size + spec.n_actions, width, width, 1, members=config.ensemble)
        self.mixer = make_mixer(context.algorithm_spec.mixer, spec, config)

    def forward(self, context: AlgorithmContext, rows: JointActions, actions: Tensor) -> Tensor:
        q = self.utility(rows.select_rows(rows.batch.obs), actions)[..., 0]
        return context.apply_mixer(self.mixer, q, rows.state)


class MaddpgCritics(Critics):
    """M feed-forward networks of the state and the joint action."""

    def __init__(self, context: AlgorithmContext) -> None:
        super().__init__()
        spec, config, width = context.spec, context.config, context.config.critic_width
        input_size = spec.state_size + spec.n_agents * spec.n_actions
        self.joint = Mlp(input_size, width, width, 1, members=config.ensemble)

    def forward(self, context: AlgorithmContext, rows: JointActions, actions: Tensor) -> Tensor:
        values: Tensor = self.joint(rows.state, actions.flatten(1))
        return values[..., 0]

    def compute_actor_objective(
        self, context: AlgorithmContext, taken: JointActions, sampled_actions: Tensor
    ) -> Tensor:
        """Return the mean over agents of Q with that agent's sampled action and the others' stored ones."""
        agent_masks = torch.eye(context.spec.n_agents, dtype=torch.bool, device=sampled_actions.device)
        values = [
            self.forward(context, taken, torch.where(mask, sampled_actions, taken.one_hot))
            for mask in agent_masks[..., None]
        ]
        return taken.batch.mean(torch.stack(values))


class ActorCriticNetworks(AlgorithmNetworks):
    """One agent network, whose outputs are the policy's logits, and an ensemble of critics."""

    critics_class: ClassVar[type[FacmacCritics | MaddpgCritics]]

    def __init__(self, context: AlgorithmContext) -> None:
        super().__init__(context)
        self.critics: Critics = self.critics_class(context)


class FacmacNetworks(ActorCriticNetworks):
    """The actor with factored critics."""

    critics_class = FacmacCritics


class MaddpgNetworks(ActorCriticNetworks):
    """The actor with centralized critics."""

    critics_class = MaddpgCritics


def sample_gumbel_noise(logits: Tensor) -> Tensor:
    """Return standard Gumbel noise with the shape, dtype and device of `logits`."""
    tiny = torch.finfo(logits.dtype).tiny
    return torch.rand_like(logits).clamp_(min=tiny).log_().neg_().log_().neg_()


def sample_straight_through(logits: Tensor, available: Tensor) -> Tensor:
    """Return a one-hot sample of the softmax, with the gradient of the Gumbel-softmax at temperature 1."""
    relaxed = torch.where(available, logits + sample_gumbel_noise(logits), -torch.inf).softmax(dim=-1)
    return encode_one_hot(relaxed.argmax(dim=-1), relaxed.shape[-1]) + (relaxed - relaxed.detach())


class ActorCritic(TdAlgorithm[ActorCriticNetworks]):
    """The update that FACMAC and MADDPG share. A custom loss term is added to the actor's loss."""

    def __init__(self, context: AlgorithmContext) -> None:
        super().__init__(context)
        self.actor_optimizer = context.make_optimizer(
            self.online.agent, self.online.extra, lr=self.config.actor_lr
        )

    def get_value_networks(self) -> list[nn.Module]:
        return [self.online.critics]

    def checkpoint_items(self) -> dict[str, Stateful]:
        return super().checkpoint_items() | {"actor_descent": self.actor_optimizer}

    def apply_td_update(self, batch: Batch, update_context: UpdateContext) -> tuple[Metrics, TargetValues]:
        online_output, taken = self.unroll(self.online.agent, batch), JointActions.from_batch(batch)
        logits, critics = online_output.utilities, self.online.critics
        target_values = self.compute_target_values(batch, logits)
        targets = self.compute_targets(batch, target_values, update_context.td_lambda)
        values = critics(self.context, taken, taken.one_hot)
        metrics = self.optimizer.step(self.config.loss_scale * batch.compute_squared_error(values, targets))

        sampled_actions = sample_straight_through(
            taken.select_rows(logits[0]), taken.select_rows(batch.available)
        )
        critics.requires_grad_(False)
        custom_loss, custom_metrics = self.compute_custom_loss(batch, online_output, values.detach(), targets)
        actor_loss = custom_loss - critics.compute_actor_objective(self.context, taken, sampled_actions)
        metrics |= custom_metrics | self.actor_optimizer.step(actor_loss, "actor_")
        critics.requires_grad_(True)
        return metrics | self.compute_td_metrics(batch, values, targets), target_values

    @torch.no_grad()
    def compute_target_values(self, batch: Batch, utilities: Tensor) -> TargetValues:
        """Evaluate the target actor's most probable joint action with the target critics."""
        logits = self.unroll(self.target.agent, batch).utilities
        greedy = JointActions(batch, select_greedy_actions(logits, batch.available))
        values = self.target.critics(self.context, greedy, greedy.one_hot)
        return TargetValues(greedy.actions, values, values.mean(dim=0))


class Facmac(ActorCritic):
    """FACMAC: all agents' actions are sampled together and evaluated by factored critics."""

    networks_class = FacmacNetworks


class Maddpg(ActorCritic):
    """MADDPG: one agent's action at a time is sampled and evaluated by centralized critics."""

    networks_class = MaddpgNetworks
