"""The Google Research Football environment, with pymarl2's observations, state, reward and time limit."""

import io
from contextlib import redirect_stderr
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qfleet.core.errors import ConfigError
from qfleet.envs.grf.args import N_ACTIONS, make_football_spec
from qfleet.envs.interface import Step
from qfleet.envs.scenes import FootballScene, Scene

with redirect_stderr(io.StringIO()):  # gym prints a notice that it is no longer maintained.
    from gfootball.env.config import Config
    from gfootball.env.football_env import FootballEnv
    from gfootball.env.wrappers import CheckpointRewardWrapper, Simple115StateWrapper


class FootballEnvAdapter:
    """An `Environment` for one football scenario. The engine starts at the first reset.

    gym 0.26 cannot step gfootball's wrappers, so this class steps the unwrapped environment and calls the
    wrappers' observation and reward functions directly.
    """

    def __init__(self, scenario: str, agents: int | None, episode_limit: int, checkpoints: bool) -> None:
        n_agents = _resolve_agent_count(scenario, agents)
        self.spec = make_football_spec(n_agents, episode_limit)
        self._config = Config({"level": scenario, "players": [f"agent:left_players={n_agents}"]})
        self._has_checkpoint_reward = checkpoints
        self._reward_wrapper: Any = None
        self._raw_obs: Any = None
        self._step_count = 0

    def reset(self, seed: int) -> Step:
        """Start the episode that `seed` determines."""
        if self._reward_wrapper is None:
            self._reward_wrapper = CheckpointRewardWrapper(FootballEnv(self._config))
        # In a full match, `episode_number` determines which team kicks off.
        self._config.update(
            {
                "game_engine_random_seed": seed,
                "reverse_team_processing": bool(seed % 2),
                "episode_number": seed // 2,
            }
        )
        self._step_count = 0
        self._raw_obs = self._reward_wrapper.reset()
        return Step(*self._convert_observation(self._raw_obs))

    def step(self, actions: NDArray[np.int64]) -> Step:
        """Apply one action per agent. The reward is summed over the agents, and a time limit is terminal."""
        raw_obs, rewards, done, _ = self._reward_wrapper.env.step(actions)
        if self._has_checkpoint_reward:
            rewards = self._reward_wrapper.reward(rewards)
        self._raw_obs = raw_obs
        self._step_count += 1
        left_score, right_score = raw_obs[0]["score"]
        is_at_limit = raw_obs[0]["steps_left"] <= 0 if done else self._step_count >= self.spec.episode_limit
        return Step(
            *self._convert_observation(raw_obs),
            reward=float(rewards.sum()),
            terminated=done or is_at_limit,
            truncated=is_at_limit,
            won=left_score > right_score,
        )

    def get_scene(self) -> Scene:
        """Return the positions of the players and the ball, and the score."""
        first_obs = self._raw_obs[0]
        left_team, right_team = (
            [(x, y) for x, y in first_obs[team].tolist()] for team in ("left_team", "right_team")
        )
        agent_indices = [int(agent_obs["active"]) for agent_obs in self._raw_obs]
        return FootballScene(
            left_team,
            right_team,
            agent_indices,
            tuple(first_obs["ball"][:2].tolist()),
            tuple(first_obs["score"]),
        )

    def close(self) -> None:
        """Close the engine, if it was started."""
        if self._reward_wrapper is not None:
            self._reward_wrapper.close()

    def _convert_observation(
        self, raw_obs: Any
    ) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.bool_]]:
        """Return the observations, the state and the action mask for the engine's `raw_obs`."""
        obs = Simple115StateWrapper.convert_observation(raw_obs, fixed_positions=False)
        return obs, obs.ravel(), np.ones((self.spec.n_agents, N_ACTIONS), np.bool_)


def _resolve_agent_count(scenario: str, requested_count: int | None) -> int:
    """Return `requested_count` if it is valid for `scenario`, or the scenario's default if it is None.

    It is validated here because the engine aborts the process on an invalid number of agents.
    """
    scenario_config = Config({"level": scenario}).ScenarioConfig()
    max_count: int = scenario_config.controllable_left_players
    min_count = max_count if scenario_config.control_all_players else 1
    if requested_count is None:
        return max(min_count, min(max_count, len(scenario_config.left_team) - 1))
    if not min_count <= requested_count <= max_count:
        valid_range = f"exactly {max_count}" if min_count == max_count else f"{min_count} to {max_count}"
        raise ConfigError(
            f"Bad value for 'env_args.agents': {scenario} supports {valid_range}, got {requested_count}."
        )
    return requested_count
