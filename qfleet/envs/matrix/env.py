"""The vector environment of a matrix game."""

import numpy as np
from numpy.typing import NDArray

from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import EnvIndices, StepBatch
from qfleet.envs.scenes import MatrixScene, Scene


def make_game_spec(payoff: NDArray[np.float64]) -> EnvSpec:
    """Return the spec of the game whose `payoff` has one axis per agent."""
    return EnvSpec(payoff.ndim, max(payoff.shape), obs_size=1, state_size=1, episode_limit=1)


class MatrixGameEnv:
    """A `VectorEnvironment` with constant observations. An episode is won if it earns the maximum payoff."""

    def __init__(self, payoff: NDArray[np.float64], size: int) -> None:
        self._payoff, self._max_payoff = payoff, payoff.max()
        self._joint_actions = np.zeros((size, payoff.ndim), np.int64)
        self.step_batch = batch = StepBatch(make_game_spec(payoff), size)
        batch.obs[:] = batch.state[:] = 1
        batch.available[:] = np.arange(max(payoff.shape)) < np.array(payoff.shape)[:, None]

    def reset(self, env_indices: EnvIndices, seeds: NDArray[np.int64]) -> None:
        """Start an episode in each of `env_indices`. The game is deterministic, so `seeds` is unused."""
        batch = self.step_batch
        batch.reward[env_indices] = batch.terminated[env_indices] = batch.won[env_indices] = 0

    def step(self, env_indices: EnvIndices, actions: NDArray[np.int64]) -> None:
        """End each episode with the payoff of its row of `actions` [len(env_indices), agents]."""
        batch = self.step_batch
        batch.reward[env_indices] = rewards = self._payoff[tuple(actions.T)]
        batch.won[env_indices] = rewards == self._max_payoff
        batch.terminated[env_indices] = True
        self._joint_actions[env_indices] = actions

    def get_scene(self, env_index: int) -> Scene:
        """Return the payoff matrix of the first two agents, with the others fixed at their last actions."""
        joint_action = self._joint_actions[env_index].tolist()
        payoff_matrix = self._payoff[(..., *joint_action[2:])].reshape(len(self._payoff), -1)
        is_done = self.step_batch.terminated[env_index]
        return MatrixScene(payoff_matrix.tolist(), joint_action if is_done else None, float(self._max_payoff))
