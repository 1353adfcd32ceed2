"""The interfaces through which actors and the learner use the shards, and their in-process implementation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from qfleet.core.errors import RecoverableError
from qfleet.formats.checkpoint_files import Segment
from qfleet.formats.episode import EpisodeId
from qfleet.protos.episode_pb2 import EpisodeMetadata
from qfleet.replay_service.shard import Shard


class ShardUnavailableError(RecoverableError):
    """A shard is unreachable. Any method of an `EpisodeReader` can raise this."""


class ReplayTopology(NamedTuple):
    """The driver's current view of the processes that store and write episodes."""

    shard_addresses: tuple[str, ...] = ()
    retired_actor_ids: frozenset[int] = frozenset()
    """The ids of the actors that failed and were replaced."""


class EpisodeWriter(Protocol):
    """An actor's access to the shards. No method blocks on the network."""

    def insert(self, id: EpisodeId, record: bytes) -> None:
        """Send the encoded episode `record` to its shard."""

    def update_routing(self, addresses: Sequence[str], admitted_counts: Mapping[int, int]) -> None:
        """Apply the shard addresses and the admitted counts by actor id that the learner published.

        Raises RunError if a shard rejected an earlier `insert`.
        """


class EpisodeReader(Protocol):
    """The learner's access to the shards. Each method blocks until the shards respond, unless noted."""

    @property
    def addresses(self) -> Sequence[str]:
        """The addresses of the connected shards."""

    def connect(self, addresses: Sequence[str]) -> None:
        """Connect to `addresses`. `poll_new_episodes` then reports all stored episodes again."""

    def poll_new_episodes(self, timeout_s: float) -> list[EpisodeMetadata]:
        """Return the episodes stored since the last call. Block up to `timeout_s` if there are none."""

    def fetch(self, ids: Sequence[EpisodeId]) -> list[bytes]:
        """Return the records of `ids`, in any order."""

    def delete(self, ids: Sequence[EpisodeId]) -> None:
        """Delete `ids` from their shards. Missing episodes are ignored."""

    def find_missing(self, ids: Sequence[EpisodeId]) -> list[EpisodeId]:
        """Return the elements of `ids` that their shards do not store."""

    def save(self, file_prefix: str, ids: Sequence[EpisodeId]) -> Iterator[Segment]:
        """Start writing `ids` to segment files whose names start with `file_prefix`.

        The episodes may be deleted once this returns. Iterating the result blocks until they are written.
        """

    def load(self, segment: Segment) -> None:
        """Load `segment.ids` from `segment.file`. Raises CorruptDataError if it is missing or corrupt."""

    def restore(self, ids: Sequence[EpisodeId], get_record: Callable[[EpisodeId], bytes]) -> None:
        """Store admitted episodes again. `get_record` is called lazily, as each episode is sent."""


class LocalReplay:
    """An `EpisodeWriter` and `EpisodeReader` for a shard in the same process."""

    addresses = ()

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._cursor = 0
        self.fetch, self.delete, self.find_missing = shard.fetch, shard.delete, shard.find_missing
        self.save, self.load = shard.save, shard.load

    def insert(self, id: EpisodeId, record: bytes) -> None:
        """Store `record`. Raises RunError at once if the shard rejects it."""
        self._shard.insert(record)

    def update_routing(self, addresses: Sequence[str], admitted_counts: Mapping[int, int]) -> None:
        """Do nothing: there is one shard, and `insert` raises its own errors."""

    def connect(self, addresses: Sequence[str]) -> None:
        """Make `poll_new_episodes` report all stored episodes again."""
        self._cursor = 0

    def poll_new_episodes(self, timeout_s: float) -> list[EpisodeMetadata]:
        """Return the episodes stored since the last call. Block up to `timeout_s` if there are none."""
        metadata, self._cursor = self._shard.wait_for_metadata(self._cursor, timeout_s)
        return metadata

    def restore(self, ids: Sequence[EpisodeId], get_record: Callable[[EpisodeId], bytes]) -> None:
        """Store admitted episodes again."""
        self._shard.restore(map(get_record, ids))
