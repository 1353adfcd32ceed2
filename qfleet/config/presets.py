"""The defaults that `env`, `algo` and `preset` select together.

Each environment has a `Preset`. The algorithm's `AlgorithmSpec` then overrides some of its keys, and so
does `preset=classic`. SMAC, SMACV2 and FOOTBALL are the columns of the AEQMIX paper's Table 2.
"""

from dataclasses import dataclass, field, replace

from qfleet.config.parsing import FlatConfig
from qfleet.core.errors import ConfigError
from qfleet.envs.matrix.family import get_payoff
from qfleet.envs.registry import EnvConfig
from qfleet.learner.registry import AlgorithmSpec, get_classic_overrides


@dataclass(frozen=True)
class Preset:
    """The default settings of a group of environments."""

    episodes_per_update: int
    fixed_lambda: float
    """`learner.td_lambda` of an algorithm that does not anneal λ."""
    lambda_star: float
    """`learner.td_lambda` of an algorithm that anneals λ."""
    ensemble_size: int = 8
    """`learner.ensemble` of an algorithm that has an ensemble."""
    steps: int = 10_050_000
    epsilon_steps: int = 100_000
    overrides: FlatConfig = field(default_factory=dict)
    """The other keys that differ from their field defaults."""


SMAC = Preset(episodes_per_update=8, fixed_lambda=0.6, lambda_star=0.0)
SMACV2 = Preset(episodes_per_update=4, fixed_lambda=0.4, lambda_star=0.0)
FOOTBALL = Preset(
    episodes_per_update=32,
    fixed_lambda=0.8,
    lambda_star=0.8,
    ensemble_size=2,
    overrides={"replay.capacity": 2000, "learner.lr": 5e-4, "learner.gamma": 0.999, "learner.hidden": 256},
)
# The *_HARD presets have the paper's larger `lambda_star`, for tasks that do not converge within `steps`.
SMAC_HARD = replace(SMAC, lambda_star=0.4)
SMACV2_HARD = replace(SMACV2, lambda_star=0.2)

CUSTOM_ENV = replace(
    SMAC_HARD,
    episodes_per_update=2,
    steps=1_000_000,
    epsilon_steps=50_000,
    overrides={"learner.batch_size": 32},
)
QUICK_START = replace(CUSTOM_ENV, episodes_per_update=8, steps=150_000, epsilon_steps=30_000)
PREDATOR_PREY = replace(
    CUSTOM_ENV,
    episodes_per_update=1,
    steps=500_000,
    overrides={
        "learner.batch_size": 8,
        "learner.sync_episodes": 25,
        "replay.capacity": 1000,
        "eval.interval": 25_000,
        "eval.episodes": 16,
    },
)
SMALL_PREDATOR_PREY = replace(
    CUSTOM_ENV,
    episodes_per_update=8,
    steps=400_000,
    overrides={"learner.batch_size": 32, "replay.capacity": 1000, "actors.epsilon_finish": 0.1},
)


def _make_matrix_preset(env_config: EnvConfig) -> Preset:
    """Return a preset whose `steps` grow with the number of joint actions, since each must be explored."""
    steps = max(6000, 200 * get_payoff(env_config.scenario, env_config.args).size)
    overrides = {
        "learner.batch_size": 32,
        "learner.qplex.heads": 10,
        "learner.qplex.layers": 2,
        "learner.gvr.replay_weight": 1.0,
        "replay.capacity": 1000,
        "actors.epsilon_finish": 0.2,
        "eval.interval": steps // 10,
        "eval.episodes": 1,
        "log_interval": steps // 50,
    }
    return replace(SMAC_HARD, steps=steps, epsilon_steps=steps // 2, overrides=overrides)


def get_env_preset(env_config: EnvConfig) -> Preset:
    """Return the preset of the environment `env_config`."""
    scenario = env_config.scenario
    match env_config.family_name:
        case "skirmish" if scenario == "quickstart":
            return QUICK_START
        case "skirmish" | "smacv2":
            return SMACV2_HARD if int(scenario.split("_")[1]) >= 20 else SMACV2
        case "smac":
            return SMAC_HARD if scenario in ("3s5z_vs_3s6z", "corridor") else SMAC
        case "smax":
            return SMACV2_HARD if scenario.startswith("smacv2_") else SMAC_HARD
        case "grf":
            return FOOTBALL
        case "matrix":
            return _make_matrix_preset(env_config)
        case "predator_prey":
            return SMALL_PREDATOR_PREY if scenario == "small" else PREDATOR_PREY
        case _:
            return CUSTOM_ENV


def get_default_env_args(env_config: EnvConfig, algorithm: AlgorithmSpec, seed: int) -> FlatConfig:
    """Return the default `env_args` that depend on `algorithm` or on the run's `seed`."""
    if env_config.name == "matrix/random":
        return {"seed": seed}
    return algorithm.get_default_env_args(env_config.family_name)


def get_defaults(env_config: EnvConfig, algorithm: AlgorithmSpec, preset: str) -> FlatConfig:
    """Return the default settings. Raise ConfigError if `algorithm` does not support `preset=classic`."""
    if preset == "classic" and preset not in algorithm.presets:
        raise ConfigError(
            "preset=classic is for value-based methods. "
            f"This algorithm supports preset={' or '.join(algorithm.presets)}."
        )
    env_preset = get_env_preset(env_config)
    defaults = {
        "steps": env_preset.steps,
        "learner.episodes_per_update": env_preset.episodes_per_update,
        "learner.td_lambda": env_preset.lambda_star if algorithm.is_annealed else env_preset.fixed_lambda,
        "learner.ensemble": env_preset.ensemble_size if algorithm.is_ensembled else 1,
        "actors.envs": env_config.family.default_env_count,
        "actors.epsilon_steps": env_preset.epsilon_steps,
        **env_preset.overrides,
    }
    defaults |= algorithm.get_preset_overrides(env_config.name, defaults)
    return defaults | get_classic_overrides(defaults) if preset == "classic" else defaults
