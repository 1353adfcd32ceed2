"""Measures the learner's update time on synthetic episodes."""

import time
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np
import torch

from qfleet.core.specs import EnvSpec
from qfleet.formats.episode import Episode
from qfleet.formats.synthetic import make_random_episode
from qfleet.learner.algorithms.base import UpdateContext
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.learner import Learner


def make_random_episodes(spec: EnvSpec, lengths: Sequence[int]) -> list[Episode]:
    """Return random episodes with the given `lengths` in shuffled order, from a fixed seed."""
    rng = np.random.default_rng(0)
    return [make_random_episode(spec, length, rng) for length in rng.permutation(lengths).tolist()]


def make_update_function(
    learner: Learner, episodes: Sequence[Episode], update_count: int = 1
) -> Callable[[], None]:
    """Return a function that runs `update_count` updates on `episodes` and waits for the device.

    Each update packs a new batch, so that none reuses results cached for the previous one.
    """
    device_episodes = [DeviceEpisode.from_episode(episode, learner.device) for episode in episodes]
    new_episodes = device_episodes[: learner.config.episodes_per_update]
    context = UpdateContext(
        epsilon=0.05,
        new_episodes=new_episodes,
        greedy_episodes=device_episodes[: learner.config.gvr.greedy_batch],
    )

    def run_updates() -> None:
        for _ in range(update_count):
            learner.update(Batch.from_episodes(device_episodes), 0.5, context)
        if learner.device.type == "cuda":
            torch.cuda.synchronize()

    return run_updates


def measure_median_s(function: Callable[[], object], seconds: float, min_calls: int = 3) -> float:
    """Return the median duration of `function`, called for `seconds` and at least `min_calls` times.

    One untimed warm-up call comes first.
    """
    function()
    durations: list[float] = []
    while len(durations) < min_calls or sum(durations) < seconds:
        start_s = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_s)
    return median(durations)
