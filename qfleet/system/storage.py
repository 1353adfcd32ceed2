"""Atomic reads and writes of whole files under one location: a local directory or an S3 prefix.

A failed read has one of three causes: the file is missing (MissingFileError), its contents are invalid
(CorruptDataError), or its state is unknown (UnreadableError). Only the first two justify discarding data.
"""

import errno
import os
import re
import secrets
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from qfleet.core.errors import CorruptDataError, RunError
from qfleet.system import outage

# The response to a HEAD request has no body, so its error has only a status: "UNKNOWN (HTTP status 503)".
_TRANSIENT_RESPONSE = re.compile(
    r"SLOW_DOWN|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|REQUEST_TIMEOUT|THROTTLING"
    r"|HTTP status (408|429|50[0234])"
)
_CONNECTION_FAILURE = re.compile("NETWORK_CONNECTION|curlCode")
_MAX_OVERWRITTEN_READS = 10
_LOCAL_RETRY_DELAYS_S = 0.05, 0.25


class StorageError(RunError):
    """The storage rejected an operation, or could not be reached."""


class UnreadableError(StorageError):
    """A read or a listing failed. The data may still be intact."""


class DirectoryRemovedError(StorageError):
    """A directory that was in use has been moved or deleted."""

    @classmethod
    def for_location(cls, location: str) -> "DirectoryRemovedError":
        """Return the error for the directory `location`."""
        return cls(
            f"{location} was moved or deleted while in use. If it was moved, resume from its new path."
        )


class MissingFileError(CorruptDataError):
    """The storage reported that the file does not exist."""


@contextmanager
def translate_os_errors(operation: str, location: object) -> Iterator[None]:
    """Convert an OSError to StorageError, or to UnreadableError if `operation` is "read" or "list"."""
    try:
        yield
    except OSError as error:
        error_type = UnreadableError if operation in ("read", "list") else StorageError
        raise error_type(
            f"Cannot {operation} {location}: {str(error.strerror or error).rstrip('.')}."
        ) from None


class Storage(ABC):
    """A tree of files, named by their paths relative to `location`. All operations block."""

    location: str
    on_outage: Callable[[str], None] | None = None
    """Receives one message for each outage, on the thread whose call failed."""

    def require_root(self) -> None:  # noqa: B027
        """Make later writes raise DirectoryRemovedError where they would create the root directory."""

    def write(self, name: str, parts: Iterable[bytes], is_durable: bool = True) -> None:
        """Atomically replace `name` with the concatenated `parts`. A durable write survives a power loss."""
        with translate_os_errors("write", f"{self.location}/{name}"):
            self._write(name, parts, is_durable)

    def write_concurrent(self, name: str, data: bytes) -> None:
        """Atomically replace `name`, which several processes may write concurrently."""
        self.write(name, [data])

    def read(self, name: str, max_bytes: int) -> bytes:
        """Return the contents of `name`.

        Raises MissingFileError, UnreadableError, or CorruptDataError if the file exceeds `max_bytes`.
        """
        with translate_os_errors("read", f"{self.location}/{name}"), suppress(FileNotFoundError):
            return self._read(name, max_bytes)
        raise MissingFileError(f"{self.location}/{name} is missing")

    def exists(self, name: str) -> bool:
        """Return whether `name` is a regular file. Raises UnreadableError if that cannot be determined."""
        with translate_os_errors("read", f"{self.location}/{name}"):
            return self._get_size(name) is not None

    def list_files(self, directory: str) -> list[str]:
        """Return the sorted names of the files directly in `directory`, each prefixed with `directory`."""
        with translate_os_errors("list", f"{self.location}/{directory}"):
            return sorted(f"{directory}/{name}" for name in self._list_directory(directory))

    def find_files(self, base_names: Collection[str]) -> list[str]:
        """Return the sorted names of the files, at any depth, whose base name is in `base_names`."""
        with translate_os_errors("list", self.location):
            return sorted(name for name in self._list_recursively() if name.rpartition("/")[2] in base_names)

    def delete(self, name: str) -> None:
        """Delete `name` if it exists."""
        with translate_os_errors("delete", f"{self.location}/{name}"), suppress(FileNotFoundError):
            self._delete(name)

    def _check_size(self, name: str, size: int | None, max_bytes: int) -> None:
        if size is None:
            raise FileNotFoundError(name)
        if size > max_bytes:
            raise CorruptDataError(
                f"{self.location}/{name} has {size:,} bytes, and the limit is {max_bytes:,}"
            )

    @abstractmethod
    def _write(self, name: str, parts: Iterable[bytes], is_durable: bool) -> None: ...

    @abstractmethod
    def _get_size(self, name: str) -> int | None: ...

    @abstractmethod
    def _read(self, name: str, max_bytes: int) -> bytes: ...

    @abstractmethod
    def _list_directory(self, directory: str) -> Iterable[str]: ...

    @abstractmethod
    def _list_recursively(self) -> Iterable[str]: ...

    @abstractmethod
    def _delete(self, name: str) -> None: ...


def flush_to_disk(path: Path) -> None:
    """Call fsync on the file or directory `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _retry_io_errors[T](call: Callable[[], T]) -> T:
    """Return the result of `call`, retrying the transient errors of a network file system."""
    for delay_s in _LOCAL_RETRY_DELAYS_S:
        try:
            return call()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.ESTALE):
                raise
        time.sleep(delay_s)
    return call()


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise UnreadableError(f"Cannot list {error.filename}: {error.strerror}.")


class LocalStorage(Storage):
    """A local directory. Avoids `Path.is_file` and `Path.glob`, which treat I/O errors as missing files."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.location = str(self.path)
        self._is_root_required = False

    def require_root(self) -> None:
        """Stop creating the root directory, so that a write fails if it has been moved or deleted."""
        self._is_root_required = True

    def check_root(self) -> None:
        """Raise DirectoryRemovedError if the root directory is required and missing."""
        if self._is_root_required:
            with translate_os_errors("read", self.path):
                try:
                    self.path.stat()
                except FileNotFoundError:
                    raise DirectoryRemovedError.for_location(self.location) from None

    def create_directory(self, name: str | Path) -> None:
        """Create the directory `name` and its parents, except a required root. Raises OSError."""
        if not self._is_root_required:
            (self.path / name).mkdir(parents=True, exist_ok=True)
            return
        path = self.path
        for part in Path(name).parts:
            (path := path / part).mkdir(exist_ok=True)

    @contextmanager
    def translate_write_errors(self, name: str) -> Iterator[None]:
        """Convert an OSError to StorageError, or to DirectoryRemovedError if that is its cause."""
        with translate_os_errors("write", self.path / name):
            try:
                yield
            except FileNotFoundError:
                self.check_root()
                raise

    def write_concurrent(self, name: str, data: bytes) -> None:
        """Write `data` under a unique temporary name, and rename that file to `name`."""
        self.write(temporary_name := f"{name}.{secrets.token_hex(8)}", [data])
        with self.translate_write_errors(name):
            (self.path / temporary_name).replace(self.path / name)

    def _write(self, name: str, parts: Iterable[bytes], is_durable: bool) -> None:
        path = self.path / name
        temporary_path = path.with_name(f"{path.name}.draft")
        with self.translate_write_errors(name):
            self.create_directory(Path(name).parent)
            try:
                with temporary_path.open("wb") as file:
                    file.writelines(parts)
                if is_durable:
                    flush_to_disk(temporary_path)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
            if is_durable:
                flush_to_disk(path.parent)

    def _get_size(self, name: str) -> int | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = _retry_io_errors((self.path / name).stat)
            return status.st_size if stat.S_ISREG(status.st_mode) else None
        return None

    def _read(self, name: str, max_bytes: int) -> bytes:
        self._check_size(name, self._get_size(name), max_bytes)
        return _retry_io_errors((self.path / name).read_bytes)

    def _list_directory(self, directory: str) -> Iterable[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            entries = _retry_io_errors(lambda: list(os.scandir(self.path / directory)))
            return [entry.name for entry in entries if entry.is_file()]
        return []

    def _list_recursively(self) -> Iterable[str]:
        visited_paths = set()
        for directory, subdirectories, files in os.walk(
            self.path, onerror=_raise_unless_missing, followlinks=True
        ):
            if (real_path := os.path.realpath(directory)) in visited_paths:
                subdirectories.clear()
                continue
            visited_paths.add(real_path)
            subdirectories[:] = sorted(
                name for name in subdirectories if not name.startswith(".") and name != "lost+found"
            )
            relative_path = Path(directory).relative_to(self.path)
            yield from (str(relative_path / name) for name in files)

    def _delete(self, name: str) -> None:
        (self.path / name).unlink()


class S3Storage(Storage):
    """An S3 prefix. Credentials and the endpoint come from the standard AWS variables and config files.

    Transient errors are retried until the process's outage deadline. A connection failure is transient only
    if `is_known_to_exist` is set or a request has succeeded. Otherwise a wrong endpoint is more likely.
    """

    def __init__(self, url: str, is_known_to_exist: bool) -> None:
        from pyarrow import fs

        self.location, self._fs = url.rstrip("/"), fs
        self._is_endpoint_verified = is_known_to_exist
        self._reported_outage_start_s: float | None = None
        with translate_os_errors("open", url):  # This may send a request for the bucket's region.
            uri = quote(self.location, safe=":/")
            default_file_system, self._root = self._call_with_retry(
                "read", lambda: fs.FileSystem.from_uri(uri), is_request=False
            )
            # The file system from `from_uri` retries each request for 6 s, silently and past the deadline.
            self._files = fs.S3FileSystem(
                region=default_file_system.region or None,
                endpoint_override=os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
                retry_strategy=fs.AwsDefaultS3RetryStrategy(max_attempts=2),
            )

    def _call_with_retry[T](self, operation: str, call: Callable[[], T], is_request: bool = True) -> T:
        """Return the result of `call`. Unless `is_request`, its success does not end an outage."""
        while True:
            outage.OUTAGE_TRACKER.raise_if_timed_out()
            try:
                result = call()
            except OSError as error:
                if isinstance(error, FileNotFoundError):
                    self._record_success(operation)
                    raise
                is_disconnected = self._is_endpoint_verified and _CONNECTION_FAILURE.search(str(error))
                if not (is_disconnected or _TRANSIENT_RESPONSE.search(str(error))):
                    raise
                self._report_outage(outage.OUTAGE_TRACKER.record_failure(operation, error), error)
                time.sleep(outage.RETRY_INTERVAL_S)
            else:
                if is_request:
                    self._record_success(operation)
                return result

    def _record_success(self, operation: str) -> None:
        self._is_endpoint_verified = True
        outage.OUTAGE_TRACKER.record_success(operation)

    def _report_outage(self, start_s: float, error: OSError) -> None:
        if self.on_outage and start_s != self._reported_outage_start_s:
            self._reported_outage_start_s = start_s
            self.on_outage(
                f"{self.location} is unavailable; retrying for up to {outage.OUTAGE_TIMEOUT_S:g} s. {error}"
            )

    def _write(self, name: str, parts: Iterable[bytes], is_durable: bool) -> None:
        def upload() -> None:
            with self._files.open_output_stream(f"{self._root}/{name}", compression=None) as file:
                file.writelines(buffered_parts)

        buffered_parts = list(parts)
        self._call_with_retry("write", upload)

    def _get_size(self, name: str) -> int | None:
        size: int | None = self._call_with_retry(
            "read", lambda: self._files.get_file_info(f"{self._root}/{name}")
        ).size
        return size

    def _read(self, name: str, max_bytes: int) -> bytes:
        for _ in range(_MAX_OVERWRITTEN_READS):
            if (
                data := self._call_with_retry("read", lambda: self._read_unless_overwritten(name, max_bytes))
            ) is not None:
                return data
        raise OSError(f"it was overwritten during each of {_MAX_OVERWRITTEN_READS} reads")

    def _read_unless_overwritten(self, name: str, max_bytes: int) -> bytes | None:
        """Return the contents of `name`, or None if it was overwritten during the read.

        pyarrow requests the byte range that its HEAD reported, which truncates a newer, longer object.
        """

        def get_version(file: Any) -> tuple[int, bytes | None]:
            return file.size(), file.metadata().get("ETag")

        def is_overwritten() -> bool:
            with self._files.open_input_file(path) as current_file:
                return get_version(current_file) != version

        with self._files.open_input_file(path := f"{self._root}/{name}") as file:
            version = get_version(file)
            self._check_size(name, file.size(), max_bytes)
            try:
                data: bytes = file.read()
            except OSError:
                if is_overwritten():
                    return None
                raise
        return None if len(data) != version[0] or is_overwritten() else data

    def _list_directory(self, directory: str) -> Iterable[str]:
        selector = self._fs.FileSelector(f"{self._root}/{directory}", allow_not_found=True)
        file_infos = self._call_with_retry("list", lambda: self._files.get_file_info(selector))
        return [info.base_name for info in file_infos if info.is_file]

    def _list_recursively(self) -> Iterable[str]:
        selector = self._fs.FileSelector(self._root, allow_not_found=True, recursive=True)
        file_infos = self._call_with_retry("list", lambda: self._files.get_file_info(selector))
        return [info.path.removeprefix(f"{self._root}/") for info in file_infos if info.is_file]

    def _delete(self, name: str) -> None:
        self._call_with_retry("delete", lambda: self._files.delete_file(f"{self._root}/{name}"))


def validate_location(location: str) -> str:
    """Return `location` if it is a local path or an S3 prefix. Raises ValueError otherwise."""
    if "://" in location and not re.fullmatch(r"s3://[\w.-]+/.*[^/].*", location):
        raise ValueError("should be a local directory or s3://BUCKET/PREFIX")
    return location


def open_storage(location: str | Path, is_known_to_exist: bool = True) -> Storage:
    """Return the storage at `location`, a local path or an S3 URL.

    `is_known_to_exist` is true for every process of a started run. A local root directory is then never
    created, and S3 connection failures are retried.
    """
    if str(location).startswith("s3://"):
        return S3Storage(str(location), is_known_to_exist)
    storage = LocalStorage(location)
    if is_known_to_exist:
        storage.require_root()
    return storage
