"""The Ray actor classes of a run. Each runs its role on a thread, and responds to the driver's heartbeats.

torch is imported lazily, so the driver and the shards never load it through this module.
"""

import os
import queue
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import ray

from qfleet.actors.scheduling import ActorAssignment
from qfleet.cluster.plan import ResumePoint, RunPlan
from qfleet.cluster.prometheus import MetricsServer
from qfleet.core.errors import RecoverableError, RunError
from qfleet.messaging.control_channel import ControlChannel, KeyValueStore
from qfleet.messaging.events import Event
from qfleet.messaging.memory_store import InMemoryStore
from qfleet.replay_service.interface import ReplayTopology
from qfleet.replay_service.reader import ReplayReader
from qfleet.replay_service.server import ShardServer
from qfleet.replay_service.shard import Shard
from qfleet.replay_service.writer import ReplayWriter
from qfleet.system.storage import open_storage

_POLL_INTERVAL_S = 0.01


@dataclass(frozen=True)
class WorkerContext:
    """The constructor argument that all workers of one generation share."""

    plan: RunPlan
    generation: int
    secret: str = field(repr=False)
    home_directory: str


@dataclass(frozen=True)
class HeartbeatRequest:
    """The driver's current view of the run, sent to every worker."""

    shard_addresses: tuple[str, ...] = ()
    retired_actor_ids: frozenset[int] = frozenset()
    """The ids of the actors that failed and were replaced."""
    active_ranks: tuple[int, ...] = ()
    """The ranks whose actors have started. The evaluation episodes are partitioned among them."""
    should_stop: bool = False


@dataclass(frozen=True)
class WorkerInfo:
    """The location of a worker's process and servers."""

    host: str
    pid: int
    metrics_address: str
    shard_address: str = ""
    """The gRPC address, if the worker is a shard."""


@dataclass(frozen=True)
class HeartbeatResponse:
    """A worker's status, with the events that it emitted since the previous response."""

    worker_info: WorkerInfo
    progress_count: int | None
    """Increases while the worker's loop makes progress. None if the worker has no loop."""
    events: list[Event]
    has_exited: bool
    failure: RunError | None


class Worker:
    """The base class of all workers: the user's code, a metrics server and the heartbeat endpoint."""

    _shard_address = ""

    def __init__(self, context: WorkerContext) -> None:
        # A local Ray cluster runs with a private HOME, but simulators and AWS read files from the user's.
        os.environ["HOME"] = context.home_directory
        self._context, self._plan = context, context.plan
        self._exit_stack = ExitStack()  # Never closed: the user's code stays active until the process exits.
        self._exit_stack.enter_context(self._plan.code.activate())
        self._ip_address = ray.util.get_node_ip_address()
        self._metrics_server = MetricsServer(self._ip_address)
        self._request = HeartbeatRequest()
        self._events = queue.SimpleQueue[Event]()
        self._progress_count: int | None = None
        self._has_exited = False
        self._failure: RunError | None = None

    def exchange_heartbeat(self, request: HeartbeatRequest) -> HeartbeatResponse:
        """Store `request` for the worker's loop, and return the worker's status. Does not block."""
        self._request = request
        has_exited = self._has_exited  # Read first, so that a response with `has_exited` has the last events.
        events = [self._events.get() for _ in range(self._events.qsize())]
        info = WorkerInfo(
            socket.gethostname(), os.getpid(), self._metrics_server.address, self._shard_address
        )
        failure = self._failure if has_exited else None
        return HeartbeatResponse(info, self._progress_count, events, has_exited, failure)

    def _record_progress(self) -> None:
        self._progress_count = (self._progress_count or 0) + 1

    def _start_loop(self, run_loop: Callable[[], None]) -> None:
        """Call `run_loop` on a daemon thread. Report a RunError as is, and others as RecoverableError."""

        def run_and_record_exit() -> None:
            try:
                run_loop()
            except RunError as error:
                self._failure = error
            except BaseException as error:
                self._failure = RecoverableError(f"{error!r}.\n{traceback.format_exc()}")
            self._has_exited = True

        self._record_progress()
        threading.Thread(target=run_and_record_exit, daemon=True).start()


class ShardWorker(Worker):
    """Serves one replay shard over gRPC."""

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        plan = self._plan
        shard = Shard(plan.episode_schema, plan.memory_limits.shard_bytes, open_storage(plan.config.out))
        self._metrics_server.register_source("shard", shard.get_metrics)
        self._server = ShardServer(shard, plan.episode_schema, self._ip_address, context.secret)
        self._shard_address = self._server.address


class LearnerWorker(Worker):
    """Runs the trainer."""

    def __init__(self, context: WorkerContext, store: KeyValueStore, resume_point: ResumePoint) -> None:
        super().__init__(context)
        self._start_loop(lambda: self._run_trainer(ControlChannel(store, context.generation), resume_point))

    def _run_trainer(self, channel: ControlChannel, resume_point: ResumePoint) -> None:
        from qfleet.cluster.trainer_builder import build_trainer

        # On a shared core, simulators have priority. The in-flight limit prevents starvation of the learner.
        os.nice(10)
        with (
            closing(ReplayReader(self._plan.episode_schema, self._context.secret)) as replay,
            build_trainer(
                self._plan,
                resume_point,
                replay,
                channel,
                self._emit_event,
                self._get_topology,
                heartbeat=self._record_progress,
            ) as trainer,
        ):
            self._metrics_server.register_source("learner", trainer.get_metrics)
            while not self._request.shard_addresses:
                time.sleep(_POLL_INTERVAL_S)
            while not trainer.is_finished:
                if self._request.should_stop:
                    trainer.request_stop()
                trainer.request_checkpoint_if_due()
                trainer.step(_POLL_INTERVAL_S)

    def _emit_event(self, event: Event) -> None:
        """Queue `event` and count it as progress. A loop that runs but emits no events is stalled."""
        self._events.put(event)
        self._record_progress()

    def _get_topology(self) -> ReplayTopology:
        request = self._request
        return ReplayTopology(request.shard_addresses, request.retired_actor_ids)


class ActorWorker(Worker):
    """Runs one actor."""

    def __init__(self, context: WorkerContext, store: KeyValueStore, assignment: ActorAssignment) -> None:
        super().__init__(context)
        self._start_loop(lambda: self._run_actor(ControlChannel(store, context.generation), assignment))

    def _run_actor(self, channel: ControlChannel, assignment: ActorAssignment) -> None:
        import torch

        from qfleet.cluster.actor_builder import build_actor

        torch.set_num_threads(1)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # Simulators inherit the signal mask.
        with (
            closing(ReplayWriter(self._plan.episode_schema, self._context.secret)) as replay,
            build_actor(self._plan, assignment, replay, channel, self._events.put) as actor,
        ):
            self._metrics_server.register_source("actor", actor.get_metrics)
            while not (actor.is_finished or self._request.should_stop):
                actor.sync_with_learner(self._request.active_ranks)
                deadline_s = time.monotonic() + _POLL_INTERVAL_S
                while (remaining_s := deadline_s - time.monotonic()) > 0:
                    actor.step(remaining_s)
                self._record_progress()


class StoreWorker(Worker, InMemoryStore):
    """Serves a `KeyValueStore` through Ray calls, when Redis is unavailable."""

    def __init__(self, context: WorkerContext) -> None:
        Worker.__init__(self, context)
        InMemoryStore.__init__(self)


@dataclass(frozen=True)
class RayStore:
    """The `KeyValueStore` client of a `StoreWorker`. Each method blocks on one Ray call."""

    worker: Any

    def put(self, key: str, value: bytes) -> None:
        """Set the value of `key`."""
        ray.get(self.worker.put.remote(key, value))

    def get(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it has none."""
        value: bytes | None = ray.get(self.worker.get.remote(key))
        return value

    def get_and_set(self, key: str, value: bytes) -> bytes | None:
        """Set the value of `key` and return its previous value, or None."""
        previous: bytes | None = ray.get(self.worker.get_and_set.remote(key, value))
        return previous

    def delete(self, key: str) -> None:
        """Delete the value of `key`, if it has one."""
        ray.get(self.worker.delete.remote(key))

    def push(self, key: str, value: bytes) -> None:
        """Append `value` to the queue at `key`."""
        ray.get(self.worker.push.remote(key, value))

    def pop_all(self, key: str) -> list[bytes]:
        """Remove and return all values of the queue at `key`, oldest first."""
        values: list[bytes] = ray.get(self.worker.pop_all.remote(key))
        return values
