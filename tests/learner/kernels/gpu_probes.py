"""Test cases for the Triton kernels, and the probes: measurements that need a separate process.

Run a probe with `python -m tests.learner.kernels.gpu_probes interpreted|compiled`. It prints JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from qfleet.core.specs import EnvSpec
from qfleet.formats.synthetic import make_random_episode
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.config import GPU_HIDDEN_SIZE, LearnerConfig
from qfleet.learner.kernels.dispatch import get_reference_kernels
from qfleet.learner.kernels.gpu.fallback import UnrollWithFallback
from qfleet.learner.kernels.gpu.gru_autograd import GpuUnroll, get_tolerance
from qfleet.learner.networks.agent import GruAgent
from tests.reference import padded_reference

CASES = {
    "one step": (1, 1, [1]),
    "partial tile": (1, 3, [9, 1, 4]),
    "three tiles": (3, 5, [3, 1, 12, 7, 1, 2, 5]),
    "full tiles": (2, 4, [7, 1, 14, 6]),
    "two gradient chunks": (1, 14, [70, 3]),
}
"""The ensemble size, the agent count and the episode lengths of each case."""


def make_unroll_inputs(ensemble_size, n_agents, lengths, device="cpu"):
    """Return an agent and a batch, and their equivalents for the padded reference implementation."""
    spec, rng = EnvSpec(n_agents, 5, 7, 9, 400), np.random.default_rng(0)
    episodes = [make_random_episode(spec, length, rng, terminated=bool(length % 2)) for length in lengths]
    torch.manual_seed(0)
    reference = padded_reference.Networks(
        spec, "vdn", LearnerConfig(ensemble=ensemble_size, hidden=GPU_HIDDEN_SIZE)
    )
    agent = GruAgent(spec, ensemble_size, GPU_HIDDEN_SIZE)
    weights = padded_reference.to_packed_weights(reference)
    agent.load_state_dict({name.removeprefix("agent."): tensor for name, tensor in weights.items()})
    batch = Batch.from_episodes(
        [DeviceEpisode.from_episode(episode, torch.device(device)) for episode in episodes]
    )
    return agent.to(device), batch, reference, padded_reference.pad_episodes(episodes)


def compute_relative_errors(case, bfloat16, device):
    """Return the relative error of the utilities and of each gradient against the padded reference."""
    agent, batch, reference, padded_batch = make_unroll_inputs(*case, device)
    if bfloat16:  # Round the ReLU's operands equally in both, since its gradient is discontinuous at zero.
        layers = [agent.input, *(member.input for member in reference.agents)]
        for tensor in batch.obs, padded_batch.obs, *(p for layer in layers for p in layer.parameters()):
            tensor.detach().copy_(tensor.detach().bfloat16())
    is_valid = torch.arange(padded_batch.obs.shape[1]) <= padded_batch.lengths[:, None]
    expected = torch.stack(
        [padded_reference.unroll(member, padded_batch)[is_valid] for member in reference.agents]
    )
    unroll, output_grads = GpuUnroll(bfloat16), torch.rand_like(expected)
    actual = unroll(agent, batch)
    assert (actual.shape, actual.dtype) == (expected.shape, torch.float32)
    expected.backward(output_grads)
    actual.backward(output_grads.to(device))

    with torch.no_grad():
        pairs = {"utilities": (actual, expected), "without gradients": (unroll(agent, batch), expected)}
        gradients = padded_reference.to_packed_weights(reference, select=lambda parameter: parameter.grad)
        pairs |= {name: (value.grad, gradients[name]) for name, value in agent.named_parameters("agent")}
        return {name: float((a.cpu() - b).norm() / b.norm()) for name, (a, b) in pairs.items()}


def collect_fallback_notices(case, bfloat16, device):
    """Return the notices that the first-batch comparison of GpuUnroll emits."""
    notices, reference = [], get_reference_kernels(bfloat16).unroll
    unroll = UnrollWithFallback(GpuUnroll(bfloat16), reference, get_tolerance(bfloat16), notices.append)
    unroll(*make_unroll_inputs(*case, device)[:2])
    return notices


def run_interpreted():
    """Return each case's relative errors and the fallback notices, under Triton's interpreter."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    def create_float32_dot(self, a, b, *args, dot=InterpreterBuilder.create_dot):
        """Cast to float32, since the interpreter would multiply the bits of bfloat16 values as integers."""
        return dot(self, self.cast_impl(a, tl.float32), self.cast_impl(b, tl.float32), *args)

    InterpreterBuilder.create_dot = create_float32_dot
    torch.use_deterministic_algorithms(True)  # Fills new tensors with NaN, which exposes an unwritten row.
    return {
        precision: {
            name: compute_relative_errors(case, precision == "bfloat16", "cpu")
            for name, case in CASES.items()
        }
        | {"notices": collect_fallback_notices((1, 2, [*range(1, 19)]), precision == "bfloat16", "cpu")}
        for precision in ("float32", "bfloat16")
    }


def compile_for_h100():
    """Compile GpuUnroll's kernels for an H100 without running them, and return their resource usage."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    launches, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: launches.append(run(*args, **kwargs | {"warmup": True}))

    usage = {}
    for precision in "float32", "bfloat16":
        unroll = GpuUnroll(precision == "bfloat16")
        for case in CASES.values():
            agent, batch, *_ = make_unroll_inputs(*case)
            unroll(agent, batch).sum().backward()
            with torch.no_grad():
                unroll(agent, batch)
            unroll(agent.requires_grad_(False), batch)
        kernels = list(dict.fromkeys(launches))
        recurrences = [kernel for kernel in kernels if kernel.name in ("_forward_kernel", "_backward_kernel")]
        # There are three variants for all batch shapes. The last one saves no activations.
        for name, kernel in zip(("forward", "backward", "forward only"), recurrences, strict=True):
            usage[f"{precision} {name}"] = get_resource_usage(kernel, get_ptxas(90).path)
        layers = [kernel for kernel in kernels if kernel not in recurrences]
        usage[f"{precision} layers"] = [get_resource_usage(kernel, get_ptxas(90).path) for kernel in layers]
        launches.clear()
    return usage


def get_resource_usage(kernel, ptxas):
    """Return the registers, memory and instructions that the compiled `kernel` uses."""
    ptx = kernel.asm["ptx"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_text(ptx)
        command = [ptxas, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        report = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stderr
    return {
        "registers": int(re.search(r"Used (\d+) registers", report)[1]),
        "spilled_bytes": int(re.search(r"(\d+) bytes spill stores", report)[1]),
        "shared_bytes": kernel.metadata.shared,
        "matmul_types": re.findall(r"(?:tt\.dot|warp_group_dot) .*?(tf32\b|bf16)", kernel.asm["ttgir"]),
        "tensor_core_types": sorted(set(re.findall(r"mma\S*\.(tf32|bf16)", ptx))),
        "has_prefetch": "cp.async" in ptx,
        "store_count": kernel.asm["ttir"].count("tt.store"),
    }


if __name__ == "__main__":
    print(json.dumps({"interpreted": run_interpreted, "compiled": compile_for_h100}[sys.argv[1]]()))
