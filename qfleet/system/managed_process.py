"""A subprocess whose descendants and temporary files are removed when it exits or its parent dies."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_REAPER_PATH = str(Path(__file__).with_name("reaper.py"))
_control_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_control_sockets() -> None:
    """Close a forked child's copies, which would prevent the reapers from detecting the parent's death."""
    for control_socket in _control_sockets:
        control_socket.close()


os.register_at_fork(after_in_child=_close_control_sockets)


@dataclass(frozen=True)
class ExitStatus:
    """How a managed process ended."""

    status: int | None
    """The exit code, or the negated signal number. None if the reaper was killed before it reported."""
    output: str
    """The last few kilobytes of the combined stdout and stderr."""

    def __str__(self) -> str:
        """Return a verb phrase, such as "exited with code 1.", to follow the process's name."""
        if self.status is None:
            description = "ended because its reaper process was killed"
        elif self.status >= 0:
            description = f"exited with code {self.status}"
        else:
            signal_names = {number.value: number.name for number in signal.Signals}
            description = f"was killed by {signal_names.get(-self.status, f'signal {-self.status}')}"
        return f"{description}.{self.format_output_tail()}"

    def format_output_tail(self) -> str:
        """Return `output` as a suffix for an error message, or an empty string if there is no output."""
        return f" Its last output:\n{self.output.strip()}" if self.output.strip() else ""


class ManagedProcess:
    """Runs `argv` under a reaper process, which kills its descendants and removes its temporary directory.

    The reaper is in another session and is not the caller's child, so neither Ctrl-C nor Ray signals it.
    Garbage-collecting this handle kills the process. `env` replaces the whole environment, as in `Popen`.
    """

    def __init__(
        self,
        argv: Sequence[str],
        *,
        pass_fds: Sequence[int] = (),
        stdin_text: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._control_socket, reaper_socket = socket.socketpair()
        self._control_socket.setblocking(False)
        _control_sockets.add(self._control_socket)
        self._partial_message = b""
        self._start_message: dict[str, Any] | None = None
        self._exit_status: ExitStatus | None = None
        with reaper_socket, tempfile.TemporaryFile() as stdin:
            stdin.write((stdin_text or "").encode())
            stdin.seek(0)
            reaper_fd = reaper_socket.fileno()
            self._launcher = subprocess.Popen(
                [sys.executable, "-P", _REAPER_PATH, str(reaper_fd), ",".join(map(str, pass_fds)), *argv],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                pass_fds=(reaper_fd, *pass_fds),
                env=env,
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        """The process's ID. Blocks until it has started. Raises ChildProcessError if it could not start."""
        pid: int | None = self._wait_for_start()["pid"]
        if pid is None:
            raise ChildProcessError(f"The command {self.wait()}")
        return pid

    @property
    def temporary_directory(self) -> Path:
        """The process's TMPDIR, which only this user can access. Blocks until the process has started."""
        return Path(self._wait_for_start()["temporary_directory"])

    def has_started(self) -> bool:
        """Return whether the reaper has reported the launch. Does not block."""
        self._read_messages(0)
        return self._start_message is not None

    def is_alive(self) -> bool:
        """Return whether the exit status is still unknown. Does not block."""
        return self.wait(0) is None

    def fileno(self) -> int:
        """Return a file descriptor that is readable when `has_started` or `is_alive` may have changed."""
        return self._control_socket.fileno()

    def terminate(self, grace_period_s: float = 0.0) -> None:
        """Kill the process unless it exits within `grace_period_s`. Does not block."""
        with contextlib.suppress(ConnectionError, BlockingIOError):
            self._control_socket.send(f"{grace_period_s}\n".encode())

    def wait(self, timeout_s: float | None = None) -> ExitStatus | None:
        """Return the exit status once the process has been cleaned up, or None after `timeout_s`."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while self._exit_status is None:
            if not self._read_messages(None if deadline is None else deadline - time.monotonic()):
                break
        return self._exit_status

    def wait_for_port(self, host: str, port: int, timeout_s: float) -> None:
        """Block until `host:port` accepts a connection.

        Raises ChildProcessError if the process exits, or TimeoutError after `timeout_s`. Either message is a
        verb phrase to follow the process's name.
        """
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            if exit_status := self.wait(0.02):
                raise ChildProcessError(str(exit_status))
            with socket.socket() as probe:
                if probe.connect_ex((host, port)) == 0:
                    return
        raise TimeoutError(f"did not accept connections on {host}:{port} within {timeout_s:g} s.")

    def __del__(self) -> None:
        self._control_socket.close()

    def _wait_for_start(self) -> dict[str, Any]:
        while self._start_message is None:
            if self._exit_status is not None:
                raise ChildProcessError(f"The command {self._exit_status}")
            self._read_messages(None)
        return self._start_message

    def _read_messages(self, timeout_s: float | None) -> bool:
        """Process the reaper's messages. Return whether the socket became readable within `timeout_s`."""
        poll = select.poll()
        poll.register(self._control_socket, select.POLLIN)
        timeout_ms = None if timeout_s is None else max(timeout_s, 0) * 1000
        if self._exit_status is not None or not poll.poll(timeout_ms):
            return False
        try:
            data = self._control_socket.recv(65536)
        except ConnectionError:
            data = b""
        *lines, self._partial_message = (self._partial_message + data).split(b"\n")
        for message in map(json.loads, lines):
            if self._start_message is None:
                self._start_message = message
            else:
                self._exit_status = ExitStatus(**message)
        if not data:
            self._exit_status = ExitStatus(None, "")
            if self._start_message is not None:
                _clean_up_orphans(self._start_message["temporary_directory"])
        if self._exit_status is None:
            self._launcher.poll()
        else:
            self._launcher.wait()
        return True


def _clean_up_orphans(temporary_directory: str) -> None:
    """Clean up after a killed reaper: kill the processes that inherited this TMPDIR, and remove it."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TMPDIR") == temporary_directory:
                process.kill()
    shutil.rmtree(temporary_directory, ignore_errors=True)
