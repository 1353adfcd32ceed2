"""The deadline that all S3 calls of a process share while S3 is unavailable."""

import threading
import time

OUTAGE_TIMEOUT_S = 120.0
RETRY_INTERVAL_S = 1.0
_FAIL_FAST_S = 5.0
"""After the deadline, calls fail without a request for this long, so that a failed run exits promptly."""


class OutageTracker:
    """Tracks an outage from its first failure until each failed operation has succeeded. Thread-safe.

    Operations are tracked separately, so that successful reads do not extend the deadline of failing writes.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._start_s = 0.0
        self._last_failure_s: dict[str, float] = {}
        self._timeout_error: tuple[float, str] | None = None

    def raise_if_timed_out(self) -> None:
        """Raise OSError if a call failed after the deadline within the last `_FAIL_FAST_S`."""
        if (error := self._timeout_error) and time.monotonic() < error[0] + _FAIL_FAST_S:
            raise OSError(error[1])

    def record_failure(self, operation: str, error: OSError) -> float:
        """Record a failure, and return the outage's start time as its ID. Raises OSError on timeout."""
        with self._lock:
            now_s = time.monotonic()
            # An operation that has not been retried for a whole timeout belongs to an earlier outage.
            self._last_failure_s = {
                name: time_s
                for name, time_s in self._last_failure_s.items()
                if now_s - time_s < OUTAGE_TIMEOUT_S
            }
            if not self._last_failure_s:
                self._start_s = now_s
            self._last_failure_s[operation] = now_s
            if now_s - self._start_s >= OUTAGE_TIMEOUT_S:
                self._timeout_error = now_s, f"S3 has been unavailable for {OUTAGE_TIMEOUT_S:g} s: {error}"
                raise OSError(self._timeout_error[1])
            return self._start_s

    def record_success(self, operation: str) -> None:
        """Record that `operation` succeeded. After the fail-fast period, this ends a timed-out outage."""
        with self._lock:
            self._last_failure_s.pop(operation, None)
            if self._timeout_error and time.monotonic() >= self._timeout_error[0] + _FAIL_FAST_S:
                self._timeout_error = None
                self._last_failure_s.clear()


OUTAGE_TRACKER = OutageTracker()
