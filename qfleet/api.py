"""The Python API behind the commands that train, inspect and benchmark runs."""

import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from qfleet.config.compose import apply_changes
from qfleet.config.key_reference import KeyDescription, describe_keys
from qfleet.config.overrides import compose_with_overrides, read_sources
from qfleet.config.parsing import Source, merge_sources
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError, raise_as_config_error
from qfleet.core.settings import resolve_choice
from qfleet.envs.registry import FAMILIES, get_family
from qfleet.learner.registry import ALGORITHMS
from qfleet.runs.code_trust import record_trust
from qfleet.runs.directory import SUMMARY_FILE, RunDirectory, Summary
from qfleet.runs.stored_config import inherit_stored_defaults, is_finished, load_stored_config
from qfleet.runs.user_code import (
    load_run_code,
    read_snapshot,
    report_modified_files,
    require_trusted_snapshot,
    resolve_user_code,
)
from qfleet.system.code_snapshot import CodeSnapshot
from qfleet.system.console import print_notice
from qfleet.system.dependencies import CheckResult

BENCH_PARTS = ("learner", "actor", "replay", "run")


def load_config(*sources: Source | RunConfig, **settings: Any) -> RunConfig:
    """Return the validated config that `train` would run, with every default filled in.

    A source is a YAML file, a `"key=value"` string or a mapping, nested or dotted. Later sources override
    earlier ones, and keyword arguments override all of them. Raises ConfigError.
    """
    return compose_with_overrides(read_sources([*sources, settings]))


def train(
    *sources: Source | RunConfig,
    resume: bool = False,
    progress: bool = True,
    trust_code: bool = False,
    **settings: Any,
) -> Summary:
    """Train one run, and return its summary. Arguments are as for `load_config`.

    With `resume`, a run that exists in `out` is resumed; `trust_code` is as for the function `resume`.
    Raises ConfigError before anything starts, RunError if the run fails, and KeyboardInterrupt after Ctrl-C
    or SIGTERM has stopped it cleanly.
    """
    layers = read_sources([*sources, settings])
    config = compose_with_overrides(layers)
    if resume and not any("out" in layer for layer in layers):
        raise ConfigError("--resume needs out=RUN, the directory of the run to resume.")
    directory = RunDirectory(config.out)
    if resume and directory.find_run_file():
        if snapshot := read_snapshot(directory.storage):
            require_trusted_snapshot(snapshot, config.user_modules, trust_code)
            report_modified_files(snapshot)
        return _resume_run(*resolve_user_code(inherit_stored_defaults(config), snapshot), progress)
    directory.check_unused()
    return _launch_run(*resolve_user_code(config), progress, resume=False)


def resume(
    run: str | Path, *sources: Source, progress: bool = True, trust_code: bool = False, **settings: Any
) -> Summary:
    """Resume a run from its latest checkpoint. The result and the errors are as for `train`.

    Settings may change how the run is executed and where it stops, but not what it computes.
    `trust_code` consents to executing the code of a run that this user did not start on this machine.
    """
    directory = RunDirectory(run)
    if "out" in (changes := merge_sources([*sources, settings])):
        raise ConfigError(
            "A resume writes to the run's directory, so it takes no out=. To branch, copy the directory."
        )
    stored_config = load_stored_config(directory)
    config = apply_changes(stored_config, changes | {"out": directory.location})
    return _resume_run(
        *resolve_user_code(config, load_run_code(directory, stored_config, trust_code)), progress
    )


def _resume_run(config: RunConfig, code: CodeSnapshot, progress: bool) -> Summary:
    if not is_finished(config):
        return _launch_run(config, code, progress, resume=True)
    print_notice("The run has finished. To train longer, set a later stop_at.")
    return RunDirectory(config.out).read_summary()


def _launch_run(config: RunConfig, code: CodeSnapshot, progress: bool, resume: bool) -> Summary:
    from qfleet.cluster.plan import make_plan

    plan = make_plan(config, code)
    record_trust(code, config)

    from qfleet.cluster.driver import run_training
    from qfleet.progress import ProgressDisplay

    with closing(ProgressDisplay(config, progress)) as display:
        return run_training(plan, display, resume)


def sweep(
    file: str | Path,
    *sources: Source,
    index: int | None = None,
    progress: bool = True,
    trust_code: bool = False,
    **settings: Any,
) -> list[Summary]:
    """Train the unfinished runs of a sweep file, or only its run `index`, and return each run's status.

    A failed run has the status `failed` and does not stop the others. Errors are otherwise as for `train`.
    """
    from qfleet.sweeps.grid import read_sweep
    from qfleet.sweeps.launch import initialize_sweep_directory, run_sweep

    runs = (grid := read_sweep(file, [*sources, settings], trust_code)).runs
    if index is None:
        causes = run_sweep(grid, progress)  # Writing a failure to a run's summary can itself fail.
        failures = {out: {"status": "failed", "reason": cause} for out, cause in causes.items()}
        return [_get_run_status(name, run.out) | failures.get(run.out, {}) for name, run in runs.items()]
    if not 0 <= index < len(runs):
        raise ConfigError(f"--index should be from 0 to {len(runs) - 1}, for the {len(runs)} runs of {file}.")
    name, config = list(runs.items())[index]
    initialize_sweep_directory(grid)
    _resume_run(config, grid.code_snapshots[name], progress)
    return [_get_run_status(name, config.out)]


def forecast(file: str | Path, *sources: Source, trust_code: bool = False, **settings: Any) -> dict[str, Any]:
    """Validate every run of a sweep file, and estimate the cores, GPUs, memory and time that they need."""
    from qfleet.sweeps import allocation, estimate, grid, launch

    sweep_grid = grid.read_sweep(file, [*sources, settings], trust_code)
    specs = launch.load_env_specs(sweep_grid)
    return estimate.estimate_sweep(sweep_grid, specs, allocation.allocate_resources(sweep_grid, specs))


def _get_run_status(name: str, location: str) -> Summary:
    directory = RunDirectory(location)
    try:
        with raise_as_config_error():
            return {"name": name} | (
                directory.get_status() if directory.storage.exists(SUMMARY_FILE) else {"status": "queued"}
            )
    except ConfigError as error:
        return {"name": name, "status": "unreadable", "reason": str(error)}


def status(run: str | Path) -> Summary:
    """Return a run's summary with its `processes`, or for a directory of runs their summaries as `runs`."""
    from qfleet.runs.discovery import RUN_MARKER_FILES, list_runs

    storage = (directory := RunDirectory(run)).storage
    with raise_as_config_error():
        run_locations = (
            []
            if storage.exists(SUMMARY_FILE)
            else list(list_runs(storage, storage.find_files(RUN_MARKER_FILES)))
        )
    # A run that is starting may have written its summary since the first check.
    if not run_locations or directory.location in run_locations:
        return directory.get_status()
    names = [location.removeprefix(f"{directory.location}/") for location in run_locations]
    with ThreadPoolExecutor(16) as executor:
        return {"runs": list(executor.map(_get_run_status, names, run_locations))}


def catalogue() -> dict[str, Any]:
    """Return the algorithms and the environments that `qfleet list` prints."""
    families = {name: get_family(name) for name in FAMILIES}
    return {
        "algorithms": {name: algorithm.summary for name, algorithm in ALGORITHMS.items()},
        "environments": {
            name: {"summary": family.summary, "scenarios": list(family.scenarios), "pattern": family.pattern}
            for name, family in families.items()
        },
    }


def list_keys() -> dict[str, list[KeyDescription]]:
    """Return the descriptions of the keys of runs and of sweeps, which `qfleet list --keys` prints."""
    from qfleet.sweeps.config import SweepConfig

    return {"Runs": list(describe_keys(RunConfig)), "Sweeps": list(describe_keys(SweepConfig, "sweep."))}


def benchmark(
    *sources: Source, parts: Collection[str] | None = None, seconds: float = 5.0, **settings: Any
) -> Iterator[str]:
    """Return a lazy iterator over the lines of `qfleet bench`. Settings are as for `load_config`."""
    from qfleet.cluster.plan import make_plan

    selected_parts = [resolve_choice("part", part, BENCH_PARTS) for part in parts or BENCH_PARTS]
    if not 0 < seconds <= 3600:
        raise ConfigError(f"seconds should be above 0 and at most 3600, but is {seconds}.")
    with tempfile.TemporaryDirectory() as unused_directory:
        plan = make_plan(load_config("env=skirmish/protoss_5_vs_5", *sources, settings, out=unused_directory))

    from qfleet.bench.report import run_benchmarks

    return run_benchmarks(plan, selected_parts, seconds)


def doctor(env: str | None = None, *sources: Source, **settings: Any) -> list[CheckResult]:
    """Check the installation and, if `env` is given, that environment. Settings are as for `load_config`."""
    from qfleet import health_check

    return list(health_check.run_checks(load_config(*sources, **settings, env=env) if env else None))
