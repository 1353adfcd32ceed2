"""The autograd wrapper of the GRU's CPU kernels, which distributes blocks of sequences among threads."""

from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qfleet.learner.batch import Batch
from qfleet.learner.kernels.cpu import gru
from qfleet.learner.kernels.cpu.executor import (
    JOB_COUNT,
    CpuExecutor,
    GradientBuffers,
    pad_layers,
    round_up_to_lanes,
)
from qfleet.learner.networks.agent import GruAgent


def _get_block_size(sequence_count: int, ensemble_size: int) -> int:
    """Return the number of sequences in a block, from 48 to 192.

    A larger block amortizes the reading of the weights at each step. A smaller one fits in the cache and
    gives the threads more jobs.
    """
    return 48 * min(max(sequence_count * ensemble_size // (48 * JOB_COUNT), 1), 4)


class _Block:
    """The layout that `gru` requires for some sequences, which are sorted longest first.

    `starts` has the index of each sequence's first row in the batch's flattened [R·n] axis, and `lengths`
    its row count. `first_row` is the total row count of the preceding blocks.
    """

    def __init__(
        self, starts: NDArray[np.int64], lengths: NDArray[np.int64], n_agents: int, first_row: int
    ) -> None:
        steps = np.arange(lengths[0])[:, None]
        active_counts = (steps < lengths).sum(axis=1, keepdims=True)
        padded_counts = active_counts + active_counts % 2
        indices = np.arange(len(lengths) + 1)
        batch_rows = np.where(indices < active_counts, np.append(starts, 0) + steps * n_agents, -1)
        self.batch_rows = batch_rows[indices < padded_counts]
        self.offsets = np.append(0, padded_counts.cumsum())
        self.rows = slice(first_row, first_row + len(self.batch_rows))


def _split_into_blocks(batch: Batch, ensemble_size: int) -> list[_Block]:
    n_agents = batch.obs.shape[1]
    longest_first = np.argsort(-batch.lengths, kind="stable")
    starts = (batch.first_rows[longest_first, None] * n_agents + np.arange(n_agents)).ravel()
    lengths = np.repeat(batch.lengths[longest_first] + 1, n_agents)
    blocks: list[_Block] = []
    block_size = _get_block_size(len(lengths), ensemble_size)
    for index in range(0, len(lengths), block_size):
        sequences, first_row = slice(index, index + block_size), blocks[-1].rows.stop if blocks else 0
        blocks.append(_Block(starts[sequences], lengths[sequences], n_agents, first_row))
    return blocks


class _PackedInputs:
    """A batch's blocks and their input features, which the online and the target networks share."""

    def __init__(self, batch: Batch, ensemble_size: int, executor: CpuExecutor) -> None:
        self.batch_shape = batch.obs.shape[:2]
        (_, n_agents, n_actions), obs_size = batch.available.shape, batch.obs.shape[2]
        self.blocks = _split_into_blocks(batch, ensemble_size)
        feature_size = round_up_to_lanes(obs_size + n_actions + n_agents)
        self.features = np.empty((self.blocks[-1].rows.stop, feature_size), executor.dtype)
        obs, previous_actions = batch.obs.flatten(0, 1).numpy(), batch.previous_actions.flatten().numpy()
        jobs = (
            (self.features[block.rows], block.batch_rows, obs, previous_actions, n_agents, n_actions)
            for block in self.blocks
        )
        executor.run_parallel(gru.gather_features, jobs)

    def get_arguments(self, block: _Block) -> tuple[NDArray[Any], NDArray[np.int64], NDArray[np.int64]]:
        """Return the kernels' arguments `features`, `batch_rows` and `offsets` for `block`."""
        return self.features[block.rows], block.batch_rows, block.offsets


class _SavedActivations:
    """The activations of one forward pass. They are stored in `buffer` if it is large enough."""

    def __init__(self, buffer: NDArray[Any], row_count: int, ensemble_size: int, hidden_size: int) -> None:
        self._block_shape = ensemble_size, gru.ACTIVATION_COUNT, -1, hidden_size
        self._row_size = ensemble_size * gru.ACTIVATION_COUNT * hidden_size
        size = row_count * self._row_size
        self.buffer = buffer if len(buffer) >= size else np.empty(size + size // 8, buffer.dtype)

    def get_view(self, block: _Block, member: int) -> Any:
        """Return the activations [ACTIVATION_COUNT, rows, H] of one `block` and one `member`."""
        values = self.buffer[block.rows.start * self._row_size : block.rows.stop * self._row_size]
        return values.reshape(self._block_shape)[member]


def get_padded_parameters(agent: GruAgent, return_hidden: bool = False) -> list[Tensor]:
    """Return the four weights and then the four biases of `agent`, padded as the kernels require."""
    layers = agent.input, agent.input_gates, agent.hidden_gates, agent.build_head(return_hidden)
    return pad_layers([layer.weight for layer in layers], [layer.bias for layer in layers])


class CpuUnroll:
    """The `UnrollKernel` for a CPU. The agent's hidden size must be a multiple of LANES."""

    def __init__(self, executor: CpuExecutor) -> None:
        self.executor = executor
        self.free_buffers: list[NDArray[Any]] = []
        """Activation buffers that backward passes released. Reusing them avoids a page fault per page."""
        self._input_cache = WeakKeyDictionary[Batch, _PackedInputs]()

    def __call__(self, agent: GruAgent, batch: Batch, return_hidden: bool = False) -> Tensor:
        """Return the values of `agent(batch, return_hidden)`."""
        if batch not in self._input_cache:
            self._input_cache[batch] = _PackedInputs(batch, agent.ensemble_size, self.executor)
        parameters = get_padded_parameters(agent, return_hidden)
        save_activations = torch.is_grad_enabled() and agent.input.weight.requires_grad
        output_size = agent.output.bias.shape[2] + (agent.hidden_size if return_hidden else 0)
        outputs: Tensor = _UnrollFunction.apply(
            self, self._input_cache[batch], output_size, save_activations, *parameters
        )
        return outputs


class _UnrollFunction(torch.autograd.Function):
    """The unroll as a differentiable function of `parameters`, which come from `get_padded_parameters`."""

    @staticmethod
    def forward(
        ctx: Any,
        unroll: CpuUnroll,
        inputs: _PackedInputs,
        output_size: int,
        save_activations: bool,
        *parameters: Tensor,
    ) -> Tensor:
        executor, (ensemble_size, _, hidden_size) = unroll.executor, parameters[0].shape
        ctx.unroll, ctx.inputs = unroll, inputs
        ctx.parameters = [parameter.detach() for parameter in parameters]
        weights, biases = executor.pack_layers(ctx.parameters)
        outputs = np.empty((ensemble_size, *inputs.batch_shape, output_size), np.float32)
        saved = None
        if save_activations:
            buffer = unroll.free_buffers.pop() if unroll.free_buffers else np.empty(0, executor.dtype)
            saved = ctx.activations = _SavedActivations(
                buffer, len(inputs.features), ensemble_size, hidden_size
            )

        def run_job(block: _Block, member: int) -> None:
            state = np.zeros((block.offsets[1], hidden_size), np.float32)
            if saved:
                activations = saved.get_view(block, member)
            else:
                activations = np.empty((gru.ACTIVATION_COUNT, *state.shape), executor.dtype)
            results = outputs[member].reshape(-1, output_size), state, activations
            gru.forward(
                *results, save_activations, *inputs.get_arguments(block), weights[member], biases[member]
            )

        executor.run_parallel(run_job, product(inputs.blocks, range(ensemble_size)))
        return torch.from_numpy(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        unroll: CpuUnroll = ctx.unroll
        inputs: _PackedInputs = ctx.inputs
        saved: _SavedActivations = vars(ctx).pop("activations")
        transposed_weights = unroll.executor.pack_transposed_weights(ctx.parameters)
        output_grads = grads[0].contiguous().flatten(1, 2).numpy()
        ensemble_size = len(output_grads)
        jobs_per_member = min(len(inputs.blocks), -(-JOB_COUNT // ensemble_size))
        buffers = GradientBuffers(ctx.parameters, jobs_per_member)

        def run_job(job_index: int, member: int) -> None:
            gradients = *buffers.start_accumulation(job_index, member), output_grads[member]
            for block in inputs.blocks[job_index::jobs_per_member]:
                activations = saved.get_view(block, member)
                gru.backward(
                    *gradients, activations, *inputs.get_arguments(block), transposed_weights[member]
                )

        unroll.executor.run_parallel(run_job, product(range(jobs_per_member), range(ensemble_size)))
        unroll.free_buffers.append(saved.buffer)
        return None, None, None, None, *buffers.sum_gradients()
