"""The list of an episode's arrays, which the recorder, the codec, the batch and the size estimates follow.

An episode of L transitions has L + 1 rows: one for the observation before each transition, and one for the
final observation.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from qfleet.core.specs import EnvSpec

_MAX_HEADER_BYTES = 128
"""Upper bound on a record's metadata, its flags and the protobuf framing of its base fields."""
_MAX_MAP_ENTRY_BYTES = 18
"""Upper bound on the protobuf framing of one extra field: three tags and three lengths."""


@dataclass(frozen=True)
class EpisodeField:
    """One array of an episode."""

    name: str
    dtype: str
    """Name of the numpy data type, such as `float32`. Records store it little-endian."""
    shape: tuple[int | str, ...] = ()
    """Shape of one time step. A string names an attribute of `EnvSpec`, such as `n_agents`."""
    is_per_row: bool = False
    """Whether the array has an entry for each of the L + 1 rows, or else for each of the L transitions."""
    padding: float = 0
    """Value of an entry that has no data, as in the episodes that pad a batch for a CUDA graph."""

    @cached_property
    def is_float(self) -> bool:
        """Whether the data type is a floating-point type."""
        return self.dtype.startswith("float")

    @cached_property
    def stored_dtype(self) -> np.dtype[Any]:
        """The data type with the byte order of a record."""
        return np.dtype(self.dtype).newbyteorder("<")


BASE_FIELDS = (
    EpisodeField("obs", "float32", ("n_agents", "obs_size"), is_per_row=True),
    EpisodeField("state", "float32", ("state_size",), is_per_row=True),
    EpisodeField("available", "bool", ("n_agents", "n_actions"), is_per_row=True, padding=True),
    EpisodeField("actions", "int32", ("n_agents",)),
    EpisodeField("rewards", "float32"),
)
"""The fields of every episode. Each is an attribute of `EpisodeArrays` and a field of `EpisodeRecord`."""

BASE_FIELD_NAMES = tuple(base_field.name for base_field in BASE_FIELDS)


class EpisodeSchema:
    """The base fields and `extra_fields`, with their shapes in the environment that `spec` describes."""

    def __init__(self, spec: EnvSpec, extra_fields: Sequence[EpisodeField] = ()) -> None:
        self.spec, self.extra_fields = spec, tuple(extra_fields)
        self.fields = BASE_FIELDS + self.extra_fields
        self._step_shapes = {
            field.name: tuple(getattr(spec, size) if isinstance(size, str) else size for size in field.shape)
            for field in self.fields
        }
        if len(self._step_shapes) < len(self.fields):
            names = [field.name for field in self.fields]
            raise ValueError(f"The names of an episode's fields should be unique, but are {names}.")

    def get_step_shape(self, field: EpisodeField) -> tuple[int, ...]:
        """Return the shape of one time step of `field`."""
        return self._step_shapes[field.name]

    def get_shape(self, field: EpisodeField, length: int) -> tuple[int, ...]:
        """Return the shape of `field` in an episode of `length` transitions."""
        return (length + field.is_per_row, *self._step_shapes[field.name])

    def get_episode_bytes(self, length: int) -> int:
        """Return the total size in bytes of the arrays of an episode of `length` transitions."""
        return sum(
            math.prod(self.get_shape(field, length)) * field.stored_dtype.itemsize for field in self.fields
        )

    @property
    def max_record_bytes(self) -> int:
        """Upper bound on the size in bytes of an encoded episode of `spec.episode_limit` transitions."""
        key_bytes = sum(len(field.name.encode()) + _MAX_MAP_ENTRY_BYTES for field in self.extra_fields)
        return self.get_episode_bytes(self.spec.episode_limit) + _MAX_HEADER_BYTES + key_bytes


@dataclass(frozen=True, eq=False, kw_only=True)
class EpisodeArrays[Array]:
    """One numpy array or tensor for each of `fields`, with time as the first axis.

    The arrays cover one episode, or several concatenated. Shapes use R for the rows, T for the transitions,
    n for the agents and m for the actions.
    """

    obs: Array
    """Observations [R, n, obs_size]."""
    state: Array
    """Global states [R, state_size]."""
    available: Array
    """Masks of the available actions [R, n, m]."""
    actions: Array
    """Actions [T, n]."""
    rewards: Array
    """Team rewards [T]."""
    extras: Mapping[str, Array] = field(default_factory=dict)
    """The arrays of the schema's extra fields, by name."""
    fields: tuple[EpisodeField, ...] = BASE_FIELDS
    """The schema's `fields`."""

    @classmethod
    def from_arrays(
        cls, fields: tuple[EpisodeField, ...], arrays: Mapping[str, Array], **attributes: Any
    ) -> Self:
        """Build an instance from the `arrays` of `fields`, by name, and a subclass's `attributes`."""
        extras = dict(arrays)
        base_arrays = {name: extras.pop(name) for name in BASE_FIELD_NAMES}
        return cls(**base_arrays, extras=extras, fields=fields, **attributes)

    @property
    def arrays(self) -> dict[str, Array]:
        """The arrays of all fields, by name."""
        arrays = {name: getattr(self, name) for name in BASE_FIELD_NAMES}
        arrays.update(self.extras)
        return arrays
