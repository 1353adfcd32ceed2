"""The policy object that `qfleet.load_policy` returns."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qfleet.core.errors import ConfigError
from qfleet.policies.loading import TrainedRun


class GreedyPolicy:
    """Acts greedily in one environment, as evaluations do. Stores its hidden state and previous actions."""

    def __init__(self, run: TrainedRun) -> None:
        self.spec = run.spec
        """The `EnvSpec` of the training environment."""
        self._policy = run.make_policy(env_count=1)
        self.reset()

    def reset(self) -> None:
        """Clear the hidden state and the previous actions. Call it at the start of each episode."""
        self._policy.reset_hidden_state(0)
        self._previous_actions = np.full((1, self.spec.n_agents), -1)

    def act(self, obs: ArrayLike, available: ArrayLike) -> NDArray[np.int64]:
        """Return one action per agent, given `obs` [agents, obs_size] and the mask [agents, actions].

        Call it once per step. Invalid arguments raise ConfigError and leave the policy's state unchanged.
        """
        obs_array = self._validate_array("obs", obs, "obs_size", self.spec.obs_size)
        mask = self._validate_array("available", available, "actions", self.spec.n_actions) != 0
        if not (has_action := mask.any(axis=1)).all():
            raise ConfigError(
                f"available must allow at least one action per agent; agent {has_action.argmin()} has none."
            )
        self._previous_actions = self._policy.select_actions(
            np.zeros(1, np.int64), obs_array[None], mask[None], self._previous_actions
        ).actions
        return self._previous_actions.flatten()

    def _validate_array(self, name: str, values: Any, axis_name: str, size: int) -> NDArray[np.float32]:
        """Return a float32 copy of `values`, which must be finite and have shape [agents, size]."""
        shape = self.spec.n_agents, size
        requirement = f"{name} must be a numeric array of shape [agents, {axis_name}] = {shape}"
        try:
            array = np.asarray(values, np.float32).copy()
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{requirement}: {error}") from None
        if array.shape != shape:
            raise ConfigError(f"{requirement}, not {array.shape}.")
        for index in np.argwhere(~np.isfinite(array)).tolist():
            raise ConfigError(f"{name}{index} must be finite, not {array[tuple(index)]}.")
        return array
