"""A uniformly random policy, for environment checks and baselines."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qfleet.actors.action_selectors import (
    ActionSelection,
    Exploration,
    sample_uniform_noise,
    select_epsilon_greedy,
)
from qfleet.envs.interface import EnvIndices


class RandomPolicy:
    """A `RolloutPolicy` in which each agent samples uniformly among its available actions."""

    def reset_hidden_state(self, env_index: int) -> None:
        """Do nothing, because the policy has no state."""

    def select_actions(
        self,
        env_indices: EnvIndices,
        obs: NDArray[np.float32],
        available: NDArray[np.bool_],
        previous_actions: NDArray[np.int64],
        explorations: Sequence[Exploration],
    ) -> ActionSelection:
        """Return random available actions, sampled with each episode's random generator."""
        noise = sample_uniform_noise(explorations, n_agents=available.shape[1])
        epsilon = np.ones(len(env_indices))
        return ActionSelection(select_epsilon_greedy(previous_actions, available, epsilon, noise), {})
