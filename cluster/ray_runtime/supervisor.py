"""The driver's supervision of the Ray workers of one generation."""

import secrets
import shutil
import socket
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count
from pathlib import Path

import ray

from qfleet.cluster.crash_loops import CrashLoopDetector
from qfleet.cluster.plan import ResumePoint, RunPlan
from qfleet.cluster.prometheus import MetricsServer
from qfleet.cluster.ray_runtime.placement import Role, launch_worker
from qfleet.cluster.ray_runtime.redis_monitor import RedisMonitor
from qfleet.cluster.ray_runtime.redis_store import RedisServer
from qfleet.cluster.ray_runtime.worker_handle import WorkerHandle
from qfleet.cluster.ray_runtime.workers import (
    ActorWorker,
    HeartbeatRequest,
    LearnerWorker,
    RayStore,
    ShardWorker,
    StoreWorker,
    Worker,
    WorkerContext,
)
from qfleet.core.errors import RecoverableError, RunError
from qfleet.core.redaction import redact_text
from qfleet.messaging.control_channel import KeyValueStore
from qfleet.runs.directory import ProcessInfo
from qfleet.runs.logger import RunLogger
from qfleet.system.signals import StopSignal

_POLL_INTERVAL_S = 0.1
_MAX_ELAPSED_S = 1.0
"""The maximum time that one poll counts toward a timeout.

Without it, workers that were suspended together with the driver would time out.
"""
_HEARTBEAT_INTERVAL_S = 0.4
"""The interval for all workers except the learner, which is sent a request at every poll."""
_SHUTDOWN_TIMEOUT_S = 5.0


class Supervisor:
    """Starts one process for the learner, for each shard and for each actor, and monitors them.

    It restarts a failed actor, shard or managed Redis server. A failure of the learner or of the embedded
    store ends the generation with a RecoverableError.
    """

    def __init__(
        self, plan: RunPlan, resume_point: ResumePoint, logger: RunLogger, cleanup: ExitStack
    ) -> None:
        """Start the processes, and register their termination with `cleanup`."""
        self._plan, self._logger = plan, logger
        self._context = WorkerContext(plan, resume_point.generation, secrets.token_hex(32), str(Path.home()))
        self._node_ip = ray.util.get_node_ip_address()
        self._workers: dict[tuple[Role, int], WorkerHandle] = {}
        self._assignments = list(plan.actor_assignments)
        self._unused_actor_ids = count(len(self._assignments))
        self._request, self._crash_loop_detector = HeartbeatRequest(), CrashLoopDetector()
        self._published_processes: list[ProcessInfo] = []
        self._metrics_server = cleanup.enter_context(closing(MetricsServer(self._node_ip)))
        self._metrics_server.register_source("run", logger.get_metrics)
        self._redis = self._connect_to_redis()
        if self._redis:
            cleanup.callback(self._redis.close)
        cleanup.callback(self._kill_workers)
        self._store = self._redis.store if self._redis else self._start_embedded_store()
        for index in range(plan.config.replay.shards):
            self._start_shard(index)
        self._learner = self._start_worker("Learner", "learner", 0, LearnerWorker, self._store, resume_point)
        for assignment in plan.actor_assignments:
            self._start_actor(assignment.rank)

    def run(self, stop: StopSignal) -> None:
        """Poll the workers until the learner's loop has exited, then stop the actors."""
        last_poll_s = time.monotonic()
        while not self._learner.has_exited:
            time.sleep(_POLL_INTERVAL_S)
            elapsed_s, last_poll_s = min(time.monotonic() - last_poll_s, _MAX_ELAPSED_S), time.monotonic()
            if stop.requested_by and not self._request.should_stop:
                self._logger.log_notice("Stopping after a final checkpoint.")
            self._request = replace(self._request, should_stop=stop.reason is not None)
            self._poll_workers(elapsed_s)
            self._poll_redis(elapsed_s)
            self._update_membership()
            self._publish_processes()
            self._logger.poll()
        self._stop_actors()

    def _poll_workers(self, elapsed_s: float) -> None:
        for (role, index), worker in list(self._workers.items()):
            try:
                worker.poll(elapsed_s, self._request, self._logger.handle_event)
            except RecoverableError as error:
                if role not in ("actor", "shard"):
                    raise
                worker.kill()
                if role == "actor" and self._request.should_stop:
                    del self._workers[role, index]
                    continue
                self._record_failure(worker.name, str(error))
                if role == "shard":
                    self._start_shard(index)
                else:
                    self._replace_actor(index)

    def _poll_redis(self, elapsed_s: float) -> None:
        if self._redis and (cause := self._redis.check_health(elapsed_s)):
            self._record_failure("Redis", cause)
            self._redis.restart_server()

    def _update_membership(self) -> None:
        """Put the started actors' ranks in the request, and the shards' addresses once all have started."""
        self._request = replace(self._request, active_ranks=tuple(self._get_started_actors()))
        shard_infos = [worker.info for (role, _), worker in self._workers.items() if role == "shard"]
        if all(shard_infos):
            addresses = tuple(info.shard_address for info in shard_infos if info)
            self._request = replace(self._request, shard_addresses=addresses)

    def _get_started_actors(self) -> dict[int, WorkerHandle]:
        """Return the actors that have responded to a heartbeat, by rank."""
        workers = self._workers.items()
        return {rank: worker for (role, rank), worker in workers if role == "actor" and worker.info}

    def _record_failure(self, process_name: str, cause: str) -> None:
        """Log the restart of a process. Raise RunError if it is in a crash loop."""
        cause = redact_text(cause, self._plan.config.model_dump())
        self._crash_loop_detector.record_failure(process_name, self._logger.summary["env_steps"], cause)
        headline, _, detail = cause.partition("\n")
        self._logger.record_restart(f"{headline} Restarting it.", detail)

    def _start_worker(
        self, name: str, role: Role, index: int, worker_class: type[Worker], *args: object
    ) -> WorkerHandle:
        """Start `worker_class(context, *args)`, and supervise it in place of any earlier such worker."""
        worker = self._workers[role, index] = WorkerHandle(
            name,
            launch_worker(self._plan, role, index, worker_class, self._context, *args),
            self._plan.config.supervision,
            interval_s=0.0 if role == "learner" else _HEARTBEAT_INTERVAL_S,
            can_queue=role == "actor" and self._plan.allocation is not None,
        )
        return worker

    def _start_shard(self, index: int) -> None:
        self._start_worker(f"Shard {index}", "shard", index, ShardWorker)

    def _start_actor(self, rank: int) -> None:
        self._start_worker(f"Actor {rank}", "actor", rank, ActorWorker, self._store, self._assignments[rank])

    def _replace_actor(self, rank: int) -> None:
        """Retire the id of the failed actor at `rank`, and start an actor with a new id."""
        retired_ids = self._request.retired_actor_ids | {self._assignments[rank].actor_id}
        self._request = replace(self._request, retired_actor_ids=retired_ids)
        self._assignments[rank] = replace(self._assignments[rank], actor_id=next(self._unused_actor_ids))
        self._start_actor(rank)

    def _connect_to_redis(self) -> RedisMonitor | None:
        """Use the server in `config.redis`, or else start one. Return None if Redis is not installed."""
        config = self._plan.config
        if config.redis:
            return RedisMonitor(config.redis, None, config.supervision)
        if shutil.which("redis-server"):
            server = RedisServer(self._node_ip, self._context.secret)
            return RedisMonitor(server.url, server, config.supervision)
        return None

    def _start_embedded_store(self) -> KeyValueStore:
        self._logger.log_notice(
            "There is no redis-server on PATH, so weights go through an embedded store, which is slower."
        )
        return RayStore(self._start_worker("Embedded store", "redis", 0, StoreWorker).ray_actor)

    def _publish_processes(self) -> None:
        """Record the running processes and their metrics addresses, if the processes have changed."""
        infos = {key: worker.info for key, worker in self._workers.items() if worker.info}
        processes = [ProcessInfo(role, info.host, info.pid) for (role, _), info in infos.items()]
        if self._redis and self._redis.server:
            processes.append(ProcessInfo("redis", socket.gethostname(), self._redis.server.process.pid))
        if processes != self._published_processes:
            endpoints = {
                f"{role}-{index}": (info.host, info.metrics_address) for (role, index), info in infos.items()
            }
            endpoints["driver"] = socket.gethostname(), self._metrics_server.address
            self._logger.record_processes(processes, endpoints)
            self._published_processes = processes

    def _stop_actors(self) -> None:
        """Give the actors `_SHUTDOWN_TIMEOUT_S` to close their simulators and send their last events."""
        actors = list(self._get_started_actors().values())
        deadline_s = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        while actors and time.monotonic() < deadline_s:
            actors = [actor for actor in actors if not self._request_actor_stop(actor)]
            time.sleep(_POLL_INTERVAL_S / 5)

    def _request_actor_stop(self, actor: WorkerHandle) -> bool:
        """Send a stop request to `actor`, and return whether it has exited or failed."""
        try:
            actor.poll(0.0, HeartbeatRequest(should_stop=True), self._logger.handle_event)
        except RunError:
            return True
        return actor.has_exited

    def _kill_workers(self) -> None:
        for worker in self._workers.values():
            worker.kill()
