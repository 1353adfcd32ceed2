"""The `skirmish/*` environment family."""

from typing import Annotated, Any

from pydantic import Field

from qfleet.core.settings import Number, Settings
from qfleet.core.specs import EnvSpec
from qfleet.envs.family import EnvArgs, InProcessFamily
from qfleet.envs.interface import VectorEnvironment
from qfleet.envs.skirmish.scenarios import QUICKSTART, get_scenario
from qfleet.envs.smac_scenarios import SCENARIO_PATTERN, SCENARIOS, parse_scenario
from qfleet.system.dependencies import get_package_versions


class SkirmishArgs(Settings):
    """The `env_args` of `skirmish/*`."""

    step_delay: Annotated[Number, Field(ge=0)] = 0.0
    """Seconds that each step waits, to emulate a slow simulator."""


class SkirmishFamily(InProcessFamily):
    """The built-in battle simulator, with `quickstart` and the scenarios of SMACv2."""

    summary = "Built-in proxy benchmark for SMACv2: the same layouts, but not StarCraft II's win rates"
    scenarios = (QUICKSTART, *SCENARIOS)
    pattern = SCENARIO_PATTERN
    typical_length_fraction = 0.35

    def resolve_scenario(self, scenario: str) -> str:
        """Return the canonical spelling of `quickstart` or of a `RACE_N_vs_M` scenario."""
        if scenario.lower() == QUICKSTART:
            return QUICKSTART
        return parse_scenario(scenario, [QUICKSTART]).name

    def resolve_args(self, scenario: str, args: EnvArgs) -> dict[str, Any]:
        """Return `args` validated as `SkirmishArgs`, with defaults."""
        return SkirmishArgs.parse(args, "env_args.").model_dump()

    def get_versions(self) -> dict[str, str]:
        """Return the version of numba, which compiles the simulator."""
        return get_package_versions("numba")

    def get_spec(self, scenario: str, args: EnvArgs) -> EnvSpec:
        """Return the spec of `scenario`."""
        return get_scenario(scenario).spec

    def make_env(self, scenario: str, args: EnvArgs, size: int) -> VectorEnvironment:
        """Return a vector environment of `size` battles of `scenario`."""
        from qfleet.envs.skirmish.env import SkirmishEnv

        return SkirmishEnv(get_scenario(scenario), size)

    def get_step_delay_s(self, args: EnvArgs) -> float:
        """Return `env_args.step_delay`."""
        return SkirmishArgs.parse(args, "env_args.").step_delay
