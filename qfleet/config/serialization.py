"""The stored form of a run's config, in `config.yaml` and in checkpoint manifests, and its migration."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from qfleet.config.parsing import MAX_CONFIG_BYTES
from qfleet.config.run_config import RunConfig
from qfleet.core.arguments import decode_json_value, encode_json_value
from qfleet.core.errors import ConfigError
from qfleet.core.settings import PositiveCount, Settings
from qfleet.envs.registry import FAMILIES, get_family

FORMAT = 2
"""The format of run directories that this version writes."""

_FORMAT_1_MODULES = {
    f"qfleet.learner.{name}": f"qfleet.learner.networks.{name}"
    for name in ("agent", "entity_agent", "mixers")
}
"""The current location of each module that a format-1 `learner.agent` or `learner.mixer` can name."""


class ConfigMetadata(Settings):
    """The keys of a stored config that are not settings."""

    format: PositiveCount = 1
    explicit_keys: list[str] | None = None
    """The keys that the user set. None if that is unknown, as for a run that started in format 1."""


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes strings that start like numbers, since parsers disagree on `1e3` and `08`."""


_Dumper.add_implicit_resolver("!number", re.compile(""), list("-+.0123456789"))


def dump_config(config: RunConfig) -> dict[str, Any]:
    """Return `config` as JSON values without credentials, for a manifest or a sweep's list of runs."""
    values: dict[str, Any] = encode_json_value(config.get_redacted_values())
    return values | {"format": FORMAT}


def get_metadata(config: RunConfig) -> dict[str, Any]:
    """Return the values of the ConfigMetadata of `config`."""
    keys = config.explicit_keys
    return ConfigMetadata(format=FORMAT, explicit_keys=None if keys is None else sorted(keys)).model_dump()


def encode_config(config: RunConfig) -> bytes:
    """Return the contents of `config.yaml`. It is ASCII, so no reader can normalize its characters."""
    values = config.get_stored_values() | get_metadata(config)
    for flow_style in False, True:
        data = yaml.dump(values, None, _Dumper, sort_keys=False, default_flow_style=flow_style).encode()
        if len(data) <= MAX_CONFIG_BYTES:
            return data
    raise ConfigError(f"The settings take {len(data):,} bytes, and the limit is {MAX_CONFIG_BYTES:,}.")


def upgrade_values(stored_values: Mapping[str, Any]) -> tuple[dict[str, Any], ConfigMetadata]:
    """Split a nested stored config into its settings, migrated to the current format, and its metadata."""
    values = dict(stored_values)
    metadata = ConfigMetadata.parse(
        {key: values.pop(key) for key in ConfigMetadata.model_fields if key in values}
    )
    if metadata.format > FORMAT:
        raise ConfigError(
            f"The config has format {metadata.format}, and this qfleet reads up to {FORMAT}. Upgrade qfleet."
        )
    return (_upgrade_format_1(values) if metadata.format == 1 else values), metadata


def _upgrade_format_1(values: dict[str, Any]) -> dict[str, Any]:
    family_name, _, scenario = str(values.get("env")).partition("/")
    args = values.get("env_args") or {}
    if family_name in FAMILIES and isinstance(args, Mapping):
        upgraded_args = get_family(family_name).upgrade_args(scenario, args)
        # `RunConfig.model_dump()` has no `format` either, but it has every key that the migration adds.
        if upgraded_args.keys() - args.keys():
            values["env_args"] = upgraded_args
    if isinstance(learner := values.get("learner"), Mapping):
        for key in "agent", "mixer":
            module, _, name = str(learner.get(key)).partition(":")
            if module in _FORMAT_1_MODULES:
                values["learner"] = {**values["learner"], key: f"{_FORMAT_1_MODULES[module]}:{name}"}
    return values


def load_values(json_values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested settings in a result of `dump_config`, of any format."""
    return upgrade_values(decode_json_value(json_values))[0]


def parse_stored_config(json_values: Mapping[str, Any]) -> RunConfig:
    """Return the config in a result of `dump_config`, of any format."""
    return RunConfig.parse(load_values(json_values))
