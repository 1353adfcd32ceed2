"""The training loop: it runs a `BatchSource`'s tasks, publishes weights to actors, and takes checkpoints."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import nn

from qfleet.core.counters import EvaluationPoint
from qfleet.formats.manifest import CheckpointState, TrainerState
from qfleet.formats.weights import encode_weights
from qfleet.learner.learner import Learner
from qfleet.learner.state_dict import to_arrays
from qfleet.learner.training.batch_source import (
    BatchSource,
    LogTask,
    SourceState,
    SourceUnavailableError,
    TrainTask,
)
from qfleet.learner.training.checkpointer import Checkpointer
from qfleet.learner.training.evaluation_tracker import MAX_PENDING_EVALUATIONS, EvaluationTracker
from qfleet.learner.training.metrics import UpdateMetrics
from qfleet.learner.training.publisher import Publisher
from qfleet.messaging.control_channel import ControlChannel
from qfleet.messaging.events import EventSink, MetricsEvent, ProgressEvent, TrainingFinishedEvent
from qfleet.protos.control_pb2 import ControlState, Weights

_RECONNECT_BACKOFF_S = 0.2


@dataclass(frozen=True)
class TrainerConfig:
    """Settings of a `Trainer`."""

    batch_size: int
    """The number of episodes in a batch, for the `drawn_episodes_total` metric."""
    eval_episodes: int
    weights_bytes_per_s: float
    """The maximum rate at which one actor has to read weights."""
    weights_interval_s: float
    """The minimum time between two publications of the weights."""


class LifecycleState(Enum):
    """The states of a `Trainer`.

        CHECKPOINT_PENDING <-> RUNNING -> FINALIZING ----------> FINISHED
                 |                |           |                     ^
                 +----------> STOPPING -> FINALIZING_AFTER_STOP ----+

    `request_stop` causes the downward transitions. Starting the last checkpoint enters a FINALIZING state,
    from CHECKPOINT_PENDING too. A reconnection reverses that transition, because the write may have failed.
    """

    RUNNING = auto()
    """Episodes are admitted and tasks run."""
    CHECKPOINT_PENDING = auto()
    """Admission is paused until the queued tasks have run and a periodic checkpoint has started."""
    STOPPING = auto()
    """A stop was requested. The queued tasks run, but no episodes or evaluation results are accepted."""
    FINALIZING = auto()
    """The source is exhausted and the last checkpoint has started. Evaluations may still be pending."""
    FINALIZING_AFTER_STOP = auto()
    """A stop was requested and the last checkpoint has started. Pending evaluations are not awaited."""
    FINISHED = auto()
    """The last checkpoint is written and the final weights are emitted."""


_STOP_REQUESTED_STATES = LifecycleState.STOPPING, LifecycleState.FINALIZING_AFTER_STOP
_FINALIZING_STATES = LifecycleState.FINALIZING, LifecycleState.FINALIZING_AFTER_STOP


class Trainer:
    """Runs the tasks of `source` in order, so a snapshot or a metrics row reflects exactly the prior updates.

    A checkpoint starts only when no task is queued, so the source's state and the learner's are consistent.
    The caller calls `step` until `is_finished`. `heartbeat` is called during the long operations that emit no
    events: restoring the source's data, and waiting for the last checkpoint.
    """

    def __init__(
        self,
        config: TrainerConfig,
        learner: Learner,
        source: BatchSource,
        checkpointer: Checkpointer,
        channel: ControlChannel,
        emit_event: EventSink,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        self._config, self._learner, self._source, self._checkpointer = config, learner, source, checkpointer
        self._emit_event, self._heartbeat = emit_event, heartbeat
        self._evaluations = EvaluationTracker(channel, config.eval_episodes, emit_event)
        self._publisher = Publisher(channel, config.weights_bytes_per_s, config.weights_interval_s)
        self._update_metrics = UpdateMetrics(learner.device)
        self._state = LifecycleState.RUNNING

    @property
    def is_finished(self) -> bool:
        """Whether the last checkpoint is written and the final weights are emitted."""
        return self._state is LifecycleState.FINISHED

    @property
    def is_stopping(self) -> bool:
        """Whether the trainer needs nothing more from the actors: it is stopped or training is complete."""
        return self._state in _STOP_REQUESTED_STATES or self.is_finished or self._is_complete

    @property
    def has_reached_stop_at(self) -> bool:
        """Whether the admitted steps have reached `stop_at`."""
        return self._source.is_exhausted

    @property
    def is_awaiting_final_checkpoint(self) -> bool:
        """Whether the tasks that are due at `stop_at` are deferred until `step` starts a checkpoint."""
        return self._source.is_awaiting_checkpoint

    @property
    def is_blocked_on_evaluation(self) -> bool:
        """Whether the next task is an evaluation and `MAX_PENDING_EVALUATIONS` are already pending."""
        return (
            self._source.next_task_type is EvaluationPoint
            and self._evaluations.pending_count >= MAX_PENDING_EVALUATIONS
            and self._state not in _STOP_REQUESTED_STATES
        )

    def restore(self, checkpoint: CheckpointState) -> None:
        """Resume from `checkpoint`. Call this before the first `step`. Blocks while the tensors are read."""
        arrays, state = self._checkpointer.load_arrays(checkpoint), checkpoint.trainer
        self._learner.set_state(arrays, checkpoint.counters.updates)
        source_state = SourceState(state.scheduler, state.unlogged_episodes, state.log_due)
        self._source.restore(source_state, checkpoint.segments)
        self._evaluations.restore(state.pending_evaluations, state.best, arrays)
        self._update_metrics.set_state(state.unlogged_updates)

    def request_stop(self) -> None:
        """Stop admitting episodes, and finish once the queued tasks have run and a checkpoint is written."""
        if self._state in (LifecycleState.RUNNING, LifecycleState.CHECKPOINT_PENDING):
            self._state = LifecycleState.STOPPING
        elif self._state is LifecycleState.FINALIZING:
            self._state = LifecycleState.FINALIZING_AFTER_STOP

    def request_checkpoint_if_due(self) -> bool:
        """Request a periodic checkpoint if one is due, and return whether one is pending.

        While one is pending, `step` admits no episodes, and starts it once no task is queued.
        """
        if self._state is LifecycleState.RUNNING and self._checkpointer.is_due:
            self._state = LifecycleState.CHECKPOINT_PENDING
        return self._state is LifecycleState.CHECKPOINT_PENDING

    def step(self, timeout_s: float) -> bool:
        """Run at most one task, and return False if idle. Blocks up to `timeout_s` if none can run.

        If the source is disconnected, this first blocks until it is connected and restored. If the source
        fails, this returns False after `_RECONNECT_BACKOFF_S`, and the next call reconnects.
        """
        if self.is_finished:
            return False
        try:
            if not self._source.is_connected:
                self._connect_source()
            has_worked = self._step_connected(timeout_s)
        except SourceUnavailableError:
            time.sleep(_RECONNECT_BACKOFF_S)
            return False
        if self.is_stopping:  # The last checkpoint emits no progress, and has its own timeout.
            self._heartbeat()
        return has_worked

    def get_metrics(self) -> dict[str, float]:
        """Return the values of the `qfleet_learner_*` Prometheus series."""
        counters, update_count = self._source.counters, self._learner.update_count
        return {
            "env_steps_total": counters.env_steps,
            "episodes_total": counters.episodes,
            "updates_total": update_count,
            "drawn_episodes_total": update_count * self._config.batch_size,
            "update_seconds_total": self._update_metrics.total_time_s,
            "gpu_memory_bytes": torch.cuda.memory_reserved(),
            "pending_evaluations": self._evaluations.pending_count,
            **self._source.get_metrics(),
        }

    @property
    def _has_tasks(self) -> bool:
        return self._source.next_task_type is not None

    @property
    def _can_run_task(self) -> bool:
        return self._has_tasks and not self.is_blocked_on_evaluation

    @property
    def _can_admit(self) -> bool:
        return self._state is LifecycleState.RUNNING and not self.is_blocked_on_evaluation

    @property
    def _is_complete(self) -> bool:
        """Whether `stop_at` is reached, all tasks have run and all evaluations are recorded."""
        return self._source.is_exhausted and not (
            self._has_tasks or self._evaluations.pending_count or self._source.is_awaiting_checkpoint
        )

    @property
    def _is_last_checkpoint_due(self) -> bool:
        is_due = self.is_stopping or self._source.is_awaiting_checkpoint
        return is_due and self._state not in _FINALIZING_STATES

    def _connect_source(self) -> None:
        """Wait for the checkpoint that is using the old connection, and then connect the source."""
        with suppress(SourceUnavailableError):
            self._checkpointer.wait_until_finished()
        if self._state is LifecycleState.FINALIZING:
            self._state = LifecycleState.RUNNING
        elif self._state is LifecycleState.FINALIZING_AFTER_STOP:
            self._state = LifecycleState.STOPPING
        self._source.connect(self._heartbeat)

    def _step_connected(self, timeout_s: float) -> bool:
        is_finalizing = self._state in _FINALIZING_STATES
        self._checkpointer.poll(timeout_s if is_finalizing else 0.0)
        if is_finalizing and not self._checkpointer.is_saving and self.is_stopping:
            self._finish()
            return True
        if self._state not in _STOP_REQUESTED_STATES:
            self._evaluations.collect_results()
        is_checkpoint_due = self._state is LifecycleState.CHECKPOINT_PENDING or self._is_last_checkpoint_due
        if is_checkpoint_due and not (self._has_tasks or self._checkpointer.is_saving):
            self._start_checkpoint()
        self._source.poll(0.0 if self._can_run_task else timeout_s)
        while self._can_admit and self._source.admit_episode():
            pass
        self._publish_state()
        if not self._can_run_task:
            return False
        self._run_next_task()
        return True

    def _run_next_task(self) -> None:
        match self._source.pop_task():
            case TrainTask(batch, context, td_lambda, syncs_targets):
                self._update_metrics.record_update(lambda: self._learner.update(batch, td_lambda, context))
                if syncs_targets:
                    self._learner.sync_targets()
            case EvaluationPoint() as point:
                self._evaluations.start_evaluation(point, self._encode_policy_weights())
            case LogTask(row):
                self._emit_event(MetricsEvent(row | self._update_metrics.pop_row()))

    def _start_checkpoint(self) -> None:
        is_last = self._is_last_checkpoint_due
        unlogged_updates = self._update_metrics.get_state()
        arrays = self._learner.get_state() | self._evaluations.get_snapshot_arrays()
        source_state, segments = self._source.start_checkpoint(self._checkpointer.allocate_file_prefix())
        state = TrainerState(
            scheduler=source_state.scheduler,
            pending_evaluations=self._evaluations.pending_points,
            best=self._evaluations.best,
            unlogged_episodes=source_state.unlogged_episodes,
            unlogged_updates=unlogged_updates,
            log_due=source_state.is_log_due,
        )
        self._checkpointer.start_save(state, arrays, segments)
        if self._state is LifecycleState.STOPPING:
            self._state = LifecycleState.FINALIZING_AFTER_STOP
        else:
            self._state = LifecycleState.FINALIZING if is_last else LifecycleState.RUNNING

    def _finish(self) -> None:
        """Emit the last metrics row and the final weights.

        The row follows the last checkpoint, so a resumed run logs the same rows as an uninterrupted one.
        """
        self._source.flush_log()
        while self._has_tasks:
            self._run_next_task()
        self._emit_event(TrainingFinishedEvent(self._encode_weights(self._learner.online), self._is_complete))
        self._state = LifecycleState.FINISHED
        self._publish_state()

    def _encode_weights(self, module: nn.Module) -> Weights:
        """Serialize `module`, after checking that no update so far had a non-finite loss."""
        self._update_metrics.synchronize()
        return encode_weights(to_arrays(module), self._learner.update_count)

    def _encode_policy_weights(self) -> Weights:
        return self._encode_weights(self._learner.policy_network)

    def _publish_state(self) -> None:
        if self._publisher.detect_store_restart():
            self._evaluations.republish_snapshots()
        counters = self._source.counters
        state = ControlState(
            env_steps=counters.env_steps,
            episodes=counters.episodes,
            updates=self._learner.update_count,
            epsilon=counters.epsilon,
            admitted_counts=self._source.admitted_counts,
            evaluations=self._evaluations.get_requests(),
            finished=self.is_finished,
            shard_addresses=self._source.addresses,
        )
        if self._publisher.publish(state, self._encode_policy_weights):
            self._emit_event(ProgressEvent(state.env_steps, state.episodes, state.updates))
