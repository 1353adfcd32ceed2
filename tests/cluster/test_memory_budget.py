"""The memory estimate counts the episodes that can be in flight, and the shards' limits cover them."""

from dataclasses import replace

import pytest

import qfleet
from qfleet.cluster.memory_budget import allocate_memory, estimate_memory
from qfleet.cluster.plan import make_plan
from tests.support.training_harness import run_actor


@pytest.mark.parametrize(
    ("overrides", "expected_in_flight"),
    [
        ("runtime=serial actors.max_lead=100k", 8),
        ("runtime=serial actors.max_lead=5", 5),
        ("actors.count=3 actors.envs=4 actors.max_lead=100k", 3 * 4 + 2 * 8),
        ("actors.count=3 actors.envs=4 actors.max_lead=20", 20),
    ],
)
def test_estimate_counts_only_episodes_that_can_be_in_flight(overrides, expected_in_flight):
    config = qfleet.load_config(
        "env=matrix/3x3", "replay.capacity=200", "learner.episodes_per_update=8", *overrides.split()
    )
    plan = make_plan(config)
    estimate = estimate_memory(config, plan.spec)
    assert sum(assignment.max_in_flight for assignment in plan.actor_assignments) == expected_in_flight
    assert estimate.buffer_bytes == (200 + expected_in_flight + 3 * 8) * estimate.episode_bytes


def test_greedy_episode_estimate_ignores_unreachable_max_lead():
    plan = make_plan(qfleet.load_config("env=matrix/3x3", "algo=gvr"))
    config = qfleet.load_config("env=matrix/3x3", "algo=gvr", "actors.max_lead=100k")
    assert estimate_memory(config, plan.spec) == estimate_memory(plan.config, plan.spec)


@pytest.mark.parametrize("algo", ["qmix", "gvr"])
def test_full_buffer_with_stalled_learner_fits_shard_limit(make_harness, algo):
    """Every episode of the matrix game has the maximum length."""
    harness = make_harness(
        "env=matrix/3x3", f"algo={algo}", "learner.ensemble=1", "actors.envs=64", "replay.capacity=8"
    )
    actor, config, spec = harness.make_actor(), harness.plan.config, harness.plan.spec
    estimate = estimate_memory(config, spec)
    min_limits = allocate_memory(config, spec, estimate.required_bytes + 1, on_gpu=False)
    max_record_bytes, episode_counts = harness.plan.episode_schema.max_record_bytes, []
    for _ in range(40):
        harness.trainer.step(0)
        run_actor(actor)
        episode_counts.append(harness.shard.get_metrics()["episodes"])
    assert (
        harness.plan.actor_assignments[0].max_in_flight
        < max(episode_counts)
        <= min_limits.shard_bytes // max_record_bytes
    )

    run_actor(harness.make_actor(replace(harness.plan.actor_assignments[0], actor_id=1)))
    max_episode_count = harness.plan.memory_limits.shard_bytes // max_record_bytes
    assert max(episode_counts) < harness.shard.get_metrics()["episodes"] <= 0.9 * max_episode_count
