"""Formats an evaluation result for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from qfleet.progress import format_env_name


def format_evaluation(result: Mapping[str, Any]) -> Iterator[str]:
    """Return the lines that `qfleet eval` prints for `result`, a dict from `qfleet.evaluate`."""
    env_steps = result["env_steps"]
    training_length = f"{result['updates']:,} updates" if env_steps is None else f"{env_steps:,} steps"
    rows = {
        "task": f"{result['algo']} on {format_env_name(result['env'])}",
        "weights": f"{result['weights']}, after {training_length}",
        "episodes": f"{result['episodes']:,} with seed {result['seed']}, "
        f"of {result['test_ep_length_mean']:.1f} steps on average",
    }
    if result["wins"] is not None:
        name = "goal rate" if result["env"].startswith("grf/") else "win rate"
        rows[name] = _format_estimate(result, "test_battle_won", ".1%")
    rows["return"] = _format_estimate(result, "test_return", ".4g")
    if result["restarts"]:
        rows["faults"] = f"{result['restarts']} restarts, {result['aborted_episodes']} aborted episodes"
    return (f"{name:<12}{text}" for name, text in rows.items())


def _format_estimate(result: Mapping[str, Any], name: str, format_spec: str) -> str:
    """Format the mean of metric `name`, with its confidence interval if it has one."""
    mean, interval = format(result[f"{name}_mean"], format_spec), result[f"{name}_interval"]
    return (
        f"{mean} (95% interval {interval[0]:{format_spec}} to {interval[1]:{format_spec}})"
        if interval
        else mean
    )
