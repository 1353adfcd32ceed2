"""A growing set of 64-bit keys that takes eight bytes per key."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class KeySet:
    """A set of int64 keys, stored as disjoint sorted arrays (sorted runs, as in a log-structured merge tree).

    Each array is more than twice as long as the next, so a key is merged O(log n) times.
    """

    def __init__(self) -> None:
        self.sorted_runs: list[NDArray[np.int64]] = []

    def add(self, keys: NDArray[np.int64]) -> None:
        """Insert `keys`, which may contain duplicates."""
        run = np.unique(keys[~self.contains(keys)])
        while self.sorted_runs and len(self.sorted_runs[-1]) <= 2 * len(run):
            run = np.concatenate([self.sorted_runs.pop(), run])
        if len(run):
            self.sorted_runs.append(np.sort(run))

    def contains(self, keys: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return for each of `keys` whether it is in the set."""
        order = np.argsort(keys)  # Binary searches for sorted keys have few cache misses.
        sorted_keys, is_member = keys[order], np.zeros(len(keys), np.bool_)
        for run in self.sorted_runs:
            is_member[order] |= run.take(run.searchsorted(sorted_keys), mode="clip") == sorted_keys
        return is_member

    def get_missing_keys(self) -> list[str]:
        """Return the `state_dict` key of the first sorted run if the set is empty, otherwise no key."""
        return [] if self.sorted_runs else ["0"]

    def state_dict(self) -> dict[str, Tensor]:
        """Return each sorted run under its index."""
        return {str(index): torch.from_numpy(run) for index, run in enumerate(self.sorted_runs)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Replace the contents by `state`. Raise KeyError if an index is missing from it."""
        run_count = max((int(key) + 1 for key in state if key.isdecimal()), default=0)
        self.sorted_runs = [state[str(index)].numpy() for index in range(run_count)]
