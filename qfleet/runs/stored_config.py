"""Comparison of a command's config with the run that its `out` already contains."""

from qfleet.config.compose import apply_changes, compose_config, split_stored_settings
from qfleet.config.parsing import merge_sources, parse_config_file
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError
from qfleet.envs.registry import CUSTOM_FAMILIES
from qfleet.runs.directory import CONFIG_FILE, RunDirectory

_FORMAT_1_MPE2_KEYS = "steps", "learner.gamma", "learner.sync_updates"
"""The keys for which `pettingzoo/mpe2.*` had its own defaults in format 1."""


def inherit_stored_defaults(config: RunConfig) -> RunConfig:
    """Return `config` with the defaults of the format-1 run in `out`, where they have changed since."""
    env_config = config.env_config
    if env_config.family_name not in CUSTOM_FAMILIES:
        return config
    if not (run_directory := RunDirectory(config.out)).find_run_file():
        return config
    if (stored_config := load_stored_config(run_directory)).explicit_keys is not None:
        return config
    env_args = env_config.args | env_config.family.upgrade_args(env_config.scenario, env_config.args)
    keys = set(merge_sources([{"env_args": env_args}]))
    keys.add("learner.episodes_per_update")
    if config.env.startswith("pettingzoo/mpe2."):
        keys.update(_FORMAT_1_MPE2_KEYS)
    keys -= config.explicit_keys or set()
    stored_defaults = {
        key: value for key, value in merge_sources([stored_config.model_dump()]).items() if key in keys
    }
    return apply_changes(config, stored_defaults).with_explicit_keys(None)


def is_finished(config: RunConfig) -> bool:
    """Return whether the run in `out` has finished. Raises ConfigError if `config` cannot resume it."""
    from qfleet.runs.resume import validate_config_unchanged, validate_stop_at

    if not (run_directory := RunDirectory(config.out)).find_run_file():
        return False
    validate_config_unchanged(stored_config := load_stored_config(run_directory), config)
    try:
        summary = run_directory.read_summary()
    except ConfigError:  # The resume checks the checkpoint itself.
        return False
    validate_stop_at(stored_config, config, summary.get("checkpoint_env_steps") or 0)
    return (summary.get("status"), summary.get("stop_at")) == ("finished", config.last_step)


def load_stored_config(run_directory: RunDirectory) -> RunConfig:
    """Return the config of the run in `run_directory`, migrated to the current format."""
    stored_values = parse_config_file(run_directory.read_config(), f"{run_directory.location}/{CONFIG_FILE}")
    values, explicit_keys = split_stored_settings(stored_values)
    return compose_config([values]).with_explicit_keys(explicit_keys)
