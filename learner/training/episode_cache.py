"""The learner's cache of decoded episodes, which lets each episode cross the network about once."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from qfleet.formats.episode import EpisodeId, decode_episode, encode_episode
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.protos.episode_pb2 import EpisodeMetadata
from qfleet.replay_service.interface import EpisodeReader


class _CacheEntry(NamedTuple):
    """An episode, with the fields of its record that an update does not read."""

    episode: DeviceEpisode
    serialized_metadata: bytes
    truncated: bool

    def encode_record(self) -> bytes:
        """Return the record from which this entry was decoded."""
        metadata = EpisodeMetadata.FromString(self.serialized_metadata)
        return encode_episode(self.episode.to_episode(metadata, self.truncated))


class EpisodeCache:
    """A read-through cache of at most `max_bytes` on `device`.

    Sampling is uniform, so no replacement policy would raise the hit rate. A full cache accepts another
    episode only after `evict` has freed space.
    """

    def __init__(
        self, replay: EpisodeReader, schema: EpisodeSchema, device: torch.device, max_bytes: int
    ) -> None:
        self._replay, self._schema, self._device, self._max_bytes = replay, schema, device, max_bytes
        self._entries: dict[EpisodeId, _CacheEntry] = {}
        self._cached_bytes = self._fetched_bytes = self._fetch_count = 0
        self._fetch_time_s = 0.0

    def get_batch(self, ids: Sequence[EpisodeId]) -> Batch:
        """Return the episodes `ids` as one packed batch."""
        return Batch.from_episodes(self.get_episodes(ids))

    def get_episodes(self, ids: Sequence[EpisodeId]) -> list[DeviceEpisode]:
        """Return the episodes in the order of `ids`. Blocks while cache misses are fetched."""
        if not ids:
            return []
        episodes = {id: self._entries[id].episode for id in ids if id in self._entries}
        missing_ids, start_s = [id for id in ids if id not in episodes], time.perf_counter()
        records = self._replay.fetch(missing_ids)
        self._fetch_count += bool(missing_ids)
        self._fetch_time_s += time.perf_counter() - start_s
        for record in records:
            self._fetched_bytes += len(record)
            decoded = decode_episode(record, self._schema)
            episode = episodes[decoded.id] = DeviceEpisode.from_episode(decoded, self._device)
            if self._cached_bytes + episode.nbytes <= self._max_bytes:
                serialized_metadata = decoded.metadata.SerializeToString()
                self._entries[decoded.id] = _CacheEntry(episode, serialized_metadata, decoded.truncated)
                self._cached_bytes += episode.nbytes
        return [episodes[id] for id in ids]

    def restore_to_shards(self, ids: Sequence[EpisodeId], heartbeat: Callable[[], None]) -> None:
        """Send the cached episodes among `ids` to their shards, byte-identical to the fetched records."""

        def get_record(id: EpisodeId) -> bytes:
            heartbeat()
            return self._entries[id].encode_record()

        self._replay.restore([id for id in ids if id in self._entries], get_record)

    def evict(self, ids: Sequence[EpisodeId]) -> None:
        """Delete `ids` from the cache and from their shards."""
        for id in ids:
            if entry := self._entries.pop(id, None):
                self._cached_bytes -= entry.episode.nbytes
        self._replay.delete(ids)

    def get_metrics(self) -> dict[str, float]:
        """Return the cache's `qfleet_learner_*` Prometheus series."""
        return {
            "fetched_bytes_total": self._fetched_bytes,
            "fetches_total": self._fetch_count,
            "fetch_seconds_total": self._fetch_time_s,
            "cache_bytes": self._cached_bytes,
        }
