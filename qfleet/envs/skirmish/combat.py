"""The numba kernels that simulate one step of a battle: actions, movement, attacks, healing and the outcome.

`units` is one battle's row of `UNIT_DTYPE` records, of which the first `n_allies` are the allies.
`unit_types` is the race's table of `UNIT_TYPE_DTYPE` records, and `stats` is one record of that table.
"""

import math

import numpy as np
from numpy.typing import NDArray

from qfleet.envs.interface import EnvIndices
from qfleet.envs.skirmish.units import (
    EAST,
    MAP_MARGIN,
    MAX_ENERGY,
    NO_TARGET,
    NORTH,
    SOUTH,
    WEST,
    RecordArray,
)
from qfleet.envs.smac_scenarios import KILL_REWARD, MAP_SIZE, UNTARGETED_ACTION_COUNT, WIN_REWARD
from qfleet.system.jit import jit_compile

FRAMES_PER_STEP = 8
FRAMES_PER_TICK = 2
TICK_S = FRAMES_PER_TICK / 16
SHIELD_DELAY_FRAMES = 160
"""Frames without a hit after which a shield starts to regenerate."""
SHIELD_PER_S = 2.0
HEALING_PER_S = 9.0
HEALTH_PER_ENERGY = 3.0
ENERGY_PER_S = 0.5625
MIN_DAMAGE = 0.5


@jit_compile
def compute_distance(first: np.void, second: np.void) -> float:
    """Return the distance between the centers of two units."""
    dx, dy = first["x"] - second["x"], first["y"] - second["y"]
    return math.sqrt(dx * dx + dy * dy)


@jit_compile
def _compute_edge_distance(first: np.void, second: np.void, unit_types: RecordArray) -> float:
    """Return the distance between the edges of two units."""
    distance: float = (
        compute_distance(first, second)
        - unit_types[first["type_index"]]["radius"]
        - unit_types[second["type_index"]]["radius"]
    )
    return distance


@jit_compile
def _can_attack(attacker_stats: np.void, target: np.void, unit_types: RecordArray) -> bool:
    """Return whether `target` is alive and, if it flies, whether the attacker can attack air units."""
    return bool(
        target["is_alive"]
        and (attacker_stats["can_attack_air"] or not unit_types[target["type_index"]]["is_flying"])
    )


@jit_compile
def select_scripted_target(units: RecordArray, unit_types: RecordArray, n_allies: int, index: int) -> int:
    """Return the index of the target of the enemy at `index`, or NO_TARGET.

    An attacker keeps a target that is in range, and otherwise selects the nearest. A healer selects the
    teammate with the lowest `distance - sight_range * missing_health_fraction`.
    """
    unit = units[index]
    stats = unit_types[unit["type_index"]]
    best_index, min_cost = NO_TARGET, math.inf
    if stats["is_healer"]:
        for other_index in range(n_allies, len(units)):
            teammate = units[other_index]
            if teammate["is_alive"] and not unit_types[teammate["type_index"]]["is_healer"]:
                missing_fraction = 1 - teammate["health"] / unit_types[teammate["type_index"]]["max_health"]
                cost = compute_distance(unit, teammate) - stats["sight_range"] * missing_fraction
                if cost < min_cost:
                    best_index, min_cost = other_index, cost
        return best_index
    for other_index in range(n_allies):
        if _can_attack(stats, units[other_index], unit_types):
            edge_distance = _compute_edge_distance(unit, units[other_index], unit_types)
            if other_index == unit["target_index"] and edge_distance <= stats["attack_range"]:
                return other_index
            if edge_distance < min_cost:
                best_index, min_cost = other_index, edge_distance
    return best_index


@jit_compile
def _apply_damage(target: np.void, attacker_stats: np.void, unit_types: RecordArray) -> None:
    """Apply one attack to `target`. Its shield absorbs each hit first, and its armor reduces the rest."""
    target_stats = unit_types[target["type_index"]]
    damage = attacker_stats["damage"] + attacker_stats["bonus_vs_light"] * target_stats["is_light"]
    damage += attacker_stats["bonus_vs_armored"] * target_stats["is_armored"]
    for _ in range(attacker_stats["hits_per_attack"]):
        absorbed = min(damage, target["shield"])
        target["shield"] -= absorbed
        if damage > absorbed:
            target["health"] -= max(damage - absorbed - target_stats["armor"], MIN_DAMAGE)
    target["frames_since_hit"] = 0.0


@jit_compile
def _apply_splash_damage(
    units: RecordArray, unit_types: RecordArray, n_allies: int, attacker_index: int, center_unit: np.void
) -> None:
    """Damage every opponent of the attacker that overlaps the splash radius around `center_unit`."""
    stats = unit_types[units[attacker_index]["type_index"]]
    for index in range(len(units)):
        target = units[index]
        max_distance = stats["splash_radius"] + unit_types[target["type_index"]]["radius"]
        is_in_range = compute_distance(center_unit, target) <= max_distance
        is_opponent = (index < n_allies) != (attacker_index < n_allies)
        if is_in_range and is_opponent and _can_attack(stats, target, unit_types):
            _apply_damage(target, stats, unit_types)


@jit_compile
def _attack_or_heal(units: RecordArray, unit_types: RecordArray, n_allies: int, index: int) -> None:
    """Make the unit at `index` attack or heal its target, if the target is in range."""
    unit = units[index]
    stats, target = unit_types[unit["type_index"]], units[unit["target_index"]]
    if _compute_edge_distance(unit, target, unit_types) > stats["attack_range"]:
        return
    if stats["is_healer"]:
        missing_health = unit_types[target["type_index"]]["max_health"] - target["health"]
        healing = min(min(HEALING_PER_S * TICK_S, missing_health), unit["energy"] * HEALTH_PER_ENERGY)
        target["health"] += healing
        unit["energy"] = max(unit["energy"] - healing / HEALTH_PER_ENERGY, 0.0)
    elif stats["is_explosive"]:
        unit["health"] = 0.0  # `_remove_dead_units` applies the damage.
    elif unit["cooldown"] <= 0:
        unit["cooldown"] += stats["attack_period"]
        if stats["splash_radius"] > 0:
            _apply_splash_damage(units, unit_types, n_allies, index, target)
        else:
            _apply_damage(target, stats, unit_types)


@jit_compile
def _move_unit(unit: np.void, units: RecordArray, unit_types: RecordArray) -> None:
    """Move `unit` for one tick: in the direction of its action, or toward a target that is out of range."""
    stats = unit_types[unit["type_index"]]
    max_distance = stats["speed"] * TICK_S
    if unit["target_index"] == NO_TARGET:
        unit["x"] += max_distance * ((unit["action"] == EAST) - (unit["action"] == WEST))
        unit["y"] += max_distance * ((unit["action"] == NORTH) - (unit["action"] == SOUTH))
        return
    target = units[unit["target_index"]]
    edge_distance = _compute_edge_distance(unit, target, unit_types)
    if edge_distance > stats["attack_range"]:
        fraction = min(max_distance, edge_distance) / compute_distance(unit, target)
        unit["x"] += fraction * (target["x"] - unit["x"])
        unit["y"] += fraction * (target["y"] - unit["y"])


@jit_compile
def _resolve_collisions(units: RecordArray, unit_types: RecordArray) -> None:
    """Push overlapping units apart, and clip every position to the map."""
    for index in range(len(units)):
        unit = units[index]
        if unit["is_alive"] and unit_types[unit["type_index"]]["has_collision"]:
            for other_index in range(index + 1, len(units)):
                other = units[other_index]
                dx, dy = other["x"] - unit["x"], other["y"] - unit["y"]
                min_distance = (
                    unit_types[unit["type_index"]]["radius"] + unit_types[other["type_index"]]["radius"]
                )
                if (
                    dx * dx + dy * dy < min_distance * min_distance
                    and other["is_alive"]
                    and unit_types[other["type_index"]]["has_collision"]
                ):
                    if dx == 0 and dy == 0:
                        dx, dy = 0.01, 0.01
                    push_factor = (min_distance / math.sqrt(dx * dx + dy * dy) - 1) / 2
                    unit["x"] -= push_factor * dx
                    unit["y"] -= push_factor * dy
                    other["x"] += push_factor * dx
                    other["y"] += push_factor * dy
        unit["x"] = min(max(unit["x"], MAP_MARGIN), MAP_SIZE - MAP_MARGIN)
        unit["y"] = min(max(unit["y"], MAP_MARGIN), MAP_SIZE - MAP_MARGIN)


@jit_compile
def _remove_dead_units(units: RecordArray, unit_types: RecordArray, n_allies: int) -> None:
    """Mark units without health as dead. An explosive unit explodes however it dies, and may kill others."""
    needs_pass = True
    while needs_pass:
        needs_pass = False
        for index in range(len(units)):
            unit = units[index]
            if unit["is_alive"] and unit["health"] <= 0:
                unit["is_alive"], unit["target_index"] = False, NO_TARGET
                unit["health"] = unit["shield"] = 0.0
                if unit_types[unit["type_index"]]["is_explosive"]:
                    _apply_splash_damage(units, unit_types, n_allies, index, unit)
                    needs_pass = True


@jit_compile
def _regenerate_unit(unit: np.void, stats: np.void) -> None:
    """Advance the cooldown, energy, health and shield of `unit` by one tick."""
    unit["frames_since_hit"] += FRAMES_PER_TICK
    unit["cooldown"] = max(unit["cooldown"], 0.0)
    # The cooldown may be negative for one tick, so that an odd attack_period is exact on average.
    if unit["cooldown"] > 0:
        unit["cooldown"] -= FRAMES_PER_TICK
    unit["energy"] = min(unit["energy"] + ENERGY_PER_S * TICK_S, MAX_ENERGY)
    unit["health"] = min(unit["health"] + stats["health_regeneration"] * TICK_S, stats["max_health"])
    if unit["frames_since_hit"] > SHIELD_DELAY_FRAMES:
        unit["shield"] = min(unit["shield"] + SHIELD_PER_S * TICK_S, stats["max_shield"])


@jit_compile
def _simulate_tick(units: RecordArray, unit_types: RecordArray, n_allies: int) -> None:
    """Simulate one tick. Units die only after all have attacked, so a lower index is no advantage."""
    for index in range(len(units)):
        unit = units[index]
        if unit["is_alive"]:
            if index >= n_allies:
                unit["target_index"] = select_scripted_target(units, unit_types, n_allies, index)
            elif unit["target_index"] != NO_TARGET and not units[unit["target_index"]]["is_alive"]:
                unit["target_index"] = NO_TARGET
            if unit["target_index"] != NO_TARGET:
                _attack_or_heal(units, unit_types, n_allies, index)
    _remove_dead_units(units, unit_types, n_allies)
    for index in range(len(units)):
        unit = units[index]
        if unit["is_alive"]:
            _move_unit(unit, units, unit_types)
            _regenerate_unit(unit, unit_types[unit["type_index"]])
    _resolve_collisions(units, unit_types)


@jit_compile
def _apply_action(
    unit: np.void, action: int, units: RecordArray, unit_types: RecordArray, n_allies: int
) -> None:
    """Set the action and target of the ally `unit`. It stays idle if it cannot attack a flying target."""
    stats = unit_types[unit["type_index"]]
    unit["action"], unit["target_index"] = action, NO_TARGET
    index_in_team = action - UNTARGETED_ACTION_COUNT
    if index_in_team >= 0 and stats["is_healer"]:
        unit["target_index"] = index_in_team
    elif index_in_team >= 0 and _can_attack(stats, units[n_allies + index_in_team], unit_types):
        unit["target_index"] = n_allies + index_in_team


@jit_compile
def _get_remaining_reward(units: RecordArray, n_allies: int) -> float:
    """Return the unscaled reward for damaging and killing all enemies that are still alive."""
    total = 0.0
    for index in range(n_allies, len(units)):
        total += units[index]["health"] + units[index]["shield"] + KILL_REWARD * units[index]["is_alive"]
    return total


@jit_compile
def _count_combat_units(units: RecordArray, unit_types: RecordArray, n_allies: int) -> tuple[int, int]:
    """Return the numbers of living allies and of living enemies, excluding healers."""
    ally_count = enemy_count = 0
    for index in range(len(units)):
        if units[index]["is_alive"] and not unit_types[units[index]["type_index"]]["is_healer"]:
            ally_count += index < n_allies
            enemy_count += index >= n_allies
    return ally_count, enemy_count


@jit_compile
def are_actions_available(
    available: NDArray[np.bool_], env_indices: EnvIndices, actions: NDArray[np.int64]
) -> bool:
    """Return whether `env_indices` and `actions` are valid for `step_battles`, which checks no bounds."""
    n_envs, n_agents, n_actions = available.shape
    for row in range(len(env_indices)):
        for agent in range(n_agents):
            env_index, action = env_indices[row], actions[row, agent]
            if not (
                0 <= env_index < n_envs and 0 <= action < n_actions and available[env_index, agent, action]
            ):
                return False
    return True


@jit_compile
def step_battles(
    battles: RecordArray,
    unit_types: RecordArray,
    env_indices: EnvIndices,
    actions: NDArray[np.int64],
    reward_scale: float,
    remaining_steps: NDArray[np.int64],
    reward: NDArray[np.float32],
    terminated: NDArray[np.bool_],
    truncated: NDArray[np.bool_],
    won: NDArray[np.int8],
) -> None:
    """Step the rows `env_indices` of `battles` [envs, units], and write those rows of the last five arrays.

    `actions` is [len(env_indices), allies]. A team that has only healers left has lost.
    """
    n_allies = actions.shape[1]
    for row in range(len(env_indices)):
        env_index = env_indices[row]
        units = battles[env_index]
        remaining_reward = _get_remaining_reward(units, n_allies)
        for agent in range(n_allies):
            _apply_action(units[agent], actions[row, agent], units, unit_types, n_allies)
        for _ in range(FRAMES_PER_STEP // FRAMES_PER_TICK):
            _simulate_tick(units, unit_types, n_allies)
        remaining_steps[env_index] -= 1
        ally_count, enemy_count = _count_combat_units(units, unit_types, n_allies)
        won[env_index] = ally_count > 0 and enemy_count == 0
        truncated[env_index] = ally_count > 0 and enemy_count > 0 and remaining_steps[env_index] <= 0
        terminated[env_index] = ally_count == 0 or enemy_count == 0 or truncated[env_index]
        damage_reward = max(remaining_reward - _get_remaining_reward(units, n_allies), 0.0)
        reward[env_index] = reward_scale * (damage_reward + WIN_REWARD * won[env_index])
