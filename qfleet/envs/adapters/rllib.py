"""The adapter for RLlib's `MultiAgentEnv`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from qfleet.core.errors import ConfigError
from qfleet.envs.adapters.dict_env import AgentDict, DictEnvAdapter
from qfleet.envs.adapters.loading import call_factory, get_parameters
from qfleet.envs.adapters.options import DictEnvOptions
from qfleet.envs.family import EnvArgs
from qfleet.envs.interface import Step


def call_rllib_factory(factory: Callable[..., Any], args: EnvArgs) -> Any:
    """Call `factory` as RLlib does, with `args` as its config. One without parameters gets no config."""
    from ray.rllib.env.env_context import EnvContext

    if not get_parameters(factory):
        return call_factory(factory, args)
    return factory(EnvContext(dict(args), worker_index=0))


class RllibAdapter(DictEnvAdapter):
    """Adapts a `MultiAgentEnv`. The agents that received an observation act in the next step."""

    def __init__(self, env: Any, args: EnvArgs, options: DictEnvOptions) -> None:
        if not hasattr(env, "get_action_space"):
            raise ConfigError(f"{type(env).__name__} is not an RLlib MultiAgentEnv.")
        agent_spaces = {
            agent: (env.get_observation_space(agent), env.get_action_space(agent))
            for agent in _list_possible_agents(env)
        }
        super().__init__(env, args, options, agent_spaces)
        self._done_agents: set[Hashable] = set()

    def reset(self, seed: int) -> Step:
        """Clear the set of terminated and truncated agents, and reset the environment."""
        self._done_agents.clear()
        return super().reset(seed)

    def _get_active_agents(self, obs: AgentDict) -> Sequence[Hashable]:
        return list(obs)

    def _list_missing_agents(
        self, obs: AgentDict, terminated: AgentDict, truncated: AgentDict
    ) -> list[Hashable]:
        """Return no agents if any live agent has an observation: the others are waiting for their turn."""
        if any(agent in obs and not terminated.get(agent) for agent in self._agent_spaces):
            return []
        return [agent for agent in self._agent_spaces if not terminated.get(agent)]

    def _is_episode_done(self, terminated: AgentDict, truncated: AgentDict) -> bool:
        self._done_agents.difference_update(self._acting_agents)
        self._done_agents.update(
            agent for flags in (terminated, truncated) for agent, flag in flags.items() if flag
        )
        return "__all__" in self._done_agents or self._done_agents.issuperset(self._agent_spaces)


def _list_possible_agents(env: Any) -> list[Hashable]:
    """Return all agent IDs, sorted. RLlib builds some lists from sets, whose order varies by process."""
    agents = env.possible_agents or env.agents or env.observation_spaces or vars(env).get("_agent_ids")
    return sorted(agents or env.reset(seed=0)[0], key=lambda agent: (len(str(agent)), str(agent)))
