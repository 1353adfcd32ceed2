"""The interfaces of single and vectorized environments, and the data that they return."""

import reprlib
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qfleet.core.errors import ConfigError
from qfleet.core.specs import EnvSpec

EnvIndices = NDArray[np.int64]
"""Distinct indices of environments within one pool."""

WON_UNDEFINED = -1
"""The value of `StepBatch.won` for an environment that has no win condition."""


@dataclass(frozen=True)
class EnvDescriptor:
    """A validated `env` and its `env_args`: the serializable data that identifies an environment."""

    family_name: str
    scenario: str
    args: dict[str, Any]

    @property
    def name(self) -> str:
        """The value of the `env` key: `FAMILY/SCENARIO`."""
        return f"{self.family_name}/{self.scenario}"


@dataclass(frozen=True)
class Step:
    """The result of a reset or a step of one environment.

    A time limit sets `truncated`, and a terminal time limit sets both flags. In a custom environment the
    limit is terminal unless `env_args.bootstrap_on_truncation` is set.
    """

    obs: ArrayLike
    """Each agent's observation: [n_agents, obs_size]."""
    state: ArrayLike
    """The global state: [state_size]."""
    available: ArrayLike
    """The action mask: [n_agents, n_actions]. Until the episode ends, every agent has an available action."""
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    won: bool | None = None
    """The win flag, which is read on the final step. None if the environment has no win condition."""


def parse_flag(value: object, field_name: str) -> bool:
    """Return `value` as a bool. A container is an error, since `bool([False, False])` is True."""
    if value is None or isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | float) or hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.size == 1 and array.dtype.kind in "buif" and np.isfinite(array).all():
            return bool(array.item())
    raise ConfigError(f"{field_name}: expected one bool, found {reprlib.repr(value)}.")


class Environment(Protocol):
    """A single environment. It runs in a supervised subprocess, and reports a crash by raising."""

    @property
    def spec(self) -> EnvSpec:
        """The sizes of the environment's arrays, and its episode limit."""

    def reset(self, seed: int) -> Step:
        """Start the episode that `seed`, in [0, 2**31), determines, and return its first step."""

    def step(self, actions: NDArray[np.int64]) -> Step:
        """Apply `actions`, [n_agents], and return the resulting step."""

    def close(self) -> None:
        """Release the environment's resources."""


class StepBatch:
    """The latest `Step` of each of `size` environments, as arrays that are updated in place."""

    def __init__(self, spec: EnvSpec, size: int) -> None:
        self.obs = np.zeros((size, spec.n_agents, spec.obs_size), np.float32)
        self.state = np.zeros((size, spec.state_size), np.float32)
        self.available = np.zeros((size, spec.n_agents, spec.n_actions), np.bool_)
        self.reward = np.zeros(size, np.float32)
        self.terminated = np.zeros(size, np.bool_)
        self.truncated = np.zeros(size, np.bool_)
        self.won = np.full(size, WON_UNDEFINED, np.int8)

    @property
    def size(self) -> int:
        """The number of environments."""
        return len(self.reward)


class VectorEnvironment(Protocol):
    """A batch of environments that runs in the actor's process.

    A call writes every field of `step_batch` at `env_indices`, and no other rows. An episode depends only
    on its seed and its actions, never on its index or on the other environments.
    """

    @property
    def step_batch(self) -> StepBatch:
        """The latest step of each environment."""

    def reset(self, env_indices: EnvIndices, seeds: NDArray[np.int64]) -> None:
        """Start an episode in each of `env_indices`, with the corresponding element of `seeds`."""

    def step(self, env_indices: EnvIndices, actions: NDArray[np.int64]) -> None:
        """Apply `actions`, [len(env_indices), n_agents]."""
