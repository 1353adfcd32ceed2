"""Writing of metrics rows to `metrics.jsonl` and to TensorBoard event files."""

import json
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from qfleet.messaging.events import MetricsRow
from qfleet.runs.chunked_file import MAX_REUPLOAD_BYTES
from qfleet.runs.directory import METRICS_FILE, TENSORBOARD_DIRECTORY, read_metrics_bytes
from qfleet.runs.staging import StagingDirectory
from qfleet.system.storage import MissingFileError, Storage

_EVENT_FILE_SUFFIX = ".qfleet"
"""Marks the event files that qfleet wrote and may therefore delete."""
_ROW_SCHEMA = TypeAdapter(dict[str, int | float])


def _read_rows(storage: Storage, max_count: int) -> list[MetricsRow]:
    """Return the first `max_count` valid rows of `metrics.jsonl`."""
    rows: list[MetricsRow] = []
    with suppress(MissingFileError):
        for line in read_metrics_bytes(storage).decode("utf-8-sig", "replace").splitlines():
            with suppress(ValidationError):
                if len(rows) < max_count and "env_steps" in (row := _ROW_SCHEMA.validate_json(line)):
                    rows.append(row)
    return rows


def _encode_row(row: MetricsRow) -> bytes:
    return json.dumps(row).encode() + b"\n"


class MetricsWriter:
    """Appends one generation's rows to `metrics.jsonl` and to TensorBoard event files."""

    def __init__(self, staging: StagingDirectory, row_count: int, generation: int, started_at: float) -> None:
        """Truncate the metrics to their first `row_count` valid rows, which become `retained_rows`.

        `started_at` is the Unix time at which `wall_s` was 0.
        """
        self._staging, self._generation, self._started_at = staging, generation, started_at
        self._event_file_count = 0
        self.retained_rows = _read_rows(staging.local_storage, row_count)
        self.row_count = len(self.retained_rows)
        staging.replace_log(METRICS_FILE, map(_encode_row, self.retained_rows))
        staging.delete_files(TENSORBOARD_DIRECTORY, _EVENT_FILE_SUFFIX)
        with staging.local_storage.translate_write_errors(TENSORBOARD_DIRECTORY):
            staging.local_storage.create_directory(TENSORBOARD_DIRECTORY)
            self._metrics_file = (staging.path / METRICS_FILE).open("ab")
            self._open_event_file()
            for row in self.retained_rows:
                self._write_event(row)
            self._event_writer.flush()

    def write_row(self, row: MetricsRow) -> None:
        """Append `row` to both files and flush them. Raises StorageError."""
        with self._staging.local_storage.translate_write_errors(METRICS_FILE):
            self._metrics_file.write(_encode_row(row))
            self._metrics_file.flush()
            # Each upload sends a whole event file. TensorBoard reads a directory's files in name order.
            if self._staging.is_remote and self._event_file.tell() >= MAX_REUPLOAD_BYTES:
                self._event_writer.close()
                self._open_event_file()
            self._write_event(row)
            self._event_writer.flush()
        self.row_count += 1

    def close(self) -> None:
        """Close both files."""
        for file in self._metrics_file, self._event_writer:
            with suppress(OSError):  # `write_row` has already raised this error.
                file.close()

    def _open_event_file(self) -> None:
        index_suffix = f".{self._event_file_count:06}" if self._staging.is_remote else ""
        self._event_file_count += 1
        name = f"events.out.tfevents.{self._generation}{index_suffix}{_EVENT_FILE_SUFFIX}"
        self._event_file = (self._staging.path / TENSORBOARD_DIRECTORY / name).open("wb")
        self._event_writer = RecordWriter(self._event_file)
        header = Event(wall_time=self._started_at, file_version="brain.Event:2")
        self._event_writer.write(header.SerializeToString())

    def _write_event(self, row: MetricsRow) -> None:
        values = [
            Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != "env_steps"
        ]
        wall_time = self._started_at + row.get("wall_s", 0)
        event = Event(wall_time=wall_time, step=int(row["env_steps"]), summary=Summary(value=values))
        self._event_writer.write(event.SerializeToString())
