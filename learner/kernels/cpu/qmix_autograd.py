"""The autograd wrapper of QMIX's CPU kernels, which distributes slices of transitions among threads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from qfleet.learner.kernels.cpu import qmix
from qfleet.learner.kernels.cpu.executor import CpuExecutor, GradientBuffers, pad_layers, split_rows
from qfleet.learner.kernels.cpu.simd import LANES
from qfleet.learner.networks.mixers import QmixMixer

_LAYER_NAMES = "w1.hidden", "w2.hidden", "b2.hidden", "w1.output", "w2.output", "b2.output", "b1"
"""The linear layers of `QmixMixer`, in the kernels' order."""
_W1_OUTPUT = _LAYER_NAMES.index("w1.output")


def _get_padded_parameters(mixer: QmixMixer, n_agents: int) -> list[Tensor]:
    """Return the weights and then the biases of `mixer`, padded as the kernels require."""
    weights = [mixer.get_parameter(f"{name}.weight").T[None] for name in _LAYER_NAMES]
    biases = [mixer.get_parameter(f"{name}.bias")[None, None] for name in _LAYER_NAMES]
    for tensors in weights, biases:  # Each agent's row of w1 starts at a multiple of LANES.
        by_agent = tensors[_W1_OUTPUT].unflatten(2, (n_agents, -1))
        tensors[_W1_OUTPUT] = functional.pad(by_agent, (0, -by_agent.shape[3] % LANES)).flatten(2)
    return pad_layers(weights, biases)


class CpuQmix:
    """The mixing kernel for a CPU, for a `QmixMixer` without dropout on at least `min_kernel_rows` rows."""

    def __init__(self, executor: CpuExecutor) -> None:
        self._executor = executor

    def __call__(self, mixer: nn.Module, q: Tensor, state: Tensor) -> Tensor:
        """Return the values of `mixer(q, state)`. If the kernel does not apply, `mixer` computes them."""
        if type(mixer) is QmixMixer and not mixer.dropout and len(state) >= self._executor.min_kernel_rows:
            parameters = _get_padded_parameters(mixer, q.shape[2])
            values: Tensor = _QmixFunction.apply(self._executor, q, state, *parameters)
        else:
            values = mixer(q, state)
        return values


class _QmixFunction(torch.autograd.Function):
    """The mixer as a differentiable function of `q` and of `parameters`, but not of `state`."""

    @staticmethod
    def forward(ctx: Any, executor: CpuExecutor, q: Tensor, state: Tensor, *parameters: Tensor) -> Tensor:
        ctx.executor, ctx.parameters = executor, [parameter.detach() for parameter in parameters]
        ctx.inputs = q.detach().contiguous().numpy(), state.contiguous().numpy()
        (ctx.weights,), (ctx.biases,) = executor.pack_layers(ctx.parameters)
        values, dtype_template = np.empty(q.shape[:2], np.float32), np.empty(0, executor.dtype)
        jobs = (
            (values, *ctx.inputs, rows.start, rows.stop, ctx.weights, ctx.biases, dtype_template)
            for rows in split_rows(len(state))
        )
        executor.run_parallel(qmix.forward, jobs)
        return torch.from_numpy(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        executor: CpuExecutor = ctx.executor
        (q, state), value_grads = ctx.inputs, grads[0].contiguous().numpy()
        (transposed_weights,) = executor.pack_transposed_weights(ctx.parameters)
        network = ctx.weights, ctx.biases, transposed_weights
        dtype_template, row_slices = np.empty(0, executor.dtype), split_rows(len(state))
        buffers, q_grads = GradientBuffers(ctx.parameters, len(row_slices)), np.zeros_like(q)

        def run_job(job_index: int, rows: slice) -> None:
            results = *buffers.start_accumulation(job_index, member=0), q_grads
            qmix.backward(*results, value_grads, q, state, rows.start, rows.stop, *network, dtype_template)

        executor.run_parallel(run_job, enumerate(row_slices))
        return None, torch.from_numpy(q_grads), None, *buffers.sum_gradients()
