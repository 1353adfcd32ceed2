"""The `Runtime` protocol, and the lookup of its implementation from `config.runtime`."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from qfleet.actors.scheduling import ActorAssignment
from qfleet.cluster.resources import Bundle, ResourceAllocation
from qfleet.config.run_config import RunConfig

if TYPE_CHECKING:
    from qfleet.cluster.plan import ResumePoint, RunPlan
    from qfleet.runs.logger import RunLogger
    from qfleet.system.signals import StopSignal


class WorkerCounts(NamedTuple):
    """The numbers of actors and replay shards that run outside the learner's process."""

    actors: int
    shards: int


class PublishRate(NamedTuple):
    """Limits on how often the learner publishes its weights."""

    bytes_per_s: float
    """Maximum rate of published bytes, which is also the rate at which each actor reads them."""
    min_interval_s: float
    """Minimum time between two publications."""


class Runtime(Protocol):
    """Executes the learner, the actors and the replay shards of a run.

    Planning uses a runtime too, so an implementation is stateless and imports torch and Ray only in
    `open_session` and `run`.
    """

    is_lockstep: bool
    """Whether one actor and the learner alternate in one process, so that no result depends on timing."""
    overhead_bytes: int
    """Memory of the runtime's processes other than actors and shards, such as Ray's servers."""

    def count_workers(self, config: RunConfig) -> WorkerCounts:
        """Return the numbers of actor and shard processes that a run starts."""

    def assign_actors(self, config: RunConfig) -> list[ActorAssignment]:
        """Return the rank and the in-flight limit of each actor."""

    def get_publish_rate(self, config: RunConfig) -> PublishRate:
        """Return the limits on how often the learner publishes its weights."""

    def get_bundles(self, config: RunConfig, allocation: ResourceAllocation) -> list[Bundle]:
        """Return the bundles of the run's placement group in a sweep. The first one is the driver's."""

    def validate_config(self, config: RunConfig) -> list[str]:
        """Return warnings about `config`. Raise ConfigError if a service that it names is unusable."""

    def open_session(self) -> AbstractContextManager[object]:
        """Return a context that keeps the runtime's services up for all generations of a run.

        Entering it raises ConfigError if they cannot start.
        """

    def run(
        self, plan: "RunPlan", resume_point: "ResumePoint", logger: "RunLogger", stop: "StopSignal"
    ) -> None:
        """Run one generation inside `open_session`. Block until training finishes or `stop` ends it.

        Raise RecoverableError if the run can restart from its latest checkpoint, and else RunError.
        """


def get_runtime(config: RunConfig) -> Runtime:
    """Return the implementation that `config.runtime` names."""
    # The implementations import this module.
    from qfleet.cluster.ray_runtime.runtime import RayRuntime
    from qfleet.cluster.serial_runtime import SerialRuntime

    return SerialRuntime() if config.runtime == "serial" else RayRuntime()
