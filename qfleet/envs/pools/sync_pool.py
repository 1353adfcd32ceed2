"""A pool wrapper whose results never depend on timing, for bitwise reproducible runs."""

import numpy as np
from numpy.typing import NDArray

from qfleet.envs.interface import EnvIndices
from qfleet.envs.pools.base import EnvFailure, EnvPool

_NO_SEED = -1
_POLL_INTERVAL_S = 1.0


class SyncEnvPool:
    """An `EnvPool` that reports every environment as ready, and whose `poll` waits for all requests."""

    def __init__(self, pool: EnvPool) -> None:
        self.step_batch = pool.step_batch
        self._pool = pool
        self._pending_mask = np.zeros(self.step_batch.size, np.bool_)
        self._unsent_seeds = np.full(self.step_batch.size, _NO_SEED)

    def get_ready_mask(self) -> NDArray[np.bool_]:
        """Return all True: `poll` waits for the environments that are still starting."""
        return np.ones_like(self._pending_mask)

    def reset(self, env_indices: EnvIndices, seeds: NDArray[np.int64]) -> None:
        """Queue the resets, which `poll` sends when each environment is ready."""
        self._pending_mask[env_indices] = True
        self._unsent_seeds[env_indices] = seeds

    def step(self, env_indices: EnvIndices, actions: NDArray[np.int64]) -> None:
        """Send `actions` to `env_indices`."""
        self._pending_mask[env_indices] = True
        self._pool.step(env_indices, actions)

    def poll(self, timeout_s: float) -> tuple[EnvIndices, list[EnvFailure]]:
        """Block until every pending request has a response or has failed. Ignores `timeout_s`."""
        updated_mask, failures = np.zeros_like(self._pending_mask), list[EnvFailure]()
        while self._pending_mask.any():
            reset_indices = np.flatnonzero((self._unsent_seeds >= 0) & self._pool.get_ready_mask())
            if len(reset_indices):
                self._pool.reset(reset_indices, self._unsent_seeds[reset_indices])
                self._unsent_seeds[reset_indices] = _NO_SEED
            env_indices, new_failures = self._pool.poll(_POLL_INTERVAL_S)
            updated_mask[env_indices], self._pending_mask[env_indices] = True, False
            failed_indices = [failure.env_index for failure in new_failures]
            updated_mask[failed_indices] = self._pending_mask[failed_indices] = False
            self._unsent_seeds[failed_indices] = _NO_SEED
            failures += new_failures
        return np.flatnonzero(updated_mask), sorted(failures, key=lambda failure: failure.env_index)

    def close(self) -> None:
        """Close the wrapped pool."""
        self._pool.close()
