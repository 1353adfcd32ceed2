"""An episode in host memory, with its protobuf codec and its validation."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from qfleet.core.errors import RunError
from qfleet.formats.episode_schema import BASE_FIELD_NAMES, EpisodeArrays, EpisodeSchema
from qfleet.protos.episode_pb2 import EpisodeKey, EpisodeMetadata, EpisodeRecord

GREEDY_ACTOR_OFFSET = 2**31
"""Added to the actor id in the key of a greedy episode, which does not count toward the in-flight limit."""


class EpisodeError(RunError):
    """An episode is malformed, or contains values that are invalid for training."""


class EpisodeId(NamedTuple):
    """The fields of an `EpisodeKey`, as a hashable value."""

    generation: int
    actor: int
    sequence: int

    @classmethod
    def from_key(cls, key: EpisodeKey) -> Self:
        """Convert the protobuf message `key`."""
        return cls(key.generation, key.actor, key.sequence)

    @property
    def is_greedy(self) -> bool:
        """Whether the episode ran without exploration, for GVR's critics or for a diagnostic.

        Such an episode never enters the replay buffer.
        """
        return self.actor >= GREEDY_ACTOR_OFFSET

    @property
    def key(self) -> EpisodeKey:
        """The id as a protobuf message."""
        return EpisodeKey(generation=self.generation, actor=self.actor, sequence=self.sequence)


@dataclass(frozen=True, eq=False, kw_only=True)
class Episode(EpisodeArrays[NDArray[Any]]):
    """A finished episode of L transitions and L + 1 rows.

    It is `terminated`, `truncated` or both, and `terminated` takes precedence. An aborted episode is
    never represented by this class.
    """

    metadata: EpisodeMetadata
    terminated: bool
    truncated: bool

    @property
    def id(self) -> EpisodeId:
        """The key in `metadata`."""
        return EpisodeId.from_key(self.metadata.key)


def encode_episode(episode: Episode) -> bytes:
    """Serialize `episode` as an `EpisodeRecord`. Equal episodes give equal bytes."""
    record = EpisodeRecord(
        metadata=episode.metadata, terminated=episode.terminated, truncated=episode.truncated
    )
    for field in episode.fields:
        if field.name in BASE_FIELD_NAMES:
            setattr(
                record, field.name, np.asarray(getattr(episode, field.name), field.stored_dtype).tobytes()
            )
        else:
            record.extras[field.name] = np.asarray(episode.extras[field.name], field.stored_dtype).tobytes()
    return record.SerializeToString(deterministic=True)  # Otherwise the order of `extras` is unspecified.


def decode_episode(data: bytes, schema: EpisodeSchema) -> Episode:
    """Parse the `EpisodeRecord` in `data`. The arrays of the result are read-only.

    Raises EpisodeError if its length, its fields or their sizes do not match `schema`.
    """
    try:
        record = EpisodeRecord.FromString(data)
    except DecodeError as error:
        raise EpisodeError(f"it is not an episode record ({error})") from None
    length, episode_limit = record.metadata.stats.length, schema.spec.episode_limit
    if not 1 <= length <= episode_limit:
        raise EpisodeError(f"its length is {length}, outside 1..{episode_limit}")
    expected_extras, actual_extras = {field.name for field in schema.extra_fields}, set(record.extras)
    if actual_extras != expected_extras:
        raise EpisodeError(
            f"extras should have the keys {sorted(expected_extras)}, not {sorted(actual_extras)}"
        )
    arrays = {}
    for field in schema.fields:
        name, dtype, shape = field.name, field.stored_dtype, schema.get_shape(field, length)
        buffer = getattr(record, name) if name in BASE_FIELD_NAMES else record.extras[name]
        if len(buffer) != (expected_bytes := math.prod(shape) * dtype.itemsize):
            raise EpisodeError(
                f"{name} should be {dtype.name} of shape {shape}, {expected_bytes} bytes, not {len(buffer)}"
            )
        arrays[name] = np.frombuffer(buffer, dtype).reshape(shape)
    metadata = EpisodeMetadata()
    metadata.CopyFrom(record.metadata)  # A reference to the submessage would keep the whole record in memory.
    return Episode.from_arrays(
        schema.fields, arrays, metadata=metadata, terminated=record.terminated, truncated=record.truncated
    )


def validate_episode(episode: Episode) -> None:
    """Raise EpisodeError if `episode` has a non-finite value, an invalid action or no end flag."""
    arrays = episode.arrays
    for field in episode.fields:
        if field.is_float and not (is_finite := np.isfinite(arrays[field.name])).all():
            step = np.argwhere(~is_finite)[0][0]
            raise EpisodeError(f"{field.name} contains a NaN or an infinity at step {step}")
    if not (episode.terminated or episode.truncated):
        raise EpisodeError("it is neither terminated nor truncated")
    n_actions = episode.available.shape[-1]
    if episode.actions.min() < 0 or episode.actions.max() >= n_actions:
        raise EpisodeError(f"actions contains a value outside 0..{n_actions - 1}")
    is_available = np.take_along_axis(episode.available[:-1], episode.actions[..., None], axis=-1)
    if not is_available.all():
        step, agent, _ = np.argwhere(~is_available)[0]
        raise EpisodeError(f"agent {agent} took an unavailable action at step {step}")
