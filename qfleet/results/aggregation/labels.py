"""Assignment of the shortest task and method labels that distinguish the runs of a report.

An override is a value that differs from the default for the run's environment and algorithm. Only a key that
some run overrides can appear in a label, so a method has one label even if its defaults vary with the task.
Only included runs determine the labels. An excluded run gets one of those labels, with any keys in which it
differs appended.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass

from qfleet.learner.registry import ALGORITHMS
from qfleet.results.loading.provenance import Component, Fingerprints
from qfleet.results.loading.run import RunRecord, RunSettings


@dataclass(frozen=True)
class Label:
    """The names of a run's task and method."""

    task: str
    method: str
    omitted_overrides: Mapping[str, str]
    """The run's overrides that appear in neither name."""


def is_task_key(key: str) -> bool:
    """Return whether `key` separates tasks. Every other key separates methods."""
    return key.startswith("env_args.") and key != "env_args.step_delay"


def get_natural_sort_key(text: str) -> list[tuple[float, str]]:
    """Return a sort key that orders numbers in `text` by value: 5_vs_5 before 10_vs_10, 500k before 2M."""
    scales = {"": 1, "k": 1e3, "M": 1e6}
    tokens = re.findall(r"(\d+(?:\.\d+)?(?:e-\d+)?)([kM]?)|(\D+)", text, re.ASCII)
    return [
        (float(number) * scales[suffix] if number else -1.0, letters) for number, suffix, letters in tokens
    ]


def group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return `items` grouped by `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def shorten_key(key: str) -> str:
    """Return `key` as it appears in a label, without the prefix `learner.` or `env_args.`."""
    return re.sub(r"^(learner|env_args)[.]", "", key)


def format_overrides(values: Mapping[str, str]) -> list[str]:
    """Return `values` as sorted KEY=VALUE strings with shortened keys."""
    return sorted(f"{shorten_key(key)}={value}" for key, value in values.items())


def _drop_budget_keys(settings: RunSettings, values: dict[str, str]) -> dict[str, str]:
    """Return `values` without the budget keys, except for `steps` if it defines the λ schedule."""
    is_annealed = settings.algo not in ALGORITHMS or ALGORITHMS[settings.algo].is_annealed
    budget_keys = {"stop_at", "t_max"} | (set() if is_annealed else {"steps"})
    return {key: value for key, value in values.items() if key not in budget_keys}


def _select_fingerprints(
    fingerprints: Mapping[RunRecord, Fingerprints], included_runs: Collection[RunRecord], is_task: bool
) -> dict[RunRecord, dict[str, str]]:
    """Return, for each run, the fingerprints that distinguish it from some included run."""
    all_values, included_values = defaultdict[Component, set[str]](set), defaultdict[Component, set[str]](set)
    for run, components in fingerprints.items():
        for component, fingerprint in components.items():
            all_values[component].add(fingerprint.value)
            if run in included_runs:
                included_values[component].add(fingerprint.value)
    return {
        run: {
            component.key: fingerprint.value
            for component, fingerprint in components.items()
            if component.is_task == is_task
            and (included_values[component] or all_values[component]) != {fingerprint.value}
        }
        for run, components in fingerprints.items()
    }


def compute_labels(
    settings_by_run: Mapping[RunRecord, RunSettings],
    fingerprints: Mapping[RunRecord, Fingerprints],
    included_runs: Collection[RunRecord],
    has_fixed_step: bool,
) -> dict[RunRecord, Label]:
    """Return each run's label. `has_fixed_step` means that all runs are scored at the same `at_step`."""
    overrides = {run: settings.get_overrides() for run, settings in settings_by_run.items()}
    if has_fixed_step:
        overrides = {
            run: _drop_budget_keys(settings_by_run[run], values) for run, values in overrides.items()
        }

    def select_reference_runs(runs: Iterable[RunRecord]) -> list[RunRecord]:
        return [run for run in runs if run in included_runs] or list(runs)

    def find_varying_keys(runs: list[RunRecord], is_task: bool) -> set[str]:
        keys = {key for run in runs for key in overrides[run] if is_task_key(key) == is_task}
        return {key for key in keys if len({settings_by_run[run].format_setting(key) for run in runs}) > 1}

    def format_settings(run: RunRecord, keys: Iterable[str]) -> dict[str, str]:
        return {key: settings_by_run[run].format_setting(key) for key in keys}

    def separate_excluded_runs(
        runs: list[RunRecord], label_values: dict[RunRecord, dict[str, str]], is_task: bool
    ) -> None:
        """Extend the `label_values` of the excluded runs among `runs`, which so far have the same label."""
        reference = next((run for run in runs if run in included_runs), None)
        varying_keys = set() if reference else find_varying_keys(runs, is_task)
        for run in runs:
            if run not in included_runs:
                keys = (
                    find_varying_keys([reference, run], is_task)
                    if reference
                    else varying_keys & overrides[run].keys()
                )
                label_values[run] |= format_settings(run, keys)

    task_values = _select_fingerprints(fingerprints, included_runs, is_task=True)
    for runs in group_by(settings_by_run, lambda run: settings_by_run[run].env).values():
        keys = find_varying_keys(select_reference_runs(runs), is_task=True)
        for run in runs:
            task_values[run] |= format_settings(run, keys & settings_by_run[run].values.keys())
        for task_runs in group_by(runs, lambda run: frozenset(task_values[run].items())).values():
            separate_excluded_runs(task_runs, task_values, is_task=True)
    tasks = {
        run: " ".join([settings.env, *format_overrides(task_values[run])])
        for run, settings in settings_by_run.items()
    }

    method_keys_by_program = defaultdict[str, set[str]](set)
    reference_runs = select_reference_runs(settings_by_run)
    for (_, program), runs in group_by(
        reference_runs, lambda run: (tasks[run], settings_by_run[run].program)
    ).items():
        method_keys_by_program[program] |= find_varying_keys(runs, is_task=False)
    # In a grid over several tasks, a value can be an override on one task and the default on another.
    algorithm_overrides = {
        (settings_by_run[run].algo, *override)
        for run in reference_runs
        for override in overrides[run].items()
    }

    method_values = _select_fingerprints(fingerprints, included_runs, is_task=False)
    for run, settings in settings_by_run.items():
        method_values[run] |= {
            key: value
            for key, value in format_settings(run, method_keys_by_program[settings.program]).items()
            if key in overrides[run] or (settings.algo, key, value) in algorithm_overrides
        }
    for runs in group_by(
        settings_by_run,
        lambda run: (tasks[run], settings_by_run[run].algo, *format_overrides(method_values[run])),
    ).values():
        separate_excluded_runs(runs, method_values, is_task=False)

    labels = {}
    for run, settings in settings_by_run.items():
        label_values = task_values[run] | method_values[run]
        omitted_overrides = {key: value for key, value in overrides[run].items() if key not in label_values}
        method = " ".join([settings.algo, *format_overrides(method_values[run])])
        labels[run] = Label(tasks[run], method, omitted_overrides)
    return labels
