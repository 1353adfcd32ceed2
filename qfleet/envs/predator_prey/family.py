"""The `predator_prey/*` environment family."""

from typing import Any

from qfleet.core.specs import EnvSpec
from qfleet.envs.family import EnvArgs, InProcessFamily
from qfleet.envs.interface import VectorEnvironment
from qfleet.envs.predator_prey.args import PredatorPreyArgs
from qfleet.system.dependencies import get_package_versions

_SCENARIO_DEFAULTS: dict[str, EnvArgs] = {
    "easy": {"punishment": 0},
    "hard": {},
    "small": {"size": 6, "predators": 4, "prey": 4, "episode_limit": 24, "limit_is_terminal": True},
}


class PredatorPreyFamily(InProcessFamily):
    """Predator-prey. A scenario is a set of defaults for `PredatorPreyArgs`."""

    summary = "Predator-prey on a grid, with a penalty for a catch that only one predator attempts"
    scenarios = tuple(_SCENARIO_DEFAULTS)

    def resolve_args(self, scenario: str, args: EnvArgs) -> dict[str, Any]:
        """Return the validated `args`, with the defaults of `scenario` for missing keys."""
        return PredatorPreyArgs.parse({**_SCENARIO_DEFAULTS[scenario], **args}, "env_args.").model_dump()

    def get_versions(self) -> dict[str, str]:
        """Return the version of numba, which compiles the simulator."""
        return get_package_versions("numba")

    def get_spec(self, scenario: str, args: EnvArgs) -> EnvSpec:
        """Return the spec for the resolved `args`."""
        return PredatorPreyArgs.parse(args).spec

    def make_env(self, scenario: str, args: EnvArgs, size: int) -> VectorEnvironment:
        """Return a vector environment of `size` grids with the resolved `args`."""
        from qfleet.envs.predator_prey.env import PredatorPreyEnv

        return PredatorPreyEnv(PredatorPreyArgs.parse(args), size)
