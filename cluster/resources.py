"""The resources that a sweep allocates to one run, expressed as Ray resource requests."""

import os
from dataclasses import dataclass

Bundle = dict[str, float]
"""Amounts of Ray resources: `CPU`, `GPU`, `memory`, and custom resources that label a node type."""

MIN_RESOURCE_REQUEST = 0.001
"""An amount that constrains where Ray places a process, but is too small to make it queue."""
MINIMAL_BUNDLE: Bundle = {"CPU": MIN_RESOURCE_REQUEST / 10}
"""A process's request on a single machine, where thread counts are explicit and no process may queue."""


def get_cluster_address() -> str | None:
    """Return `RAY_ADDRESS`, or None if a sweep must start a local Ray instance."""
    address = os.environ.get("RAY_ADDRESS", "local")
    return None if address == "local" else address


@dataclass(frozen=True)
class ResourceAllocation:
    """The resource request of each process of a run in a sweep, and the run's thread and memory budgets."""

    learner: Bundle
    shard: Bundle
    actor: Bundle
    learner_threads: int
    """Used unless `learner.threads` is set."""
    memory_bytes: int
    """The run's memory budget, which replaces the available memory of its machine."""
    spread: bool = False
    """`sweep.spread`: whether the placement group uses Ray's SPREAD strategy instead of PACK."""

    @property
    def gpus(self) -> float:
        """The fraction of a GPU that the learner requests."""
        return self.learner.get("GPU", 0.0)
