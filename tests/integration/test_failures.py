"""Edge cases of the recovery from a failed shard, actor, store or worker."""

from dataclasses import replace
from unittest.mock import Mock, patch

import pytest

from qfleet.actors import evaluator
from qfleet.cluster.crash_loops import CrashLoopDetector
from qfleet.cluster.ray_runtime import worker_handle
from qfleet.cluster.ray_runtime.worker_handle import WorkerHandle
from qfleet.cluster.ray_runtime.workers import HeartbeatRequest, HeartbeatResponse, WorkerInfo
from qfleet.config.run_config import SupervisionConfig
from qfleet.core.errors import RecoverableError, RunError
from qfleet.formats.manifest import CheckpointState
from qfleet.learner.learner import Learner
from qfleet.learner.training import publisher
from qfleet.messaging.events import CheckpointStartedEvent, ReplayRestoredEvent
from qfleet.messaging.memory_store import InMemoryStore
from qfleet.replay_service.interface import ShardUnavailableError
from qfleet.replay_service.shard import Shard
from qfleet.system.storage import LocalStorage
from tests.support.processes import wait_until
from tests.support.training_harness import run_actor


def take_checkpoint(harness):
    wait_until(harness.trainer.request_checkpoint_if_due)
    wait_until(lambda: harness.run_trainer() or harness.get_events(CheckpointState))
    return harness.get_events(CheckpointState)[-1]


def fail_next_update(harness):
    """Run the trainer while every fetch fails, which leaves its source disconnected."""
    update_count = harness.trainer.get_metrics()["updates_total"]
    with patch.object(harness.replay, "fetch", side_effect=ShardUnavailableError) as fetch:
        harness.run_trainer()
    assert fetch.called
    assert harness.trainer.get_metrics()["updates_total"] == update_count


def test_failed_shard_is_restored_from_checkpoint_and_lost_episodes_are_counted(make_harness):
    harness = make_harness("checkpoint.interval_s=0.001", "learner.cache_bytes=0", "steps=3000")
    harness.run_rounds(actor := harness.make_actor(), 5)
    saved_count = take_checkpoint(harness).counters.episodes
    harness.run_rounds(actor, 1)
    unsaved_count = harness.channel.get_state().episodes - saved_count
    harness.shard.delete(harness.get_stored_ids())
    harness.reconnect_shard()
    assert harness.get_events(ReplayRestoredEvent) == [
        ReplayRestoredEvent(restored_count=40 - unsaved_count, lost_count=unsaved_count)
    ]
    assert len(harness.get_stored_ids()) == 40 - unsaved_count < 40

    harness.run_rounds(actor, 5)
    state = harness.channel.get_state()
    assert state.updates == (state.episodes - 8) // 3 + 1
    assert 40 <= len(harness.get_stored_ids()) < 40 + 3


def test_cached_episodes_survive_shard_failure_and_reach_next_checkpoint(make_harness, tmp_path):
    harness = make_harness("checkpoint.interval_s=0.001", "env=skirmish/terran_4_vs_3")
    with patch.object(harness.replay, "fetch", wraps=harness.replay.fetch) as fetch:
        harness.run_rounds(harness.make_actor(), 3)
    ids = harness.get_stored_ids()
    cached_ids = sorted({id for call in fetch.call_args_list for id in call.args[0]}.intersection(ids))
    expected_records = harness.shard.fetch(cached_ids)
    assert 8 < len(cached_ids) < len(ids)

    harness.shard.delete(ids)
    harness.reconnect_shard()
    assert harness.get_events(ReplayRestoredEvent) == [
        ReplayRestoredEvent(restored_count=len(cached_ids), lost_count=len(ids) - len(cached_ids))
    ]
    resumed_shard = Shard(harness.plan.episode_schema, 10**9, LocalStorage(tmp_path))
    for segment in take_checkpoint(harness).segments:
        resumed_shard.load(segment)
    assert resumed_shard.fetch(cached_ids) == expected_records


def test_resampled_update_keeps_remaining_greedy_episodes(make_harness):
    harness = make_harness("algo=gvr", "learner.ensemble=1", "actors.max_lead=9", "env_args.step_delay=1e-9")
    run_actor(harness.make_actor())
    lost_id, *remaining_ids = [id for id in harness.get_stored_ids() if id.is_greedy]
    fail_next_update(harness)
    harness.shard.delete([lost_id])
    with patch.object(Learner, "update", autospec=True, side_effect=Learner.update) as update:
        harness.run_trainer()
    assert len(update.call_args.args[3].greedy_episodes) == len(remaining_ids) > 0


def test_restore_raises_if_less_than_one_batch_remains(make_harness):
    harness = make_harness("learner.cache_bytes=0")
    harness.run_rounds(harness.make_actor(), 3)
    harness.shard.delete(harness.get_stored_ids()[8:])
    harness.reconnect_shard()
    harness.shard.delete(harness.get_stored_ids()[7:])
    with pytest.raises(RecoverableError, match="Only 7 episodes"):
        harness.reconnect_shard()


def test_update_with_failed_fetch_runs_once_on_new_sample(make_harness):
    harness = make_harness("learner.cache_bytes=0")
    harness.run_rounds(actor := harness.make_actor(), 3)
    run_actor(actor)
    fail_next_update(harness)
    harness.shard.delete(harness.get_stored_ids()[:20])
    harness.run_trainer()
    state, episode_count = harness.channel.get_state(), harness.inserted_count
    assert (state.episodes, state.updates) == (episode_count, (episode_count - 8) // 3 + 1)


def test_last_checkpoint_is_retried_after_shard_failure(make_harness):
    def fail_write():
        raise ShardUnavailableError
        yield

    harness = make_harness()
    harness.run_rounds(harness.make_actor(), 1)
    harness.trainer.request_stop()
    with patch.object(harness.replay, "save", return_value=fail_write()):
        harness.trainer.step(0)
    harness.finish_training()
    (checkpoint,) = harness.get_events(CheckpointState)
    assert len(harness.get_events(CheckpointStartedEvent)) == checkpoint.number == 2
    assert [id for segment in checkpoint.segments for id in segment.ids] == harness.get_stored_ids()


def test_retired_actor_episodes_after_sequence_gap_are_deleted(make_harness):
    harness = make_harness()
    run_actor(harness.make_actor())
    harness.shard.delete(harness.get_stored_ids()[2:3])
    harness.run_trainer()
    assert len(harness.get_stored_ids()) > harness.channel.get_state().episodes == 2
    harness.topology = harness.topology._replace(retired_actor_ids=frozenset([0]))
    harness.run_rounds(harness.make_actor(replace(harness.plan.actor_assignments[0], actor_id=1)), 1)
    assert len(harness.get_stored_ids()) == harness.channel.get_state().episodes > 2


def test_store_restart_loses_no_weights_snapshots_or_results(make_harness, monkeypatch):
    def run_both_actors():
        harness.run_rounds(second_actor, 1)
        harness.run_rounds(first_actor, 1)
        return harness.trainer.is_finished

    monkeypatch.setattr(publisher, "_RESTART_CHECK_INTERVAL_S", 0)
    monkeypatch.setattr(evaluator, "_RESEND_INTERVAL_S", 0)
    harness = make_harness("steps=600", "eval.interval=200", "actors.count=2")
    first_actor, second_actor = map(harness.make_actor, harness.plan.actor_assignments)
    run_actor(first_actor)
    InMemoryStore.__init__(harness.store)
    harness.run_trainer()
    wait_until(run_both_actors)
    assert [row["env_steps"] for row in harness.get_evaluation_rows()] == [0, 200, 400, 600]


def test_crash_loop_is_five_consecutive_failures_of_one_process_without_progress():
    detector = CrashLoopDetector()
    for progress in [0] * 4 + [1] * 4:
        detector.record_failure("actor", progress, "")
        detector.record_failure("shard", progress, "")
    with pytest.raises(RunError, match=r"crash loop.*the cause"):
        detector.record_failure("actor", 1, "the cause")


def test_responsive_worker_fails_only_after_stall_timeout():
    def exchange_heartbeat(request):
        return HeartbeatResponse(WorkerInfo("host", 1, ""), next(progress_counts), [], False, None)

    progress_counts = iter([1, 1, 2, 2, 2, 2])
    ray_actor = Mock(**{"exchange_heartbeat.remote": exchange_heartbeat})
    handle = WorkerHandle("Learner", ray_actor, SupervisionConfig(stall_s=25), interval_s=0)
    with patch.object(worker_handle, "ray", wait=lambda refs, timeout: (refs, []), get=lambda ref: ref):
        for _ in range(6):
            handle.poll(10, HeartbeatRequest(), print)
        with pytest.raises(RecoverableError, match="made no progress for 30 s"):
            handle.poll(10, HeartbeatRequest(), print)
