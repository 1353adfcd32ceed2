"""Base classes of the environment families. A family implements one prefix of `env`, such as `smax/`.

Simulators and pools are imported only inside the methods that need them, so that listing the families and
validating a config stay fast.
"""

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from qfleet.core.settings import resolve_choice
from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import EnvDescriptor, Environment, VectorEnvironment
from qfleet.envs.pools.base import EnvPool, Timeouts
from qfleet.envs.scenes import Scene, VectorRenderable
from qfleet.system.dependencies import CheckResult

EnvArgs = Mapping[str, Any]
"""The `env_args` section of a config: JSON-serializable values by key."""

RecordingPool = tuple[EnvPool, Callable[[], Scene]]
"""A pool of one environment, and a function that returns the scene of its latest polled step."""


class EnvFamily(ABC):
    """Validates the scenarios of one simulator, estimates their cost, and creates their pools."""

    summary: ClassVar[str]
    """One-line description for `qfleet list`."""
    scenarios: ClassVar[tuple[str, ...]] = ()
    """The scenarios that `qfleet list` shows."""
    pattern: ClassVar[str | None] = None
    """The format of any other scenario names that the family accepts, such as `MODULE:CLASS`."""

    is_vectorized: ClassVar[bool]
    """Whether one call steps many environments, at nearly the cost of stepping a few."""
    default_env_count: ClassVar[int]
    """The default of `actors.envs`."""
    default_timeouts: ClassVar[Timeouts] = Timeouts()
    """The timeouts that apply unless the config overrides them. In-process pools enforce none."""
    typical_length_fraction: ClassVar[float] = 1.0
    """A conservative (high) estimate of the mean episode length, as a fraction of `EnvSpec.episode_limit`."""
    step_cpu_s: ClassVar[float] = 1e-3
    """Approximate CPU time of one step of one environment, for a sweep's time estimate."""
    bytes_per_env: ClassVar[int] = 0
    """Memory that each environment uses outside the actor's process, for the memory estimate."""

    def resolve_scenario(self, scenario: str) -> str:
        """Return the canonical spelling of `scenario`. Raises ConfigError, with a suggestion, if unknown."""
        return resolve_choice("scenario", scenario, self.scenarios)

    @abstractmethod
    def resolve_args(self, scenario: str, args: EnvArgs) -> dict[str, Any]:
        """Return `args`, validated and with all defaults filled in. Must be idempotent."""

    def upgrade_args(self, scenario: str, args: EnvArgs) -> dict[str, Any]:
        """Return the `env_args` under which the environment behaves as it did with `args` in format 1."""
        return dict(args)

    def get_user_modules(self, scenario: str) -> list[str]:
        """Return the modules that `scenario` names. A run snapshots those that are not installed."""
        return []

    def check_installation(self, scenario: str | None) -> list[CheckResult]:
        """Check that the simulator, and `scenario` if given, is installed. Does not start the simulator."""
        return []

    def get_versions(self) -> dict[str, str]:
        """Return the versions of the simulator's packages and game binary, to record with a run."""
        return {}

    def get_step_delay_s(self, args: EnvArgs) -> float:
        """Return the artificial latency that the pool adds to each step of each environment."""
        return 0.0

    @abstractmethod
    def get_usable_cpus(self, env_count: int, available_cpus: float = math.inf) -> float:
        """Return the number of CPUs that a pool of `env_count` environments can use in parallel."""

    def get_static_spec(self, scenario: str, args: EnvArgs) -> EnvSpec | None:
        """Return the expected spec if it is known without the simulator, and otherwise None."""
        return None

    @abstractmethod
    def load_spec(self, descriptor: EnvDescriptor, timeouts: Timeouts) -> EnvSpec:
        """Return the actual spec. May block for `timeouts.start_s`. Raises ConfigError or SimulatorError."""

    @abstractmethod
    def make_pool(
        self,
        descriptor: EnvDescriptor,
        spec: EnvSpec,
        size: int,
        timeouts: Timeouts,
        stagger_fraction: float = 0.0,
    ) -> EnvPool:
        """Return a pool of `size` environments, which the caller must close.

        The first launch is delayed by `stagger_fraction * timeouts.stagger_s`, so that the pools of different
        actors can interleave their launches.
        """

    @abstractmethod
    def open_recording_pool(
        self, descriptor: EnvDescriptor, spec: EnvSpec, timeouts: Timeouts
    ) -> AbstractContextManager[RecordingPool]:
        """Return a context manager that yields a `RecordingPool`, and closes the pool on exit."""


class InProcessFamily(EnvFamily):
    """A family of fast, trusted, vectorized simulators, which run in the actor's process."""

    is_vectorized = True
    default_env_count = 16
    step_cpu_s = 2e-5

    @abstractmethod
    def get_spec(self, scenario: str, args: EnvArgs) -> EnvSpec:
        """Return the spec of `scenario`."""

    @abstractmethod
    def make_env(self, scenario: str, args: EnvArgs, size: int) -> VectorEnvironment:
        """Return a vectorized environment with `size` instances of `scenario`."""

    def get_usable_cpus(self, env_count: int, available_cpus: float = math.inf) -> float:
        """Return 1: the actor's thread steps all environments."""
        return 1

    def get_static_spec(self, scenario: str, args: EnvArgs) -> EnvSpec:
        """Return the spec, which is always known."""
        return self.get_spec(scenario, args)

    def load_spec(self, descriptor: EnvDescriptor, timeouts: Timeouts) -> EnvSpec:
        """Return the spec without starting a process."""
        return self.get_spec(descriptor.scenario, descriptor.args)

    def make_pool(
        self,
        descriptor: EnvDescriptor,
        spec: EnvSpec,
        size: int,
        timeouts: Timeouts,
        stagger_fraction: float = 0.0,
    ) -> EnvPool:
        """Return a pool over one vectorized environment. All its instances are ready immediately."""
        from qfleet.envs.pools.in_process_pool import InProcessEnvPool

        env = self.make_env(descriptor.scenario, descriptor.args, size)
        return InProcessEnvPool(env, self.get_step_delay_s(descriptor.args))

    @contextmanager
    def open_recording_pool(
        self, descriptor: EnvDescriptor, spec: EnvSpec, timeouts: Timeouts
    ) -> Iterator[RecordingPool]:
        """Yield a pool without a step delay, and read the scenes directly from its environment."""
        from qfleet.envs.pools.in_process_pool import InProcessEnvPool

        env = self.make_env(descriptor.scenario, descriptor.args, 1)
        assert isinstance(env, VectorRenderable)
        with closing(InProcessEnvPool(env, delay_s=0)) as pool:
            yield pool, partial(env.get_scene, 0)


class SubprocessFamily(EnvFamily):
    """A family of simulators that may hang or crash. Each environment runs in a supervised subprocess."""

    is_vectorized = False
    default_env_count = 8
    bytes_per_env = 80 * 10**6

    @abstractmethod
    def make_env(self, scenario: str, args: EnvArgs) -> Environment:
        """Return one environment. Runs in the worker process.

        `load_spec` calls it only to read `spec`, so it must defer launching a game until the first reset.
        """

    def get_usable_cpus(self, env_count: int, available_cpus: float = math.inf) -> float:
        """Return one CPU for each worker process, up to `available_cpus`."""
        return min(env_count, available_cpus)

    def load_spec(self, descriptor: EnvDescriptor, timeouts: Timeouts) -> EnvSpec:
        """Construct the environment in a temporary worker process, and return its spec."""
        from qfleet.envs.pools.probe import probe_spec

        return probe_spec(descriptor, timeouts)

    def make_pool(
        self,
        descriptor: EnvDescriptor,
        spec: EnvSpec,
        size: int,
        timeouts: Timeouts,
        stagger_fraction: float = 0.0,
    ) -> EnvPool:
        """Return a pool of `size` worker processes, without waiting for them to start."""
        from qfleet.envs.pools.subprocess_pool import SubprocessEnvPool

        return SubprocessEnvPool(descriptor, spec, size, timeouts, timeouts.stagger_s * stagger_fraction)

    @contextmanager
    def open_recording_pool(
        self, descriptor: EnvDescriptor, spec: EnvSpec, timeouts: Timeouts
    ) -> Iterator[RecordingPool]:
        """Yield a pool whose worker writes each scene to a temporary file, and read the scenes from there."""
        from qfleet.envs.pools.scene_file import make_recording_descriptor, read_scene

        with tempfile.TemporaryDirectory(prefix="qfleet-") as directory:
            scene_path = Path(directory, "scene.json")
            recording_descriptor = make_recording_descriptor(descriptor, scene_path)
            with closing(self.make_pool(recording_descriptor, spec, 1, timeouts)) as pool:
                yield pool, partial(read_scene, scene_path)
