"""The Triton kernels: interpreted, compiled for an H100, and run on a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from qfleet.bench.learner import make_random_episodes, make_update_function
from qfleet.core.specs import EnvSpec
from qfleet.formats.synthetic import get_benchmark_lengths, make_random_episode
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.config import LearnerConfig
from qfleet.learner.joint_actions import JointActions
from qfleet.learner.kernels.gpu.gru_autograd import GpuUnroll
from qfleet.learner.learner import Learner
from qfleet.learner.networks.agent import GruAgent, select_greedy_actions
from qfleet.learner.registry import ALGORITHMS
from tests.learner.conftest import requires_gpu
from tests.learner.kernels.gpu_probes import (
    CASES,
    collect_fallback_notices,
    compute_relative_errors,
    make_unroll_inputs,
)
from tests.support.requirements import require_module

TOLERANCE = {"float32": 5e-6, "bfloat16": 1.5e-2}
H100_SHARED_BYTES = 227 * 1024
FULL_SIZE_CASE = (8, 5, [*range(13, 141)])
for_each_precision = pytest.mark.parametrize("precision", TOLERANCE)


@pytest.fixture(scope="module")
def triton():
    require_module("triton", "pip install triton")


def run_probe(name, **environment):
    """Run the probe `name` in a subprocess, since Triton reads its `environment` variables on import."""
    command = [sys.executable, "-m", "tests.learner.kernels.gpu_probes", name]
    process = subprocess.run(
        command, cwd=Path(__file__).parents[3], env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def interpreter_results(triton):
    pytest.importorskip("triton", "3.7")  # Older interpreters cannot loop to a loaded bound on numpy 2.4.
    return run_probe("interpreted", TRITON_INTERPRET="1")


@pytest.fixture(scope="module")
def resource_usage(triton, tmp_path_factory):
    return run_probe(
        "compiled", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton"))
    )


def assert_errors_within_tolerance(errors, precision):
    assert len(errors) == 10
    assert all(error <= TOLERANCE[precision] for error in errors.values()), errors


@for_each_precision
@pytest.mark.parametrize("case", CASES)
def test_interpreted_kernels_match_reference(interpreter_results, precision, case):
    assert_errors_within_tolerance(interpreter_results[precision][case], precision)


@for_each_precision
def test_interpreted_kernels_pass_first_batch_comparison(interpreter_results, precision):
    assert interpreter_results[precision]["notices"] == []


@for_each_precision
@pytest.mark.parametrize(("variant", "store_count"), [("forward", 6), ("forward only", 1), ("backward", 4)])
def test_recurrence_kernels_compile_for_h100(resource_usage, precision, variant, store_count):
    kernel = resource_usage[f"{precision} {variant}"]
    assert kernel["spilled_bytes"] == 0
    assert kernel["shared_bytes"] <= H100_SHARED_BYTES
    assert kernel["matmul_types"] == (["tf32"] * 9 if precision == "float32" else ["bf16"] * 3)
    assert kernel["has_prefetch"]
    assert kernel["store_count"] == store_count


@for_each_precision
def test_linear_kernels_compile_for_h100(resource_usage, precision):
    kernels = resource_usage[f"{precision} layers"]
    assert len(kernels) >= 9  # Three forward layers, two input gradients and four weight gradients.
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0
        assert kernel["shared_bytes"] <= H100_SHARED_BYTES
        assert kernel["tensor_core_types"] == ["tf32" if precision == "float32" else "bf16"]


@requires_gpu
@for_each_precision
@pytest.mark.parametrize("case", CASES)
def test_kernels_match_reference_on_gpu(precision, case):
    assert_errors_within_tolerance(
        compute_relative_errors(CASES[case], precision == "bfloat16", "cuda"), precision
    )


@requires_gpu
@for_each_precision
def test_kernels_pass_first_batch_comparison_on_gpu(precision):
    assert collect_fallback_notices(FULL_SIZE_CASE, precision == "bfloat16", "cuda") == []


@requires_gpu
@pytest.mark.parametrize("seed", range(4))
def test_large_scenario_does_not_fall_back(seed):
    spec, notices = EnvSpec(20, 29, 389, 901, 200), []
    learner = Learner(spec, ALGORITHMS["aeqmix"], LearnerConfig(ensemble=8), seed, notices.append)
    make_update_function(learner, make_random_episodes(spec, get_benchmark_lengths()))()
    assert (learner.device.type, notices) == ("cuda", [])


@requires_gpu
@for_each_precision
def test_unroll_does_not_synchronize_with_gpu(precision):
    agent, warm_up_batch, *_ = make_unroll_inputs(*FULL_SIZE_CASE, "cuda")
    unroll, rng = GpuUnroll(precision == "bfloat16"), np.random.default_rng(1)
    unroll(agent, warm_up_batch).sum().backward()
    agent.zero_grad()
    episodes = [
        make_random_episode(agent.spec, length + 1, rng, terminated=True) for length in FULL_SIZE_CASE[2]
    ]

    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = Batch.from_episodes(
            [DeviceEpisode.from_episode(episode, torch.device("cuda")) for episode in episodes]
        )
        utilities = unroll(agent, batch)
        with torch.no_grad():
            greedy = select_greedy_actions(unroll(agent, batch), batch.available)
        JointActions.from_batch(batch).with_actions(greedy).gather_utilities(utilities).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(0 < parameter.grad.norm() < torch.inf for parameter in agent.parameters())


def test_unroll_rejects_other_hidden_sizes():
    agent, batch, *_ = make_unroll_inputs(1, 2, [3])
    with pytest.raises(ValueError, match="hidden_size 64, not 32"):
        GpuUnroll(False)(GruAgent(agent.spec, 1, 32), batch)
