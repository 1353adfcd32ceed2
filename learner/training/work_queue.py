"""The FIFO queue of the trainer's tasks, which loads the batches of queued updates in the background."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from qfleet.core.counters import EvaluationPoint
from qfleet.learner.training.batch_source import LogTask, Task, TrainTask
from qfleet.learner.training.scheduler import UpdateTask

_PREFETCH_DEPTH = 2
"""The maximum number of queued updates: the next to run, and one whose batch is loaded while it runs."""


@dataclass(frozen=True)
class _PendingUpdate:
    update: UpdateTask
    future: Future[TrainTask]


class WorkQueue:
    """Tasks in the scheduler's order. One background thread calls `load_update` for each update, in order."""

    def __init__(self, load_update: Callable[[UpdateTask], TrainTask]) -> None:
        self._load_update = load_update
        self._items: deque[_PendingUpdate | EvaluationPoint | LogTask] = deque()
        self._executor = ThreadPoolExecutor(1, "prefetch")

    @property
    def is_full(self) -> bool:
        """Whether `_PREFETCH_DEPTH` updates are queued."""
        return sum(isinstance(item, _PendingUpdate) for item in self._items) >= _PREFETCH_DEPTH

    @property
    def next_task_type(self) -> type[Task] | None:
        """The type of the task that `pop` would return, or None if the queue is empty."""
        if not self._items:
            return None
        item = self._items[0]
        return TrainTask if isinstance(item, _PendingUpdate) else type(item)

    def push(self, task: UpdateTask | EvaluationPoint | LogTask) -> None:
        """Append `task`. If it is an update, start loading its batch."""
        self._items.append(self._submit(task) if isinstance(task, UpdateTask) else task)

    def pop(self) -> Task:
        """Remove and return the first task, once its batch is loaded. If loading raised, it stays queued."""
        item = self._items[0]
        task = item.future.result() if isinstance(item, _PendingUpdate) else item
        self._items.popleft()
        return task

    def clear(self) -> None:
        """Remove all tasks."""
        self._items.clear()

    def wait_for_prefetch(self) -> None:
        """Block until every queued update has loaded or failed."""
        wait([item.future for item in self._items if isinstance(item, _PendingUpdate)])

    def retry_failed_updates(self, resample: Callable[[UpdateTask], UpdateTask]) -> None:
        """Replace each update that failed to load with `resample(update)`, at the same position."""
        for index, item in enumerate(list(self._items)):
            if isinstance(item, _PendingUpdate) and item.future.exception():
                self._items[index] = self._submit(resample(item.update))

    def close(self) -> None:
        """Cancel the loads that have not started, and wait for the running one."""
        self._executor.shutdown(cancel_futures=True)

    def _submit(self, update: UpdateTask) -> _PendingUpdate:
        return _PendingUpdate(update, self._executor.submit(self._load_update, update))
