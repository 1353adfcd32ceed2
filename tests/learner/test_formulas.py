"""Targets, mixers and action selection on small literal arrays."""

import numpy as np
import pytest
import torch

from qfleet.actors.action_selectors import select_epsilon_greedy
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.networks.agent import select_greedy_actions
from qfleet.learner.networks.mixers import mix_monotonic
from qfleet.learner.targets import lambda_returns
from tests.learner.test_update import SPEC, make_ragged_episodes


def compute_targets(episodes, gamma, td_lambda):
    """Return the λ-returns of `episodes`, each of which is (rewards, bootstraps, terminated)."""
    rewards, bootstraps = (
        torch.tensor([value for episode in episodes for value in episode[index]]).double() for index in (0, 1)
    )
    last = torch.tensor([t == len(episode[0]) - 1 for episode in episodes for t in range(len(episode[0]))])
    terminal = last & torch.tensor([episode[2] for episode in episodes for _ in episode[0]])
    max_length = max(len(episode[0]) for episode in episodes)
    return lambda_returns(rewards, bootstraps, last, terminal, gamma, td_lambda, max_length).tolist()


@pytest.mark.parametrize(
    ("terminated", "td_lambda", "expected"),
    [
        (True, 0.0, [10, 18, 2]),
        (True, 0.5, [9.955, 9.9, 2]),
        (True, 1.0, [2.62, 1.8, 2]),
        (False, 0.0, [10, 18, 29]),
        (False, 0.5, [15.4225, 22.05, 29]),
        (False, 1.0, [24.49, 26.1, 29]),
    ],
)
def test_lambda_returns_are_independent_of_adjacent_episodes(terminated, td_lambda, expected):
    episode, longer = ([1, 0, 2], [10, 20, 30], terminated), ([50] * 9, [70] * 9, False)
    assert compute_targets([episode], 0.9, td_lambda) == pytest.approx(expected)
    assert compute_targets([longer, episode, longer], 0.9, td_lambda)[9:12] == pytest.approx(expected)


def test_lambda_returns_accept_leading_axes():
    rewards, bootstraps = torch.rand(7), torch.rand(2, 3, 7)
    last, terminal = torch.isin(torch.arange(7), torch.tensor([4, 6])), torch.arange(7) == 4
    actual = lambda_returns(rewards, bootstraps, last, terminal, 0.9, 0.5, 5)
    for row, actual_row in zip(bootstraps.flatten(0, 1), actual.flatten(0, 1), strict=True):
        torch.testing.assert_close(actual_row, lambda_returns(rewards, row, last, terminal, 0.9, 0.5, 5))


def test_lambda_returns_ignore_bootstrap_after_terminal_step():
    assert compute_targets([([1, 2], [10, float("nan")], True)], 0.9, 0.0) == pytest.approx([10, 2])


def test_unit_bootstrap_error_shifts_target_by_no_more_than_beta():
    """The bound is β = γ·(1 − λ) / (1 − γ·λ)."""
    shifts = compute_targets([([0] * 300, [1] * 300, True)], 0.99, 0.6)
    assert max(shifts) == pytest.approx(0.97537, abs=1e-5)


def test_monotonic_mixing_does_not_commute_with_averaging():
    mixing_parameters = [torch.tensor([value]) for value in ([[1, -2], [0.5, 1]], [0.0, -1], [-1.0, 2], 0.5)]
    members = torch.tensor([[[1.0, 2]], [[-3.0, 0]]])
    mixed = mix_monotonic(members, *mixing_parameters)
    assert mixed[:, 0].tolist() == pytest.approx([8.5, -2.44839], abs=1e-5)
    assert mixed.mean().item() == pytest.approx(3.02581, abs=1e-5)
    assert mix_monotonic(members.mean(0, keepdim=True), *mixing_parameters).item() == pytest.approx(
        -1.62280, abs=1e-5
    )


def test_squared_error_sums_over_members_and_averages_over_transitions():
    batch = Batch.from_episodes(
        [DeviceEpisode.from_episode(make_ragged_episodes(SPEC, [2])[0], torch.device("cpu"))]
    )
    assert (
        batch.compute_squared_error(torch.tensor([[1.0, 3], [2, 0]]), torch.zeros(2)).item()
        == (1 + 9) / 2 + 4 / 2
    )


def test_greedy_action_is_lowest_available_argmax_of_member_mean():
    utilities = torch.tensor([[[9.0, 0, 3], [-1e30, -1e30, 5]], [[-9.0, 2, 3], [-1e30, -1e30, 5]]])
    available = torch.tensor([[True, True, False], [True, True, False]])
    assert select_greedy_actions(utilities, available).tolist() == [1, 0]


def test_epsilon_greedy_is_uniform_over_available_actions_and_independent_among_agents():
    env_count = 40_000
    available = np.broadcast_to([False, True, True, False, True], (env_count, 2, 5))
    noise = np.random.default_rng(0).random((env_count, 2, 2))
    actions = select_epsilon_greedy(np.full((env_count, 2), 2), available, np.full(env_count, 0.3), noise)
    assert np.bincount(actions.ravel()) / actions.size == pytest.approx([0, 0.1, 0.8, 0, 0.1], abs=0.006)
    assert set(actions.ravel()) == {1, 2, 4}
    assert (actions != 2).all(axis=1).mean() == pytest.approx(0.2**2, abs=0.004)
