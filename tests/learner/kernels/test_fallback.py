"""The first-batch comparison of an unroll kernel with the reference implementation."""

import sys

import pytest
import torch

from qfleet.learner.kernels.gpu.fallback import UnrollWithFallback
from qfleet.learner.kernels.gpu.gru_autograd import GpuUnroll
from tests.learner.kernels.gpu_probes import make_unroll_inputs


def unroll_reference(agent, batch, return_hidden=False):
    return agent(batch, return_hidden)


def unroll_with_wrong_value(agent, batch, return_hidden=False):
    utilities = agent(batch, return_hidden)
    utilities[-1, -1, -1, -1] += 0.01
    return utilities


def unroll_with_wrong_bias_gradient(agent, batch, return_hidden=False):
    bias = agent.hidden_gates.bias.sum()
    return agent(batch, return_hidden) + 0.001 * (bias - bias.detach())


def unroll_with_wrong_input_gradient(agent, batch, return_hidden=False):
    utilities = agent(batch, return_hidden)
    agent.input.weight.register_hook(lambda gradient: 1.002 * gradient)
    return utilities


def unroll_with_wrong_unit_gradient(agent, batch, return_hidden=False):
    agent.input.weight.register_hook(lambda gradient: gradient.index_fill(2, torch.tensor([3]), 1e3))
    return agent(batch, return_hidden)


def unroll_with_nan_value(agent, batch, return_hidden=False):
    return agent(batch, return_hidden).index_fill(1, torch.tensor([0]), torch.nan)


def unroll_with_nan_gradient(agent, batch, return_hidden=False):
    return agent(batch, return_hidden) + (0 * agent.input.bias).sqrt().sum()


def unroll_with_wrong_inference(agent, batch, return_hidden=False):
    return agent(batch, return_hidden) + (not torch.is_grad_enabled())


def unroll_with_wrong_shape(agent, batch, return_hidden=False):
    return agent(batch, return_hidden)[:1]


def unroll_with_error(agent, batch, return_hidden=False):
    raise RuntimeError("no C compiler")


@pytest.fixture
def inputs():
    """An agent, and a batch that the comparison splits into two chunks for the reference."""
    return make_unroll_inputs(2, 2, [1, 4, 2] * 7)[:2]


def assert_falls_back(kernel, inputs, cause):
    notices = []
    unroll = UnrollWithFallback(kernel, unroll_reference, 1e-4, notices.append)
    for _ in range(2):
        assert torch.equal(unroll(*inputs), unroll_reference(*inputs))
    assert len(notices) == 1
    assert cause in notices[0]


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (unroll_with_wrong_value, "utilities: absolute error 0.01"),
        (unroll_with_wrong_bias_gradient, "gradient of hidden_gates.bias: absolute error"),
        (unroll_with_wrong_input_gradient, "gradient of input.weight: absolute error"),
        (unroll_with_wrong_unit_gradient, "gradient of input.weight: absolute error"),
        (unroll_with_nan_value, "utilities: absolute error nan"),
        (unroll_with_nan_gradient, "gradient of input.bias: absolute error nan"),
        (unroll_with_wrong_inference, "utilities without gradients: absolute error 1"),
        (unroll_with_wrong_shape, "utilities: shape"),
        (unroll_with_error, "RuntimeError: no C compiler"),
    ],
)
@pytest.mark.parametrize("is_training", [True, False])
def test_faulty_kernel_falls_back_to_reference(inputs, kernel, cause, is_training):
    inputs[0].requires_grad_(is_training)
    with torch.set_grad_enabled(is_training):
        assert_falls_back(kernel, inputs, cause)


def test_quantized_input_layer_is_independent_of_summation_order(inputs):
    def unroll_and_record_input_sums(agent, batch, return_hidden=False):
        features, weight = agent.build_inputs(batch.obs, batch.previous_actions), agent.input.weight
        sums_by_call.append([features @ weight, features.flip(1) @ weight.flip(1)])
        return agent(batch, return_hidden)

    sums_by_call = []
    UnrollWithFallback(unroll_and_record_input_sums, unroll_reference, 1e-4, print)(*inputs)
    # The third call follows the comparison, and has unquantized inputs.
    assert [torch.equal(*sums) for sums in sums_by_call] == [True, True, False]


def test_missing_triton_falls_back_to_reference(inputs, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "qfleet.learner.kernels.gpu.linear", raising=False)
    assert_falls_back(GpuUnroll(False), inputs, "ModuleNotFoundError: import of triton")


@pytest.mark.parametrize(
    ("successful_calls", "error"),
    [
        (1, torch.OutOfMemoryError("CUDA out of memory")),
        (1, RuntimeError("launch failure")),
        (0, torch.OutOfMemoryError("CUDA out of memory")),
        (0, RuntimeError("Triton Error [CUDA]: out of memory")),
    ],
    ids=["later-oom", "later-error", "first-oom", "first-triton-oom"],
)
def test_transient_error_propagates_without_fallback(inputs, successful_calls, error):
    def unroll_within_tolerance(agent, batch, return_hidden=False):
        if pending_errors:
            raise pending_errors.pop()
        return agent(batch, return_hidden) + 1e-6

    pending_errors, notices = [], []
    unroll = UnrollWithFallback(unroll_within_tolerance, unroll_reference, 1e-4, notices.append)
    for _ in range(successful_calls):
        unroll(*inputs)
    pending_errors.append(error)
    with pytest.raises(type(error)):
        unroll(*inputs)
    assert torch.equal(unroll(*inputs), unroll_within_tolerance(*inputs))
    assert notices == []


def test_correct_kernel_is_compared_once_without_side_effects(inputs):
    agent, batch = inputs
    chunk_sizes, notices, random_state = [], [], torch.get_rng_state()

    def unroll_and_count(agent, batch, return_hidden=False):
        chunk_sizes.append(len(batch.lengths))
        return agent(batch, return_hidden)

    def unroll_within_tolerance(agent, batch, return_hidden=False):
        return agent(batch, return_hidden) + 1e-6

    unroll = UnrollWithFallback(unroll_within_tolerance, unroll_and_count, 1e-4, notices.append)
    for _ in range(2):
        assert torch.equal(unroll(agent, batch), unroll_within_tolerance(agent, batch))
    assert (notices, chunk_sizes) == ([], [16, 5])
    assert all(parameter.grad is None for parameter in agent.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_comparison_covers_hidden_states(inputs):
    def unroll_with_wrong_hidden_state(agent, batch, return_hidden=False):
        outputs = agent(batch, return_hidden)
        outputs[..., agent.spec.n_actions :] += 0.01
        return outputs

    assert_falls_back(unroll_with_wrong_hidden_state, (*inputs, True), "utilities: absolute error 0.01")
