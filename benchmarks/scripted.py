"""An environment that does no computation, for benchmarks of everything but the simulator."""

import time

import numpy as np

from qfleet import EnvSpec, Step
from qfleet.formats.synthetic import get_benchmark_lengths

ENV = "python/benchmarks.scripted:ScriptedEnv"
LENGTHS = get_benchmark_lengths()


class ScriptedEnv:
    """Has the given `sizes` and the standard batch's episode lengths. Each step sleeps for `step_delay`."""

    def __init__(self, sizes=(5, 11, 92, 130), step_delay=0.0):
        self.spec, self._delay_s = EnvSpec(*sizes, episode_limit=200), step_delay

    def reset(self, seed):
        rng, spec = np.random.default_rng(seed), self.spec
        self._remaining_steps = rng.choice(LENGTHS)
        obs, state = rng.random((spec.n_agents, spec.obs_size), "f"), rng.random(spec.state_size, "f")
        self._arrays = obs, state, np.ones((spec.n_agents, spec.n_actions), bool)
        return Step(*self._arrays)

    def step(self, actions):
        time.sleep(self._delay_s)
        self._remaining_steps -= 1
        return Step(*self._arrays, reward=float(actions[0] == 0), terminated=self._remaining_steps == 0)
