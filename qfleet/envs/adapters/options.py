"""The keys of `env_args` that configure the adapters. All other keys go to the environment's constructor."""

from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from qfleet.core.settings import PositiveCount, Settings
from qfleet.envs.family import EnvArgs

MaskLayout = Literal["joint", "parts"]
"""A flat mask has one flag for each combination (`joint`), or for each value of each component (`parts`)."""


class AdapterOptions(Settings):
    """The options of every adapter."""

    team_reward: Literal["sum", "mean"] = "sum"
    """Reduction that converts the per-agent rewards of a step to the team reward."""
    episode_limit: PositiveCount | None = None
    """Number of steps after which an episode is truncated. None uses the environment's limit."""
    bootstrap_on_truncation: bool = False
    """Whether a truncated episode bootstraps from its final observation. Otherwise it is terminal."""
    constructor_seed: Literal["auto", "episode", "instance", "never"] = "auto"
    """How often the environment is constructed with a `seed` argument derived from the run's seed."""
    constructor_args: dict[str, Any] | None = None
    """Arguments of the environment's constructor whose names collide with the adapter's options."""

    FORMAT_1_VALUES: ClassVar[EnvArgs] = {"bootstrap_on_truncation": True, "constructor_seed": "never"}
    """The keys that format 1 did not have, with the values that select its behavior."""

    @classmethod
    def from_args(cls, args: EnvArgs) -> Self:
        """Parse the options in `args`, ignoring all other keys."""
        return cls.parse({key: args[key] for key in cls.model_fields if key in args}, "env_args.")

    @classmethod
    def resolve_args(cls, args: EnvArgs) -> dict[str, Any]:
        """Return `args` with the options validated and their defaults filled in."""
        options = cls.from_args(args)
        unused_keys = set() if options.constructor_args else {"constructor_args"}
        return cls._remove_options(args) | options.model_dump(exclude=unused_keys)

    @classmethod
    def upgrade_args(cls, args: EnvArgs) -> dict[str, Any]:
        """Convert format-1 `args` to the current format. Current-format `args` are returned unchanged."""
        if args.keys() >= cls.FORMAT_1_VALUES.keys():
            return dict(args)
        colliding = {key: args[key] for key in (*cls.FORMAT_1_VALUES, "constructor_args") if key in args}
        return {**args, **cls.FORMAT_1_VALUES, **({"constructor_args": colliding} if colliding else {})}

    @classmethod
    def get_constructor_args(cls, args: EnvArgs) -> dict[str, Any]:
        """Return the constructor's arguments, with any `episode_limit`, which the environment may enforce."""
        options = cls.from_args(args)
        limit_args = {} if options.episode_limit is None else {"episode_limit": options.episode_limit}
        return cls._remove_options(args) | limit_args | (options.constructor_args or {})

    @classmethod
    def _remove_options(cls, args: EnvArgs) -> dict[str, Any]:
        return {key: value for key, value in args.items() if key not in cls.model_fields}

    def aggregate_rewards(self, rewards: ArrayLike) -> float:
        """Return the team reward: the sum or the mean of `rewards`, as `team_reward` selects."""
        values = np.asarray(rewards, np.float64)
        return float(values.sum()) / (max(values.size, 1) if self.team_reward == "mean" else 1)


class DictEnvOptions(AdapterOptions):
    """The options of the interfaces that use dicts keyed by agent."""

    global_state_key: str | None = None
    """Key of a Dict observation that contains the global state, which only the mixer receives."""
    action_mask_layout: MaskLayout | None = None
    """Layout of a flat action mask whose length matches both layouts. None makes such a mask an error."""
    time_in_state: bool = True
    """Whether to append the elapsed fraction of a known, terminal time limit to the state."""
    strict_episodes: bool = True
    """Whether a missing observation, or an episode that exceeds an inferred limit, is an error."""

    FORMAT_1_VALUES: ClassVar[EnvArgs] = {
        **AdapterOptions.FORMAT_1_VALUES,
        "global_state_key": None,
        "action_mask_layout": "parts",
        "time_in_state": False,
        "strict_episodes": False,
    }


class RllibOptions(DictEnvOptions):
    """The options of the RLlib adapter."""

    global_state_key: str | None = "state"
    """Key of a Dict observation that contains the global state. The default is RLlib's `ENV_STATE`."""
