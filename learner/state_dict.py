"""Conversion between the learner's stateful objects and the named arrays of a checkpoint."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from qfleet.core.errors import CorruptDataError
from qfleet.formats.weights import Arrays, add_prefix, select_prefix

_MAX_LISTED_KEYS = 12


class Stateful(Protocol):
    """An object whose state is a flat dict of tensors, like the `state_dict` of a torch module."""

    def state_dict(self) -> Mapping[str, Tensor]:
        """Return the state."""

    def load_state_dict(self, state: dict[str, Tensor], /) -> Any:
        """Replace the state by `state`."""


def to_arrays(item: Stateful) -> Arrays:
    """Return a copy of the state of `item`, which later updates do not change."""
    return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in item.state_dict().items()}


def to_tensors(arrays: Arrays) -> dict[str, Tensor]:
    """Return a copy of `arrays` as CPU tensors."""
    return {name: torch.tensor(array) for name, array in arrays.items()}


def format_keys(keys: Collection[str]) -> str:
    """Return the first _MAX_LISTED_KEYS of the sorted `keys` and the number of omitted ones, as text."""
    omitted_count = len(keys) - _MAX_LISTED_KEYS
    return ", ".join(sorted(keys)[:_MAX_LISTED_KEYS]) + f" and {omitted_count} more" * (omitted_count > 0)


def check_keys(source: str, *, missing: Collection[str] = (), unexpected: Collection[str] = ()) -> None:
    """Raise CorruptDataError if there are `missing` or `unexpected` keys. `source` starts the message."""
    keys_by_kind = {"missing": missing, "unexpected": unexpected}
    if problems := [f"{kind} keys {format_keys(keys)}" for kind, keys in keys_by_kind.items() if keys]:
        raise CorruptDataError(f"{source} does not fit this run: {'; '.join(problems)}.")


def collect_state(items: Mapping[str, Stateful]) -> Arrays:
    """Return a copy of the state of all `items`, with each array under `ITEM_NAME/KEY`."""
    arrays: Arrays = {}
    for name, item in items.items():
        arrays |= add_prefix(f"{name}/", to_arrays(item))
    return arrays


def restore_state(items: Mapping[str, Stateful], arrays: Arrays) -> None:
    """Invert `collect_state`. Raise CorruptDataError unless `items` then have the keys of `arrays`."""
    restored_keys, missing_keys = set[str](), set[str]()
    for name, item in items.items():
        prefix = f"{name}/"
        state = to_tensors(select_prefix(prefix, arrays))
        try:
            item.load_state_dict(state)
        except KeyError as error:
            missing_keys.add(f"{prefix}{error.args[0]}")
            restored_keys.update(prefix + key for key in state)
        except (RuntimeError, ValueError) as error:
            raise CorruptDataError(f"The checkpoint's {name} does not fit this run: {error}") from None
        else:
            restored_keys.update(prefix + key for key in item.state_dict())
    missing_keys |= restored_keys - arrays.keys()
    check_keys("The checkpoint", missing=missing_keys, unexpected=arrays.keys() - restored_keys)
