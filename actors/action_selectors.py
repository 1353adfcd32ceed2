"""Action selectors, which turn a network's utilities into actions and implement exploration.

In shapes, M is the ensemble size, B the number of environments, n of agents and m of actions.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qfleet.learner.networks.agent import select_greedy_actions


class Exploration(NamedTuple):
    """The exploration settings of one episode."""

    rng: np.random.Generator
    """The episode's only source of action noise, so that its actions do not depend on the batch."""
    epsilon: float = 0.0
    """Probability that an agent takes a uniformly random available action."""
    is_greedy: bool = False
    """Whether a stochastic selector takes the most probable action instead of sampling."""


class ActionSelection(NamedTuple):
    """The result of one selection step for B environments."""

    actions: NDArray[np.int64]
    """Shape [B, n]."""
    extras: Mapping[str, NDArray[Any]]
    """Values to store with each transition, each [B, ...], keyed by the episode schema's extra fields."""


class ActionSelector(Protocol):
    """A stateless rule that selects an available action for each agent."""

    def select_actions(
        self, utilities: Tensor, available: NDArray[np.bool_], explorations: Sequence[Exploration]
    ) -> ActionSelection:
        """Select actions from `utilities` [M, B, n, m], the mask `available` [B, n, m] and B `explorations`.

        An implementation may overwrite `utilities`.
        """


class GreedySelector:
    """Selects the available action with the highest ensemble-mean utility. Evaluations use it."""

    def select_actions(
        self, utilities: Tensor, available: NDArray[np.bool_], explorations: Sequence[Exploration]
    ) -> ActionSelection:
        """Return the greedy actions. `explorations` is ignored."""
        return ActionSelection(select_greedy_actions(utilities, torch.from_numpy(available)).numpy(), {})


class EpsilonGreedySelector:
    """Replaces each agent's greedy action by a random available action with probability ε."""

    def select_actions(
        self, utilities: Tensor, available: NDArray[np.bool_], explorations: Sequence[Exploration]
    ) -> ActionSelection:
        """Return ε-greedy actions, with each environment's own ε and random generator."""
        greedy_actions = select_greedy_actions(utilities, torch.from_numpy(available)).numpy()
        epsilon = np.array([exploration.epsilon for exploration in explorations])
        noise = sample_uniform_noise(explorations, n_agents=available.shape[1])
        return ActionSelection(select_epsilon_greedy(greedy_actions, available, epsilon, noise), {})


class SoftmaxSelector(EpsilonGreedySelector):
    """Samples from the softmax of the utilities, then applies ε-greedy exploration to the sample."""

    def select_actions(
        self, utilities: Tensor, available: NDArray[np.bool_], explorations: Sequence[Exploration]
    ) -> ActionSelection:
        """Return sampled actions: the argmax of logits plus Gumbel noise is a sample of their softmax."""
        shape = available.shape[1:]
        gumbel = np.array([rng.gumbel(size=shape) * (not is_greedy) for rng, _, is_greedy in explorations])
        utilities += torch.from_numpy(gumbel)
        return super().select_actions(utilities, available, explorations)


ACTION_SELECTORS: Mapping[str, ActionSelector] = {
    "epsilon_greedy": EpsilonGreedySelector(),
    "softmax": SoftmaxSelector(),
}
"""The selector of training episodes for each value of `AlgorithmSpec.action_selector`."""


def sample_uniform_noise(explorations: Sequence[Exploration], n_agents: int) -> NDArray[np.float64]:
    """Return the `noise` argument of `select_epsilon_greedy`, from each episode's random generator."""
    return np.array([exploration.rng.random((2, n_agents)) for exploration in explorations])


def select_epsilon_greedy(
    greedy_actions: NDArray[np.int64],
    available: NDArray[np.bool_],
    epsilon: NDArray[np.float64],
    noise: NDArray[np.float64],
) -> NDArray[np.int64]:
    """Return `greedy_actions` [B, n], each independently replaced with probability `epsilon` [B].

    The replacement is uniform over the agent's `available` [B, n, m] actions, including the greedy one.
    `noise` [B, 2, n] is uniform in [0, 1): `noise[:, 0]` decides whether to explore, and `noise[:, 1]`
    selects the random action.
    """
    rank = available.cumsum(axis=-1)
    random_actions = (rank > (noise[:, 1] * rank[..., -1])[..., None]).argmax(axis=-1)
    return np.where(noise[:, 0] < epsilon[:, None], random_actions, greedy_actions)
