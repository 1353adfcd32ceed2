"""Append-only files in storage that cannot append: a base object, followed by chunks.

A chunk is named after the length and the CRC-32 of the bytes before it, so a chunk left over from
other contents is never appended. An object is merged with those after it once they are as large as it is. A
file of n bytes therefore has O(log n) objects and costs O(n log n) bytes to upload.
"""

import zlib
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from qfleet.core.errors import CorruptDataError
from qfleet.system.storage import MissingFileError, Storage, UnreadableError

CHUNK_DIRECTORY = "chunks"
MAX_REUPLOAD_BYTES = 32 * 2**10
"""A file up to this size is uploaded whole each time that it changes."""
_MAX_READ_ATTEMPTS = 10


class _Prefix(NamedTuple):
    """The first `size` bytes of a file."""

    size: int = 0
    crc32: int = 0

    def extend(self, data: bytes) -> "_Prefix":
        return _Prefix(self.size + len(data), zlib.crc32(data, self.crc32))

    def get_next_object_name(self, name: str) -> str:
        return f"{CHUNK_DIRECTORY}/{name}.{self.size:012}-{self.crc32:08x}" if self.size else name


def list_chunks(storage: Storage, name: str) -> list[str]:
    """Return the names of all chunks of the file `name`, including obsolete ones."""
    return [
        chunk
        for chunk in storage.list_files(CHUNK_DIRECTORY)
        if chunk.startswith(f"{CHUNK_DIRECTORY}/{name}.")
    ]


def read_chunked_file(storage: Storage, name: str, max_bytes: int) -> bytes:
    """Return the file `name` with its chunks, if it has any. Raises as `Storage.read` does."""
    for _ in range(_MAX_READ_ATTEMPTS):
        chunk_names = list_chunks(storage, name)
        parts = [storage.read(name, max_bytes)]
        if not chunk_names:
            return parts[0]
        prefix = _Prefix()
        with suppress(MissingFileError):  # The writer has merged the chunk since the listing.
            while parts[-1]:
                if (prefix := prefix.extend(parts[-1])).size > max_bytes:
                    raise CorruptDataError(
                        f"{storage.location}/{name} exceeds the limit of {max_bytes:,} bytes"
                    )
                if (chunk_name := prefix.get_next_object_name(name)) not in chunk_names:
                    break
                parts.append(storage.read(chunk_name, max_bytes))
            return b"".join(parts)
    raise UnreadableError(f"{storage.location}/{name} changed during each of {_MAX_READ_ATTEMPTS} reads.")


class ChunkedUploader:
    """Mirrors a local append-only file as `name`. The first upload replaces the stored file."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name = storage, name
        self._boundaries = [_Prefix()]
        """Object i contains the bytes from boundary i to boundary i + 1."""

    def upload(self, path: Path, as_one_object: bool = False) -> None:
        """Upload what was appended to `path`. With `as_one_object`, merge all chunks into the base."""
        size, object_count = path.stat().st_size, len(self._boundaries) - 1
        if object_count and size == self._boundaries[-1].size and not (as_one_object and object_count > 1):
            return
        index = 0 if as_one_object or size <= MAX_REUPLOAD_BYTES else self._find_first_to_merge(size)
        start = self._boundaries[index]
        with path.open("rb") as file:
            file.seek(start.size)
            data = file.read(size - start.size)
        self._storage.write(start.get_next_object_name(self._name), [data])
        if index == 0:
            obsolete_names = list_chunks(self._storage, self._name)
        else:
            obsolete_names = [
                prefix.get_next_object_name(self._name) for prefix in self._boundaries[index + 1 : -1]
            ]
        self._boundaries[index + 1 :] = [start.extend(data)]
        for obsolete_name in obsolete_names:
            self._storage.delete(obsolete_name)

    def _find_first_to_merge(self, size: int) -> int:
        """Return the index of the first object that is no larger than what follows it, or of a new object."""
        for index, (start, end) in enumerate(pairwise(self._boundaries)):
            if end.size - start.size <= size - end.size:
                return index
        return len(self._boundaries) - 1
