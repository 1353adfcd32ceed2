"""The forward and backward passes of `QmixMixer` on a CPU, one block of transitions at a time.

The backward pass recomputes the hypernetworks, which is faster than reading their outputs from memory.
Layers 0 to 2 are the hidden layers of w1, w2 and b2, layers 3 to 5 their output layers, and layer 6 is b1.
`dtype_template` is an empty array in the matmul precision. `d_NAME` is the gradient of `NAME`.

With z = q·|w1| + b1, ELU(z) is computed without a branch as ReLU(z) + exp(z − ReLU(z)) − 1.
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
from qfleet.learner.kernels.cpu.simd import (
    LANES,
    absolute,
    exp,
    load,
    multiply_by_sign,
    reduce_sum,
    store,
    where_positive,
)
from qfleet.system.jit import jit_compile


@jit_compile
def _allocate_buffers(weights: Any, dtype_template: Any) -> Any:
    """Return zeroed buffers for one block of the states, the 3 hidden activations and the 7 layer outputs."""
    input_size = weights[0].shape[0] * 4 // dtype_template.itemsize
    hidden = [np.zeros((BLOCK_ROWS, weights[layer].shape[1]), dtype_template.dtype) for layer in range(3)]
    outputs = [np.zeros((BLOCK_ROWS, weight.shape[1]), np.float32) for weight in weights]
    return np.zeros((BLOCK_ROWS, input_size), dtype_template.dtype), hidden, outputs


@jit_compile
def _apply_hypernetworks(x: Any, hidden: Any, outputs: Any, states: Any, weights: Any, biases: Any) -> None:
    """Copy one block of `states` to `x`, and compute `hidden` and `outputs` from it."""
    copy_rows(x, states)
    for network in range(3):
        apply_linear(outputs[network], x, weights[network], biases[network])
        apply_relu_mask(hidden[network], outputs[network], outputs[network])
        apply_linear(outputs[3 + network], hidden[network], weights[3 + network], biases[3 + network])
    apply_linear(outputs[6], x, weights[6], biases[6])


@jit_compile
def forward(
    values: Any, q: Any, states: Any, start: int, stop: int, weights: Any, biases: Any, dtype_template: Any
) -> None:
    """Write the team values of transitions `start:stop` to `values` [M, T]."""
    x, hidden, outputs = _allocate_buffers(weights, dtype_template)
    w1, w2, b2, b1 = outputs[3], outputs[4], outputs[5], outputs[6]
    width = w2.shape[1]
    for offset in range(start, stop, BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, stop - offset)
        _apply_hypernetworks(x, hidden, outputs, states[offset : offset + row_count], weights, biases)
        for i in range(row_count):
            for member in range(len(q)):
                value = b2[i, 0]
                for j in range(0, width, LANES):
                    z = load(b1, i, j)
                    for agent in range(q.shape[2]):
                        z = z + q[member, offset + i, agent] * absolute(load(w1, i, agent * width + j))
                    relu = where_positive(z, z)
                    value += reduce_sum((relu + (exp(z - relu) - 1)) * absolute(load(w2, i, j)))
                values[member, offset + i] = value


@jit_compile
def backward(
    weight_grads: Any,
    bias_grads: Any,
    q_grads: Any,
    value_grads: Any,
    q: Any,
    states: Any,
    start: int,
    stop: int,
    weights: Any,
    biases: Any,
    transposed_weights: Any,
    dtype_template: Any,
) -> None:
    """Add the gradients of transitions `start:stop` to `weight_grads`, `bias_grads` and `q_grads`."""
    x, hidden, outputs = _allocate_buffers(weights, dtype_template)
    w1, w2, b1 = outputs[3], outputs[4], outputs[6]
    d_outputs = [np.zeros(output.shape, dtype_template.dtype) for output in outputs]
    d_w1, d_w2, d_b2, d_b1 = d_outputs[3], d_outputs[4], d_outputs[5], d_outputs[6]
    ensemble_size, width, max_size = len(q), w2.shape[1], max([output.shape[1] for output in outputs])
    scratch = np.empty((2, BLOCK_ROWS // 2, max(max_size, x.shape[1])), np.uint32)
    zeros, d_z = np.zeros((1, max_size), np.float32), np.empty((ensemble_size, LANES), np.float32)
    padded_scalar = np.zeros((1, LANES), np.float32)
    for offset in range(start, stop, BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, stop - offset)
        _apply_hypernetworks(x, hidden, outputs, states[offset : offset + row_count], weights, biases)
        for layer in range(3, 7):  # The unused rows of a partial block must add no gradient.
            d_outputs[layer][row_count:].fill(0)
        for i in range(row_count):
            t = offset + i
            padded_scalar[0, 0] = value_grads[:, t].sum()
            store(d_b2, i, 0, load(padded_scalar, 0, 0))
            for j in range(0, width, LANES):
                d_abs_w2 = d_z_sum = load(zeros, 0, 0)
                for member in range(ensemble_size):
                    z = load(b1, i, j)
                    for agent in range(q.shape[2]):
                        z = z + q[member, t, agent] * absolute(load(w1, i, agent * width + j))
                    relu = where_positive(z, z)
                    elu_slope = exp(z - relu)
                    d_member_z = value_grads[member, t] * absolute(load(w2, i, j)) * elu_slope
                    d_abs_w2 = d_abs_w2 + value_grads[member, t] * (relu + (elu_slope - 1))
                    d_z_sum = d_z_sum + d_member_z
                    store(d_z, member, 0, d_member_z)
                store(d_w2, i, j, multiply_by_sign(d_abs_w2, load(w2, i, j)))
                store(d_b1, i, j, d_z_sum)
                for agent in range(q.shape[2]):
                    agent_w1, d_abs_w1 = load(w1, i, agent * width + j), load(zeros, 0, 0)
                    for member in range(ensemble_size):
                        d_abs_w1 = d_abs_w1 + q[member, t, agent] * load(d_z, member, 0)
                        q_grads[member, t, agent] += reduce_sum(load(d_z, member, 0) * absolute(agent_w1))
                    store(d_w1, i, agent * width + j, multiply_by_sign(d_abs_w1, agent_w1))
        for network in range(3):
            apply_linear(outputs[network], d_outputs[3 + network], transposed_weights[3 + network], zeros)
            apply_relu_mask(d_outputs[network], hidden[network], outputs[network])
        for layer in range(7):
            inputs = hidden[layer - 3] if 3 <= layer < 6 else x
            accumulate_gradients(weight_grads[layer], bias_grads[layer], inputs, d_outputs[layer], scratch)
