"""The rules of the matrix games and of predator-prey."""

from collections import Counter

import numpy as np
import pytest

import qfleet
from qfleet.envs.matrix.family import get_payoff
from qfleet.envs.predator_prey.env import CATCH, REMOVED, STAY
from qfleet.envs.registry import resolve_env

ENV_INDICES = np.array([0])
RIGHT, DOWN, LEFT, UP = range(4)


def make_env(name, env_count=1, **args):
    env_config = resolve_env(name, args)
    return env_config.family.make_env(env_config.scenario, env_config.args, env_count)


def test_custom_game_returns_payoff_and_masks_extra_actions():
    env, env_indices = make_env("matrix/custom", 2, payoff=[[[1, 2, 3], [4, 9.5, 6]]]), np.arange(2)
    env.reset(env_indices, env_indices)
    assert env.step_batch.available[0].sum(axis=1).tolist() == [1, 2, 3]
    assert not env.step_batch.terminated.any()
    env.step(env_indices, np.array([[0, 0, 2], [0, 1, 1]]))
    assert (env.step_batch.reward.tolist(), env.step_batch.won.tolist()) == ([3, 9.5], [0, 1])
    assert env.step_batch.terminated.all()


def test_random_game_seed_defaults_to_run_seed():
    def load_payoff(*overrides):
        return get_payoff(
            "random", qfleet.load_config("env=matrix/random", "env_args.agents=4", *overrides).env_args
        )

    first = load_payoff("seed=1")
    assert (first.shape, first[0, 0, 0, 0], first[2, 2, 2, 2]) == ((3,) * 4, pytest.approx(7.8), 6)
    assert -20 <= first.flat[1:-1].min() < -15 < 0 < first.flat[1:-1].max() < 6
    assert not np.array_equal(first, load_payoff("seed=2"))
    assert np.array_equal(first, load_payoff("seed=2", "env_args.seed=1"))


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("matrix/custom", {}, "must be a nested list"),
        ("matrix/custom", {"payoff": [[1, 2], [3]]}, "must have one nonzero length"),
        ("matrix/custom", {"payoff": [[1, 2], [3, [4]]]}, "must have one nonzero length"),
        ("matrix/custom", {"payoff": [[[1], [2]], [[1, 2], [3, 4]]]}, "must have one nonzero length"),
        ("matrix/custom", {"payoff": [[], []]}, "must have one nonzero length"),
        ("matrix/custom", {"payoff": [[1, "x"], [3, 4]]}, r"'x' at \[0, 1\]"),
        ("matrix/custom", {"payoff": [1, float("nan")]}, "nan|finite"),
        ("matrix/custom", {"payoff": [1, 1e12]}, "within"),
        ("matrix/3x3", {"payoff": [1]}, "Unknown key 'env_args.payoff'"),
        ("matrix/random", {"agents": 16}, "at most 65,536"),
        ("predator_prey/hard", {"punishment": 2}, "less than or equal to 0"),
        ("predator_prey/small", {"prey": 40}, "do not fit"),
    ],
)
def test_family_rejects_invalid_args(name, args, message):
    with pytest.raises(qfleet.ConfigError, match=message):
        resolve_env(name, args)


def make_grid(predators, prey, actions=None, seed=0, **args):
    """Return an environment with the animals at the given positions, after `actions` if there are any."""
    env = make_env("predator_prey/hard", predators=len(predators), prey=len(prey), **args)
    env.reset(ENV_INDICES, np.array([seed]))
    env.set_positions(0, np.array([*predators, *prey]))
    if actions:
        env.step(ENV_INDICES, np.array([actions]))
    return env


def test_predator_prey_observations_and_action_masks():
    batch = make_grid([(0, 0), (2, 1)], [(0, 1), (9, 9)]).step_batch
    assert np.argwhere(batch.obs[0, 0].reshape(2, 5, 5)).tolist() == [[0, 2, 2], [0, 4, 3], [1, 2, 3]]
    assert np.argwhere(batch.state[0].reshape(2, 10, 10)).tolist() == [
        [0, 0, 0],
        [0, 2, 1],
        [1, 0, 1],
        [1, 9, 9],
    ]
    assert np.flatnonzero(batch.available[0, 0]).tolist() == [RIGHT, DOWN, STAY, CATCH]
    assert np.flatnonzero(batch.available[0, 1]).tolist() == [RIGHT, DOWN, LEFT, UP, STAY]


def test_catch_removes_prey_and_catchers():
    env = make_grid([(4, 5), (6, 5), (5, 4), (5, 6)], [(5, 5), (0, 0)], [CATCH, CATCH, CATCH, STAY])
    assert (env.step_batch.reward[0], env.step_batch.terminated[0]) == (10, False)
    assert (env.positions[0, :, 0] == REMOVED).tolist() == [True, True, True, False, True, False]
    assert not env.step_batch.obs[0, :3].any()
    assert env.step_batch.available[0, 0].tolist() == [action == STAY for action in range(6)]
    assert env.step_batch.state[0].sum() == 2


def test_pair_catches_one_prey_and_last_catch_terminates():
    batch = make_grid([(0, 0), (1, 1)], [(0, 1), (1, 0)], [CATCH, CATCH]).step_batch
    assert (batch.reward[0], batch.terminated[0], batch.truncated[0]) == (10, True, False)


def test_single_catcher_is_punished_per_adjacent_prey():
    assert (
        make_grid([(5, 5), (0, 0)], [(5, 6), (4, 5)], [CATCH, STAY], punishment=-5).step_batch.reward[0]
        == -10
    )


def test_move_order_and_prey_moves_are_random():
    envs = [make_grid([(0, 0), (0, 2), (5, 4)], [(5, 5)], [RIGHT, LEFT, RIGHT], seed) for seed in range(600)]
    predator_column_counts = Counter(tuple(env.positions[0, :3, 1]) for env in envs)
    assert predator_column_counts == pytest.approx({(1, 2, 4): 300, (0, 1, 4): 300}, abs=45)
    prey_position_counts = Counter(tuple(env.positions[0, 3]) for env in envs)
    assert prey_position_counts == pytest.approx({(4, 5): 200, (6, 5): 200, (5, 6): 200}, abs=45)


@pytest.mark.parametrize(("scenario", "limit", "is_terminal"), [("hard", 200, False), ("small", 24, True)])
def test_episode_reaches_limit_and_depends_only_on_seed(scenario, limit, is_terminal):
    env, env_indices = make_env(f"predator_prey/{scenario}", 3), np.arange(3)
    env.reset(env_indices, np.array([7, 8, 7]))
    for _ in range(limit):
        assert not env.step_batch.truncated.any()
        env.step(env_indices, env.step_batch.available.argmax(axis=-1))
        assert (env.step_batch.state.sum(axis=1) == env.positions.shape[1]).all()
    assert (env.step_batch.truncated.tolist(), env.step_batch.terminated.tolist()) == (
        [True] * 3,
        [is_terminal] * 3,
    )
    assert np.array_equal(env.positions[0], env.positions[2])
    assert not np.array_equal(env.positions[0], env.positions[1])


def test_step_rejects_unavailable_action():
    with pytest.raises(ValueError, match="available"):
        make_grid([(0, 0), (5, 5)], [(9, 9)], [UP, STAY])
