"""An unroll kernel that is compared with the reference implementation before a run relies on it."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from qfleet.learner.batch import Batch
from qfleet.learner.networks.agent import GruAgent, UnrollKernel

_REFERENCE_CHUNK_EPISODES = 16
"""The reference runs on chunks of this size, so that the comparison needs no more memory than an update."""


class UnrollWithFallback:
    """Uses `kernel` if it matches `reference` on the first batch, else calls `notify` and uses `reference`.

    The error of the outputs, and of each parameter's gradient, may be `tolerance` times their largest
    magnitude. Only this comparison causes a fallback: a later error propagates, as does any out-of-memory
    error.
    """

    def __init__(
        self, kernel: UnrollKernel, reference: UnrollKernel, tolerance: float, notify: Callable[[str], None]
    ) -> None:
        self._kernel, self._reference, self._tolerance, self._notify = kernel, reference, tolerance, notify
        self._has_compared = self.has_failed = False
        self.fallback_listeners: list[Callable[[], None]] = []

    def __call__(self, agent: GruAgent, batch: Batch, return_hidden: bool = False) -> Tensor:
        """Return the values of `agent(batch, return_hidden)`. The first call runs the comparison."""
        if not self._has_compared:
            self._select_unroll(*_quantize_inputs(agent, batch), return_hidden)
            self._has_compared = True
        return (self._reference if self.has_failed else self._kernel)(agent, batch, return_hidden)

    def _select_unroll(self, agent: GruAgent, batch: Batch, return_hidden: bool) -> None:
        """Compare the two implementations, and set `has_failed` if the kernel differs or raises."""
        starts = range(0, len(batch.lengths), _REFERENCE_CHUNK_EPISODES)
        chunks = [batch.slice_episodes(start, start + _REFERENCE_CHUNK_EPISODES) for start in starts]
        expected = _compute_results(self._reference, agent, chunks, return_hidden)
        try:
            self._compare_kernel(agent, batch, return_hidden, expected)
        except Exception as error:
            # Triton and the CUDA runtime report an allocation failure as a generic RuntimeError.
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error):
                raise
            self.has_failed = True
            cause = f"{type(error).__name__}: {error}"
            self._notify(f"The GPU kernel failed, so the slower reference implementation is used. {cause}")
            for listener in self.fallback_listeners:
                listener()

    def _compare_kernel(
        self, agent: GruAgent, batch: Batch, return_hidden: bool, expected: dict[str, Tensor]
    ) -> None:
        for name, actual in _compute_results(self._kernel, agent, [batch], return_hidden).items():
            self._assert_close(name, actual, expected[name])
        with torch.no_grad():  # The variant that saves no activations is a separately compiled kernel.
            outputs = self._kernel(agent, batch, return_hidden)
            self._assert_close("utilities without gradients", outputs, expected["utilities"])

    def _assert_close(self, name: str, actual: Tensor, expected: Tensor) -> None:
        if actual.shape != expected.shape:
            raise ValueError(f"{name}: shape is {list(actual.shape)}, expected {list(expected.shape)}")
        error = float((actual - expected).abs().max())
        max_error = self._tolerance * float(expected.abs().max())
        if not error <= max_error:  # The negation also rejects NaN.
            raise ArithmeticError(f"{name}: absolute error {error:.2g} exceeds the limit {max_error:.2g}")


@torch.no_grad()
def _quantize_inputs(agent: GruAgent, batch: Batch) -> tuple[GruAgent, Batch]:
    """Return copies for which the input layer's sums are exact, in either precision and in any order.

    Otherwise rounding flips the sign of some ReLU inputs in only one implementation, and the gradients
    differ by far more than the rounding error.
    """
    agent = copy.deepcopy(agent)
    for parameter in agent.input.parameters():
        parameter.mul_(256).round_().clamp_(-256, 256).div_(256)
    return agent, replace(batch, obs=(batch.obs * 16).round_().clamp_(-256, 256).div_(16))


@torch.enable_grad()
def _compute_results(
    unroll: UnrollKernel, agent: GruAgent, chunks: list[Batch], return_hidden: bool
) -> dict[str, Tensor]:
    """Return the outputs of a copy of `agent` on all `chunks`, and the gradients of ½·Σ outputs²."""
    agent = copy.deepcopy(agent).requires_grad_()
    gradients = {f"gradient of {name}": torch.zeros_like(value) for name, value in agent.named_parameters()}
    chunk_outputs = []
    for chunk in chunks:
        outputs = unroll(agent, chunk, return_hidden)
        chunk_outputs.append(outputs.detach().clone())
        chunk_gradients = torch.autograd.grad(outputs, list(agent.parameters()), chunk_outputs[-1])
        for gradient, chunk_gradient in zip(gradients.values(), chunk_gradients, strict=True):
            gradient += chunk_gradient
    return {"utilities": torch.cat(chunk_outputs, dim=1), **gradients}
