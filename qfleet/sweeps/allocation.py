"""Allocation of CPUs, GPUs and memory to a sweep's runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from qfleet.cluster.memory_budget import estimate_memory, estimate_memory_by_role
from qfleet.cluster.resources import (
    MIN_RESOURCE_REQUEST,
    MINIMAL_BUNDLE,
    Bundle,
    ResourceAllocation,
    get_cluster_address,
)
from qfleet.cluster.runtime import get_runtime
from qfleet.config.run_config import RunConfig
from qfleet.core.specs import EnvSpec
from qfleet.learner.device import resolve_device
from qfleet.sweeps.config import SweepConfig
from qfleet.sweeps.grid import Sweep
from qfleet.system.resources import get_available_memory, get_cpu_count

_DEFAULT_CLUSTER_CONCURRENCY = 4
_SHARD_CPUS = 0.5


@dataclass(frozen=True)
class SweepAllocation:
    """A sweep's concurrency limit and the resources of each of its runs."""

    is_on_cluster: bool
    max_concurrent: int
    runs: dict[str, ResourceAllocation]
    """By run name."""


def get_actor_cpus(config: RunConfig, sweep_config: SweepConfig) -> float:
    """Return `sweep.actor_cpus`, or else the number of CPUs that one actor's environments can use."""
    return sweep_config.actor_cpus or config.env_config.family.get_usable_cpus(config.actors.envs)


def get_required_cpus(config: RunConfig, sweep_config: SweepConfig) -> float:
    """Return the number of CPUs that the run's learner and actors can use concurrently."""
    learner_cpus = sweep_config.learner_cpus or config.learner.threads or 1
    actor_count = get_runtime(config).count_workers(config).actors
    return learner_cpus + actor_count * get_actor_cpus(config, sweep_config)


def _get_gpu_fraction(sweep: Sweep, max_concurrent: int) -> float:
    """Return each learner's fraction of a GPU. Raise ConfigError if torch cannot use this host's GPU."""
    requested_devices = {run.learner.device for run in sweep.runs.values()} - {"cpu"}
    if sweep.config.gpus is not None:
        if sweep.config.gpus and requested_devices and get_cluster_address() is None:
            resolve_device("cuda")
        return sweep.config.gpus
    if "cuda" not in {resolve_device(device) for device in requested_devices}:
        return 0.0
    import torch

    # Rounded down to thousandths, so that the fractions on one GPU sum to at most 1.
    return 1000 // math.ceil(max_concurrent / torch.cuda.device_count()) / 1000


def _make_resource_request(resource: str | None) -> Bundle:
    """Return a request that restricts a process to the nodes with `resource`, if one is given."""
    return {resource: MIN_RESOURCE_REQUEST} if resource else {}


def _allocate_on_cluster(
    config: RunConfig, spec: EnvSpec, sweep_config: SweepConfig, gpu_request: Bundle
) -> ResourceAllocation:
    learner_cpus = sweep_config.learner_cpus or config.learner.threads or 2
    learner_node_request = _make_resource_request(sweep_config.learner_resource)
    actor_node_request = _make_resource_request(sweep_config.actor_resource)
    role_bytes = estimate_memory_by_role(config, spec, bool(gpu_request))
    return ResourceAllocation(
        learner={"CPU": learner_cpus, "memory": role_bytes.learner} | gpu_request | learner_node_request,
        shard={"CPU": _SHARD_CPUS, "memory": role_bytes.shard} | learner_node_request,
        actor={"CPU": get_actor_cpus(config, sweep_config), "memory": role_bytes.actor} | actor_node_request,
        learner_threads=math.ceil(learner_cpus),
        memory_bytes=estimate_memory(config, spec).recommended_bytes,
        spread=sweep_config.spread,
    )


def allocate_resources(sweep: Sweep, specs: Mapping[str, EnvSpec]) -> SweepAllocation:
    """Return the allocation of `sweep`, given each run's environment spec by run name.

    On a single machine, the Ray requests are negligible, and only `max_concurrent` makes runs queue.
    """
    cpu_count, available_bytes = get_cpu_count(), get_available_memory()
    is_on_cluster = get_cluster_address() is not None
    local_capacity = min(
        min(
            cpu_count // get_required_cpus(config, sweep.config),
            available_bytes // estimate_memory(config, specs[name]).required_bytes,
        )
        for name, config in sweep.runs.items()
    )
    default_concurrency = _DEFAULT_CLUSTER_CONCURRENCY if is_on_cluster else max(1, int(local_capacity))
    max_concurrent = min(sweep.config.concurrent or default_concurrency, len(sweep.runs))
    gpu_fraction, allocations = _get_gpu_fraction(sweep, max_concurrent), {}
    for name, config in sweep.runs.items():
        gpu_request = {"GPU": gpu_fraction} if gpu_fraction and config.learner.device != "cpu" else {}
        if is_on_cluster:
            allocations[name] = _allocate_on_cluster(config, specs[name], sweep.config, gpu_request)
        else:
            allocations[name] = ResourceAllocation(
                learner=MINIMAL_BUNDLE | gpu_request,
                shard=MINIMAL_BUNDLE,
                actor=MINIMAL_BUNDLE,
                learner_threads=max(1, cpu_count // max_concurrent),
                memory_bytes=available_bytes // max_concurrent,
            )
    return SweepAllocation(is_on_cluster, max_concurrent, allocations)
