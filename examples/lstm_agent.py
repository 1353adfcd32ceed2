"""A custom agent: qfleet train learner.agent=lstm_agent:LstmAgent learner.agent_args.width=32"""

import torch
from torch import nn


class LstmAgent(nn.Module):
    """One member of the ensemble, shared by all agents. qfleet builds `learner.ensemble` instances."""

    def __init__(self, spec, width: int = 64):
        super().__init__()
        self.hidden_size = 2 * width  # The LSTM's output and cell state, concatenated.
        self.input = nn.Linear(spec.obs_size + spec.n_actions + spec.n_agents, width)
        self.gates = nn.Linear(2 * width, 4 * width)
        self.output = nn.Linear(width, spec.n_actions)

    def forward(self, inputs, state):
        """Return utilities and the next state. `inputs` [envs, agents, size] is [obs, last action, id]."""
        output, cell = state.chunk(2, dim=-1)
        gates = self.gates(torch.cat([self.input(inputs).relu(), output], dim=-1))
        input_gate, forget_gate, output_gate, candidate = gates.chunk(4, dim=-1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        output = output_gate.sigmoid() * cell.tanh()
        return self.output(output), torch.cat([output, cell], dim=-1)
