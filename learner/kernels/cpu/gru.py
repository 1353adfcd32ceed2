"""The forward and backward passes of `GruAgent` on a CPU, for one member and one block of sequences.

A sequence is one agent's rows in one episode. A block is time-major, with the longest sequence first: step
t is rows `offsets[t]:offsets[t + 1]`, and continues a prefix of step t − 1. All layers of a step run while
its rows are in the cache. `batch_rows` maps each row to its index in the batch's flattened [R·n] axis. It
is −1 for the padding that makes a step's row count even.

The layer order is input, input gates, hidden gates, output. `d_NAME` is the gradient of `NAME`.
"""

from typing import Any

import numpy as np

from qfleet.learner.kernels.cpu.linear import (
    accumulate_gradients,
    accumulate_matmul,
    apply_linear,
    apply_relu_mask,
)
from qfleet.learner.kernels.cpu.simd import LANES, load, sigmoid, store, tanh
from qfleet.system.jit import jit_compile

ACTIVATION_COUNT = 6
"""Vectors that the backward pass needs for each row: x, reset, update, candidate, its hidden term, and h."""


@jit_compile
def gather_features(
    features: Any, batch_rows: Any, obs: Any, previous_actions: Any, n_agents: int, n_actions: int
) -> None:
    """Set each row of `features` to [observation; one-hot previous action; one-hot agent id; zeros]."""
    obs_size = obs.shape[1]
    row = np.zeros((1, features.shape[1]), np.float32)
    for i, batch_row in enumerate(batch_rows):
        row[0, obs_size if batch_row >= 0 else 0 :] = 0
        if batch_row >= 0:
            for j in range(obs_size):
                row[0, j] = obs[batch_row, j]
            if previous_actions[batch_row] >= 0:
                row[0, obs_size + previous_actions[batch_row]] = 1
            row[0, obs_size + n_actions + batch_row % n_agents] = 1
        for j in range(0, row.shape[1], LANES):
            store(features, i, j, load(row, 0, j))


@jit_compile
def forward(
    utilities: Any,
    state: Any,
    activations: Any,
    save_activations: bool | np.bool_,
    features: Any,
    batch_rows: Any,
    offsets: Any,
    weights: Any,
    biases: Any,
) -> None:
    """Write the block's rows of `utilities`, and update its float32 hidden `state` in place.

    `activations` is [ACTIVATION_COUNT, rows, H]. Unless `save_activations`, each step reuses its first rows.
    """
    hidden_size, max_rows = activations.shape[2], offsets[1] - offsets[0]
    preactivation = np.empty((max_rows, hidden_size), np.float32)
    x_gates = np.empty((max_rows, 3 * hidden_size), np.float32)
    h_gates = np.empty((max_rows, 3 * hidden_size), np.float32)
    output = np.empty((max_rows, biases[3].shape[1]), np.float32)
    previous_h = np.empty((max_rows, hidden_size), activations.dtype)
    for i in range(max_rows):
        for j in range(0, hidden_size, LANES):
            store(previous_h, i, j, load(state, i, j))
    xs, resets, updates = activations[0], activations[1], activations[2]
    candidates, hidden_terms, hs = activations[3], activations[4], activations[5]
    for t in range(len(offsets) - 1):
        start, row_count = offsets[t], offsets[t + 1] - offsets[t]
        save_start = start if save_activations else 0
        x, h = xs[save_start : save_start + row_count], hs[save_start : save_start + row_count]
        apply_linear(preactivation, features[start : start + row_count], weights[0], biases[0])
        apply_relu_mask(x, preactivation, preactivation)
        apply_linear(x_gates, x, weights[1], biases[1])
        apply_linear(h_gates, previous_h[:row_count], weights[2], biases[2])
        # Two loops are faster than one: the processor overlaps short dependency chains better.
        for i in range(row_count):
            for j in range(0, 2 * hidden_size, LANES):
                store(x_gates, i, j, sigmoid(load(x_gates, i, j) + load(h_gates, i, j)))
        for i in range(row_count):
            for j in range(0, hidden_size, LANES):
                reset, update = load(x_gates, i, j), load(x_gates, i, hidden_size + j)
                hidden_term = load(h_gates, i, 2 * hidden_size + j)
                candidate = tanh(load(x_gates, i, 2 * hidden_size + j) + reset * hidden_term)
                next_state = candidate + update * (load(state, i, j) - candidate)
                store(state, i, j, next_state)
                store(h, i, j, next_state)
                if save_activations:
                    store(resets, save_start + i, j, reset)
                    store(updates, save_start + i, j, update)
                    store(candidates, save_start + i, j, candidate)
                    store(hidden_terms, save_start + i, j, hidden_term)
        apply_linear(output, h, weights[3], biases[3])
        for i in range(row_count):
            batch_row = batch_rows[start + i]
            if batch_row >= 0:
                for action in range(utilities.shape[1]):
                    utilities[batch_row, action] = output[i, action]
        previous_h = h


@jit_compile
def step(
    utilities: Any, hidden: Any, obs: Any, previous_actions: Any, n_actions: int, weights: Any, biases: Any
) -> None:
    """Run one float32 step of all members in B environments.

    Reads `obs` [B·n, obs_size] and `previous_actions` [B·n], writes `utilities` [M, B·n, outputs], and
    updates `hidden` [M, B, n, H] in place.
    """
    ensemble_size, _, n_agents, hidden_size = hidden.shape
    row_count = len(obs)
    offsets = np.array([0, row_count + row_count % 2])
    batch_rows = np.arange(offsets[1])
    batch_rows[row_count:] = -1
    features = np.empty((len(batch_rows), weights[0].shape[1]), np.float32)
    gather_features(features, batch_rows, obs, previous_actions, n_agents, n_actions)
    state = np.zeros((len(batch_rows), hidden_size), np.float32)
    activations = np.empty((ACTIVATION_COUNT, len(batch_rows), hidden_size), np.float32)
    for member in range(ensemble_size):
        for i in range(row_count):
            for j in range(0, hidden_size, LANES):
                store(state, i, j, load(hidden[member, i // n_agents], i % n_agents, j))
        member_weights = weights[0][member], weights[1][member], weights[2][member], weights[3][member]
        member_biases = biases[0][member], biases[1][member], biases[2][member], biases[3][member]
        # numba types a literal False separately, and would compile `forward` again for the learner's bool.
        forward(
            utilities[member], state, activations, np.bool_(False),
            features, batch_rows, offsets, member_weights, member_biases,
        )  # fmt: skip
        for i in range(row_count):
            for j in range(0, hidden_size, LANES):
                store(hidden[member, i // n_agents], i % n_agents, j, load(state, i, j))


@jit_compile
def backward(
    weight_grads: Any,
    bias_grads: Any,
    utility_grads: Any,
    activations: Any,
    features: Any,
    batch_rows: Any,
    offsets: Any,
    transposed_weights: Any,
) -> None:
    """Add the block's gradients to `weight_grads` and `bias_grads`. Its initial hidden state was zero."""
    hidden_size, max_rows, output_size = activations.shape[2], offsets[1] - offsets[0], bias_grads[3].shape[1]
    zero_bias = np.zeros((1, hidden_size), np.float32)
    padded_row = np.zeros((1, output_size), np.float32)
    d_state = np.zeros((max_rows, hidden_size), np.float32)
    d_x = np.empty((max_rows, hidden_size), np.float32)
    d_output_buffer = np.empty((max_rows, output_size), activations.dtype)
    d_preactivation_buffer = np.empty((max_rows, hidden_size), activations.dtype)
    d_x_gates_buffer = np.empty((max_rows, 3 * hidden_size), activations.dtype)
    d_h_gates_buffer = np.empty((max_rows, 3 * hidden_size), activations.dtype)
    initial_h = np.zeros((max_rows, hidden_size), activations.dtype)
    scratch = np.empty((2, max_rows // 2, max(3 * hidden_size, features.shape[1], output_size)), np.uint32)
    xs, resets, updates = activations[0], activations[1], activations[2]
    candidates, hidden_terms, hs = activations[3], activations[4], activations[5]
    for t in range(len(offsets) - 2, -1, -1):
        start, row_count = offsets[t], offsets[t + 1] - offsets[t]
        x, h = xs[start : start + row_count], hs[start : start + row_count]
        previous_h = hs[offsets[t - 1] : offsets[t - 1] + row_count] if t else initial_h[:row_count]
        d_output, d_preactivation = d_output_buffer[:row_count], d_preactivation_buffer[:row_count]
        d_x_gates, d_h_gates = d_x_gates_buffer[:row_count], d_h_gates_buffer[:row_count]
        for i in range(row_count):
            batch_row = batch_rows[start + i]
            for action in range(utility_grads.shape[1]):
                padded_row[0, action] = utility_grads[batch_row, action] if batch_row >= 0 else 0
            for j in range(0, output_size, LANES):
                store(d_output, i, j, load(padded_row, 0, j))
        accumulate_matmul(d_state, d_output, transposed_weights[3])
        for i in range(row_count):
            for j in range(0, hidden_size, LANES):
                reset, update = load(resets, start + i, j), load(updates, start + i, j)
                candidate, d_next_state = load(candidates, start + i, j), load(d_state, i, j)
                d_carried = d_next_state * update
                d_candidate = (d_next_state - d_carried) * (1 - candidate * candidate)
                d_hidden_term = d_candidate * reset
                d_reset = d_hidden_term * load(hidden_terms, start + i, j) * (1 - reset)
                d_update = d_carried * (load(previous_h, i, j) - candidate) * (1 - update)
                store(d_state, i, j, d_carried)
                store(d_x_gates, i, j, d_reset)
                store(d_h_gates, i, j, d_reset)
                store(d_x_gates, i, hidden_size + j, d_update)
                store(d_h_gates, i, hidden_size + j, d_update)
                store(d_x_gates, i, 2 * hidden_size + j, d_candidate)
                store(d_h_gates, i, 2 * hidden_size + j, d_hidden_term)
        accumulate_matmul(d_state, d_h_gates, transposed_weights[2])
        apply_linear(d_x, d_x_gates, transposed_weights[1], zero_bias)
        apply_relu_mask(d_preactivation, x, d_x)
        layer_inputs = features[start : start + row_count], x, previous_h, h
        for layer, d_layer in enumerate((d_preactivation, d_x_gates, d_h_gates, d_output)):
            accumulate_gradients(
                weight_grads[layer], bias_grads[layer], layer_inputs[layer], d_layer, scratch
            )
