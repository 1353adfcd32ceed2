"""`learner.device` on hosts with a mock `nvidia-smi`, and the backend in `summary.json`."""

import os
from dataclasses import replace

import pytest
import torch

import qfleet
from qfleet.cluster.plan import make_plan
from qfleet.cluster.resources import ResourceAllocation
from qfleet.cluster.trainer_builder import build_learner
from qfleet.learner.kernels.dispatch import get_reference_kernels
from qfleet.learner.kernels.gpu.fallback import UnrollWithFallback
from tests.support.cli import SMALL_RUN_OVERRIDES

SETTINGS = *SMALL_RUN_OVERRIDES, "env=matrix/3x3", "runtime=serial", "steps=30"
CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_100"]


@pytest.fixture
def mock_host(tmp_path, monkeypatch):
    """Return a function that mocks the host. By default it has a GPU that torch cannot initialize."""

    def configure_host(output="Tesla V100, 535.183", exit_code=0, capability=None, cuda_version="13.2"):
        (script := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\nexit {exit_code}\n")
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13_ARCHITECTURES)

    return configure_host


def create_plan(*overrides, allocation=None):
    return make_plan(qfleet.load_config(*SETTINGS, *overrides), allocation=allocation)


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ({}, "Tesla V100 with driver 535.183"),
        ({"capability": (7, 0)}, "compute capability 7.0"),
        ({"output": "Failed to initialize NVML: Driver/library version mismatch", "exit_code": 18}, "NVML"),
    ],
)
def test_unusable_gpu_raises_with_hint(mock_host, host, cause):
    mock_host(**host)
    with pytest.raises(qfleet.ConfigError, match=f"{cause}.*TORCH_BACKEND=cu126.*learner.device=cpu"):
        create_plan()
    create_plan("learner.device=cpu")


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (12, 0)])
def test_auto_selects_a_usable_gpu(mock_host, capability):
    mock_host(capability=capability)
    assert create_plan().device == "cuda"


@pytest.mark.parametrize(
    ("host", "visible_devices", "cause"),
    [
        ({"output": "No devices were found", "exit_code": 6}, "0", "lists no GPU"),
        ({}, "", "CUDA_VISIBLE_DEVICES"),
        ({}, "-1", "CUDA_VISIBLE_DEVICES"),
        ({"cuda_version": None}, "0", "CPU build"),
    ],
)
def test_auto_selects_the_cpu_on_hosts_where_device_cuda_is_rejected(
    mock_host, monkeypatch, host, visible_devices, cause
):
    mock_host(**host)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    plan = create_plan()
    assert plan.device == "cpu"
    assert any("CPU build" in warning for warning in plan.warnings) == (cause == "CPU build")
    with pytest.raises(qfleet.ConfigError, match=cause):
        create_plan("learner.device=cuda")


@pytest.mark.parametrize("cuda_version", ["13.2", None])
def test_learner_with_unusable_allocated_gpu_fails(mock_host, cuda_version):
    mock_host(cuda_version=cuda_version)
    allocation = ResourceAllocation({"CPU": 1, "GPU": 0.25}, {}, {}, learner_threads=1, memory_bytes=10**10)
    with (
        pytest.raises(qfleet.RunError, match="cannot use a GPU"),
        build_learner(create_plan(allocation=allocation), print),
    ):
        pass
    with build_learner(create_plan(allocation=replace(allocation, learner={"CPU": 1})), print) as learner:
        assert learner.device.type == "cpu"


@pytest.mark.parametrize("sweep_section", ["{}", "{gpus: 0.5}"])
def test_local_sweep_with_an_unusable_gpu_is_rejected(mock_host, tmp_path, sweep_section):
    mock_host()
    (file := tmp_path / "sweep.yaml").write_text(f"grid: {{seed: [1, 2]}}\nsweep: {sweep_section}\n")
    with pytest.raises(qfleet.ConfigError, match="cannot use a GPU"):
        qfleet.forecast(file)


@pytest.mark.parametrize(("hidden", "kernels"), [(16, "numba"), (5, "torch")])
def test_summary_records_the_backend(tmp_path, hidden, kernels):
    qfleet.train(*SETTINGS, "learner.device=cpu", f"learner.hidden={hidden}", out=tmp_path, progress=False)
    summary = qfleet.status(tmp_path)
    assert (summary["device"], summary["kernels"]) == ("cpu", kernels)


def test_summary_records_the_fallback(tmp_path, monkeypatch):
    def select_kernels(config, device, notify):
        reference = get_reference_kernels(bfloat16=False)
        return reference._replace(
            unroll=UnrollWithFallback(lambda agent, *inputs: agent(*inputs) + 1, reference.unroll, 0, notify)
        )

    monkeypatch.setattr("qfleet.learner.learner.select_kernels", select_kernels)
    monkeypatch.setattr("qfleet.learner.learner.CudaGraphCache", lambda *arguments: None)
    qfleet.train(*SETTINGS, "learner.device=cpu", out=tmp_path, progress=False)
    assert qfleet.status(tmp_path)["kernels"] == "torch"
