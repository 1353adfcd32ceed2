"""Discovery of the runs under a directory, including those that a sweep has not started yet."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from posixpath import dirname, join

from pydantic import JsonValue, TypeAdapter, ValidationError

from qfleet.config.run_config import RunConfig
from qfleet.config.serialization import dump_config, load_values
from qfleet.core.errors import ConfigError, raise_as_config_error
from qfleet.runs.directory import MAX_JSON_BYTES, SUMMARY_FILE
from qfleet.system.storage import Storage

SWEEP_INDEX_FILE = "sweep.json"
RUN_MARKER_FILES = SUMMARY_FILE, SWEEP_INDEX_FILE
_SWEEP_INDEX_SCHEMA = TypeAdapter(dict[str, dict[str, JsonValue]])


def write_sweep_index(storage: Storage, runs: Mapping[str, RunConfig]) -> None:
    """Write `sweep.json`, which maps the directory name of each of `runs` to its config."""
    configs = {name: dump_config(config) for name, config in runs.items()}
    storage.write_concurrent(SWEEP_INDEX_FILE, json.dumps(configs).encode())


def list_runs(storage: Storage, files: Sequence[str]) -> dict[str, dict[str, JsonValue] | None]:
    """Map the location of each run to None if it has started, and otherwise to its config values.

    `files` is the result of `storage.find_files(MARKER_FILES)`.
    """
    with raise_as_config_error(), ThreadPoolExecutor(8) as executor:
        index_files = [name for name in files if name.endswith(SWEEP_INDEX_FILE)]
        contents = list(executor.map(lambda name: storage.read(name, MAX_JSON_BYTES), index_files))
    runs: dict[str, dict[str, JsonValue] | None] = {}
    for name, data in zip(index_files, contents, strict=True):
        try:
            configs = _SWEEP_INDEX_SCHEMA.validate_json(data)
        except ValidationError:
            raise ConfigError(f"{storage.location}/{name} is not a valid sweep index.") from None
        runs |= {join(dirname(name), run): load_values(config) for run, config in configs.items()}
    runs |= {dirname(name): None for name in files if name.endswith(SUMMARY_FILE)}
    return {join(storage.location, name).rstrip("/"): config for name, config in runs.items()}
