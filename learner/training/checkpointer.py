"""The learner's part of checkpointing: the timer, and the background write of tensors and segments."""

import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from qfleet.core.errors import RecoverableError
from qfleet.formats import weights
from qfleet.formats.checkpoint_files import WRITE_TIMEOUT_S, Segment, read_checksummed, write_checksummed
from qfleet.formats.manifest import CheckpointState, TrainerState, get_file_prefix
from qfleet.formats.weights import Arrays
from qfleet.messaging.events import CheckpointStartedEvent, EventSink, LogEvent
from qfleet.system.storage import Storage


class Checkpointer:
    """Writes one checkpoint at a time on a background thread, and then emits its `CheckpointState`.

    The files are part of the run only after the driver has committed that state in a manifest.
    """

    def __init__(self, storage: Storage, generation: int, interval_s: float, emit_event: EventSink) -> None:
        self._storage, self._generation = storage, generation
        self._interval_s, self._emit_event = interval_s, emit_event
        self._due_time_s = time.monotonic() + interval_s
        self._start_time_s = 0.0
        self._number = 0
        self._executor = ThreadPoolExecutor(1, "checkpoint")
        self._pending_write: Future[CheckpointState] | None = None
        self._outage_messages = deque[str]()  # `emit_event` must not be called from the writer thread.
        storage.on_outage = self._outage_messages.append

    @property
    def is_saving(self) -> bool:
        """Whether a write has started and `poll` has not yet seen it end."""
        return self._pending_write is not None

    @property
    def is_due(self) -> bool:
        """Whether no write is in progress and `interval_s` has passed since the last successful one."""
        return not self.is_saving and time.monotonic() >= self._due_time_s

    def load_arrays(self, checkpoint: CheckpointState) -> Arrays:
        """Read the tensors of `checkpoint`. Raises CorruptDataError."""
        return weights.deserialize_arrays(read_checksummed(self._storage, checkpoint.tensors))

    def allocate_file_prefix(self) -> str:
        """Return the file prefix of the next `start_save`. A retry never reuses a failed attempt's prefix."""
        self._number += 1
        return get_file_prefix(self._generation, self._number)

    def start_save(self, state: TrainerState, arrays: Arrays, segments: Iterable[Segment]) -> None:
        """Start consuming `segments` and writing `arrays` in the background. Does not block."""
        self._emit_event(CheckpointStartedEvent())
        self._start_time_s = time.monotonic()
        self._pending_write = self._executor.submit(self._write, self._number, state, arrays, segments)

    def poll(self, timeout_s: float = 0.0) -> None:
        """Wait up to `timeout_s` for the write in progress, and emit its state if it has finished.

        Raises the error of a failed write, after which the checkpoint is due again.
        """
        while self._outage_messages:
            self._emit_event(LogEvent(f"A checkpoint is delayed: {self._outage_messages.popleft()}"))
        if self._pending_write is None:
            return
        if not wait([self._pending_write], timeout_s).done:
            if time.monotonic() - self._start_time_s > WRITE_TIMEOUT_S:
                raise RecoverableError(f"Writing a checkpoint timed out after {WRITE_TIMEOUT_S:g} s.")
            return
        finished_write, self._pending_write = self._pending_write, None
        checkpoint = finished_write.result()
        self._due_time_s = time.monotonic() + self._interval_s
        self._emit_event(checkpoint)

    def wait_until_finished(self) -> None:
        """Block until no write is in progress. Raises as `poll` does."""
        while self.is_saving:
            self.poll(timeout_s=1)

    def close(self) -> None:
        """Block until the writer thread has exited."""
        self._executor.shutdown()

    def _write(
        self, number: int, state: TrainerState, arrays: Arrays, segments: Iterable[Segment]
    ) -> CheckpointState:
        written_segments = list(segments)
        weights.check_finite(arrays)
        name = f"{get_file_prefix(self._generation, number)}.safetensors"
        tensors = write_checksummed(self._storage, name, [weights.serialize_arrays(arrays)])
        return CheckpointState(self._generation, number, state, tensors, written_segments)
