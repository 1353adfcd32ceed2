"""Warnings and remarks on the validity of a report's comparison."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from qfleet.results.aggregation.aggregate_scores import SCALED_SCORE, AggregateScores
from qfleet.results.aggregation.comparison import Comparison, SeedGroup, has_uninformative_win_rate
from qfleet.results.aggregation.labels import format_overrides, group_by, is_task_key
from qfleet.results.aggregation.published import get_published_scores
from qfleet.results.formatting import format_count, format_truncated_list
from qfleet.results.loading.provenance import ABSENT, Component, Fingerprint, find_differing_modules
from qfleet.results.loading.run import QFLEET_PROGRAM, RETURN, WALL_TIME, WIN_RATE, RunRecord, format_value

_PROXY_BENCHMARKS = "skirmish", "smax"


def _format_group_name(group: SeedGroup) -> str:
    return f"{group.label.method} on {group.label.task}"


def _format_run_names(runs: list[RunRecord]) -> str:
    return format_truncated_list([run.name for run in runs])


def _group_by_fingerprint(comparison: Comparison) -> dict[Component, dict[Fingerprint, list[RunRecord]]]:
    components: dict[Component, dict[Fingerprint, list[RunRecord]]] = defaultdict(lambda: defaultdict(list))
    for group in comparison.groups:
        for scored in group.scored_runs:
            for component, fingerprint in comparison.fingerprints[scored.run].items():
                components[component][fingerprint].append(scored.run)
    return components


def _describe_excluded_runs(comparison: Comparison, reasons: dict[RunRecord, str | None]) -> Iterator[str]:
    """Yield a summary of the excluded runs. `reasons` has the exclusion reason of each run in a group."""
    unique_runs = [run for run in comparison.runs if run not in comparison.duplicates]
    excluded_runs = {run: reason for run in unique_runs if (reason := reasons.get(run, run.status))}
    if not excluded_runs:
        return
    counts = "; ".join(
        f"{reason}: {count:,}" for reason, count in Counter(excluded_runs.values()).most_common()
    )
    fraction = f"{len(excluded_runs):,} of {format_count(len(unique_runs), 'run')}"
    note = f"Excluded from all means and statistics: {fraction} ({counts})."
    scorable_runs = [
        scored
        for group in comparison.groups
        for scored in group.scored_runs
        if scored.run.status != "unreadable" and scored.last_scorable_step
    ]
    if any(
        scored.run in excluded_runs and scored.last_scorable_step < scored.budget for scored in scorable_runs
    ):
        step = min(scored.last_scorable_step for scored in scorable_runs)
        note += f" --at-step {format_value(step)} would include every run that was evaluated after step 0."
    yield note


def _describe_fingerprint_differences(comparison: Comparison) -> Iterator[str]:
    for component, runs in _group_by_fingerprint(comparison).items():
        if len(runs) == 1:
            continue
        causes = []
        if all(fingerprint.module_digests is None for fingerprint in runs):
            causes.append(f"the version of {component.key} differs")
        if modules := find_differing_modules(runs):
            module_names = format_truncated_list(modules, max_count=8)
            causes.append(f"the code differs in the module{'s' * (len(modules) > 1)} {module_names}")
        if unknown_runs := runs.get(Fingerprint(ABSENT)):
            causes.append(f"code.zip is missing or lacks the module in {_format_run_names(unknown_runs)}")
        yield (
            f"Runs of {component.source} are separate {'tasks' if component.is_task else 'methods'}, since "
            f"{', and '.join(causes)}. If that does not affect the results, use --ignore-key {component.key}."
        )


def _describe_uncompared_values(comparison: Comparison) -> Iterator[str]:
    if sources := [
        component.source
        for component, runs in _group_by_fingerprint(comparison).items()
        if len(runs) == 1 and len(runs.get(Fingerprint(ABSENT), [])) > 1
    ]:
        yield (
            f"No run's code.zip contains the code of {format_truncated_list(sources)}, "
            "so it was not compared between runs."
        )
    group_names_by_key = defaultdict(list)
    for group in comparison.groups:
        masked_values = [
            comparison.settings_by_run[scored.run].masked_values
            | {"the qfleet version": scored.run.versions.get(QFLEET_PROGRAM)}
            for scored in group.included_runs
        ]
        for key in {key for values in masked_values for key in values}:
            if len({format_value(values.get(key)) for values in masked_values}) > 1:
                group_names_by_key[key].append(_format_group_name(group))
    for key, names in sorted(group_names_by_key.items()):
        yield f"Runs that differ in {key} are averaged in {format_truncated_list(names)}."


def _describe_constant_win_rates(comparison: Comparison) -> Iterator[str]:
    tasks = [
        task
        for task, groups in comparison.tasks.items()
        if has_uninformative_win_rate(
            [scored.run for group in groups.values() for scored in group.included_runs]
        )
    ]
    tasks_by_metric = group_by(tasks, comparison.get_metric)
    if names := tasks_by_metric.get(RETURN):
        yield f"Scored by return, since the win rate is constant: {format_truncated_list(names)}."
    if names := tasks_by_metric.get(WIN_RATE):
        yield (
            f"The win rate is constant on {format_truncated_list(names)}. "
            f"Use --metric {RETURN} to compare the returns."
        )


def _describe_omitted_overrides(comparison: Comparison) -> Iterator[str]:
    def format_task_overrides(task: str) -> str:
        groups = comparison.tasks[task].values()
        overrides = {
            key: value
            for group in [group for group in groups if group.included_runs] or groups
            for key, value in group.label.omitted_overrides.items()
            if group.scored_runs[0].settings.program == QFLEET_PROGRAM or is_task_key(key)
        }
        return " ".join(format_overrides(overrides))

    for overrides, tasks in group_by(comparison.tasks, format_task_overrides).items():
        if overrides:
            task_names = "every task" if len(tasks) == len(comparison.tasks) else format_truncated_list(tasks)
            yield f"Changed from the defaults on {task_names}: {overrides}."


def iter_warnings(comparison: Comparison) -> Iterator[str]:
    """Yield a warning for each way in which the scores omit runs or are not directly comparable."""
    reasons = {run: reason for group in comparison.groups for run, reason in group.exclusion_reasons.items()}
    yield from _describe_excluded_runs(comparison, reasons)
    if comparison.duplicates:
        yield f"Excluded as copies of other runs: {_format_run_names(list(comparison.duplicates))}."
    yield from _describe_fingerprint_differences(comparison)
    if unfinished_runs := [run for run, reason in reasons.items() if not reason and run.status != "finished"]:
        yield (
            f"Included for having reached step {format_value(comparison.at_step)}, "
            f"though not finished: {_format_run_names(unfinished_runs)}."
        )
    if mixed_budget_tasks := [
        task
        for task, groups in comparison.tasks.items()
        if len({group.budget for group in groups.values() if group.included_runs}) > 1
    ]:
        yield (
            f"Methods are scored at different budgets on {format_truncated_list(mixed_budget_tasks)}. "
            "Use --at-step to compare them at the same step."
        )
    if repeated_seed_groups := [
        _format_group_name(group)
        for group in comparison.groups
        if len({scored.settings.seed for scored in group.included_runs}) < len(group.included_runs)
    ]:
        group_names = format_truncated_list(repeated_seed_groups)
        yield f"Runs with the same seed are treated as independent in {group_names}."


def iter_remarks(comparison: Comparison, aggregate: AggregateScores | None) -> Iterator[str]:
    """Yield the remarks that are needed to interpret the tables and plots."""
    if comparison.requested_metric is None:
        yield from _describe_constant_win_rates(comparison)
    yield from _describe_uncompared_values(comparison)
    if families := [
        family
        for family in _PROXY_BENCHMARKS
        if any(task.startswith(f"{family}/") for task in comparison.tasks)
    ]:
        yield f"Win rates on {' and '.join(families)} are those of a proxy benchmark, not of StarCraft II."
    if any(get_published_scores(comparison, task) for task in comparison.tasks):
        yield "Published scores are from Table 1 of the AEQMIX paper, with its settings and its full budget."
    if names := [_format_group_name(group) for group in comparison.groups if len(group.included_runs) == 1]:
        yield f"No confidence interval is computed from a single run: {format_truncated_list(names)}."
    if aggregate and aggregate.metric == SCALED_SCORE:
        yield "For the IQM, a task without a win rate is min-max normalized over its included runs."
    if aggregate and any(score.task_count < aggregate.task_count for score in aggregate.method_scores):
        yield "Not every method has a score on every task, and IQMs over different tasks are not comparable."
    if untimed_methods := dict.fromkeys(
        group.label.method
        for group in comparison.groups
        if not all(scored.run.has_metric(WALL_TIME) for scored in group.included_runs)
    ):
        method_names = format_truncated_list(list(untimed_methods))
        yield f"Not plotted against wall time, which was not recorded: {method_names}."
    yield from _describe_omitted_overrides(comparison)
