"""Minimal environments for each interface that the adapters support."""

import numpy as np
from gymnasium import spaces

from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import Step

EXAMPLE_MODULE = __name__
EPISODE_LENGTH = 3


class NativeEnv:
    """Implements qfleet's interface. Ends only if `last_step` sets a flag at step EPISODE_LENGTH."""

    spec = EnvSpec(n_agents=2, n_actions=2, obs_size=1, state_size=1, episode_limit=5)

    def __init__(self, last_step=None):
        self.last_step = last_step or {}

    def reset(self, seed):
        self.step_count = 0
        return Step(np.zeros((2, 1)), [0], np.ones((2, 2)))

    def step(self, actions):
        self.step_count += 1
        fields = self.last_step if self.step_count == EPISODE_LENGTH else {}
        return Step(np.zeros((2, 1)), [self.step_count], np.ones((2, 2)), **fields)


class PymarlEnv:
    """Seeded only through its constructor. At step EPISODE_LENGTH, `step` returns `flags` and `info`."""

    def __init__(self, seed=None, flags=(True,), info=None):
        self.generator, self.flags, self.info = np.random.default_rng(seed), flags, info or {}

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 2, "obs_shape": 1, "state_shape": 1, "episode_limit": 5}

    def get_obs(self):
        return [[self.step_count]] * 2

    def get_state(self):
        return [self.step_count]

    def get_avail_actions(self):
        return np.ones((2, 2))

    def reset(self):
        self.step_count = 0

    def step(self, actions):
        self.step_count += 1
        flags, info = (self.flags, self.info) if self.step_count == EPISODE_LENGTH else ([False], {})
        result = self.generator.random(), *flags, info
        return result if len(flags) == 1 else (self.get_obs(), *result)


class PymarlEnvWithKeywords(PymarlEnv):
    """Reads an optional seed from `**kwargs`."""

    def __init__(self, **kwargs):
        super().__init__(kwargs.get("seed", 0))


class PymarlEnvWithRequiredSeed(PymarlEnv):
    """Raises KeyError unless `**kwargs` contains a seed."""

    def __init__(self, **kwargs):
        super().__init__(kwargs["seed"])


class PymarlEnvWithCurriculum(PymarlEnv):
    """Its state is the number of episodes that the instance has started."""

    def __init__(self, **kwargs):
        super().__init__(0)
        self.episode_count = 0

    def get_state(self):
        return [self.episode_count]

    def reset(self):
        super().reset()
        self.episode_count += 1


class ParallelEnv:
    """A PettingZoo environment that is truncated at step `length`."""

    possible_agents = ("a", "b")

    def __init__(self, length=EPISODE_LENGTH, missing_at=None, truncation=True, info=None):
        self.length, self.missing_at, self.truncation, self.info = length, missing_at, truncation, info or {}

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (1,))

    def action_space(self, agent):
        return spaces.MultiDiscrete([2, 2])

    def get_observation(self, agent):
        return [self.step_count]

    def get_observations(self):
        agents = () if self.step_count == self.missing_at else self.possible_agents
        return {agent: self.get_observation(agent) for agent in agents}

    def reset(self, seed=None, options=None):
        self.agents, self.step_count = list(self.possible_agents), 0
        return self.get_observations(), dict.fromkeys(self.agents, self.info)

    def step(self, actions):
        self.step_count += 1
        is_last = self.step_count == self.length
        self.agents = [] if is_last else self.agents
        values = 1.0, False, is_last and self.truncation, self.info
        return self.get_observations(), *(dict.fromkeys(self.possible_agents, value) for value in values)


class ParallelEnvWithState(ParallelEnv):
    """`state` raises once the episode has ended, since no agent is left."""

    state_space = spaces.Box(0, np.inf, (2,))

    def state(self):
        return np.concatenate([self.get_observation(agent) for agent in self.agents])


class ParallelEnvWithSeed(ParallelEnv):
    """`reset` ignores its seed."""

    def __init__(self, seed=0):
        super().__init__()
        self.generator = np.random.default_rng(seed)

    def get_observation(self, agent):
        return [self.generator.random()]


class ParallelEnvWithMap(ParallelEnv):
    """The constructor's seed selects the task, which has no other randomness."""

    def __init__(self, seed=7):
        super().__init__()
        self.map_index = seed

    def get_observation(self, agent):
        return [self.map_index]


class ParallelEnvWithNameCollision(ParallelEnvWithMap):
    """Has a constructor parameter with the name of an adapter option."""

    def __init__(self, strict_episodes):
        super().__init__(strict_episodes)


class RllibEnv(ParallelEnv):
    """An RLlib environment whose observations contain the global state."""

    def __init__(self, config):
        super().__init__(config.get("length", EPISODE_LENGTH), config.get("missing_at"))
        self.config, self.generator = config, np.random.default_rng(config.get("seed", 0))

    def get_observation_space(self, agent):
        return spaces.Dict(obs=spaces.Box(0, 1, (2,)), state=spaces.Box(0, np.inf, (5,)))

    def get_action_space(self, agent):
        return spaces.Discrete(2)

    def get_observation(self, agent):
        observation = self.generator.random(2) if self.config.get("is_random") else np.zeros(2)
        offset = agent == "b" and self.config.get("has_local_state", False)
        return {"obs": observation, "state": np.full(5, self.step_count + offset)}

    def step(self, actions):
        observations, rewards, _, truncated, infos = super().step(actions)
        return observations, rewards, {"__all__": False}, {"__all__": truncated["a"]}, infos


def connect_to_server(api_key, host):
    """Raise an error whose message contains `api_key`, as a failing environment factory might."""
    raise ConnectionError(f"Key {api_key} was rejected by {host}.")
