"""Runs the policy.onnx in this directory with only onnxruntime and numpy. policy.json describes it."""

from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from numpy.typing import ArrayLike, NDArray

MODEL = Path(__file__).with_name("policy.onnx")


class Policy:
    """Selects greedy actions for a batch of `games` environments, and stores their hidden states."""

    def __init__(self, games: int = 1, model: str | Path = MODEL) -> None:
        self.session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        self.shapes = {
            model_input.name: (games, *model_input.shape[1:]) for model_input in self.session.get_inputs()
        }
        self.hidden = np.zeros(self.shapes["hidden"], np.float32)
        self.previous_actions = np.full(self.shapes["previous_actions"], -1, np.int64)

    def reset(self, game: int | slice = slice(None)) -> None:
        """Start a new episode in the environment with index `game`, or by default in all of them."""
        self.hidden[game] = 0
        self.previous_actions[game] = -1

    def act(self, obs: ArrayLike, available: ArrayLike) -> NDArray[np.int64]:
        """Return the actions [games, agents] of one step.

        `obs` has shape [games, agents, obs_size], and the action mask `available` [games, agents, actions].
        """
        inputs = {
            "obs": np.asarray(obs, np.float32),
            "available": np.asarray(available, np.bool_),
            "previous_actions": self.previous_actions,
            "hidden": self.hidden,
        }
        self.previous_actions, self.hidden = self.session.run(["actions", "next_hidden"], inputs)
        return self.previous_actions.copy()


if __name__ == "__main__":
    policy, rng = Policy(), np.random.default_rng(0)
    policy.reset()
    for step in range(5):
        # Replace these with your environment's observations and masks, and step it with the actions.
        obs, available = rng.random(policy.shapes["obs"]), np.ones(policy.shapes["available"], np.bool_)
        print(f"step {step}: actions {policy.act(obs, available)[0].tolist()}")
