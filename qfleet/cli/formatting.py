"""Terminal output for a run's status, a sweep's status and a sweep's estimate."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from qfleet.cluster.memory_budget import format_bytes
from qfleet.progress import format_duration, format_env_name, format_score
from qfleet.runs.directory import Summary

_STALE_AFTER_S = 60


def _align_columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _describe_staleness(summary: Summary) -> str | None:
    if summary["status"] == "running" and (age_s := time.time() - summary["written_at"]) > _STALE_AFTER_S:
        return f"no update for {format_duration(age_s)}: it may have been killed"
    return None


def format_run(summary: Summary) -> Iterator[str]:
    """Yield the lines of `qfleet status` for one run."""
    state = ", but ".join(filter(None, [summary["status"], _describe_staleness(summary)]))
    checkpoint_step = summary["checkpoint_env_steps"]
    rows = {
        "status": f"{state}. {summary['reason']}" if "reason" in summary else state,
        "task": f"{summary['algo']} on {format_env_name(summary['env'])}, seed {summary['seed']}",
        "progress": f"{summary['env_steps']:,}/{summary['stop_at']:,} steps, "
        f"{format_duration(summary['wall_s'])}",
        "learner": f"{summary['episodes']:,} episodes, {summary['updates']:,} updates",
        "evaluation": format_score(summary),
        "checkpoint": "none" if checkpoint_step is None else f"at step {checkpoint_step:,}",
        "faults": f"{summary['restarts']} restarts, {summary['aborted_episodes']} aborted episodes, "
        f"{summary['lost_episodes']} lost from replay",
    }
    for name, text in rows.items():
        yield f"{name:<12}{text}"
    for process in summary["processes"]:
        yield f"{process['role']:<12}pid {process['pid']} on {process['host']}"


def format_sweep(runs: Sequence[Summary]) -> Iterator[str]:
    """Yield a table of `runs`, and the number of runs with each status."""
    rows = [["run", "status", "steps", "evaluation", "time", "restarts", ""]]
    for run in runs:
        cells = ["", "", "", ""]
        if "env_steps" in run:
            steps = f"{run['env_steps']:,}/{run['stop_at']:,}"
            cells = [steps, format_score(run), format_duration(run["wall_s"]), str(run["restarts"])]
        note = _describe_staleness(run) or run.get("reason", "").strip().rpartition("\n")[2]
        rows.append([run["name"], run["status"], *cells, note])
    yield from _align_columns(rows)
    yield ", ".join(f"{count} {state}" for state, count in Counter(run["status"] for run in runs).items())


def format_estimate(estimate: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of `qfleet sweep --dry-run`."""

    def format_cells(entry: dict[str, Any]) -> list[str]:
        amounts = f"{entry['cores']:.4g}", f"{entry['gpus']:.3g}", format_bytes(entry["memory_bytes"])
        return [*amounts, format_duration(entry["seconds"])]

    runs = estimate["runs"]
    rows = [["index", "run", "cores", "GPUs", "memory", "time", ""]]
    for index, run in enumerate(runs):
        rows.append(
            [str(index), run["name"], *format_cells(run), "" if run["fits"] else "too large for this machine"]
        )
    yield from _align_columns(rows)
    cores, gpus, memory, total = format_cells(estimate)
    yield f"{len(runs)} runs into {estimate['out']}"
    amounts = f"{cores} core{'s' * (cores != '1')}, {gpus} GPU{'s' * (gpus != '1')} and {memory} of memory"
    yield f"{estimate['concurrent']} concurrent runs use up to {amounts}."
    yield f"Estimated time: {total}. This is approximate; `qfleet bench` measures throughput."
