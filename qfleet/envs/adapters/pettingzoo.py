"""The adapter for PettingZoo's parallel API."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import AECEnv, ParallelEnv

from qfleet.core.errors import ConfigError
from qfleet.envs.adapters.dict_env import AgentDict, DictEnvAdapter, unwrap_env
from qfleet.envs.adapters.options import DictEnvOptions
from qfleet.envs.family import EnvArgs


class PettingZooAdapter(DictEnvAdapter):
    """Adapts a `ParallelEnv`. The agents in `env.agents` act, and the episode ends when none is left."""

    def __init__(self, env: Any, args: EnvArgs, options: DictEnvOptions) -> None:
        if isinstance(env, AECEnv):
            raise ConfigError(f"{env} is an AEC environment. qfleet requires PettingZoo's parallel API.")
        agents = env.possible_agents if hasattr(env, "possible_agents") else ()
        agent_spaces = {agent: (env.observation_space(agent), env.action_space(agent)) for agent in agents}
        super().__init__(env, args, options, agent_spaces, _infer_state_space(env))

    def _get_active_agents(self, obs: AgentDict) -> Sequence[Hashable]:
        return list(self._env.agents)

    def _list_missing_agents(
        self, obs: AgentDict, terminated: AgentDict, truncated: AgentDict
    ) -> list[Hashable]:
        return [
            agent
            for agent in self._agent_spaces
            if truncated.get(agent) and not terminated.get(agent) and agent not in obs
        ]

    def _is_episode_done(self, terminated: AgentDict, truncated: AgentDict) -> bool:
        return not self._acting_agents


def _infer_state_space(env: Any) -> Space[Any] | None:
    """Return the space of `env.state()`, or None if it has no state. Resets `env` if it declares no space."""
    if getattr(type(unwrap_env(env)), "state", None) in (None, ParallelEnv.state, AECEnv.state):
        return None
    if isinstance(declared_space := getattr(env, "state_space", None), Space):
        return declared_space
    env.reset(seed=0)
    try:
        return spaces.Box(-np.inf, np.inf, np.shape(env.state()))
    except NotImplementedError:
        return None
