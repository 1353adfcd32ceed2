"""The autograd wrapper of the GRU's Triton kernels. Its few launches depend only on the batch's sizes.

Triton is imported only inside a call, so that `UnrollWithFallback` can fall back if it is not installed.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from qfleet.learner.batch import Batch
from qfleet.learner.config import GPU_HIDDEN_SIZE
from qfleet.learner.networks.agent import GruAgent

_ALIGNMENT = 16
"""Triton vectorizes its loads only from rows whose length is a multiple of this."""


def get_tolerance(bfloat16: bool) -> float:
    """Return the relative error that rounding may cause between these kernels and the reference."""
    return 5e-2 if bfloat16 else 1e-4


class _PackedInputs(NamedTuple):
    """A batch in the layout that the kernels require, which the online and the target networks share."""

    features: Tensor
    """The agents' inputs [R·n, size], padded with zeros to a multiple of _ALIGNMENT columns."""
    episodes: Tensor
    """The first row and the row count of each episode [B, 2], longest first."""
    n_agents: int


def _pack_inputs(agent: GruAgent, batch: Batch, dtype: torch.dtype) -> _PackedInputs:
    features = agent.build_inputs(batch.obs, batch.previous_actions).to(dtype)
    # The boundaries are computed on the device, since a CUDA graph would freeze the host's `batch.lengths`.
    episode_indices = torch.arange(len(batch.lengths) + 1, device=features.device)
    episode_by_transition = batch.now - torch.arange(len(batch.now), device=features.device)
    row_bounds = torch.searchsorted(episode_by_transition, episode_indices) + episode_indices
    row_counts, longest_first = row_bounds.diff().sort(descending=True, stable=True)
    return _PackedInputs(
        functional.pad(features, (0, -features.shape[1] % _ALIGNMENT)),
        torch.stack([row_bounds[longest_first], row_counts], dim=1).int(),
        agent.spec.n_agents,
    )


class _UnrollFunction(torch.autograd.Function):
    """The unroll as a differentiable function of `parameters`.

    Those are the weight and the bias of each layer in turn: input, input gates, hidden gates and head.
    """

    @staticmethod
    def forward(ctx: Any, inputs: _PackedInputs, is_grad_enabled: bool, *parameters: Tensor) -> Tensor:
        from qfleet.learner.kernels.gpu import gru
        from qfleet.learner.kernels.gpu.linear import apply_linear

        w_input, w_gates, w_hidden, w_head = (weight.to(inputs.features.dtype) for weight in parameters[::2])
        b_input, b_gates, b_hidden, b_head = (bias.contiguous() for bias in parameters[1::2])
        features = inputs.features.expand(len(w_input), -1, -1)
        save_activations = is_grad_enabled and any(ctx.needs_input_grad)

        x = apply_linear(features, w_input, b_input, relu=True)
        states, activations = gru.forward(
            apply_linear(x, w_gates, b_gates),
            w_hidden,
            b_hidden,
            inputs.episodes,
            inputs.n_agents,
            save_activations,
        )
        ctx.save_for_backward(features, x, states, activations, inputs.episodes, w_gates, w_hidden, w_head)
        ctx.n_agents = inputs.n_agents
        return apply_linear(states, w_head, b_head, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        from qfleet.learner.kernels.gpu import gru
        from qfleet.learner.kernels.gpu.linear import apply_linear, compute_gradients

        features, x, states, activations, episodes, w_gates, w_hidden, w_head = ctx.saved_tensors
        d_outputs = d_outputs.contiguous().to(x.dtype)
        d_states = apply_linear(d_outputs, w_head.mT)
        d_x_gates, d_h_gates, previous_states = gru.backward(
            d_states, w_hidden, activations, episodes, ctx.n_agents
        )
        return (
            None,
            None,
            *compute_gradients(features, apply_linear(d_x_gates, w_gates.mT, relu_mask=x)),
            *compute_gradients(x, d_x_gates),
            # Rolling restores the gate order: reset, update, candidate.
            *(grad.roll(-GPU_HIDDEN_SIZE, dims=-1) for grad in compute_gradients(previous_states, d_h_gates)),
            *compute_gradients(states, d_outputs),
        )


class GpuUnroll:
    """The `UnrollKernel` for a GPU and a hidden size of GPU_HIDDEN_SIZE. It never blocks the host."""

    def __init__(self, bfloat16: bool) -> None:
        self._dtype = torch.bfloat16 if bfloat16 else torch.float32
        self._input_cache = WeakKeyDictionary[Batch, _PackedInputs]()

    def __call__(self, agent: GruAgent, batch: Batch, return_hidden: bool = False) -> Tensor:
        """Return the values of `agent(batch, return_hidden)`."""
        if agent.hidden_size != GPU_HIDDEN_SIZE:
            raise ValueError(
                f"The GPU kernels require hidden_size {GPU_HIDDEN_SIZE}, not {agent.hidden_size}."
            )
        if batch not in self._input_cache:
            self._input_cache[batch] = _pack_inputs(agent, batch, self._dtype)
        input_weight = agent.input.weight
        other_layers = agent.input_gates, agent.hidden_gates, agent.build_head(return_hidden)
        outputs: Tensor = _UnrollFunction.apply(
            self._input_cache[batch],
            torch.is_grad_enabled(),
            functional.pad(input_weight, (0, 0, 0, -input_weight.shape[1] % _ALIGNMENT)),
            agent.input.bias,
            *(tensor for layer in other_layers for tensor in (layer.weight, layer.bias)),
        )
        return torch.unflatten(outputs, 1, batch.obs.shape[:2])
