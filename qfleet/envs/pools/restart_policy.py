"""The backoff before a failed environment restarts, and the limit on consecutive failures."""

from dataclasses import dataclass

_INITIAL_BACKOFF_S = 0.05
_MAX_BACKOFF_EXPONENT = 16
_MIN_FAILURES_OF_ONE_ENV = 3


@dataclass(frozen=True)
class _Limits:
    max_consecutive_failures: int
    max_backoff_s: float


_LIMITS_BEFORE_FIRST_SUCCESS = _Limits(max_consecutive_failures=12, max_backoff_s=0.4)
_LIMITS_AFTER_FIRST_SUCCESS = _Limits(max_consecutive_failures=40, max_backoff_s=4.0)


class RestartPolicy:
    """Stops restarts after 12 consecutive failed attempts, or 40 once the pool has completed an episode.

    An attempt is a launch or an episode. Attempts are ordered by start time, because a crash is faster than a
    complete episode. An environment that crashes in half its episodes therefore exhausts the policy with
    probability 2**-12 at the start, and 2**-40 per episode later. One environment must also have failed three
    consecutive times, so that a single event that kills all workers does not end the run.
    """

    def __init__(self, size: int) -> None:
        self._limits = _LIMITS_BEFORE_FIRST_SUCCESS
        self._failure_counts = [0] * size
        self._failed_start_times: list[float] = []

    def record_success(self, env_index: int) -> None:
        """Record that `env_index` completed an episode."""
        self._limits = _LIMITS_AFTER_FIRST_SUCCESS
        self._failure_counts[env_index] = 0
        self._failed_start_times.clear()

    def record_failure(self, env_index: int, start_time: float | None) -> float:
        """Record a failed attempt, and return the backoff in seconds before `env_index` restarts.

        An attempt whose `start_time` is None increases the backoff, but not the pool's failure count.
        """
        self._failure_counts[env_index] += 1
        if start_time is not None:
            self._failed_start_times.append(start_time)
        exponent = min(self._failure_counts[env_index] - 1, _MAX_BACKOFF_EXPONENT)
        return min(_INITIAL_BACKOFF_S * 2.0**exponent, self._limits.max_backoff_s)

    def is_exhausted(self, env_index: int, oldest_active_start_time: float) -> bool:
        """Return whether to stop restarting after a failure of `env_index`.

        Attempts that started after `oldest_active_start_time` are not counted, since that one may succeed.
        """
        failure_count = sum(start_time <= oldest_active_start_time for start_time in self._failed_start_times)
        return (
            failure_count >= self._limits.max_consecutive_failures
            and self._failure_counts[env_index] >= _MIN_FAILURES_OF_ONE_ENV
        )
