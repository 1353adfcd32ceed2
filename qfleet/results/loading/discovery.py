"""Discovery and loading of the runs under the directories that the user specifies."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from pathlib import Path
from posixpath import basename, dirname, join

import pandas as pd

from qfleet.core.errors import ConfigError, CorruptDataError, raise_as_config_error
from qfleet.results.loading import native, sacred
from qfleet.results.loading.run import RunRecord, format_error
from qfleet.runs.directory import METRICS_FILE, RunDirectory
from qfleet.runs.discovery import RUN_MARKER_FILES, list_runs
from qfleet.system.storage import Storage, UnreadableError, open_storage

_RESULT_FILES = METRICS_FILE, *sacred.FILE_NAMES
_READER_THREAD_COUNT = 4


def _create_readers(directory: str | Path, metrics: Collection[str]) -> dict[str, Callable[[], RunRecord]]:
    """Map the location of each run under `directory` to a function that reads that run."""

    def read_native_run(location: str) -> RunRecord:
        return native.read_run(open_storage(location), metrics)

    def read_sacred_run(location: str) -> RunRecord:
        return sacred.read_run(open_storage(location))

    storage, file_names_by_location = RunDirectory(directory).storage, defaultdict(set)
    paths = storage.find_files([*_RESULT_FILES, *RUN_MARKER_FILES])
    for path in paths:
        file_names_by_location[join(storage.location, dirname(path)).rstrip("/")].add(basename(path))
    readers: dict[str, Callable[[], RunRecord]] = {
        location: partial(read_native_run, location)
        if config is None
        else partial(native.create_queued_run, location, config)
        for location, config in list_runs(storage, paths).items()
    }
    for location, file_names in file_names_by_location.items():
        if METRICS_FILE in file_names:
            readers[location] = partial(read_native_run, location)
        elif sacred.is_run(location, file_names):
            readers[location] = partial(read_sacred_run, location)
    if not readers:
        raise ConfigError(f"No qfleet or sacred run was found under {storage.location}.")
    return readers


def _assign_names(runs: list[RunRecord]) -> None:
    """Name each run by its path below the runs' common parent, and redact its name and reason."""
    parts_by_depth = zip(*(run.location.split("/")[:-1] for run in runs), strict=False)
    prefix = "".join(
        f"{parts[0]}/" for parts in takewhile(lambda parts: len(set(parts)) == 1, parts_by_depth)
    )
    for run in runs:
        run.name = run.location if prefix in ("/", "s3://") else run.location.removeprefix(prefix)
        run.name, run.reason = run.redact_text(run.name), run.redact_text(run.reason)


def load_runs(directories: Iterable[str | Path], metrics: Collection[str]) -> list[RunRecord]:
    """Return the runs under `directories`, sorted by location. A run with several paths is returned once.

    For a qfleet run, only the columns in `metrics` are read.
    """
    readers: dict[str, Callable[[], RunRecord]] = {}
    with raise_as_config_error(), ThreadPoolExecutor(_READER_THREAD_COUNT) as pool:
        for directory in directories:
            for location, reader in _create_readers(directory, metrics).items():
                readers.setdefault(location if "://" in location else os.path.realpath(location), reader)
        runs = sorted(pool.map(lambda reader: reader(), readers.values()), key=lambda run: run.location)
    _assign_names(runs)
    return runs


def _is_sacred_run(storage: Storage) -> bool:
    return sacred.is_run(storage.location, set(filter(storage.exists, _RESULT_FILES)))


def read_all_metrics(location: str | Path) -> pd.DataFrame:
    """Return all metrics of the qfleet or sacred run at `location`. Raises ConfigError."""
    directory = RunDirectory(location)
    with raise_as_config_error():
        is_native = directory.find_run_file() is not None
        if not is_native and not _is_sacred_run(directory.storage):
            raise ConfigError(f"{directory.location} is not the directory of a single qfleet or sacred run.")
        try:
            return (native.read_metrics if is_native else sacred.read_metrics)(directory.storage)
        except (CorruptDataError, UnreadableError, ValueError) as error:
            raise ConfigError(
                f"The metrics in {directory.location} cannot be read: {format_error(error)}."
            ) from None
