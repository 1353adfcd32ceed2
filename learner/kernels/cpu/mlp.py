"""The forward and backward passes of one MLP on a CPU, one block of rows at a time.

The backward pass recomputes the hidden layers, which is faster than reading them from memory. Each tuple of
layers has MAX_LAYERS entries, of which the first `depth` are used, so that one compilation serves all
depths. `dtype_template` is an empty array in the matmul precision. `d_NAME` is the gradient of `NAME`.
"""

from typing import Any

import numpy as np

from qfleet.learner.kernels.cpu.linear import (
    BLOCK_ROWS,
    accumulate_gradients,
    apply_linear,
    apply_relu_mask,
    copy_rows,
)
from qfleet.system.jit import jit_compile

MAX_LAYERS = 4


@jit_compile
def _allocate_buffers(weights: Any, depth: int, dtype_template: Any) -> Any:
    """Return zeroed buffers for one block of each layer's inputs, and of each layer's outputs."""
    inputs = [
        np.zeros((BLOCK_ROWS, len(weights[layer]) * 4 // dtype_template.itemsize), dtype_template.dtype)
        for layer in range(depth)
    ]
    return inputs, [np.zeros((BLOCK_ROWS, weights[layer].shape[1]), np.float32) for layer in range(depth)]


@jit_compile
def _apply_hidden_layers(inputs: Any, outputs: Any, rows: Any, weights: Any, biases: Any) -> None:
    """Compute the `inputs` of every layer for one block of `rows`."""
    copy_rows(inputs[0], rows)
    for layer in range(len(inputs) - 1):
        apply_linear(outputs[layer], inputs[layer], weights[layer], biases[layer])
        apply_relu_mask(inputs[layer + 1], outputs[layer], outputs[layer])


@jit_compile
def forward(y: Any, x: Any, depth: int, weights: Any, biases: Any, dtype_template: Any) -> None:
    """Write the MLP's outputs for the rows of `x` to `y`."""
    inputs, outputs = _allocate_buffers(weights, depth, dtype_template)
    final_output = outputs[depth - 1]
    for start in range(0, len(x), BLOCK_ROWS):
        _apply_hidden_layers(inputs, outputs, x[start : start + BLOCK_ROWS], weights, biases)
        apply_linear(final_output, inputs[depth - 1], weights[depth - 1], biases[depth - 1])
        for i in range(min(BLOCK_ROWS, len(x) - start)):
            for j in range(y.shape[1]):
                y[start + i, j] = final_output[i, j]


@jit_compile
def backward(
    weight_grads: Any,
    bias_grads: Any,
    needs_parameter_grads: bool,
    x_grads: Any,
    y_grads: Any,
    x: Any,
    depth: int,
    weights: Any,
    biases: Any,
    transposed_weights: Any,
    dtype_template: Any,
) -> None:
    """Add to `weight_grads` and `bias_grads` if `needs_parameter_grads`, and to `x_grads` if it has rows."""
    inputs, outputs = _allocate_buffers(weights, depth, dtype_template)
    d_outputs = [np.zeros(output.shape, dtype_template.dtype) for output in outputs]
    max_size = max(inputs[0].shape[1], max([output.shape[1] for output in outputs]))
    scratch = np.empty((2, BLOCK_ROWS // 2, max_size), np.uint32)
    zero_bias = np.zeros((1, max_size), np.float32)
    d_x = np.empty(inputs[0].shape, np.float32)
    for start in range(0, len(x), BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, len(x) - start)
        _apply_hidden_layers(inputs, outputs, x[start : start + row_count], weights, biases)
        copy_rows(d_outputs[depth - 1], y_grads[start : start + row_count])
        d_outputs[depth - 1][row_count:].fill(0)  # The unused rows of a partial block must add no gradient.
        for layer in range(depth - 1, 0, -1):
            apply_linear(outputs[layer - 1], d_outputs[layer], transposed_weights[layer], zero_bias)
            apply_relu_mask(d_outputs[layer - 1], inputs[layer], outputs[layer - 1])
        if needs_parameter_grads:
            for layer in range(depth):
                accumulate_gradients(
                    weight_grads[layer], bias_grads[layer], inputs[layer], d_outputs[layer], scratch
                )
        if len(x_grads):
            apply_linear(d_x, d_outputs[0], transposed_weights[0], zero_bias)
            for i in range(row_count):
                for j in range(x.shape[1]):
                    x_grads[start + i, j] += d_x[i, j]
