"""Parsing of a sweep file, and expansion of its grid into validated run configs."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

from qfleet.config.compose import get_runs_directory
from qfleet.config.overrides import compose_with_overrides
from qfleet.config.parsing import FlatConfig, Source, merge_sources, parse_yaml_file
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError
from qfleet.core.redaction import redact_values
from qfleet.core.settings import format_suggestion
from qfleet.runs.directory import RunDirectory
from qfleet.runs.stored_config import inherit_stored_defaults
from qfleet.runs.user_code import resolve_user_code
from qfleet.sweeps.config import SweepConfig
from qfleet.sweeps.snapshots import load_snapshots
from qfleet.system.code_snapshot import CodeSnapshot

MAX_RUNS = 10_000
DEFAULTS_ENV_VAR = "QFLEET_SWEEP"
"""The environment variable in which a cluster sets its defaults for `sweep.*`, as a YAML mapping."""
MAX_READER_THREADS = 16
"""The number of run directories that are read concurrently. They may be on S3."""

_SECTIONS = "base", "grid", "sweep"
_MAX_NAME_BYTES = 160


@dataclass(frozen=True)
class Sweep:
    """A validated sweep: its directory, its `sweep.*` settings and its runs."""

    location: str
    config: SweepConfig
    runs: dict[str, RunConfig]
    """By run name, which is the name of the run's directory, in grid order."""
    code_snapshots: dict[str, CodeSnapshot]
    """By run name: the user modules as they were when the sweep first needed them."""


def _split_sections(values: FlatConfig, default_section: str | None, origin: str) -> dict[str, FlatConfig]:
    """Group `values` by section. A key without one goes to `default_section`, or is an error without it."""
    sections: dict[str, FlatConfig] = {name: {} for name in _SECTIONS}
    for key, value in values.items():
        section, _, subkey = key.partition(".")
        if section in _SECTIONS and subkey:
            sections[section][subkey] = value
        elif section in _SECTIONS:
            if value is not None:
                raise ConfigError(f"{origin}: '{section}' must be a mapping of 'key: value' lines.")
        elif default_section or key == "out":
            sections[default_section or "base"][key] = value
        elif section in RunConfig.model_fields:
            raise ConfigError(f"{origin}: in a sweep file, '{key}' belongs under 'base' or 'grid'.")
        else:
            raise ConfigError(
                f"{origin}: unknown section '{section}'. {format_suggestion(section, _SECTIONS)}"
            )
    return sections


def _parse_axis(name: str, values: object, origin: str) -> list[FlatConfig]:
    """Return the settings at each value of `grid.NAME`.

    If `name` is not a config section, it is only a label, and each mapping has settings that vary together.
    """
    if not isinstance(values, list) or not values:
        raise ConfigError(f"{origin}: 'grid.{name}' must be a non-empty list of values, such as [0, 1, 2].")
    is_section = "_args" in name or any(key.startswith(f"{name}.") for key in RunConfig.list_dotted_keys())
    return [
        merge_sources([value if isinstance(value, Mapping) and not is_section else {name: value}])
        for value in values
    ]


def _validate_axes(axes: Mapping[str, list[FlatConfig]], origin: str) -> None:
    """Raise ConfigError if the grid is too large, two axes set one key, or a key cannot vary."""
    if (run_count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise ConfigError(f"{origin} has {run_count:,} runs, and the limit is {MAX_RUNS:,}.")
    axis_by_key: dict[str, str] = {}
    for name, axis in axes.items():
        for key in {key for settings in axis for key in settings}:
            if axis_by_key.setdefault(key, name) != name:
                raise ConfigError(f"{origin}: both 'grid.{axis_by_key[key]}' and 'grid.{name}' set '{key}'.")
    if fixed_keys := axis_by_key.keys() & {"out", "redis"}:
        raise ConfigError(f"{origin}: '{fixed_keys.pop()}' cannot vary between runs. Set it under 'base'.")


def _format_settings(settings: Mapping[str, Any]) -> str:
    pairs = (
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    )
    return ",".join(pairs) or "run"


def _make_run_name(config: RunConfig, keys: Iterable[str]) -> str:
    """Return the name of the run's directory, from its values of the varied `keys`.

    The values are the validated ones, in a fixed order, so the name does not depend on the file's spelling.
    If sanitizing, redacting or truncating the name could make it ambiguous, a hash is appended.
    """
    values: Any = config.get_stored_values()
    sort_ranks = {"env": 0, "algo": 1, "seed": 3}
    settings = {
        key: reduce(lambda section, subkey: section.get(subkey), key.split("."), values)
        for key in sorted(keys, key=lambda key: (sort_ranks.get(key, 2), key))
    }
    text = _format_settings(settings)
    name = re.sub(r"[^\w=,.+-]", "-", _format_settings(redact_values(settings)), flags=re.ASCII)
    if name == text.replace("/", "-", int("env" in settings)) and len(name) <= _MAX_NAME_BYTES:
        return name
    return f"{name[:_MAX_NAME_BYTES]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def read_sweep(file: str | Path, sources: Iterable[Source], trust_code: bool = False) -> Sweep:
    """Read the sweep in `file`. A setting in `sources` overrides the file, including its grid.

    `trust_code` allows a stored code snapshot from another user or machine to execute. Raise ConfigError if
    the file or any run's config is invalid.
    """
    origin = str(file)
    from_file = _split_sections(merge_sources([Path(file)]), None, origin)
    overrides = _split_sections(merge_sources(sources), "base", "The overrides")
    if not (from_file["base"] or from_file["grid"]):
        raise ConfigError(f"{origin} contains no setting under 'base' or 'grid'.")
    defaults = parse_yaml_file(os.environ.get(DEFAULTS_ENV_VAR, "").encode(), DEFAULTS_ENV_VAR)
    sweep_config = SweepConfig.parse(defaults | from_file["sweep"] | overrides["sweep"], "sweep.")
    grid = from_file["grid"] | overrides["grid"]
    axes = {name: _parse_axis(name, values, origin) for name, values in grid.items()}
    _validate_axes(axes, origin)
    out: Any = (from_file["base"] | overrides["base"]).get("out")
    location = RunDirectory(out or f"{get_runs_directory()}/{Path(file).stem}").location
    runs: dict[str, RunConfig] = {}
    for axis_values in product(*axes.values()):
        settings = merge_sources(axis_values)
        try:
            run = compose_with_overrides([from_file["base"], settings, overrides["base"], {"out": location}])
        except ConfigError as error:
            label = " ".join(f"{key}={value}" for key, value in redact_values(settings).items())
            raise ConfigError(f"{origin}{label and f', the run with {label}'}: {error}") from None
        name = _make_run_name(run, settings)
        runs.setdefault(name, run.model_copy(update={"out": f"{location}/{name}"}))
    snapshots = load_snapshots(RunDirectory(location).storage, runs, trust_code)
    with ThreadPoolExecutor(MAX_READER_THREADS) as readers:
        resumable_runs = list(readers.map(inherit_stored_defaults, runs.values()))
    runs = {
        name: resolve_user_code(run, snapshots[name])[0]
        for name, run in zip(runs, resumable_runs, strict=True)
    }
    return Sweep(location, sweep_config, runs, snapshots)
