"""The report's output directory."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from qfleet.core.errors import ConfigError, raise_as_config_error
from qfleet.runs.directory import MAX_JSON_BYTES, RunDirectory
from qfleet.system.storage import LocalStorage, MissingFileError

INDEX_FILE = ".qfleet-report.json"
_INDEX_ADAPTER = TypeAdapter(list[Annotated[str, Field(pattern=r"^[\w-]+\.\w+$")]])


class ReportDirectory:
    """A local or S3 directory in which INDEX_FILE lists the report's files. No other file is modified."""

    def __init__(self, location: str | Path) -> None:
        self._storage = RunDirectory(location).storage
        self.location = self._storage.location
        if isinstance(self._storage, LocalStorage) and self._storage.path.is_file():
            raise ConfigError(f"{self.location} is a file. Specify a directory for the report with --out.")
        self._previous_names: set[str] = set()
        with raise_as_config_error(), suppress(MissingFileError, ValidationError):
            self._previous_names = set(
                _INDEX_ADAPTER.validate_json(self._storage.read(INDEX_FILE, MAX_JSON_BYTES))
            )

    def replace_files(self, files: Mapping[str, bytes]) -> None:
        """Replace the previous report with `files`. Raises ConfigError on a name collision."""
        with raise_as_config_error():
            new_names = sorted(files.keys() - self._previous_names)
            if conflicting_name := next(filter(self._storage.exists, new_names), None):
                raise ConfigError(
                    f"{self.location}/{conflicting_name} is not from a report, and would be overwritten. "
                    "Move it, or specify another directory with --out."
                )
            for name in self._previous_names - files.keys():
                self._storage.delete(name)
            self._storage.write(INDEX_FILE, [_INDEX_ADAPTER.dump_json(sorted(files))], is_durable=False)
            for name, data in files.items():
                self._storage.write(name, [data], is_durable=False)
