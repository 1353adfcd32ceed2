"""The file names in a run directory, and read access to its config, summary and metrics."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from qfleet.config.parsing import MAX_CONFIG_BYTES
from qfleet.core.errors import ConfigError, CorruptDataError, raise_as_config_error
from qfleet.formats.checkpoint_files import CHECKPOINT_DIRECTORY
from qfleet.runs.chunked_file import read_chunked_file
from qfleet.runs.lease import describe_dead_holder
from qfleet.system.console import print_notice
from qfleet.system.storage import LocalStorage, MissingFileError, Storage, open_storage, validate_location

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
SUMMARY_FILE = "summary.json"
PROCESSES_FILE = "processes.json"
SCRAPE_TARGETS_FILE = "prometheus.json"
LOG_FILE = "log.txt"
WANDB_STATE_FILE = "wandb.json"
CODE_FILE = "code.zip"
EVALUATION_FILE = "evaluation.json"
TENSORBOARD_DIRECTORY = "tensorboard"
FINAL_WEIGHTS_FILE = f"{CHECKPOINT_DIRECTORY}/final.safetensors"
BEST_WEIGHTS_FILE = f"{CHECKPOINT_DIRECTORY}/best.safetensors"

MAX_LOG_BYTES = 4 * 2**30
"""Size limit of `metrics.jsonl` and of `log.txt`."""
MAX_JSON_BYTES = 64 * 2**20

Summary = dict[str, Any]


class ProcessInfo(NamedTuple):
    """An entry of `processes.json`, whose keys are these field names."""

    role: Literal["actor", "shard", "learner", "redis"]
    host: str
    pid: int


def hash_location(location: str) -> str:
    """Return a short id for the run or sweep at `location`, for use outside its directory."""
    return hashlib.sha256(location.encode()).hexdigest()[:16]


def read_metrics_bytes(storage: Storage) -> bytes:
    """Return the contents of a run's `metrics.jsonl`. Raises MissingFileError if the run has none."""
    return read_chunked_file(storage, METRICS_FILE, MAX_LOG_BYTES)


class RunDirectory:
    """A run directory at a local path or an S3 URL. It need not exist yet."""

    def __init__(self, location: str | Path) -> None:
        try:
            with raise_as_config_error():
                self.storage = open_storage(validate_location(str(location)), is_known_to_exist=False)
        except ValueError as error:
            raise ConfigError(f"'{location}': {error}") from None
        self.location = self.storage.location
        self.storage.on_outage = print_notice

    def find_run_file(self) -> str | None:
        """Return the name of a file that shows that the directory contains a run, or None."""
        with raise_as_config_error():
            suffixes = ".jsonl", ".safetensors", ".episodes"
            checkpoint_files = [
                name for name in self.storage.list_files(CHECKPOINT_DIRECTORY) if name.endswith(suffixes)
            ]
            return next(
                chain(
                    filter(self.storage.exists, (CONFIG_FILE, METRICS_FILE, SUMMARY_FILE)), checkpoint_files
                ),
                None,
            )

    def check_unused(self) -> None:
        """Raise ConfigError if the location is a file or already contains a run."""
        if isinstance(self.storage, LocalStorage) and self.storage.path.is_file():
            raise ConfigError(f"out={self.location} is a file, not a directory.")
        if run_file := self.find_run_file():
            raise ConfigError(
                f"{self.location} already contains a run ({run_file}). "
                "Set out= to another directory, or resume that run: qfleet resume RUN."
            )

    def read_config(self) -> bytes:
        """Return the contents of `config.yaml`. Raises ConfigError."""
        with raise_as_config_error():
            try:
                return self.storage.read(CONFIG_FILE, MAX_CONFIG_BYTES)
            except MissingFileError:
                raise ConfigError(f"{self.location} contains no run: it has no {CONFIG_FILE}.") from None

    def read_summary(self) -> Summary:
        """Parse `summary.json`. Raises ConfigError if it is missing or corrupt, or UnreadableError."""
        with self._raise_if_corrupt():
            summary: Summary = json.loads(self.storage.read(SUMMARY_FILE, MAX_JSON_BYTES))
            if "status" not in summary:
                raise ValueError(f"its {SUMMARY_FILE} has no status")
            return summary

    def get_status(self) -> Summary:
        """Return the summary with the live `processes`, whose list can be uploaded to S3 after the summary.

        A run whose driver was killed is `interrupted`, although its summary says `running`.
        """
        with raise_as_config_error():
            status: Summary = self.read_summary()
            if status["status"] == "running" and (
                reason := describe_dead_holder(self.storage, status.get("written_at", 0))
            ):
                # The driver may have exited normally since the first read.
                if (latest_summary := self.read_summary()) == status:
                    return status | {"status": "interrupted", "reason": reason, "processes": []}
                status = latest_summary
            status["processes"] = []
            with self._raise_if_corrupt(), suppress(MissingFileError):
                status["processes"] = json.loads(self.storage.read(PROCESSES_FILE, MAX_JSON_BYTES))
        return status

    def read_metrics(self) -> list[dict[str, float]]:
        """Return the rows of `metrics.jsonl`, without an incomplete last line."""
        return [json.loads(line) for line in read_metrics_bytes(self.storage).split(b"\n")[:-1]]

    @contextmanager
    def _raise_if_corrupt(self) -> Iterator[None]:
        """Convert an error in parsing a run file to ConfigError."""
        try:
            yield
        except (CorruptDataError, ValueError, TypeError) as error:
            raise ConfigError(f"{self.location} contains no run that can be read: {error}") from None
