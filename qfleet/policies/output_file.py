"""Output files of `eval`, `watch` and `export`, which never overwrite a file that qfleet did not write."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qfleet.config.run_config import RunConfig
from qfleet.core.arguments import encode_json_value
from qfleet.core.errors import ConfigError, raise_as_config_error
from qfleet.formats.weights import MAX_WEIGHTS_BYTES
from qfleet.system.storage import LocalStorage, Storage


class OutputFile:
    """A file to write later. The constructor validates the path, so that an error precedes the computation.

    If the file exists, `is_replaceable` receives its contents and returns whether it may be overwritten.
    """

    def __init__(self, storage: Storage, name: str, is_replaceable: Callable[[bytes], bool]) -> None:
        self._storage, self._name = storage, name
        self.location = f"{storage.location.rstrip('/')}/{name}"
        with raise_as_config_error():
            if storage.exists(name) and not is_replaceable(storage.read(name, MAX_WEIGHTS_BYTES)):
                raise ConfigError(
                    f"Refusing to overwrite {self.location}, which was modified or not written by qfleet. "
                    "Move it, or choose another output path."
                )
        if isinstance(storage, LocalStorage):
            path = storage.path / name
            if path.is_dir():
                raise ConfigError(f"{path} is a directory, not a file.")
            if parent_file := next((parent for parent in path.parents if parent.is_file()), None):
                raise ConfigError(f"{parent_file} is a file, not a directory.")

    def write(self, data: bytes) -> None:
        """Create or replace the file with `data`."""
        self._storage.write_concurrent(self._name, data)


def encode_env_args(config: RunConfig) -> Any:
    """Return `config.env_args` as strict JSON values, without credentials."""
    return encode_json_value(config.get_redacted_values()["env_args"])


def encode_json(values: dict[str, Any]) -> bytes:
    """Return `values` as indented JSON with a final newline."""
    return json.dumps(values, indent=2).encode() + b"\n"


def parse_json_object(data: bytes) -> dict[str, Any]:
    """Return the JSON object in `data`, or an empty dict if `data` is not a JSON object."""
    with suppress(ValueError):
        if isinstance(values := json.loads(data), dict):
            return values
    return {}
