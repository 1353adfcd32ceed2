"""The driver's health check of Redis. It restarts a server that it manages, and waits for an external one."""

import time
from collections import deque

from qfleet.cluster.ray_runtime.redis_store import (
    MAXMEMORY_HINT,
    RedisServer,
    RedisStore,
    generate_key_prefix,
)
from qfleet.config.run_config import SupervisionConfig
from qfleet.core.errors import RecoverableError, RunError

_PROBE_INTERVAL_S = 0.5
_MAX_KEY_LOSSES = 5
_KEY_LOSS_WINDOW_S = 30.0


class RedisMonitor:
    """Owns a generation's `store` at `url`. `server` is None for an external server, given with `redis=`."""

    def __init__(self, url: str, server: RedisServer | None, supervision: SupervisionConfig) -> None:
        prefix = generate_key_prefix()
        self.store, self.server, self._supervision = RedisStore(url, prefix), server, supervision
        self._probe_store = RedisStore(url, prefix, timeout_s=_PROBE_INTERVAL_S)
        self._since_response_s = 0.0
        self._has_marker = False
        self._key_loss_times_s = deque[float](maxlen=_MAX_KEY_LOSSES)

    def check_health(self, elapsed_s: float) -> str | None:
        """Return why the managed server must be restarted, or None.

        `elapsed_s` is the time since the last call. Raise RunError if an external server stays unreachable,
        or if a server cannot store the run's keys.
        """
        if self.server and (exit_status := self.server.process.wait(0)):
            return f"Redis died.\nredis-server {exit_status}"
        self._since_response_s += elapsed_s
        if self._since_response_s < _PROBE_INTERVAL_S:
            return None
        silence_s, stall_s = self._supervision.silence_s, self._supervision.stall_s
        if (cause := self._probe_server()) is None:
            self._since_response_s = 0.0
        elif self.server and self._since_response_s > silence_s:
            return (
                f"Redis sent no response for {self._since_response_s:.0f} s "
                f"(supervision.silence_s={silence_s:g})."
            )
        elif not self.server and self._since_response_s > stall_s / 2:
            raise RunError(
                f"The Redis server given with redis= has been unreachable for {self._since_response_s:.0f} s "
                f"(half of supervision.stall_s={stall_s:g}): {cause}"
            )
        return None

    def restart_server(self) -> None:
        """Restart the managed server. Raise RecoverableError if it does not start."""
        assert self.server
        self._since_response_s = 0.0
        try:
            self.server.restart()
        except OSError as error:
            raise RecoverableError(f"Redis could not be restarted.\n{error}") from None

    def close(self) -> None:
        """Stop the managed server, or delete the run's keys from an external one."""
        if self.server:
            self.server.close()
        else:
            self._probe_store.clear()

    def _probe_server(self) -> str | None:
        """Return why the server is unavailable, or None. Raise RunError if it cannot store the keys."""
        try:
            is_marker_lost = self._probe_store.get_and_set("marker", b"") is None and self._has_marker
        except RecoverableError as error:
            return str(error)
        self._has_marker = True
        if is_marker_lost and not self.server:
            times_s = self._key_loss_times_s
            times_s.append(time.monotonic())
            if len(times_s) == _MAX_KEY_LOSSES and times_s[-1] - times_s[0] < _KEY_LOSS_WINDOW_S:
                raise RunError(
                    f"Redis dropped this run's keys {_MAX_KEY_LOSSES} times within {_KEY_LOSS_WINDOW_S:g} s, "
                    f"as a server at maxmemory does under an eviction policy. {MAXMEMORY_HINT}"
                )
        return None
