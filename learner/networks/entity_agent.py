"""An agent network that is invariant to the order of the observed entities, after HPN (Hao et al.).

Let e be [1; an entity's features; whether the previous action targeted it], and φ(e) the products of all
pairs of e's entries. The GRU reads the agent's self features and Σ φ(e) over each entity group. Its output
layer gives the utilities of the untargeted actions, and for each group a key k. Targeting e adds k·φ(e) to
a base utility that all targeted actions share.

This equals HPN with linear hypernetworks: weights that are linear in e, applied to e, are weights on φ(e).
So no parameter lies outside the `GruAgent`, ensemble members share none, and the GRU's kernels apply.
"""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from qfleet.core.specs import Block, EnvSpec
from qfleet.learner.batch import Batch
from qfleet.learner.networks.agent import AgentNetwork, GruAgent, StepKernel, UnrollKernel


def _make_constant(values: Tensor) -> nn.Buffer:
    """Return a buffer that follows its module's device and is not stored in checkpoints."""
    return nn.Buffer(values, persistent=False)


class _EntityGroup(nn.Module):
    """The enemies or the allies: their `block` of the observation, and the `actions` that target them."""

    def __init__(self, block: Block, actions: range, n_actions: int) -> None:
        super().__init__()
        self.block, self.actions, self._n_actions = block, actions, n_actions
        pairs = torch.triu_indices(block.size + 2, block.size + 2)
        self.product_count = pairs.shape[1]
        self.left_selector, self.right_selector = (
            _make_constant(torch.eye(block.size + 2)[:, factors]) for factors in pairs
        )
        indices = torch.arange(max(len(actions), block.count))
        # If no action targets this group, the indices are shifted so that they equal no action.
        self.target_actions = _make_constant(indices + actions.start if actions else indices - 2**31)
        # Entry [i, j] is agent j's index among agent i's allies. The diagonal selects a row of zero padding.
        self.ally_indices = _make_constant(
            (indices - (indices > indices[:, None]).long()).fill_diagonal_(block.count)
        )

    def compute_products(self, obs: Tensor, previous_actions: Tensor) -> Tensor:
        """Return φ [B, n, entities, product_count] in action order. It is zero for an invisible entity."""
        block = self.block
        features = obs[..., block.start : block.feature_indices.stop].unflatten(-1, (block.count, block.size))
        if len(self.actions) > block.count:
            index = self.ally_indices[..., None].expand(obs.shape[0], -1, -1, block.size)
            features = functional.pad(features, (0, 0, 0, 1)).gather(2, index)
        is_visible = (features != 0).any(dim=-1)
        was_targeted = is_visible & (previous_actions[..., None] == self.target_actions)
        entities = torch.cat([is_visible[..., None], features, was_targeted[..., None]], dim=-1)
        return (entities @ self.left_selector).mul_(entities @ self.right_selector)

    def compute_scores(self, keys: Tensor, products: Tensor) -> Tensor:
        """Return k·φ [M, B, n, m] for `keys` [M, B, n, product_count], and zero at all other actions."""
        scores = (keys.permute(1, 2, 0, 3) @ products.mT).permute(2, 0, 1, 3)
        return functional.pad(scores, (self.actions.start, self._n_actions - self.actions.stop))


class _EntityFeatures(NamedTuple):
    """The features of some observations. They depend on no parameter."""

    pooled_obs: Tensor
    """The GRU's observation [B, n, size]: the self features, then Σ φ over each group."""
    targets: list[tuple[Tensor, Tensor | None]]
    """For each targeted group, φ and a mask [B, n] of the agents that can target it, or None if all can."""


_FEATURE_CACHE = WeakKeyDictionary[Batch, tuple[_EntityFeatures, Batch]]()
"""Each live batch's features and pooled batch, which the online and the target networks share."""


class EntityAgent(AgentNetwork):
    """A `GruAgent` on pooled entity features, whose outputs score each entity. It needs `spec.entities`."""

    def __init__(self, spec: EnvSpec, members: int, hidden: int) -> None:
        super().__init__(spec, members, hidden)
        entities = spec.entities
        assert entities
        blocks, target_actions = (entities.enemies, entities.allies), entities.get_target_actions()
        enemies, allies = (
            _EntityGroup(block, actions, spec.n_actions)
            for block, actions in zip(blocks, target_actions, strict=True)
        )
        self._groups = [group for group in (enemies, allies) if group.block.count]
        self.groups = nn.ModuleList(self._groups)
        self._healer_feature = entities.healer_feature
        self._is_ally_group = [group is allies for group in self._groups]

        self_features = sorted(set(range(spec.obs_size)).difference(*(b.feature_indices for b in blocks)))
        untargeted_actions = sorted(set(range(spec.n_actions)).difference(*target_actions))
        self.self_feature_indices = _make_constant(torch.tensor(self_features, dtype=torch.long))
        # The GRU treats all targeted actions as one pooled action, whose output is their base utility.
        pooled_action_count = len(untargeted_actions) + 1
        pooled_actions = [
            untargeted_actions.index(action) if action in untargeted_actions else pooled_action_count - 1
            for action in range(spec.n_actions)
        ]
        # Indexed by action + 1, so that −1 (no previous action) maps to itself.
        self.pooled_actions = _make_constant(torch.tensor([-1, *pooled_actions]))
        self.unpooling_matrix = _make_constant(torch.eye(pooled_action_count)[:, pooled_actions])

        key_sizes = [group.product_count for group in self._groups if group.actions]
        self._output_sizes = [pooled_action_count, *key_sizes]
        pooled_obs_size = len(self_features) + sum(group.product_count for group in self._groups)
        pooled_spec = replace(spec, obs_size=pooled_obs_size, n_actions=pooled_action_count, entities=None)
        self.gru = GruAgent(pooled_spec, members, hidden, sum(self._output_sizes))

    def step(
        self, obs: Tensor, previous_actions: Tensor, hidden: Tensor, kernel: StepKernel | None = None
    ) -> tuple[Tensor, Tensor]:
        features = self._compute_features(obs, previous_actions)
        pooled_actions = self.pooled_actions[previous_actions + 1]
        outputs, hidden = self.gru.step(features.pooled_obs, pooled_actions, hidden, kernel)
        return self._compute_utilities(outputs, features), hidden

    def _compute_unroll(self, batch: Batch, kernel: UnrollKernel, return_hidden: bool) -> Tensor:
        if batch not in _FEATURE_CACHE:
            _FEATURE_CACHE[batch] = self._pool_batch(batch)
        features, pooled_batch = _FEATURE_CACHE[batch]
        outputs = kernel(self.gru, pooled_batch, return_hidden)
        if not return_hidden:
            return self._compute_utilities(outputs, features)
        outputs, hidden = outputs.split([sum(self._output_sizes), self.hidden_size], dim=-1)
        return torch.cat([self._compute_utilities(outputs, features), hidden], dim=-1)

    def _pool_batch(self, batch: Batch) -> tuple[_EntityFeatures, Batch]:
        """Return the features of `batch`, and the batch of pooled observations and actions for the GRU."""
        features = self._compute_features(batch.obs, batch.previous_actions)
        actions = self.pooled_actions[batch.actions + 1]
        available = batch.available.new_ones(()).expand(*batch.obs.shape[:2], self.gru.spec.n_actions)
        return features, replace(batch, obs=features.pooled_obs, actions=actions, available=available)

    def _compute_features(self, obs: Tensor, previous_actions: Tensor) -> _EntityFeatures:
        inputs, targets = [obs.index_select(-1, self.self_feature_indices)], []
        for group, is_ally_group in zip(self._groups, self._is_ally_group, strict=True):
            can_target, group_actions = None, previous_actions
            if self._healer_feature is not None:
                can_target = (obs[..., self._healer_feature] != 0) == is_ally_group
                group_actions = previous_actions.where(can_target, -1)
            products = group.compute_products(obs, group_actions)
            inputs.append(products.sum(dim=2) * group.block.count**-0.5)
            if group.actions:
                targets.append((products, can_target))
        return _EntityFeatures(torch.cat(inputs, dim=-1), targets)

    def _compute_utilities(self, gru_outputs: Tensor, features: _EntityFeatures) -> Tensor:
        pooled_utilities, *all_keys = gru_outputs.split(self._output_sizes, dim=-1)
        utilities: Tensor = pooled_utilities @ self.unpooling_matrix
        targeted_groups = [group for group in self._groups if group.actions]
        for group, keys, (products, can_target) in zip(
            targeted_groups, all_keys, features.targets, strict=True
        ):
            scores = group.compute_scores(keys, products)
            utilities = utilities + (scores if can_target is None else scores * can_target[..., None])
        return utilities
