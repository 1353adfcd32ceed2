"""Resolution of `learner.device`. torch takes a second to import, so only a host with a GPU imports it."""

import os
import re
import shutil
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from qfleet.core.errors import ConfigError

Device = Literal["cpu", "cuda"]

_DRIVER_FILES = "/dev/nvidiactl", "/dev/dxg", "/dev/kfd"
"""Device files of NVIDIA's driver, of WSL and of ROCm. A container can have one without `nvidia-smi`."""
_NVIDIA_SMI_TIMEOUT_S = 60
_CPU_HINT = "To train on the CPU, set learner.device=cpu."
_BUILD_HINT = (
    "Install a torch build that supports this GPU and its driver: `make TORCH_BACKEND=cu126 install` "
    "for a driver older than R580 or a compute capability below 7.5."
)


def resolve_device(requested: str, notify: Callable[[str], None] = lambda message: None) -> Device:
    """Return the device for `learner.device=requested`. Raise ConfigError for a GPU that torch cannot use.

    `auto` selects the CPU only if the host has no GPU, CUDA_VISIBLE_DEVICES hides all of them, or the
    installed torch is a CPU build. The last case is reported to `notify`.
    """
    if requested == "cpu" or (requested == "auto" and (_are_gpus_hidden() or not _has_gpu_driver())):
        return "cpu"
    import torch

    with warnings.catch_warnings(record=True) as caught_warnings:  # torch reports the cause as a warning.
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            _check_compute_capability()
            return "cuda"
    gpu = _query_gpu()
    if gpu is None and requested == "auto":
        return "cpu"
    if _are_gpus_hidden():
        cause = f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} hides every GPU. Unset it."
    elif gpu is None:
        cause = "nvidia-smi lists no GPU on this host."
    elif torch.version.cuda is None:
        cause = f"torch {torch.__version__} is a CPU build. Install a CUDA build to use {gpu}."
        if requested == "auto":
            notify(f"The learner trains on the CPU: {cause}")
            return "cpu"
    else:
        details = [
            f"nvidia-smi reports {gpu}",
            *(str(warning.message).rstrip(".") for warning in caught_warnings),
        ]
        if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
            details.append(f"CUDA_VISIBLE_DEVICES={visible_devices}")
        cause = f"torch {torch.__version__} cannot initialize CUDA ({'; '.join(details)}). {_BUILD_HINT}"
    raise ConfigError(f"The learner cannot use a GPU: {cause} {_CPU_HINT}")


def _are_gpus_hidden() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES hides all GPUs. Slurm sets `NoDevFiles` in a job without one."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip() in ("", "-1", "NoDevFiles")


def _has_gpu_driver() -> bool:
    return bool(shutil.which("nvidia-smi")) or any(Path(name).exists() for name in _DRIVER_FILES)


def _query_gpu() -> str | None:
    """Return the first GPU's name and driver version, a driver error or timeout, or None without a GPU."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_NVIDIA_SMI_TIMEOUT_S)
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        return f"nothing within {_NVIDIA_SMI_TIMEOUT_S} s"
    first_line = (result.stdout + result.stderr).strip().partition("\n")[0]
    if result.returncode == 0:
        return first_line.replace(", ", " with driver ") or None
    # Login nodes and CPU instances have nvidia-smi too, and there it fails with other messages.
    return first_line if "version mismatch" in first_line else None


def _check_compute_capability() -> None:
    """Raise ConfigError if torch has no code for the GPU, which it would still report as available."""
    import torch

    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not architectures:  # A ROCm build.
        return
    capability = torch.cuda.get_device_capability()
    # Machine code runs on later minor versions. PTX, named `compute_*`, runs on any later version.
    if not any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in architectures
    ):
        raise ConfigError(
            f"The learner cannot use a GPU: {torch.cuda.get_device_name()} has compute capability "
            f"{capability[0]}.{capability[1]}, and torch {torch.__version__} is built for "
            f"{', '.join(torch.cuda.get_arch_list())}. {_BUILD_HINT} {_CPU_HINT}"
        )
