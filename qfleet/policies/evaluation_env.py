"""The environment in which a trained policy is evaluated: the run's environment with the user's overrides."""

from collections.abc import Iterable
from dataclasses import dataclass

from qfleet.cluster.plan import load_env_spec
from qfleet.config.compose import compose_config
from qfleet.config.parsing import Source, merge_sources
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError
from qfleet.core.specs import EnvSpec
from qfleet.policies.loading import TrainedRun
from qfleet.system.dependencies import raise_on_failed_checks

_OVERRIDABLE_KEYS = (
    "env",
    "actors.envs",
    *(f"actors.{name}_deadline_s" for name in ("start", "reset", "step")),
)
_POLICY_SPEC_FIELDS = "n_agents", "n_actions", "obs_size"
"""The sizes that a policy depends on. `state_size` and `episode_limit` may differ from the run's."""


@dataclass(frozen=True)
class EvaluationEnv:
    """A config whose environment is installed and compatible with the policy, and that environment's spec."""

    config: RunConfig
    spec: EnvSpec


def apply_overrides(run: TrainedRun, sources: Iterable[Source]) -> RunConfig:
    """Return the run's config with `sources` applied. A different `env` discards the run's `env_args`."""
    overrides, run_values = merge_sources(sources), run.config.model_dump()
    for key in overrides:
        if key not in _OVERRIDABLE_KEYS and key.partition(".")[0] != "env_args":
            raise ConfigError(
                "Only env, env_args.*, actors.envs and actors.*_deadline_s can be set for a trained policy, "
                f"not '{key}'. The seed, weights and episode count are options, as in --seed 1."
            )
    if str(overrides.get("env", run.config.env)).strip().lower() != run.config.env.lower():
        del run_values["env_args"]
    return compose_config([run_values, overrides])


def is_training_env(run: TrainedRun, config: RunConfig) -> bool:
    """Return whether `config` has the run's environment, ignoring `step_delay`, which changes no episode."""
    ignored_args = {"step_delay": 0}
    return (
        config.env == run.config.env and config.env_args | ignored_args == run.config.env_args | ignored_args
    )


def resolve_evaluation_env(run: TrainedRun, config: RunConfig) -> EvaluationEnv:
    """Load the spec of `config.env`. Raises ConfigError if it is not installed or does not fit the policy."""
    raise_on_failed_checks(config.env_config.check_installation())
    spec = load_env_spec(config)
    mismatches = [
        f"{name}={getattr(spec, name)}, expected {getattr(run.spec, name)}"
        for name in _POLICY_SPEC_FIELDS
        if getattr(spec, name) != getattr(run.spec, name)
    ]
    if mismatches:
        raise ConfigError(
            f"The policy was trained with different sizes. With these settings, {config.env} has "
            f"{'; '.join(mismatches)}."
        )
    if config.learner.agent == "entity" and spec.entities != run.spec.entities:
        raise ConfigError(f"The policy was trained with a different entity layout than {config.env} has.")
    return EvaluationEnv(config, spec)
