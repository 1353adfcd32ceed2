"""The parent's non-blocking connection to one worker process."""

import contextlib
import json
import os
import signal
import socket
import sys
from dataclasses import asdict
from typing import NamedTuple

import psutil

from qfleet.core.arguments import encode_json_value
from qfleet.envs.interface import EnvDescriptor
from qfleet.envs.pools import protocol
from qfleet.system.code_snapshot import get_active_snapshot
from qfleet.system.managed_process import ManagedProcess

CLOSE_TIMEOUT_S = 2.0
"""Time for a worker to close its environment before it is killed."""
EXIT_STATUS_TIMEOUT_S = 3.0
"""Time to wait for the reaper to report the exit status of a terminated worker."""
_STACK_DUMP_TIMEOUT_S = 0.3
_RECEIVE_BYTES = 65536

# The parent's `sys.path` is appended, so the worker can import the same modules and none is shadowed.
_BOOTSTRAP_SOURCE = (
    "import sys; _, fd, *path = sys.argv; del sys.argv[1:]; "
    "sys.path += [p for p in path if p not in sys.path]; "
    "from qfleet.envs.pools.worker import main; main(int(fd))"
)


class OperationTimeout(NamedTuple):
    """A timeout, with the name of its operation for error messages."""

    operation: str
    duration_s: float


class WorkerClient:
    """Starts a worker process for `descriptor`, and exchanges messages with it. No method blocks."""

    def __init__(self, descriptor: EnvDescriptor) -> None:
        self.socket, child_socket = socket.socketpair()
        self.socket.setblocking(False)
        self._buffer = bytearray()
        with child_socket:
            child_fd = child_socket.fileno()
            self.process = ManagedProcess(
                [sys.executable, "-P", "-u", "-c", _BOOTSTRAP_SOURCE, str(child_fd), *filter(None, sys.path)],
                pass_fds=[child_fd],
                stdin_text=json.dumps([encode_json_value(asdict(descriptor)), get_active_snapshot().modules]),
                env={"OMP_NUM_THREADS": "1", **os.environ},
            )

    def send(self, request: memoryview) -> None:
        """Send `request`. If the worker has exited, the next `receive` reports it.

        At most one small request is outstanding, so it always fits in the socket's buffer.
        """
        with contextlib.suppress(ConnectionError):
            self.socket.send(request)

    def receive(self) -> tuple[int, memoryview] | None:
        """Return a response's type and body, or None if incomplete. Raises EOFError on disconnection."""
        while True:
            try:
                data = self.socket.recv(_RECEIVE_BYTES)
            except BlockingIOError:
                return None
            except ConnectionError:
                raise EOFError from None
            if not data:
                raise EOFError
            self._buffer += data
            if len(self._buffer) >= protocol.HEADER.size:
                response_type, body_length = protocol.HEADER.unpack_from(self._buffer)
                end = protocol.HEADER.size + body_length
                if len(self._buffer) >= end:
                    response, self._buffer = self._buffer, self._buffer[end:]
                    return response_type, memoryview(response)[protocol.HEADER.size : end]

    def is_using_cpu(self) -> bool:
        """Return whether the worker is launching, runnable or waiting for disk I/O, as opposed to idle."""
        try:
            return not self.process.has_started() or psutil.Process(self.process.pid).status() in (
                psutil.STATUS_RUNNING,
                psutil.STATUS_DISK_SLEEP,
            )
        except (psutil.Error, ChildProcessError):
            return False

    def close(self) -> None:
        """Close the socket, which makes the worker close its environment. Kill it after `CLOSE_TIMEOUT_S`."""
        self.socket.close()
        self.process.terminate(CLOSE_TIMEOUT_S)

    def interrupt(self) -> None:
        """Terminate a hung worker, after signaling it to print its stack."""
        if self.process.has_started() and self.process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, signal.SIGUSR1)
        self.process.terminate(_STACK_DUMP_TIMEOUT_S)

    def describe_failure(self, expired_timeout: OperationTimeout | None) -> str:
        """Return the error message for a worker that timed out, or that exited without a traceback."""
        exit_status = self.process.wait(0)
        if expired_timeout is None:
            return f"The environment's process {exit_status or 'closed its connection.'}"
        operation, duration_s = expired_timeout
        output_tail = exit_status.format_output_tail() if exit_status else ""
        return f"The environment exceeded its {operation} timeout of {duration_s:g} s.{output_tail}"
