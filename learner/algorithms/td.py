"""The base class of the temporal-difference algorithms, which bootstrap from target networks."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from qfleet.learner.algorithms.base import (
    Algorithm,
    AlgorithmContext,
    AlgorithmNetworks,
    Metrics,
    UpdateContext,
)
from qfleet.learner.batch import Batch
from qfleet.learner.components import get_input_names, select_inputs, validate_output
from qfleet.learner.networks.agent import AgentNetwork, UnrollOutput
from qfleet.learner.state_dict import Stateful


class TargetValues(NamedTuple):
    """The target networks' values at each row of a batch. `...` is n for per-agent values, else empty."""

    greedy_actions: Tensor
    """[R, n] The joint action g that is evaluated."""
    member_values: Tensor
    """[M, ..., R] Each member's value of g."""
    bootstraps: Tensor
    """[..., R] The bootstrap value B, reduced over the members."""


class TdAlgorithm[NetworksT: AlgorithmNetworks](Algorithm[NetworksT]):
    """An algorithm that regresses its values on targets that are computed from target networks."""

    networks_class: ClassVar[type[Any]] = AlgorithmNetworks
    """The class of `online` and `target`. It is called with the `AlgorithmContext`."""
    needs_hidden = False
    """Whether the update reads the agent's hidden states. A custom loss term can also request them."""

    def __init__(self, context: AlgorithmContext) -> None:
        super().__init__(context)
        networks: NetworksT = self.networks_class(context)
        self.online, self.target = context.make_network_pair(networks)
        self.needs_hidden |= any("hidden" in get_input_names(term) for term in networks.extra)
        self.optimizer = context.make_optimizer(*self.get_value_networks())

    @abstractmethod
    def apply_td_update(self, batch: Batch, update_context: UpdateContext) -> tuple[Metrics, TargetValues]:
        """Make one step with each optimizer. Return the metrics, and the target values for diagnostics."""

    @abstractmethod
    def compute_target_values(self, batch: Batch, utilities: Tensor) -> TargetValues:
        """Evaluate the target networks on `batch`. `utilities` [M, R, n, m] are the online agent's."""

    @property
    def target_member_count(self) -> int:
        """The length of `TargetValues.member_values`."""
        return self.config.ensemble

    def get_value_networks(self) -> list[nn.Module]:
        """Return the networks that `optimizer` trains. Their order is part of the checkpoint format."""
        return [self.online]

    def update(self, batch: Batch, update_context: UpdateContext) -> Metrics:
        return self.apply_td_update(batch, update_context)[0]

    def checkpoint_items(self) -> dict[str, Stateful]:
        return {"online": self.online, "target": self.target, "descent": self.optimizer}

    def sync_targets(self) -> None:
        self.target.load_state_dict(self.online.state_dict())

    def unroll(self, agent: AgentNetwork, batch: Batch) -> UnrollOutput:
        """Run `agent`, the online or the target agent network, over the episodes of `batch`."""
        return agent.unroll(batch, self.context.kernels.unroll, return_hidden=self.needs_hidden)

    @torch.no_grad()
    def compute_targets(self, batch: Batch, target_values: TargetValues, td_lambda: float | Tensor) -> Tensor:
        """Return the TD targets y [..., T] that `learner.target` computes from the bootstrap values."""
        bootstraps = target_values.bootstraps[..., batch.now + 1]
        if bootstraps.dim() == 1 or "target" not in self.config.custom_components:
            return self._apply_target_function(batch, bootstraps, td_lambda)
        # A custom target function takes `bootstraps` of shape [T], so call it once for each agent.
        targets = [self._apply_target_function(batch, row, td_lambda) for row in bootstraps.flatten(0, -2)]
        return torch.stack(targets).view(bootstraps.shape)

    def apply_loss(
        self, errors: Tensor, batch: Batch, online_output: UnrollOutput, values: Tensor, targets: Tensor
    ) -> Metrics:
        """Make one step of `optimizer` on the scalar `errors` plus the custom loss. Return the metrics."""
        custom_loss, metrics = self.compute_custom_loss(batch, online_output, values, targets)
        metrics |= self.optimizer.step(self.config.loss_scale * errors + custom_loss)
        return metrics | self.compute_td_metrics(batch, values, targets)

    def compute_custom_loss(
        self, batch: Batch, online_output: UnrollOutput, values: Tensor, targets: Tensor
    ) -> tuple[Tensor | float, Metrics]:
        """Return the value of `learner.loss` and its metric, or 0 and no metric if that key is not set."""
        if not self.online.extra:
            return 0.0, {}
        (term,) = self.online.extra
        inputs = {
            "batch": batch,
            "utilities": online_output.utilities,
            "hidden": online_output.hidden,
            "values": values,
            "targets": targets,
        }
        loss = term(**select_inputs("loss", get_input_names(term), inputs))
        loss = validate_output("loss", loss, "a scalar", ())
        return loss, {"extra_loss": loss.detach()}

    def compute_td_metrics(self, batch: Batch, values: Tensor, targets: Tensor) -> Metrics:
        """Return the mean absolute TD error, and the means of `values` / n and `targets` / n (as PyMARL)."""
        values, n_agents = values.detach(), self.context.spec.n_agents
        return {
            "td_error_abs": batch.mean((values - targets).abs()),
            "q_taken_mean": batch.mean(values) / n_agents,
            "target_mean": batch.mean(targets) / n_agents,
        }

    def _apply_target_function(self, batch: Batch, bootstraps: Tensor, td_lambda: float | Tensor) -> Tensor:
        """Call `learner.target` with the inputs that it names, and validate the shape of its result."""
        function = self.online.returns
        inputs = {
            "batch": batch,
            "bootstraps": bootstraps,
            "gamma": self.config.gamma,
            "td_lambda": td_lambda,
        }
        targets = function(**select_inputs("target", get_input_names(function), inputs))
        return validate_output("target", targets, "[transitions]", bootstraps.shape)
