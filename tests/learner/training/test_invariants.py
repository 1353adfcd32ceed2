"""The invariants of a run, checked on real actors and a real trainer that are stepped manually."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from qfleet.actors import action_selectors
from qfleet.actors.action_selectors import select_epsilon_greedy
from qfleet.actors.policy import Policy
from qfleet.actors.scheduling import assign_actors
from qfleet.formats.episode import decode_episode
from qfleet.learner.learner import Learner
from qfleet.learner.training.evaluation_tracker import MAX_PENDING_EVALUATIONS
from qfleet.messaging.control_channel import ControlChannel
from qfleet.messaging.events import BestWeightsEvent
from qfleet.protos.control_pb2 import ControlState, EvaluationRequest, EvaluationResult
from qfleet.protos.episode_pb2 import EpisodeStats
from tests.support.processes import wait_until
from tests.support.training_harness import run_actor


@pytest.mark.parametrize(
    ("actor_count", "env_count", "max_lead", "expected"),
    [(1, 16, 256, [32]), (3, 8, 256, [14, 13, 13]), (20, 1, 256, [2] * 20), (3, 100, 256, [86, 85, 85])],
)
def test_in_flight_limit_covers_all_envs_up_to_max_lead(actor_count, env_count, max_lead, expected):
    assignments = assign_actors(actor_count, env_count, 8, max_lead)
    assert [assignment.max_in_flight for assignment in assignments] == expected


def test_actors_pause_at_in_flight_limit_and_resume_after_admission(make_harness):
    harness = make_harness("actors.count=2", "actors.max_lead=11")
    actors = [harness.make_actor(assignment) for assignment in harness.plan.actor_assignments]
    for actor in actors * 2:
        run_actor(actor)
    assert harness.inserted_count == 11
    harness.trainer.step(0)
    admitted_count = harness.channel.get_state().episodes
    for actor in actors:
        run_actor(actor)
    assert harness.inserted_count == admitted_count + 11 > 11


def test_failed_actor_leaks_no_quota_or_evaluation_episodes(make_harness):
    harness = make_harness("actors.envs=32", "steps=600", "eval.interval=200")
    assignment, failed_actor = harness.plan.actor_assignments[0], harness.make_actor()
    failed_actor.sync_with_learner()
    failed_actor.step(0)
    assert failed_actor.get_metrics()["playing_envs"] == 32
    replacement = harness.make_actor(replace(assignment, actor_id=1))
    run_actor(replacement)
    assert harness.inserted_count == assignment.max_in_flight
    harness.run_rounds(replacement, 10)
    harness.finish_training()
    assert [row["env_steps"] for row in harness.get_evaluation_rows()] == [0, 200, 400, 600]


def test_actor_of_earlier_generation_has_no_effect(make_harness):
    harness = make_harness()
    state, stale_channel = harness.channel.get_state(), ControlChannel(harness.store, generation=0)
    stale_channel.publish_state(state)
    stale_channel.publish_weights(harness.channel.get_weights())
    stale_channel.publish_weights(harness.channel.get_weights(step=0), step=0)
    run_actor(harness.make_actor(channel=stale_channel))
    harness.run_trainer()
    assert harness.inserted_count > 0
    assert harness.channel.get_state() == state
    assert harness.get_evaluation_rows() == []


def test_training_blocks_at_max_pending_evaluations_and_snapshots_stay_frozen(make_harness):
    harness = make_harness("eval.interval=300", "eval.episodes=1", "actors.count=2")
    evaluation_actor, training_actor = map(harness.make_actor, harness.plan.actor_assignments)
    harness.run_rounds(training_actor, 40)
    state = harness.channel.get_state()
    steps = [request.step for request in state.evaluations]
    assert steps == [300 * index for index in range(MAX_PENDING_EVALUATIONS)]
    assert 300 * MAX_PENDING_EVALUATIONS <= state.env_steps < 300 * (MAX_PENDING_EVALUATIONS + 1)
    snapshots = [harness.channel.get_weights(step) for step in steps]
    assert len({snapshot.safetensors for snapshot in snapshots}) == MAX_PENDING_EVALUATIONS

    harness.run_rounds(evaluation_actor, 1)
    rows = harness.get_evaluation_rows()
    assert [row["updates"] for row in rows] == [snapshot.version for snapshot in snapshots]
    assert harness.channel.get_weights(step=0) is None
    assert harness.channel.get_state().env_steps > state.env_steps


def test_delayed_evaluation_uses_its_snapshot(make_harness):
    def run_first_evaluation(delay_rounds):
        harness = make_harness(
            "eval.episodes=1", "actors.count=2", "learner.lr=0.05", "env=skirmish/protoss_5_vs_5"
        )
        harness.run_rounds(harness.make_actor(harness.plan.actor_assignments[1]), delay_rounds)
        harness.run_rounds(harness.make_actor(), 1)
        return harness.get_evaluation_rows()[0], harness.channel.get_state().updates

    (immediate_row, _), (delayed_row, update_count) = run_first_evaluation(0), run_first_evaluation(6)
    assert delayed_row == immediate_row
    assert update_count > 10


def test_evaluation_counts_each_requested_episode_once(make_harness):
    harness = make_harness("eval.episodes=2")
    for index, total_reward in (1, 4.0), (1, 100.0), (0, 2.0):
        assert harness.get_evaluation_rows() == []
        stats = EpisodeStats(length=5, total_reward=total_reward)
        harness.channel.push_result(EvaluationResult(step=0, index=index, stats=stats))
        harness.run_trainer()
    (row,) = harness.get_evaluation_rows()
    assert (row["test_return_mean"], row["env_steps"], row["episodes"]) == (3.0, 0, 0)
    assert "test_battle_won_mean" not in row


def test_episodes_are_fetched_once_and_evicted_from_shards(make_harness):
    harness = make_harness()
    harness.run_rounds(harness.make_actor(), 20)
    metrics = harness.shard.get_metrics()
    assert 0.9 < metrics["sent_bytes_total"] / metrics["received_bytes_total"] <= 1
    assert harness.inserted_count > 150
    assert 40 <= metrics["episodes"] < 40 + 3


def test_actor_explores_with_scheduled_epsilon_except_in_evaluations(make_harness):
    harness = make_harness("actors.epsilon_steps=1000")
    actor, channel = harness.make_actor(), harness.channel
    harness.run_rounds(actor, 3)
    state = channel.get_state()
    channel.publish_state(
        ControlState(
            epsilon=state.epsilon,
            admitted_counts=state.admitted_counts,
            evaluations=[EvaluationRequest(step=0, pending_indices=[0])],
        )
    )
    channel.publish_weights(channel.get_weights(), step=0)
    with patch.object(action_selectors, "select_epsilon_greedy", wraps=select_epsilon_greedy) as select:
        harness.run_rounds(actor, 1)
    epsilons = [epsilon for call in select.call_args_list for epsilon in call.args[2]]
    assert set(epsilons) == {state.epsilon}
    assert state.epsilon == pytest.approx(1 - 0.95 * state.env_steps / 1000)
    assert len(epsilons) == channel.get_state().env_steps - state.env_steps
    assert len(channel.pop_results()) == 1


def test_learner_receives_scheduled_lambda_and_target_syncs(make_harness):
    def record_update(learner, batch, td_lambda, context):
        calls.append(td_lambda)
        return {"loss": torch.ones(())}

    harness, calls = make_harness("log_interval=1", "steps=2000"), []
    with (
        patch.object(Learner, "update", record_update),
        patch.object(Learner, "sync_targets", lambda _: calls.append("sync")),
    ):
        harness.run_rounds(harness.make_actor(), 5)
    env_steps = {row["episodes"]: row["env_steps"] for row in harness.get_metric_rows() if "loss" in row}
    first, second = (0.4 + 0.6 / (1 + 10 * env_steps[episode_count] / 2000) for episode_count in (20, 41))
    assert calls[:15] == [*[1.0] * 5, "sync", *[pytest.approx(first)] * 7, "sync", pytest.approx(second)]


def test_vectorized_actor_pauses_below_min_active_envs_and_run_completes(make_harness):
    harness = make_harness("env=skirmish/zerg_5_vs_5", "env_args.step_delay=0", "actors.envs=8", "steps=3000")
    actor = harness.make_actor()
    run_actor(actor)
    paused_count = actor.get_metrics()["playing_envs"]
    assert 0 < paused_count < 6
    assert harness.inserted_count + paused_count == harness.plan.actor_assignments[0].max_in_flight
    harness.run_rounds(actor, 60)
    harness.finish_training()


def test_actor_critic_samples_softmax_in_training_and_argmax_in_greedy_episodes(make_harness):
    harness = make_harness(
        *("env=matrix/3x3", "algo=facmac", "learner.start_action=1", "learner.diagnostics.target_error=true"),
        *("actors.envs=64", "actors.epsilon_start=0.3", "runtime=serial"),
    )
    plan = harness.plan
    run_actor(harness.make_actor(replace(plan.actor_assignments[0], max_in_flight=3000)))
    ids = harness.get_stored_ids()
    training_actions, greedy_actions = [], []
    for record in harness.shard.fetch(ids):
        episode = decode_episode(record, plan.episode_schema)
        (greedy_actions if episode.id.is_greedy else training_actions).append(episode.actions[0, 0])

    assert (len(training_actions), greedy_actions) == (3000, [1] * 601)
    # Consecutive sequence numbers distribute the episodes evenly across shards.
    assert [id.sequence for id in ids if not id.is_greedy] == list(range(3000))
    policy = Policy(plan.spec, plan.config.algorithm, plan.config.learner, size=1)
    policy.load_weights(harness.channel.get_weights())
    logits = policy.compute_utilities(np.array([0]), np.ones((1, 2, 1), np.float32), np.full((1, 2), -1))
    expected = 0.7 * logits[0, 0, 0].softmax(0).numpy() + 0.1
    assert np.bincount(training_actions) / 3000 == pytest.approx(expected, abs=0.03)


def test_best_weights_rank_by_win_rate_then_return_then_recency(make_harness):
    harness = make_harness("eval.interval=200", "eval.episodes=1", "actors.count=2")
    training_actor, snapshots = harness.make_actor(harness.plan.actor_assignments[1]), {}
    results = (0, False, 9), (200, True, 2), (400, True, 2), (600, True, 1), (800, False, 20)
    for step, won, total_reward in results:
        snapshots[step] = wait_until(
            lambda step=step: harness.run_rounds(training_actor, 1) or harness.channel.get_weights(step)
        )
        stats = EpisodeStats(length=1, total_reward=total_reward, won=won)
        harness.channel.push_result(EvaluationResult(step=step, stats=stats))
        harness.run_trainer()
    expected = [BestWeightsEvent(snapshots[step], step) for step in (0, 200, 400)]
    assert harness.get_events(BestWeightsEvent) == expected
