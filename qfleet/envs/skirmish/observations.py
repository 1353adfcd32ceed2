"""The numba kernels that write observations, states and action masks in the layout of SMACv2's client.

An observation, which is all zeros if the agent is dead:
    availability of the 4 moves (north, south, east, west)
    each enemy:       is targetable, distance, dx, dy, health, [shield], one-hot type
    each other ally:  1, distance, dx, dy, health, [shield], one-hot type
    the agent:        health, [shield], x, y, one-hot type
Units that are dead or out of sight are zeros. Distances are divided by the agent's sight range.

The state, in which dead units are zeros:
    each ally:   health, cooldown or energy, x, y, [shield], one-hot type
    each enemy:  health, x, y, [shield], one-hot type
    each ally's last action, one-hot
"""

import numpy as np
from numpy.typing import NDArray

from qfleet.envs.interface import EnvIndices
from qfleet.envs.skirmish.combat import compute_distance
from qfleet.envs.skirmish.units import EAST, NO_ACTION, NO_OP, NORTH, SOUTH, STOP, WEST, RecordArray
from qfleet.envs.smac_scenarios import MAP_SIZE, UNTARGETED_ACTION_COUNT
from qfleet.system.jit import jit_compile

MIN_TARGET_RANGE = 2.0
"""Distance within which an agent can select a target, even if its attack range is shorter."""

FloatArray = NDArray[np.float32]
BoolArray = NDArray[np.bool_]


@jit_compile
def _write_action_mask(
    units: RecordArray, unit_types: RecordArray, n_allies: int, unit: np.void, mask: BoolArray
) -> None:
    """Set the available actions of the living ally `unit` in `mask`, which must be all false."""
    stats = unit_types[unit["type_index"]]
    # The client tests the adjacent cell and rounds toward zero, so south and west never leave the map.
    mask[STOP] = mask[SOUTH] = mask[WEST] = True
    mask[NORTH] = unit["y"] + 1 < MAP_SIZE
    mask[EAST] = unit["x"] + 1 < MAP_SIZE
    start, stop = (0, n_allies) if stats["is_healer"] else (n_allies, len(units))
    for index in range(start, stop):
        other = units[index]
        if other["is_alive"] and not (stats["is_healer"] and unit_types[other["type_index"]]["is_healer"]):
            is_in_range = compute_distance(unit, other) <= max(stats["attack_range"], MIN_TARGET_RANGE)
            mask[UNTARGETED_ACTION_COUNT + index - start] = is_in_range


@jit_compile
def _write_shield(unit: np.void, stats: np.void, features: FloatArray, offset: int) -> int:
    """Write the shield fraction at `offset` if the unit's type has a shield, and return the next offset."""
    if stats["max_shield"] == 0:
        return offset
    features[offset] = unit["shield"] / stats["max_shield"]
    return offset + 1


@jit_compile
def _write_agent_obs(
    units: RecordArray, unit_types: RecordArray, n_allies: int, agent: int, mask: BoolArray, obs: FloatArray
) -> None:
    """Write the observation of the living ally `agent` to `obs`, which must be all zeros."""
    unit = units[agent]
    sight_range = unit_types[unit["type_index"]]["sight_range"]
    features_per_unit = 5 + (unit_types[0]["max_shield"] > 0) + len(unit_types)
    for move in range(4):
        obs[move] = mask[NORTH + move]
    offset = 4
    for obs_index in range(len(units)):
        index = (n_allies + obs_index) % len(units)  # An observation lists the enemies first.
        if index == agent:
            continue
        other = units[index]
        distance = compute_distance(unit, other)
        if other["is_alive"] and distance < sight_range:
            stats = unit_types[other["type_index"]]
            # As in the client, a medivac's flag for enemy j is whether it can heal ally j.
            obs[offset] = index < n_allies or mask[UNTARGETED_ACTION_COUNT + obs_index]
            obs[offset + 1] = distance / sight_range
            obs[offset + 2] = (other["x"] - unit["x"]) / sight_range
            obs[offset + 3] = (other["y"] - unit["y"]) / sight_range
            obs[offset + 4] = other["health"] / stats["max_health"]
            obs[_write_shield(other, stats, obs, offset + 5) + other["type_index"]] = 1
        offset += features_per_unit
    stats = unit_types[unit["type_index"]]
    obs[offset] = unit["health"] / stats["max_health"]
    offset = _write_shield(unit, stats, obs, offset + 1)
    obs[offset] = unit["x"] / MAP_SIZE
    obs[offset + 1] = unit["y"] / MAP_SIZE
    obs[offset + 2 + unit["type_index"]] = 1


@jit_compile
def _write_state(
    units: RecordArray, unit_types: RecordArray, n_allies: int, n_actions: int, state: FloatArray
) -> None:
    """Write the global state of one battle to `state`, which must be all zeros."""
    features_per_enemy = 3 + (unit_types[0]["max_shield"] > 0) + len(unit_types)
    offset = 0
    for index in range(len(units)):
        unit, is_ally = units[index], int(index < n_allies)
        if unit["is_alive"]:
            stats = unit_types[unit["type_index"]]
            state[offset] = unit["health"] / stats["max_health"]
            if is_ally:
                cooldown_or_energy = unit["energy"] if stats["is_healer"] else max(unit["cooldown"], 0.0)
                state[offset + 1] = cooldown_or_energy / stats["cooldown_scale"]
            state[offset + is_ally + 1] = (unit["x"] - MAP_SIZE / 2) / MAP_SIZE
            state[offset + is_ally + 2] = (unit["y"] - MAP_SIZE / 2) / MAP_SIZE
            state[_write_shield(unit, stats, state, offset + is_ally + 3) + unit["type_index"]] = 1
        offset += features_per_enemy + is_ally
    for agent in range(n_allies):
        if units[agent]["action"] != NO_ACTION:
            state[offset + agent * n_actions + units[agent]["action"]] = 1


@jit_compile
def write_observations(
    battles: RecordArray,
    unit_types: RecordArray,
    env_indices: EnvIndices,
    obs: FloatArray,
    state: FloatArray,
    available: BoolArray,
) -> None:
    """Write the rows `env_indices` of `obs`, `state` and `available` from `battles` [envs, units]."""
    _, n_allies, n_actions = available.shape
    for row in range(len(env_indices)):
        env_index = env_indices[row]
        units = battles[env_index]
        obs[env_index].fill(0)
        state[env_index].fill(0)
        available[env_index].fill(False)
        _write_state(units, unit_types, n_allies, n_actions, state[env_index])
        for agent in range(n_allies):
            mask = available[env_index, agent]
            if units[agent]["is_alive"]:
                _write_action_mask(units, unit_types, n_allies, units[agent], mask)
                _write_agent_obs(units, unit_types, n_allies, agent, mask, obs[env_index, agent])
            else:
                mask[NO_OP] = True
