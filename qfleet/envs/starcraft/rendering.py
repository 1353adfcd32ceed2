"""Conversion of a client's last observation to a `BattleScene`, which needs no game window."""

from collections.abc import Sequence
from typing import Any

from qfleet.envs.scenes import BattleScene, Unit
from qfleet.envs.smac_scenarios import RACES

_BUILTIN_UNIT_TYPES = {
    4: "colossus",
    9: "baneling",
    48: "marine",
    51: "marauder",
    54: "medivac",
    73: "zealot",
    74: "stalker",
    98: "spine crawler",
    105: "zergling",
    107: "hydralisk",
}
"""StarCraft II's unit type ids, which the enemies have. Each map assigns new ids to the agents' types."""


def make_battle_scene(client: Any, last_actions: Sequence[int]) -> BattleScene:
    """Return the scene of the last observation of `client`. `last_actions` is empty after a reset.

    The game does not report the enemies' targets, so only the allies have one.
    """
    ally_type_names = [unit_type.name for race in RACES.values() for unit_type in race]
    type_names = _BUILTIN_UNIT_TYPES | {getattr(client, f"{name}_id"): name for name in ally_type_names}
    n_allies, units = len(client.agents), []
    for index, unit in enumerate([*client.agents.values(), *client.enemies.values()]):
        type_name, target_index = type_names.get(unit.unit_type, "unit"), None
        if index < len(last_actions) and last_actions[index] >= client.n_actions_no_attack:
            index_in_team = last_actions[index] - client.n_actions_no_attack
            target_index = index_in_team if type_name == "medivac" else n_allies + index_in_team
        units.append(
            Unit(
                unit_type=type_name,
                is_ally=index < n_allies,
                position=(unit.pos.x, unit.pos.y),
                radius=unit.radius,
                health=unit.health / unit.health_max,
                shield=unit.shield / unit.shield_max if unit.shield_max else None,
                target_index=target_index,
            )
        )
    return BattleScene((client.map_x, client.map_y), units)
