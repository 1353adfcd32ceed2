"""The `matrix/*` environment family."""

from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, JsonValue, model_validator

from qfleet.core.errors import ConfigError
from qfleet.core.settings import Count, PositiveCount, PositiveNumber, Settings
from qfleet.core.specs import EnvSpec
from qfleet.envs.family import EnvArgs, InProcessFamily
from qfleet.envs.interface import VectorEnvironment
from qfleet.envs.matrix.env import MatrixGameEnv, make_game_spec

MAX_JOINT_ACTIONS = 2**16
MAX_PAYOFF = 1e9
_FIXED_PAYOFFS = {
    "3x3": [[8, -12, -12], [-12, 0, 0], [-12, 0, 6]],
    "3x3_zero": [[8, -12, -12], [-12, 0, 0], [-12, 0, 0]],
}
_PAYOFF_EXAMPLE = "for example env_args.payoff='[[8, -12], [-12, 0]]'"


class RandomGameArgs(Settings):
    """The `env_args` of `matrix/random`."""

    agents: Annotated[PositiveCount, Field(le=16)] = 3
    """Number of agents."""
    actions: Annotated[Count, Field(ge=2, le=MAX_JOINT_ACTIONS)] = 3
    """Number of actions of each agent."""
    gain: Annotated[PositiveNumber, Field(le=1e6)] = 0.3
    """Relative gain of the optimal joint action, which pays 6·(1 + gain). The second best pays 6."""
    seed: Count = 0
    """Seed of the other payoffs, which are uniform in [-20, 6)."""

    @model_validator(mode="after")
    def _validate_joint_action_count(self) -> Self:
        if self.actions**self.agents > MAX_JOINT_ACTIONS:
            raise ValueError(
                f"A matrix game has at most {MAX_JOINT_ACTIONS:,} joint actions, but env_args.actions="
                f"{self.actions} and env_args.agents={self.agents} give {self.actions}^{self.agents}."
            )
        return self


class CustomGameArgs(Settings):
    """The `env_args` of `matrix/custom`."""

    payoff: JsonValue = None
    """Payoff of each joint action, as a nested list with one level per agent."""


def _parse_payoff(payoff: object) -> NDArray[np.float64]:
    """Return `env_args.payoff` as an array, or raise ConfigError if it is not a valid payoff."""
    if not isinstance(payoff, list) or not payoff:
        raise ConfigError(
            f"env_args.payoff must be a nested list with one level per agent, {_PAYOFF_EXAMPLE}."
        )
    entries = np.array(payoff, object)
    if not entries.size or any(isinstance(entry, list) for entry in entries.flat):
        raise ConfigError(
            f"The lists at each level of env_args.payoff must have one nonzero length, {_PAYOFF_EXAMPLE}."
        )
    if entries.size > MAX_JOINT_ACTIONS:
        raise ConfigError(
            f"A matrix game has at most {MAX_JOINT_ACTIONS:,} joint actions, but env_args.payoff has "
            f"{entries.size:,}."
        )
    for index, entry in np.ndenumerate(entries):
        if isinstance(entry, bool) or not isinstance(entry, int | float) or not abs(entry) <= MAX_PAYOFF:
            raise ConfigError(
                f"env_args.payoff contains {entry!r} at {list(index)}. Expected a number within "
                f"±{MAX_PAYOFF:g}."
            )
    return entries.astype(np.float64)


def get_payoff(scenario: str, args: EnvArgs) -> NDArray[np.float64]:
    """Return the payoff array of `scenario`, with one axis per agent."""
    if scenario == "custom":
        return _parse_payoff(args["payoff"])
    if scenario != "random":
        return np.array(_FIXED_PAYOFFS[scenario], np.float64)
    game_args = RandomGameArgs.parse(args, "env_args.")
    payoff = np.random.default_rng(game_args.seed).uniform(-20, 6, [game_args.actions] * game_args.agents)
    payoff.flat[[0, -1]] = 6 * (1 + game_args.gain), 6
    return payoff


class MatrixFamily(InProcessFamily):
    """Matrix games with a fixed, random or user-defined payoff."""

    summary = "One-step games that show which joint action an algorithm converges to"
    scenarios = (*_FIXED_PAYOFFS, "random", "custom")

    def resolve_args(self, scenario: str, args: EnvArgs) -> dict[str, Any]:
        """Return the validated `args`, with defaults. The fixed games accept no keys."""
        args_classes: dict[str, type[Settings]] = {"random": RandomGameArgs, "custom": CustomGameArgs}
        resolved = args_classes.get(scenario, Settings).parse(args, "env_args.").model_dump()
        get_payoff(scenario, resolved)  # Validates a custom payoff.
        return resolved

    def get_spec(self, scenario: str, args: EnvArgs) -> EnvSpec:
        """Return the spec that the shape of the payoff determines."""
        return make_game_spec(get_payoff(scenario, args))

    def make_env(self, scenario: str, args: EnvArgs, size: int) -> VectorEnvironment:
        """Return a vector environment of `size` copies of the game."""
        return MatrixGameEnv(get_payoff(scenario, args), size)
