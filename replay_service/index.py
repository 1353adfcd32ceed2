"""The index of the replay buffer: which episodes it contains, which is evicted next, and sampling."""

from collections.abc import Iterable, Sequence, Set
from typing import Protocol, cast

import numpy as np

from qfleet.formats.episode import EpisodeId

SamplerState = tuple[int, int, bool, int]
"""A PCG64 generator's `state`, `inc`, `has_uint32` and `uinteger`, as a manifest stores them."""


class Sampler(Protocol):
    """Selects the episodes of a batch."""

    def sample(self, ids: Sequence[EpisodeId], batch_size: int) -> list[EpisodeId]:
        """Return `batch_size` of `ids`, which are in slot order."""

    def get_state(self) -> SamplerState:
        """Return the state that determines all later samples."""

    def set_state(self, state: SamplerState) -> None:
        """Restore a state that `get_state` returned."""


class UniformSampler:
    """A `Sampler` that samples uniformly without replacement. `rng` must use PCG64."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def sample(self, ids: Sequence[EpisodeId], batch_size: int) -> list[EpisodeId]:
        """Return `batch_size` distinct elements of `ids`."""
        return [ids[index] for index in self._rng.choice(len(ids), batch_size, replace=False)]

    def get_state(self) -> SamplerState:
        """Return the state of the random generator."""
        state = self._rng.bit_generator.state
        return state["state"]["state"], state["state"]["inc"], bool(state["has_uint32"]), state["uinteger"]

    def set_state(self, state: SamplerState) -> None:
        """Restore the state of the random generator."""
        pcg_state, increment, has_uint32, uinteger = state
        self._rng.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": pcg_state, "inc": increment},
            "has_uint32": has_uint32,
            "uinteger": uinteger,
        }


class ReplayIndex:
    """A FIFO ring buffer of episode ids. The shards store the episodes themselves.

    A removed episode leaves an empty slot until the ring wraps around, so the eviction order of the other
    episodes does not change.
    """

    def __init__(self, capacity: int, sampler: Sampler) -> None:
        self._capacity, self._sampler = capacity, sampler
        self._slots: list[EpisodeId | None] = []
        self._insert_count = self._empty_slot_count = 0

    def __len__(self) -> int:
        return len(self._slots) - self._empty_slot_count

    @property
    def ids(self) -> list[EpisodeId]:
        """The ids of the episodes in the buffer, oldest first."""
        oldest = self._insert_count % self._capacity
        return list(filter(None, self._slots[oldest:] + self._slots[:oldest]))

    def insert(self, id: EpisodeId) -> EpisodeId | None:
        """Insert `id`, and return the id that it evicts, if any."""
        oldest = self._insert_count % self._capacity
        self._insert_count += 1
        if len(self._slots) < self._capacity:
            self._slots.append(id)
            return None
        evicted_id, self._slots[oldest] = self._slots[oldest], id
        if evicted_id is None:
            self._empty_slot_count -= 1
        return evicted_id

    def remove(self, ids: Set[EpisodeId]) -> None:
        """Empty the slots of `ids`."""
        self._set_slots(None if id in ids else id for id in self._slots)

    def sample(self, batch_size: int) -> list[EpisodeId]:
        """Return the ids of one batch."""
        if self._empty_slot_count:
            return self._sampler.sample(list(filter(None, self._slots)), batch_size)
        return self._sampler.sample(cast(list[EpisodeId], self._slots), batch_size)

    def get_state(self) -> tuple[list[EpisodeId | None], SamplerState]:
        """Return a copy of the slots, and the sampler's state."""
        return list(self._slots), self._sampler.get_state()

    def set_state(
        self, slots: Iterable[EpisodeId | None], sampler_state: SamplerState, insert_count: int
    ) -> None:
        """Restore the state that `get_state` returned after `insert_count` insertions."""
        self._set_slots(slots)
        self._sampler.set_state(sampler_state)
        self._insert_count = insert_count

    def _set_slots(self, slots: Iterable[EpisodeId | None]) -> None:
        self._slots = list(slots)
        self._empty_slot_count = self._slots.count(None)
