"""A pool with one supervised worker process for each environment."""

import enum
import json
import math
import selectors
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qfleet.core.redaction import redact_text
from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import EnvDescriptor, EnvIndices, StepBatch
from qfleet.envs.pools import protocol
from qfleet.envs.pools.base import EnvFailure, SimulatorError, Timeouts
from qfleet.envs.pools.restart_policy import RestartPolicy
from qfleet.envs.pools.worker_client import (
    CLOSE_TIMEOUT_S,
    EXIT_STATUS_TIMEOUT_S,
    OperationTimeout,
    WorkerClient,
)
from qfleet.system.managed_process import ManagedProcess
from qfleet.system.resources import get_cpu_count

_LAUNCH_RETRY_INTERVAL_S = 0.05
"""Interval at which a launch that is due checks for a free CPU."""
_MAX_SELECT_TIMEOUT_S = 3600
_EXIT_TIMEOUT = OperationTimeout("exit", EXIT_STATUS_TIMEOUT_S)


class _Phase(enum.Enum):
    """The lifecycle of an environment, in order. After a failure it returns to STOPPED."""

    STOPPED = enum.auto()
    """The environment has no worker, and is queued for a launch."""
    STARTING = enum.auto()
    """The worker is constructing the environment."""
    READY = enum.auto()
    """The worker has started, and has never been reset."""
    FIRST_RESET_QUEUED = enum.auto()
    """The first reset may launch a game, so it is queued like a launch."""
    FIRST_RESET = enum.auto()
    """The worker is running the first reset."""
    RUNNING = enum.auto()
    """The worker serves resets and steps."""
    TERMINATING = enum.auto()
    """The worker has failed, and the pool waits for the reaper to report the exit status."""


@dataclass(slots=True)
class _EnvState:
    """The supervision state of one environment. Times are values of `time.monotonic()`."""

    index: int
    worker: WorkerClient | None = None
    phase: _Phase = _Phase.STOPPED
    due_time: float = 0.0
    """The deadline of the pending operation. In a queued phase, the earliest time at which it may start."""
    timeout: OperationTimeout | None = None
    """The timeout of the pending operation."""
    expired_timeout: OperationTimeout | None = None
    """In TERMINATING, the timeout that caused the failure, if one did."""
    attempt_start_time: float = math.inf
    """The start time of the active launch or episode."""
    first_seed: int = 0


class SubprocessEnvPool:
    """An `EnvPool` that restarts crashed and hung workers. `poll` launches workers and enforces timeouts.

    An environment can fail at any time. Requests to it are dropped until `poll` reports the `EnvFailure`.
    """

    def __init__(
        self,
        descriptor: EnvDescriptor,
        spec: EnvSpec,
        size: int,
        timeouts: Timeouts,
        launch_delay_s: float = 0.0,
    ) -> None:
        self._descriptor, self._spec, self._stagger_s = descriptor, spec, timeouts.stagger_s
        self._start_timeout = OperationTimeout("start", timeouts.start_s)
        self._first_reset_timeout = OperationTimeout("start (first reset)", timeouts.start_s)
        self._reset_timeout = OperationTimeout("reset", timeouts.reset_s)
        self._step_timeout = OperationTimeout("step", timeouts.step_s)
        self.step_batch = StepBatch(spec, size)
        self._row_views = [_make_row_views(self.step_batch, spec, index) for index in range(size)]
        self._request = np.zeros(1 + spec.n_agents, np.int64)
        self._envs = [_EnvState(index) for index in range(size)]
        self._ready_mask = np.zeros(size, np.bool_)
        self._restart_policy = RestartPolicy(size)
        self._selector = selectors.DefaultSelector()
        self._exiting_processes: list[ManagedProcess] = []
        self._cpu_count = get_cpu_count()
        self._next_launch_times = {
            _Phase.STOPPED: time.monotonic() + launch_delay_s,
            _Phase.FIRST_RESET_QUEUED: 0.0,
        }
        self._next_check_time = 0.0
        self._updated_indices: list[int] = []
        self._failures: list[EnvFailure] = []
        self._has_new_ready_env = False
        self._check_timeouts_and_launch(time.monotonic())

    def get_ready_mask(self) -> NDArray[np.bool_]:
        """Return whether each environment's worker has started and reported the expected spec."""
        return self._ready_mask.copy()

    def reset(self, env_indices: EnvIndices, seeds: NDArray[np.int64]) -> None:
        """Send a reset to each of `env_indices`. A worker's first reset is queued, and sent by `poll`."""
        now = time.monotonic()
        for index, seed in zip(env_indices.tolist(), seeds.tolist(), strict=True):
            env = self._envs[index]
            if env.phase is _Phase.RUNNING:
                env.attempt_start_time = now
                self._send_reset(env, seed, self._reset_timeout, now)
            elif env.phase is _Phase.READY:
                env.phase, env.first_seed = _Phase.FIRST_RESET_QUEUED, seed
                env.attempt_start_time = env.due_time = self._next_check_time = now

    def step(self, env_indices: EnvIndices, actions: NDArray[np.int64]) -> None:
        """Send each row of `actions` to the corresponding worker."""
        now = time.monotonic()
        self._request[0] = protocol.STEP
        for index, joint_action in zip(env_indices.tolist(), actions, strict=True):
            env = self._envs[index]
            if env.phase is _Phase.RUNNING:
                self._request[1:] = joint_action
                self._send_request(env, self._step_timeout, now)

    def poll(self, timeout_s: float) -> tuple[EnvIndices, list[EnvFailure]]:
        """Return the updated indices and the new failures. Raises SimulatorError if restarts cannot help."""
        now = time.monotonic()
        deadline = now + timeout_s
        while True:
            wake_time = min(deadline, self._next_check_time, now + _MAX_SELECT_TIMEOUT_S)
            for key, _ in self._selector.select(wake_time - now):
                self._handle_readable(key.data)
            # `now` predates the reads, so a response that was already in a socket never counts as late.
            if now >= self._next_check_time:
                self._check_timeouts_and_launch(now)
            if self._updated_indices or self._failures or self._has_new_ready_env or now >= deadline:
                break
            now = time.monotonic()
        result = np.array(sorted(self._updated_indices), np.int64), self._failures
        self._updated_indices, self._failures, self._has_new_ready_env = [], [], False
        return result

    def close(self) -> None:
        """Close all workers, and wait a bounded time for them to exit."""
        for env in self._envs:
            if env.worker is not None:
                self._stop_worker(env)
        self._selector.close()
        deadline = time.monotonic() + CLOSE_TIMEOUT_S + EXIT_STATUS_TIMEOUT_S
        while self._exiting_processes:
            self._exiting_processes.pop().wait(deadline - time.monotonic())

    def _send_reset(self, env: _EnvState, seed: int, timeout: OperationTimeout, now: float) -> None:
        self._request[:2] = protocol.RESET, seed
        self._send_request(env, timeout, now)

    def _send_request(self, env: _EnvState, timeout: OperationTimeout, now: float) -> None:
        assert env.worker is not None
        env.worker.send(self._request.data)
        self._set_deadline(env, timeout, now)

    def _set_deadline(self, env: _EnvState, timeout: OperationTimeout, now: float) -> None:
        env.timeout, env.due_time = timeout, now + timeout.duration_s
        self._next_check_time = min(self._next_check_time, env.due_time)

    def _handle_readable(self, env: _EnvState) -> None:
        """Read from the worker's socket or, in TERMINATING, from its reaper's."""
        assert env.worker is not None and env.timeout is not None
        if env.phase is _Phase.TERMINATING:
            if not env.worker.process.is_alive():
                self._handle_failure(env, env.worker.describe_failure(env.expired_timeout))
            return
        try:
            response = env.worker.receive()
        except EOFError:
            env.worker.process.terminate(CLOSE_TIMEOUT_S)
            self._mark_terminating(env, None)
            return
        if response is None:
            # The worker could not write the rest of a large response until this part was read.
            self._set_deadline(env, env.timeout, time.monotonic())
            return
        response_type, body = response
        if response_type in (protocol.TIMESTEP, protocol.FINAL_TIMESTEP):
            for row_view, record_slice in self._row_views[env.index]:
                row_view[:] = body[record_slice]
            self._updated_indices.append(env.index)
            env.phase, env.due_time = _Phase.RUNNING, math.inf
            if response_type == protocol.FINAL_TIMESTEP:
                env.attempt_start_time = math.inf
                self._restart_policy.record_success(env.index)
        else:
            self._handle_text_response(env, response_type, str(body, "utf-8"))

    def _handle_text_response(self, env: _EnvState, response_type: int, text: str) -> None:
        if response_type == protocol.CONFIG_ERROR and self._ready_mask[env.index]:
            # A restart would discard exactly the episodes that raise this error, and so bias the rest.
            raise SimulatorError(f"{self._descriptor.name}: {redact_text(text, self._descriptor.args)}")
        if response_type != protocol.SPEC:
            self._handle_failure(env, text)
        elif (spec := EnvSpec.from_dict(json.loads(text))) != self._spec:
            self._handle_failure(env, f"The environment's spec changed: expected {self._spec}, found {spec}.")
        else:
            env.phase, env.due_time, env.attempt_start_time = _Phase.READY, math.inf, math.inf
            self._ready_mask[env.index] = self._has_new_ready_env = True
            self._next_check_time = 0.0

    def _check_timeouts_and_launch(self, now: float) -> None:
        """Enforce the deadlines, start the queued operations that are due, and schedule the next check."""
        self._enforce_deadlines(now)
        queued_envs = [
            env
            for phase in (_Phase.FIRST_RESET_QUEUED, _Phase.STOPPED)
            for env in self._envs
            if env.phase is phase
        ]
        if any(self._get_due_time(env) <= now for env in queued_envs):
            free_cpus = self._cpu_count - sum(self._is_starting_on_cpu(env, now) for env in self._envs)
            for env in queued_envs:
                if free_cpus > 0 and self._get_due_time(env) <= now:
                    self._start_queued_operation(env)
                    free_cpus -= 1
        self._next_check_time = min(
            due_time if due_time > now else now + _LAUNCH_RETRY_INTERVAL_S
            for due_time in map(self._get_due_time, self._envs)
        )

    def _enforce_deadlines(self, now: float) -> None:
        for env in self._envs:
            if env.worker is None or env.phase is _Phase.FIRST_RESET_QUEUED or env.due_time > now:
                continue
            if env.phase is _Phase.TERMINATING:
                self._handle_failure(env, env.worker.describe_failure(env.expired_timeout))
            else:
                env.worker.interrupt()
                self._mark_terminating(env, env.timeout)

    def _get_due_time(self, env: _EnvState) -> float:
        """Return `env.due_time`, postponed in a queued phase by the stagger between launches."""
        return max(env.due_time, self._next_launch_times.get(env.phase, 0.0))

    def _is_starting_on_cpu(self, env: _EnvState, now: float) -> bool:
        """Return whether `env` occupies a CPU with its launch or its first reset.

        After a quarter of the start timeout it may be hung in a busy loop, and no longer counts.
        """
        if env.worker is None or env.phase not in (_Phase.STARTING, _Phase.FIRST_RESET):
            return False
        return env.due_time - now > 0.75 * self._start_timeout.duration_s and env.worker.is_using_cpu()

    def _start_queued_operation(self, env: _EnvState) -> None:
        """Send the first reset of `env`, or launch its worker."""
        now = time.monotonic()
        self._next_launch_times[env.phase] = now + self._stagger_s
        if env.phase is _Phase.FIRST_RESET_QUEUED:
            env.phase = _Phase.FIRST_RESET
            self._send_reset(env, env.first_seed, self._first_reset_timeout, now)
        else:
            self._exiting_processes = [process for process in self._exiting_processes if process.is_alive()]
            env.worker = WorkerClient(self._descriptor)
            env.phase, env.attempt_start_time = _Phase.STARTING, now
            self._selector.register(env.worker.socket, selectors.EVENT_READ, env)
            self._set_deadline(env, self._start_timeout, now)

    def _mark_terminating(self, env: _EnvState, expired_timeout: OperationTimeout | None) -> None:
        """Stop reading the worker's socket, and monitor its reaper for the exit status."""
        assert env.worker is not None
        self._selector.unregister(env.worker.socket)
        self._selector.register(env.worker.process, selectors.EVENT_READ, env)
        env.phase, env.expired_timeout = _Phase.TERMINATING, expired_timeout
        self._set_deadline(env, _EXIT_TIMEOUT, time.monotonic())

    def _stop_worker(self, env: _EnvState) -> None:
        worker = env.worker
        assert worker is not None
        self._selector.unregister(worker.process if env.phase is _Phase.TERMINATING else worker.socket)
        worker.close()
        self._exiting_processes.append(worker.process)
        env.worker, env.phase, env.attempt_start_time = None, _Phase.STOPPED, math.inf
        self._ready_mask[env.index] = False

    def _handle_failure(self, env: _EnvState, cause: str) -> None:
        """Stop the worker and schedule its restart. Raises SimulatorError if restarts are exhausted."""
        now, cause = time.monotonic(), redact_text(cause, self._descriptor.args)
        # A failed launch does not count toward the limit while another launch has succeeded.
        is_counted = self._ready_mask[env.index] or not self._ready_mask.any()
        start_time = min(env.attempt_start_time, now) if is_counted else None
        backoff_s = self._restart_policy.record_failure(env.index, start_time)
        self._stop_worker(env)
        env.due_time, self._next_check_time = now + backoff_s, 0.0
        oldest_active_start_time = min(other.attempt_start_time for other in self._envs)
        if self._restart_policy.is_exhausted(env.index, oldest_active_start_time):
            raise SimulatorError(f"{self._descriptor.name} fails every time. The last failure:\n{cause}")
        self._failures.append(EnvFailure(env.index, cause))


def _make_row_views(step_batch: StepBatch, spec: EnvSpec, index: int) -> list[tuple[memoryview, slice]]:
    """Return, for each field, a byte view of row `index` of `step_batch` and its slice of a record."""
    return [
        (getattr(step_batch, name)[index : index + 1].data.cast("B"), slice(offset, offset + dtype.itemsize))
        for name, (dtype, offset, *_) in (protocol.make_record_dtype(spec).fields or {}).items()
    ]
