"""The vector environment of skirmish battles."""

from random import Random

import numpy as np
from numpy.typing import NDArray

from qfleet.envs.interface import EnvIndices, StepBatch
from qfleet.envs.scenes import Scene
from qfleet.envs.skirmish.combat import are_actions_available, step_battles
from qfleet.envs.skirmish.observations import write_observations
from qfleet.envs.skirmish.rendering import make_battle_scene
from qfleet.envs.skirmish.scenarios import Scenario
from qfleet.envs.skirmish.units import UNIT_DTYPE, make_unit_type_table


class SkirmishEnv:
    """A `VectorEnvironment` of `size` battles.

    `units` [size, allies + enemies] and `unit_types` describe the battles completely.
    """

    def __init__(self, scenario: Scenario, size: int) -> None:
        smacv2_scenario = scenario.smacv2_scenario
        self.step_batch = StepBatch(scenario.spec, size)
        self.unit_types = make_unit_type_table(smacv2_scenario.race)
        self.units = np.zeros((size, smacv2_scenario.n_allies + smacv2_scenario.n_enemies), UNIT_DTYPE)
        self._scenario = scenario
        self._reward_scale = scenario.reward_scale
        self._episode_limit = scenario.spec.episode_limit
        self._remaining_steps = np.zeros(size, np.int64)

    def reset(self, env_indices: EnvIndices, seeds: NDArray[np.int64]) -> None:
        """Start a battle in each of `env_indices`, with units sampled from the corresponding seed."""
        batch = self.step_batch
        for index, seed in zip(env_indices.tolist(), seeds.tolist(), strict=True):
            self.units[index] = self._scenario.spawn_units(Random(seed))
            self._remaining_steps[index] = self._episode_limit
            batch.reward[index] = batch.terminated[index] = batch.truncated[index] = batch.won[index] = 0
        self._write_observations(env_indices)

    def step(self, env_indices: EnvIndices, actions: NDArray[np.int64]) -> None:
        """Apply `actions` [len(env_indices), agents]. Raise ValueError if one is not available."""
        batch = self.step_batch
        expected_shape = (len(env_indices), batch.obs.shape[1])
        if actions.shape != expected_shape:
            raise ValueError(f"Expected actions of shape {expected_shape}, got {actions.shape}.")
        if not are_actions_available(batch.available, env_indices, actions):
            raise ValueError(f"Not all of actions={actions.tolist()} are available in {env_indices=!s}.")
        step_battles(
            self.units,
            self.unit_types,
            env_indices,
            actions,
            self._reward_scale,
            self._remaining_steps,
            batch.reward,
            batch.terminated,
            batch.truncated,
            batch.won,
        )
        self._write_observations(env_indices)

    def get_scene(self, env_index: int) -> Scene:
        """Return the current scene of the battle at `env_index`."""
        return make_battle_scene(self._scenario.smacv2_scenario, self.units[env_index], self.unit_types)

    def _write_observations(self, env_indices: EnvIndices) -> None:
        batch = self.step_batch
        write_observations(self.units, self.unit_types, env_indices, batch.obs, batch.state, batch.available)
