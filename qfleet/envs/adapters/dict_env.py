"""The base adapter for environments whose observations, actions and rewards are dicts keyed by agent."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from qfleet.core.errors import ConfigError
from qfleet.core.specs import EnvSpec
from qfleet.envs.adapters.common import close_env, get_win_flag, seed_globals
from qfleet.envs.adapters.options import DictEnvOptions
from qfleet.envs.adapters.rendering import render_scene
from qfleet.envs.adapters.spaces import (
    MASK_KEY,
    ActionSpaceEncoder,
    FlattenFunction,
    find_state_space,
    make_flattener,
)
from qfleet.envs.family import EnvArgs
from qfleet.envs.interface import Step, parse_flag
from qfleet.envs.scenes import Scene

AgentDict = Mapping[Hashable, Any]
"""One value for each agent ID."""

DEFAULT_EPISODE_LIMIT = 1000
_TIME_LIMIT_OFFSETS = {
    "max_cycles": 0,
    "episode_limit": 0,
    "max_episode_steps": 0,
    "max_steps": 1,
    "max_timesteps": 1,
}
"""The names under which environments store their time limit, and the number of steps to add to each.

The offset is 1 where some environments count steps from 0 and others from 1.
"""


class _AgentSpaces:
    """One agent's index in the arrays of a `Step`, and the encoders of its spaces."""

    def __init__(
        self, index: int, label: str, obs_space: Space[Any], action_space: Space[Any], options: DictEnvOptions
    ) -> None:
        self.index = index
        self.action_encoder = ActionSpaceEncoder(action_space, label, options.action_mask_layout)
        self.state_space = find_state_space(obs_space, options.global_state_key)
        state_key = None if self.state_space is None else options.global_state_key
        self.obs_size, self.flatten_obs = make_flattener(obs_space, f"{label}'s observation", state_key)


class DictEnvAdapter(ABC):
    """Converts per-agent dicts to the fixed-size arrays of an `Environment`.

    Shorter observations are padded with zeros. An inactive agent observes zeros and has only action 0.
    """

    reset_takes_seed = True
    is_seeded_by_reset = False

    def __init__(
        self,
        env: Any,
        args: EnvArgs,
        options: DictEnvOptions,
        spaces: Mapping[Hashable, tuple[Space[Any], Space[Any]]],
        state_space: Space[Any] | None = None,
    ) -> None:
        """Adapt `env`, which was constructed with `args`.

        `spaces` maps each agent to its observation and action spaces. `state_space` describes `env.state()`.
        """
        if not spaces:
            raise ConfigError(f"{type(env).__name__} lists no agents. Set its `possible_agents`.")
        self._env = env
        self._options = options
        self._agent_spaces = {
            agent: _AgentSpaces(index, f"Agent {agent!r}", obs_space, action_space, options)
            for index, (agent, (obs_space, action_space)) in enumerate(spaces.items())
        }
        all_spaces = self._agent_spaces.values()
        state_spaces = [entry.state_space for entry in all_spaces if entry.state_space is not None]
        self._state_key = options.global_state_key if state_spaces else None
        if state_spaces:
            state_space = state_spaces[0]
            if len(state_spaces) < len(spaces) or any(space != state_space for space in state_spaces):
                raise self._create_state_error()
        obs_size = max(entry.obs_size for entry in all_spaces)
        state_size = len(spaces) * obs_size
        self._flatten_state: FlattenFunction | None = None
        if state_space is not None:
            state_size, self._flatten_state = make_flattener(state_space, "The state")
        episode_limit = options.episode_limit or _infer_episode_limit(env, args)
        self._has_time_feature = (
            options.time_in_state and not options.bootstrap_on_truncation and episode_limit is not None
        )
        self.spec = EnvSpec(
            n_agents=len(spaces),
            n_actions=max(entry.action_encoder.size for entry in all_spaces),
            obs_size=obs_size,
            state_size=state_size + self._has_time_feature,
            episode_limit=episode_limit or DEFAULT_EPISODE_LIMIT,
        )
        self._acting_agents: Sequence[Hashable] = ()
        self._step_count = 0

    @abstractmethod
    def _get_active_agents(self, obs: AgentDict) -> Sequence[Hashable]:
        """Return the agents that act next, unless they are terminated or truncated."""

    @abstractmethod
    def _list_missing_agents(
        self, obs: AgentDict, terminated: AgentDict, truncated: AgentDict
    ) -> list[Hashable]:
        """Return the agents whose observation is required for bootstrapping, but is missing from `obs`."""

    @abstractmethod
    def _is_episode_done(self, terminated: AgentDict, truncated: AgentDict) -> bool:
        """Return whether the environment has ended the episode. Called once for each step."""

    def reset(self, seed: int) -> Step:
        """Seed the global generators, and reset the environment with `seed`."""
        seed_globals(seed)
        result = self._env.reset(seed=seed)
        if not isinstance(result, tuple):
            raise TypeError(f"Expected reset to return (observations, infos), found {type(result).__name__}.")
        obs, infos = result
        self._acting_agents, self._step_count = list(self._get_active_agents(obs)), 0
        return Step(*self._build_arrays(self._acting_agents, obs, infos or {}))

    def step(self, actions: NDArray[np.int64]) -> Step:
        """Apply the acting agents' elements of `actions`, and combine the per-agent results into one step."""
        obs, rewards, terminated, truncated, infos = self._env.step(self._decode_actions(actions.tolist()))
        self._step_count += 1
        options, all_agents = self._options, self._agent_spaces
        reward = options.aggregate_rewards(list(rewards.values()))
        terminated, truncated = _parse_flags(terminated, "terminated"), _parse_flags(truncated, "truncated")
        self._acting_agents = [
            agent
            for agent in self._get_active_agents(obs)
            if not (terminated.get(agent) or truncated.get(agent))
        ]
        won = get_win_flag([infos, *infos.values()])
        if self._is_episode_done(terminated, truncated):
            agents = [agent for agent in all_agents if agent in obs and not terminated.get(agent)]
            is_truncated = not terminated.get("__all__") and any(
                flag and not terminated.get(agent) for agent, flag in truncated.items()
            )
            if options.strict_episodes and all(terminated.get(agent) for agent in all_agents):
                is_truncated = False
        elif self._step_count >= self.spec.episode_limit:
            self._check_limit_is_explicit()
            agents, is_truncated = list(self._acting_agents), True
        else:
            return Step(*self._build_arrays(self._acting_agents, obs, infos), reward, won=won)
        is_terminal = not (is_truncated and options.bootstrap_on_truncation)
        if not is_terminal and options.strict_episodes:
            self._check_final_observations(self._list_missing_agents(obs, terminated, truncated))
        arrays = self._build_arrays(agents, obs, infos, is_terminal)
        return Step(*arrays, reward, is_terminal, is_truncated, won)

    def get_scene(self) -> Scene:
        """Return the output of the environment's `render` method."""
        return render_scene(self._env)

    def close(self) -> None:
        """Close the environment."""
        close_env(self._env)

    def _decode_actions(self, action_indices: list[int]) -> AgentDict:
        spaces = self._agent_spaces
        return {
            agent: spaces[agent].action_encoder.decode_action(action_indices[spaces[agent].index])
            for agent in self._acting_agents
        }

    def _check_limit_is_explicit(self) -> None:
        if self._options.episode_limit is None and self._options.strict_episodes:
            raise ConfigError(
                f"An episode has not ended after {self._step_count} steps, the episode limit that qfleet "
                "assumed. Set env_args.episode_limit to the length of the longest episode, or to the step "
                "at which episodes should be truncated."
            )

    def _check_final_observations(self, missing_agents: list[Hashable]) -> None:
        if missing_agents:
            raise ConfigError(
                f"The step that truncates the episode has no observation for {missing_agents}, and "
                "env_args.bootstrap_on_truncation=true bootstraps from it. Return the final observations, "
                "or set env_args.bootstrap_on_truncation=false."
            )

    def _create_state_error(self) -> ConfigError:
        return ConfigError(
            f"The observations' key {self._state_key!r} should contain the global state, but it differs "
            "between agents. If it is part of each agent's observation, set env_args.global_state_key=null."
        )

    def _read_state(
        self, agents: Sequence[Hashable], obs: AgentDict, flatten: FlattenFunction
    ) -> NDArray[Any]:
        """Return the flat global state, from `env.state()` or from the observations of `agents`."""
        if self._state_key is None:
            return flatten(self._env.state())
        observations = [obs[agent] for agent in agents if agent in obs] or [
            obs[agent] for agent in self._agent_spaces if agent in obs
        ]
        states = [
            flatten(value)
            for observation in observations
            for value in _list_values(observation, self._state_key)
        ]
        if not states:
            raise ConfigError(
                f"Step {self._step_count} has no observation to read the state {self._state_key!r} from."
            )
        if not all(np.array_equal(state, states[0], equal_nan=True) for state in states[1:]):
            raise self._create_state_error()
        return states[0]

    def _build_arrays(
        self, agents: Sequence[Hashable], obs: AgentDict, infos: AgentDict, is_terminal: bool = False
    ) -> tuple[NDArray[np.float32], NDArray[Any], NDArray[np.bool_]]:
        """Return `obs`, `state` and `available` of a `Step` in which only `agents` are active.

        No target depends on a terminal step, so the environment's global state is not read and stays zero.
        """
        obs_array = np.zeros((self.spec.n_agents, self.spec.obs_size), np.float32)
        available = np.zeros((self.spec.n_agents, self.spec.n_actions), np.bool_)
        for agent in agents:
            if agent not in self._agent_spaces:
                raise ValueError(
                    f"Agent {agent!r} is not among the possible agents, {list(self._agent_spaces)}."
                )
            spaces = self._agent_spaces[agent]
            if agent in obs:
                obs_array[spaces.index, : spaces.obs_size] = spaces.flatten_obs(obs[agent])
            elif self._options.strict_episodes and not is_terminal:
                raise ConfigError(
                    f"Agent {agent!r} acts after step {self._step_count}, but has no observation."
                )
            mask = _find_action_mask(obs.get(agent), infos.get(agent))
            available[spaces.index, : spaces.action_encoder.size] = (
                True if mask is None else spaces.action_encoder.encode_mask(mask)
            )
        available[:, 0] |= ~available.any(axis=1)
        if self._flatten_state is None:
            state = obs_array.ravel()
        elif is_terminal:
            state = np.zeros(self.spec.state_size - self._has_time_feature, np.float32)
        else:
            state = self._read_state(agents, obs, self._flatten_state)
        if self._has_time_feature:
            state = np.append(state, np.float32(self._step_count / self.spec.episode_limit))
        return obs_array, state, available


def _parse_flags(flags: AgentDict, field_name: str) -> dict[Hashable, bool]:
    return {agent: parse_flag(flag, f"{field_name}[{agent!r}]") for agent, flag in flags.items()}


def _list_values(observation: Any, key: str) -> list[Any]:
    """Return the values under `key` in one agent's observation, or in the tuple of a group of agents."""
    if isinstance(observation, Mapping):
        return [observation[key]]
    return [value for part in observation for value in _list_values(part, key)]


def _find_action_mask(*sources: object) -> Any:
    """Return the action mask of the first of `sources` that contains one, or None."""
    masks = (source.get(MASK_KEY) for source in sources if isinstance(source, Mapping))
    return next((mask for mask in masks if mask is not None), None)


def unwrap_env(env: Any) -> Any:
    """Return `env` without its wrappers."""
    return env.unwrapped if hasattr(env, "unwrapped") else env


def _infer_episode_limit(env: Any, args: EnvArgs) -> int | None:
    """Return the time limit in the attributes of `env` or in its constructor's `args`, if there is one."""
    base_env = unwrap_env(env)
    sources = (env, base_env, getattr(base_env, "env", None))
    for name, offset in _TIME_LIMIT_OFFSETS.items():
        for limit in (*(getattr(source, name, None) for source in sources), args.get(name)):
            if isinstance(limit, int | np.integer) and limit > 0:
                return int(limit) + offset
    return None
