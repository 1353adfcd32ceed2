"""The data files of a checkpoint: checksummed tensor files, and segments of episode records."""

import re
import struct
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from qfleet.core.errors import CorruptDataError
from qfleet.formats.episode import EpisodeId
from qfleet.system.storage import Storage

CHECKPOINT_DIRECTORY = "checkpoints"
MAX_FILE_BYTES = 8 * 2**30
WRITE_TIMEOUT_S = 3600.0
SEGMENT_BYTES = 32 * 2**20
"""A segment is closed once its records reach this size."""

_NAME_PATTERN = rf"^{CHECKPOINT_DIRECTORY}/[0-9-]{{3,80}}\.(safetensors|episodes)$"
_LENGTH_PREFIX = struct.Struct("<I")


@dataclass(frozen=True)
class ChecksummedFile:
    """A file's path in the run directory, its size in bytes and its CRC-32, as a manifest stores them."""

    name: Annotated[str, Field(pattern=_NAME_PATTERN)]
    size: Annotated[int, Field(ge=0, le=MAX_FILE_BYTES)]
    crc32: int


@dataclass(frozen=True)
class Segment:
    """A file of episode records, each prefixed by its length as a little-endian uint32, and their ids."""

    file: ChecksummedFile
    ids: list[EpisodeId]


def _validate_name(name: str) -> str:
    if not re.fullmatch(_NAME_PATTERN, name):
        raise CorruptDataError(f"{name!r} is not the name of a checkpoint's file")
    return name


def write_checksummed(storage: Storage, name: str, parts: list[bytes]) -> ChecksummedFile:
    """Write the concatenation of `parts` to the file `name`, and return its size and checksum."""
    if (size := sum(map(len, parts))) > MAX_FILE_BYTES:
        raise CorruptDataError(f"{name} would have {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    crc32 = 0
    for part in parts:
        crc32 = zlib.crc32(part, crc32)
    storage.write(_validate_name(name), parts)
    return ChecksummedFile(name, size, crc32)


def read_checksummed(storage: Storage, file: ChecksummedFile) -> bytes:
    """Return the contents of `file`. Raises CorruptDataError if its size or checksum differs."""
    data = storage.read(_validate_name(file.name), min(file.size, MAX_FILE_BYTES))
    if (len(data), zlib.crc32(data)) != (file.size, file.crc32):
        raise CorruptDataError(f"{storage.location}/{file.name} does not match its checksum")
    return data


def write_segments(
    storage: Storage, prefix: str, episodes: deque[tuple[EpisodeId, bytes]]
) -> Iterator[Segment]:
    """Write `episodes` to files named `PREFIX-N.episodes`, and yield each segment once it is written.

    Pops `episodes` from the left, so that the memory of an evicted record is freed once it is written.
    """
    segment_index = 0
    while episodes:
        ids, parts, size = [], [], 0
        while episodes and size < SEGMENT_BYTES:
            episode_id, record = episodes.popleft()
            ids.append(episode_id)
            parts += [_LENGTH_PREFIX.pack(len(record)), record]
            size += len(record)
        yield Segment(write_checksummed(storage, f"{prefix}-{segment_index}.episodes", parts), ids)
        segment_index += 1


def iter_records(segment: bytes) -> Iterable[bytes]:
    """Yield the episode records in `segment`. Raises CorruptDataError if the last is truncated."""
    end = 0
    while end < len(segment):
        start = end + _LENGTH_PREFIX.size
        if start > len(segment) or (end := start + _LENGTH_PREFIX.unpack_from(segment, end)[0]) > len(
            segment
        ):
            raise CorruptDataError("the last episode record of a segment is truncated")
        yield segment[start:end]
