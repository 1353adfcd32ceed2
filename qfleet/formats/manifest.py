"""The checkpoint manifest: all state except the tensors and the episodes, whose files it references.

A manifest is two lines of JSON. The header line has the format version and the CRC-32 of the body line,
computed with the format version as its initial value.
"""

import zlib
from dataclasses import dataclass, field
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from qfleet.core.counters import EvaluationPoint, TrainingCounters
from qfleet.core.errors import ConfigError, CorruptDataError
from qfleet.core.metrics import RunningMoments
from qfleet.core.settings import Count, PositiveCount
from qfleet.core.specs import EnvSpec
from qfleet.formats.checkpoint_files import CHECKPOINT_DIRECTORY, ChecksummedFile, Segment
from qfleet.formats.episode import EpisodeId

MANIFEST_FORMAT = 2
MAX_MANIFEST_BYTES = 64 * 2**20

_Uint32 = Annotated[int, Field(ge=0, lt=2**32)]
_Uint128 = Annotated[int, Field(ge=0, lt=2**128)]


def get_file_prefix(generation: int, number: int) -> str:
    """Return the path prefix of the files of checkpoint `number` in `generation`."""
    return f"{CHECKPOINT_DIRECTORY}/{generation}-{number}"


@dataclass(frozen=True)
class SchedulerState:
    """The state of the update scheduler and of its replay index."""

    counters: TrainingCounters
    buffer_ids: Annotated[list[EpisodeId | None], Field(fail_fast=True)]
    """The slots of the replay buffer. A slot is None if a shard lost its episode."""
    new_ids: Annotated[list[EpisodeId], Field(fail_fast=True)]
    greedy_ids: Annotated[list[EpisodeId], Field(fail_fast=True)]
    synced_at_episode: Count
    last_evaluation_step: Count
    rng_state: tuple[_Uint128, _Uint128, bool, _Uint32]
    """The replay sampler's PCG64 generator: NumPy's `state`, `inc`, `has_uint32` and `uinteger`."""
    backlog: Annotated[list[EpisodeId], Field(fail_fast=True)] = field(default_factory=list)
    """A serial run's episodes that were not admitted before `stop_at`, in admission order. Since format 2."""


@dataclass(frozen=True)
class ScoredEvaluation:
    """A completed evaluation."""

    point: EvaluationPoint
    score: tuple[float, float]
    """The win rate (0 if the environment reports none) and the mean return."""


@dataclass(frozen=True)
class TrainerState:
    """The trainer's state, apart from tensors and episodes."""

    scheduler: SchedulerState
    pending_evaluations: Annotated[list[EvaluationPoint], Field(fail_fast=True)]
    best: ScoredEvaluation | None
    unlogged_episodes: dict[str, RunningMoments]
    unlogged_updates: dict[str, RunningMoments]
    log_due: bool = False
    """Whether the last episode crossed a `log_interval` multiple whose row is unwritten. Since format 2."""


@dataclass(frozen=True)
class CheckpointState:
    """The trainer's state at a checkpoint, and the files that the learner and the shards wrote for it."""

    generation: Annotated[_Uint32, Field(gt=0)]
    number: Count
    trainer: TrainerState
    tensors: ChecksummedFile
    segments: Annotated[list[Segment], Field(fail_fast=True)]

    @property
    def counters(self) -> TrainingCounters:
        """The training counters at the checkpoint."""
        return self.trainer.scheduler.counters

    @property
    def files(self) -> list[ChecksummedFile]:
        """All data files of the checkpoint."""
        return [self.tensors, *(segment.file for segment in self.segments)]


_STORED_NAMES = {
    "state": "cut",
    "metrics_row_count": "lines",
    "generation": "epoch",
    "scheduler": "ledger",
    "counters": "clock",
    "buffer_ids": "ring",
    "new_ids": "new",
    "greedy_ids": "greedy",
    "last_evaluation_step": "last_point",
    "rng_state": "draws",
    "pending_evaluations": "pending",
}
"""The stored key of each field whose Python name differs from it. Other fields are stored by name."""


class _Model(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        alias_generator=lambda name: _STORED_NAMES.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class _ManifestHeader(_Model):
    format: PositiveCount
    crc32: int


class Manifest(_Model):
    """The body of a manifest file."""

    config: dict[str, JsonValue]
    spec: EnvSpec
    metrics_row_count: Count
    """Number of rows of `metrics.jsonl` that precede the checkpoint."""
    state: CheckpointState

    @property
    def name(self) -> str:
        """The manifest's path in the run directory."""
        return f"{get_file_prefix(self.state.generation, self.state.number)}.jsonl"

    @model_validator(mode="after")
    def _validate_episode_ids(self) -> Self:
        scheduler = self.state.trainer.scheduler
        live_ids = list(filter(None, (*scheduler.buffer_ids, *scheduler.greedy_ids, *scheduler.backlog)))
        if len(set(live_ids)) < len(live_ids) or not set(live_ids).issuperset(scheduler.new_ids):
            raise ValueError("the scheduler has a duplicate episode id, or a new episode that is not live")
        stored_ids = {episode_id for segment in self.state.segments for episode_id in segment.ids}
        if not stored_ids.issuperset(live_ids):
            raise ValueError("the scheduler references episodes that are in no segment")
        for episode_id in live_ids:
            if not all(0 <= value < 2**bits for value, bits in zip(episode_id, (32, 32, 64), strict=True)):
                raise ValueError("an episode id is out of range")
        return self


def add_checksum_header(body: bytes, format: int = MANIFEST_FORMAT) -> bytes:
    """Return the manifest file that has the JSON line `body` and the format version `format`."""
    header = _ManifestHeader(format=format, crc32=zlib.crc32(body, format))
    return header.model_dump_json().encode() + b"\n" + body + b"\n"


def encode_manifest(manifest: Manifest) -> bytes:
    """Return the file contents for `manifest`. Raises CorruptDataError if they could not be read back."""
    data = add_checksum_header(manifest.model_dump_json().encode())
    if len(data) > MAX_MANIFEST_BYTES:
        raise CorruptDataError(
            f"A manifest would have {len(data):,} bytes; the limit is {MAX_MANIFEST_BYTES:,}."
        )
    decode_manifest(data)  # An invalid manifest must never replace a valid one.
    return data


def decode_manifest(data: bytes) -> Manifest:
    """Parse a manifest file. Raises CorruptDataError, or ConfigError if a later release wrote it."""
    header_line, _, body = data.partition(b"\n")
    try:
        header = _ManifestHeader.model_validate_json(header_line)
        if zlib.crc32(body.strip(), header.format) != header.crc32:
            raise CorruptDataError("its manifest does not match its checksum")
        if header.format > MANIFEST_FORMAT:
            raise ConfigError(
                f"A checkpoint has format {header.format}, and this qfleet reads up to {MANIFEST_FORMAT}. "
                "Upgrade qfleet."
            )
        return Manifest.model_validate_json(body)
    except ValidationError as error:
        details = error.errors(include_input=False)[0]
        path = ".".join(map(str, details["loc"])) or "the top level"
        raise CorruptDataError(f"its manifest is invalid at {path}: {details['msg']}") from None
