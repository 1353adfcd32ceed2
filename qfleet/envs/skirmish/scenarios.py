"""The skirmish scenarios, which sample the teams and the start positions of an episode."""

import math
from dataclasses import dataclass, replace
from random import Random

from qfleet.core.specs import EnvSpec
from qfleet.envs.scenes import Point
from qfleet.envs.skirmish.units import MAP_MARGIN, make_unit_record
from qfleet.envs.smac_scenarios import MAP_SIZE, SmacV2Scenario, compute_reward_scale, parse_scenario

QUICKSTART = "quickstart"

InitialUnits = list[tuple[float, ...]]
"""The `UNIT_DTYPE` fields of each unit of a battle, the allies first."""

_CENTER = MAP_SIZE / 2
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


@dataclass(frozen=True)
class QuickstartScenario:
    """Two opposing lines of three marines, within attack range.

    The allies are the weaker team. To win, they must focus fire, starting with the damaged middle enemy.
    """

    ally_health: tuple[float, ...] = (30, 30, 30)
    enemy_health: tuple[float, ...] = (45, 12, 45)
    line_distance_range: tuple[float, float] = (3.0, 3.8)
    """Minimum and maximum distance between the two lines."""
    unit_spacing: float = 1.4
    """Distance between adjacent units of a line."""
    position_jitter: float = 0.1
    """Maximum random offset, along each axis, of a pair of opposing units."""
    episode_limit: int = 40

    @property
    def smacv2_scenario(self) -> SmacV2Scenario:
        """The SMACv2 scenario with the same race and team sizes."""
        return SmacV2Scenario("terran", len(self.ally_health), len(self.enemy_health))

    @property
    def spec(self) -> EnvSpec:
        """The spec of `smacv2_scenario`, with this scenario's episode limit."""
        return replace(self.smacv2_scenario.spec, episode_limit=self.episode_limit)

    @property
    def reward_scale(self) -> float:
        """The factor on raw rewards under which a win returns 20."""
        return compute_reward_scale(len(self.enemy_health), sum(self.enemy_health) / len(self.enemy_health))

    def spawn_units(self, rng: Random) -> InitialUnits:
        """Return the initial units, with positions sampled from `rng`."""
        ally_line_x = _CENTER - rng.uniform(*self.line_distance_range) / 2
        jitter = self.position_jitter
        allies, enemies = [], []
        for row, (ally_health, enemy_health) in enumerate(
            zip(self.ally_health, self.enemy_health, strict=True)
        ):
            x = ally_line_x + rng.uniform(-jitter, jitter)
            y = _CENTER + (row - 1) * self.unit_spacing + rng.uniform(-jitter, jitter)
            allies.append(make_unit_record(0, x, y, ally_health))
            enemies.append(make_unit_record(0, MAP_SIZE - x, y, enemy_health))
        return allies + enemies


@dataclass(frozen=True)
class RandomTeamsScenario:
    """SMACv2's distribution: both teams share random unit types, and start reflected or surrounded."""

    smacv2_scenario: SmacV2Scenario

    @property
    def spec(self) -> EnvSpec:
        """The spec of `smacv2_scenario`."""
        return self.smacv2_scenario.spec

    @property
    def reward_scale(self) -> float:
        """The factor on raw rewards under which a win over a team of mean strength returns 20."""
        return self.smacv2_scenario.reward_scale

    def spawn_units(self, rng: Random) -> InitialUnits:
        """Return the initial units, with types and positions sampled from `rng`."""
        scenario = self.smacv2_scenario
        n_allies, n_enemies, unit_types = scenario.n_allies, scenario.n_enemies, scenario.unit_types
        shared_types = self._sample_team(rng, min(n_allies, n_enemies))
        ally_types = shared_types + self._sample_team(rng, n_allies - len(shared_types))
        enemy_types = shared_types + self._sample_team(rng, n_enemies - len(shared_types))
        sample_positions = _sample_reflected_positions if rng.random() < 0.5 else _sample_surrounded_positions
        ally_positions, enemy_positions = sample_positions(rng, n_allies, n_enemies)
        # StarCraft II assigns the allies' unit type ids in alphabetical order, and the client sorts by id.
        allies = sorted(
            zip(ally_types, map(_clip_to_map, ally_positions), strict=True),
            key=lambda unit: (unit_types[unit[0]].name, unit[1]),
        )
        enemies = zip(enemy_types, map(_clip_to_map, enemy_positions), strict=True)
        return [
            make_unit_record(type_index, x, y, unit_types[type_index].health, unit_types[type_index].shield)
            for type_index, (x, y) in (*allies, *enemies)
        ]

    def _sample_team(self, rng: Random, size: int) -> list[int]:
        """Return `size` unit type indices. A team of only `is_exception` types is resampled."""
        unit_types = self.smacv2_scenario.unit_types
        while True:
            team = rng.choices(range(len(unit_types)), [unit_type.weight for unit_type in unit_types], k=size)
            if not team or not all(unit_types[type_index].is_exception for type_index in team):
                return team


Scenario = QuickstartScenario | RandomTeamsScenario


def get_scenario(name: str) -> Scenario:
    """Return the scenario `name`, which is `quickstart` or has the form `RACE_N_vs_M`."""
    return QuickstartScenario() if name == QUICKSTART else RandomTeamsScenario(parse_scenario(name))


def _sample_reflected_positions(
    rng: Random, n_allies: int, n_enemies: int
) -> tuple[list[Point], list[Point]]:
    """Return ally positions in the west half, and their reflections as the enemy positions.

    Enemies in excess of `n_allies` are placed uniformly in the east half.
    """
    allies = [(rng.uniform(0, _CENTER - 1), rng.uniform(0, MAP_SIZE)) for _ in range(n_allies)]
    extra_enemies = [
        (rng.uniform(_CENTER, MAP_SIZE), rng.uniform(0, MAP_SIZE)) for _ in range(n_allies, n_enemies)
    ]
    return allies, [(MAP_SIZE - x, y) for x, y in allies[:n_enemies]] + extra_enemies


def _sample_surrounded_positions(
    rng: Random, n_allies: int, n_enemies: int
) -> tuple[list[Point], list[Point]]:
    """Return ally positions at the center, and enemy positions in one to four groups on the diagonals."""
    diagonals = rng.sample([(-1, -1), (-1, 1), (1, 1), (1, -1)], rng.randint(1, 4))
    enemy_diagonals = rng.choices(diagonals, k=n_enemies)
    enemies = []
    for x_sign, y_sign in diagonals:
        offset = rng.uniform(2, _CENTER)
        group_center = _clip_to_map((_CENTER + x_sign * offset, _CENTER + y_sign * offset))
        enemies += _get_spiral_positions(group_center, enemy_diagonals.count((x_sign, y_sign)))
    return _get_spiral_positions((_CENTER, _CENTER), n_allies), enemies


def _get_spiral_positions(center: Point, count: int) -> list[Point]:
    """Return `count` positions about one cell apart, on a spiral around `center`."""
    polar_coordinates = [(0.7 * math.sqrt(index), index * _GOLDEN_ANGLE) for index in range(count)]
    return [
        (center[0] + radius * math.cos(angle), center[1] + radius * math.sin(angle))
        for radius, angle in polar_coordinates
    ]


def _clip_to_map(position: Point) -> Point:
    low, high = MAP_MARGIN, MAP_SIZE - MAP_MARGIN
    return min(max(position[0], low), high), min(max(position[1], low), high)
