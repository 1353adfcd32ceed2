"""A linear layer and its gradients on one block of rows, for use inside numba kernels.

Inputs and output gradients have the matmul precision and an even number of rows. Outputs and accumulators
are float32. Weights are 32-bit words, as `CpuExecutor.pack_weights` returns them.
"""

from typing import Any

import numpy as np

from qfleet.learner.kernels.cpu.matmul import matmul_add, pack_columns, pack_rows
from qfleet.learner.kernels.cpu.simd import LANES, load, store, where_positive
from qfleet.system.jit import jit_compile

BLOCK_ROWS = 48
"""Number of rows that a feed-forward kernel processes at a time."""


@jit_compile
def copy_rows(out: Any, rows: Any) -> None:
    """Copy the float32 `rows` to the first rows of `out`, in its precision and padded with zero columns."""
    padded_row = np.zeros((1, out.shape[1]), np.float32)
    for i in range(len(rows)):
        for j in range(rows.shape[1]):
            padded_row[0, j] = rows[i, j]
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, load(padded_row, 0, j))


@jit_compile
def apply_linear(out: Any, inputs: Any, weight: Any, bias: Any) -> None:
    """Compute out = inputs·weight + bias."""
    broadcast_bias = np.lib.stride_tricks.as_strided(bias, (len(inputs), bias.shape[1]), (0, 4))
    matmul_add(out, pack_columns(inputs), weight, broadcast_bias)


@jit_compile
def accumulate_matmul(out: Any, inputs: Any, weight: Any) -> None:
    """Compute out += inputs·weight."""
    matmul_add(out, pack_columns(inputs), weight, out)


@jit_compile
def apply_relu_mask(out: Any, activations: Any, values: Any) -> None:
    """Set `out` to `values` where `activations` > 0, else to 0. This is both ReLU and its backward pass."""
    for i in range(len(out)):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, where_positive(load(activations, i, j), load(values, i, j)))


@jit_compile
def accumulate_gradients(
    weight_grad: Any, bias_grad: Any, inputs: Any, output_grad: Any, scratch: Any
) -> None:
    """Add inputsᵀ·output_grad to `weight_grad`, and the column sums of `output_grad` to `bias_grad`.

    `scratch` is uint32, and at least [2, rows / 2, max(input size, output size)].
    """
    left, right = pack_rows(inputs, scratch[0]), pack_rows(output_grad, scratch[1])
    matmul_add(weight_grad, left[:, : inputs.shape[1]].T, right[:, : output_grad.shape[1]], weight_grad)
    for j in range(0, output_grad.shape[1], LANES):
        column_sums = load(bias_grad, 0, j)
        for i in range(0, len(output_grad), 2):
            column_sums = column_sums + (load(output_grad, i, j) + load(output_grad, i + 1, j))
        store(bias_grad, 0, j, column_sums)
