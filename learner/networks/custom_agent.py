"""The adapter that turns copies of a user-defined agent module into an ensemble."""

import torch
from torch import Tensor, nn

from qfleet.core.specs import EnvSpec
from qfleet.learner.batch import Batch
from qfleet.learner.components import ComponentError, validate_output
from qfleet.learner.networks.agent import AgentNetwork, StepKernel, UnrollKernel


class CustomAgentEnsemble(AgentNetwork):
    """Runs each of `networks` as one ensemble member, one step at a time.

    A network maps inputs [B, n, obs_size + m + n] and a hidden state [B, n, H] to the utilities [B, n, m]
    and the next hidden state.
    """

    def __init__(self, spec: EnvSpec, networks: list[nn.Module]) -> None:
        hidden_size = getattr(networks[0], "hidden_size", None)
        if not isinstance(hidden_size, int) or hidden_size < 1:
            raise ComponentError(
                "learner.agent should be a module whose attribute `hidden_size`, the size of its hidden "
                f"state, is a positive integer, but it is {hidden_size!r}."
            )
        super().__init__(spec, len(networks), hidden_size)
        self.networks = nn.ModuleList(networks)

    def step(
        self, obs: Tensor, previous_actions: Tensor, hidden: Tensor, kernel: StepKernel | None = None
    ) -> tuple[Tensor, Tensor]:
        inputs = self._build_member_inputs(obs, previous_actions)
        results = [
            self._step_member(network, inputs, hidden[member]) for member, network in enumerate(self.networks)
        ]
        utilities, next_hidden = zip(*results, strict=True)
        return torch.stack(utilities), torch.stack(next_hidden)

    def _compute_unroll(self, batch: Batch, kernel: UnrollKernel, return_hidden: bool) -> Tensor:
        order, active_counts = batch.get_time_major_order()
        inputs = self._build_member_inputs(batch.obs[order], batch.previous_actions[order])
        inputs_by_step, member_outputs = inputs.split(active_counts), []
        for network in self.networks:
            outputs, hidden = [], batch.obs.new_zeros(active_counts[0], self.spec.n_agents, self.hidden_size)
            for step_inputs in inputs_by_step:
                utilities, hidden = self._step_member(network, step_inputs, hidden[: len(step_inputs)])
                outputs.append(torch.cat([utilities, hidden], dim=-1) if return_hidden else utilities)
            member_outputs.append(torch.cat(outputs))
        return torch.stack(member_outputs).index_select(1, order.argsort())

    def _build_member_inputs(self, obs: Tensor, previous_actions: Tensor) -> Tensor:
        """Return the inputs [B, n, obs_size + m + n] that every member receives."""
        return torch.unflatten(self.build_inputs(obs, previous_actions), 0, obs.shape[:2])

    def _step_member(self, network: nn.Module, inputs: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Call `network` for one step, and validate the types and shapes of its outputs."""
        if not isinstance(result := network(inputs, hidden), tuple) or len(result) != 2:
            actual = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
            raise ComponentError(
                f"learner.agent should return a tuple (utilities, next hidden state), but returned {actual}."
            )
        utilities_shape = *inputs.shape[:2], self.spec.n_actions
        return (
            validate_output("agent", result[0], "utilities [envs, agents, actions]", utilities_shape),
            validate_output("agent", result[1], "a hidden state [envs, agents, hidden_size]", hidden.shape),
        )
