"""Random episodes for benchmarks, dry runs and tests."""

import math
from statistics import NormalDist

import numpy as np

from qfleet.core.specs import EnvSpec
from qfleet.formats.episode import Episode, EpisodeId
from qfleet.protos.episode_pb2 import EpisodeMetadata, EpisodeStats


def get_benchmark_lengths(count: int = 128, max_length: int = 200) -> list[int]:
    """Return `count` episode lengths, clipped to `max_length`.

    They are the evenly spaced quantiles of a log-normal distribution with median 55 and σ = 0.35. The
    defaults give the benchmarks' "standard batch".
    """
    log_ratios = (NormalDist(sigma=0.35).inv_cdf((index + 0.5) / count) for index in range(count))
    return [min(round(55 * math.exp(log_ratio)), max_length) for log_ratio in log_ratios]


def make_random_episode(
    spec: EnvSpec,
    length: int,
    rng: np.random.Generator,
    episode_id: EpisodeId | None = None,
    terminated: bool = True,
) -> Episode:
    """Return a valid episode of `length` transitions with random base fields and no extra fields.

    It is truncated unless it is `terminated`.
    """
    actions = rng.integers(spec.n_actions, size=(length + 1, spec.n_agents), dtype=np.int32)
    available = rng.random((length + 1, spec.n_agents, spec.n_actions)) < 0.6
    np.put_along_axis(available, actions[..., None], True, axis=-1)
    rewards = rng.random(length, np.float32)
    stats = EpisodeStats(length=length, total_reward=float(rewards.sum()))
    return Episode(
        metadata=EpisodeMetadata(key=episode_id.key if episode_id else None, stats=stats),
        obs=rng.standard_normal((length + 1, spec.n_agents, spec.obs_size), np.float32),
        state=rng.standard_normal((length + 1, spec.state_size), np.float32),
        available=available,
        actions=actions[:-1],
        rewards=rewards,
        terminated=terminated,
        truncated=not terminated,
    )
