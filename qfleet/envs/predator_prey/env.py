"""The predator-prey vector environment and its numba kernels.

The state of one environment is `grid` [size, size], whose cells are an animal's index or EMPTY, and
`positions` [animals, 2], whose rows are (row, column) or REMOVED. The predators have the lowest indices.
An observation and the global state contain the predator channel, then the prey channel.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qfleet.envs.interface import EnvIndices, StepBatch
from qfleet.envs.predator_prey.args import OBS_WINDOW_SIZE, PredatorPreyArgs
from qfleet.envs.scenes import GridScene, Scene
from qfleet.system.jit import jit_compile

EMPTY = REMOVED = -1
_WALL = -2
_MOVE_OFFSETS = ((0, 1), (1, 0), (0, -1), (-1, 0))
"""The (row, column) offsets of actions 0 to 3: right, down, left, up."""
STAY, CATCH = 4, 5
_CATCH_REWARD = 10.0


class PredatorPreyEnv:
    """A `VectorEnvironment` of `size` predator-prey grids."""

    def __init__(self, args: PredatorPreyArgs, size: int) -> None:
        self.step_batch = StepBatch(args.spec, size)
        self.grids = np.full((size, args.size, args.size), EMPTY)
        self.positions = np.full((size, args.predators + args.prey, 2), REMOVED)
        self._args = args
        self._step_counts = np.zeros(size, np.int64)
        self._rngs: dict[int, np.random.Generator] = {}

    def reset(self, env_indices: EnvIndices, seeds: NDArray[np.int64]) -> None:
        """Start an episode in each of `env_indices`, with the animals on distinct random cells."""
        batch, grid_size = self.step_batch, self._args.size
        for env_index, seed in zip(env_indices.tolist(), seeds.tolist(), strict=True):
            rng = self._rngs[env_index] = np.random.default_rng(seed)
            cell_indices = rng.choice(grid_size**2, self.positions.shape[1], replace=False)
            self.set_positions(env_index, np.stack(divmod(cell_indices, grid_size), 1))
        self._step_counts[env_indices] = 0
        batch.reward[env_indices] = batch.terminated[env_indices] = batch.truncated[env_indices] = 0

    def set_positions(self, env_index: int, positions: NDArray[np.int64]) -> None:
        """Move the animals of one environment to `positions` [animals, 2], and update its observations."""
        self.positions[env_index], self.grids[env_index] = positions, EMPTY
        self.grids[env_index, positions[:, 0], positions[:, 1]] = np.arange(len(positions))
        self._update_observations(np.array([env_index]))

    def step(self, env_indices: EnvIndices, actions: NDArray[np.int64]) -> None:
        """Apply `actions` [len(env_indices), agents]. Raise ValueError if one is not available."""
        batch, args = self.step_batch, self._args
        if not np.take_along_axis(batch.available[env_indices], actions[..., None], axis=-1).all():
            raise ValueError(f"Not all of actions={actions.tolist()} are available in {env_indices=!s}.")
        n_animals = self.positions.shape[1]
        noise = np.array([self._rngs[env_index].random((2, n_animals)) for env_index in env_indices.tolist()])
        _step_grids(
            self.grids,
            self.positions,
            env_indices,
            actions,
            noise,
            args.punishment,
            batch.reward,
            batch.terminated,
        )
        self._step_counts[env_indices] += 1
        batch.truncated[env_indices] = is_at_limit = self._step_counts[env_indices] >= args.episode_limit
        batch.terminated[env_indices] |= is_at_limit & args.limit_is_terminal
        self._update_observations(env_indices)

    def get_scene(self, env_index: int) -> Scene:
        """Return the current scene of the grid at `env_index`."""
        cells = [
            None if row == REMOVED else (row, column) for row, column in self.positions[env_index].tolist()
        ]
        return GridScene(self._args.size, cells[: self._args.predators], cells[self._args.predators :])

    def _update_observations(self, env_indices: EnvIndices) -> None:
        batch = self.step_batch
        _write_observations(self.grids, self.positions, env_indices, batch.obs, batch.state, batch.available)


@jit_compile
def _get_cell(grid: Any, row: int, column: int) -> Any:
    """Return the content of a cell: an animal's index, EMPTY, or _WALL outside the grid."""
    return grid[row, column] if 0 <= row < len(grid) and 0 <= column < len(grid) else _WALL


@jit_compile
def _get_neighbor(grid: Any, position: Any, move: int) -> Any:
    """Return the content of the cell that `move` leads to from `position`."""
    return _get_cell(grid, position[0] + _MOVE_OFFSETS[move][0], position[1] + _MOVE_OFFSETS[move][1])


@jit_compile
def _move_animal(grid: Any, position: Any, move: int) -> None:
    """Apply `move` to the animal at `position`, and update `grid` and `position` in place."""
    animal, grid[position[0], position[1]] = grid[position[0], position[1]], EMPTY
    position[0] += _MOVE_OFFSETS[move][0]
    position[1] += _MOVE_OFFSETS[move][1]
    grid[position[0], position[1]] = animal


@jit_compile
def _remove_animal(grid: Any, position: Any) -> None:
    """Remove the animal at `position` from `grid`, and set `position` to REMOVED in place."""
    grid[position[0], position[1]] = EMPTY
    position[:] = REMOVED


@jit_compile
def _step_grids(
    grids: Any,
    all_positions: Any,
    env_indices: Any,
    all_actions: Any,
    noise: Any,
    punishment: float,
    rewards: Any,
    terminated: Any,
) -> None:
    """Step the environments `env_indices`, and write their rows of `rewards` and `terminated`.

    `noise` [len(env_indices), 2, animals] is uniform in [0, 1). `noise[:, 0]` determines the order in which
    the animals act, and `noise[:, 1]` the move of each prey.
    """
    n_predators = all_actions.shape[1]
    for row, env_index in enumerate(env_indices):
        grid, positions, actions = grids[env_index], all_positions[env_index], all_actions[row]
        reward = 0.0
        for predator in np.argsort(noise[row, 0, :n_predators]):
            action = actions[predator]
            if action < STAY and _get_neighbor(grid, positions[predator], action) == EMPTY:
                _move_animal(grid, positions[predator], action)
        for prey in n_predators + np.argsort(noise[row, 0, n_predators:]):
            if positions[prey, 0] == REMOVED:
                continue
            neighbors = [_get_neighbor(grid, positions[prey], move) for move in range(STAY)]
            catchers = [
                animal for animal in neighbors if 0 <= animal < n_predators and actions[animal] == CATCH
            ]
            if len(catchers) >= 2:
                reward += _CATCH_REWARD
                _remove_animal(grid, positions[prey])
                for catcher in catchers:
                    _remove_animal(grid, positions[catcher])
                continue
            reward += punishment * len(catchers)
            valid_moves = [move for move in range(STAY) if neighbors[move] == EMPTY]
            if valid_moves:
                _move_animal(grid, positions[prey], valid_moves[int(noise[row, 1, prey] * len(valid_moves))])
        rewards[env_index] = reward
        are_predators_removed = (positions[:n_predators, 0] == REMOVED).all()
        terminated[env_index] = are_predators_removed or (positions[n_predators:, 0] == REMOVED).all()


@jit_compile
def _write_observations(
    grids: Any, all_positions: Any, env_indices: Any, obs: Any, state: Any, available: Any
) -> None:
    """Write the rows `env_indices` of `obs`, `state` and `available`."""
    n_predators, grid_size = obs.shape[1], grids.shape[1]
    for env_index in env_indices:
        grid, positions = grids[env_index], all_positions[env_index]
        obs[env_index], state[env_index], available[env_index] = 0, 0, False
        available[env_index, :, STAY] = True
        for animal, (row, column) in enumerate(positions):
            if row == REMOVED:
                continue
            state[env_index, ((animal >= n_predators) * grid_size + row) * grid_size + column] = 1
            if animal >= n_predators:
                continue
            for move in range(STAY):
                neighbor = _get_neighbor(grid, positions[animal], move)
                available[env_index, animal, move] = neighbor != _WALL
                available[env_index, animal, CATCH] |= neighbor >= n_predators
            top, left = row - OBS_WINDOW_SIZE // 2, column - OBS_WINDOW_SIZE // 2
            for window_row in range(OBS_WINDOW_SIZE):
                for window_column in range(OBS_WINDOW_SIZE):
                    occupant = _get_cell(grid, top + window_row, left + window_column)
                    if occupant >= 0:
                        channel = occupant >= n_predators
                        feature = (channel * OBS_WINDOW_SIZE + window_row) * OBS_WINDOW_SIZE + window_column
                        obs[env_index, animal, feature] = 1
