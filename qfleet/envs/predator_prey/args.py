"""The `env_args` of predator-prey, and the spec that they determine."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from qfleet.core.settings import Number, PositiveCount, Settings
from qfleet.core.specs import EnvSpec

OBS_WINDOW_SIZE = 5
"""Side length, in cells, of the square around a predator that it observes."""
N_ACTIONS = 6


class PredatorPreyArgs(Settings):
    """The `env_args` of `predator_prey/*`."""

    punishment: Annotated[Number, Field(ge=-1e6, le=0)] = -2.0
    """Reward for a catch that only one predator attempts."""
    size: Annotated[PositiveCount, Field(ge=2, le=100)] = 10
    """Side length of the grid, in cells."""
    predators: Annotated[PositiveCount, Field(ge=2, le=256)] = 8
    """Number of predators, which are the agents."""
    prey: Annotated[PositiveCount, Field(le=256)] = 8
    """Number of prey."""
    episode_limit: Annotated[PositiveCount, Field(le=100_000)] = 200
    """Maximum number of steps in an episode."""
    limit_is_terminal: bool = False
    """Whether reaching `episode_limit` is terminal. If false, values are bootstrapped there."""

    @model_validator(mode="after")
    def _validate_grid_capacity(self) -> Self:
        if self.predators + self.prey > self.size**2:
            raise ValueError(
                f"env_args.predators={self.predators} and env_args.prey={self.prey} do not fit on a grid of "
                f"{self.size**2} cells (env_args.size={self.size})."
            )
        return self

    @property
    def spec(self) -> EnvSpec:
        """The spec. An observation and the state each have a predator channel and a prey channel."""
        obs_size, state_size = 2 * OBS_WINDOW_SIZE**2, 2 * self.size**2
        return EnvSpec(self.predators, N_ACTIONS, obs_size, state_size, self.episode_limit)
