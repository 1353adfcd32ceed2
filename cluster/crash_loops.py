"""Detection of a process that fails repeatedly while the run makes no progress."""

from qfleet.core.errors import RunError

MAX_CONSECUTIVE_FAILURES = 5


class CrashLoopDetector:
    """Counts each process's consecutive failures without progress."""

    def __init__(self) -> None:
        self._history: dict[str, tuple[int, int]] = {}
        """By process name: the progress at its last failure, and its number of consecutive failures."""

    def record_failure(self, process_name: str, progress: int, cause: str) -> None:
        """Count a failure. The count restarts if `progress` has increased since the process's last one.

        Raise RunError when the count reaches `MAX_CONSECUTIVE_FAILURES`.
        """
        previous_progress, failure_count = self._history.get(process_name, (progress, 0))
        failure_count = 1 if progress > previous_progress else failure_count + 1
        self._history[process_name] = progress, failure_count
        if failure_count >= MAX_CONSECUTIVE_FAILURES:
            raise RunError(
                f"Detected a crash loop: {failure_count} consecutive failures without progress. "
                f"Last failure: {cause}"
            )
