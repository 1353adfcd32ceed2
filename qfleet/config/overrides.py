"""Composition of sources that include a resolved config, such as a run's `config.yaml`.

A resolved config contains the defaults that its `env`, `algo`, `preset` and `seed` selected. They are not the
user's settings, so they are recomputed when one of those keys is overridden.
"""

from collections.abc import Iterable
from contextlib import suppress

from qfleet.config.compose import compose_config, get_default_algo, split_stored_settings
from qfleet.config.parsing import FlatConfig, Source, merge_sources
from qfleet.config.run_config import RunConfig
from qfleet.config.serialization import ConfigMetadata, get_metadata
from qfleet.core.errors import ConfigError
from qfleet.core.redaction import redact_values
from qfleet.learner.config import BUILT_IN_COMPONENTS

_SELECTOR_KEYS = "env", "algo", "preset", "seed"
_RESOLVED_CONFIG_KEYS = {
    *_SELECTOR_KEYS,
    *("stop_at", "max_wall_s", "start_from", "log_interval", "supervision.stall_s"),
    *("learner.sync_updates", "learner.qtran.taken_weight", "learner.diagnostics.qplex_weights"),
}
"""A format-1 config has no `format` key. It is detected by these keys: no handwritten file has them all."""
_MISSING = object()


def read_sources(sources: Iterable[Source | RunConfig]) -> list[FlatConfig]:
    """Return the values of each source under dotted keys."""
    return [
        merge_sources(
            [source.model_dump() | get_metadata(source) if isinstance(source, RunConfig) else source]
        )
        for source in sources
    ]


def compose_with_overrides(layers: list[FlatConfig]) -> RunConfig:
    """Return the config composed from the user's settings in `layers`. Later layers override earlier ones.

    Raises ConfigError with the conflicting keys if it is ambiguous which stored values the user set.
    """
    user_layers: list[FlatConfig] = []
    all_explicit_layers: list[FlatConfig] = []  # Every value of unknown origin counts as the user's.
    layers_with_stop_at: list[FlatConfig] = []
    for index, layer in enumerate(layers):
        if not (layer.keys() >= _RESOLVED_CONFIG_KEYS or layer.keys() >= ConfigMetadata.model_fields.keys()):
            user_layers.append(layer)
            all_explicit_layers.append(layer)
            continue
        values, explicit_keys = split_stored_settings(layer)
        overrides = merge_sources(layers[index + 1 :])
        user_layers.append(_select_user_settings(values, explicit_keys, overrides))
        all_explicit_layers.append(values if explicit_keys is None else user_layers[-1])
        if values.get("stop_at") is not None and "steps" in overrides and "stop_at" not in overrides:
            layers_with_stop_at.append(values)
    config = compose_config(user_layers)
    for values in layers_with_stop_at:
        if config.steps != values.get("steps"):
            raise ConfigError(
                f"steps={config.steps} conflicts with stop_at={values['stop_at']} in the stored config, "
                "which would end the run. Give stop_at too; stop_at=null stops at steps."
            )
    if all_explicit_layers != user_layers:
        _check_unambiguous(config, compose_config(all_explicit_layers))
    return config


def _flatten_config(config: RunConfig) -> FlatConfig:
    return merge_sources([config.model_dump()])


def _select_user_settings(
    values: FlatConfig, explicit_keys: list[str] | None, overrides: FlatConfig
) -> FlatConfig:
    """Return the entries of the resolved config `values` that are explicit or differ from their defaults."""
    explicit = set(explicit_keys or ())

    def select_entries(candidates: FlatConfig, defaults: FlatConfig) -> FlatConfig:
        return {
            key: value
            for key, value in candidates.items()
            if key in explicit or value != defaults.get(key, _MISSING)
        }

    selectors = {key: values[key] for key in _SELECTOR_KEYS if key in values}
    env_defaults: FlatConfig = {}
    with suppress(ConfigError):  # An environment with a required argument has no default config.
        env_defaults = _flatten_config(compose_config([selectors]))
    env_args = {key: value for key, value in values.items() if key.startswith("env_args.")}
    selectors |= select_entries(env_args, env_defaults)
    settings = select_entries(values, _flatten_config(compose_config([selectors]))) | selectors
    if (
        explicit_keys is not None
        and "algo" not in explicit
        and values.get("algo") == get_default_algo(values.get("preset"))
    ):
        del settings["algo"]
    # The defaults of a replaced component's arguments do not apply to its replacement.
    stale_prefixes = tuple(
        f"learner.{component}_args."
        for component in BUILT_IN_COMPONENTS
        if overrides.get(key := f"learner.{component}", values.get(key)) != values.get(key)
    )
    return {
        key: value for key, value in settings.items() if key in explicit or not key.startswith(stale_prefixes)
    }


def _check_unambiguous(config: RunConfig, all_explicit_config: RunConfig) -> None:
    """Raise ConfigError unless the result is the same when every stored value counts as the user's."""
    new_values, old_values = (
        redact_values(_flatten_config(variant)) for variant in (config, all_explicit_config)
    )
    conflicts = [
        f"{key} ({old_values.get(key)} stored, {new_values.get(key)} by default)"
        for key in old_values | new_values
        if old_values.get(key) != new_values.get(key)
    ]
    if conflicts:
        raise ConfigError(
            "The overrides change defaults that the stored config also holds, and it does not record which "
            f"of its values you set: {', '.join(conflicts)}. Give these keys too."
        )
