"""The autograd wrapper of the MLP's CPU kernels, which distributes slices of rows among threads."""

from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qfleet.learner.kernels.cpu import mlp
from qfleet.learner.kernels.cpu.executor import (
    CpuExecutor,
    GradientBuffers,
    LayerArrays,
    pad_layers,
    split_rows,
)
from qfleet.learner.networks.layers import StackedLinear, apply_mlp


def _pad_to_max_layers(layers: LayerArrays) -> LayerArrays:
    """Repeat the last of `layers`, since the kernels take tuples of a fixed length."""
    return layers + layers[-1:] * (mlp.MAX_LAYERS - len(layers))


class CpuMlp:
    """The `MlpKernel` for a CPU, for up to `mlp.MAX_LAYERS` layers."""

    def __init__(self, executor: CpuExecutor) -> None:
        self._executor = executor

    def __call__(self, layers: list[StackedLinear], x: Tensor) -> Tensor:
        """Return the values of `apply_mlp(layers, x)`, which is called instead if `x` has few rows."""
        if len(x) < self._executor.min_kernel_rows:
            return apply_mlp(layers, x)
        parameters = pad_layers([layer.weight for layer in layers], [layer.bias for layer in layers])
        y: Tensor = _MlpFunction.apply(self._executor, layers[-1].bias.shape[2], x, *parameters)
        return y


class _MlpFunction(torch.autograd.Function):
    """M MLPs as a differentiable function of `inputs` and of `parameters`, which come from `pad_layers`."""

    @staticmethod
    def forward(
        ctx: Any, executor: CpuExecutor, output_size: int, inputs: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.executor, ctx.parameters = executor, [parameter.detach() for parameter in parameters]
        x = ctx.x = inputs.detach().contiguous().numpy()
        networks = ctx.networks = [
            (len(weights), _pad_to_max_layers(weights), _pad_to_max_layers(biases))
            for weights, biases in zip(*executor.pack_layers(ctx.parameters), strict=True)
        ]
        y, dtype_template = (
            np.empty((len(networks), len(x), output_size), np.float32),
            np.empty(0, executor.dtype),
        )
        jobs = (
            (y[member, rows], x[rows], *network, dtype_template)
            for rows, (member, network) in product(split_rows(len(x)), enumerate(networks))
        )
        executor.run_parallel(mlp.forward, jobs)
        return torch.from_numpy(y)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        executor: CpuExecutor = ctx.executor
        x, y_grads = ctx.x, grads[0].contiguous().numpy()
        needs_x_grads, needs_parameter_grads = ctx.needs_input_grad[2], any(ctx.needs_input_grad[3:])
        transposed_weights = executor.pack_transposed_weights(ctx.parameters)
        dtype_template, row_slices = np.empty(0, executor.dtype), split_rows(len(x))
        buffers = GradientBuffers(ctx.parameters, len(row_slices))
        x_grads = np.zeros_like(x if needs_x_grads else x[:0])

        def run_job(job_index: int, rows: slice) -> None:
            for member, (depth, weights, biases) in enumerate(ctx.networks):
                weight_grads, bias_grads = map(
                    _pad_to_max_layers, buffers.start_accumulation(job_index, member)
                )
                results = weight_grads, bias_grads, needs_parameter_grads, x_grads[rows]
                network = depth, weights, biases, _pad_to_max_layers(transposed_weights[member])
                mlp.backward(*results, y_grads[member, rows], x[rows], *network, dtype_template)

        executor.run_parallel(run_job, enumerate(row_slices))
        parameter_grads = buffers.sum_gradients() if needs_parameter_grads else [None] * len(ctx.parameters)
        return None, None, torch.from_numpy(x_grads) if needs_x_grads else None, *parameter_grads
