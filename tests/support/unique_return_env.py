"""An environment in which no two episodes have the same return, even with the same seed."""

import random
import time

import numpy as np

import qfleet

UNIQUE_RETURN_ENV = "python/tests.support.unique_return_env:UniqueReturnEnv"


class UniqueReturnEnv:
    """Samples rewards from the system's entropy source. Each step takes `step_delay` seconds."""

    spec = qfleet.EnvSpec(n_agents=2, n_actions=3, obs_size=4, state_size=4, episode_limit=12)

    def __init__(self, step_delay=0.0):
        self._delay_s = step_delay

    def reset(self, seed):
        self._remaining_steps = 4 + seed % 8
        return self._make_step(0.0)

    def step(self, actions):
        time.sleep(self._delay_s)
        self._remaining_steps -= 1
        # The rewards differ in magnitude, so that their sum has more random bits than a float32.
        return self._make_step(random.SystemRandom().random() * 100.0**-self._remaining_steps)

    def _make_step(self, reward):
        obs, available = np.full((2, 4), self._remaining_steps / 12), np.ones((2, 3), bool)
        return qfleet.Step(
            obs=obs, state=obs[0], available=available, reward=reward, terminated=not self._remaining_steps
        )
