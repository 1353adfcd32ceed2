"""Driver-side checkpoint management: committing, pruning, and choosing the checkpoint to resume from."""

import re
from collections.abc import Callable, Iterable, Iterator

from qfleet.config.serialization import parse_stored_config
from qfleet.core.errors import CorruptDataError, RunError
from qfleet.formats.checkpoint_files import CHECKPOINT_DIRECTORY, Segment, read_checksummed
from qfleet.formats.manifest import MAX_MANIFEST_BYTES, Manifest, decode_manifest, encode_manifest
from qfleet.system.storage import Storage, UnreadableError

_FILE_PATTERN = re.compile(
    rf"{CHECKPOINT_DIRECTORY}/(\d+)-(\d+)(-\d+)*\.(jsonl|safetensors|episodes)(\.draft)?"
)

_CheckpointId = tuple[int, int]
"""A checkpoint's generation and number, which order checkpoints by age."""


def _get_checkpoint_id(manifest: Manifest | None) -> _CheckpointId:
    return (manifest.state.generation, manifest.state.number) if manifest else (0, 0)


def _has_full_batch(manifest: Manifest, corrupt_segments: Iterable[Segment]) -> bool:
    """Return whether the replay buffer has at least `batch_size` episodes outside `corrupt_segments`."""
    remaining_ids = set(manifest.state.trainer.scheduler.buffer_ids).difference(
        [None], *(segment.ids for segment in corrupt_segments)
    )
    return len(remaining_ids) >= parse_stored_config(manifest.config).learner.batch_size


class CheckpointManager:
    """Keeps the latest two checkpoints of a run. Writing its manifest commits a checkpoint."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.latest: Manifest | None = None
        """The checkpoint that was last loaded or committed."""

    @property
    def last_generation(self) -> int:
        """The highest generation that has written a checkpoint file, or 0."""
        return max((generation for (generation, _), _ in self._iter_files()), default=0)

    def load_latest(self, notify: Callable[[str], None], verify_episodes: bool = True) -> Manifest | None:
        """Return the latest valid checkpoint, or else the latest in which only segments are corrupt.

        Returns None if there are no checkpoints. Passes a description of any fallback to `notify`.

        Raises CorruptDataError if no checkpoint is usable. Raises UnreadableError if a file cannot be read,
        because falling back would discard a checkpoint that may be valid.
        """
        error_messages, partial_manifest, self.latest = list[str](), None, None
        for name in [name for _, name in sorted(self._iter_files(), reverse=True) if name.endswith(".jsonl")]:
            try:
                manifest = decode_manifest(self._storage.read(name, MAX_MANIFEST_BYTES))
                if manifest.name != name:
                    raise CorruptDataError(f"it contains the manifest of {manifest.name}")
                read_checksummed(self._storage, manifest.state.tensors)
                if verify_episodes and (failures := self._find_corrupt_segments(manifest.state.segments)):
                    segments, errors = zip(*failures, strict=True)
                    if not partial_manifest and _has_full_batch(manifest, segments):
                        partial_manifest = manifest
                    raise errors[0]
            except CorruptDataError as error:
                error_messages.append(f"The checkpoint {name} is corrupt: {error}.")
                continue
            except UnreadableError as error:
                raise UnreadableError(
                    f"{error} No checkpoint was discarded. Retry or, if the error persists, delete {name} "
                    "to fall back to the previous checkpoint."
                ) from None
            self.latest, fallback = manifest, "Falling back to the previous checkpoint"
            break
        else:
            self.latest, fallback = partial_manifest, "Continuing without the episodes of corrupt segments"
        if error_messages:
            details = " ".join(error_messages)
            if not self.latest:
                raise CorruptDataError(f"{self._storage.location} has no valid checkpoint. {details}")
            notify(f"{details} {fallback}, at step {self.latest.state.counters.env_steps:,}.")
        return self.latest

    def _find_corrupt_segments(self, segments: list[Segment]) -> list[tuple[Segment, CorruptDataError]]:
        failures = []
        for segment in segments:
            try:
                read_checksummed(self._storage, segment.file)
            except CorruptDataError as error:
                failures.append((segment, error))
        return failures

    def delete_uncommitted(self) -> None:
        """Delete the files of all checkpoints after `latest`, which are corrupt or were never committed."""
        latest_id = _get_checkpoint_id(self.latest)
        self._delete_files([name for checkpoint_id, name in self._iter_files() if checkpoint_id > latest_id])

    def commit(self, manifest: Manifest) -> None:
        """Write `manifest`, then delete the files that neither it nor the previous checkpoint references.

        Raises RunError if a file that it references for the first time is missing.
        """
        files = list(self._iter_files())
        new_names = {file.name for file in manifest.state.files}.difference(
            file.name for file in (self.latest.state.files if self.latest else [])
        )
        if missing_names := new_names - {name for _, name in files}:
            raise RunError(
                f"{self._storage.location}/{min(missing_names)} is missing. Either it was deleted, or the "
                "run's processes do not share this directory: on several machines, use shared storage or "
                "s3://."
            )
        self._storage.write(manifest.name, [encode_manifest(manifest)])
        retained = [manifest, *filter(None, [self.latest])]
        self.latest = manifest
        retained_names = {checkpoint.name for checkpoint in retained}
        retained_names.update(file.name for checkpoint in retained for file in checkpoint.state.files)
        # Files with a higher id belong to a checkpoint that is still being written.
        latest_id = _get_checkpoint_id(manifest)
        committed_names = [name for checkpoint_id, name in files if checkpoint_id <= latest_id]
        self._delete_files([name for name in committed_names if name not in retained_names])

    def _delete_files(self, names: list[str]) -> None:
        """Delete manifests first, so that none is left referencing a deleted file."""
        for name in sorted(names, key=lambda name: not name.endswith(".jsonl")):
            self._storage.delete(name)

    def _iter_files(self) -> Iterator[tuple[_CheckpointId, str]]:
        for name in self._storage.list_files(CHECKPOINT_DIRECTORY):
            if match := _FILE_PATTERN.fullmatch(name):
                yield (int(match[1]), int(match[2])), name
