"""Seeding of environments that take a `seed` in their constructor.

The constructor receives the seed of the next episode. That seed derives from the run's seed, and
differs between instances, restarts, resumes and evaluations.
"""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from qfleet.core.errors import ConfigError
from qfleet.envs.adapters.common import seed_globals
from qfleet.envs.adapters.options import AdapterOptions
from qfleet.envs.interface import Environment, Step
from qfleet.envs.scenes import Scene

_TRACE_STEP_COUNT = 10
_MAX_TRIALS = 20
_TRIALS_TIMEOUT_S = 2.0


class Adapter(Environment, Protocol):
    """A custom environment, converted to the `Environment` interface."""

    reset_takes_seed: bool
    """Whether `reset` can pass its seed to the underlying environment."""
    is_seeded_by_reset: bool
    """Whether the environment's interface requires `reset(seed)` to determine the episode."""

    def get_scene(self) -> Scene:
        """Return the output of the underlying environment's `render` method."""


AdapterFactory = Callable[[dict[str, Any]], Adapter]
"""Constructs the user's environment with the given arguments, and adapts it."""


def make_seeded_env(
    make_adapter: AdapterFactory,
    arguments: dict[str, Any],
    parameters: Mapping[str, inspect.Parameter] | None,
    options: AdapterOptions,
) -> Environment:
    """Return `make_adapter(arguments)`, with the constructor seeding that `options.constructor_seed` selects.

    `parameters` are the constructor's parameters, or None if it takes a config dict.
    """
    mode = options.constructor_seed
    if arguments.get("seed") is not None and mode in ("episode", "instance"):
        raise ConfigError(f"env_args.seed conflicts with env_args.constructor_seed={mode}. Remove one.")
    may_take_seed = parameters is None or any(
        name == "seed" or parameter.kind is parameter.VAR_KEYWORD for name, parameter in parameters.items()
    )
    if mode == "never" or arguments.get("seed") is not None or (mode == "auto" and not may_take_seed):
        return make_adapter(arguments)
    return _ConstructorSeedingWrapper(make_adapter, arguments, (parameters or {}).get("seed"), mode)


class _ConstructorSeedingWrapper:
    """Reconstructs the environment with the episode's seed.

    The mode selects when: at every reset (`episode`), at the first reset (`instance`), or `never`. The mode
    `auto` is replaced by one of these at the first reset, by comparing short trial episodes.
    """

    def __init__(
        self,
        make_adapter: AdapterFactory,
        arguments: dict[str, Any],
        seed_parameter: inspect.Parameter | None,
        mode: str,
    ) -> None:
        self._make_adapter, self._arguments, self._mode = make_adapter, arguments, mode
        self._declares_seed = seed_parameter is not None
        # A default such as `seed=0` may define the task, as the seed of a map generator does.
        self._is_unseeded_by_default = seed_parameter is not None and seed_parameter.default is None
        self._is_open = False
        try:
            self._create_instance(None if mode == "auto" else 0)
        except (ConfigError, KeyError, TypeError) as error:
            if mode != "auto" or "'seed'" not in str(error):
                raise
            self._create_instance(0)  # The constructor requires a seed.
            self._declares_seed = self._is_unseeded_by_default = True
        self.spec = self._env.spec

    def reset(self, seed: int) -> Step:
        if self._mode == "auto":
            self._mode = self._select_mode(seed)
        if self._mode != "never":
            self._recreate_instance(seed)
        if self._mode == "instance":
            self._mode = "never"
        return self._env.reset(seed)

    def step(self, actions: NDArray[np.int64]) -> Step:
        return self._env.step(actions)

    def get_scene(self) -> Scene:
        return self._env.get_scene()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._env.close()

    def _create_instance(self, seed: int | None) -> None:
        self.close()
        if seed is not None:
            seed_globals(seed)
        self._env = self._make_adapter(self._arguments | ({} if seed is None else {"seed": seed}))
        self._is_open = True

    def _recreate_instance(self, seed: int) -> None:
        self._create_instance(seed)
        self._check_spec()

    def _check_spec(self) -> None:
        if self._env.spec != self.spec:
            raise ConfigError(
                f"The constructor's seed changes the environment's spec from {self.spec} to "
                f"{self._env.spec}. Select one task with env_args.seed."
            )

    def _select_mode(self, seed: int) -> str:
        """Return the mode with the fewest constructions in which an episode depends only on its seed."""
        if self._declares_seed and not self._env.reset_takes_seed:
            return "episode"
        if not self._declares_seed and self._env.is_seeded_by_reset:
            return "never"
        expected = self._record_trace(seed)
        if all(self._record_trace(seed) == expected for _ in _iterate_trials()) and not (
            self._is_unseeded_by_default
            and any(
                self._record_trace_of_new_instance(trial, seed) != expected for trial in _iterate_trials()
            )
        ):
            return "never"
        try:
            self._create_instance(seed)
        except Exception:
            if self._declares_seed:
                raise
            self._create_instance(None)  # The constructor passes its arguments to code that rejects `seed`.
            return "never"
        self._check_spec()
        expected = self._record_trace(seed)
        if any(self._record_trace_of_new_instance(seed, seed) != expected for _ in _iterate_trials()):
            return "instance"  # No seed reproduces an episode, so reconstruction is unnecessary.
        if any(self._record_trace_of_new_instance(trial, seed) != expected for trial in _iterate_trials()):
            return "episode"
        return "instance"  # The instance has state that spans episodes, such as a curriculum.

    def _record_trace_of_new_instance(self, constructor_seed: int, seed: int) -> list[bytes]:
        self._recreate_instance(constructor_seed)
        return self._record_trace(seed)

    def _record_trace(self, seed: int) -> list[bytes]:
        """Return the first steps of the episode `seed` as bytes, under actions that `seed` determines."""
        rng, step, trace = np.random.default_rng(seed), self._env.reset(seed), list[bytes]()
        for _ in range(_TRACE_STEP_COUNT):
            trace += (
                np.asarray(value, np.float32).tobytes() for value in (step.obs, step.state, step.reward)
            )
            if step.terminated or step.truncated:
                break
            available = np.asarray(step.available, np.bool_)
            step = self._env.step(np.where(available, rng.random(available.shape), -1).argmax(-1))
        return trace


def _iterate_trials() -> Iterator[int]:
    """Yield at least one trial index, and more until the timeout, since two traces can match by chance."""
    deadline = time.monotonic() + _TRIALS_TIMEOUT_S
    for index in range(_MAX_TRIALS):
        yield index
        if time.monotonic() > deadline:
            return
