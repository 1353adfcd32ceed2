"""The control channel: the learner publishes its state and weights, and actors push evaluation results.

Every value can be published again, so a restart of the underlying store loses nothing.
"""

from typing import Protocol

from qfleet.protos.control_pb2 import ControlState, EvaluationResult, Weights


class KeyValueStore(Protocol):
    """Values and FIFO queues under string keys, shared by all processes of a run.

    Each call blocks until the store has applied it. No call waits for a key to exist.
    """

    def put(self, key: str, value: bytes) -> None:
        """Set the value of `key`."""

    def get(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it has none."""

    def get_and_set(self, key: str, value: bytes) -> bytes | None:
        """Atomically set the value of `key` and return its previous value, or None."""

    def delete(self, key: str) -> None:
        """Delete the value of `key`, if it has one."""

    def push(self, key: str, value: bytes) -> None:
        """Append `value` to the queue at `key`."""

    def pop_all(self, key: str) -> list[bytes]:
        """Remove and return all values of the queue at `key`, oldest first."""


class ControlChannel:
    """Typed access to the keys of one generation.

    Keys are prefixed with `generation`, so no reader sees the writes of an earlier generation's process.
    """

    def __init__(self, store: KeyValueStore, generation: int) -> None:
        self._store = store
        self.generation = generation

    def publish_state(self, state: ControlState) -> None:
        """Replace the control state that actors read."""
        self._store.put(self._get_key("state"), state.SerializeToString())

    def get_state(self) -> ControlState | None:
        """Return the latest control state, or None if none is published."""
        data = self._store.get(self._get_key("state"))
        return None if data is None else ControlState.FromString(data)

    def publish_weights(self, weights: Weights, step: int | None = None) -> None:
        """Publish the snapshot for the evaluation at `step`, or the latest weights if `step` is None."""
        self._store.put(self._get_weights_key(step), weights.SerializeToString())

    def get_weights(self, step: int | None = None) -> Weights | None:
        """Return the weights that were published for `step`, or None if there are none."""
        data = self._store.get(self._get_weights_key(step))
        return None if data is None else Weights.FromString(data)

    def delete_snapshot(self, step: int) -> None:
        """Delete the snapshot for the evaluation at `step`."""
        self._store.delete(self._get_weights_key(step))

    def push_result(self, result: EvaluationResult) -> None:
        """Queue the result of one evaluation episode for the learner."""
        self._store.push(self._get_key("results"), result.SerializeToString())

    def pop_results(self) -> list[EvaluationResult]:
        """Remove and return all queued evaluation results, oldest first."""
        return [EvaluationResult.FromString(data) for data in self._store.pop_all(self._get_key("results"))]

    def swap_restart_token(self, token: int) -> int | None:
        """Store `token` and return the previous one. A restarted store returns an older token or None."""
        previous = self._store.get_and_set(self._get_key("restart_token"), b"%d" % token)
        return None if previous is None else int(previous)

    def _get_key(self, name: str) -> str:
        return f"{self.generation}/{name}"

    def _get_weights_key(self, step: int | None) -> str:
        return self._get_key("weights" if step is None else f"snapshot/{step}")
