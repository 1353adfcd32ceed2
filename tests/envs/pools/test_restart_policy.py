"""Tests of the backoff and the failure limit for restarted environments."""

import itertools
import random

import numpy as np

from qfleet.envs.pools.restart_policy import RestartPolicy


def count_failures_until_exhausted(policy):
    for failure_count in itertools.count(1):
        policy.record_failure(0, start_time=failure_count)
        if policy.is_exhausted(0, np.inf):
            return failure_count
    raise AssertionError


def test_restart_limit_increases_after_first_episode():
    policy = RestartPolicy(1)
    assert count_failures_until_exhausted(policy) == 12
    policy.record_success(0)
    assert count_failures_until_exhausted(policy) == 40


def test_backoff_doubles_up_to_maximum_and_resets_after_episode():
    policy = RestartPolicy(1)
    assert [policy.record_failure(0, 0) for _ in range(5)] == [0.05, 0.1, 0.2, 0.4, 0.4]
    policy.record_success(0)
    assert [policy.record_failure(0, 0) for _ in range(9)] == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 4, 4]


def test_policy_ignores_failures_that_started_after_an_active_episode():
    policy = RestartPolicy(2)
    for start_time in range(1, 100):
        policy.record_failure(0, start_time)
    assert not policy.is_exhausted(0, oldest_active_start_time=0.5)
    assert policy.is_exhausted(0, oldest_active_start_time=100)


def test_policy_tolerates_simultaneous_failure_of_all_envs():
    policy = RestartPolicy(64)
    for env_index in range(64):
        policy.record_failure(env_index, 0)
        assert not policy.is_exhausted(env_index, np.inf)


def test_policy_tolerates_crashes_in_half_of_the_episodes():
    policy = RestartPolicy(1)
    policy.record_success(0)
    for episode_index in range(200_000):
        if random.random() < 0.5:
            policy.record_success(0)
        else:
            policy.record_failure(0, episode_index)
            assert not policy.is_exhausted(0, np.inf)
