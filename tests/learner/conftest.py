"""Fixtures that select the kernels and fix the noise of an update."""

import pytest
import torch

from qfleet.learner.algorithms import actor_critic
from qfleet.learner.kernels.cpu import executor
from qfleet.learner.kernels.dispatch import get_reference_kernels

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


@pytest.fixture(autouse=True)
def use_kernels_for_any_size(monkeypatch):
    """Run the CPU kernels even on the small batches of these tests."""
    monkeypatch.setattr(executor, "MIN_KERNEL_ROWS", 0)


@pytest.fixture
def fixed_noise(monkeypatch):
    """Replace the actor's Gumbel noise by a constant for 3 agents with 5 actions, and return it."""
    noise = torch.linspace(0, 40, 15).sin().view(3, 5)
    noise_by_device = {"cpu": noise} | ({"cuda": noise.cuda()} if torch.cuda.is_available() else {})
    monkeypatch.setattr(
        actor_critic, "sample_gumbel_noise", lambda logits: noise_by_device[logits.device.type]
    )
    return noise


@pytest.fixture(params=["kernels", "reference", pytest.param("gpu", marks=requires_gpu)])
def device(request, monkeypatch):
    """Return `learner.device` for the CPU kernels, the reference implementation and the GPU kernels."""
    if request.param == "reference":
        monkeypatch.setattr(
            "qfleet.learner.learner.select_kernels",
            lambda config, *_: get_reference_kernels(config.precision == "bfloat16"),
        )
    return "cuda" if request.param == "gpu" else "cpu"
