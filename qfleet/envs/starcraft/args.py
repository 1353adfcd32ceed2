"""The `env_args` of SMAC and SMACv2: the clients' keyword arguments, with the benchmarks' defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from qfleet.core.settings import Fraction, Number, PositiveCount, PositiveNumber, Settings
from qfleet.envs.smac_scenarios import KILL_REWARD, MAX_RETURN, WIN_REWARD

_UNSUPPORTED_KEYS = {
    "map_name": "the scenario in `env` selects the map",
    "capability_config": "the scenario in `env` sets the teams, as in smacv2/zerg_7_vs_9",
    "seed": "every episode is seeded from the run's `seed`",
    "game_version": "the latest build under SC2PATH is launched, so set SC2PATH to select a version",
    "heuristic_ai": "the client would execute actions that differ from the stored ones",
    "heuristic_rest": "the client would execute actions that differ from the stored ones",
    "replay_dir": "no replays are saved",
    "replay_prefix": "no replays are saved",
}
"""The clients' keyword arguments that users cannot set, with the reason for each."""

NonNegativeNumber = Annotated[Number, Field(ge=0)]
Difficulty = Annotated[Literal["1", "2", "3", "4", "5", "6", "7", "8", "9", "A"], BeforeValidator(str)]


class ClientArgs(Settings):
    """The `env_args` that both clients accept."""

    step_mul: PositiveCount = 8
    move_amount: PositiveCount = 2
    difficulty: Difficulty = "7"
    continuing_episode: bool = False
    """Whether values are bootstrapped at the time limit. The benchmarks treat it as terminal."""
    obs_all_health: bool = True
    obs_own_health: bool = True
    obs_last_action: bool = False
    obs_pathing_grid: bool = False
    obs_terrain_height: bool = False
    obs_timestep_number: bool = False
    state_last_action: bool = True
    state_timestep_number: bool = False
    reward_sparse: bool = False
    reward_only_positive: bool = True
    reward_death_value: NonNegativeNumber = KILL_REWARD
    reward_win: NonNegativeNumber = WIN_REWARD
    reward_defeat: Number = 0.0
    reward_negative_scale: NonNegativeNumber = 0.5
    reward_scale: bool = True
    reward_scale_rate: PositiveNumber = MAX_RETURN
    window_size_x: PositiveCount = 1920
    window_size_y: PositiveCount = 1200
    debug: bool = False

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported_keys(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        for key in values:
            if key in _UNSUPPORTED_KEYS:
                raise ValueError(f"'env_args.{key}' cannot be set: {_UNSUPPORTED_KEYS[key]}.")
        return values

    def to_client_kwargs(self) -> dict[str, Any]:
        """Return the client's keyword arguments, under which it reports raw rewards and flags the time limit.

        The adapter applies `reward_scale` and `continuing_episode` itself.
        """
        return self.model_dump() | {"reward_scale": False, "continuing_episode": True}

    def compute_reward_factor(self, benchmark_factor: float, n_enemies: int) -> float:
        """Return the factor on raw rewards. `benchmark_factor` is its value under the default settings."""
        if not self.reward_scale:
            return 1.0
        max_return_delta = n_enemies * (self.reward_death_value - KILL_REWARD) + self.reward_win - WIN_REWARD
        return self.reward_scale_rate / (MAX_RETURN / benchmark_factor + max_return_delta)


class SmacArgs(ClientArgs):
    """The `env_args` of `smac/*`."""

    obs_instead_of_state: bool = False


class SmacV2Args(ClientArgs):
    """The `env_args` of `smacv2/*`."""

    use_unit_ranges: bool = True
    min_attack_range: NonNegativeNumber = 2.0
    obs_own_pos: bool = True
    obs_starcraft: bool = True
    conic_fov: bool = False
    num_fov_actions: PositiveCount = 12
    fully_observable: bool = False
    prob_obs_enemy: Fraction = 1.0
    action_mask: bool = True
