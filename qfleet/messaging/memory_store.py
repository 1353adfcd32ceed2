"""The in-process implementation of `KeyValueStore`."""

from collections import defaultdict


class InMemoryStore:
    """A `KeyValueStore` backed by dictionaries."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._queues = defaultdict[str, list[bytes]](list)

    def put(self, key: str, value: bytes) -> None:
        """Set the value of `key`."""
        self._values[key] = value

    def get(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it has none."""
        return self._values.get(key)

    def get_and_set(self, key: str, value: bytes) -> bytes | None:
        """Set the value of `key` and return its previous value, or None."""
        previous, self._values[key] = self._values.get(key), value
        return previous

    def delete(self, key: str) -> None:
        """Delete the value of `key`, if it has one."""
        self._values.pop(key, None)

    def push(self, key: str, value: bytes) -> None:
        """Append `value` to the queue at `key`."""
        self._queues[key].append(value)

    def pop_all(self, key: str) -> list[bytes]:
        """Remove and return all values of the queue at `key`, oldest first."""
        return self._queues.pop(key, [])
