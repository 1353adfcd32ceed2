"""The Python side that all CPU kernels share: the matmul precision, the thread pool and the weight layout."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from qfleet.learner.kernels.cpu.linear import BLOCK_ROWS
from qfleet.learner.kernels.cpu.simd import LANES

JOB_COUNT = 16
"""Approximate number of jobs in a pass. It is fixed, so that no sum's order depends on the thread count."""

MIN_KERNEL_ROWS = 400
"""With fewer rows, packing a feed-forward network's weights takes more time than its kernel saves."""

_MIN_JOB_ROWS = 10 * BLOCK_ROWS
"""Each job clears and reduces a separate gradient buffer, whose cost fewer rows would not amortize."""

LayerArrays = tuple[NDArray[Any], ...]
"""One array for each layer of a network."""


def split_rows(row_count: int) -> list[slice]:
    """Partition `row_count` rows into one slice for each job."""
    job_size = max(_MIN_JOB_ROWS, -(-row_count // (JOB_COUNT * BLOCK_ROWS)) * BLOCK_ROWS)
    return [slice(start, min(start + job_size, row_count)) for start in range(0, row_count, job_size)]


def round_up_to_lanes(size: int) -> int:
    """Return the smallest multiple of LANES that is at least `size`."""
    return size + -size % LANES


def pad_layers(weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    """Return `weights` [M, inputs, outputs] and then `biases` [M, 1, outputs] as one list.

    The inputs and the outputs are padded with zeros to multiples of LANES.
    """
    paddings = [(0, -weight.shape[2] % LANES, 0, -weight.shape[1] % LANES) for weight in weights]
    paddings += [(0, -bias.shape[2] % LANES, 0, 0) for bias in biases]
    pairs = zip([*weights, *biases], paddings, strict=True)
    return [functional.pad(tensor, padding) if any(padding) else tensor for tensor, padding in pairs]


def group_by_member(arrays: Iterable[NDArray[Any]]) -> list[LayerArrays]:
    """Convert one array [M, ...] for each layer to one tuple of layers for each ensemble member."""
    return list(zip(*arrays, strict=True))


class CpuExecutor:
    """Runs kernels on `threads` threads, with matmul operands in bfloat16 or in float32."""

    def __init__(self, bfloat16: bool, threads: int) -> None:
        self.dtype = np.dtype(np.uint16 if bfloat16 else np.float32)
        """The data type of matmul operands. numpy has no bfloat16, so uint16 stores its bits."""
        self.min_kernel_rows = MIN_KERNEL_ROWS
        self._worker_count = threads - 1  # The calling thread also runs jobs.
        self._thread_pool = ThreadPoolExecutor(threads, "kernel")

    def run_parallel(self, function: Callable[..., None], jobs: Iterable[tuple[Any, ...]]) -> None:
        """Call `function(*job)` for each of `jobs`, and block until all calls have returned.

        The threads pull jobs from one queue, so a thread that shares its core does not delay the others.
        """
        job_list = list(jobs)
        pending_jobs = iter(job_list)

        def run_pending_jobs() -> None:
            for job in pending_jobs:
                function(*job)

        worker_count = min(self._worker_count, len(job_list) - 1)
        futures = [self._thread_pool.submit(run_pending_jobs) for _ in range(worker_count)]
        run_pending_jobs()
        for future in futures:
            if not future.cancel():
                future.result()

    def pack_weights(self, weights: Sequence[Tensor]) -> list[LayerArrays]:
        """Return each member's `weights` as 32-bit words, for the right operand of `matmul_add`."""
        if self.dtype == np.float32:
            return group_by_member(weight.contiguous().numpy() for weight in weights)
        pairs = (weight.bfloat16().unflatten(1, (-1, 2)).mT.contiguous() for weight in weights)
        return group_by_member(pair.view(torch.uint32).squeeze(-1).numpy() for pair in pairs)

    def pack_layers(self, parameters: Sequence[Tensor]) -> tuple[list[LayerArrays], list[LayerArrays]]:
        """Return each member's packed weights and its biases. `parameters` comes from `pad_layers`."""
        layer_count = len(parameters) // 2
        weights, biases = parameters[:layer_count], parameters[layer_count:]
        return self.pack_weights(weights), group_by_member(bias.contiguous().numpy() for bias in biases)

    def pack_transposed_weights(self, parameters: Sequence[Tensor]) -> list[LayerArrays]:
        """Return each member's transposed and packed weights. `parameters` comes from `pad_layers`."""
        return self.pack_weights([weight.mT for weight in parameters[: len(parameters) // 2]])


class GradientBuffers:
    """A separate gradient accumulator for each of `job_count` jobs. `parameters` comes from `pad_layers`."""

    def __init__(self, parameters: Sequence[Tensor], job_count: int) -> None:
        self._buffers = [np.empty((job_count, *parameter.shape), np.float32) for parameter in parameters]

    def start_accumulation(self, job_index: int, member: int) -> tuple[LayerArrays, LayerArrays]:
        """Zero and return one job's accumulators for the weights and for the biases of one `member`."""
        gradients = tuple(buffer[job_index, member] for buffer in self._buffers)
        for gradient in gradients:
            gradient.fill(0)
        return gradients[: len(gradients) // 2], gradients[len(gradients) // 2 :]

    def sum_gradients(self) -> list[Tensor]:
        """Return each parameter's gradient, summed over the jobs."""
        return [torch.from_numpy(buffer.sum(axis=0)) for buffer in self._buffers]
