"""The interface of an agent network, and the default network: an ensemble of independent GRUs.

Shapes use M for the ensemble members, B for the environments, R for the rows of a batch, n for the agents,
m for the actions and H for the hidden size.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from qfleet.core.specs import EnvSpec
from qfleet.learner.batch import Batch
from qfleet.learner.networks.layers import Affine, Layer, StackedLinear, apply_linear


class UnrollOutput(NamedTuple):
    """An agent network's outputs at each row of a batch. A custom loss receives the fields by name."""

    utilities: Tensor
    """Utility of each action [M, R, n, m]."""
    hidden: Tensor
    """Hidden states [M, R, n, H]. It is an empty tensor unless `return_hidden` was set."""


class UnrollKernel(Protocol):
    """An implementation of `GruAgent.forward`."""

    def __call__(self, agent: "GruAgent", batch: Batch, return_hidden: bool = False, /) -> Tensor:
        """Return the values of `agent(batch, return_hidden)`."""


StepKernel = Callable[["GruAgent", Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""An implementation of `GruAgent.step`: `kernel(agent, obs, previous_actions, hidden)`."""


class AgentNetwork(nn.Module, ABC):
    """An ensemble of M recurrent utility networks, each shared by all agents.

    A `kernel` argument computes the `GruAgent` that the network is or contains. Other networks ignore it.
    The constructor's parameter names are those that `build_component` injects.
    """

    def __init__(self, spec: EnvSpec, members: int, hidden: int) -> None:
        super().__init__()
        self.spec, self.ensemble_size, self.hidden_size = spec, members, hidden

    @abstractmethod
    def step(
        self, obs: Tensor, previous_actions: Tensor, hidden: Tensor, kernel: StepKernel | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the utilities [M, B, n, m] and the next hidden states of one step in B environments.

        `obs` is [B, n, obs_size], `previous_actions` [B, n] and `hidden` [M, B, n, H].
        """

    def unroll(self, batch: Batch, kernel: UnrollKernel, return_hidden: bool = False) -> UnrollOutput:
        """Run each episode of `batch` from a zero hidden state, and return the outputs at every row."""
        outputs = self._compute_unroll(batch, kernel, return_hidden)
        if not return_hidden:
            return UnrollOutput(outputs, outputs.new_empty(0))
        return UnrollOutput(*outputs.split([outputs.shape[-1] - self.hidden_size, self.hidden_size], dim=-1))

    @abstractmethod
    def _compute_unroll(self, batch: Batch, kernel: UnrollKernel, return_hidden: bool) -> Tensor:
        """Return the utilities [M, R, n, m], with the hidden states appended if `return_hidden`."""

    def build_inputs(self, obs: Tensor, previous_actions: Tensor) -> Tensor:
        """Concatenate each agent's observation, one-hot previous action and one-hot id.

        `obs` [B, n, obs_size] and `previous_actions` [B, n] give [B·n, obs_size + m + n].
        """
        one_hot_actions = previous_actions[..., None] == torch.arange(self.spec.n_actions, device=obs.device)
        one_hot_ids = torch.eye(self.spec.n_agents, device=obs.device).expand(obs.shape[0], -1, -1)
        return torch.cat([obs, one_hot_actions, one_hot_ids], dim=-1).flatten(0, 1)


class GruAgent(AgentNetwork):
    """x = ReLU(input([observation; previous action; agent id])), h = GRU(x, h), utilities = output(h).

    The gates are in torch's order: reset, update, candidate. `output_size` defaults to the action count.
    """

    def __init__(self, spec: EnvSpec, members: int, hidden: int, output_size: int | None = None) -> None:
        super().__init__(spec, members, hidden)
        self.input = StackedLinear(members, spec.obs_size + spec.n_actions + spec.n_agents, hidden)
        self.input_gates = StackedLinear(members, hidden, 3 * hidden)
        self.hidden_gates = StackedLinear(members, hidden, 3 * hidden)
        self.output = StackedLinear(members, hidden, output_size or spec.n_actions)

    def build_head(self, return_hidden: bool) -> Layer:
        """Return the output layer, with H identity columns appended if `return_hidden`.

        Those columns copy the hidden state to the output, so that no kernel needs a second output.
        """
        if not return_hidden:
            return self.output
        weight, bias = self.output.weight, self.output.bias
        identity = torch.eye(self.hidden_size, device=weight.device).expand(self.ensemble_size, -1, -1)
        return Affine(torch.cat([weight, identity], dim=-1), nn.functional.pad(bias, (0, self.hidden_size)))

    def step(
        self, obs: Tensor, previous_actions: Tensor, hidden: Tensor, kernel: StepKernel | None = None
    ) -> tuple[Tensor, Tensor]:
        if kernel:
            return kernel(self, obs, previous_actions, hidden)
        gate_inputs = self._compute_gate_inputs(self.build_inputs(obs, previous_actions))
        next_hidden = self._apply_gru_cell(gate_inputs, hidden.flatten(1, 2))
        return apply_linear(self.output, next_hidden).unflatten(1, obs.shape[:2]), next_hidden.view_as(hidden)

    def _compute_unroll(self, batch: Batch, kernel: UnrollKernel, return_hidden: bool) -> Tensor:
        return kernel(self, batch, return_hidden)

    def forward(self, batch: Batch, return_hidden: bool = False) -> Tensor:
        """Return the utilities [M, R, n, m], with the hidden states appended if `return_hidden`.

        This is the reference implementation of the unroll. Only the recurrence is inside the loop.
        """
        order, active_counts = batch.get_time_major_order()
        sequence_counts = [count * self.spec.n_agents for count in active_counts]
        inputs = self.build_inputs(batch.obs[order], batch.previous_actions[order])
        gate_inputs = self._compute_gate_inputs(inputs)
        states = [batch.obs.new_zeros(self.ensemble_size, sequence_counts[0], self.hidden_size)]
        for step_inputs in gate_inputs.split(sequence_counts, dim=1):
            states.append(self._apply_gru_cell(step_inputs, states[-1][:, : step_inputs.shape[1]]))
        outputs: Tensor = apply_linear(self.build_head(return_hidden), torch.cat(states[1:], dim=1))
        return torch.unflatten(outputs, 1, batch.obs.shape[:2]).index_select(1, order.argsort()).float()

    def _compute_gate_inputs(self, inputs: Tensor) -> Tensor:
        """Return the term [M, rows, 3·H] of the gates' pre-activations that needs no hidden state."""
        x = apply_linear(self.input, inputs.expand(self.ensemble_size, -1, -1)).relu_()
        return apply_linear(self.input_gates, x)

    def _apply_gru_cell(self, gate_inputs: Tensor, hidden: Tensor) -> Tensor:
        """Return the hidden states [M, rows, H] that follow `hidden`."""
        split_sizes = [2 * self.hidden_size, self.hidden_size]
        x_gates, x_candidate = gate_inputs.split(split_sizes, dim=-1)
        h_gates, h_candidate = apply_linear(self.hidden_gates, hidden).split(split_sizes, dim=-1)
        reset, update = (x_gates + h_gates).float().sigmoid_().chunk(2, dim=-1)
        return torch.lerp(torch.addcmul(x_candidate, reset, h_candidate).tanh_(), hidden, update)


def select_greedy_actions(utilities: Tensor, available: Tensor) -> Tensor:
    """Return the available action with the highest ensemble mean of `utilities`: [M, ..., m] → [...].

    A tie resolves to the lowest action index.
    """
    return torch.where(available, utilities.mean(dim=0), -torch.inf).argmax(dim=-1)
