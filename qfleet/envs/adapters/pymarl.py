"""Reading specs and steps from PyMARL's `MultiAgentEnv` interface, which SMAC and SMACv2 also implement."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import Step


class PymarlEnv(Protocol):
    """The getters of PyMARL's `MultiAgentEnv`."""

    def get_env_info(self) -> Mapping[str, Any]:
        """Return `n_agents`, `n_actions`, `obs_shape`, `state_shape` and `episode_limit`."""

    def get_obs(self) -> ArrayLike:
        """Return each agent's observation."""

    def get_state(self) -> ArrayLike:
        """Return the global state."""

    def get_avail_actions(self) -> ArrayLike:
        """Return each agent's action mask."""


def read_spec(env: PymarlEnv) -> EnvSpec:
    """Return the spec of `env`. A shape with several axes is flattened."""
    info = env.get_env_info()
    return EnvSpec(
        n_agents=int(info["n_agents"]),
        n_actions=int(info["n_actions"]),
        obs_size=int(np.prod(info["obs_shape"])),
        state_size=int(np.prod(info["state_shape"])),
        episode_limit=int(info["episode_limit"]),
    )


def read_step(
    env: PymarlEnv,
    reward: float = 0.0,
    *,
    terminated: bool = False,
    truncated: bool = False,
    won: bool | None = None,
) -> Step:
    """Return the observations of `env` with the given reward and flags. The defaults describe a reset."""
    obs = np.asarray(env.get_obs(), np.float32)
    return Step(
        obs=obs.reshape(len(obs), -1),
        state=np.asarray(env.get_state(), np.float32).ravel(),
        available=np.asarray(env.get_avail_actions(), np.bool_),
        reward=float(reward),
        terminated=terminated,
        truncated=truncated,
        won=won,
    )
