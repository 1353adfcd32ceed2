"""The `smacv2/*` and `smac/*` environment families."""

from abc import abstractmethod
from typing import Any, ClassVar

from qfleet.core.specs import EnvSpec
from qfleet.envs.family import EnvArgs, SubprocessFamily
from qfleet.envs.interface import Environment
from qfleet.envs.pools.base import Timeouts
from qfleet.envs.smac_scenarios import SCENARIO_PATTERN, SCENARIOS, parse_scenario
from qfleet.envs.starcraft import install, smac_maps
from qfleet.envs.starcraft.args import ClientArgs, SmacArgs, SmacV2Args
from qfleet.envs.starcraft.checks import check_client, check_game, get_game_version
from qfleet.system.dependencies import CheckResult, get_package_versions


class _StarCraftFamily(SubprocessFamily):
    """The timeouts, installation checks and versions that the two clients share."""

    # The client releases its port seconds before the game binds it, so launches are staggered.
    default_timeouts = Timeouts(start_s=180.0, reset_s=60.0, step_s=30.0, stagger_s=1.0)
    bytes_per_env = 700 * 10**6
    step_cpu_s = 0.02
    client_name: ClassVar[str]
    args_class: ClassVar[type[ClientArgs]]

    @abstractmethod
    def get_required_maps(self, scenario: str | None) -> tuple[str, ...]:
        """Return the names of the maps that `scenario` needs, or that any scenario needs if it is None."""

    def resolve_args(self, scenario: str, args: EnvArgs) -> dict[str, Any]:
        """Return `args` validated as `args_class`, with defaults."""
        return self.args_class.parse(args, "env_args.").model_dump()

    def check_installation(self, scenario: str | None) -> list[CheckResult]:
        """Check the client, the game and the maps that `scenario` needs."""
        return [check_client(self.client_name), *check_game(self.get_required_maps(scenario))]

    def get_versions(self) -> dict[str, str]:
        """Return the versions of the client (with its commit), its protocol packages and the game."""
        versions = get_package_versions(self.client_name, "pysc2", "s2clientprotocol")
        if commit := install.get_client_commit(self.client_name):
            versions[self.client_name] += f" ({commit})"
        if install.find_game_executable():
            versions["starcraft2"] = get_game_version()
        return versions


class SmacV2Family(_StarCraftFamily):
    """The scenarios of SMACv2, and any other `RACE_N_vs_M`."""

    summary = "SMACv2: StarCraft II battles with random teams and start positions"
    scenarios = SCENARIOS
    pattern = SCENARIO_PATTERN
    typical_length_fraction = 0.35
    client_name = "smacv2"
    args_class = SmacV2Args

    def resolve_scenario(self, scenario: str) -> str:
        """Return the canonical spelling of a `RACE_N_vs_M` scenario."""
        return parse_scenario(scenario).name

    def get_static_spec(self, scenario: str, args: EnvArgs) -> EnvSpec:
        """Return the spec of `scenario` under the benchmark's settings, without importing the client."""
        return parse_scenario(scenario).spec

    def get_required_maps(self, scenario: str | None) -> tuple[str, ...]:
        """Return the one map that all scenarios share."""
        return (install.SMACV2_MAP,)

    def make_env(self, scenario: str, args: EnvArgs) -> Environment:
        """Return an adapter for `scenario`. The game is launched at its first reset."""
        from qfleet.envs.starcraft.adapters import SmacV2Adapter

        return SmacV2Adapter(parse_scenario(scenario), SmacV2Args.parse(args, "env_args."))


class SmacFamily(_StarCraftFamily):
    """The maps of SMAC."""

    summary = "SMAC: StarCraft II battles on fixed maps"
    scenarios = install.SMAC_MAPS
    typical_length_fraction = 0.75
    client_name = "smac"
    args_class = SmacArgs

    def get_static_spec(self, scenario: str, args: EnvArgs) -> EnvSpec:
        """Return the spec of `scenario` under the benchmark's settings, without importing the client."""
        return smac_maps.get_map_spec(scenario)

    def get_required_maps(self, scenario: str | None) -> tuple[str, ...]:
        """Return the map `scenario`, or all maps if it is None."""
        return self.scenarios if scenario is None else (scenario,)

    def make_env(self, scenario: str, args: EnvArgs) -> Environment:
        """Return an adapter for `scenario`. The game is launched at its first reset."""
        from qfleet.envs.starcraft.adapters import SmacAdapter

        return SmacAdapter(scenario, SmacArgs.parse(args, "env_args."))
