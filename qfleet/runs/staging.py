"""The local directory in which the driver writes a run's frequently changing files."""

import shutil
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress

from qfleet.runs.chunked_file import ChunkedUploader, list_chunks, read_chunked_file
from qfleet.runs.directory import LOG_FILE, MAX_LOG_BYTES, METRICS_FILE, SUMMARY_FILE, WANDB_STATE_FILE
from qfleet.system.storage import LocalStorage, MissingFileError, Storage, flush_to_disk, translate_os_errors

_APPEND_ONLY_FILES = METRICS_FILE, LOG_FILE


class StagingDirectory:
    """The run directory itself if it is local, and otherwise a temporary copy that `sync` uploads."""

    def __init__(self, run_storage: Storage) -> None:
        self._run_storage = run_storage
        self._uploaded_versions: dict[str, tuple[int, int]] = {}
        self.local_storage = (
            run_storage
            if isinstance(run_storage, LocalStorage)
            else LocalStorage(tempfile.mkdtemp(prefix="qfleet-"))
        )
        self.path = self.local_storage.path
        self.is_remote = self.local_storage is not run_storage
        self._upload_lock = threading.Lock()
        self._uploaders = {name: ChunkedUploader(run_storage, name) for name in _APPEND_ONLY_FILES}
        try:
            for name in (*_APPEND_ONLY_FILES, WANDB_STATE_FILE) if self.is_remote else ():
                with suppress(MissingFileError):
                    self.local_storage.write(name, [read_chunked_file(run_storage, name, MAX_LOG_BYTES)])
        except BaseException:
            self.close()
            raise

    def merge_local_chunks(self) -> None:
        """Merge the chunks of the logs, in a local run directory downloaded from a killed run in S3."""
        for name in () if self.is_remote else _APPEND_ONLY_FILES:
            if chunk_names := list_chunks(self.local_storage, name):
                with suppress(MissingFileError):
                    self.local_storage.write(
                        name, [read_chunked_file(self.local_storage, name, MAX_LOG_BYTES)]
                    )
                for chunk_name in chunk_names:
                    self.local_storage.delete(chunk_name)

    def replace_log(self, name: str, parts: Iterable[bytes]) -> None:
        """Replace the contents of an append-only file."""
        with self._upload_lock:
            self.local_storage.write(name, parts)
            self._uploaders[name] = ChunkedUploader(self._run_storage, name)

    def delete_files(self, directory: str, suffix: str) -> None:
        """Delete the files in `directory` whose names end in `suffix`, both locally and remotely."""
        for storage in {self._run_storage, self.local_storage}:
            for name in storage.list_files(directory):
                if name.endswith(suffix):
                    storage.delete(name)

    def sync(self, is_final: bool = False) -> None:
        """Flush the metrics to disk or, for a remote run directory, upload every changed file.

        With `is_final`, each append-only file becomes one object.
        """
        if not self.is_remote:
            with self.local_storage.translate_write_errors(METRICS_FILE):
                flush_to_disk(self.path / METRICS_FILE)
            return
        with self._upload_lock, translate_os_errors("read", self.path):
            names = [str(path.relative_to(self.path)) for path in self.path.rglob("*") if path.is_file()]
            # The summary is last, so that its status never precedes the data that it describes.
            for name in sorted(names, key=lambda name: (name == SUMMARY_FILE, name)):
                if name in self._uploaders:
                    self._uploaders[name].upload(self.path / name, as_one_object=is_final)
                elif not name.endswith(".draft"):
                    self._upload_if_changed(name)

    def _upload_if_changed(self, name: str) -> None:
        with suppress(FileNotFoundError, MissingFileError):
            stat = (self.path / name).stat()
            if self._uploaded_versions.get(name) != (version := (stat.st_mtime_ns, stat.st_size)):
                self._run_storage.write(name, [self.local_storage.read(name, MAX_LOG_BYTES)])
                self._uploaded_versions[name] = version

    def close(self) -> None:
        """Delete the temporary copy, if there is one."""
        if self.is_remote:
            shutil.rmtree(self.path)
