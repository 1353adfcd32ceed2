"""Grouping of a report's runs by task and method."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qfleet.core.errors import ConfigError
from qfleet.core.settings import format_suggestion
from qfleet.envs.registry import CUSTOM_FAMILIES
from qfleet.results.aggregation.duplicates import find_duplicates
from qfleet.results.aggregation.ignored_keys import remove_keys, resolve_ignored_keys
from qfleet.results.aggregation.labels import Label, compute_labels, get_natural_sort_key, group_by
from qfleet.results.aggregation.scores import ScoredRun
from qfleet.results.loading.provenance import Fingerprints, compute_fingerprints
from qfleet.results.loading.run import RETURN, WIN_RATE, FloatArray, RunRecord, RunSettings

_DEFAULT_BASELINE = "qmix"


@dataclass(frozen=True)
class SeedGroup:
    """The runs of one method on one task. They have the same metric and budget."""

    label: Label
    exclusion_reasons: dict[RunRecord, str | None]
    """The reason for excluding each run, or None for an included run."""
    scored_runs: list[ScoredRun]

    @cached_property
    def included_runs(self) -> list[ScoredRun]:
        """The runs that are included in means and statistics."""
        return [scored for scored in self.scored_runs if not self.exclusion_reasons[scored.run]]

    @cached_property
    def excluded_runs(self) -> list[ScoredRun]:
        """The runs that have an exclusion reason."""
        return [scored for scored in self.scored_runs if self.exclusion_reasons[scored.run]]

    @cached_property
    def scores(self) -> FloatArray:
        """The score of each included run."""
        return np.array([scored.score for scored in self.included_runs])

    @property
    def metric(self) -> str:
        """The metric by which the runs are scored."""
        return self.scored_runs[0].metric

    @property
    def budget(self) -> int:
        """The step at which the runs are scored."""
        return self.scored_runs[0].budget


@dataclass(frozen=True)
class Comparison:
    """All runs of a report, grouped by task and method."""

    runs: list[RunRecord]
    tasks: dict[str, dict[str, SeedGroup]]
    """The groups by task, and then by method."""
    methods: list[str]
    at_step: int | None
    requested_metric: str | None
    """The `metric` argument of the report, or None if each task is scored by its default metric."""
    settings_by_run: dict[RunRecord, RunSettings]
    """The settings without the ignored keys."""
    fingerprints: dict[RunRecord, Fingerprints]
    duplicates: dict[RunRecord, RunRecord]
    """Each duplicate mapped to the run that it is a copy of. A duplicate is in no group."""

    @property
    def groups(self) -> list[SeedGroup]:
        """The groups of all tasks."""
        return [group for groups in self.tasks.values() for group in groups.values()]

    @property
    def scored_tasks(self) -> list[str]:
        """The tasks that have an included run."""
        return [
            task
            for task, groups in self.tasks.items()
            if any(group.included_runs for group in groups.values())
        ]

    def get_metric(self, task: str) -> str:
        """Return the metric by which `task` is scored."""
        return next(iter(self.tasks[task].values())).metric

    def get_env(self, task: str) -> str:
        """Return the `env` of the runs of `task`."""
        return next(iter(self.tasks[task].values())).scored_runs[0].settings.env

    def get_scored_groups(self, method: str) -> dict[str, SeedGroup]:
        """Return the groups of `method` that have an included run, by task."""
        return {
            task: groups[method]
            for task, groups in self.tasks.items()
            if method in groups and groups[method].included_runs
        }

    def resolve_baseline(self, baseline: str | None) -> str | None:
        """Return `baseline` after validation. It defaults to qmix, else the first method with a score.

        The default is None if no run is included. Raises ConfigError.
        """
        scored_methods = [method for method in self.methods if self.get_scored_groups(method)]
        if baseline is None:
            defaults = [method for method in scored_methods if method.partition(" ")[0] == _DEFAULT_BASELINE]
            return next(iter(defaults + scored_methods), None)
        if baseline not in self.methods:
            raise ConfigError(f"Unknown baseline '{baseline}'. {format_suggestion(baseline, self.methods)}")
        if baseline not in scored_methods:
            raise ConfigError(
                f"All runs of the baseline '{baseline}' are excluded. Use --at-step or another --baseline."
            )
        return baseline


def has_uninformative_win_rate(runs: list[RunRecord]) -> bool:
    """Return whether all evaluations of `runs` have the same win rate, though their returns differ."""
    win_rates, returns = (
        np.unique(np.concatenate([[], *(run.get_series(metric)[1] for run in runs)]))
        for metric in (WIN_RATE, RETURN)
    )
    return win_rates.size == 1 and returns.size > 1


def _select_metric(runs: list[RunRecord], env: str) -> str:
    """Return the default metric for the `runs` of one task: the win rate if it has one, else the return.

    A custom environment's constant win rate is ignored, because environments with PyMARL's interface often
    report a placeholder `battle_won`. A benchmark's constant win rate is kept, because dropping a task that
    no method wins would raise every mean.
    """
    is_custom = env.partition("/")[0] in (*CUSTOM_FAMILIES, "pymarl")
    has_win_rate = any(run.has_metric(WIN_RATE) for run in runs)
    return WIN_RATE if has_win_rate and not (is_custom and has_uninformative_win_rate(runs)) else RETURN


def _create_scored_runs(
    settings_by_run: dict[RunRecord, RunSettings],
    labels: dict[RunRecord, Label],
    at_step: int | None,
    metric: str | None,
) -> dict[RunRecord, ScoredRun]:
    """Return each run with its budget and its task's metric. `at_step` and `metric` override those."""

    def create_scored_run(run: RunRecord, run_metric: str) -> ScoredRun:
        return ScoredRun(run, settings_by_run[run], run_metric, at_step or settings_by_run[run].budget)

    scored_runs: dict[RunRecord, ScoredRun] = {}
    for runs in group_by(settings_by_run, lambda run: labels[run].task).values():
        complete_runs = [
            run
            for run in runs
            if not create_scored_run(run, RETURN).get_exclusion_reason(at_step is not None)
        ]
        task_metric = metric or _select_metric(complete_runs or runs, settings_by_run[runs[0]].env)
        scored_runs |= {run: create_scored_run(run, task_metric) for run in runs}
    return scored_runs


def group_runs(
    runs: list[RunRecord], at_step: int | None, metric: str | None, ignore_keys: Iterable[str] = ()
) -> Comparison:
    """Group `runs` by task and method. The other parameters are those of `qfleet.report`."""
    has_fixed_step = at_step is not None
    settings_by_run = {run: run.settings for run in runs if run.settings}
    fingerprints = compute_fingerprints(settings_by_run)
    ignored_keys = resolve_ignored_keys(ignore_keys, settings_by_run, fingerprints, has_fixed_step)
    compared_settings = {
        run: remove_keys(settings, ignored_keys) for run, settings in settings_by_run.items()
    }
    fingerprints = {
        run: {
            component: value for component, value in components.items() if component.key not in ignored_keys
        }
        for run, components in fingerprints.items()
    }

    # Inclusion depends on the task's metric, and labels on inclusion, so the first pass includes all runs.
    labels = compute_labels(compared_settings, fingerprints, settings_by_run, has_fixed_step)
    scored_runs = _create_scored_runs(settings_by_run, labels, at_step, metric)
    included_runs = {
        run for run, scored in scored_runs.items() if not scored.get_exclusion_reason(has_fixed_step)
    }
    labels = compute_labels(compared_settings, fingerprints, included_runs, has_fixed_step)
    scored_runs = _create_scored_runs(settings_by_run, labels, at_step, metric)

    methods = sorted({label.method for label in labels.values()}, key=get_natural_sort_key)
    tasks: dict[str, dict[str, SeedGroup]] = {}
    duplicates: dict[RunRecord, RunRecord] = {}
    runs_by_task = group_by(settings_by_run, lambda run: labels[run].task)
    for task in sorted(runs_by_task, key=get_natural_sort_key):
        runs_by_method, tasks[task] = group_by(runs_by_task[task], lambda run: labels[run].method), {}
        for method in filter(runs_by_method.__contains__, methods):
            duplicates |= find_duplicates(
                (scored_runs[run] for run in runs_by_method[method]), has_fixed_step
            )
            unique_runs = [run for run in runs_by_method[method] if run not in duplicates]
            tasks[task][method] = SeedGroup(
                labels[unique_runs[0]],
                {run: scored_runs[run].get_exclusion_reason(has_fixed_step) for run in unique_runs},
                [scored_runs[run] for run in unique_runs],
            )
    return Comparison(runs, tasks, methods, at_step, metric, compared_settings, fingerprints, duplicates)
