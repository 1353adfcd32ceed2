"""Adapters from the SMAC and SMACv2 clients to `Environment`.

An unmodified client hides a crash by relaunching the game, retries a failed spawn forever, and derives its
reward scale from its first team. The adapters prevent all three. `SubprocessEnvPool` handles hangs, failed
launches, and the processes and files that a crashed game leaves behind.
"""

import importlib
import os
import random
from abc import ABC, abstractmethod
from dataclasses import replace
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from qfleet.core.errors import ConfigError
from qfleet.core.specs import EnvSpec
from qfleet.envs.adapters.pymarl import read_spec, read_step
from qfleet.envs.interface import Step
from qfleet.envs.scenes import Scene
from qfleet.envs.smac_scenarios import MAP_SIZE, SmacV2Scenario, compute_reward_scale, make_entity_layout
from qfleet.envs.starcraft.args import ClientArgs, SmacArgs, SmacV2Args
from qfleet.envs.starcraft.install import INSTALL_COMMAND, get_game_directory
from qfleet.envs.starcraft.protocol_hook import install_hook
from qfleet.envs.starcraft.rendering import make_battle_scene
from qfleet.system.dependencies import format_install_hint


class GameCrashedError(RuntimeError):
    """StarCraft II exited or rejected a request. `__context__` is the client's original error."""


def _raise_game_crashed() -> NoReturn:
    raise GameCrashedError("StarCraft II crashed, or the connection to it was lost.")


def _import_client(name: str) -> ModuleType:
    """Import and return the `env` module of the client `name`, or raise ConfigError."""
    install_hook()
    # The client must launch the installation that was checked, and whose version was recorded.
    os.environ["SC2PATH"] = str(get_game_directory())
    try:
        return importlib.import_module(f"{name}.env")
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The {name} client cannot be imported: {error}. {format_install_hint(INSTALL_COMMAND)}"
        ) from error


def _read_client_spec(client: Any) -> EnvSpec:
    """Return the spec of `client`, with its entity layout if that is valid under the client's settings."""
    spec = read_spec(client)
    block_shapes = client.get_obs_enemy_feats_size(), client.get_obs_ally_feats_size()
    medivac_feature = spec.obs_size - client.obs_timestep_number - 1
    healer_feature = medivac_feature if client.map_type in ("MMM", "terran_gen") else None
    entities = make_entity_layout(
        client.get_obs_move_feats_size(), *block_shapes, client.n_actions_no_attack, healer_feature
    )
    return spec if entities.get_validation_error(spec) else replace(spec, entities=entities)


class _ClientAdapter(ABC):
    """An `Environment` that wraps one `StarCraft2Env`, which launches the game at its first reset."""

    def __init__(self, client: Any, args: ClientArgs) -> None:
        client.full_restart = _raise_game_crashed  # The client calls this to relaunch after any crash.
        self.client = client
        self.spec = _read_client_spec(client)
        self._args = args
        self._is_in_battle = False
        self._reward_factor = 1.0
        self._last_actions: list[int] = []

    @abstractmethod
    def _reset_client(self, seed: int) -> float:
        """Reset the client, and return the scenario's reward scale under the benchmark's settings."""

    def reset(self, seed: int) -> Step:
        """Finish any battle in progress, and start the one that `seed` determines."""
        # A reset during a battle relaunches the game or corrupts the next battle.
        while self._is_in_battle:
            self.step(np.argmax(self.client.get_avail_actions(), axis=1))
        self.client._seed = seed  # StarCraft II's seed, which the client reads only at launch.
        self._reward_factor = self._args.compute_reward_factor(
            self._reset_client(seed), self.client.n_enemies
        )
        self._is_in_battle, self._last_actions = True, []
        return read_step(self.client)

    def step(self, actions: NDArray[np.int64]) -> Step:
        """Apply one action per agent. Raise GameCrashedError if the game has crashed."""
        self._last_actions = actions.tolist()
        reward, is_done, info = self.client.step(self._last_actions)
        self._is_in_battle = not is_done
        is_at_limit = "episode_limit" in info
        return read_step(
            self.client,
            reward * self._reward_factor,
            terminated=is_done and not (is_at_limit and self._args.continuing_episode),
            truncated=is_at_limit,
            won=info["battle_won"],
        )

    def get_scene(self) -> Scene:
        """Return the scene of the client's last observation."""
        return make_battle_scene(self.client, self._last_actions)

    def close(self) -> None:
        """Close the client, which terminates the game process."""
        self.client.close()


class SmacAdapter(_ClientAdapter):
    """The adapter for a SMAC map, whose teams and start positions are fixed."""

    def __init__(self, map_name: str, args: SmacArgs) -> None:
        super().__init__(
            _import_client("smac").StarCraft2Env(map_name=map_name, **args.to_client_kwargs()), args
        )

    def _reset_client(self, seed: int) -> float:
        self.client.reset()
        hit_points = [unit.health_max + unit.shield_max for unit in self.client.enemies.values()]
        return compute_reward_scale(len(hit_points), sum(hit_points) / len(hit_points))


class SmacV2Adapter(_ClientAdapter):
    """The adapter for a SMACv2 scenario. The client samples teams and positions from the episode's seed."""

    def __init__(self, scenario: SmacV2Scenario, args: SmacV2Args) -> None:
        wrapper = _import_client("smacv2").StarCraftCapabilityEnvWrapper(
            map_name=f"10gen_{scenario.race}",
            capability_config=make_capability_config(scenario),
            **args.to_client_kwargs(),
        )
        super().__init__(wrapper.env, args)
        self._scenario = scenario
        self._distributions = list(wrapper.env_key_to_distribution_map.values())

    def _reset_client(self, seed: int) -> float:
        random.seed(seed)  # The client shuffles teams with `random`.
        np.random.seed(seed)  # It samples which agents observe each enemy with `np.random`.
        rng = np.random.default_rng(seed)
        episode_config: dict[str, Any] = {}
        for distribution in self._distributions:
            _set_generator(distribution, rng)
            episode_config |= distribution.generate()
        # The wrapper's reset is bypassed because it recurses when units fail to spawn.
        self.client.reset(episode_config)
        return self._scenario.reward_scale


def _set_generator(distribution: Any, rng: np.random.Generator) -> None:
    """Make a client's `distribution`, and every distribution nested in it, sample from `rng`."""
    distribution.rng = rng
    for attribute in vars(distribution).values():
        if hasattr(attribute, "generate"):
            _set_generator(attribute, rng)


def make_capability_config(scenario: SmacV2Scenario) -> dict[str, Any]:
    """Return a new config of the benchmark's teams and start positions. The client modifies it in place."""
    return {
        "n_units": scenario.n_allies,
        "n_enemies": scenario.n_enemies,
        "team_gen": {
            "dist_type": "weighted_teams",
            "unit_types": [unit.name for unit in scenario.unit_types],
            "weights": [unit.weight for unit in scenario.unit_types],
            "exception_unit_types": [unit.name for unit in scenario.unit_types if unit.is_exception],
            "observe": True,
        },
        "start_positions": {
            "dist_type": "surrounded_and_reflect",
            "p": 0.5,
            "map_x": MAP_SIZE,
            "map_y": MAP_SIZE,
        },
    }
