"""Translation of PyMARL's `env` and `env_args` to qfleet's names, so that equal tasks are grouped."""

from contextlib import suppress
from typing import Any

from qfleet.config.parsing import FlatConfig
from qfleet.core.errors import ConfigError
from qfleet.envs.registry import resolve_env
from qfleet.envs.smac_scenarios import RACES

_FAMILIES = {"sc2": "smac", "sc2wrapped": "smacv2", "sc2v2": "smacv2", "sc2_v2": "smacv2", "gfootball": "grf"}
_GRF_KEY_MAP = {"num_agents": "agents", "time_limit": "episode_limit"}
_KEY_PREFIX = "env_args."
_IGNORED_ARGS = {
    *("map_name", "key", "seed", "debug", "replay_dir", "replay_prefix", "window_size_x", "window_size_y"),
    *("render", "render_mode", "logdir", "log_dir", "dump_frequency", "write_video"),
    *("write_goal_dumps", "write_full_episode_dumps", "gpu_id", "use_cuda"),
}
_FIXED_ARGS = {"representation": "simple115", "rewards": "scoring,checkpoints"}
"""Values that qfleet always uses, and therefore has no key for."""


def flatten_values(values: dict[str, Any], prefix: str = "") -> FlatConfig:
    """Return `values` under dotted keys. Unlike in a qfleet config, any key is valid and keeps its case."""
    flat_values: FlatConfig = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        flat_values |= flatten_values(value, f"{key}.") if isinstance(value, dict) and value else {key: value}
    return flat_values


def _get_default_capabilities(race: str) -> FlatConfig:
    """Return SMACv2's `capability_config` for `race`, without the team sizes."""
    return {
        "team_gen.dist_type": "weighted_teams",
        "team_gen.observe": True,
        "team_gen.shares": {unit.name: unit.weight for unit in RACES[race]},
        "team_gen.exception_unit_types": [unit.name for unit in RACES[race] if unit.is_exception],
        "start_positions.dist_type": "surrounded_and_reflect",
        "start_positions.p": 0.5,
        "start_positions.map_x": 32,
        "start_positions.map_y": 32,
    }


def _parse_capabilities(race: str, capabilities: dict[str, Any]) -> tuple[str, FlatConfig]:
    """Return the SMACv2 scenario's name, and the `capabilities` that differ from the benchmark's."""
    values = flatten_values(capabilities)
    ally_count = values.pop("n_units", None)
    scenario = f"{race}_{ally_count}_vs_{values.pop('n_enemies', ally_count)}"
    unit_types, weights = values.pop("team_gen.unit_types", None), values.pop("team_gen.weights", None)
    if isinstance(unit_types, list) and isinstance(weights, list):
        values["team_gen.shares"] = dict(zip(map(str, unit_types), weights, strict=True))
    defaults = _get_default_capabilities(race)
    return scenario, {key: value for key, value in values.items() if value != defaults.get(key)}


def translate_env(env: str, env_args: dict[str, Any]) -> tuple[str, FlatConfig, FlatConfig]:
    """Return qfleet's name for PyMARL's `env`, its `env_args.*` values, and qfleet's defaults for them."""
    scenario = str(env_args.get("map_name") or env_args.get("key") or env)
    args = {key: value for key, value in env_args.items() if key not in _IGNORED_ARGS}
    if env == "sc2v2" and "capability_config" not in args:
        args = {}  # EPyMARL's wrapper reads every argument from the scenario's YAML file.
    if family := _FAMILIES.get(env):
        key_map = _GRF_KEY_MAP if family == "grf" else {}
        native_args = {key_map.get(key, key): value for key, value in args.items()}
        name, race = scenario, scenario.removeprefix("10gen_")
        if race in RACES and isinstance(capabilities := native_args.pop("capability_config", None), dict):
            name, overrides = _parse_capabilities(race, capabilities)
            native_args |= overrides
        with suppress(ConfigError):
            env_config = resolve_env(f"{family}/{name}", {})
            # An option that qfleet does not support has no effect while it is disabled.
            native_args = {
                key: value
                for key, value in native_args.items()
                if key in env_config.args or (value and value != _FIXED_ARGS.get(key))
            }
            return (
                env_config.name,
                flatten_values(env_config.args | native_args, _KEY_PREFIX),
                flatten_values(env_config.args, _KEY_PREFIX),
            )
    return f"pymarl/{env}" + f":{scenario}" * (scenario != env), flatten_values(args, _KEY_PREFIX), {}
