"""One shard of the replay buffer: encoded episodes in memory, under a size limit."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from qfleet.core.errors import CorruptDataError, RunError
from qfleet.formats.checkpoint_files import Segment, iter_records, read_checksummed, write_segments
from qfleet.formats.episode import Episode, EpisodeError, EpisodeId, decode_episode, validate_episode
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.protos.episode_pb2 import EpisodeMetadata
from qfleet.system.storage import Storage


class ShardFullError(RunError):
    """An episode would exceed `max_bytes`. A shard never evicts an episode that the index may sample."""


class _Entry(NamedTuple):
    insert_number: int
    metadata: EpisodeMetadata
    record: bytes


class Shard:
    """A thread-safe map from episode ids to records. `storage` contains the run's segment files."""

    def __init__(self, schema: EpisodeSchema, max_bytes: int, storage: Storage) -> None:
        self._schema, self._storage = schema, storage
        self._max_bytes = max_bytes
        self._entries: dict[EpisodeId, _Entry] = {}
        self._max_sequences: dict[tuple[int, int], int] = {}
        self._insert_count = self._stored_bytes = self._received_bytes = self._sent_bytes = 0
        self._condition = threading.Condition()

    def insert(self, record: bytes) -> None:
        """Validate and store an episode. Raises EpisodeError or ShardFullError.

        Actors send in sequence order, so a sequence number at or below the actor's maximum is a resend and
        is ignored.
        """
        episode = self._decode_and_validate(record)
        id = episode.id
        with self._condition:
            if id.sequence > self._max_sequences.get((id.generation, id.actor), -1):
                self._store(episode, record)
                self._max_sequences[id.generation, id.actor] = id.sequence

    def wait_for_metadata(self, cursor: int, timeout_s: float) -> tuple[list[EpisodeMetadata], int]:
        """Return the metadata of the stored episodes inserted after `cursor`, and the next cursor.

        The metadata is in insertion order. Blocks up to `timeout_s` if nothing was inserted after `cursor`.
        """
        with self._condition:
            self._condition.wait_for(lambda: self._insert_count > cursor, timeout_s)
            entries = takewhile(lambda entry: entry.insert_number > cursor, reversed(self._entries.values()))
            return [entry.metadata for entry in entries][::-1], self._insert_count

    def fetch(self, ids: Iterable[EpisodeId]) -> list[bytes]:
        """Return the records of `ids`. Raises KeyError if one is missing."""
        with self._condition:
            records = [self._entries[id].record for id in ids]
            self._sent_bytes += sum(map(len, records))
            return records

    def delete(self, ids: Iterable[EpisodeId]) -> None:
        """Delete `ids`. Missing episodes are ignored."""
        with self._condition:
            for id in ids:
                if entry := self._entries.pop(id, None):
                    self._stored_bytes -= len(entry.record)

    def find_missing(self, ids: Iterable[EpisodeId]) -> list[EpisodeId]:
        """Return the elements of `ids` that are not stored."""
        with self._condition:
            return [id for id in ids if id not in self._entries]

    def save(self, file_prefix: str, ids: Sequence[EpisodeId]) -> Iterator[Segment]:
        """Pin the records of `ids`, and return an iterator that writes one segment file at each step."""
        with self._condition:
            episodes = deque((id, self._entries[id].record) for id in ids)
        return write_segments(self._storage, file_prefix, episodes)

    def load(self, segment: Segment) -> None:
        """Store `segment.ids` from `segment.file`, skipping its other episodes. Raises CorruptDataError."""
        requested_ids = set(segment.ids)
        for record in iter_records(read_checksummed(self._storage, segment.file)):
            try:
                episode = self._decode_and_validate(record)
            except EpisodeError as error:
                raise CorruptDataError(f"{segment.file.name} contains an invalid episode: {error}") from None
            with self._condition:
                if episode.id in requested_ids and episode.id not in self._entries:
                    self._store(episode, record)

    def restore(self, records: Iterable[bytes]) -> None:
        """Store admitted episodes again, in any order. Episodes that are already stored are skipped."""
        for record in records:
            episode = self._decode_and_validate(record)
            with self._condition:
                if episode.id not in self._entries:
                    self._store(episode, record)

    def get_metrics(self) -> dict[str, float]:
        """Return the values of the `qfleet_shard_*` Prometheus series."""
        return {
            "episodes": len(self._entries),
            "bytes": self._stored_bytes,
            "max_bytes": self._max_bytes,
            "episodes_total": self._insert_count,
            "received_bytes_total": self._received_bytes,
            "sent_bytes_total": self._sent_bytes,
        }

    def _decode_and_validate(self, record: bytes) -> Episode:
        episode = decode_episode(record, self._schema)
        validate_episode(episode)
        return episode

    def _store(self, episode: Episode, record: bytes) -> None:
        """Add an entry. The caller must hold the lock."""
        if self._stored_bytes + len(record) > self._max_bytes:
            raise ShardFullError(
                f"A replay shard is full: its {len(self._entries)} episodes use {self._stored_bytes} of "
                f"{self._max_bytes} bytes. Lower replay.capacity or raise replay.max_bytes."
            )
        self._insert_count += 1
        self._entries[episode.id] = _Entry(self._insert_count, episode.metadata, record)
        self._stored_bytes += len(record)
        self._received_bytes += len(record)
        self._condition.notify_all()
