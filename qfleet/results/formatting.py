"""Formatting of metric names, values and lists for tables, plots and notes."""

from collections.abc import Sequence
from math import isnan

from qfleet.results.loading.run import RETURN, WIN_RATE

MISSING_VALUE = "n/a"


def get_metric_title(metric: str) -> str:
    """Return the display name of `metric`."""
    return {WIN_RATE: "test win rate (%)", RETURN: "test return"}.get(metric, metric)


def get_display_scale(metric: str) -> int:
    """Return the factor that converts `metric` to its display unit. Win rates are shown in percent."""
    return 100 if metric == WIN_RATE else 1


def format_number(value: float, metric: str = "") -> str:
    """Return `value` rounded and in the display unit of `metric`, or MISSING_VALUE for NaN."""
    if isnan(value):
        return MISSING_VALUE
    if metric == WIN_RATE:
        return f"{value * get_display_scale(metric):.1f}"
    return f"{value:.2f}" if value == 0 or 0.1 <= abs(value) < 1e6 else f"{value:#.3g}"


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, which is pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_truncated_list(names: Sequence[str], max_count: int = 4) -> str:
    """Return the first `max_count` of `names`, followed by the number of omitted ones."""
    omitted_count = len(names) - max_count
    return "; ".join(names[:max_count]) + f"; and {omitted_count:,} more" * (omitted_count > 0)
