"""The `grf/*` environment family."""

import importlib.util
import pkgutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from qfleet.core.settings import resolve_choice
from qfleet.core.specs import EnvSpec
from qfleet.envs.family import EnvArgs, SubprocessFamily
from qfleet.envs.grf.args import FootballArgs, make_football_spec
from qfleet.envs.interface import Environment
from qfleet.system.dependencies import CheckResult, check_package, format_install_hint, get_package_versions

INSTALL_COMMAND = "make grf"
PAPER_AGENT_COUNTS = {
    "academy_3_vs_1_with_keeper": 3,
    "academy_run_pass_and_shoot_with_keeper": 2,
    "academy_counterattack_easy": 4,
    "academy_counterattack_hard": 4,
    "academy_corner": 10,
}
"""The number of agents in each scenario of the AEQMIX paper."""


class FootballFamily(SubprocessFamily):
    """Google Research Football, with any scenario that the installed package contains."""

    summary = "Google Research Football, configured as in pymarl2; the win rate is the goal rate"
    scenarios = tuple(PAPER_AGENT_COUNTS)
    pattern = "SCENARIO"
    step_cpu_s = 3e-3

    def get_static_spec(self, scenario: str, args: EnvArgs) -> EnvSpec:
        """Return the spec without loading the engine, assuming 10 agents if their number is unknown."""
        return make_football_spec(args["agents"] or 10, args["episode_limit"])

    def resolve_scenario(self, scenario: str) -> str:
        """Return the canonical spelling of `scenario`, which must be in PAPER_AGENT_COUNTS or installed."""
        installed = _list_installed_scenarios()
        if scenario and not installed and scenario.lower() not in self.scenarios:
            return scenario  # It cannot be validated. `check_installation` reports the missing engine.
        return resolve_choice("scenario", scenario, [*self.scenarios, *installed])

    def resolve_args(self, scenario: str, args: EnvArgs) -> dict[str, Any]:
        """Return the validated `args`, with the default of `agents` taken from PAPER_AGENT_COUNTS."""
        parsed_args = FootballArgs.parse(args, "env_args.")
        return parsed_args.model_dump() | {"agents": parsed_args.agents or PAPER_AGENT_COUNTS.get(scenario)}

    def check_installation(self, scenario: str | None) -> list[CheckResult]:
        """Check that gfootball is installed and, if so, that its engine loads."""
        package_result = check_package("gfootball", INSTALL_COMMAND)
        return [package_result, _check_engine()] if package_result.status == "ok" else [package_result]

    def get_versions(self) -> dict[str, str]:
        """Return the version of gfootball."""
        return get_package_versions("gfootball")

    def make_env(self, scenario: str, args: EnvArgs) -> Environment:
        """Return an adapter for `scenario`. The engine starts at its first reset."""
        from qfleet.envs.grf.env import FootballEnvAdapter

        return FootballEnvAdapter(scenario, **self.resolve_args(scenario, args))


def _list_installed_scenarios() -> list[str]:
    """Return the module names in `gfootball.scenarios`, without loading the engine."""
    spec = importlib.util.find_spec("gfootball")
    if spec is None or spec.origin is None:
        return []
    directory = Path(spec.origin).parent / "scenarios"
    return [module.name for module in pkgutil.iter_modules([str(directory)]) if not module.ispkg]


def _check_engine() -> CheckResult:
    """Import the engine in a subprocess, because a build for another Python version can crash on import."""
    process = subprocess.run([sys.executable, "-c", "import gfootball.env"], capture_output=True, text=True)
    if process.returncode == 0:
        return CheckResult("football engine", "ok", "loads")
    stderr_lines = process.stderr.strip().splitlines() if process.returncode > 0 else []
    cause = stderr_lines[-1] if stderr_lines else f"exit code {process.returncode}"
    detail = f"Importing gfootball.env failed ({cause}). {format_install_hint(INSTALL_COMMAND)}"
    return CheckResult("football engine", "failed", detail)
