"""Graceful stopping of a run on a signal, on request, or at its wall-time limit."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNAL_NAMES = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM"}
_DUPLICATE_SIGNAL_WINDOW_S = 0.5
"""Wrappers such as `timeout` deliver one signal twice. A repeat within this interval is ignored."""


class StopSignal:
    """Records whether a run should stop before its last step, and why."""

    def __init__(self, max_wall_s: float | None) -> None:
        self._stop_time = time.monotonic() + (max_wall_s or float("inf"))
        self.requested_by: str | None = None
        """The name of the signal or other source that requested the stop, if any did."""

    @property
    def reason(self) -> str | None:
        """`requested_by`, or "max_wall_s" once that limit is reached. None while the run should continue."""
        return self.requested_by or ("max_wall_s" if time.monotonic() >= self._stop_time else None)

    def request_stop(self, source: str) -> None:
        """Request a graceful stop, with `source` as its reason."""
        self.requested_by, self._stop_time = source, time.monotonic()

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Handle SIGINT and SIGTERM: the first requests a stop, and a later one raises KeyboardInterrupt.

        Does nothing outside the main thread, where Python cannot install handlers.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous_handlers = {number: signal.signal(number, self._handle_signal) for number in _SIGNAL_NAMES}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self.requested_by is None:
            self.request_stop(_SIGNAL_NAMES[signal.Signals(number)])
        elif time.monotonic() - self._stop_time > _DUPLICATE_SIGNAL_WINDOW_S:
            raise KeyboardInterrupt
