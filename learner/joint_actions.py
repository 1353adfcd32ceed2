"""Joint actions at K of the R rows of a batch, and the network inputs that are derived from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from qfleet.learner.batch import Batch


@dataclass(frozen=True, eq=False)
class JointActions:
    """One action for each of n agents, at each of K rows of `batch`."""

    batch: Batch
    actions: Tensor
    """[K, n] Action indices."""
    rows: Tensor | None = None
    """[K] Row indices into the batch. None selects all R rows."""

    @classmethod
    def from_batch(cls, batch: Batch) -> Self:
        """Return the actions that were taken in the transitions of `batch`."""
        return cls(batch, batch.actions, batch.now)

    def with_actions(self, actions: Tensor) -> Self:
        """Return a copy with the same K rows, whose actions are selected from `actions` [R, n]."""
        return type(self)(self.batch, self.select_rows(actions), self.rows)

    def select_rows(self, values: Tensor, dim: int = 0) -> Tensor:
        """Return these K rows of `values`, whose axis `dim` has all R rows."""
        return values if self.rows is None else values.index_select(dim, self.rows)

    @cached_property
    def state(self) -> Tensor:
        """[K, state_size] The global state at each row."""
        return self.select_rows(self.batch.state)

    @cached_property
    def one_hot(self) -> Tensor:
        """[K, n, m] The one-hot encoding of `actions`."""
        return encode_one_hot(self.actions, self.batch.available.shape[2])

    def gather_utilities(self, utilities: Tensor) -> Tensor:
        """Return the entries [M, K, n] of `utilities` [M, R, n, m] at these rows and actions."""
        ensemble_size, row_count, n_agents, n_actions = utilities.shape
        agent_rows = torch.arange(row_count * n_agents, device=utilities.device).view(row_count, n_agents)
        index = (self.select_rows(agent_rows) * n_actions + self.actions).flatten().expand(ensemble_size, -1)
        return utilities.flatten(1).gather(1, index).view(ensemble_size, *self.actions.shape)


def encode_one_hot(actions: Tensor, n_actions: int) -> Tensor:
    """Return the float one-hot encoding [..., `n_actions`] of the indices `actions`."""
    zeros = torch.zeros(*actions.shape, n_actions, device=actions.device)
    return zeros.scatter_(-1, actions[..., None], 1.0)
