"""95% confidence intervals over the episodes of one policy."""

import math
import statistics
from collections.abc import Sequence

from scipy import special

_UPPER_QUANTILE = 0.975


def compute_wilson_interval(win_count: int, episode_count: int) -> list[float]:
    """Return the Wilson score interval `[low, high]` of a win rate.

    The formula is implemented here because importing `scipy.stats` takes a second.
    """
    z = float(special.ndtri(_UPPER_QUANTILE))

    def compute_lower_bound(count: int) -> float:
        margin = z * math.sqrt(count * (episode_count - count) / episode_count + z * z / 4)
        return (count + z * z / 2 - margin) / (episode_count + z * z) if count else 0.0

    return [compute_lower_bound(win_count), 1 - compute_lower_bound(episode_count - win_count)]


def compute_t_interval(values: Sequence[float]) -> list[float] | None:
    """Return Student's t interval `[low, high]` of the mean, or None for fewer than two `values`."""
    if (count := len(values)) < 2:
        return None
    half_width = (
        float(special.stdtrit(count - 1, _UPPER_QUANTILE)) * statistics.stdev(values) / math.sqrt(count)
    )
    return [statistics.fmean(values) - half_width, statistics.fmean(values) + half_width]
