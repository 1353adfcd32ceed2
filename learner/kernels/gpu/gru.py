"""The GRU's recurrence in Triton: one forward launch and one backward launch for all members and steps.

A program computes one member on one tile of sequences, where a sequence is one agent's rows in one episode.
It keeps the member's recurrent weights in shared memory, and loops to the tile's maximum length. Step t of
a sequence is row `first_row + t·n_agents`, so the rows stay in the batch's order. Matmul operands have the
weights' data type, and all other arithmetic is float32. H is the hidden size, and `d_NAME` is the gradient
of `NAME`.
"""

# Triton interprets a kernel's annotations as device types, so the kernels have no annotations for mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qfleet.learner.kernels.gpu.linear import matmul_add

_TILE_SEQUENCES = 16
"""A tensor core's minimum row count. It gives fast steps, many programs and few masked rows."""
_WARP_COUNT = 8
"""Each warp computes 8 of the 64 hidden units, which is one tensor-core tile for each gate."""
_STAGE_COUNT = tl.constexpr(3)
"""A step's inputs are prefetched to shared memory two steps ahead, off the critical path of the matmuls."""


@triton.jit
def _locate_sequences(episodes, episode_count, row_count, n_agents, TILE: tl.constexpr):
    """Return this program's first rows [TILE, 1], their sequences' lengths [TILE, 1], and the maximum length.

    The row indices are int64, and count over all members.
    """
    sequence = tl.program_id(1) * TILE + tl.arange(0, TILE)
    episode = sequence // n_agents
    first_rows = tl.load(episodes + 2 * episode, episode < episode_count, 0) * n_agents + sequence % n_agents
    lengths = tl.load(episodes + 2 * episode + 1, episode < episode_count, 0)
    return (
        (tl.program_id(0).to(tl.int64) * row_count + first_rows)[:, None],
        lengths[:, None],
        tl.max(lengths),
    )


@triton.jit
def _load_gates(pointers, mask, H: tl.constexpr):
    """Load the reset, update and candidate columns, which start at `pointers` and are H apart."""
    return (
        tl.load(pointers, mask, 0.0),
        tl.load(pointers + H, mask, 0.0),
        tl.load(pointers + 2 * H, mask, 0.0),
    )


@triton.jit(do_not_specialize=["episode_count", "row_count", "n_agents"])
def _forward_kernel(
    gate_inputs, weight, bias, states, activations, episodes, episode_count, row_count, n_agents,
    H: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Write the hidden `states` of one tile, and its `activations` unless that is None."""
    first_rows, lengths, max_length = _locate_sequences(episodes, episode_count, row_count, n_agents, TILE)
    member, units = tl.program_id(0), tl.arange(0, H)[None, :]
    weight_offsets = (member * H + tl.arange(0, H)[:, None]) * 3 * H + units
    w_reset, w_update, w_candidate = _load_gates(weight + weight_offsets, units < H, H)
    b_reset, b_update, b_candidate = _load_gates(bias + member * 3 * H + units, units < H, H)

    state = tl.zeros((TILE, H), tl.float32)
    for t in tl.range(0, max_length, num_stages=_STAGE_COUNT):
        row, is_active = first_rows + t * n_agents, t < lengths
        x_reset, x_update, x_candidate = _load_gates(gate_inputs + row * 3 * H + units, is_active, H)
        reset = tl.sigmoid(matmul_add(state, w_reset, x_reset + b_reset))
        update = tl.sigmoid(matmul_add(state, w_update, x_update + b_update))
        h_candidate = matmul_add(state, w_candidate, b_candidate.broadcast_to(TILE, H))
        candidate = 2 * tl.sigmoid(2 * (x_candidate + reset * h_candidate)) - 1  # tanh
        if activations is not None:
            saved = activations + row * 5 * H + units
            tl.store(saved, reset, is_active)
            tl.store(saved + H, update, is_active)
            tl.store(saved + 2 * H, candidate, is_active)
            tl.store(saved + 3 * H, h_candidate, is_active)
            tl.store(saved + 4 * H, state, is_active)
        state = candidate + update * (state - candidate)
        tl.store(states + row * H + units, state, is_active)


@triton.jit(do_not_specialize=["episode_count", "row_count", "n_agents"])
def _backward_kernel(
    d_states, weight, activations, d_gates, episodes, episode_count, row_count, n_agents,
    H: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Write the gradients `d_gates` of one tile, in the layout that `backward` describes."""
    first_rows, lengths, max_length = _locate_sequences(episodes, episode_count, row_count, n_agents, TILE)
    member, units = tl.program_id(0), tl.arange(0, H)[None, :]
    transposed_offsets = (member * H + units) * 3 * H + tl.arange(0, H)[:, None]
    w_reset, w_update, w_candidate = _load_gates(weight + transposed_offsets, units < H, H)

    d_state = tl.zeros((TILE, H), tl.float32)  # Masked loads keep it zero until a sequence's last step.
    for reverse_t in tl.range(0, max_length, num_stages=_STAGE_COUNT):
        t = max_length - 1 - reverse_t
        row, is_active = first_rows + t * n_agents, t < lengths
        saved = activations + row * 5 * H + units
        reset, update, candidate = _load_gates(saved, is_active, H)
        h_candidate, previous = tl.load(saved + 3 * H, is_active, 0.0), tl.load(saved + 4 * H, is_active, 0.0)
        d_state += tl.load(d_states + row * H + units, is_active, 0.0)

        d_candidate = d_state * ((1 - update) * (1 - candidate * candidate))
        d_update = d_state * ((previous - candidate) * update * (1 - update))
        d_h_candidate = d_candidate * reset
        d_reset = d_h_candidate * (h_candidate * (1 - reset))
        out = d_gates + row * 4 * H + units
        tl.store(out, d_h_candidate, is_active)
        tl.store(out + H, d_reset, is_active)
        tl.store(out + 2 * H, d_update, is_active)
        tl.store(out + 3 * H, d_candidate, is_active)

        d_state = matmul_add(d_update, w_update, d_state * update)
        d_state = matmul_add(d_h_candidate, w_candidate, d_state)
        d_state = matmul_add(d_reset, w_reset, d_state)


def _launch_kernel(
    kernel: Any, tensors: list[Tensor | None], states: Tensor, episodes: Tensor, n_agents: int
) -> None:
    """Launch `kernel` on `tensors`, with the sizes and the device of `states` [M, rows, H].

    The member is the grid's fastest axis, so the longest tiles of all members start first.
    """
    ensemble_size, row_count, hidden_size = states.shape
    with torch.cuda.device_of(states):
        kernel[ensemble_size, triton.cdiv(len(episodes) * n_agents, _TILE_SEQUENCES)](
            *tensors, episodes, len(episodes), row_count, n_agents,
            H=hidden_size, TILE=_TILE_SEQUENCES, num_warps=_WARP_COUNT, enable_fp_fusion=True,
        )  # fmt: skip


def forward(
    gate_inputs: Tensor, weight: Tensor, bias: Tensor, episodes: Tensor, n_agents: int, save_activations: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the hidden states [M, rows, H] and, if `save_activations`, the activations for `backward`.

    `episodes` [B, 2] is int32: each episode's first row in the batch and its row count, longest first.
    """
    ensemble_size, row_count, hidden_size = *gate_inputs.shape[:2], weight.shape[1]
    states = gate_inputs.new_empty(ensemble_size, row_count, hidden_size)
    activations = bias.new_empty(ensemble_size, row_count, 5 * hidden_size) if save_activations else None
    inputs = [tensor.contiguous() for tensor in (gate_inputs, weight, bias)]
    _launch_kernel(_forward_kernel, [*inputs, states, activations], states, episodes, n_agents)
    return states, activations


def backward(
    d_states: Tensor, weight: Tensor, activations: Tensor, episodes: Tensor, n_agents: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output gradients of the layers `input_gates` and `hidden_gates`, and the latter's inputs.

    The two gradients have equal reset and update columns, so they are overlapping views of one tensor. The
    gradient for `hidden_gates` is therefore in the order candidate, reset, update.
    """
    ensemble_size, row_count, hidden_size = d_states.shape
    d_gates = d_states.new_empty(ensemble_size, row_count, 4 * hidden_size)
    _launch_kernel(
        _backward_kernel,
        [d_states.contiguous(), weight.contiguous(), activations, d_gates],
        d_states,
        episodes,
        n_agents,
    )
    return d_gates[..., hidden_size:], d_gates[..., : 3 * hidden_size], activations[..., 4 * hidden_size :]
