"""Tests of the action selectors' distributions and of their use of random generators."""

import numpy as np
import pytest
import torch

from qfleet.actors.action_selectors import ACTION_SELECTORS, Exploration, GreedySelector
from qfleet.learner.registry import ALGORITHMS

AVAILABLE = np.array([True, True, False, True])
UTILITIES = np.log([1.0, 6.0, 100.0, 3.0], dtype=np.float32)


def select_actions(selector, explorations):
    """Return the action of a single agent in each episode."""
    count = len(explorations)
    utilities = torch.from_numpy(np.tile(UTILITIES, (1, count, 1, 1)))
    return selector.select_actions(utilities, np.tile(AVAILABLE, (count, 1, 1)), explorations).actions[:, 0]


@pytest.mark.parametrize(
    ("name", "epsilon", "is_greedy", "expected"),
    [
        ("epsilon_greedy", 0.3, False, [0.1, 0.8, 0, 0.1]),
        ("softmax", 0.0, False, [0.1, 0.6, 0, 0.3]),
        ("softmax", 0.3, False, [0.17, 0.52, 0, 0.31]),
        ("softmax", 0.0, True, [0, 1, 0, 0]),
    ],
)
def test_selector_action_distribution(name, epsilon, is_greedy, expected):
    explorations = [Exploration(np.random.default_rng(0), epsilon, is_greedy)] * 10_000
    counts = np.bincount(select_actions(ACTION_SELECTORS[name], explorations), minlength=4)
    assert counts / len(explorations) == pytest.approx(expected, abs=0.02)
    assert not counts[~AVAILABLE].any()


@pytest.mark.parametrize("selector", ACTION_SELECTORS.values(), ids=ACTION_SELECTORS)
def test_selector_actions_do_not_depend_on_batch(selector):
    def make_explorations():
        return [Exploration(np.random.default_rng(seed), epsilon=0.5) for seed in range(50)]

    unbatched = [select_actions(selector, [exploration])[0] for exploration in make_explorations()]
    assert select_actions(selector, make_explorations()).tolist() == unbatched


def test_greedy_selector_ignores_epsilon():
    explorations = [Exploration(np.random.default_rng(0), epsilon=1.0)] * 20
    assert select_actions(GreedySelector(), explorations).tolist() == [1] * 20


def test_every_algorithm_names_a_known_selector():
    assert {algorithm.action_selector for algorithm in ALGORITHMS.values()} <= ACTION_SELECTORS.keys()
