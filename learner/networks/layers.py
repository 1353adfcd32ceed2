"""Linear layers and multilayer perceptrons (MLPs) that compute M ensemble members in one batched matmul."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Affine(NamedTuple):
    """The tensors of M linear layers, for a layer that is computed from another and has no parameters."""

    weight: Tensor
    """Weights [M, input_size, output_size]."""
    bias: Tensor
    """Biases [M, 1, output_size]."""


class StackedLinear(nn.Module):
    """M independent linear layers, with `weight` and `bias` shaped as in `Affine`."""

    def __init__(self, ensemble_size: int, input_size: int, output_size: int) -> None:
        super().__init__()
        # The initialization of torch.nn.Linear, and of torch.nn.GRUCell if input_size is its hidden size.
        bound = input_size**-0.5
        self.weight = nn.Parameter(
            torch.empty(ensemble_size, input_size, output_size).uniform_(-bound, bound)
        )
        self.bias = nn.Parameter(torch.empty(ensemble_size, 1, output_size).uniform_(-bound, bound))


Layer = StackedLinear | Affine
MlpKernel = Callable[[list[StackedLinear], Tensor], Tensor]
"""An implementation of `apply_mlp`."""


def apply_linear(layer: Layer, x: Tensor) -> Tensor:
    """Apply M linear layers to `x`: [M, rows, input_size] → [M, rows, output_size]."""
    return torch.baddbmm(layer.bias, x, layer.weight)


def apply_mlp(layers: list[StackedLinear], x: Tensor) -> Tensor:
    """Apply M MLPs, with ReLU between `layers`, to one `x`: [rows, input_size] → [M, rows, output_size]."""
    x = x.expand(len(layers[0].weight), -1, -1)
    for layer in layers[:-1]:
        x = apply_linear(layer, x).relu_()
    # The output layer stays in float32: bfloat16 would round a value near 20 to a multiple of 0.125.
    with torch.autocast(x.device.type, enabled=False):
        return apply_linear(layers[-1], x.float())


class Mlp(nn.Module):
    """`members` independent MLPs that share their input. `sizes` lists the input and each layer's output."""

    def __init__(self, *sizes: int, members: int = 1) -> None:
        super().__init__()
        self._layers = [StackedLinear(members, *layer_sizes) for layer_sizes in pairwise(sizes)]
        self.layers = nn.ModuleList(self._layers)
        self.kernel: MlpKernel = apply_mlp

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the outputs [M, ..., output_size] for `inputs` concatenated along their last axis."""
        x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, dim=-1)
        return torch.unflatten(self.kernel(self._layers, x.flatten(0, -2)), 1, x.shape[:-1])
