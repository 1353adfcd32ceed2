"""The pool of a vectorized environment that runs in the calling process."""

import time

import numpy as np
from numpy.typing import NDArray

from qfleet.envs.interface import EnvIndices, VectorEnvironment
from qfleet.envs.pools.base import EnvFailure

_MAX_DELAYED_BATCH_SIZE = 12
"""The maximum number of results per poll when steps are delayed.

Environments that are stepped together become due together, and each then waits for the whole batch's actions.
"""


class InProcessEnvPool:
    """An `EnvPool` that steps immediately, and withholds each result for `delay_s`. The delays overlap."""

    def __init__(self, env: VectorEnvironment, delay_s: float) -> None:
        self.step_batch = env.step_batch
        self._env = env
        self._delay_s = delay_s
        self._due_times = np.full(self.step_batch.size, np.inf)

    def get_ready_mask(self) -> NDArray[np.bool_]:
        """Return all True: an in-process environment is never restarted."""
        return np.ones(self.step_batch.size, np.bool_)

    def reset(self, env_indices: EnvIndices, seeds: NDArray[np.int64]) -> None:
        """Reset `env_indices`. The results are due immediately."""
        self._env.reset(env_indices, seeds)
        self._due_times[env_indices] = 0

    def step(self, env_indices: EnvIndices, actions: NDArray[np.int64]) -> None:
        """Step `env_indices`. The results are due after `delay_s`."""
        self._due_times[env_indices] = time.monotonic() + self._delay_s
        self._env.step(env_indices, actions)

    def poll(self, timeout_s: float) -> tuple[EnvIndices, list[EnvFailure]]:
        """Wait up to `timeout_s` for a result to be due, and return the due indices and no failures."""
        if (wait_s := min(self._due_times.min() - time.monotonic(), timeout_s)) > 0:
            time.sleep(wait_s)
        env_indices = np.flatnonzero(self._due_times <= time.monotonic())
        if self._delay_s and len(env_indices) > _MAX_DELAYED_BATCH_SIZE:
            earliest = self._due_times[env_indices].argsort()[:_MAX_DELAYED_BATCH_SIZE]
            env_indices = np.sort(env_indices[earliest])
        self._due_times[env_indices] = np.inf
        return env_indices, []

    def close(self) -> None:
        """Do nothing: the pool has no resources outside this process."""
