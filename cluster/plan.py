"""Validation and planning, which complete before a run starts a worker or writes a file."""

from dataclasses import dataclass

from qfleet.actors.scheduling import ActorAssignment
from qfleet.cluster.memory_budget import MemoryLimits, allocate_memory
from qfleet.cluster.resources import ResourceAllocation
from qfleet.cluster.runtime import Runtime, get_runtime
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError
from qfleet.core.specs import EnvSpec
from qfleet.envs.pools.base import Timeouts
from qfleet.formats.checkpoint_files import CHECKPOINT_DIRECTORY
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.formats.manifest import CheckpointState
from qfleet.formats.weights import Arrays
from qfleet.learner.device import Device, resolve_device
from qfleet.learner.training.scheduler import ScheduleConfig
from qfleet.replay_service.config import MAX_EPISODE_BYTES
from qfleet.system.code_snapshot import CodeSnapshot, create_snapshot
from qfleet.system.dependencies import check_package, raise_on_failed_checks
from qfleet.system.resources import get_available_memory
from qfleet.system.storage import open_storage


@dataclass(frozen=True)
class RunPlan:
    """A validated config with everything that is derived from it. Ray sends a copy to each worker."""

    config: RunConfig
    spec: EnvSpec
    memory_limits: MemoryLimits
    actor_assignments: list[ActorAssignment]
    warnings: list[str]
    code: CodeSnapshot
    """The user modules that the config names."""
    allocation: ResourceAllocation | None
    """None outside a sweep."""
    device: Device
    """`learner.device`, with `auto` resolved."""

    @property
    def runtime(self) -> Runtime:
        """The implementation of `config.runtime`."""
        return get_runtime(self.config)

    @property
    def episode_schema(self) -> EpisodeSchema:
        """The arrays of the run's episodes."""
        return EpisodeSchema(self.spec)


@dataclass(frozen=True)
class TrialSpec:
    """One run of a sweep. Its plan is made on the node where Tune schedules it."""

    config: RunConfig
    code: CodeSnapshot
    allocation: ResourceAllocation


@dataclass(frozen=True)
class ResumePoint:
    """The learner's initial state in one generation: a checkpoint, another run's weights, or neither."""

    generation: int = 1
    checkpoint: CheckpointState | None = None
    weights: Arrays | None = None
    """The weights that `start_from` names."""


def get_timeouts(config: RunConfig) -> Timeouts:
    """Return the environment's default timeouts, with the overrides in `config.actors` applied."""
    return config.actors.resolve_timeouts(config.env_config.family.default_timeouts)


def make_schedule(config: RunConfig) -> ScheduleConfig:
    """Return the settings of the update scheduler."""
    return ScheduleConfig(
        steps=config.steps,
        stop_at=config.last_step,
        capacity=config.replay.capacity,
        batch_size=config.learner.batch_size,
        episodes_per_update=config.learner.episodes_per_update,
        sync_episodes=config.learner.sync_episodes,
        td_lambda=config.learner.td_lambda,
        is_annealed=config.algorithm.is_annealed,
        epsilon_start=config.actors.epsilon_start,
        epsilon_finish=config.actors.epsilon_finish,
        epsilon_steps=config.actors.epsilon_steps,
        eval_interval=config.eval.interval,
        sync_updates=config.learner.sync_updates,
        counts_greedy_steps=config.algorithm.trains_on_greedy_episodes(config.learner),
    )


def load_env_spec(config: RunConfig) -> EnvSpec:
    """Return the environment's spec, after validating `config` against it. This may start a simulator."""
    spec = config.env_config.family.load_spec(config.env_config, get_timeouts(config))
    validate_config_for_spec(config, spec)
    return spec


def validate_config_for_spec(config: RunConfig, spec: EnvSpec) -> None:
    """Raise ConfigError if `config` is incompatible with the environment that `spec` describes."""
    if (max_record_bytes := EpisodeSchema(spec).max_record_bytes) > MAX_EPISODE_BYTES:
        raise ConfigError(
            f"An episode of {config.env} can take {max_record_bytes / 1e6:,.0f} MB in its "
            f"{spec.episode_limit} steps, and the limit is {MAX_EPISODE_BYTES / 1e6:.0f} MB. "
            "Lower env_args.episode_limit or reduce the observation size."
        )
    if (config.learner.start_action or 0) >= spec.n_actions:
        raise ConfigError(
            f"learner.start_action={config.learner.start_action} is not an action of {config.env}: "
            f"expected 0 to {spec.n_actions - 1}."
        )
    if config.learner.agent == "entity" and not spec.entities:
        raise ConfigError(f"learner.agent=entity needs `entities` in the spec, and {config.env} has none.")
    if config.learner.custom_components:
        _validate_custom_components(config, spec)


def _validate_custom_components(config: RunConfig, spec: EnvSpec) -> None:
    from qfleet.learner.dry_run import find_trainable_target_parameters, validate_components

    names = find_trainable_target_parameters(validate_components(spec, config.algorithm, config.learner))
    # A run that an earlier release started with such a target resumes, with those parameters constant.
    if names and not (config.out and open_storage(config.out).list_files(CHECKPOINT_DIRECTORY)):
        raise ConfigError(
            f"learner.target={config.learner.target} has trainable parameters ({', '.join(names)}), but "
            "targets are computed without gradients, so they would never train. Put a trainable network "
            "in learner.loss or learner.mixer. For a constant, use a buffer or requires_grad_(False)."
        )


def uses_gpu(config: RunConfig) -> bool:
    """Return whether the learner uses a GPU here. Raise ConfigError if it should use one and cannot."""
    return resolve_device(config.learner.device) == "cuda"


def check_dependencies(config: RunConfig) -> list[str]:
    """Check the simulator and the optional packages. Return warnings, or raise ConfigError on a failure."""
    wandb_checks = [check_package("wandb", "make wandb")] if config.wandb.project else []
    return raise_on_failed_checks([*config.env_config.check_installation(), *wandb_checks])


def make_plan(
    config: RunConfig, code: CodeSnapshot | None = None, allocation: ResourceAllocation | None = None
) -> RunPlan:
    """Validate `config` for this machine and return its plan. A sweep passes `code` and `allocation`.

    Raise ConfigError if the run cannot work here, and RunError if its environment cannot be created.
    """
    warnings = check_dependencies(config)
    code = code or create_snapshot(config.user_modules)
    with code.activate():
        spec = load_env_spec(config)
    if allocation:  # Only the learner's process sees the allocated GPU, so it checks that the GPU is usable.
        device: Device = "cuda" if allocation.gpus or config.learner.device == "cuda" else "cpu"
    else:
        device = resolve_device(config.learner.device, warnings.append)
    memory_bytes = allocation.memory_bytes if allocation else get_available_memory()
    memory_limits = allocate_memory(config, spec, memory_bytes, device == "cuda")
    runtime = get_runtime(config)
    warnings += runtime.validate_config(config)
    return RunPlan(
        config, spec, memory_limits, runtime.assign_actors(config), warnings, code, allocation, device
    )
