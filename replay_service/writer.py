"""The gRPC implementation of `EpisodeWriter`."""

import queue
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

from qfleet.formats.episode import EpisodeId
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.protos.replay_pb2 import EpisodeBatch
from qfleet.replay_service.connection import ShardConnection, drain_queue, get_shard_index
from qfleet.replay_service.interface import ShardUnavailableError
from qfleet.replay_service.protocol import chunk_records


class _InsertStream:
    """An open `Insert` call to one shard, fed from a queue. None in the queue ends the stream."""

    def __init__(self, shard: ShardConnection) -> None:
        self._shard = shard
        self._send_queue = queue.SimpleQueue[bytes | None]()
        self._call = shard.stub.Insert.future(
            self._iter_messages(), metadata=shard.metadata, wait_for_ready=True
        )

    def send(self, record: bytes) -> None:
        """Queue `record` without blocking."""
        self._send_queue.put(record)

    def is_broken(self) -> bool:
        """Return whether the call has ended. Raises RunError if the shard rejected an episode."""
        if not self._call.done():
            return False
        try:
            with self._shard.translate_rpc_errors():
                self._call.result()
        except ShardUnavailableError:
            pass
        return True

    def close(self) -> None:
        """End the stream and close its connection."""
        self._send_queue.put(None)
        self._shard.channel.close()

    def _iter_messages(self) -> Iterator[EpisodeBatch]:
        records: list[bytes | None] = []
        while None not in records:
            records = drain_queue(self._send_queue, timeout_s=None)
            yield from chunk_records(filter(None, records))


class ReplayWriter:
    """An `EpisodeWriter` with one open stream for each shard.

    It retains each episode until the learner admits it, and resends the retained episodes after a stream
    breaks. The actor's in-flight limit bounds their number.
    """

    def __init__(self, schema: EpisodeSchema, secret: str) -> None:
        self._schema, self._secret = schema, secret
        self._addresses: list[str] = []
        self._streams: list[_InsertStream] = []
        self._unadmitted = defaultdict[int, deque[tuple[EpisodeId, bytes]]](deque)

    def insert(self, id: EpisodeId, record: bytes) -> None:
        """Queue `record` for its shard. `update_routing` must have been called."""
        self._unadmitted[id.actor].append((id, record))
        self._send(id, record)

    def update_routing(self, addresses: Sequence[str], admitted_counts: Mapping[int, int]) -> None:
        """Drop the admitted episodes. If a stream broke or `addresses` changed, reconnect and resend."""
        for actor_id, episodes in self._unadmitted.items():
            while episodes and episodes[0][0].sequence < admitted_counts.get(actor_id, 0):
                episodes.popleft()
        if any(stream.is_broken() for stream in self._streams) or list(addresses) != self._addresses:
            self.close()
            self._addresses = list(addresses)
            self._streams = [
                _InsertStream(ShardConnection(address, self._schema, self._secret)) for address in addresses
            ]
            for episodes in self._unadmitted.values():
                for id, record in episodes:
                    self._send(id, record)

    def close(self) -> None:
        """Close all streams. Episodes that are not yet sent are dropped."""
        for stream in self._streams:
            stream.close()

    def _send(self, id: EpisodeId, record: bytes) -> None:
        self._streams[get_shard_index(id, len(self._streams))].send(record)
