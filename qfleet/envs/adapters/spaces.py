"""Conversion of Gymnasium spaces to flat observation vectors and integer action indices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from qfleet.core.errors import ConfigError
from qfleet.envs.adapters.options import MaskLayout

MASK_KEY = "action_mask"
MAX_COMBINATIONS = 4096
"""The maximum size of an action space with several components: the product of their sizes."""

FlattenFunction = Callable[[Any], NDArray[Any]]
"""Converts a value of one space to a vector."""


def make_flattener(
    space: spaces.Space[Any], label: str, state_key: str | None = None
) -> tuple[int, FlattenFunction]:
    """Return the flat size of `space`, and the function that flattens a value. `label` prefixes errors.

    Discrete values become one-hot vectors, and images are scaled to [0, 1]. The action mask is excluded, as
    is the global state that `find_state_space` finds under `state_key`.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        subspaces = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        nested_state_key = state_key if isinstance(space, spaces.Tuple) else None
        parts = [
            (key, *make_flattener(subspace, label, nested_state_key))
            for key, subspace in subspaces
            if key not in (MASK_KEY, state_key)
        ]
        return (
            sum(size for _, size, _ in parts),
            lambda value: np.concatenate([flatten(value[key]) for key, _, flatten in parts] or [np.zeros(0)]),
        )
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        shape = space.shape
        is_image = space.dtype == np.uint8 and len(shape) > 1 and np.max(vars(space)["high"]) == 255
        size, divisor = math.prod(shape), np.float32(255 if is_image else 1)

        def flatten_box(value: Any) -> NDArray[np.float32]:
            array = np.asarray(value, np.float32)
            if array.size != size:
                raise ValueError(f"{label}: expected shape {shape} from its space, found {array.shape}.")
            return np.divide(array.ravel(), divisor, dtype=np.float32)

        return size, flatten_box
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts, starts = _get_component_ranges(space)
        offsets = np.cumsum(counts) - counts

        def encode_one_hot(value: Any) -> NDArray[np.float32]:
            indices = np.asarray(value, np.int64).ravel() - starts
            if ((indices < 0) | (indices >= counts)).any():
                raise ValueError(f"{label}: expected a value of {space}, found {value}.")
            one_hot = np.zeros(counts.sum(), np.float32)
            one_hot[offsets + indices] = 1
            return one_hot

        return int(counts.sum()), encode_one_hot
    raise ConfigError(
        f"{label} has the space {space!r}, which cannot be flattened. "
        "Use gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
    )


def find_state_space(space: spaces.Space[Any], state_key: str | None) -> spaces.Space[Any] | None:
    """Return the space under `state_key` in a Dict that also has an observation, or in a Tuple of those."""
    if isinstance(space, spaces.Tuple):
        parts = [find_state_space(subspace, state_key) for subspace in space.spaces]
        return parts[0] if parts and all(part == parts[0] for part in parts) else None
    if isinstance(space, spaces.Dict) and state_key and space.spaces.keys() - {state_key, MASK_KEY}:
        return space.spaces.get(state_key)
    return None


def _get_component_ranges(space: spaces.Space[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the number of values and the minimum value of each integer component of `space`."""
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2))
    assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.asarray(counts, np.int64).ravel(), np.asarray(space.start, np.int64).ravel()


class ActionSpaceEncoder:
    """Maps one agent's action space to the indices [0, `size`). The last component varies fastest."""

    def __init__(self, space: spaces.Space[Any], label: str, mask_layout: MaskLayout | None = None) -> None:
        self._space, self._label, self._mask_layout = space, label, mask_layout
        self._component_sizes = self._list_component_sizes(space)
        self.size = math.prod(self._component_sizes)
        if len(self._component_sizes) > 1 and self.size > MAX_COMBINATIONS:
            raise ConfigError(
                f"{label} has the action space {space}, with {self.size:,} combinations. "
                f"Each requires a network output, and at most {MAX_COMBINATIONS:,} are supported."
            )

    def decode_action(self, index: int) -> Any:
        """Return the value of the action space that has `index`."""
        if isinstance(self._space, spaces.Discrete):
            return int(self._space.start) + index
        component_indices = [int(value) for value in np.unravel_index(index, self._component_sizes)]
        return _build_action(self._space, component_indices)

    def encode_mask(self, mask: Any) -> NDArray[np.bool_]:
        """Return one flag for each action index, from a `mask` in either `MaskLayout`."""
        sizes = self._component_sizes
        flags = (
            np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple) else np.ravel(mask)
        )
        if len(sizes) > 1 and len(flags) == sum(sizes) and self._is_parts_layout(mask, flags):
            parts = np.split(flags != 0, np.cumsum(sizes)[:-1])
            flags = functools.reduce(np.logical_and.outer, parts).ravel()
        if len(flags) != self.size:
            raise ValueError(
                f"{self._label}: expected an {MASK_KEY} of {self.size} flags, found {len(flags)}."
            )
        return flags.astype(np.bool_)

    def _is_parts_layout(self, mask: Any, flags: NDArray[Any]) -> bool:
        """Return whether `mask`, which has the length of the `parts` layout, is in that layout."""
        if len(flags) != self.size or (isinstance(mask, tuple) and len(mask) == len(self._component_sizes)):
            return True
        if self._mask_layout is None and not flags.all():
            raise ConfigError(
                f"{self._label}: an {MASK_KEY} of {self.size} flags is ambiguous for {self._space}. "
                "Set env_args.action_mask_layout=joint if it has a flag for each combination, "
                "or env_args.action_mask_layout=parts if it has a flag for each value of each component."
            )
        return self._mask_layout == "parts"

    def _list_component_sizes(self, space: spaces.Space[Any]) -> list[int]:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            subspaces = space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces
            return [size for subspace in subspaces for size in self._list_component_sizes(subspace)]
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            return [int(size) for size in _get_component_ranges(space)[0]]
        description = "continuous actions" if isinstance(space, spaces.Box) else "an unsupported action space"
        raise ConfigError(
            f"{self._label} has {description}, {space!r}. qfleet's algorithms require discrete actions: "
            "give the environment a gymnasium Discrete or MultiDiscrete action space."
        )


def _build_action(space: spaces.Space[Any], component_indices: list[int]) -> Any:
    """Return a value of `space`, consuming the leading elements of `component_indices`."""
    if isinstance(space, spaces.Dict):
        return {key: _build_action(subspace, component_indices) for key, subspace in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_build_action(subspace, component_indices) for subspace in space.spaces)
    _, starts = _get_component_ranges(space)
    values = np.array([start + component_indices.pop(0) for start in starts], space.dtype)
    return int(values[0]) if isinstance(space, spaces.Discrete) else values.reshape(space.shape or ())
