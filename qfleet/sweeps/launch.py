"""Validation of a sweep against its directory and this machine, and execution of its unfinished runs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from qfleet.cluster.memory_budget import allocate_memory
from qfleet.cluster.plan import TrialSpec, check_dependencies, get_timeouts, validate_config_for_spec
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError, raise_as_config_error
from qfleet.core.specs import EnvSpec
from qfleet.runs.code_trust import record_trust
from qfleet.runs.directory import RunDirectory
from qfleet.runs.discovery import write_sweep_index
from qfleet.runs.lease import Lease
from qfleet.runs.stored_config import is_finished
from qfleet.sweeps.allocation import allocate_resources
from qfleet.sweeps.grid import MAX_READER_THREADS, Sweep
from qfleet.sweeps.snapshots import store_snapshots
from qfleet.system.code_snapshot import CodeSnapshot
from qfleet.system.console import print_notice
from qfleet.system.signals import StopSignal


def load_env_specs(sweep: Sweep) -> dict[str, EnvSpec]:
    """Return each run's environment spec by run name, after validating the run's config against it.

    Only custom environments are instantiated. The built-in ones have static specs, which need no simulator.
    """
    specs_by_env, validated_keys, specs = dict[str, EnvSpec](), set[str](), {}
    for name, config in sweep.runs.items():
        with sweep.code_snapshots[name].activate():
            env_config = config.env_config
            if (env_key := repr(env_config)) not in specs_by_env:
                family = env_config.family
                static_spec = family.get_static_spec(env_config.scenario, env_config.args)
                specs_by_env[env_key] = static_spec or family.load_spec(env_config, get_timeouts(config))
            if (validation_key := repr([env_key, config.algo, config.learner])) not in validated_keys:
                validate_config_for_spec(config, specs_by_env[env_key])
                validated_keys.add(validation_key)
        specs[name] = specs_by_env[env_key]
    return specs


def initialize_sweep_directory(sweep: Sweep) -> None:
    """Write the sweep's index and code snapshots, and record that this user trusts their code."""
    directory = RunDirectory(sweep.location)
    if run_file := directory.find_run_file():
        raise ConfigError(
            f"{sweep.location} contains a run ({run_file}). Choose another sweep directory with out=."
        )
    with raise_as_config_error():
        store_snapshots(
            directory.storage, ((run, sweep.code_snapshots[name]) for name, run in sweep.runs.items())
        )
        write_sweep_index(directory.storage, sweep.runs)
    record_trust(CodeSnapshot(), *sweep.runs.values())
    for code in {id(code): code for code in sweep.code_snapshots.values() if code.modules}.values():
        record_trust(code)


def _is_finished(config: RunConfig) -> bool:
    try:
        return is_finished(config)
    except ConfigError as error:
        raise ConfigError(f"{config.out}: {error} Or choose another sweep directory with out=.") from None


def _plan_trials(sweep: Sweep) -> tuple[list[TrialSpec], int]:
    """Return a trial for each run, and the concurrency limit. Raise ConfigError if a run cannot work."""
    for config in {(run.env, run.wandb): run for run in sweep.runs.values()}.values():
        check_dependencies(config)
    specs = load_env_specs(sweep)
    sweep_allocation, trial_specs = allocate_resources(sweep, specs), []
    for name, config in sweep.runs.items():
        allocation = sweep_allocation.runs[name]
        # Raise ConfigError now if the run does not fit in memory. Its trial computes the limits again.
        allocate_memory(config, specs[name], allocation.memory_bytes, bool(allocation.gpus))
        trial_specs.append(TrialSpec(config, sweep.code_snapshots[name], allocation))
    return trial_specs, sweep_allocation.max_concurrent


def run_sweep(sweep: Sweep, show_progress: bool) -> dict[str, str]:
    """Train the unfinished runs, and return the cause of each failure by the run's `out`.

    Raise ConfigError before any run starts, and KeyboardInterrupt once a signal has stopped all runs.
    """
    from qfleet.sweeps.progress import SweepProgress

    with ThreadPoolExecutor(MAX_READER_THREADS) as readers:
        finished_by_name = dict(zip(sweep.runs, readers.map(_is_finished, sweep.runs.values()), strict=True))
    unfinished_runs = {name: run for name, run in sweep.runs.items() if not finished_by_name[name]}
    if not unfinished_runs:
        initialize_sweep_directory(sweep)
        return {}
    trial_specs, max_concurrent = _plan_trials(replace(sweep, runs=unfinished_runs))
    finished_count, stop = len(sweep.runs) - len(unfinished_runs), StopSignal(max_wall_s=None)
    with raise_as_config_error():
        lease = Lease(RunDirectory(sweep.location).storage, print_notice)
    with (
        closing(lease),
        closing(SweepProgress(sweep.location, trial_specs, finished_count, show_progress)) as progress,
    ):
        from qfleet.cluster.ray_runtime.tuner import run_trials

        initialize_sweep_directory(sweep)
        if show_progress:
            print_notice(f"{sweep.location}: {len(trial_specs)} runs remaining, {max_concurrent} at a time")
        run_trials(trial_specs, max_concurrent, sweep.config.retries, progress, stop)
    if stop.requested_by:
        print_notice(f"Stopped by {stop.requested_by}. The same command resumes from the checkpoints.")
        raise KeyboardInterrupt
    return progress.failures
