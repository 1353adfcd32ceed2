"""Background writes to the run directory, so that slow storage does not block the driver."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from qfleet.formats.manifest import Manifest
from qfleet.runs.checkpoints import CheckpointManager
from qfleet.runs.lease import Lease
from qfleet.runs.staging import StagingDirectory
from qfleet.system.storage import Storage

_UPLOAD_INTERVAL_S = 10.0


class AsyncRunWriter:
    """Executes writes in submission order on one thread, and verifies `lease` before each."""

    def __init__(self, storage: Storage, lease: Lease) -> None:
        self._storage, self.lease = storage, lease
        self.checkpoints = CheckpointManager(storage)
        self.staging = StagingDirectory(storage)
        self._executor = ThreadPoolExecutor(1, "run-writer")
        self._jobs = deque[Future[None]]()
        self._pending_files: dict[str, bytes] = {}
        self._upload_due_s = 0.0

    def set_outage_callback(self, notify: Callable[[str], None]) -> None:
        """Send the messages about storage outages to `notify`."""
        self._storage.on_outage = notify

    def start_generation(self) -> int:
        """Start and return a new generation, and delete the checkpoint files after the latest checkpoint."""
        generation = self.lease.increment_generation(after=self.checkpoints.last_generation)
        self.checkpoints.delete_uncommitted()
        self.staging.merge_local_chunks()
        return generation

    def write_async(self, name: str, data: bytes) -> None:
        """Queue a write of `data` to the file `name`. It replaces a queued write to the same file."""
        self._pending_files[name] = data
        self._submit(partial(self._write_pending_file, name))

    def commit_async(self, manifest: Manifest) -> None:
        """Queue the commit of `manifest`, which first makes the metrics durable."""
        self._submit(partial(self._commit, manifest))

    def poll(self) -> None:
        """Queue an upload if one is due. Raises if a write has failed or the lease is lost."""
        if self.staging.is_remote:
            self.lease.verify_if_stale()
        else:  # A local read is cheap, and detects at once a directory that was moved or replaced.
            self.lease.verify()
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
        if self.staging.is_remote and not self._jobs and time.monotonic() >= self._upload_due_s:
            self._upload_due_s = time.monotonic() + _UPLOAD_INTERVAL_S
            self._submit(self.staging.sync)

    def flush(self) -> None:
        """Wait for all writes, and raise if any has failed."""
        self._executor.submit(lambda: None).result()
        while self._jobs:
            self._jobs.popleft().result()

    def close(self) -> None:
        """Wait for the queued writes, and close the staging directory."""
        self._executor.shutdown()
        self.staging.close()

    def _submit(self, job: Callable[[], None]) -> None:
        def run_with_lease() -> None:
            self.lease.verify()
            job()

        self._jobs.append(self._executor.submit(run_with_lease))

    def _write_pending_file(self, name: str) -> None:
        if (data := self._pending_files.pop(name, None)) is not None:
            self._storage.write(name, [data])

    def _commit(self, manifest: Manifest) -> None:
        self.staging.sync()
        self.checkpoints.commit(manifest)
