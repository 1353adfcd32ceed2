"""Composition of the user's settings and the defaults into a validated config."""

import os
import re
from collections.abc import Iterable
from datetime import datetime

from qfleet.config import presets
from qfleet.config.parsing import FlatConfig, Source, merge_sources, parse_config_file, unflatten
from qfleet.config.pymarl_keys import PYMARL_KEY_MAP
from qfleet.config.run_config import RunConfig
from qfleet.config.serialization import upgrade_values
from qfleet.core.errors import ConfigError
from qfleet.core.settings import Count, Settings, format_suggestion, resolve_choice
from qfleet.envs.registry import CUSTOM_FAMILIES, resolve_env
from qfleet.learner.registry import ALGORITHMS

DEFAULT_ENV = "skirmish/quickstart"
DEFAULT_ALGO = "aeqmix"
_CASE_INSENSITIVE_KEYS = (
    "runtime",
    "preset",
    *(f"learner.{name}" for name in ("optimiser", "bootstrap", "device", "precision")),
)
"""Keys whose value is a case-insensitive choice."""


class _Seed(Settings):
    seed: Count


def _validate_keys(settings: FlatConfig) -> FlatConfig:
    """Return `settings` without its empty sections. Raises ConfigError for an unknown key."""
    known_keys = RunConfig.list_dotted_keys()
    argument_sections = [key for key in known_keys if key.endswith("_args")]
    sections = {key.rpartition(".")[0] for key in known_keys if "." in key}.union(argument_sections)
    keys_by_last_name = {key.rpartition(".")[2]: key for key in known_keys}
    for key, value in settings.items():
        name = key.rpartition(".")[2].lstrip("-")
        if key in sections:
            if value is not None:
                raise ConfigError(f"'{key}' is a section. Set a key in it, as in {key}.KEY=VALUE.")
        elif key in known_keys or key.startswith(tuple(f"{section}." for section in argument_sections)):
            continue
        elif name in PYMARL_KEY_MAP:
            raise ConfigError(f"Unknown key '{key}'. PyMARL's '{name}' is '{PYMARL_KEY_MAP[name]}' here.")
        elif name in keys_by_last_name:
            raise ConfigError(f"Unknown key '{key}'. Did you mean '{keys_by_last_name[name]}'?")
        else:
            raise ConfigError(f"Unknown key '{key}'. {format_suggestion(key, known_keys)}")
    return {key: value for key, value in settings.items() if key not in sections}


def get_runs_directory() -> str:
    """Return the parent directory of the runs and sweeps that have no `out`."""
    return (os.environ.get("QFLEET_RUNS") or "runs").rstrip("/")


def get_default_algo(preset: object) -> str:
    """Return the algorithm that `preset` selects when `algo` is not set."""
    return "qmix" if preset == "classic" else DEFAULT_ALGO


def compose_config(sources: Iterable[Source]) -> RunConfig:
    """Return the validated config of `sources`, with the defaults that their env, algo and preset select."""
    settings = _validate_keys(merge_sources(sources))
    settings |= {
        key: settings[key].lower() for key in _CASE_INSENSITIVE_KEYS if isinstance(settings.get(key), str)
    }
    if "env_args.map_name" in settings and not str(settings.get("env")).lower().startswith(CUSTOM_FAMILIES):
        raise ConfigError("PyMARL's 'env_args.map_name' is part of 'env' here, as in env=smac/2s3z.")
    if empty_keys := [key for key in ("env", "algo") if settings.get(key, "") is None]:
        raise ConfigError(f"'{empty_keys[0]}' has no value. `qfleet list` shows the choices.")
    preset = settings.get("preset", "paper")
    algo = resolve_choice("algorithm", str(settings.get("algo", get_default_algo(preset))), ALGORITHMS)
    algorithm, env_args = ALGORITHMS[algo], unflatten(settings).get("env_args", {})
    env_config = resolve_env(str(settings.get("env", DEFAULT_ENV)), env_args)
    seed = _Seed.parse({"seed": settings.get("seed", 0)}).seed
    if default_env_args := presets.get_default_env_args(env_config, algorithm, seed):
        env_config = resolve_env(env_config.name, default_env_args | env_args)
    run_name = re.sub(r"[^\w.]+", "-", f"{env_config.name}-{algo}")
    default_out = f"{get_runs_directory()}/{run_name}-{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
    defaults = presets.get_defaults(env_config, algorithm, preset)
    if "learner.sync_episodes" in settings:
        defaults.pop("learner.sync_updates", None)
    values = unflatten({"out": default_out} | defaults | settings)
    config = RunConfig.parse(values | {"env": env_config.name, "env_args": env_config.args, "algo": algo})
    return config.with_explicit_keys(settings)


def split_stored_settings(stored_values: FlatConfig) -> tuple[FlatConfig, list[str] | None]:
    """Return the settings of a stored config, migrated to the current format, and its explicit keys."""
    values, metadata = upgrade_values(unflatten(stored_values))
    return merge_sources([values]), metadata.explicit_keys


def parse_stored_settings(data: bytes, origin: str) -> FlatConfig:
    """Return the settings in the contents of a run's `config.yaml`, migrated to the current format."""
    return split_stored_settings(parse_config_file(data, origin))[0]


def apply_changes(config: RunConfig, changes: FlatConfig) -> RunConfig:
    """Return `config` with the values in `changes` replaced. Other keys get no new defaults."""
    explicit_keys = None if config.explicit_keys is None else {*config.explicit_keys, *changes}
    return compose_config([config.model_dump(), changes]).with_explicit_keys(explicit_keys)
