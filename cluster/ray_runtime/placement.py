"""The resource request and the scheduling strategy of each worker.

In a sweep, the learner, the shards and the first actor are scheduled together in the trial's placement
group. The other actors are outside it, so each starts as soon as a node has capacity.
"""

from typing import Any, Literal

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from qfleet.cluster.plan import RunPlan
from qfleet.cluster.ray_runtime.workers import Worker
from qfleet.cluster.resources import MINIMAL_BUNDLE, Bundle

Role = Literal["learner", "shard", "actor", "redis"]
"""A worker's role in `processes.json`. `redis` is the embedded store that replaces a Redis server."""


def _to_actor_options(bundle: Bundle) -> dict[str, Any]:
    """Convert `bundle` to the keyword arguments of a Ray actor's `options`."""
    resources = dict(bundle)
    return {
        "num_cpus": resources.pop("CPU"),
        "num_gpus": resources.pop("GPU", 0),
        "memory": resources.pop("memory", 0),
        "resources": resources,
    }


def _get_actor_options(plan: RunPlan, role: Role, index: int) -> dict[str, Any]:
    allocation = plan.allocation
    if allocation is None:
        needs_gpu = role == "learner" and plan.device == "cuda" and "GPU" in ray.cluster_resources()
        return _to_actor_options(MINIMAL_BUNDLE | {"GPU": int(needs_gpu)})
    if role == "actor" and index:
        return _to_actor_options(allocation.actor) | {"scheduling_strategy": "SPREAD"}
    # Indices into `RayRuntime.get_bundles`, from which Tune drops the driver's empty bundle.
    bundle_index, bundle = {
        "learner": (0, allocation.learner),
        "redis": (0, {"CPU": 0.0}),
        "shard": (1 + index, allocation.shard),
        "actor": (1 + plan.config.replay.shards, allocation.actor),
    }[role]
    group: Any = ray.util.get_current_placement_group()
    strategy = PlacementGroupSchedulingStrategy(group, bundle_index)
    return _to_actor_options(bundle) | {"scheduling_strategy": strategy}


def launch_worker(plan: RunPlan, role: Role, index: int, worker_class: type[Worker], *args: object) -> Any:
    """Start `worker_class(*args)` as a Ray actor without blocking, and return its Ray handle."""
    # With task events enabled, Ray's memory would grow by one record for each heartbeat.
    options = _get_actor_options(plan, role, index) | {"enable_task_events": False}
    return ray.remote(worker_class).options(**options).remote(*args)
