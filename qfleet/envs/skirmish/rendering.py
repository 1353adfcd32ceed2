"""Conversion of a skirmish battle's unit records to a `BattleScene`."""

import math

from qfleet.envs.scenes import BattleScene, Unit
from qfleet.envs.skirmish.combat import select_scripted_target
from qfleet.envs.skirmish.units import NO_TARGET, RecordArray
from qfleet.envs.smac_scenarios import MAP_SIZE, UNTARGETED_ACTION_COUNT, SmacV2Scenario

_RANGE_TOLERANCE = 0.3
"""Units move after an attack, so a unit whose target is this far out of range is shown as attacking."""


def _get_target_index(units: RecordArray, unit_types: RecordArray, n_allies: int, index: int) -> int:
    """Return the index of the last target of the unit at `index`, or NO_TARGET.

    A record's `target_index` is cleared when the unit or its target dies, so it is recomputed from an
    ally's action or from a dead enemy's script.
    """
    unit = units[index]
    if index >= n_allies:
        if unit["is_alive"]:
            return int(unit["target_index"])
        return int(select_scripted_target(units, unit_types, n_allies, index))
    index_in_team = int(unit["action"]) - UNTARGETED_ACTION_COUNT
    if index_in_team < 0:
        return NO_TARGET
    stats = unit_types[unit["type_index"]]
    if stats["is_healer"]:
        return index_in_team
    target_index = n_allies + index_in_team
    is_flying = unit_types[units[target_index]["type_index"]]["is_flying"]
    return target_index if stats["can_attack_air"] or not is_flying else NO_TARGET


def make_battle_scene(scenario: SmacV2Scenario, units: RecordArray, unit_types: RecordArray) -> BattleScene:
    """Return the scene of the battle whose `UNIT_DTYPE` records are `units`."""
    positions = list(zip(units["x"].tolist(), units["y"].tolist(), strict=True))
    radii = unit_types["radius"][units["type_index"]].tolist()
    scene_units = []
    for index, unit in enumerate(units):
        stats = unit_types[unit["type_index"]]
        target_index = _get_target_index(units, unit_types, scenario.n_allies, index)
        edge_distance = (
            math.dist(positions[index], positions[target_index]) - radii[index] - radii[target_index]
        )
        has_target = target_index != NO_TARGET and edge_distance <= stats["attack_range"] + _RANGE_TOLERANCE
        scene_units.append(
            Unit(
                unit_type=scenario.unit_types[unit["type_index"]].name,
                is_ally=index < scenario.n_allies,
                position=positions[index],
                radius=radii[index],
                health=float(unit["health"] / stats["max_health"]),
                shield=float(unit["shield"] / stats["max_shield"]) if stats["max_shield"] else None,
                target_index=target_index if has_target else None,
            )
        )
    return BattleScene((MAP_SIZE, MAP_SIZE), scene_units)
