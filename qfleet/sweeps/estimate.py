"""`sweep --dry-run`: time and resource estimates, from model sizes and the rates in docs/performance.md."""

from typing import Any

from qfleet.cluster.memory_budget import estimate_memory
from qfleet.cluster.resources import ResourceAllocation
from qfleet.cluster.runtime import get_runtime
from qfleet.config.run_config import RunConfig
from qfleet.core.specs import EnvSpec
from qfleet.learner.config import GPU_HIDDEN_SIZE
from qfleet.sweeps.allocation import SweepAllocation, get_actor_cpus, get_required_cpus
from qfleet.sweeps.grid import Sweep
from qfleet.system.resources import get_cpu_count

_CPU_FLOPS_PER_S = 65e9
"""The float32 throughput of one Zen 3 thread."""
_GPU_FLOPS_PER_S = 30e12
"""The throughput of an H100 with the GPU kernels, which need `learner.hidden` = GPU_HIDDEN_SIZE."""
_GPU_REFERENCE_SLOWDOWN = 20
"""The factor by which the reference implementation is slower on a GPU."""
_FORWARD_PASSES_PER_UPDATE = 4
"""The online and the target forward pass, and a backward pass that costs as much as two."""
_UPDATE_OVERHEAD_S = 2e-3
_STARTUP_S = 20.0


def _estimate_duration_s(
    config: RunConfig, spec: EnvSpec, allocation: ResourceAllocation, run_cpus: float, actor_cpus: float
) -> float:
    """Return the run's wall time, which is limited by the learner, the actors or their shared `run_cpus`."""
    learner_config, family, actors_config = config.learner, config.env_config.family, config.actors
    episode_length = family.typical_length_fraction * spec.episode_limit
    forward_flops = config.algorithm.count_forward_flops(spec, learner_config)
    thread_count = learner_config.threads or allocation.learner_threads
    if allocation.gpus:
        flops_per_s = _GPU_FLOPS_PER_S / (
            1 if learner_config.hidden == GPU_HIDDEN_SIZE else _GPU_REFERENCE_SLOWDOWN
        )
    else:
        flops_per_s = thread_count * _CPU_FLOPS_PER_S
    update_flops = _FORWARD_PASSES_PER_UPDATE * forward_flops * learner_config.batch_size * episode_length
    update_s = _UPDATE_OVERHEAD_S + update_flops / flops_per_s

    # The times below are per environment step of training.
    learning_s = update_s / (allocation.gpus or 1) / (learner_config.episodes_per_update * episode_length)
    steps_with_evaluation = 1 + config.eval.episodes * episode_length / config.eval.interval
    rollout_s = steps_with_evaluation * (family.step_cpu_s + forward_flops / _CPU_FLOPS_PER_S)
    delay_s = family.get_step_delay_s(config.env_config.args)
    if get_runtime(config).is_lockstep:
        step_s = (
            learning_s + rollout_s + delay_s / min(actors_config.envs, learner_config.episodes_per_update)
        )
    else:
        rollout_cpus = actors_config.count * family.get_usable_cpus(actors_config.envs, actor_cpus)
        waiting_s = (
            steps_with_evaluation
            * delay_s
            / min(actors_config.count * actors_config.envs, actors_config.max_lead)
        )
        cpu_bound_s = (rollout_s + (0 if allocation.gpus else thread_count * learning_s)) / run_cpus
        step_s = max(learning_s, rollout_s / rollout_cpus + waiting_s, cpu_bound_s)
    return _STARTUP_S + config.last_step * step_s


def estimate_sweep(sweep: Sweep, specs: dict[str, EnvSpec], allocation: SweepAllocation) -> dict[str, Any]:
    """Return the resources and time of each run of `sweep`, their peak resource use and the total time."""
    runs, max_concurrent = list[dict[str, Any]](), allocation.max_concurrent
    for name, config in sweep.runs.items():
        run_allocation, actor_cpus = allocation.runs[name], get_actor_cpus(config, sweep.config)
        if allocation.is_on_cluster:
            workers = get_runtime(config).count_workers(config)
            shard_cpus = workers.shards * run_allocation.shard["CPU"]
            run_cpus = run_allocation.learner["CPU"] + shard_cpus + workers.actors * actor_cpus
        else:
            usable_cpus = get_required_cpus(config, sweep.config) + run_allocation.learner_threads - 1
            run_cpus = min(get_cpu_count() / max_concurrent, usable_cpus)
        memory = estimate_memory(config, specs[name])
        runs.append(
            {
                "name": name,
                "cores": run_cpus,
                "gpus": run_allocation.gpus,
                "memory_bytes": memory.buffer_bytes + memory.overhead_bytes,
                "fits": memory.required_bytes <= run_allocation.memory_bytes,
                "seconds": _estimate_duration_s(config, specs[name], run_allocation, run_cpus, actor_cpus),
            }
        )
    finish_times_s = [0.0] * max_concurrent  # Each run starts as soon as an earlier one finishes.
    for run in runs:
        finish_times_s[finish_times_s.index(min(finish_times_s))] += run["seconds"]
    peak_resources = {
        key: sum(sorted(run[key] for run in runs)[-max_concurrent:])
        for key in ("cores", "gpus", "memory_bytes")
    }
    return {
        "out": sweep.location,
        "runs": runs,
        "concurrent": max_concurrent,
        **peak_resources,
        "seconds": max(finish_times_s),
    }
