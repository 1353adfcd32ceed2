"""A fake StarCraft II executable: the game's protocol on a loopback port, with simplified combat."""

import argparse
import importlib
import itertools
import math
import os
import signal
import sys
import time

from qfleet.envs.smac_scenarios import MAP_SIZE, RACES
from qfleet.envs.starcraft.install import BENCHMARK_BUILD
from qfleet.envs.starcraft.protocol_hook import install_hook
from tests.envs.starcraft.fake_behavior import FAULT_STEP, FakeBehavior, record_launch
from tests.envs.starcraft.websocket_server import serve_one_client

install_hook()
api = importlib.import_module("s2clientprotocol.sc2api_pb2")
raw = importlib.import_module("s2clientprotocol.raw_pb2")

ALLY, ENEMY = 1, 2
ATTACK, HEAL = 23, 386
SPEED, ATTACK_RANGE, DAMAGE = 1.0, 2.0, 10.0
"""The same for every unit, per environment step. An ally's range is limited only by the client's mask."""

UNIT_TYPES = {unit.name: unit for race in RACES.values() for unit in race}
# StarCraft II's built-in unit type ids. A map appends the agents' types to them, in alphabetical order.
ENEMY_IDS = {"colossus": 4, "baneling": 9, "marine": 48, "marauder": 51, "medivac": 54}
ENEMY_IDS |= {"zealot": 73, "stalker": 74, "zergling": 105, "hydralisk": 107}
ALLY_IDS = {name: 200 + index for index, name in enumerate(sorted(UNIT_TYPES))}
TYPE_NAMES = {type_id: name for ids in (ALLY_IDS, ENEMY_IDS) for name, type_id in ids.items()}
FIXED_TEAMS = {"3m": ["marine"] * 3, "2s3z": ["stalker"] * 2 + ["zealot"] * 3, "32x32_flat": []}


def compute_distance(first, second):
    """Return the Euclidean distance between two positions."""
    return math.hypot(first.x - second.x, first.y - second.y)


def move_toward(position, destination):
    """Move `position` in place toward `destination`, by at most SPEED."""
    fraction = SPEED / max(compute_distance(position, destination), SPEED)
    position.x += fraction * (destination.x - position.x)
    position.y += fraction * (destination.y - position.y)


def apply_damage(unit):
    """Subtract DAMAGE from the shield of `unit`, and any remainder from its health."""
    absorbed = min(unit.shield, DAMAGE)
    unit.shield -= absorbed
    unit.health -= DAMAGE - absorbed


class FakeGame:
    """Handles the clients' requests. Each handler has the name of its request in the protocol."""

    def __init__(self, behavior):
        self.behavior = behavior
        self.status = api.launched
        self.units = {}
        self.tags = itertools.count(1)
        self.team, self.pending_spawns, self.commands = [], [], None
        self.started_battle_count = self.step_count = 0

    def handle_request(self, message):
        request = api.Request.FromString(message)
        name = request.WhichOneof("request")
        fields = getattr(self, name)(getattr(request, name)) or {}
        return api.Response(id=request.id, status=self.status, **{name: fields}).SerializeToString()

    def ping(self, _):
        return {"base_build": BENCHMARK_BUILD}

    def quit(self, _):
        sys.exit()

    def create_game(self, request):
        self.team = FIXED_TEAMS[request.local_map.map_data.decode()]
        self.status = api.init_game

    def join_game(self, _):
        self.status = api.in_game
        self._spawn_pending_units()
        return {"player_id": ALLY}

    def game_info(self, _):
        """Report the whole map as playable, which matches the bounds in SMACv2's map file."""
        size = {"x": MAP_SIZE, "y": MAP_SIZE}
        return {
            "start_raw": {
                "map_size": size,
                "playable_area": {"p0": {"x": 0, "y": 0}, "p1": size},
                "pathing_grid": {"bits_per_pixel": 1, "size": size, "data": b"\xff" * (MAP_SIZE**2 // 8)},
                "terrain_height": {"bits_per_pixel": 8, "size": size, "data": bytes(MAP_SIZE**2)},
            }
        }

    def data(self, _):
        return {"units": [{"unit_id": type_id} for type_id in range(max(TYPE_NAMES) + 1)]}

    def observation(self, _):
        return {"observation": {"raw_data": {"units": list(self.units.values())}}}

    def action(self, request):
        self.commands = [action.action_raw.unit_command for action in request.actions]

    def debug(self, request):
        for command in request.debug:
            if command.HasField("create_unit"):
                unit = command.create_unit
                self.pending_spawns.append((unit.unit_type, unit.owner, unit.pos.x, unit.pos.y))
            for tag in command.kill_unit.tag:
                self.units.pop(tag, None)

    def step(self, _):
        if self.commands is not None:
            self._simulate_step()
            self.commands = None
        else:
            self._spawn_pending_units()

    def _inject_fault(self, crash_fault, hang_fault, previous_battle_count):
        if self.behavior.trigger_fault(crash_fault, previous_battle_count):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.behavior.trigger_fault(hang_fault, previous_battle_count):
            time.sleep(600)

    def _spawn_pending_units(self):
        """Spawn the requested units or, on an empty SMAC map, the map's fixed teams."""
        if not self.units:
            for row, name in enumerate(self.team):
                self.pending_spawns += [
                    (ALLY_IDS[name], ALLY, 9, 14 + row),
                    (ENEMY_IDS[name], ENEMY, 23, 14 + row),
                ]
        if not self.pending_spawns:
            return
        self._inject_fault("crash_in_reset", "hang_in_reset", self.started_battle_count)
        if self.behavior.trigger_fault("no_spawn", self.started_battle_count):
            del self.pending_spawns[0]
        for spawn in self.pending_spawns:
            self._spawn_unit(*spawn)
        self.pending_spawns, self.step_count = [], 0
        self.started_battle_count += 1

    def _spawn_unit(self, unit_type, owner, x, y):
        stats, tag = UNIT_TYPES[TYPE_NAMES[unit_type]], next(self.tags)
        unit = self.units[tag] = raw.Unit(tag=tag, unit_type=unit_type, owner=owner, pos={"x": x, "y": y})
        unit.health = unit.health_max = stats.health
        unit.shield = unit.shield_max = stats.shield

    def _simulate_step(self):
        self.step_count += 1
        if self.step_count == FAULT_STEP:
            self._inject_fault("crash", "hang", self.started_battle_count - 1)
        allies, enemies = (
            [unit for unit in self.units.values() if unit.owner == side] for side in (ALLY, ENEMY)
        )
        for command in self.commands:
            if command.HasField("target_world_space_pos"):
                move_toward(self.units[command.unit_tags[0]].pos, command.target_world_space_pos)
        if self.behavior.win_step is None:
            self._apply_attacks(allies, enemies)
        elif self.step_count == self.behavior.win_step:
            for enemy in enemies:
                enemy.health = 0
        self.units = {tag: unit for tag, unit in self.units.items() if unit.health > 0}

    def _apply_attacks(self, allies, enemies):
        for command in self.commands:
            target = self.units.get(command.target_unit_tag)
            if command.ability_id == ATTACK:
                apply_damage(target)
            elif command.ability_id == HEAL:
                target.health = min(target.health + DAMAGE / 2, target.health_max)
        for enemy in enemies:
            target = min(allies, key=lambda ally: compute_distance(ally.pos, enemy.pos))
            if compute_distance(target.pos, enemy.pos) > ATTACK_RANGE:
                move_toward(enemy.pos, target.pos)
            elif TYPE_NAMES[enemy.unit_type] != "medivac":
                apply_damage(target)


def main():
    """Serve one client on the port given by `-port`, unless the fault `no_launch` is triggered."""
    parser = argparse.ArgumentParser()
    parser.add_argument("-port", type=int, required=True)
    port = parser.parse_known_args()[0].port
    record_launch(os.getpid())
    behavior = FakeBehavior.load()
    if behavior.trigger_fault("no_launch", 0):
        sys.exit("The port is in use.")
    serve_one_client(("127.0.0.1", port), FakeGame(behavior).handle_request)


if __name__ == "__main__":
    main()
