"""The progress display of a run: a bar on a terminal, and periodic lines on any other output."""

import sys
from collections import deque
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from qfleet.config.run_config import RunConfig
from qfleet.runs.directory import Summary
from qfleet.system.console import print_notice

_RATE_WINDOW_SIZE = 30
"""Number of recent progress reports over which the step rate is measured."""
_PRINT_INTERVAL_S = 30.0


def format_duration(seconds: float) -> str:
    """Return `seconds` as `H:MM:SS`."""
    return str(timedelta(seconds=round(seconds)))


def format_score(summary: Summary) -> str:
    """Return a short description of the latest evaluation in `summary`."""
    if "test_battle_won_mean" in summary and summary["env"].startswith("matrix/"):
        optimality = "optimal" if summary["test_battle_won_mean"] else "suboptimal"
        return f"payoff {summary['test_return_mean']:.4g}, {optimality}"
    if "test_battle_won_mean" in summary:
        label = "goals" if summary["env"].startswith("grf/") else "wins"
        return f"{label} {summary['test_battle_won_mean']:.0%}"
    return f"return {summary['test_return_mean']:.4g}" if "test_return_mean" in summary else "no score yet"


def format_env_name(env: str) -> str:
    """Return `env`, with a caveat if it is a skirmish scenario."""
    if env.startswith("skirmish/"):
        return f"{env} (a proxy benchmark: its win rates are not StarCraft II's)"
    return env


class ProgressDisplay:
    """A ProgressListener that prints to the console. Without `show_progress` it prints only notices."""

    def __init__(self, config: RunConfig, show_progress: bool) -> None:
        self._config, self._show_progress = config, show_progress
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._rate_samples = deque[tuple[float, int]](maxlen=_RATE_WINDOW_SIZE)
        """Recent values of `wall_s` and `env_steps`."""
        self._has_started = False
        self._printed_wall_s = 0.0
        self._printed_evaluation_step: int | None = None
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            expand=True,
            auto_refresh=False,
            disable=not (show_progress and sys.stdout.isatty()),
        )
        self._task_id = self._bar.add_task("", total=config.last_step)

    def on_notice(self, message: str) -> None:
        """Print `message` to stderr."""
        print_notice(message)

    def on_progress(self, summary: Summary) -> None:
        """Update the bar. Without a terminal, print a line after each evaluation and at a fixed interval."""
        if not self._show_progress:
            return
        if not self._has_started:
            self._console.print(f"Training {self._config.algo} on {format_env_name(self._config.env)}")
            self._console.print(f"Run directory: {summary['out']}")
            self._has_started = True
            self._bar.start()
        text, evaluation_step = self._format_progress(summary), summary.get("test_env_steps")
        self._bar.update(self._task_id, completed=summary["env_steps"], description=text, refresh=True)
        if summary["status"] != "running":
            self.close()
            self._console.print(
                f"{summary['status'].capitalize()} after {summary['env_steps']:,} steps and "
                f"{summary['updates']:,} updates in {format_duration(summary['wall_s'])}: "
                f"{format_score(summary)}"
            )
        elif self._bar.disable and (
            evaluation_step != self._printed_evaluation_step
            or summary["wall_s"] >= self._printed_wall_s + _PRINT_INTERVAL_S
        ):
            self._console.print(text)
            self._printed_wall_s, self._printed_evaluation_step = summary["wall_s"], evaluation_step

    def close(self) -> None:
        """Stop the bar, if it is displayed."""
        if self._bar.live.is_started:
            self._bar.stop()

    def _format_progress(self, summary: Summary) -> str:
        steps, wall_s, total_steps = summary["env_steps"], summary["wall_s"], self._config.last_step
        samples = self._rate_samples
        if samples and (steps < samples[-1][1] or steps == samples[0][1]):
            samples.clear()  # The run has rolled back, or has not started to step yet.
        samples.append((wall_s, steps))
        first_wall_s, first_steps = samples[0]
        fields = [f"{steps:,}/{total_steps:,} steps", format_score(summary)]
        if steps > first_steps and wall_s > first_wall_s:
            steps_per_s = (steps - first_steps) / (wall_s - first_wall_s)
            remaining_s = max(total_steps - steps, 0) / steps_per_s
            fields += [f"{steps_per_s:,.0f} steps/s", f"{format_duration(remaining_s)} left"]
        return "  ".join(fields)
