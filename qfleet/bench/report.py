"""Runs the component benchmarks in sequence, and derives recommendations from their throughputs."""

import math
import warnings
from collections.abc import Collection, Iterator
from statistics import fmean

from qfleet.bench import actor, end_to_end, learner, replay
from qfleet.cluster.plan import RunPlan
from qfleet.cluster.trainer_builder import build_learner
from qfleet.formats.synthetic import get_benchmark_lengths
from qfleet.progress import format_duration, format_env_name

_REFERENCE_STEPS = 10_000_000
_STARTUP_S = 25.0
"""Time allowed for a run to start and to collect its first batch."""


def run_benchmarks(plan: RunPlan, parts: Collection[str], seconds: float) -> Iterator[str]:
    """Benchmark each of `parts` for about `seconds`, and yield each output line once it is measured."""
    config, spec = plan.config, plan.spec
    yield f"{config.algo} on {format_env_name(config.env)}"
    lengths = get_benchmark_lengths(config.learner.batch_size, spec.episode_limit)
    rates = {}
    if "learner" in parts:
        with build_learner(plan, warnings.warn) as model:
            update_s = learner.measure_median_s(
                learner.make_update_function(model, learner.make_random_episodes(spec, lengths)), seconds
            )
        rates["learner"] = config.learner.episodes_per_update * fmean(lengths) / update_s
        yield (
            f"learner  {update_s * 1e3:,.1f} ms per update ({model.device}, {config.learner.precision}, "
            f"episodes of {fmean(lengths):.0f} steps), so it can consume {rates['learner']:,.0f} steps/s"
        )
        del model
    if "actor" in parts:
        rates["actor"] = actor.measure_actor_throughput(plan, seconds)
        yield f"actor    {rates['actor']:,.0f} steps/s from one actor with {config.actors.envs} environments"
    if "replay" in parts:
        shard_rates = replay.measure_replay_throughput(
            spec, min(int(seconds * 1e8), plan.memory_limits.shard_bytes // 2)
        )
        rates["replay"] = shard_rates["in_bytes_per_s"] / (
            plan.episode_schema.get_episode_bytes(1) - plan.episode_schema.get_episode_bytes(0)
        )
        yield (
            f"replay   {shard_rates['in_bytes_per_s'] / 1e6:,.0f} MB/s in and "
            f"{shard_rates['out_bytes_per_s'] / 1e6:,.0f} MB/s "
            f"out of one shard, so it can consume {rates['replay']:,.0f} steps/s"
        )
    if "run" in parts:
        if throughput := end_to_end.measure_training(plan, _STARTUP_S + 2 * seconds):
            rates["run"] = throughput["steps_per_s"]
            yield f"run      {rates['run']:,.0f} steps/s end to end, including evaluation"
        else:
            yield "run      too few updates to measure: increase --seconds"
    yield from format_recommendations(rates)


def format_recommendations(rates: dict[str, float]) -> Iterator[str]:
    """Yield recommendations from `rates`, the environment steps per second of each measured component."""
    if "learner" in rates and "actor" in rates:
        actor_count = math.ceil(rates["learner"] / rates["actor"])
        yield (
            f"actors.count={actor_count} saturates this learner, given enough CPU cores. "
            "Additional actors would be idle."
        )
    if "learner" in rates and "replay" in rates:
        shard_count = math.ceil(2 * rates["learner"] / rates["replay"])
        yield f"replay.shards={shard_count} is sufficient for this learner."
    if "run" in rates:
        yield f"10M steps will take about {format_duration(_REFERENCE_STEPS / rates['run'])} as configured."
    if "learner" in rates:
        duration = format_duration(_REFERENCE_STEPS / rates["learner"])
        yield f"With enough actors, 10M steps will take about {duration}."
