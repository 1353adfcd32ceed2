"""Logging of the rows of `metrics.jsonl` to Weights & Biases: row i is W&B's step i.

W&B's history is append-only (`resume_from` and `fork_from` are in beta). So a row is sent
only once a checkpoint covers it or the run finishes or fails, and a rollback normally discards nothing that
W&B has. When it does, a new W&B run receives the whole curve.
"""

import json
import secrets
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from qfleet.config.parsing import MAX_CONFIG_BYTES
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import CorruptDataError
from qfleet.core.redaction import redact_values
from qfleet.messaging.events import MetricsRow
from qfleet.runs.directory import WANDB_STATE_FILE
from qfleet.system.cache_directory import get_cache_directory
from qfleet.system.storage import Storage

_SUPERSEDED_TAG = "superseded"


class _State(BaseModel):
    """The contents of `wandb.json`. It is written before the rows that it counts are sent."""

    run_id: str = Field(default_factory=lambda: secrets.token_hex(8), pattern=r"^[0-9a-f]{16}$")
    out: str
    row_count: int = Field(default=0, ge=0)
    rows_crc32: int = 0
    is_offline: bool = False
    is_closed: bool = False
    """False after a kill, when the client may have lost some of the rows."""

    def is_prefix_of(self, rows: Sequence[MetricsRow]) -> bool:
        return self.row_count <= len(rows) and _compute_crc32(rows[: self.row_count]) == self.rows_crc32


def _compute_crc32(rows: Iterable[MetricsRow], crc32: int = 0) -> int:
    for row in rows:
        crc32 = zlib.crc32(json.dumps(row).encode(), crc32)
    return crc32


class WandbWriter:
    """Sends metrics rows to W&B. The run directory has them too, so an error disables only this writer."""

    def __init__(self, config: RunConfig, storage: Storage, notify: Callable[[str], None]) -> None:
        self._config, self._storage, self._notify = config, storage, notify
        self._is_enabled = bool(config.wandb.project)
        self._run: Any = None
        self._state = _State(out=config.out)
        self._unsent_rows = deque[MetricsRow]()

    def start_generation(self, rows: Sequence[MetricsRow]) -> None:
        """Make W&B's history equal to `rows`, the contents of `metrics.jsonl` after a start or a rollback."""
        if not self._is_enabled:
            return
        with self._disable_on_error():
            if self._run is None:
                self._resume_run(rows)
            elif not self._state.is_prefix_of(rows):
                self._supersede_run()
            if self._run is None:
                self._state = _State(out=self._config.out)
                self._run = self._open_run(self._state.run_id)
                self._state.is_offline = self._run.offline
                if rows:
                    self._notify(f"The new W&B run {self._state.run_id} receives the whole curve.")
            self._write_state()
            self._unsent_rows = deque(rows[self._state.row_count :])
        self.send_rows(len(rows))

    def queue_row(self, row: MetricsRow) -> None:
        """Queue `row` until `send_rows` covers it."""
        if self._is_enabled:
            self._unsent_rows.append(row)

    def send_rows(self, row_count: int) -> None:
        """Send the unsent rows among the first `row_count` of `metrics.jsonl`."""
        first_step = self._state.row_count
        count = min(len(self._unsent_rows), row_count - first_step)
        if count <= 0:
            return
        rows = [self._unsent_rows.popleft() for _ in range(count)]
        with self._disable_on_error():
            self._state.row_count += count
            self._state.rows_crc32 = _compute_crc32(rows, self._state.rows_crc32)
            self._write_state()
            for step, row in enumerate(rows, first_step):
                self._run.log(dict(row), step=step, commit=True)

    def send_last_rows(self, row_count: int) -> None:
        """Call `send_rows` and record that the client was not killed. Only `close` may follow."""
        self.send_rows(row_count)
        if self._run is not None:
            with self._disable_on_error():
                self._state.is_closed = True
                self._write_state()

    def close(self, has_failed: bool) -> None:
        """Finish the W&B run, with exit code 1 if `has_failed`."""
        if self._run is not None:
            with self._disable_on_error():
                self._run.finish(exit_code=int(has_failed))

    def _resume_run(self, rows: Sequence[MetricsRow]) -> None:
        """Open the run directory's W&B run, if it has one whose history is a prefix of `rows`."""
        state = self._read_state()
        if state is None or state.out != self._config.out:  # A copy must not write to its original's run.
            return
        try:
            self._run = self._open_run(state.run_id)
        except Exception as error:
            if "deleted" in str(error):  # W&B rejects the id of a deleted run.
                return
            raise
        # Online, the server reports how many rows a killed process uploaded. Offline that count is unknown,
        # and `wandb sync` appends the rows of each start regardless of their steps.
        row_count = state.row_count if state.is_offline else self._run.step
        is_count_known = state.is_offline == self._run.offline and (state.is_closed or not state.is_offline)
        if is_count_known and row_count <= len(rows) and state.is_prefix_of(rows):
            state.row_count, state.rows_crc32 = row_count, _compute_crc32(rows[:row_count])
            self._state, state.is_closed = state, False
        else:
            self._supersede_run()

    def _supersede_run(self) -> None:
        self._notify(f"The W&B run {self._run.id} cannot be continued, and is tagged '{_SUPERSEDED_TAG}'.")
        self._run.tags = (*self._run.tags, _SUPERSEDED_TAG)
        self._run.finish()
        self._run = None

    def _open_run(self, run_id: str) -> Any:
        import wandb

        *_, group, name = self._config.out.split("/")
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        run = wandb.init(
            project=self._config.wandb.project,
            entity=self._config.wandb.entity,
            group=group,
            name=name,
            id=run_id,
            resume="allow",
            reinit="create_new",
            config=redact_values(self._config.get_stored_values()),
            dir=get_cache_directory(),
            # W&B's metadata would include the command line, which can contain a Redis password.
            settings=wandb.Settings(silent=True, console="off", x_disable_meta=True),
        )
        run.define_metric("*", step_metric="env_steps")
        return run

    def _read_state(self) -> _State | None:
        with suppress(CorruptDataError, ValidationError):
            return _State.model_validate_json(self._storage.read(WANDB_STATE_FILE, MAX_CONFIG_BYTES))
        return None

    def _write_state(self) -> None:
        self._storage.write(WANDB_STATE_FILE, [self._state.model_dump_json(indent=2).encode(), b"\n"])

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_enabled, self._run = False, None
            self._unsent_rows.clear()
            self._notify(
                f"Logging to Weights & Biases is disabled after an error: {str(error) or repr(error)}"
            )
