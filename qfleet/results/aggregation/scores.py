"""The score of one run at a step budget, and the criteria for excluding a run."""

from dataclasses import dataclass

import numpy as np

from qfleet.results.loading.run import FloatArray, RunRecord, RunSettings, format_value

FINAL_WINDOW_FRACTION = 0.1
"""The fraction of the budget, at its end, over which the score is averaged."""


@dataclass(frozen=True)
class ScoredRun:
    """A run with the metric and the step budget at which the report scores it."""

    run: RunRecord
    settings: RunSettings
    metric: str
    budget: int

    def get_curve(
        self, metric: str | None = None, value_column: str | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return `RunRecord.get_series`, truncated at `budget`. `metric` defaults to the scored one.

        At the run's configured budget nothing is truncated, because its last episode can overshoot it.
        """
        steps, values = self.run.get_series(metric or self.metric, value_column)
        is_full_run = self.budget == self.settings.budget
        point_count = len(steps) if is_full_run else np.searchsorted(steps, self.budget, "right")
        return steps[:point_count], values[:point_count]

    def get_final_values(self, metric: str | None = None) -> FloatArray:
        """Return the values in the final window of the budget or, if it has none, the last earlier value."""
        steps, values = self.get_curve(metric)
        return values[min(int(np.searchsorted(steps, self._final_window_start, "right")), len(steps) - 1) :]

    @property
    def _final_window_start(self) -> float:
        return (1 - FINAL_WINDOW_FRACTION) * self.budget

    @property
    def score(self) -> float:
        """The mean of `get_final_values`."""
        return float(self.get_final_values().mean())

    @property
    def auc(self) -> float:
        """The area under the curve divided by the budget, with constant extrapolation at both ends."""
        steps, values = self.get_curve()
        grid = np.unique(np.clip([0, *steps, self.budget], 0, self.budget))
        return float(np.trapezoid(np.interp(grid, steps, values), grid) / self.budget)

    @property
    def last_scorable_step(self) -> int:
        """The largest budget at which the run can be scored."""
        return self.settings.budget if self.run.status == "finished" else self.run.last_evaluated_step or 0

    def get_exclusion_reason(self, has_fixed_step: bool) -> str | None:
        """Return why the run is excluded from means and statistics, or None if it is included.

        An unfinished run can be included only if `has_fixed_step`, that is, with `at_step`.
        """
        run = self.run
        if run.status in ("unreadable", "queued") or (run.status != "finished" and not has_fixed_step):
            return run.status
        if self.last_scorable_step < self.budget:
            return f"did not reach step {format_value(self.budget)}"
        steps, intervals = self.get_curve()[0], np.diff(run.get_series(self.metric)[0])
        if not steps.size:
            return f"no {self.metric}"
        median_interval = np.median(intervals) if intervals.size else 0
        if steps[-1] < min(self._final_window_start, self.budget - 2 * median_interval):
            return f"no {self.metric} near step {format_value(self.budget)}"
        return None
