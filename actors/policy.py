"""Step-by-step CPU inference of the agent network."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qfleet.actors.action_selectors import ActionSelection, ActionSelector, Exploration, GreedySelector
from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import EnvIndices
from qfleet.formats.weights import decode_weights
from qfleet.learner.config import LearnerConfig
from qfleet.learner.kernels.cpu import gru as gru_kernels
from qfleet.learner.kernels.cpu.gru_autograd import get_padded_parameters
from qfleet.learner.kernels.cpu.simd import LANES
from qfleet.learner.networks.agent import GruAgent
from qfleet.learner.networks.factory import make_agent
from qfleet.learner.registry import AlgorithmSpec
from qfleet.protos.control_pb2 import Weights


class Policy:
    """An agent network and an action selector, with a hidden state for each of `size` environments.

    Without an `action_selector`, the policy is greedy.
    """

    def __init__(
        self,
        spec: EnvSpec,
        algorithm: AlgorithmSpec,
        config: LearnerConfig,
        size: int,
        action_selector: ActionSelector | None = None,
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            self._agent = make_agent(spec, algorithm, config).eval()
        self._action_selector = action_selector or GreedySelector()
        self._hidden = np.zeros(
            (self._agent.ensemble_size, size, spec.n_agents, self._agent.hidden_size), np.float32
        )
        self._padded_parameters: dict[GruAgent, tuple[NDArray[np.float32], ...]] = {}
        self.version = -1
        """Number of learner updates that produced the weights, or -1 before any are loaded."""

    def load_weights(self, weights: Weights) -> None:
        """Replace the network's weights. Running episodes keep their hidden states."""
        arrays = decode_weights(weights)
        self._agent.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        self._padded_parameters.clear()
        self.version = weights.version

    def reset_hidden_state(self, env_index: int) -> None:
        """Zero the hidden state of environment `env_index` for a new episode."""
        self._hidden[:, env_index] = 0

    def compute_utilities(
        self, env_indices: EnvIndices, obs: NDArray[np.float32], previous_actions: NDArray[np.int64]
    ) -> Tensor:
        """Advance the hidden states of `env_indices` by one step and return the utilities.

        The result has shape [ensemble_size, len(env_indices), n_agents, n_actions]. `previous_actions` is -1
        in an episode's first step.
        """
        hidden = torch.from_numpy(self._hidden.take(env_indices, axis=1))
        with torch.no_grad():
            inputs = torch.from_numpy(obs), torch.from_numpy(previous_actions), hidden
            utilities, hidden = self._agent.step(
                *inputs, None if self._agent.hidden_size % LANES else self._run_gru_kernel
            )
        self._hidden[:, env_indices] = hidden.numpy()
        return utilities

    def select_actions(
        self,
        env_indices: EnvIndices,
        obs: NDArray[np.float32],
        available: NDArray[np.bool_],
        previous_actions: NDArray[np.int64],
        explorations: Sequence[Exploration] = (),
    ) -> ActionSelection:
        """Advance the hidden states of `env_indices` by one step and apply the action selector.

        `explorations` has one entry per index. A greedy policy needs none.
        """
        utilities = self.compute_utilities(env_indices, obs, previous_actions)
        return self._action_selector.select_actions(utilities, available, explorations)

    def _run_gru_kernel(
        self, gru: GruAgent, obs: Tensor, previous_actions: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run one step of `gru` with the CPU kernel, which updates `hidden` in place."""
        if gru not in self._padded_parameters:
            self._padded_parameters[gru] = tuple(
                parameter.detach().numpy() for parameter in get_padded_parameters(gru)
            )
        parameters, actions = self._padded_parameters[gru], previous_actions.numpy()
        outputs = np.empty((gru.ensemble_size, actions.size, gru.output.bias.shape[2]), np.float32)
        inputs = obs.numpy().reshape(actions.size, -1), actions.ravel(), gru.spec.n_actions
        gru_kernels.step(outputs, hidden.numpy(), *inputs, parameters[:4], parameters[4:])
        return torch.from_numpy(outputs.reshape(gru.ensemble_size, *actions.shape, -1)), hidden
