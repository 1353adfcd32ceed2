"""The pool interface: the caller sends resets and steps, and polls for the environments that responded."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qfleet.core.errors import RunError
from qfleet.envs.interface import EnvIndices, StepBatch


class SimulatorError(RunError):
    """An environment failure that a restart does not fix. The message includes the worker's error."""


@dataclass(frozen=True)
class Timeouts:
    """The timeouts of a supervised environment's operations, and the minimum interval between launches."""

    start_s: float = 120.0
    """Applies to construction, and again to the first reset, which may launch a game."""
    reset_s: float = 60.0
    step_s: float = 60.0
    stagger_s: float = 0.0
    """Minimum interval between two launches in one pool, and between two first resets."""


@dataclass(frozen=True)
class EnvFailure:
    """An environment crashed or timed out, and is being restarted. Its active episode, if any, is aborted."""

    env_index: int
    cause: str


class EnvPool(Protocol):
    """A fixed number of environments with asynchronous resets and steps. Only `poll` and `close` block."""

    @property
    def step_batch(self) -> StepBatch:
        """The latest step of each environment. A row is valid once `poll` has returned its index."""

    def get_ready_mask(self) -> NDArray[np.bool_]:
        """Return whether each environment is ready, as opposed to starting or restarting."""

    def reset(self, env_indices: EnvIndices, seeds: NDArray[np.int64]) -> None:
        """Request a new episode in each of `env_indices`, which must be ready and have no active episode."""

    def step(self, env_indices: EnvIndices, actions: NDArray[np.int64]) -> None:
        """Send `actions`, [len(env_indices), n_agents], to environments that `poll` has returned."""

    def poll(self, timeout_s: float) -> tuple[EnvIndices, list[EnvFailure]]:
        """Return the indices of the updated rows of `step_batch`, in ascending order, and the new failures.

        Blocks until an environment responds, fails or becomes ready, for at most `timeout_s`.
        """

    def close(self) -> None:
        """Close all environments."""
