"""The driver's handle to one worker process, and the failure detection based on its heartbeats."""

import math
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from qfleet.cluster.ray_runtime.workers import HeartbeatRequest, HeartbeatResponse, WorkerInfo
from qfleet.config.run_config import SupervisionConfig
from qfleet.core.errors import RecoverableError, RunError
from qfleet.messaging.events import EventSink


@dataclass
class WorkerHandle:
    """Exchanges heartbeats with one `Worker`. No method blocks on the worker."""

    name: str
    """The worker's name in messages, capitalized, such as `Actor 0`."""
    ray_actor: Any
    supervision: SupervisionConfig
    interval_s: float
    """Time from a heartbeat response to the next request."""
    can_queue: bool = False
    """Whether the worker may wait indefinitely for a node with capacity, instead of a start timeout."""
    info: WorkerInfo | None = None
    """None until the first response."""
    has_exited: bool = False
    """Whether the worker's loop has returned. Its process lives until `kill`."""
    _pending_response: Any = None
    _progress_count: int | None = None
    _since_response_s: float = 0.0
    _since_progress_s: float = 0.0

    def poll(self, elapsed_s: float, request: HeartbeatRequest, emit_event: EventSink) -> None:
        """Forward the worker's events, and send `request` if it is due.

        `elapsed_s` is the time since the last call. Raise RecoverableError if the worker died, timed out,
        stalled or reported a RecoverableError, and RunError if it reported any other RunError.
        """
        self._since_response_s += elapsed_s
        self._since_progress_s += elapsed_s
        if self._pending_response and ray.wait([self._pending_response], timeout=0)[0]:
            try:
                response = ray.get(self._pending_response)
            except RayError as error:
                raise RecoverableError(f"{self.name} died.\n{error}") from None
            self._handle_response(response, emit_event)
        self._check_timeout()
        is_due = self._since_response_s >= self.interval_s or not self.info or request.should_stop
        if is_due and not self._pending_response:
            self._pending_response = self.ray_actor.exchange_heartbeat.remote(request)

    def kill(self) -> None:
        """Kill the worker's process."""
        ray.kill(self.ray_actor)

    def _check_timeout(self) -> None:
        waited_s = self._since_response_s
        if self.info:
            if waited_s > (silence_s := self.supervision.silence_s):
                raise RecoverableError(
                    f"{self.name} sent no heartbeat for {waited_s:.0f} s "
                    f"(supervision.silence_s={silence_s:g})."
                )
        elif waited_s > (start_timeout_s := math.inf if self.can_queue else self.supervision.stall_s):
            raise RecoverableError(
                f"{self.name} did not start within {waited_s:.0f} s "
                f"(supervision.stall_s={start_timeout_s:g})."
            )

    def _handle_response(self, response: HeartbeatResponse, emit_event: EventSink) -> None:
        self._pending_response, self._since_response_s = None, 0.0
        self.info, self.has_exited = response.worker_info, response.has_exited
        for event in response.events:
            emit_event(event)
        if isinstance(response.failure, RecoverableError):
            raise RecoverableError(f"{self.name} failed: {response.failure}")
        if response.failure:
            raise RunError(f"{self.name} failed: {response.failure}")
        progress_count = response.progress_count
        if progress_count is None or progress_count != self._progress_count or response.has_exited:
            self._progress_count, self._since_progress_s = progress_count, 0.0
        elif self._since_progress_s > self.supervision.stall_s:
            raise RecoverableError(
                f"{self.name} made no progress for {self._since_progress_s:.0f} s "
                f"(supervision.stall_s={self.supervision.stall_s:g})."
            )
