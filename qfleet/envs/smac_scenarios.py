"""SMACv2's scenario definitions, shared by the StarCraft II adapter and the skirmish proxy benchmark."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from qfleet.core.errors import ConfigError
from qfleet.core.settings import format_suggestion
from qfleet.core.specs import Block, Entities, EnvSpec

SCENARIO_PATTERN = "RACE_N_vs_M"
MAX_TEAM_SIZE = 64
EPISODE_LIMIT = 200
MAP_SIZE = 32
UNTARGETED_ACTION_COUNT = 6
"""No-op, stop and four moves. Action 6 + j attacks enemy j, or heals ally j."""
KILL_REWARD = 10.0
WIN_REWARD = 200.0
MAX_RETURN = 20.0

_MOVE_FEATURE_COUNT = 4


@dataclass(frozen=True)
class UnitType:
    """A unit type of one race, with its maximum health and shield."""

    name: str
    weight: float
    """The probability of sampling this type for a unit of a random team."""
    health: int
    shield: int = 0
    is_exception: bool = False
    """Whether it is in SMACv2's `exception_unit_types`: a team of only such types is resampled."""


RACES: Mapping[str, tuple[UnitType, ...]] = {
    "protoss": (
        UnitType("stalker", 0.45, 80, 80),
        UnitType("zealot", 0.45, 100, 50),
        UnitType("colossus", 0.1, 200, 150),
    ),
    "terran": (
        UnitType("marine", 0.45, 45),
        UnitType("marauder", 0.45, 125),
        UnitType("medivac", 0.1, 150, is_exception=True),
    ),
    "zerg": (
        UnitType("zergling", 0.45, 35),
        UnitType("hydralisk", 0.45, 80),
        UnitType("baneling", 0.1, 30, is_exception=True),
    ),
}
"""Each race's unit types, in the order of their one-hot bits in an observation."""

SCENARIOS = tuple(
    f"{race}_{team_sizes}"
    for race in RACES
    for team_sizes in ("5_vs_5", "10_vs_10", "10_vs_11", "20_vs_20", "20_vs_23")
)


@dataclass(frozen=True)
class SmacV2Scenario:
    """A battle between two random teams of one race."""

    race: str
    n_allies: int
    n_enemies: int

    @property
    def name(self) -> str:
        """The canonical name, in the format of `SCENARIO_PATTERN`."""
        return f"{self.race}_{self.n_allies}_vs_{self.n_enemies}"

    @property
    def unit_types(self) -> tuple[UnitType, ...]:
        """The unit types that both teams are sampled from."""
        return RACES[self.race]

    @property
    def has_shields(self) -> bool:
        """Whether the units have shields, which adds a feature for each unit."""
        return self.race == "protoss"

    @property
    def spec(self) -> EnvSpec:
        """The spec that the SMACv2 client reports for this scenario."""
        n_allies, n_enemies = self.n_allies, self.n_enemies
        has_healers = self.race == "terran"
        target_count = max(n_allies, n_enemies) if has_healers else n_enemies  # Medivacs target allies.
        n_actions = UNTARGETED_ACTION_COUNT + target_count
        unit_size = 1 + self.has_shields + len(self.unit_types)  # Health, shield and type bits.
        entity_size = 4 + unit_size  # With a visibility or range flag, the distance, and relative x and y.
        obs_size = _MOVE_FEATURE_COUNT + (n_allies - 1 + n_enemies) * entity_size + unit_size + 2
        state_size = n_allies * (3 + unit_size + n_actions) + n_enemies * (2 + unit_size)
        entities = make_entity_layout(
            _MOVE_FEATURE_COUNT,
            (n_enemies, entity_size),
            (n_allies - 1, entity_size),
            UNTARGETED_ACTION_COUNT,
            healer_feature=obs_size - 1 if has_healers else None,  # The medivac's type bit.
        )
        return EnvSpec(n_allies, n_actions, obs_size, state_size, EPISODE_LIMIT, entities)

    @property
    def reward_scale(self) -> float:
        """The reward factor at which defeating a team with mean hit points has the return `MAX_RETURN`."""
        mean_hit_points = sum(unit.weight * (unit.health + unit.shield) for unit in self.unit_types)
        return compute_reward_scale(self.n_enemies, mean_hit_points)


def make_entity_layout(
    move_feature_count: int,
    enemy_shape: tuple[int, int],
    ally_shape: tuple[int, int],
    first_action: int,
    healer_feature: int | None,
) -> Entities:
    """Return the observation layout of both SMAC clients: moves, enemies, allies, and the agent itself.

    Each shape is (entity count, features per entity). `first_action` is the first targeted action.
    """
    enemies = Block(move_feature_count, *enemy_shape, first_action)
    allies = Block(
        enemies.feature_indices.stop, *ally_shape, None if healer_feature is None else first_action
    )
    return Entities(enemies, allies, healer_feature)


def compute_reward_scale(n_enemies: int, hit_points: float) -> float:
    """Return the factor that scales the return for defeating `n_enemies` of `hit_points` to `MAX_RETURN`."""
    return MAX_RETURN / (n_enemies * (hit_points + KILL_REWARD) + WIN_REWARD)


def parse_scenario(scenario: str, other_names: Iterable[str] = ()) -> SmacV2Scenario:
    """Parse `RACE_N_vs_M`, ignoring case. The error for an unknown name may suggest one of `other_names`."""
    match = re.fullmatch(r"([a-z]+)_([0-9]{1,9})_vs_([0-9]{1,9})", scenario.lower())
    if match is None or match[1] not in RACES:
        choices = (
            [f"{race}_{match[2]}_vs_{match[3]}" for race in RACES] if match else [*other_names, *SCENARIOS]
        )
        raise ConfigError(f"Unknown scenario '{scenario}'. {format_suggestion(scenario, choices)}")
    parsed = SmacV2Scenario(match[1], int(match[2]), int(match[3]))
    if not (1 <= parsed.n_allies <= MAX_TEAM_SIZE and 1 <= parsed.n_enemies <= MAX_TEAM_SIZE):
        raise ConfigError(f"Invalid scenario '{scenario}': each team must have 1 to {MAX_TEAM_SIZE} units.")
    return parsed
