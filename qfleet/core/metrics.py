"""Aggregation of scalar metrics and episode statistics into metrics rows."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from qfleet.core.settings import PositiveCount
from qfleet.protos.episode_pb2 import EpisodeStats

NONFINITE_SUFFIX = "_nonfinite_count"
"""Suffix of the metric that counts a metric's NaN and infinite values, which its mean excludes."""


@dataclass(frozen=True)
class RunningMoments:
    """Sufficient statistics for a mean and a variance. The field names are keys of manifests."""

    count: PositiveCount
    total: float
    squares: Annotated[float, Field(ge=0)]
    """The sum of squared deviations from the mean."""


class MetricAccumulator:
    """Running moments by metric name, in constant memory."""

    def __init__(self, moments: Mapping[str, RunningMoments] | None = None) -> None:
        self.moments = dict(moments or {})

    def add(self, values: Mapping[str, float]) -> None:
        """Add one sample of each metric in `values`, using Welford's update."""
        for name, value in values.items():
            if previous := self.moments.get(name):
                count, total = previous.count + 1, previous.total + value
                delta = value - previous.total / previous.count
                squares = previous.squares + delta * delta * previous.count / count
                self.moments[name] = RunningMoments(count, total, squares)
            else:
                self.moments[name] = RunningMoments(1, value, 0.0)

    def add_episode(self, stats: EpisodeStats) -> None:
        """Add PyMARL's episode metrics. An environment that never sets `stats.won` has no win rate."""
        self.add({"return_mean": stats.total_reward, "ep_length_mean": stats.length})
        if stats.HasField("won"):
            self.add({"battle_won_mean": float(stats.won)})

    def to_row(self) -> dict[str, float]:
        """Return the mean of each metric, and `return_std` if episodes were added."""
        row = {name: moments.total / moments.count for name, moments in self.moments.items()}
        if returns := self.moments.get("return_mean"):
            row["return_std"] = math.sqrt(returns.squares / returns.count)
            if wins := self.moments.get("battle_won_mean"):  # An episode with no win flag counts as not won.
                row["battle_won_mean"] = wins.total / returns.count
        return row


def summarize_evaluation(episode_stats: Iterable[EpisodeStats]) -> dict[str, float]:
    """Return the episode metrics of an evaluation, each with the prefix `test_`."""
    accumulator = MetricAccumulator()
    for stats in episode_stats:
        accumulator.add_episode(stats)
    return {f"test_{name}": value for name, value in accumulator.to_row().items()}
