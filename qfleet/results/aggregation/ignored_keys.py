"""The keys that the user excludes from the comparison of runs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from qfleet.core.errors import ConfigError
from qfleet.core.settings import format_suggestion
from qfleet.results.aggregation.labels import shorten_key
from qfleet.results.loading.provenance import Fingerprints
from qfleet.results.loading.run import RunRecord, RunSettings

_IDENTITY_KEYS = {"env", "algo", "name", "env_args.map_name", "env_args.key"}
_BUDGET_KEYS = {"steps", "stop_at", "t_max"}


def resolve_ignored_keys(
    names: Iterable[str],
    settings_by_run: Mapping[RunRecord, RunSettings],
    fingerprints: Mapping[RunRecord, Fingerprints],
    has_fixed_step: bool,
) -> set[str]:
    """Return the dotted keys for `names`: each a key, a section, or a key as a label abbreviates it."""
    known_keys = {
        key for settings in settings_by_run.values() for key in (*settings.values, *settings.recorded_keys)
    }
    known_keys |= {component.key for components in fingerprints.values() for component in components}
    ignored_keys: set[str] = set()
    for name in names:
        if name in _IDENTITY_KEYS:
            raise ConfigError(f"The key '{name}' cannot be ignored: it identifies the task or the algorithm.")
        if name in _BUDGET_KEYS and not has_fixed_step:
            raise ConfigError(
                f"The key '{name}' is the step budget. Use --at-step to score all runs at one step."
            )
        keys = {
            key for key in known_keys for form in (key, shorten_key(key)) if f"{form}.".startswith(f"{name}.")
        }
        if not keys:
            suggestion = format_suggestion(name, sorted(known_keys - _IDENTITY_KEYS))
            raise ConfigError(f"The key '{name}' cannot be ignored: no run has it. {suggestion}")
        ignored_keys |= {name} if name in known_keys else keys
    return ignored_keys


def remove_keys(settings: RunSettings, keys: set[str]) -> RunSettings:
    """Return `settings` with `keys` moved from its `values` to its `masked_values`."""
    return replace(
        settings,
        values={key: value for key, value in settings.values.items() if key not in keys},
        masked_values={key: settings.values[key] for key in keys & settings.values.keys()}
        | settings.masked_values,
    )
