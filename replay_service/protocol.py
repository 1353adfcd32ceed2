"""Limits and message conversions shared by the gRPC server and its clients."""

from collections.abc import Iterable, Iterator

from qfleet.formats.checkpoint_files import ChecksummedFile, Segment
from qfleet.formats.episode import EpisodeId
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.protos.episode_pb2 import EpisodeKey
from qfleet.protos.replay_pb2 import EpisodeBatch, SegmentFile

SECRET_HEADER = "qfleet-secret"
TARGET_MESSAGE_BYTES = 2**20
"""A message is sent once it reaches this size. gRPC's cost per byte is lowest between 0.2 and 4 MB."""
MAX_KEYS_PER_MESSAGE = 40_000
KEEPALIVE_MS = 10_000


def get_message_size_options(schema: EpisodeSchema) -> list[tuple[str, int]]:
    """Return gRPC options that limit a message to the maximum of `chunk_records`, plus framing overhead."""
    return [("grpc.max_receive_message_length", 2 * TARGET_MESSAGE_BYTES + schema.max_record_bytes)]


def chunk_records(records: Iterable[bytes]) -> Iterator[EpisodeBatch]:
    """Group `records` into messages, ending each at the record that reaches `TARGET_MESSAGE_BYTES`."""
    chunk: list[bytes] = []
    chunk_bytes = 0
    for record in records:
        chunk.append(record)
        chunk_bytes += len(record)
        if chunk_bytes >= TARGET_MESSAGE_BYTES:
            yield EpisodeBatch(records=chunk)
            chunk, chunk_bytes = [], 0
    if chunk:
        yield EpisodeBatch(records=chunk)


def to_keys(ids: Iterable[EpisodeId]) -> list[EpisodeKey]:
    """Convert episode ids to their protobuf messages."""
    return [id.key for id in ids]


def from_keys(keys: Iterable[EpisodeKey]) -> list[EpisodeId]:
    """Convert protobuf messages to episode ids."""
    return [EpisodeId.from_key(key) for key in keys]


def segment_to_proto(segment: Segment) -> SegmentFile:
    """Convert `segment` to its protobuf message."""
    file = segment.file
    return SegmentFile(name=file.name, size=file.size, crc32=file.crc32, keys=to_keys(segment.ids))


def segment_from_proto(message: SegmentFile) -> Segment:
    """Convert a protobuf message to a segment."""
    return Segment(ChecksummedFile(message.name, message.size, message.crc32), from_keys(message.keys))
