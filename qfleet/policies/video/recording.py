"""Records the scene and the reward of each step of one greedy episode."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qfleet.cluster.plan import get_timeouts
from qfleet.envs.interface import EnvIndices
from qfleet.envs.pools.base import EnvFailure, EnvPool
from qfleet.envs.pools.sync_pool import SyncEnvPool
from qfleet.envs.scenes import Scene
from qfleet.policies.episodes import run_episodes
from qfleet.policies.evaluation_env import EvaluationEnv
from qfleet.policies.loading import TrainedRun


@dataclass(frozen=True)
class EpisodeRecording:
    """The data from which an episode's GIF is rendered."""

    scenes: list[Scene]
    """The scene after the reset and after each step."""
    rewards: list[float]
    """The reward of the step that led to each scene, and 0 for the reset."""
    won: bool | None
    """None if the environment reports no wins."""


class _RecordingPool(SyncEnvPool):
    """Records a pool of one environment. A reset clears the recording, which discards aborted episodes."""

    def __init__(self, pool: EnvPool, get_scene: Callable[[], Scene]) -> None:
        super().__init__(pool)
        self._get_scene = get_scene
        self.scenes, self.rewards = list[Scene](), list[float]()

    def reset(self, env_indices: EnvIndices, seeds: NDArray[np.int64]) -> None:
        self.scenes, self.rewards = [], []
        super().reset(env_indices, seeds)

    def poll(self, timeout_s: float) -> tuple[EnvIndices, list[EnvFailure]]:
        env_indices, failures = super().poll(timeout_s)
        if len(env_indices):
            self.rewards.append(float(self.step_batch.reward[0]) if self.scenes else 0.0)
            self.scenes.append(self._get_scene())
        return env_indices, failures


def record_episode(run: TrainedRun, env: EvaluationEnv, seed: int) -> EpisodeRecording:
    """Record the first episode that `qfleet eval` runs with `seed`."""
    env_config, timeouts = env.config.env_config, get_timeouts(env.config)
    with env_config.family.open_recording_pool(env_config, env.spec, timeouts) as (pool, get_scene):
        recording_pool = _RecordingPool(pool, get_scene)
        (stats,) = run_episodes(run, env.spec, recording_pool, 1, seed).episode_stats
    won = stats.won if stats.HasField("won") else None
    return EpisodeRecording(recording_pool.scenes, recording_pool.rewards, won)
