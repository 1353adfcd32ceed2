"""The supervisor of one `ManagedProcess`. Usage: `reaper.py CONTROL_FD FD,FD,... COMMAND...`.

Each environment has a reaper, so this file runs as a script and imports nothing from qfleet. It writes two
JSON lines to the control socket: one when the command has started, and one when cleanup is complete. A number
that it reads from the socket is the command's grace period in seconds. EOF means that the parent has died.
"""

import contextlib
import ctypes
import json
import math
import os
import select
import signal
import subprocess
import sys
import tempfile
import time

TAIL_BYTES = 4096
"""The amount of the command's most recent output that is kept."""
_EXEC_FAILURE_STATUS = 127
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


class Reaper:
    """Runs one command as a Linux subreaper, so that the command's orphans become its children."""

    def __init__(self, control_fd: int) -> None:
        self._control_fd = control_fd
        self._pid: int | None = None
        self._status: int | None = None
        self._output_tail = b""
        self._output_read_fd, self._output_write_fd = os.pipe()
        os.set_blocking(self._output_read_fd, False)
        self._signal_read_fd, signal_write_fd = os.pipe()
        os.set_blocking(signal_write_fd, False)
        signal.set_wakeup_fd(signal_write_fd, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def run(self, argv: list[str], pass_fds: list[int]) -> None:
        """Run `argv` with `pass_fds` and a private TMPDIR, clean up after it, and report its exit status."""
        with tempfile.TemporaryDirectory(prefix="qfleet-", ignore_cleanup_errors=True) as directory:
            try:
                self._start_command(argv, pass_fds, directory)
                self._monitor_command()
            finally:
                self._kill_descendants()
        while self._read_output():
            pass
        self._send_message(status=self._status, output=self._output_tail.decode(errors="replace"))

    def _start_command(self, argv: list[str], pass_fds: list[int], temporary_directory: str) -> None:
        try:
            # Stored, because a garbage-collected Popen reaps its process and discards the exit status.
            self._command = subprocess.Popen(
                argv,
                stdout=self._output_write_fd,
                stderr=self._output_write_fd,
                pass_fds=pass_fds,
                env={**os.environ, "TMPDIR": temporary_directory},
                process_group=0,
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
            self._pid = self._command.pid
        except OSError as error:
            self._status, self._output_tail = _EXEC_FAILURE_STATUS, str(error).encode()
        for fd in pass_fds:
            os.close(fd)
        self._send_message(pid=self._pid, temporary_directory=temporary_directory)

    def _monitor_command(self) -> None:
        """Block until the command exits, its grace period expires, or a termination signal arrives."""
        poll = select.poll()
        for fd in (self._control_fd, self._output_read_fd, self._signal_read_fd):
            poll.register(fd, select.POLLIN)
        deadline = math.inf
        while self._status is None and (remaining_s := deadline - time.monotonic()) > 0:
            for fd, _ in poll.poll(min(remaining_s, 3600) * 1000):
                if fd == self._output_read_fd:
                    self._read_output()
                elif fd == self._control_fd:
                    deadline = min(deadline, time.monotonic() + self._read_grace_period_s())
                elif set(os.read(fd, 4096)) == {signal.SIGCHLD}:
                    self._reap_children()
                else:
                    return

    def _read_grace_period_s(self) -> float:
        """Return the shortest requested grace period, or 0 if the control socket is closed."""
        try:
            return min(map(float, os.read(self._control_fd, 4096).split()), default=0.0)
        except ConnectionError:
            return 0.0

    def _read_output(self) -> bool:
        """Append the available output to the tail, and return whether there was any."""
        try:
            self._output_tail = (self._output_tail + os.read(self._output_read_fd, 65536))[-TAIL_BYTES:]
        except BlockingIOError:
            return False
        return True

    def _reap_children(self) -> bool:
        """Reap the children that have exited, and return whether any child remains."""
        try:
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return True
                if pid == self._pid:
                    self._status = os.waitstatus_to_exitcode(wait_status)
        except ChildProcessError:
            return False

    def _kill_descendants(self) -> None:
        """Kill all descendants. Orphans are reparented here, so none remains once no child remains."""
        while self._reap_children():
            import psutil  # Imported late, because it would add several megabytes to every idle reaper.

            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.005)

    def _send_message(self, **fields: object) -> None:
        with contextlib.suppress(ConnectionError):
            os.write(self._control_fd, json.dumps(fields).encode() + b"\n")


if __name__ == "__main__":
    # Ray kills a worker's direct children with the worker. After the fork, the reaper is not one of them.
    if os.fork() == 0:
        Reaper(int(sys.argv[1])).run(sys.argv[3:], [int(fd) for fd in sys.argv[2].split(",") if fd])
    os._exit(0)
