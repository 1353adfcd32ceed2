"""Tests of quotas, of the assignment of evaluation episodes, and of episode seeds and retries."""

import pytest

from qfleet.actors.evaluation_queue import EvaluationQueue
from qfleet.actors.random_policy import RandomPolicy
from qfleet.actors.scheduling import ActorAssignment, EpisodeSeedSequence, EvaluationEpisodeId, assign_actors
from qfleet.core.seeding import RandomStream
from qfleet.protos.control_pb2 import ControlState, EvaluationRequest


def test_quota_counts_only_this_actors_admitted_episodes():
    assignment = ActorAssignment(rank=0, actor_count=2, max_in_flight=5, actor_id=7)
    state = ControlState(admitted_counts={0: 100, 7: 3})
    assert assignment.get_remaining_quota(state, started_count=6) == 2


@pytest.mark.parametrize(
    ("active_ranks", "expected"),
    [(None, [[0, 3], [1, 4], [2]]), ([0, 2], [[0, 2, 4], [], [1, 3]]), ([], [[], [], []])],
)
def test_evaluation_episodes_are_partitioned_among_active_ranks(active_ranks, expected):
    state = ControlState(evaluations=[EvaluationRequest(step=10, pending_indices=range(5))])
    actual = [
        [id.episode_index for id in assignment.iter_evaluation_episodes(state, active_ranks)]
        for assignment in assign_actors(count=3, envs=2, episodes_per_update=1, max_lead=256)
    ]
    assert actual == expected


def test_seed_sequence_retries_aborted_episode_with_new_seed():
    sequence = EpisodeSeedSequence(0, RandomStream.TRAINING, actor_id=0)
    sequence.start_at(10)
    attempt, rng = sequence.start_episode()
    sequence.abort_episode(attempt)
    assert (sequence.is_unused, sequence.started_count) == (False, 0)
    retry, retry_rng = sequence.start_episode()
    assert [attempt, retry, sequence.start_episode()[0]] == [(10, 1), (10, 2), (11, 1)]
    assert rng.random() != retry_rng.random()
    assert (sequence.started_count, sequence.total_count) == (2, 12)


def test_evaluation_queue_reissues_only_aborted_episodes():
    queue = EvaluationQueue(0, lambda step: RandomPolicy())
    ids = [EvaluationEpisodeId(10, index) for index in range(3)]
    queue.set_pending(ids)
    _, aborted = queue.pop_request(), queue.pop_request()
    queue.set_pending(ids)
    queue.abort_episode(aborted.tag)
    requests = list(iter(queue.pop_request, None))
    assert [request.tag for request in requests] == ids[1:]
    assert requests[0].env_seed != aborted.env_seed


def test_evaluation_queue_skips_episode_until_its_policy_is_available():
    policies, ids = {}, [EvaluationEpisodeId(10, 0)]
    queue = EvaluationQueue(0, policies.get)
    queue.set_pending(ids)
    assert queue.pop_request() is None
    policies[10] = RandomPolicy()
    queue.set_pending(ids)
    assert queue.pop_request().tag == ids[0]
