"""The `smax/*` environment family."""

from typing import Any

from qfleet.core.settings import PositiveNumber, Settings
from qfleet.core.specs import Block, Entities, EnvSpec
from qfleet.envs.family import EnvArgs, InProcessFamily
from qfleet.envs.interface import VectorEnvironment
from qfleet.system.dependencies import CheckResult, check_package, get_package_versions

TEAM_SIZES = {
    "3m": (3, 3),
    "8m": (8, 8),
    "25m": (25, 25),
    "2s3z": (5, 5),
    "3s5z": (8, 8),
    "5m_vs_6m": (5, 6),
    "10m_vs_11m": (10, 11),
    "27m_vs_30m": (27, 30),
    "3s5z_vs_3s6z": (8, 9),
    "3s_vs_5z": (3, 5),
    "6h_vs_8z": (6, 8),
    "smacv2_5_units": (5, 5),
    "smacv2_10_units": (10, 10),
    "smacv2_20_units": (20, 20),
}
"""The numbers of allies and of enemies on each map."""


class SmaxArgs(Settings):
    """The `env_args` of `smax/*`."""

    reward_scale: PositiveNumber = 10.0
    """Factor on SMAX's rewards, which sum to 2 in a won episode."""


class SmaxFamily(InProcessFamily):
    """The maps of SMAX, simulated on the CPU in the actor's process."""

    summary = "JaxMARL's SMAX against its heuristic enemy: a StarCraft-like benchmark without StarCraft II"
    scenarios = tuple(TEAM_SIZES)
    typical_length_fraction = 0.6
    step_cpu_s = 1e-4

    def resolve_args(self, scenario: str, args: EnvArgs) -> dict[str, Any]:
        """Return `args` validated as `SmaxArgs`, with defaults."""
        return SmaxArgs.parse(args, "env_args.").model_dump()

    def check_installation(self, scenario: str | None) -> list[CheckResult]:
        """Check that jaxmarl is installed."""
        return [check_package("jaxmarl", "make smax")]

    def get_versions(self) -> dict[str, str]:
        """Return the versions of jaxmarl and jax."""
        return get_package_versions("jaxmarl", "jax")

    def get_spec(self, scenario: str, args: EnvArgs) -> EnvSpec:
        """Return the spec of `scenario`, without importing JAX."""
        n_allies, n_enemies = TEAM_SIZES[scenario]
        return EnvSpec(
            n_agents=n_allies,
            n_actions=5 + n_enemies,
            obs_size=13 * (n_allies - 1 + n_enemies) + 10,
            state_size=12 * (n_allies + n_enemies),
            episode_limit=101,  # SMAX tests its limit of 100 before it increments the step counter.
            entities=Entities(
                Block(13 * (n_allies - 1), n_enemies, 13, first_action=5), Block(0, n_allies - 1, 13)
            ),
        )

    def make_env(self, scenario: str, args: EnvArgs, size: int) -> VectorEnvironment:
        """Return a vector environment of `size` battles of `scenario`."""
        from qfleet.envs.smax.env import SmaxEnv

        reward_scale = SmaxArgs.parse(args, "env_args.").reward_scale
        return SmaxEnv(scenario, self.get_spec(scenario, args), size, reward_scale)
