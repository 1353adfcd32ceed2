"""The table of environment families, and the resolution of the `env` and `env_args` keys."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from qfleet.core.errors import ConfigError
from qfleet.core.settings import format_suggestion, resolve_choice
from qfleet.envs.family import EnvArgs, EnvFamily, SubprocessFamily
from qfleet.envs.interface import EnvDescriptor, Environment
from qfleet.system.dependencies import CheckResult

FAMILIES: Mapping[str, str] = {
    "skirmish": "skirmish.family:SkirmishFamily",
    "smax": "smax.family:SmaxFamily",
    "grf": "grf.family:FootballFamily",
    "smacv2": "starcraft.family:SmacV2Family",
    "smac": "starcraft.family:SmacFamily",
    "matrix": "matrix.family:MatrixFamily",
    "predator_prey": "predator_prey.family:PredatorPreyFamily",
    "pettingzoo": "adapters.family:PettingZooFamily",
    "rllib": "adapters.family:RllibFamily",
    "python": "adapters.family:PythonFamily",
}
"""The import path of each family's class, relative to `qfleet.envs`."""

CUSTOM_FAMILIES = tuple(name for name, path in FAMILIES.items() if path.startswith("adapters."))
"""The families whose scenarios and `env_args` are defined by user code."""


def get_family(name: str) -> EnvFamily:
    """Import and return the family `name`, a key of `FAMILIES`."""
    family_class: type[EnvFamily] = pkgutil.resolve_name(f"qfleet.envs.{FAMILIES[name]}")
    return family_class()


def list_env_names() -> list[str]:
    """Return `FAMILY/SCENARIO` for every scenario that a family lists."""
    return [f"{name}/{scenario}" for name in FAMILIES for scenario in get_family(name).scenarios]


@dataclass(frozen=True)
class EnvConfig(EnvDescriptor):
    """An `EnvDescriptor` with access to its registered family."""

    @property
    def family(self) -> EnvFamily:
        """The family that `family_name` names."""
        return get_family(self.family_name)

    def check_installation(self) -> list[CheckResult]:
        """Check that the simulator and the scenario are installed."""
        return self.family.check_installation(self.scenario)


def make_worker_env(descriptor: EnvDescriptor) -> Environment:
    """Construct the environment of a worker process. Only a `SubprocessFamily` starts such a process."""
    family = cast(SubprocessFamily, get_family(descriptor.family_name))
    return family.make_env(descriptor.scenario, descriptor.args)


def resolve_env(env: str, args: EnvArgs) -> EnvConfig:
    """Validate the `env` and `env_args` that a user wrote, and return them in canonical form."""
    prefix, separator, scenario = env.strip().partition("/")
    if not separator:
        raise ConfigError(
            f"env must have the form FAMILY/SCENARIO, not '{env}'. {format_suggestion(env, list_env_names())}"
        )
    family_name = resolve_choice("environment family", prefix, FAMILIES)
    family = get_family(family_name)
    scenario = family.resolve_scenario(scenario)
    return EnvConfig(family_name, scenario, family.resolve_args(scenario, args))
