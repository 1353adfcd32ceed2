"""Publishing of the control state and the latest weights to the control channel."""

import math
import time
from collections.abc import Callable

from qfleet.messaging.control_channel import ControlChannel
from qfleet.protos.control_pb2 import ControlState, Weights

_RESTART_CHECK_INTERVAL_S = 0.5


class Publisher:
    """Publishes only what has changed.

    Weights are published at most every `min_interval_s`, and at an average of at most `bytes_per_s`.
    """

    def __init__(self, channel: ControlChannel, bytes_per_s: float, min_interval_s: float) -> None:
        self._channel, self._bytes_per_s, self._min_interval_s = channel, bytes_per_s, min_interval_s
        self._published_state: ControlState | None = None
        self._weights_version = -1
        self._next_weights_time_s = self._next_restart_check_time_s = -math.inf
        self._restart_token = 0

    def detect_store_restart(self) -> bool:
        """Return whether the store has lost its data. If so, the next `publish` publishes everything."""
        if time.monotonic() < self._next_restart_check_time_s:
            return False
        self._restart_token += 1
        self._next_restart_check_time_s = time.monotonic() + _RESTART_CHECK_INTERVAL_S
        if self._channel.swap_restart_token(self._restart_token) == self._restart_token - 1:
            return False
        self._published_state, self._weights_version, self._next_weights_time_s = None, -1, -math.inf
        return True

    def publish(self, state: ControlState, get_weights: Callable[[], Weights]) -> bool:
        """Publish new weights if they are due, set `state.weights_version`, and publish `state`.

        Returns whether `state` differs from the last published one.
        """
        if self._weights_version != state.updates and time.monotonic() >= self._next_weights_time_s:
            self._channel.publish_weights(weights := get_weights())
            self._weights_version = weights.version
            delay_s = max(self._min_interval_s, weights.ByteSize() / self._bytes_per_s)
            self._next_weights_time_s = time.monotonic() + delay_s
        state.weights_version = self._weights_version
        if state == self._published_state:
            return False
        self._channel.publish_state(state)
        self._published_state = state
        return True
