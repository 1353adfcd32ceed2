"""Greedy-based value representation (GVR): make the optimal joint action the only stable greedy action."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qfleet.learner.algorithms.base import AlgorithmContext, Metrics, UpdateContext
from qfleet.learner.algorithms.gvr_formulas import compute_inferior_target, compute_replay_weight
from qfleet.learner.algorithms.td import TargetValues
from qfleet.learner.algorithms.value_decomposition import ValueDecomposition, ValueDecompositionNetworks
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.episode_buffer import EpisodeBuffer
from qfleet.learner.joint_actions import JointActions
from qfleet.learner.networks.agent import select_greedy_actions
from qfleet.learner.networks.layers import Mlp
from qfleet.learner.optimizer import ClippedOptimizer
from qfleet.learner.state_dict import Stateful


class GvrNetworks(ValueDecompositionNetworks):
    """QMIX's networks, and an ensemble of critics of the greedy policy's state value."""

    def __init__(self, context: AlgorithmContext) -> None:
        super().__init__(context)
        width = context.config.critic_width
        self.critics = Mlp(context.spec.state_size, width, width, 1, members=context.config.gvr.critics)


class _TransitionLabels(NamedTuple):
    """The comparison of a batch's transitions with the greedy policy. Each field is [T]."""

    is_exploratory: Tensor
    """Whether the joint action differs from the greedy one. If so, it is inferior unless its gain is > 0."""
    gains: Tensor
    """G − V̄ − δ for a superior action, otherwise 0. G is the return, and δ the superiority threshold."""
    state_values: Tensor
    """V̄, the mean of the critics."""
    margins: Tensor
    """e₀, the threshold δ relative to |V̄|."""


class Gvr(ValueDecomposition[GvrNetworks]):
    """QMIX with inferior target shaping and superior experience replay."""

    networks_class = GvrNetworks
    is_capturable = False

    def __init__(self, context: AlgorithmContext) -> None:
        super().__init__(context)
        self._gvr_config = context.config.gvr
        self.needs_new_episodes = self._gvr_config.replay
        self.critic_optimizer = context.make_auxiliary_optimizer(
            self.online.critics, self._gvr_config.critic_lr
        )
        self.greedy_buffer = EpisodeBuffer(context.device)
        self.superior_buffer = EpisodeBuffer(context.device)
        """The episodes with a superior action, sorted by descending priority (the sum of their gains)."""

    def get_value_networks(self) -> list[nn.Module]:
        return [self.online.agent, self.online.mixer, self.online.extra]

    def checkpoint_items(self) -> dict[str, Stateful]:
        return super().checkpoint_items() | {
            "critic_descent": self.critic_optimizer,
            "greedy": self.greedy_buffer,
            "superior": self.superior_buffer,
        }

    def get_unused_optimizers(self) -> list[ClippedOptimizer]:
        return [] if self.greedy_buffer.episodes else [self.critic_optimizer]

    def apply_td_update(self, batch: Batch, update_context: UpdateContext) -> tuple[Metrics, TargetValues]:
        config, metrics = self._gvr_config, self._update_critics(update_context.greedy_episodes)
        online_output, taken = self.unroll(self.online.agent, batch), JointActions.from_batch(batch)
        utilities = online_output.utilities
        target_values = self.compute_target_values(batch, utilities)
        targets = self.compute_targets(batch, target_values, update_context.td_lambda)
        labels = self._label_transitions(taken, target_values.greedy_actions)
        if config.shaping:
            greedy = taken.with_actions(target_values.greedy_actions)
            targets = self._shape_inferior_targets(targets, utilities, greedy, labels)
        values = self.mix_utilities(self.online.mixer, utilities, taken)
        errors = batch.compute_squared_error(values, targets)
        if config.replay:
            errors = errors + config.replay_weight * self._replay_superior_episodes(update_context)
            self._update_superior_buffer(update_context.new_episodes)
            metrics["superior_episodes"] = errors.new_full((), len(self.superior_buffer.episodes))
        metrics |= self.apply_loss(errors, batch, online_output, values, targets)
        metrics |= {"superior_share": (labels.gains > 0).float().mean(), "margin_mean": labels.margins.mean()}
        return metrics, target_values

    def _update_critics(self, new_greedy_episodes: Sequence[DeviceEpisode]) -> Metrics:
        """Store `new_greedy_episodes`, and regress the critics on the returns of a sample of the buffer."""
        config, buffer = self._gvr_config, self.greedy_buffer
        buffer.episodes = episodes = [*buffer.episodes, *new_greedy_episodes][-config.greedy_capacity :]
        if not episodes:
            return {}
        indices = torch.randperm(len(episodes))[: config.greedy_batch].tolist()
        batch = Batch.from_episodes([episodes[index] for index in indices])
        values = self.online.critics(batch.state[batch.now])[..., 0]
        errors = batch.compute_squared_error(values, self.context.compute_returns(batch))
        return self.critic_optimizer.step(errors, "critic_")

    @torch.no_grad()
    def _label_transitions(self, taken: JointActions, greedy_actions: Tensor) -> _TransitionLabels:
        """Classify the `taken` actions by comparing their returns with the critics' state values."""
        config, member_values = self._gvr_config, self.online.critics(taken.state)[..., 0]
        state_values = member_values.mean(dim=0)
        threshold = config.margin * state_values.abs()
        if config.adaptive:
            standard_deviation = (member_values - state_values).square().mean(dim=0).sqrt()
            threshold = torch.maximum(threshold, 3 * standard_deviation)
        margins = (threshold / state_values.abs().clamp(min=1e-6)).clamp(min=config.margin)
        is_exploratory = (taken.actions != taken.select_rows(greedy_actions)).any(dim=-1)
        returns = self.context.compute_returns(taken.batch)
        gains = (returns - state_values - threshold).clamp(min=0) * is_exploratory
        return _TransitionLabels(is_exploratory, gains, state_values, margins)

    @torch.no_grad()
    def _shape_inferior_targets(
        self, targets: Tensor, utilities: Tensor, greedy: JointActions, labels: _TransitionLabels
    ) -> Tensor:
        """Return `targets` as [M, T], with a value below that of `greedy` at each inferior transition."""
        greedy_values = self.mix_utilities(self.online.mixer, utilities, greedy)
        # Without this lower bound, a negative greedy value lowers its own targets and diverges.
        bounded_values = torch.maximum(greedy_values, labels.state_values - labels.state_values.abs())
        is_inferior = labels.is_exploratory & (labels.gains == 0)
        return torch.where(
            is_inferior, compute_inferior_target(bounded_values, self._gvr_config.alpha), targets
        )

    def _replay_superior_episodes(self, update_context: UpdateContext) -> Tensor | float:
        """Return the weighted squared error of the highest-priority episodes, and update their priorities."""
        config, spec = self._gvr_config, self.context.spec
        if not (episodes := self.superior_buffer.episodes[: config.replay_batch]):
            return 0.0
        batch = Batch.from_episodes(episodes)
        utilities, taken = self.unroll(self.online.agent, batch).utilities, JointActions.from_batch(batch)
        target_values = self.compute_target_values(batch, utilities)
        targets = self.compute_targets(batch, target_values, update_context.td_lambda)
        labels = self._label_transitions(taken, target_values.greedy_actions)
        self.superior_buffer.priorities[: len(episodes)] = _compute_priorities(batch, labels)
        weights = compute_replay_weight(
            labels.margins, config.alpha, update_context.epsilon, spec.n_agents, spec.n_actions
        ).clamp(min=0)
        values = self.mix_utilities(self.online.mixer, utilities, taken)
        return batch.compute_squared_error(values, targets, weights * (labels.gains > 0))

    @torch.no_grad()
    def _update_superior_buffer(self, new_episodes: Sequence[DeviceEpisode]) -> None:
        """Add `new_episodes`, then keep the `replay_capacity` episodes of highest positive priority."""
        buffer = self.superior_buffer
        if new_episodes:
            batch = Batch.from_episodes(new_episodes)
            utilities = self.unroll(self.online.agent, batch).utilities
            greedy_actions = select_greedy_actions(utilities, batch.available)
            labels = self._label_transitions(JointActions.from_batch(batch), greedy_actions)
            buffer.priorities += _compute_priorities(batch, labels)
            buffer.episodes += new_episodes
        pairs = zip(buffer.priorities, buffer.episodes, strict=True)
        ranked_pairs = sorted((pair for pair in pairs if pair[0] > 0), key=lambda pair: -pair[0])
        del ranked_pairs[self._gvr_config.replay_capacity :]
        buffer.priorities = [priority for priority, _ in ranked_pairs]
        buffer.episodes = [episode for _, episode in ranked_pairs]


def _compute_priorities(batch: Batch, labels: _TransitionLabels) -> list[float]:
    """Return the sum of `labels.gains` over each episode of `batch`."""
    episode_starts = batch.lengths.cumsum() - batch.lengths
    priorities: list[float] = np.add.reduceat(labels.gains.cpu().numpy(), episode_starts).tolist()
    return priorities
