"""A fake of the SMAC and SMACv2 clients that reproduces their defects. Its game process only sleeps.

Its public names, and `_seed`, are those of the real clients.
"""

import atexit
import random
import shutil
import subprocess
import tempfile
import time
from types import SimpleNamespace

import numpy as np

from qfleet.envs.smac_scenarios import RACES, SmacV2Scenario
from qfleet.envs.starcraft.install import find_game_executable
from qfleet.envs.starcraft.smac_maps import get_map_spec
from tests.envs.starcraft.fake_behavior import FAULT_STEP, FakeBehavior, record_launch

UNIT_TYPES = {unit.name: unit for race in RACES.values() for unit in race}
MAPS = {
    "3m": (get_map_spec("3m"), ["marine"] * 3),
    "2s3z": (get_map_spec("2s3z"), ["stalker"] * 2 + ["zealot"] * 3),
}
TYPE_IDS = {name: 200 + index for index, name in enumerate(sorted(UNIT_TYPES))}
SPAWN_POLLS = 1000
SOCKET_TIMEOUT_S = 360


class ConnectError(Exception):
    """The client could not connect to the game that it launched."""


class CannotResetException(Exception):
    """The units failed to spawn. The name is that of the real client's exception."""


def _make_unit(name, x, y):
    unit_type = UNIT_TYPES[name]
    hit_points = {
        "health": unit_type.health,
        "health_max": unit_type.health,
        "shield": unit_type.shield,
        "shield_max": unit_type.shield,
    }
    return SimpleNamespace(unit_type=TYPE_IDS[name], pos=SimpleNamespace(x=x, y=y), radius=0.5, **hit_points)


class StarCraft2Env:
    """The fake of both clients' environment class. It wins at `FakeBehavior.win_step`."""

    map_x = map_y = 32
    n_actions_no_attack = 6
    obs_timestep_number = False

    def __init__(self, map_name, capability_config=None, seed=None, **settings):
        if capability_config is None:
            self._spec, self._team = MAPS[map_name]
            self.n_enemies = len(self._team)
        else:
            self.n_enemies = capability_config["n_enemies"]
            race = map_name.removeprefix("10gen_")
            self._spec = SmacV2Scenario(race, capability_config["n_units"], self.n_enemies).spec
        self.map_type = f"{map_name.removeprefix('10gen_')}_gen"
        defaults = {
            "reward_scale": True,
            "continuing_episode": False,
            "reward_death_value": 10,
            "reward_win": 200,
        }
        self._settings = SimpleNamespace(**defaults | settings)
        self._behavior = FakeBehavior.load()
        vars(self).update({f"{name}_id": type_id for name, type_id in TYPE_IDS.items()})
        self._seed = seed
        self._game_process = None
        self.max_reward = self.n_enemies * self._settings.reward_death_value + self._settings.reward_win
        self.battles_game = self.battles_won = self.force_restarts = 0
        atexit.register(self.close)

    def get_obs_move_feats_size(self):
        return 4

    def get_obs_enemy_feats_size(self):
        return self.n_enemies, self._spec.entities.enemies.size

    def get_obs_ally_feats_size(self):
        return self._spec.n_agents - 1, self._spec.entities.allies.size

    def _launch_game(self):
        self.close()
        # Only `close` removes this directory and kills the game.
        self._temporary_directory = tempfile.mkdtemp(prefix="sc-")
        self._game_process = subprocess.Popen([find_game_executable()])
        self._started_battle_count = 0
        record_launch(self._game_process.pid)
        if self._behavior.trigger_fault("no_launch", 0):
            raise ConnectError("Failed to connect to the SC2 websocket.")

    def full_restart(self):
        self._launch_game()
        self.force_restarts += 1

    def _inject_fault(self, crash_fault, hang_fault, previous_battle_count):
        if self._behavior.trigger_fault(hang_fault, previous_battle_count):
            time.sleep(SOCKET_TIMEOUT_S)
        elif not self._behavior.trigger_fault(crash_fault, previous_battle_count):
            return False
        self._game_process.kill()
        self.full_restart()
        return True

    def reset(self, episode_config=None):
        if self.battles_game == 0:
            self._launch_game()
        self._inject_fault("crash_in_reset", "hang_in_reset", self._started_battle_count)
        team = episode_config["team_gen"]["enemy_team"] if episode_config else self._team
        positions = episode_config["ally_start_positions"]["item"] if episode_config else [0.5]
        units = [UNIT_TYPES[name] for name in team]
        self.agents = {
            row: _make_unit(team[row % len(team)], 9, 14 + row) for row in range(self._spec.n_agents)
        }
        self.enemies = {row: _make_unit(name, 23, 14 + row) for row, name in enumerate(team)}
        self._hit_points = sum(unit.health + unit.shield for unit in units)
        has_spawned = not self._behavior.trigger_fault("no_spawn", self._started_battle_count)
        if self.battles_game == 0:
            self.max_reward += self._hit_points * (1 if has_spawned else SPAWN_POLLS)
        if not has_spawned:
            raise CannotResetException("The units did not spawn.")
        self._started_battle_count += 1
        self._step_count = 0
        self._features = np.array([*(unit.health / 200 for unit in units), *np.ravel(positions)])
        return self.get_obs(), self.get_state()

    def step(self, actions):
        available = self.get_avail_actions()
        assert all(available[agent][action] for agent, action in enumerate(actions))
        if self._step_count + 1 == FAULT_STEP and self._inject_fault(
            "crash", "hang", self._started_battle_count - 1
        ):
            return 0, True, {}
        self._step_count += 1
        settings = self._settings
        won = self._step_count == self._behavior.win_step
        is_done = won or self._step_count == self._spec.episode_limit
        info = {"battle_won": won, "dead_allies": 0, "dead_enemies": won * self.n_enemies}
        if is_done and not won and settings.continuing_episode:
            info["episode_limit"] = True
        self.battles_game += is_done
        self.battles_won += won
        for enemy in self.enemies.values():
            enemy.health *= not won
        reward = won * (self._hit_points + self.n_enemies * settings.reward_death_value + settings.reward_win)
        return reward * (20 / self.max_reward if settings.reward_scale else 1), is_done, info

    def get_obs(self):
        return [np.resize(self._features, self._spec.obs_size)] * self._spec.n_agents

    def get_state(self):
        return np.append(np.resize(self._features, self._spec.state_size - 1), self._step_count / 200)

    def get_avail_actions(self):
        return [[0] + [1] * (self._spec.n_actions - 1)] * self._spec.n_agents

    def get_env_info(self):
        spec = self._spec
        return {
            "n_agents": spec.n_agents,
            "n_actions": spec.n_actions,
            "obs_shape": spec.obs_size,
            "state_shape": spec.state_size,
            "episode_limit": spec.episode_limit,
        }

    def get_stats(self):
        return {"win_rate": self.battles_won / self.battles_game}

    def close(self):
        if self._game_process is not None:
            self._game_process.kill()
            self._game_process.wait()
            shutil.rmtree(self._temporary_directory, ignore_errors=True)
            self._game_process = None


class _TeamDistribution:
    def __init__(self, config):
        self.config, self.rng = config, np.random.default_rng()

    def generate(self):
        config = self.config
        team = self.rng.choice(config["unit_types"], config["n_enemies"], p=config["weights"]).tolist()
        random.shuffle(team)
        return {"team_gen": {"enemy_team": team}}


class _PositionDistribution:
    """Delegates to a distribution nested `depth` levels deep. Each level has an unseeded generator."""

    def __init__(self, config, depth=2):
        self.config, self.rng = config, np.random.default_rng()
        self.inner = _PositionDistribution(config, depth - 1) if depth else None

    def generate(self):
        if self.inner:
            return self.inner.generate()
        return {"ally_start_positions": {"item": self.rng.random((self.config["n_units"], 2))}}


class StarCraftCapabilityEnvWrapper:
    """The fake of SMACv2's wrapper, which samples the teams and start positions at each reset."""

    def __init__(self, **kwargs):
        config = kwargs["capability_config"]
        self.env_key_to_distribution_map = {}
        for key, distribution_class in [
            ("team_gen", _TeamDistribution),
            ("start_positions", _PositionDistribution),
        ]:
            config[key].update(n_units=config["n_units"], n_enemies=config["n_enemies"])
            self.env_key_to_distribution_map[key] = distribution_class(config[key])
        self.env = StarCraft2Env(**kwargs)

    def reset(self):
        samples = [distribution.generate() for distribution in self.env_key_to_distribution_map.values()]
        try:
            return self.env.reset(samples[0] | samples[1])
        except CannotResetException:
            self.reset()
            return None

    def __getattr__(self, name):
        return getattr(self.env, name)
