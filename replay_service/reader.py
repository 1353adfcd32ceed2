"""The gRPC implementation of `EpisodeReader`."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from grpc_health.v1 import health_pb2, health_pb2_grpc

from qfleet.core.errors import RunError
from qfleet.formats.checkpoint_files import WRITE_TIMEOUT_S, Segment
from qfleet.formats.episode import EpisodeId
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.protos.episode_pb2 import EpisodeMetadata
from qfleet.protos.replay_pb2 import EpisodeKeys, SaveRequest, WatchRequest
from qfleet.replay_service.connection import ShardConnection, drain_queue, get_shard_index
from qfleet.replay_service.protocol import (
    MAX_KEYS_PER_MESSAGE,
    chunk_records,
    from_keys,
    segment_from_proto,
    segment_to_proto,
    to_keys,
)

_RPC_TIMEOUT_S = 120.0


def _forward_metadata(
    shard: ShardConnection, stream: Iterable[Any], events: "queue.SimpleQueue[EpisodeMetadata | RunError]"
) -> None:
    """Put each episode of a `Watch` stream into `events`, and then the error that ends the stream."""
    try:
        with shard.translate_rpc_errors():
            for message in stream:
                for metadata in message.metadata:
                    events.put(metadata)
    except RunError as error:
        events.put(error)


def _chain_streams(streams: Iterable[tuple[ShardConnection, Iterable[Any]]]) -> Iterator[Any]:
    """Yield the messages of `streams`. The caller opens all of them first, so the shards run in parallel."""
    for shard, stream in streams:
        with shard.translate_rpc_errors():
            yield from stream


class ReplayReader:
    """An `EpisodeReader` with one connection and one `Watch` stream for each shard."""

    def __init__(self, schema: EpisodeSchema, secret: str) -> None:
        self._schema, self._secret = schema, secret
        self._shards: list[ShardConnection] = []
        self._events = queue.SimpleQueue[EpisodeMetadata | RunError]()

    @property
    def addresses(self) -> list[str]:
        """The addresses of the connected shards."""
        return [shard.address for shard in self._shards]

    def connect(self, addresses: Sequence[str]) -> None:
        """Replace all connections. `poll_new_episodes` then reports all stored episodes again."""
        self.close()
        self._shards = [ShardConnection(address, self._schema, self._secret) for address in addresses]
        self._events = queue.SimpleQueue()
        for shard in self._shards:
            with shard.translate_rpc_errors():
                health = health_pb2_grpc.HealthStub(shard.channel)
                health.Check(health_pb2.HealthCheckRequest(), timeout=_RPC_TIMEOUT_S, metadata=shard.metadata)
            stream = shard.stub.Watch(WatchRequest(), metadata=shard.metadata)
            threading.Thread(
                target=_forward_metadata, args=(shard, stream, self._events), daemon=True
            ).start()

    def close(self) -> None:
        """Close all connections."""
        for shard in self._shards:
            shard.channel.close()

    def poll_new_episodes(self, timeout_s: float) -> list[EpisodeMetadata]:
        """Return the episodes stored since the last call. Block up to `timeout_s` if there are none."""
        metadata = []
        for event in drain_queue(self._events, timeout_s):
            if isinstance(event, RunError):
                raise event
            metadata.append(event)
        return metadata

    def fetch(self, ids: Sequence[EpisodeId]) -> list[bytes]:
        """Return the records of `ids`, grouped by shard."""
        streams = [
            (shard, shard.stub.Fetch(EpisodeKeys(keys=to_keys(shard_ids)), _RPC_TIMEOUT_S, shard.metadata))
            for shard, shard_ids in self._group_by_shard(ids)
        ]
        return [record for message in _chain_streams(streams) for record in message.records]

    def delete(self, ids: Sequence[EpisodeId]) -> None:
        """Delete `ids` from their shards."""
        for shard, shard_ids in self._group_by_shard(ids):
            with shard.translate_rpc_errors():
                shard.stub.Delete(EpisodeKeys(keys=to_keys(shard_ids)), _RPC_TIMEOUT_S, shard.metadata)

    def find_missing(self, ids: Sequence[EpisodeId]) -> list[EpisodeId]:
        """Return the elements of `ids` that their shards do not store."""
        missing_ids = []
        for shard, shard_ids in self._group_by_shard(ids):
            request = EpisodeKeys(keys=to_keys(shard_ids))
            with shard.translate_rpc_errors():
                missing_ids += from_keys(shard.stub.FindMissing(request, _RPC_TIMEOUT_S, shard.metadata).keys)
        return missing_ids

    def save(self, file_prefix: str, ids: Sequence[EpisodeId]) -> Iterator[Segment]:
        """Block until the shards have pinned `ids`, and return an iterator over the segments they write."""
        streams = []
        for index, (shard, shard_ids) in enumerate(self._group_by_shard(ids)):
            request = SaveRequest(file_prefix=f"{file_prefix}-{index}", keys=to_keys(shard_ids))
            streams.append((shard, shard.stub.Save(request, WRITE_TIMEOUT_S, shard.metadata)))
        for shard, stream in streams:
            with shard.translate_rpc_errors():
                next(stream)  # An empty first message acknowledges that the records are pinned.
        return map(segment_from_proto, _chain_streams(streams))

    def load(self, segment: Segment) -> None:
        """Make each shard load its partition of `segment.ids` from `segment.file`."""
        for shard, shard_ids in self._group_by_shard(segment.ids):
            request = segment_to_proto(Segment(segment.file, shard_ids))
            with shard.translate_rpc_errors():
                shard.stub.Load(request, _RPC_TIMEOUT_S, shard.metadata)

    def restore(self, ids: Sequence[EpisodeId], get_record: Callable[[EpisodeId], bytes]) -> None:
        """Send the records of admitted episodes to their shards again."""
        for shard, shard_ids in self._group_by_shard(ids):
            for message in chunk_records(map(get_record, shard_ids)):
                with shard.translate_rpc_errors():
                    shard.stub.Restore(message, _RPC_TIMEOUT_S, shard.metadata)

    def _group_by_shard(self, ids: Sequence[EpisodeId]) -> Iterator[tuple[ShardConnection, list[EpisodeId]]]:
        """Yield each shard with its partition of `ids`, at most `MAX_KEYS_PER_MESSAGE` at a time."""
        partitions: list[list[EpisodeId]] = [[] for _ in self._shards]
        for id in ids:
            partitions[get_shard_index(id, len(partitions))].append(id)
        for shard, partition in zip(self._shards, partitions, strict=True):
            for start in range(0, len(partition), MAX_KEYS_PER_MESSAGE):
                yield shard, partition[start : start + MAX_KEYS_PER_MESSAGE]
