"""The serial implementation of `Runtime`. It needs neither Ray nor Redis."""

import math
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING

from qfleet.actors.scheduling import ActorAssignment
from qfleet.cluster.resources import Bundle, ResourceAllocation
from qfleet.cluster.runtime import PublishRate, WorkerCounts
from qfleet.config.run_config import RunConfig

if TYPE_CHECKING:
    from qfleet.cluster.plan import ResumePoint, RunPlan
    from qfleet.runs.logger import RunLogger
    from qfleet.system.signals import StopSignal


class SerialRuntime:
    """Runs one actor, one shard and the learner in the driver's process, reproducibly bit for bit."""

    is_lockstep = True
    overhead_bytes = 0

    def count_workers(self, config: RunConfig) -> WorkerCounts:
        """Return zeros: no process is started."""
        return WorkerCounts(actors=0, shards=0)

    def assign_actors(self, config: RunConfig) -> list[ActorAssignment]:
        """Return one assignment, whose in-flight limit is one round: the episodes between two updates."""
        max_in_flight = min(config.learner.episodes_per_update, config.actors.max_lead)
        return [ActorAssignment(rank=0, actor_count=1, max_in_flight=max_in_flight, actor_id=0)]

    def get_publish_rate(self, config: RunConfig) -> PublishRate:
        """Return no limit. No result may depend on timing, so every round uses the latest weights."""
        return PublishRate(bytes_per_s=math.inf, min_interval_s=0.0)

    def get_bundles(self, config: RunConfig, allocation: ResourceAllocation) -> list[Bundle]:
        """Return the learner's resource bundle, in which the driver runs."""
        return [allocation.learner]

    def validate_config(self, config: RunConfig) -> list[str]:
        """Return no warnings: this runtime uses no external service."""
        return []

    def open_session(self) -> AbstractContextManager[object]:
        """Import the training loop now, so that the import of torch does not count toward `wall_s`."""
        return nullcontext(import_module("qfleet.cluster.serial_loop"))

    def run(
        self, plan: "RunPlan", resume_point: "ResumePoint", logger: "RunLogger", stop: "StopSignal"
    ) -> None:
        """Train from `resume_point` in this process."""
        from qfleet.cluster import serial_loop

        serial_loop.run_generation(plan, resume_point, logger, stop)
