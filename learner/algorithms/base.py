"""The `Algorithm` interface, and the inputs of its constructor and of its update.

Shapes are written with M ensemble members, n agents, m actions, a hidden size H and a state size S, for a
batch of T transitions in R rows: one row per transition, and one for each episode's final state. K is the
number of rows of a `JointActions`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from qfleet.core.specs import EnvSpec
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.components import build_component, get_input_names, select_inputs, validate_output
from qfleet.learner.config import LearnerConfig
from qfleet.learner.kernels.dispatch import Kernels
from qfleet.learner.networks.agent import AgentNetwork
from qfleet.learner.networks.factory import make_agent
from qfleet.learner.networks.layers import Mlp
from qfleet.learner.optimizer import ClippedOptimizer
from qfleet.learner.registry import AlgorithmSpec
from qfleet.learner.state_dict import Stateful
from qfleet.learner.targets import q_lambda

Metrics = dict[str, Tensor]


@dataclass(frozen=True)
class AlgorithmContext:
    """The constants of a run, with the operations that algorithms and diagnostics share."""

    spec: EnvSpec
    algorithm_spec: AlgorithmSpec
    config: LearnerConfig
    kernels: Kernels
    device: torch.device

    def make_network_pair[ModuleT: nn.Module](self, online: ModuleT) -> tuple[ModuleT, ModuleT]:
        """Return `online` and a frozen copy, its target network. Both are on `device` and use `kernels`."""
        pair = online.to(self.device), copy.deepcopy(online).requires_grad_(False).eval()
        for module in nn.ModuleList(pair).modules():
            if isinstance(module, Mlp):
                module.kernel = self.kernels.mlp
        return pair

    def make_optimizer(self, *modules: nn.Module, lr: float | None = None) -> ClippedOptimizer:
        """Return the configured optimizer for `modules`. `lr` defaults to `learner.lr`."""
        return ClippedOptimizer(modules, self.config, lr or self.config.lr)

    def make_auxiliary_optimizer(self, module: nn.Module, lr: float) -> ClippedOptimizer:
        """Return an Adam optimizer for `module`, regardless of `learner.optimiser`."""
        return ClippedOptimizer([module], LearnerConfig(grad_clip=self.config.grad_clip), lr)

    def compute_lambda_targets(
        self,
        batch: Batch,
        bootstraps: Tensor,
        td_lambda: float | Tensor,
        truncation_is_terminal: bool = False,
    ) -> Tensor:
        """Return the Q(λ) targets [..., T] for the bootstrap values [..., R], ignoring `learner.target`.

        With `truncation_is_terminal`, the last step of a truncated episode does not bootstrap either.
        """
        batch = replace(batch, terminal=batch.last) if truncation_is_terminal else batch
        return q_lambda(batch, bootstraps[..., batch.now + 1], self.config.gamma, td_lambda)

    def compute_returns(self, batch: Batch) -> Tensor:
        """Return G [T], the discounted sum of the rewards from each transition to its episode's end."""
        bootstraps = batch.rewards.new_zeros(len(batch.obs))
        return self.compute_lambda_targets(batch, bootstraps, td_lambda=1.0, truncation_is_terminal=True)

    def apply_mixer(
        self, mixer: nn.Module, q: Tensor, state: Tensor, **lazy_inputs: Callable[[], Tensor]
    ) -> Tensor:
        """Return the joint values [M, K] for the utilities `q` [M, K, n] and `state` [K, S].

        Each of `lazy_inputs` is computed only if `mixer` has a parameter of that name.
        """
        if input_names := get_input_names(mixer)[2:]:
            selected_inputs = select_inputs("mixer", input_names, lazy_inputs)
            values = mixer(q, state, **{name: compute() for name, compute in selected_inputs.items()})
        else:
            values = self.kernels.mix(mixer, q, state)
        return validate_output("mixer", values, "[members, transitions]", q.shape[:2])


@dataclass(frozen=True)
class UpdateContext:
    """The inputs of one update, apart from its batch."""

    epsilon: float = 0.0
    """The current exploration rate."""
    new_episodes: Sequence[DeviceEpisode] = ()
    """The training episodes added to replay since the previous update, if `Learner.needs_new_episodes`."""
    greedy_episodes: Sequence[DeviceEpisode] = ()
    """The episodes run without exploration since the previous update."""
    td_lambda: float | Tensor = 0.0
    """The current λ, which `Learner.update` sets. It is a tensor inside a CUDA graph."""


class AlgorithmNetworks(nn.Module):
    """The networks that every algorithm has. A subclass adds its own after these.

    Attribute names are checkpoint keys. Their order determines the initial weights and the optimizer's keys.
    """

    def __init__(self, context: AlgorithmContext) -> None:
        super().__init__()
        spec, config = context.spec, context.config
        self.agent = make_agent(spec, context.algorithm_spec, config)
        self.returns = build_component("target", config.target, {"q_lambda": q_lambda}, spec, config)
        """The function `learner.target`."""
        self.extra = nn.ModuleList(
            [build_component("loss", config.loss, {}, spec, config)] if config.loss else []
        )
        """The custom loss term `learner.loss`, if there is one."""


class Algorithm[NetworksT: AlgorithmNetworks](ABC):
    """An update rule with its networks and optimizers. The learner calls the constructor with a context."""

    online: NetworksT
    """The trained networks, which the constructor creates on `context.device`."""
    needs_new_episodes = False
    """Whether `update` reads `UpdateContext.new_episodes`."""
    is_capturable = True
    """Whether a CUDA graph can capture `update`: it reads only λ from its context, and never synchronizes."""

    def __init__(self, context: AlgorithmContext) -> None:
        self.context, self.config = context, context.config

    @property
    def policy_network(self) -> AgentNetwork:
        """The network whose weights the actors receive."""
        return self.online.agent

    @abstractmethod
    def update(self, batch: Batch, update_context: UpdateContext) -> Metrics:
        """Train on `batch`, and return scalar metrics."""

    @abstractmethod
    def checkpoint_items(self) -> dict[str, Stateful]:
        """Return all state that a resumed run needs. The keys are part of the checkpoint format."""

    def sync_targets(self) -> None:
        """Copy the online networks into the target networks, if the algorithm has any."""
        return

    def get_unused_optimizers(self) -> list[ClippedOptimizer]:
        """Return the optimizers that have made no step in the updates so far, and so have no state."""
        return []
