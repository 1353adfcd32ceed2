"""The Ray implementation of `Runtime`. Importing this module imports neither Ray nor Redis."""

from contextlib import AbstractContextManager, ExitStack
from importlib import import_module
from typing import TYPE_CHECKING

from qfleet.actors.scheduling import ActorAssignment, assign_actors
from qfleet.cluster.resources import Bundle, ResourceAllocation
from qfleet.cluster.runtime import PublishRate, WorkerCounts
from qfleet.config.run_config import RunConfig

if TYPE_CHECKING:
    from qfleet.cluster.plan import ResumePoint, RunPlan
    from qfleet.runs.logger import RunLogger
    from qfleet.system.signals import StopSignal

_RAY_SERVER_BYTES = 800 * 10**6
_LEARNER_PROCESS_BYTES = 500 * 10**6
_TOTAL_WEIGHTS_BYTES_PER_S = 80e6
"""Maximum rate at which all actors together read weights from the store."""
_MIN_PUBLISH_INTERVAL_S = 0.05


class RayRuntime:
    """Runs the learner, each shard and each actor in a separate Ray worker process."""

    is_lockstep = False
    overhead_bytes = _RAY_SERVER_BYTES + _LEARNER_PROCESS_BYTES

    def count_workers(self, config: RunConfig) -> WorkerCounts:
        """Return `actors.count` and `replay.shards`."""
        return WorkerCounts(actors=config.actors.count, shards=config.replay.shards)

    def assign_actors(self, config: RunConfig) -> list[ActorAssignment]:
        """Partition the run's in-flight limit among `actors.count` actors."""
        actors = config.actors
        return assign_actors(actors.count, actors.envs, config.learner.episodes_per_update, actors.max_lead)

    def get_publish_rate(self, config: RunConfig) -> PublishRate:
        """Return a rate that bounds the store's total traffic, whatever the number of actors."""
        return PublishRate(_TOTAL_WEIGHTS_BYTES_PER_S / config.actors.count, _MIN_PUBLISH_INTERVAL_S)

    def get_bundles(self, config: RunConfig, allocation: ResourceAllocation) -> list[Bundle]:
        """Return bundles for the driver, the learner, each shard and the first actor.

        The driver's is empty, so Tune places the driver, and its Redis server, in the learner's bundle.
        `placement.py` depends on this order.
        """
        return [{}, allocation.learner, *[allocation.shard] * config.replay.shards, allocation.actor]

    def validate_config(self, config: RunConfig) -> list[str]:
        """Warn about environments that would idle. Raise ConfigError if `config.redis` is unusable."""
        if config.redis:
            from qfleet.cluster.ray_runtime.redis_store import check_reachable

            check_reachable(config.redis)
        env_count, max_in_flight = config.actors.count * config.actors.envs, config.actors.max_lead
        if env_count <= max_in_flight:
            return []
        return [
            f"Only {max_in_flight} of the {env_count} environments can run training episodes concurrently "
            f"(actors.max_lead={max_in_flight})."
        ]

    def open_session(self) -> AbstractContextManager[object]:
        """Return a context that starts a local Ray instance, unless this process is connected to one."""
        from qfleet.cluster.ray_runtime.local_cluster import start_local_ray

        # Imported now, so that the import time does not count toward `wall_s`.
        import_module("qfleet.cluster.ray_runtime.supervisor")
        return start_local_ray()

    def run(
        self, plan: "RunPlan", resume_point: "ResumePoint", logger: "RunLogger", stop: "StopSignal"
    ) -> None:
        """Start the workers of one generation, supervise them, and kill them at the end."""
        from qfleet.cluster.ray_runtime.supervisor import Supervisor

        with ExitStack() as cleanup:
            Supervisor(plan, resume_point, logger, cleanup).run(stop)
