"""The update, target sync, λ, ε and evaluation schedules."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qfleet.core.counters import EvaluationPoint
from qfleet.formats.episode import GREEDY_ACTOR_OFFSET, EpisodeId
from qfleet.learner.training.scheduler import ScheduleConfig, UpdateScheduler, UpdateTask
from qfleet.replay_service.index import UniformSampler

SMAC_SCHEDULE = ScheduleConfig(
    steps=10**6,
    stop_at=10**6,
    capacity=5000,
    batch_size=128,
    episodes_per_update=8,
    sync_episodes=200,
    td_lambda=0.4,
    is_annealed=True,
    epsilon_start=1.0,
    epsilon_finish=0.05,
    epsilon_steps=100_000,
    eval_interval=10_000,
)


def make_scheduler(**overrides):
    return UpdateScheduler(replace(SMAC_SCHEDULE, **overrides), 1, UniformSampler(np.random.default_rng(0)))


def admit_episodes(scheduler, lengths, task_type):
    """Admit an episode of each length, and return (episode count, task) for each task of `task_type`."""
    return [
        (sequence + 1, task)
        for sequence, length in enumerate(lengths)
        for task in scheduler.admit(EpisodeId(1, 0, sequence), length)
        if isinstance(task, task_type)
    ]


@pytest.mark.parametrize(
    ("episodes_per_update", "first_round", "sync_interval"), [(8, 16, 25), (4, 32, 50), (32, 4, 7)]
)
def test_first_update_and_sync_interval_match_paper(episodes_per_update, first_round, sync_interval):
    updates = admit_episodes(make_scheduler(episodes_per_update=episodes_per_update), [10] * 1000, UpdateTask)
    assert updates[0][0] == first_round * episodes_per_update
    sync_indices = [index for index, (_, update) in enumerate(updates) if update.syncs_targets]
    assert set(np.diff(sync_indices)) == {sync_interval}


@pytest.mark.parametrize(
    ("td_lambda", "expected"), [(0.0, [1, 0.5, 0.1667, 0.0909]), (0.4, [1, 0.7, 0.5, 0.4545])]
)
def test_lambda_anneals_with_env_steps(td_lambda, expected):
    schedule = replace(SMAC_SCHEDULE, td_lambda=td_lambda)
    actual = [schedule.compute_td_lambda(env_steps) for env_steps in (0, 100_000, 500_000, 1_000_000)]
    assert actual == pytest.approx(expected, abs=1e-4)
    assert replace(schedule, is_annealed=False).compute_td_lambda(0) == td_lambda


def test_lambda_changes_only_after_update_that_syncs_targets():
    updates = dict(admit_episodes(make_scheduler(), [50] * 500, UpdateTask))
    assert {updates[count].td_lambda for count in range(128, 201, 8)} == {1.0}
    expected = SMAC_SCHEDULE.compute_td_lambda(200 * 50)
    assert {updates[count].td_lambda for count in range(208, 401, 8)} == {expected}
    assert updates[408].td_lambda == SMAC_SCHEDULE.compute_td_lambda(400 * 50)


def test_epsilon_anneals_linearly():
    actual = [SMAC_SCHEDULE.compute_epsilon(env_steps) for env_steps in (0, 50_000, 100_000, 10**7)]
    assert actual == pytest.approx([1, 0.525, 0.05, 0.05])


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 9), st.lists(st.integers(1, 40), max_size=80))
def test_updates_follow_formula_and_sample_newest_episodes(
    batch_size, episodes_per_update, extra_capacity, lengths
):
    capacity = batch_size + extra_capacity
    scheduler = make_scheduler(
        batch_size=batch_size, episodes_per_update=episodes_per_update, capacity=capacity
    )
    updates, evicted_sequences = admit_episodes(scheduler, lengths, UpdateTask), []
    expected_count = max(0, (len(lengths) - batch_size) // episodes_per_update + 1)
    assert len(updates) == scheduler.counters.updates == expected_count
    for episode_count, update in updates:
        evicted_sequences += [id.sequence for id in update.evicted_ids]
        assert evicted_sequences == list(range(max(0, episode_count - capacity)))
        assert len(set(update.ids)) == batch_size
        assert all(episode_count - capacity <= id.sequence < episode_count for id in update.ids)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 30), st.integers(1, 200), st.lists(st.integers(1, 40), min_size=1, max_size=9))
def test_every_evaluation_step_is_scheduled(interval, stop_at, lengths):
    scheduler = make_scheduler(eval_interval=interval, stop_at=stop_at)
    points = [point for _, point in admit_episodes(scheduler, lengths * 200, EvaluationPoint)]
    assert [point.step for point in points] == [*range(interval, stop_at, interval), stop_at]
    assert all(0 <= point.counters.env_steps - point.step < max(lengths) for point in points)
    assert scheduler.counters == points[-1].counters


def test_sampling_is_uniform_over_buffer():
    scheduler = make_scheduler(capacity=10, batch_size=3, episodes_per_update=1)
    updates = admit_episodes(scheduler, [1] * 5010, UpdateTask)[10:]
    ages = Counter(episode_count - id.sequence for episode_count, update in updates for id in update.ids)
    assert [ages[age] / len(updates) for age in range(1, 11)] == pytest.approx([0.3] * 10, abs=0.025)


def test_admit_ignores_resends_other_generations_and_sequence_gaps():
    scheduler = make_scheduler(batch_size=1, episodes_per_update=1)
    assert scheduler.admit(EpisodeId(1, 0, 0), 5)
    counters = scheduler.counters
    for id in EpisodeId(1, 0, 0), EpisodeId(0, 0, 1), EpisodeId(2, 0, 1), EpisodeId(1, 0, 2):
        assert scheduler.admit(id, 5) == []
    assert scheduler.counters == counters


def test_sync_updates_sets_sync_interval_in_updates():
    scheduler = make_scheduler(batch_size=32, episodes_per_update=1, sync_updates=200)
    updates = admit_episodes(scheduler, [1] * 700, UpdateTask)
    assert [index + 1 for index, (_, update) in enumerate(updates) if update.syncs_targets] == [200, 400, 600]


@pytest.mark.parametrize("counts_greedy_steps", [False, True])
def test_greedy_episodes_reach_one_update_and_do_not_affect_training_schedules(counts_greedy_steps):
    overrides = {"batch_size": 4, "episodes_per_update": 2, "capacity": 5, "sync_episodes": 4}
    scheduler = make_scheduler(**overrides, counts_greedy_steps=counts_greedy_steps)
    reference = make_scheduler(**overrides)
    greedy_ids = [EpisodeId(1, GREEDY_ACTOR_OFFSET, sequence) for sequence in range(10)]
    training_ids = [EpisodeId(1, 0, sequence) for sequence in range(20)]
    tasks = [
        task
        for index in range(10)
        for id in (greedy_ids[index], *training_ids[2 * index : 2 * index + 2])
        for task in scheduler.admit(id, 1000)
    ]
    updates = [task for task in tasks if isinstance(task, UpdateTask)]
    expected = [update for _, update in admit_episodes(reference, [1000] * 20, UpdateTask)]

    assert [(update.td_lambda, update.epsilon, update.syncs_targets) for update in updates] == [
        (update.td_lambda, update.epsilon, update.syncs_targets) for update in expected
    ]
    assert scheduler.admitted_counts[0] == 20
    greedy_steps = 10_000 * counts_greedy_steps
    assert scheduler.counters == replace(
        reference.counters, env_steps=20_000 + greedy_steps, greedy_steps=greedy_steps
    )
    evaluation_steps = [task.step for task in tasks if isinstance(task, EvaluationPoint)]
    assert evaluation_steps == [10_000, 20_000, 30_000][: 2 + counts_greedy_steps]
    assert [id for update in updates for id in update.greedy_ids] == greedy_ids
    assert [id for update in updates for id in update.new_ids] == training_ids
    assert [update.ids for update in updates] == [update.ids for update in expected]
    for update, next_update in pairwise(updates):
        assert set(update.greedy_ids) <= set(next_update.evicted_ids)
