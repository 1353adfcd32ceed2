"""Scripted policies for vector environments, and a rollout loop. A policy maps an env to actions."""

from dataclasses import dataclass

import numpy as np

from qfleet.envs.skirmish.units import EAST, NORTH, SOUTH, WEST


@dataclass
class RolloutResults:
    """The win flag, return and length of the episode of each environment."""

    won: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray


def run_episodes(env, policy, first_seed=0):
    """Run one episode in each environment of `env`, with consecutive seeds from `first_seed`."""
    size = env.step_batch.size
    env_indices, returns, lengths = np.arange(size), np.zeros(size), np.zeros(size, int)
    env.reset(env_indices, first_seed + env_indices)
    while len(env_indices):
        env.step(env_indices, policy(env)[env_indices])
        returns[env_indices] += env.step_batch.reward[env_indices]
        lengths[env_indices] += 1
        env_indices = env_indices[~env.step_batch.terminated[env_indices]]
    return RolloutResults(env.step_batch.won.copy(), returns, lengths)


def make_priority_policy(scores):
    """Return a policy that takes the available action with the highest score."""
    return lambda env: np.where(env.step_batch.available, scores, -np.inf).argmax(-1)


def make_random_policy(seed=0):
    """Return a policy that samples uniformly from the available actions."""
    rng = np.random.default_rng(seed)
    return lambda env: make_priority_policy(rng.random(env.step_batch.available.shape))(env)


def select_focus_fire_actions(env):
    """Return skirmish actions that attack or heal the weakest unit in range, or else approach the nearest."""
    available = env.step_batch.available
    n_allies = available.shape[1]
    allies, enemies = env.units[:, :n_allies], env.units[:, n_allies:]
    is_healer = env.unit_types["is_healer"][allies["type_index"]]
    return np.where(
        is_healer, _select_target_actions(env, allies, allies), _select_target_actions(env, allies, enemies)
    )


def _select_target_actions(env, allies, targets):
    available = env.step_batch.available
    dx, dy = (targets[axis][:, None] - allies[axis][:, :, None] for axis in "xy")
    is_valid_target = (targets["is_alive"] & ~env.unit_types["is_healer"][targets["type_index"]])[:, None]
    nearest_index = np.where(is_valid_target, np.hypot(dx, dy), np.inf).argmin(-1)[..., None]
    dx, dy = (np.take_along_axis(offsets, nearest_index, -1) for offsets in (dx, dy))
    scores = np.zeros(available.shape)
    scores[..., [NORTH, SOUTH, EAST, WEST]] = np.concatenate([dy, -dy, dx, -dx], -1)
    hit_points = (targets["health"] + targets["shield"])[:, None]
    scores[..., 6 : 6 + targets.shape[1]] = np.where(is_valid_target, 1000 - hit_points, -1000)
    return make_priority_policy(scores)(env)


def get_step_snapshot(env, env_index):
    """Return every `StepBatch` field of one environment, as values that `==` can compare."""
    return {name: array[env_index].tolist() for name, array in vars(env.step_batch).items()}


def assert_envs_are_independent(env):
    """Assert that an episode does not depend on its env index, on earlier episodes or on other environments.

    `env` must have at least 3 environments.
    """

    def step_env(env_index):
        env.step(np.array([env_index]), select_last_available(env)[[env_index]])

    select_last_available = make_priority_policy(np.arange(env.step_batch.available.shape[-1]))
    env.reset(np.arange(3), np.array([7, 8, 9]))
    assert get_step_snapshot(env, 0) != get_step_snapshot(env, 1)
    idle_snapshot, trace = get_step_snapshot(env, 1), [get_step_snapshot(env, 0)]
    while not env.step_batch.terminated[0]:
        env.step(np.array([0, 2]), select_last_available(env)[[0, 2]])
        trace.append(get_step_snapshot(env, 0))
        if env.step_batch.terminated[2]:
            env.reset(np.array([2]), np.array([len(trace)]))
    env.reset(np.array([2]), np.array([7]))
    for expected in trace[:-1]:
        assert get_step_snapshot(env, 2) == expected
        env.reset(np.array([0]), np.array([2**31 - 1]))
        step_env(0)
        step_env(2)
    assert get_step_snapshot(env, 2) == trace[-1]
    assert get_step_snapshot(env, 1) == idle_snapshot
