"""The specs of SMAC's maps under the benchmark's settings, for machines without its client."""

from qfleet.core.specs import EnvSpec
from qfleet.envs.smac_scenarios import UNTARGETED_ACTION_COUNT, make_entity_layout

_MAP_PARAMETERS = {
    "3m": (3, 3, 60, 0, 0, 0),
    "8m": (8, 8, 120, 0, 0, 0),
    "25m": (25, 25, 150, 0, 0, 0),
    "5m_vs_6m": (5, 6, 70, 0, 0, 0),
    "8m_vs_9m": (8, 9, 120, 0, 0, 0),
    "10m_vs_11m": (10, 11, 150, 0, 0, 0),
    "27m_vs_30m": (27, 30, 180, 0, 0, 0),
    "MMM": (10, 10, 150, 0, 0, 3),
    "MMM2": (10, 12, 180, 0, 0, 3),
    "2s3z": (5, 5, 120, 1, 1, 2),
    "3s5z": (8, 8, 150, 1, 1, 2),
    "3s5z_vs_3s6z": (8, 9, 170, 1, 1, 2),
    "3s_vs_3z": (3, 3, 150, 1, 1, 0),
    "3s_vs_4z": (3, 4, 200, 1, 1, 0),
    "3s_vs_5z": (3, 5, 250, 1, 1, 0),
    "1c3s5z": (9, 9, 180, 1, 1, 3),
    "2m_vs_1z": (2, 1, 150, 0, 1, 0),
    "corridor": (6, 24, 400, 1, 0, 0),
    "6h_vs_8z": (6, 8, 150, 0, 1, 0),
    "2s_vs_1sc": (2, 1, 300, 1, 0, 0),
    "so_many_baneling": (7, 32, 100, 1, 0, 0),
    "bane_vs_bane": (24, 24, 200, 0, 0, 2),
    "2c_vs_64zg": (2, 64, 400, 1, 0, 0),
}
"""Each map's n_allies, n_enemies, episode_limit, ally_shield_bits, enemy_shield_bits and type_bits."""


def get_map_spec(name: str) -> EnvSpec:
    """Return the spec that the client reports for the map `name` under the benchmark's settings."""
    n_allies, n_enemies, episode_limit, ally_shield_bits, enemy_shield_bits, type_bits = _MAP_PARAMETERS[name]
    n_actions = UNTARGETED_ACTION_COUNT + n_enemies
    ally_size = 1 + ally_shield_bits + type_bits  # Health, shield and one-hot type.
    enemy_size = 1 + enemy_shield_bits + type_bits
    obs_size = 4 + n_enemies * (4 + enemy_size) + (n_allies - 1) * (4 + ally_size) + ally_size
    state_size = n_allies * (3 + ally_size + n_actions) + n_enemies * (2 + enemy_size)
    healer_feature = obs_size - 1 if name.startswith("MMM") else None
    entities = make_entity_layout(
        4, (n_enemies, 4 + enemy_size), (n_allies - 1, 4 + ally_size), UNTARGETED_ACTION_COUNT, healer_feature
    )
    return EnvSpec(n_allies, n_actions, obs_size, state_size, episode_limit, entities)
