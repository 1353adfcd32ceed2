"""The `BatchSource` that samples batches from the replay shards."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from qfleet.core.counters import EvaluationPoint, TrainingCounters
from qfleet.core.metrics import MetricAccumulator
from qfleet.formats.checkpoint_files import Segment
from qfleet.formats.episode import GREEDY_ACTOR_OFFSET, EpisodeId
from qfleet.learner.algorithms.base import UpdateContext
from qfleet.learner.training.batch_source import LogTask, SourceState, SourceUnavailableError, Task, TrainTask
from qfleet.learner.training.episode_cache import EpisodeCache
from qfleet.learner.training.scheduler import UpdateScheduler, UpdateTask
from qfleet.learner.training.segment_tracker import SegmentTracker
from qfleet.learner.training.work_queue import WorkQueue
from qfleet.messaging.events import EventSink, ReplayRestoredEvent
from qfleet.protos.episode_pb2 import EpisodeMetadata
from qfleet.replay_service.interface import EpisodeReader, ReplayTopology, ShardUnavailableError


@dataclass(frozen=True)
class ReplaySourceConfig:
    """Settings of a `ReplayBatchSource`."""

    log_interval: int
    """The number of environment steps between metrics rows."""
    loads_new_episodes: bool
    """Whether each update's context contains the episodes admitted since the previous update."""
    defers_final_tasks: bool
    """Whether the last checkpoint precedes the evaluations and the metrics row that are due at `stop_at`.

    That checkpoint also contains the received but unadmitted episodes, so it is a state that a run with a
    later `stop_at` passes through.
    """


class ReplayBatchSource:
    """Admits episodes in the order of `scheduler`, prefetches their batches, and restores failed shards.

    `get_topology` is polled for changes. `BatchSource` documents when each method blocks.
    """

    def __init__(
        self,
        config: ReplaySourceConfig,
        scheduler: UpdateScheduler,
        replay: EpisodeReader,
        cache: EpisodeCache,
        get_topology: Callable[[], ReplayTopology],
        emit_event: EventSink,
    ) -> None:
        self._config, self._scheduler, self._replay, self._cache = config, scheduler, replay, cache
        self._get_topology, self._emit_event = get_topology, emit_event
        self._segments = SegmentTracker(replay, emit_event)
        self._queue = WorkQueue(self._load_update)
        self._queue.push(EvaluationPoint(0, scheduler.counters))
        self._unadmitted: dict[EpisodeId, EpisodeMetadata] = {}
        self._unlogged_episodes = MetricAccumulator()
        self._is_log_due = False
        self._defers_final_tasks = config.defers_final_tasks
        self._connected_addresses: tuple[str, ...] | None = None
        self._connect_count = 0

    @property
    def counters(self) -> TrainingCounters:
        """The counters after the last admission."""
        return self._scheduler.counters

    @property
    def admitted_counts(self) -> Mapping[int, int]:
        """The number of admitted episodes by actor id."""
        return self._scheduler.admitted_counts

    @property
    def addresses(self) -> Sequence[str]:
        """The addresses of the connected shards."""
        return self._replay.addresses

    @property
    def is_connected(self) -> bool:
        """Whether no shard has failed or been replaced since the last `connect`."""
        return self._connected_addresses == self._get_topology().shard_addresses

    @property
    def is_exhausted(self) -> bool:
        """Whether the admitted steps have reached `stop_at`."""
        return self._scheduler.is_finished

    @property
    def is_awaiting_checkpoint(self) -> bool:
        """Whether the tasks that are due at `stop_at` are deferred until `start_checkpoint`."""
        return self._defers_final_tasks and self.is_exhausted

    @property
    def next_task_type(self) -> type[Task] | None:
        """The type of the first queued task, or None."""
        return self._queue.next_task_type

    def connect(self, heartbeat: Callable[[], None]) -> None:
        """Connect to the current shards, restore their missing episodes, and retry the failed updates.

        Raises RecoverableError if too few episodes remain to sample a batch.
        """
        addresses = self._get_topology().shard_addresses
        self._connected_addresses = None
        self._queue.wait_for_prefetch()
        with self._detect_shard_failure():
            self._replay.connect(addresses)
            self._unadmitted.clear()  # The new connection reports all stored episodes again.
            self._restore_missing_episodes(heartbeat)
            self._queue.retry_failed_updates(self._resample_update)
        self._queue_due_tasks()
        self._connected_addresses = addresses
        self._connect_count += 1

    def poll(self, timeout_s: float) -> None:
        """Receive the metadata of new episodes, and delete the unadmitted episodes of retired actors."""
        with self._detect_shard_failure():
            for metadata in self._replay.poll_new_episodes(timeout_s):
                if not self._scheduler.is_duplicate(id := EpisodeId.from_key(metadata.key)):
                    self._unadmitted[id] = metadata
            if retired_actor_ids := self._get_topology().retired_actor_ids:
                self._delete_orphans(retired_actor_ids)

    def admit_episode(self) -> bool:
        """Admit the first received episode that is next in order, unless the queue is full."""
        scheduler = self._scheduler
        id = None if scheduler.is_finished else next(filter(scheduler.is_next, self._unadmitted), None)
        if id is None or self._queue.is_full:
            return False
        metadata, previous_counters = self._unadmitted.pop(id), scheduler.counters
        if not id.is_greedy:
            self._unlogged_episodes.add_episode(metadata.stats)
            self._unlogged_episodes.add({"policy_lag": previous_counters.updates - metadata.weights_version})
        for task in scheduler.admit(id, metadata.stats.length, self._defers_final_tasks):
            self._queue.push(task)
        interval = self._config.log_interval
        self._is_log_due = scheduler.counters.env_steps // interval > previous_counters.env_steps // interval
        if self.is_awaiting_checkpoint:
            scheduler.extend_backlog(self._unadmitted)
        self._queue_due_tasks()
        return True

    def pop_task(self) -> Task:
        """Remove and return the first task, once its batch is loaded."""
        with self._detect_shard_failure():
            return self._queue.pop()

    def flush_log(self) -> None:
        """Queue a `LogTask` if any episode was admitted since the last one."""
        self._is_log_due = False
        if self._unlogged_episodes.moments:
            self._queue.push(LogTask(asdict(self.counters) | self._unlogged_episodes.to_row()))
            self._unlogged_episodes = MetricAccumulator()

    def start_checkpoint(self, file_prefix: str) -> tuple[SourceState, Iterator[Segment]]:
        """Return the state and its segments, and then queue any deferred final tasks."""
        state = SourceState(
            self._scheduler.get_state(), dict(self._unlogged_episodes.moments), self._is_log_due
        )
        with self._detect_shard_failure():
            segments = self._segments.start_save(file_prefix, self._scheduler.retained_ids)
        if self.is_awaiting_checkpoint:
            self._defers_final_tasks = False
            self._queue_due_tasks()

        def iter_segments() -> Iterator[Segment]:
            with self._detect_shard_failure():
                yield from segments

        return state, iter_segments()

    def restore(self, state: SourceState, segments: Iterable[Segment]) -> None:
        """Replace the initial state, including the evaluation at step 0, with a checkpoint's."""
        self._queue.clear()
        self._scheduler.set_state(state.scheduler)
        self._segments.set_segments(segments)
        self._unlogged_episodes = MetricAccumulator(state.unlogged_episodes)
        self._is_log_due = state.is_log_due

    def get_metrics(self) -> Mapping[str, float]:
        """Return the cache's metrics."""
        return self._cache.get_metrics()

    def close(self) -> None:
        """Stop the prefetch thread."""
        self._queue.close()

    @contextmanager
    def _detect_shard_failure(self) -> Iterator[None]:
        """On ShardUnavailableError, mark the source as disconnected and raise SourceUnavailableError."""
        try:
            yield
        except ShardUnavailableError as error:
            self._connected_addresses = None
            raise SourceUnavailableError(str(error)) from error

    def _restore_missing_episodes(self, heartbeat: Callable[[], None]) -> None:
        """Restore missing episodes from the last checkpoint, then from the cache, and remove the rest."""
        replay = self._replay
        missing_ids = replay.find_missing(self._scheduler.retained_ids)
        self._segments.restore_to_shards(missing_ids, heartbeat)
        self._cache.restore_to_shards(replay.find_missing(missing_ids), heartbeat)
        lost_ids = replay.find_missing(missing_ids)
        self._scheduler.remove_lost(set(lost_ids))
        # On a resume, the first connection is expected to find the shards empty.
        if lost_ids or (missing_ids and self._connect_count):
            self._emit_event(ReplayRestoredEvent(len(missing_ids) - len(lost_ids), len(lost_ids)))
        self._scheduler.validate_episode_count()
        self._cache.evict(lost_ids)

    def _resample_update(self, update: UpdateTask) -> UpdateTask:
        return self._scheduler.resample(update, set(self._replay.find_missing(update.greedy_ids)))

    def _delete_orphans(self, retired_actor_ids: frozenset[int]) -> None:
        """Delete retired actors' unadmitted episodes, which may follow one that will never arrive."""
        orphan_ids = [
            id
            for id in self._unadmitted
            if id.actor % GREEDY_ACTOR_OFFSET in retired_actor_ids and not self._scheduler.is_in_backlog(id)
        ]
        if orphan_ids:
            self._replay.delete(orphan_ids)
            for id in orphan_ids:
                del self._unadmitted[id]

    def _queue_due_tasks(self) -> None:
        """Queue the evaluations and the metrics row that are due, unless they are deferred."""
        if self.is_awaiting_checkpoint:
            return
        for point in self._scheduler.pop_due_evaluations():
            self._queue.push(point)
        if self._is_log_due or self.is_exhausted:
            self.flush_log()

    def _load_update(self, update: UpdateTask) -> TrainTask:
        """Apply the evictions of `update` and load its episodes. Runs on the prefetch thread."""
        cache = self._cache
        cache.evict(update.evicted_ids)
        new_episodes = cache.get_episodes(update.new_ids if self._config.loads_new_episodes else [])
        batch = cache.get_batch(update.ids)
        context = UpdateContext(update.epsilon, new_episodes, cache.get_episodes(update.greedy_ids))
        return TrainTask(batch, context, update.td_lambda, update.syncs_targets)
