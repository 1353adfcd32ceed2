"""`AgentNetwork.unroll` against `step`, for each network and each implementation."""

import numpy as np
import pytest
import torch
from torch import nn

from qfleet.envs.smac_scenarios import parse_scenario
from qfleet.formats.synthetic import make_random_episode
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.kernels.cpu.executor import CpuExecutor
from qfleet.learner.kernels.cpu.gru_autograd import CpuUnroll
from qfleet.learner.kernels.dispatch import get_reference_kernels
from qfleet.learner.networks.agent import GruAgent
from qfleet.learner.networks.custom_agent import CustomAgentEnsemble
from qfleet.learner.networks.entity_agent import EntityAgent

SPEC = parse_scenario("terran_4_vs_5").spec


class ElmanAgent(nn.Module):
    """A minimal custom agent: a tanh RNN whose utilities are a slice of its hidden state, doubled."""

    hidden_size = 16

    def __init__(self):
        super().__init__()
        self.input = nn.Linear(SPEC.obs_size + SPEC.n_actions + SPEC.n_agents, self.hidden_size)

    def forward(self, inputs, hidden):
        hidden = (self.input(inputs) + hidden).tanh()
        return 2 * hidden[..., : SPEC.n_actions], hidden


AGENT_FACTORIES = {
    "gru": lambda: GruAgent(SPEC, 2, 16),
    "entity": lambda: EntityAgent(SPEC, 2, 16),
    "custom": lambda: CustomAgentEnsemble(SPEC, [ElmanAgent(), ElmanAgent()]),
}


@pytest.mark.parametrize("agent_name", AGENT_FACTORIES)
@pytest.mark.parametrize("kernel_name", ["numba", "torch"])
@torch.no_grad()
def test_unroll_returns_hidden_states_only_on_request(agent_name, kernel_name):
    torch.manual_seed(0)
    agent, episode = AGENT_FACTORIES[agent_name](), make_random_episode(SPEC, 4, np.random.default_rng(0))
    kernel = (
        CpuUnroll(CpuExecutor(False, 1)) if kernel_name == "numba" else get_reference_kernels(False).unroll
    )
    batch = Batch.from_episodes([DeviceEpisode.from_episode(episode, torch.device("cpu"))])

    with_hidden = agent.unroll(batch, kernel, return_hidden=True)
    without_hidden = agent.unroll(batch, kernel)

    assert without_hidden.hidden.numel() == 0
    torch.testing.assert_close(without_hidden.utilities, with_hidden.utilities)
    hidden = torch.zeros(2, 1, SPEC.n_agents, 16)
    for row, (obs, previous_actions) in enumerate(zip(batch.obs, batch.previous_actions, strict=True)):
        utilities, hidden = agent.step(obs[None], previous_actions[None], hidden)
        actual = with_hidden.utilities[:, [row]], with_hidden.hidden[:, [row]]
        torch.testing.assert_close(actual, (utilities, hidden), atol=1e-4, rtol=1e-4)
