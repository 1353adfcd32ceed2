"""The interface between the trainer and its data: an ordered stream of tasks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from qfleet.core.counters import EvaluationPoint, TrainingCounters
from qfleet.core.errors import RecoverableError
from qfleet.core.metrics import RunningMoments
from qfleet.formats.checkpoint_files import Segment
from qfleet.formats.manifest import SchedulerState
from qfleet.learner.algorithms.base import UpdateContext
from qfleet.learner.batch import Batch


class SourceUnavailableError(RecoverableError):
    """A `BatchSource` lost its connection. `is_connected` is false until `connect` succeeds."""


@dataclass(frozen=True)
class TrainTask:
    """One learner update on `batch`, followed by a target sync if `syncs_targets`."""

    batch: Batch
    context: UpdateContext
    td_lambda: float
    syncs_targets: bool


@dataclass(frozen=True)
class LogTask:
    """A metrics row of counters and episode statistics, to which the trainer adds the update metrics."""

    row: dict[str, float]


Task = TrainTask | EvaluationPoint | LogTask


@dataclass(frozen=True)
class SourceState:
    """The part of a checkpoint's manifest that belongs to the source."""

    scheduler: SchedulerState
    unlogged_episodes: dict[str, RunningMoments]
    """The episode statistics accumulated since the last `LogTask`."""
    is_log_due: bool


class BatchSource(Protocol):
    """Converts the actors' episodes into a FIFO queue of tasks.

    The trainer calls every method from one thread, except `get_metrics`. No property blocks. `connect`,
    `poll`, `pop_task`, `start_checkpoint` and its iterator can raise SourceUnavailableError.
    """

    @property
    def counters(self) -> TrainingCounters:
        """The counters after the last admission. `updates` includes the queued updates."""

    @property
    def admitted_counts(self) -> Mapping[int, int]:
        """The number of admitted episodes by actor id, from which actors compute their quotas."""

    @property
    def addresses(self) -> Sequence[str]:
        """The addresses to which actors send their episodes."""

    @property
    def is_connected(self) -> bool:
        """False if `connect` must be called before the source is used."""

    @property
    def is_exhausted(self) -> bool:
        """Whether the admitted steps have reached `stop_at`. Tasks may still be queued."""

    @property
    def is_awaiting_checkpoint(self) -> bool:
        """Whether the source is exhausted and defers its final tasks until `start_checkpoint`."""

    @property
    def next_task_type(self) -> type[Task] | None:
        """The type of the task that `pop_task` would return, or None if the queue is empty."""

    def connect(self, heartbeat: Callable[[], None]) -> None:
        """Connect and restore missing data. Blocks until done, and calls `heartbeat` as it progresses.

        The iterator of the last `start_checkpoint` must have ended.
        """

    def poll(self, timeout_s: float) -> None:
        """Receive new episodes without admitting them. Blocks up to `timeout_s` if there are none."""

    def admit_episode(self) -> bool:
        """Admit one received episode and queue the tasks that become due. Does not block.

        Returns False if no episode can be admitted yet.
        """

    def pop_task(self) -> Task:
        """Remove and return the first task of a non-empty queue. Blocks until its batch is loaded.

        The task stays in the queue if this raises.
        """

    def flush_log(self) -> None:
        """Queue a `LogTask` if any episode was admitted since the last one. Does not block."""

    def start_checkpoint(self, file_prefix: str) -> tuple[SourceState, Iterator[Segment]]:
        """Return the state, and the segment files that contain its episodes. The queue must be empty.

        Blocks only until the episodes are pinned. The iterator blocks until they are written to files whose
        names start with `file_prefix`, and is consumed on another thread while training continues.
        """

    def restore(self, state: SourceState, segments: Iterable[Segment]) -> None:
        """Replace the initial state with a checkpoint's. Does not block: `connect` loads the episodes."""

    def get_metrics(self) -> Mapping[str, float]:
        """Return values of `qfleet_learner_*` Prometheus series. Thread-safe, and does not block."""
