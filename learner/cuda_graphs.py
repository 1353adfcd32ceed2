"""Replay of updates from CUDA graphs, since launching an update's kernels takes longer than running them.

A graph has fixed tensor shapes. So each batch is padded to one of a few shapes, with episodes whose loss
weight is 0.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qfleet.learner.batch import Batch, compute_step_indices, to_device
from qfleet.learner.targets import count_passes

UpdateFunction = Callable[[Batch, Tensor], dict[str, Tensor]]
"""Maps a batch and λ to metrics. The kernels that it launches may depend only on the `PaddedShape`."""

_SHAPES_PER_DOUBLING = 16
"""Number of padded transition counts from one power of two to the next."""
_EPISODES_PER_PADDING_EPISODE = 8
"""Padding is split into many short episodes, since the longest episode sets the time of a recurrence."""


def _pad_lengths(lengths: NDArray[np.int64], transition_count: int, episode_count: int) -> NDArray[np.int64]:
    """Append padding episodes to `lengths`, giving `episode_count` lengths with sum `transition_count`."""
    padding_count = episode_count - len(lengths)
    return np.append(lengths, (transition_count - lengths.sum() + np.arange(padding_count)) // padding_count)


def _copy_padded(buffer: Tensor, source: Tensor, size: int, padding: float) -> Tensor:
    """Return `buffer[:size]`, after writing `source` to its start and `padding` to the remainder."""
    result = buffer[:size]
    result[: len(source)] = source
    result[len(source) :].fill_(padding)
    return result


class PaddedShape(NamedTuple):
    """The key of a CUDA graph: every property of a padded batch that an update reads on the host."""

    transition_count: int
    episode_count: int
    pass_count: int
    """Number of passes that the λ-return needs for the longest episode."""

    @classmethod
    def from_batch(cls, batch: Batch) -> Self:
        """Return the shape to which `batch` is padded. Each padding episode has at least one transition."""
        padding_count = -(-len(batch.lengths) // _EPISODES_PER_PADDING_EPISODE)
        min_transition_count = len(batch.rewards) + padding_count
        granularity = max(1, 2 ** min_transition_count.bit_length() // (2 * _SHAPES_PER_DOUBLING))
        transition_count = min_transition_count + -min_transition_count % granularity
        episode_count = len(batch.lengths) + padding_count
        max_length = int(_pad_lengths(batch.lengths, transition_count, episode_count).max())
        return cls(transition_count, episode_count, count_passes(max_length))


class StaticBatchBuffer:
    """Tensors at fixed addresses, for padded batches of up to `max_shape` with the fields of `template`."""

    def __init__(self, template: Batch, max_shape: PaddedShape) -> None:
        self._max_shape = max_shape
        max_row_count = max_shape.transition_count + max_shape.episode_count
        self._arrays = {
            name: tensor.new_empty(max_row_count, *tensor.shape[1:])
            for name, tensor in template.arrays.items()
        }
        self._terminal, self._now, self._last, self._loss_weights = (
            tensor.new_empty(max_shape.transition_count)
            for tensor in (template.terminal, template.now, template.last, template.rewards)
        )

    def can_fit(self, shape: PaddedShape) -> bool:
        """Return whether the tensors are large enough for `shape`."""
        return (
            shape.transition_count <= self._max_shape.transition_count
            and shape.episode_count <= self._max_shape.episode_count
        )

    def pad_batch(self, batch: Batch, shape: PaddedShape) -> Batch:
        """Return a copy of `batch` that is padded to `shape`. The next call overwrites it."""
        transition_count, episode_count, _ = shape
        lengths, arrays = _pad_lengths(batch.lengths, transition_count, episode_count), batch.arrays
        for field in batch.fields:
            size = transition_count + episode_count * field.is_per_row
            arrays[field.name] = _copy_padded(
                self._arrays[field.name], arrays[field.name], size, field.padding
            )
        now, last = (to_device(array, batch.obs.device) for array in compute_step_indices(lengths))
        loss_weights = self._loss_weights[:transition_count].zero_()
        loss_weights[: len(batch.rewards)].fill_(transition_count / len(batch.rewards))
        return Batch.from_arrays(
            batch.fields,
            arrays,
            now=self._now[:transition_count].copy_(now),
            last=self._last[:transition_count].copy_(last),
            terminal=_copy_padded(self._terminal, batch.terminal, transition_count, False),
            lengths=lengths,
            loss_weights=loss_weights,
        )


class _CapturedUpdate(NamedTuple):
    """A CUDA graph, and the tensor to which each replay writes its metrics."""

    graph: torch.cuda.CUDAGraph
    metric_names: list[str]
    metric_values: Tensor


class CudaGraphCache:
    """Captures `update` once for each `PaddedShape`, and replays it.

    The first call runs without a graph, since it creates the optimizers' state. All graphs read one
    `StaticBatchBuffer` and share one memory pool, so a batch too large for the buffer discards them all.
    """

    def __init__(self, update: UpdateFunction, device: torch.device) -> None:
        self._update, self._stream = update, torch.cuda.Stream(device)
        self._td_lambda = torch.zeros((), device=device)
        self._buffer: StaticBatchBuffer | None = None
        self._captures: dict[PaddedShape, _CapturedUpdate] = {}

    def __call__(self, batch: Batch, td_lambda: float) -> dict[str, Tensor]:
        """Run one update on `batch`, and return its metrics."""
        shape, is_first_call = PaddedShape.from_batch(batch), self._buffer is None
        if self._buffer is None or not self._buffer.can_fit(shape):
            self._captures.clear()
            self._buffer = StaticBatchBuffer(batch, shape)
        batch = self._buffer.pad_batch(batch, shape)
        self._td_lambda.fill_(td_lambda)
        if is_first_call:
            return self._update(batch, self._td_lambda)
        if shape not in self._captures:
            self._captures[shape] = self._capture_update(batch)
        capture = self._captures[shape]
        capture.graph.replay()
        return dict(zip(capture.metric_names, capture.metric_values.clone(), strict=True))

    def _capture_update(self, batch: Batch) -> _CapturedUpdate:
        graph = torch.cuda.CUDAGraph()
        memory_pool = next((capture.graph.pool() for capture in self._captures.values()), None)
        if memory_pool is None:
            torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream):
            # This error mode lets the prefetch thread copy the next batch to the GPU during the capture.
            graph.capture_begin(memory_pool, capture_error_mode="thread_local")
            try:
                metrics = self._update(batch, self._td_lambda)
                return _CapturedUpdate(graph, list(metrics), torch.stack(list(metrics.values())))
            finally:
                graph.capture_end()
