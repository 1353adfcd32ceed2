"""The statistics of each unit type, and the structured dtypes that store a battle.

Distances are in map cells, and times in game frames (16 per game second). The statistics approximate
those of StarCraft II without upgrades.
"""

from typing import NamedTuple, get_type_hints

import numpy as np
from numpy.typing import NDArray

from qfleet.envs.smac_scenarios import RACES

RecordArray = NDArray[np.void]
"""An array with a structured dtype: `UNIT_DTYPE` or `UNIT_TYPE_DTYPE`."""

MAP_MARGIN = 0.5
"""Minimum distance between a unit's center and the edge of the map."""
NO_OP, STOP, NORTH, SOUTH, EAST, WEST = range(6)
NO_ACTION = -1
NO_TARGET = -1
MAX_ENERGY = 200.0
INITIAL_ENERGY = 50.0


class UnitStats(NamedTuple):
    """The statistics of a unit type, except its health and shield, which `RACES` defines."""

    radius: float
    speed: float
    """Cells per game second."""
    sight_range: float
    attack_range: float
    """Measured from edge to edge. An agent may select only targets whose center is within this range, or
    within 2 cells."""
    damage: float
    attack_period: float
    """Frames between attacks."""
    cooldown_scale: float
    """Divisor of the cooldown in the global state. For a healer, the divisor of its energy."""
    hits_per_attack: int = 1
    armor: float = 0.0
    bonus_vs_light: float = 0.0
    bonus_vs_armored: float = 0.0
    splash_radius: float = 0.0
    """Radius of the damage around the target, or around the unit itself if it is explosive."""
    health_regeneration: float = 0.0
    """Health per game second."""
    is_light: bool = False
    is_armored: bool = False
    can_attack_air: bool = False
    is_flying: bool = False
    has_collision: bool = True
    is_healer: bool = False
    is_explosive: bool = False
    """Whether the unit dies when it attacks, and deals splash damage whenever it dies."""


# fmt: off
_UNIT_STATS = {
    #                                   sight attack       attack cooldown
    #                      radius speed range range damage period scale
    "stalker":   UnitStats(0.625, 2.95, 10,   6,    13,    30,    35,
                           armor=1, is_armored=True, bonus_vs_armored=5, can_attack_air=True),
    "zealot":    UnitStats(0.5,   2.25, 9,    0.1,  8,     19,    22,
                           hits_per_attack=2, armor=1, is_light=True),
    "colossus":  UnitStats(1.0,   2.25, 10,   7,    10,    24,    24,
                           hits_per_attack=2, armor=1, is_armored=True, bonus_vs_light=5, splash_radius=0.8,
                           has_collision=False),
    "marine":    UnitStats(0.375, 2.25, 9,    5,    6,     14,    15,
                           is_light=True, can_attack_air=True),
    "marauder":  UnitStats(0.563, 2.25, 10,   6,    10,    24,    25,
                           armor=1, is_armored=True, bonus_vs_armored=10),
    "medivac":   UnitStats(0.75,  2.5,  11,   4,    0,     0,     MAX_ENERGY,
                           armor=1, is_armored=True, is_flying=True, has_collision=False, is_healer=True),
    "zergling":  UnitStats(0.375, 2.95, 8,    0.1,  5,     11,    11,
                           is_light=True, health_regeneration=0.27),
    "hydralisk": UnitStats(0.625, 2.25, 9,    5,    12,    13,    10,
                           is_light=True, health_regeneration=0.27, can_attack_air=True),
    "baneling":  UnitStats(0.375, 2.5,  8,    0.25, 20,    0,     1,
                           bonus_vs_light=15, splash_radius=2.2, health_regeneration=0.27, is_explosive=True),
}
# fmt: on

UNIT_TYPE_DTYPE = np.dtype(
    [("max_health", float), ("max_shield", float), *get_type_hints(UnitStats).items()], align=True
)
"""One unit type."""

UNIT_DTYPE = np.dtype(
    [
        ("type_index", np.int64),  # Index in the race's unit type table, and of the unit's one-hot type bit.
        ("x", float),
        ("y", float),
        ("health", float),  # 0 if the unit is dead.
        ("shield", float),
        ("energy", float),
        ("cooldown", float),  # Frames until the unit can attack.
        ("frames_since_hit", float),
        ("action", np.int64),  # An ally's last action, or NO_ACTION before its first.
        ("target_index", np.int64),  # Index of the unit that it attacks or heals, or NO_TARGET.
        ("is_alive", bool),
    ],
    align=True,
)
"""One unit. A battle is a row of these records: the allies, then the enemies."""


def make_unit_type_table(race: str) -> RecordArray:
    """Return a `UNIT_TYPE_DTYPE` record for each unit type of `race`."""
    rows = [(unit_type.health, unit_type.shield, *_UNIT_STATS[unit_type.name]) for unit_type in RACES[race]]
    return np.array(rows, UNIT_TYPE_DTYPE)


def make_unit_record(
    type_index: int, x: float, y: float, health: float, shield: float = 0.0
) -> tuple[float, ...]:
    """Return the `UNIT_DTYPE` fields of a newly spawned unit."""
    return (type_index, x, y, health, shield, INITIAL_ENERGY, 0.0, 0.0, NO_ACTION, NO_TARGET, True)
