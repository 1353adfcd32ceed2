"""Validation that a resume continues the same computation as the stored run."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from qfleet.config.run_config import RunConfig
from qfleet.config.serialization import parse_stored_config
from qfleet.core.errors import ConfigError
from qfleet.core.specs import EnvSpec
from qfleet.formats.manifest import Manifest

MUTABLE_ON_RESUME = (
    *("stop_at", "max_wall_s", "out", "runtime", "redis", "log_interval"),
    *("learner.device", "learner.threads", "learner.cache_bytes", "replay.shards", "replay.max_bytes"),
    *("actors.count", "actors.envs", "actors.max_lead", "env_args.step_delay", "env_args.strict_episodes"),
    *("actors.start_deadline_s", "actors.reset_deadline_s", "actors.step_deadline_s"),
    *("checkpoint.interval_s", "supervision.silence_s", "supervision.stall_s"),
    *("wandb.project", "wandb.entity"),
)
"""The config keys that a resume may change."""


def _iter_differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name in {**old, **new}:
        key, old_value, new_value = f"{prefix}{name}", old.get(name), new.get(name)
        if isinstance(old_value, Mapping) and isinstance(new_value, Mapping):
            yield from _iter_differences(old_value, new_value, f"{key}.")
        elif old_value != new_value and key not in MUTABLE_ON_RESUME:
            yield f"{key} from {old_value} to {new_value}"


def validate_config_unchanged(old: RunConfig, new: RunConfig) -> None:
    """Raise ConfigError if `new` differs from `old` in a key outside `MUTABLE_ON_RESUME`."""
    if changes := list(_iter_differences(old.get_redacted_values(), new.get_redacted_values())):
        hint = "To train for longer, set stop_at." if old.steps != new.steps else ""
        raise ConfigError(
            f"A resume cannot change what the run computes: {', '.join(changes)}. "
            + (hint or "To start a new run from these weights, use start_from=RUN.")
        )


def validate_resume(manifest: Manifest, config: RunConfig, env_spec: EnvSpec) -> None:
    """Raise ConfigError unless a run with `config` and `env_spec` can resume from `manifest`.

    This also detects an edit of `config.yaml`, or of the environment's code that changes its spec.
    """
    stored_config, counters = parse_stored_config(manifest.config), manifest.state.counters
    validate_config_unchanged(stored_config, config)
    if config.learner.agent != "entity":
        env_spec = replace(env_spec, entities=manifest.spec.entities)
    if changes := list(_iter_differences(asdict(manifest.spec), asdict(env_spec))):
        raise ConfigError(f"{config.env} has changed since the checkpoint: {', '.join(changes)}.")
    buffer_ids = manifest.state.trainer.scheduler.buffer_ids
    slot_count, stored_count = len(buffer_ids), sum(map(bool, buffer_ids))
    expected_slot_count = min(counters.episodes, config.replay.capacity)
    min_stored_count = min(counters.episodes, config.learner.batch_size)
    if slot_count != expected_slot_count or stored_count < min_stored_count:
        raise ConfigError(
            f"The replay buffer of {manifest.name} has {stored_count:,} episodes in {slot_count:,} slots; "
            f"expected at least {min_stored_count:,} episodes in {expected_slot_count:,} slots."
        )
    validate_stop_at(stored_config, config, counters.env_steps)


def validate_stop_at(old: RunConfig, new: RunConfig, checkpoint_env_steps: int) -> None:
    """Raise ConfigError if `new` moves the end of the run back to a step that the checkpoint has passed."""
    if new.last_step < old.last_step and new.last_step <= checkpoint_env_steps:
        raise ConfigError(
            f"stop_at should be greater than the {checkpoint_env_steps:,} steps of the latest checkpoint, "
            f"but is {new.last_step:,}."
        )
