"""The dimensions of an environment. The field names are public, and are stored in manifests."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Block:
    """Consecutive entities of one kind in an observation. An entity that is not visible is all zeros."""

    start: int
    """Index of the first entity's first feature."""
    count: int
    """Number of entities."""
    size: int
    """Number of features per entity."""
    first_action: int | None = None
    """The action that targets the first entity, or None if no action targets these entities."""

    @property
    def feature_indices(self) -> range:
        """The observation indices that the block occupies."""
        return range(self.start, self.start + self.count * self.size)


@dataclass(frozen=True)
class Entities:
    """The layout of an observation. Features outside the two blocks describe the observing agent."""

    enemies: Block
    allies: Block
    """The other agents, by index. Action `first_action + j` targets agent j, where j counts all agents."""
    healer_feature: int | None = None
    """Index of a feature outside the blocks that is set in agents who target allies instead of enemies."""

    def get_target_actions(self) -> tuple[range, range]:
        """Return the actions that target enemies and the actions that target allies."""
        enemies, allies = (
            range(0) if block.first_action is None else range(block.first_action, block.first_action + count)
            for block, count in ((self.enemies, self.enemies.count), (self.allies, self.allies.count + 1))
        )
        return enemies, allies

    def get_validation_error(self, spec: "EnvSpec") -> str | None:
        """Return the first way in which this layout is inconsistent with `spec`, or None."""
        block_features = [*self.enemies.feature_indices, *self.allies.feature_indices]
        agent_features = set(range(spec.obs_size)).difference(block_features)
        enemy_actions, ally_actions = self.get_target_actions()
        if len(block_features) + len(agent_features) != spec.obs_size:
            return f"the blocks should not overlap, and should be within obs_size={spec.obs_size}"
        if self.allies.count not in (0, spec.n_agents - 1):
            return f"allies.count={self.allies.count} should be n_agents − 1 = {spec.n_agents - 1}, or 0"
        if not {*enemy_actions, *ally_actions} <= set(range(spec.n_actions)):
            return f"the targeting actions should be within n_actions={spec.n_actions}"
        if self.healer_feature not in (None, *agent_features):
            return f"healer_feature={self.healer_feature} should be an observation index outside the blocks"
        if self.healer_feature is None and not set(enemy_actions).isdisjoint(ally_actions):
            return "actions that target both enemies and allies need a healer_feature"
        return None


@dataclass(frozen=True)
class EnvSpec:
    """The dimensions of an environment's observations, state, actions and episodes."""

    n_agents: int
    n_actions: int
    obs_size: int
    state_size: int
    episode_limit: int
    """Maximum number of steps in an episode."""
    entities: Entities | None = None
    """The observation layout, which `learner.agent=entity` requires."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Invert `dataclasses.asdict`."""
        if entities := values["entities"]:
            entities = Entities(
                Block(**entities["enemies"]), Block(**entities["allies"]), entities["healer_feature"]
            )
        return cls(**{**values, "entities": entities})
