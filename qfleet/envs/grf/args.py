"""The `env_args` of Google Research Football, and the spec that they determine."""

from typing import Annotated

from pydantic import Field

from qfleet.core.settings import PositiveCount, Settings
from qfleet.core.specs import EnvSpec

N_ACTIONS = 19
OBS_SIZE = 115


class FootballArgs(Settings):
    """The `env_args` of `grf/*`."""

    agents: Annotated[PositiveCount, Field(le=11)] | None = None
    """Number of controlled players. None selects the AEQMIX paper's number, or all but the goalkeeper."""
    episode_limit: PositiveCount = 150
    """Maximum number of steps in an episode."""
    checkpoints: bool = True
    """Whether to add the checkpoint reward, for moving the ball toward the goal, to the scoring reward."""


def make_football_spec(n_agents: int, episode_limit: int) -> EnvSpec:
    """Return the spec for `n_agents` players. The state is the concatenation of their observations."""
    return EnvSpec(n_agents, N_ACTIONS, OBS_SIZE, n_agents * OBS_SIZE, episode_limit)
