"""Episodes as tensors on the learner's device, and batches that concatenate them without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qfleet.formats.episode import Episode
from qfleet.formats.episode_schema import EpisodeArrays, EpisodeField
from qfleet.protos.episode_pb2 import EpisodeMetadata


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `array` to `device`. A copy to a GPU uses pinned memory, so that it does not block the host."""
    host_tensor = torch.from_numpy(array.copy())
    return host_tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host_tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class DeviceEpisode(EpisodeArrays[Tensor]):
    """The part of an episode that an update reads, on the learner's device."""

    terminated: bool

    @classmethod
    def from_episode(cls, episode: Episode, device: torch.device) -> Self:
        """Copy the arrays of `episode` to `device`."""
        tensors = {name: to_device(array, device) for name, array in episode.arrays.items()}
        return cls.from_arrays(episode.fields, tensors, terminated=episode.terminated)

    def to_episode(self, metadata: EpisodeMetadata, truncated: bool) -> Episode:
        """Invert `from_episode`, given the `metadata` and the `truncated` flag that it drops."""
        arrays = {name: tensor.cpu().numpy() for name, tensor in self.arrays.items()}
        return Episode.from_arrays(
            self.fields, arrays, metadata=metadata, terminated=self.terminated, truncated=truncated
        )

    @property
    def nbytes(self) -> int:
        """The total size of the tensors in bytes."""
        return sum(tensor.nbytes for tensor in self.arrays.values())


def _concatenate_field(field: EpisodeField, episodes: Sequence[DeviceEpisode]) -> Tensor:
    """Concatenate `field` over `episodes`. int32 becomes int64, which torch requires of an index."""
    name = field.name
    if name in episodes[0].extras:
        tensors = [episode.extras[name] for episode in episodes]
    else:
        tensors = [getattr(episode, name) for episode in episodes]
    if field.is_per_row and field.is_float and tensors[0].is_cpu:
        # These arrays are large, and numpy allocates them in huge pages. The page faults of torch's
        # allocation would take several times as long as the copy.
        return torch.from_numpy(np.concatenate([tensor.numpy() for tensor in tensors]))
    result = torch.cat(tensors)
    return result.long() if result.dtype == torch.int32 else result


def compute_step_indices(lengths: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return `Batch.now` and `Batch.last` for episodes of the given `lengths`."""
    now = np.arange(lengths.sum()) + np.repeat(np.arange(len(lengths)), lengths)
    last = np.zeros(len(now), np.bool_)
    last[lengths.cumsum() - 1] = True
    return now, last


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch(EpisodeArrays[Tensor]):
    """B concatenated episodes, which together have T transitions and R = T + B rows.

    `EpisodeArrays` defines `obs`, `state`, `available`, `actions`, `rewards` and `extras`.
    """

    now: Tensor
    """Index [T] of the row at which each transition starts. Its next observation is in row `now + 1`."""
    last: Tensor
    """Whether each transition [T] is the last of its episode."""
    terminal: Tensor
    """Whether each transition [T] is the last of a terminated episode, so that it does not bootstrap."""
    lengths: NDArray[np.int64]
    """Number of transitions in each episode [B]."""
    loss_weights: Tensor | None = None
    """In a padded batch, the weight of each transition [T] in a mean: 0 for padding, and 1 on average."""

    @classmethod
    def from_episodes(cls, episodes: Sequence[DeviceEpisode]) -> Self:
        """Concatenate `episodes`, which share their fields and their device."""
        fields, device = episodes[0].fields, episodes[0].obs.device
        lengths = np.array([episode.rewards.shape[0] for episode in episodes])
        now, last = compute_step_indices(lengths)
        terminal = last & np.repeat([episode.terminated for episode in episodes], lengths)
        return cls.from_arrays(
            fields,
            {field.name: _concatenate_field(field, episodes) for field in fields},
            now=to_device(now, device),
            last=to_device(last, device),
            terminal=to_device(terminal, device),
            lengths=lengths,
        )

    def slice_episodes(self, start: int, stop: int) -> Self:
        """Return the batch of episodes `start:stop`, without `loss_weights`."""
        lengths, arrays = self.lengths[start:stop], self.arrays
        first_transition = int(self.lengths[:start].sum())
        transitions = slice(first_transition, first_transition + int(lengths.sum()))
        rows = slice(first_transition + start, transitions.stop + start + len(lengths))
        return self.from_arrays(
            self.fields,
            {
                field.name: arrays[field.name][rows if field.is_per_row else transitions]
                for field in self.fields
            },
            now=self.now[transitions] - rows.start,
            last=self.last[transitions],
            terminal=self.terminal[transitions],
            lengths=lengths,
        )

    def get_time_major_order(self) -> tuple[Tensor, list[int]]:
        """Return the row indices sorted by time step, and the number of active episodes at each step.

        Within a step the longest episode comes first, so each step of a recurrence updates a prefix of the
        hidden states.
        """
        longest_first = np.argsort(-self.lengths, kind="stable")
        steps = np.arange(self.lengths.max() + 1)[:, None]
        is_active = steps <= self.lengths[longest_first]
        order = to_device((self.first_rows[longest_first] + steps)[is_active], self.obs.device)
        return order, is_active.sum(axis=1).tolist()

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` [..., T] over all axes, excluding padding.

        Every mean over transitions must use this method.
        """
        return (values if self.loss_weights is None else values * self.loss_weights).mean()

    def compute_squared_error(
        self, values: Tensor, targets: Tensor | float, weights: Tensor | None = None
    ) -> Tensor:
        """Return Σ_j mean_t weights·(values[j, t] − targets[t])², over M members j and T transitions t."""
        errors = (values - targets).square()
        return self.mean((errors if weights is None else weights * errors).sum(dim=0))

    @cached_property
    def previous_actions(self) -> Tensor:
        """The actions [R, n] that led to each row, or −1 in the first row of an episode."""
        return self.actions.new_full(self.obs.shape[:2], -1).index_copy_(0, self.now + 1, self.actions)

    @property
    def first_rows(self) -> NDArray[np.int64]:
        """The index of each episode's first row [B]."""
        return np.cumsum(self.lengths + 1) - (self.lengths + 1)
