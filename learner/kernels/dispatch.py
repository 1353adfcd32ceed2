"""Selection of the implementation of each network for a learner's device and configuration."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qfleet.core.specs import EnvSpec
from qfleet.formats.synthetic import make_random_episode
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.config import GPU_HIDDEN_SIZE, LearnerConfig
from qfleet.learner.kernels.cpu.executor import CpuExecutor
from qfleet.learner.kernels.cpu.gru_autograd import CpuUnroll
from qfleet.learner.kernels.cpu.mlp_autograd import CpuMlp
from qfleet.learner.kernels.cpu.qmix_autograd import CpuQmix
from qfleet.learner.kernels.cpu.simd import LANES
from qfleet.learner.kernels.gpu.fallback import UnrollWithFallback
from qfleet.learner.kernels.gpu.gru_autograd import GpuUnroll, get_tolerance
from qfleet.learner.networks.agent import GruAgent, UnrollKernel
from qfleet.learner.networks.layers import MlpKernel, StackedLinear, apply_mlp
from qfleet.system.resources import get_cpu_count


class Kernels(NamedTuple):
    """The implementations through which an algorithm runs its networks."""

    unroll: UnrollKernel
    """Computes `agent(batch, return_hidden)` for a `GruAgent`."""
    mix: Callable[[nn.Module, Tensor, Tensor], Tensor]
    """Computes `mixer(q, state)`."""
    mlp: MlpKernel
    """Computes `apply_mlp(layers, x)`."""

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can capture these kernels.

        It cannot capture the reference unroll, which launches kernels at each time step of a batch.
        """
        return isinstance(self.unroll, UnrollWithFallback) and not self.unroll.has_failed

    @property
    def name(self) -> str:
        """The implementation of `unroll`: `triton`, `numba` or `torch`."""
        return "triton" if self.is_capturable else "numba" if isinstance(self.unroll, CpuUnroll) else "torch"

    def add_fallback_listener(self, listener: Callable[[], None]) -> None:
        """Call `listener` if `unroll` falls back to the reference implementation, which changes `name`."""
        if isinstance(self.unroll, UnrollWithFallback):
            self.unroll.fallback_listeners.append(listener)


def get_reference_kernels(bfloat16: bool) -> Kernels:
    """Return the torch implementations. If `bfloat16`, the unroll and the MLP run under autocast."""

    def make_autocast(device: torch.device) -> torch.autocast:
        # A cached bfloat16 copy of a weight would accumulate its gradient over all steps in bfloat16.
        return torch.autocast(device.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False)

    def unroll_agent(agent: GruAgent, batch: Batch, return_hidden: bool = False) -> Tensor:
        with make_autocast(batch.obs.device):
            outputs: Tensor = agent(batch, return_hidden)
        return outputs

    def apply_autocast_mlp(layers: list[StackedLinear], x: Tensor) -> Tensor:
        with make_autocast(x.device):
            return apply_mlp(layers, x)

    return Kernels(unroll_agent, lambda mixer, q, state: mixer(q, state), apply_autocast_mlp)


def _get_thread_count(config: LearnerConfig) -> int:
    return config.threads or get_cpu_count()


def get_torch_thread_count(config: LearnerConfig) -> int:
    """Return the number of threads for torch's CPU operations.

    If the numba unroll applies, torch gets a quarter of `learner.threads`: it has little work, and its idle
    threads busy-wait on the cores that the kernels need.
    """
    thread_count = _get_thread_count(config)
    return thread_count if config.hidden % LANES else max(1, thread_count // 4)


def select_kernels(config: LearnerConfig, device: torch.device, notify: Callable[[str], None]) -> Kernels:
    """Return the fastest implementations for `config` on `device`.

    `notify` receives a message if the GPU unroll falls back to the reference implementation.
    """
    bfloat16 = config.precision == "bfloat16"
    reference = get_reference_kernels(bfloat16)
    if device.type == "cuda":
        if config.hidden != GPU_HIDDEN_SIZE:
            return reference
        unroll = UnrollWithFallback(GpuUnroll(bfloat16), reference.unroll, get_tolerance(bfloat16), notify)
        return reference._replace(unroll=unroll)
    executor = CpuExecutor(bfloat16, _get_thread_count(config))
    return Kernels(
        reference.unroll if config.hidden % LANES else CpuUnroll(executor),
        CpuQmix(executor),
        CpuMlp(executor),
    )


def warm_up_kernels(config: LearnerConfig) -> None:
    """Compile the CPU unroll before the first update, by a forward and a backward pass of a tiny agent."""
    spec = EnvSpec(n_agents=2, n_actions=2, obs_size=2, state_size=2, episode_limit=2)
    episode = make_random_episode(spec, spec.episode_limit, np.random.default_rng(0))
    batch = Batch.from_episodes([DeviceEpisode.from_episode(episode, torch.device("cpu"))])
    unroll = CpuUnroll(CpuExecutor(config.precision == "bfloat16", 1))
    unroll(GruAgent(spec, members=1, hidden=LANES), batch).sum().backward()
