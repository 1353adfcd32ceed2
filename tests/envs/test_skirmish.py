"""The skirmish simulator: its observations, combat rules, scenarios and difficulty."""

from random import Random

import numpy as np
import pytest

from qfleet.core.errors import ConfigError
from qfleet.envs.registry import get_family, resolve_env
from qfleet.envs.skirmish.observations import write_observations
from qfleet.envs.skirmish.scenarios import get_scenario
from qfleet.envs.skirmish.units import EAST, NO_OP, NORTH, SOUTH, STOP, UNIT_DTYPE, WEST, make_unit_record
from qfleet.envs.smac_scenarios import RACES
from tests.support.scripted_policies import (
    assert_envs_are_independent,
    make_priority_policy,
    make_random_policy,
    run_episodes,
    select_focus_fire_actions,
)

ENV_INDICES = np.array([0])
FIVE_VS_FIVE_SCENARIOS = [f"{race}_5_vs_5" for race in RACES]


def make_env(scenario, size=1):
    return get_family("skirmish").make_env(scenario, {}, size)


def make_battle(race, allies, enemies):
    """Return an environment with one battle of the given units, each (name, x, y) or (name, x, y, health)."""
    env = make_env(f"{race}_{len(allies)}_vs_{len(enemies)}")
    env.reset(ENV_INDICES, np.array([0]))
    names = [unit.name for unit in RACES[race]]
    for index, (name, x, y, *health) in enumerate(allies + enemies):
        type_index = names.index(name)
        unit_type = RACES[race][type_index]
        env.units[0, index] = make_unit_record(
            type_index, x, y, health[0] if health else unit_type.health, unit_type.shield
        )
    batch = env.step_batch
    write_observations(env.units, env.unit_types, ENV_INDICES, batch.obs, batch.state, batch.available)
    return env


def step_battle(env, *actions):
    """Apply one action per agent, and return the unit records."""
    env.step(ENV_INDICES, np.array([actions]))
    return env.units[0]


def test_family_resolves_names_and_args():
    assert resolve_env("skirmish/Zerg_07_vs_9", {}).name == "skirmish/zerg_7_vs_9"
    env_config = resolve_env("skirmish/QuickStart", {"step_delay": "0.0125"})
    assert (env_config.scenario, env_config.family.get_step_delay_s(env_config.args)) == (
        "quickstart",
        0.0125,
    )
    with pytest.raises(ConfigError, match="Did you mean 'quickstart'"):
        resolve_env("skirmish/quick_start", {})
    with pytest.raises(ConfigError, match=r"env_args\.step_delay"):
        resolve_env("skirmish/quickstart", {"step_delay": -1})


def test_observations_match_smacv2_layout():
    env = make_battle("protoss", [("stalker", 10, 10, 40), ("zealot", 10, 31.5)], [("colossus", 13, 14)])
    env.units["shield"][0, 2], env.units["cooldown"][0, 0] = 30, 7
    batch = env.step_batch
    write_observations(env.units, env.unit_types, ENV_INDICES, batch.obs, batch.state, batch.available)
    enemy, hidden_ally, agent_features = (
        [1, 0.5, 0.3, 0.4, 1, 0.2, 0, 0, 1],
        [0] * 9,
        [0.5, 1, 10 / 32, 10 / 32, 1, 0, 0],
    )
    assert batch.obs[0, 0] == pytest.approx([1, 1, 1, 1, *enemy, *hidden_ally, *agent_features])
    assert batch.available[0].astype(int).tolist() == [[0, 1, 1, 1, 1, 1, 1], [0, 1, 0, 1, 1, 1, 0]]
    stalker, zealot = [0.5, 0.2, -6 / 32, -6 / 32, 1, 1, 0, 0], [1, 0, -6 / 32, 15.5 / 32, 1, 0, 1, 0]
    colossus = [1, -3 / 32, -2 / 32, 0.2, 0, 0, 1]
    assert batch.state[0] == pytest.approx([*stalker, *zealot, *colossus, *[0] * 14])
    step_battle(env, 6, WEST)
    assert batch.state[0, -14:].reshape(2, 7).tolist() == np.eye(7)[[6, WEST]].tolist()


@pytest.mark.parametrize(
    ("action", "direction"), [(NORTH, (0, 1)), (SOUTH, (0, -1)), (EAST, (1, 0)), (WEST, (-1, 0))]
)
def test_move_action_lasts_half_a_game_second(action, direction):
    unit = step_battle(make_battle("terran", [("marine", 5, 5)], [("marine", 30, 30)]), action)[0]
    assert (unit["x"], unit["y"]) == pytest.approx(5 + 2.25 / 2 * np.array(direction))


def test_shield_absorbs_damage_before_armor():
    env = make_battle("protoss", [("stalker", 10, 10)], [("stalker", 14, 10)])
    env.units["shield"][0, 1] = 5
    ally, enemy = step_battle(env, 6)
    assert (ally["shield"], ally["health"]) == (80 - 18, 80)
    assert (enemy["shield"], enemy["health"]) == (0, 80 - (18 - 5 - 1))
    assert env.step_batch.reward[0] == pytest.approx(17 * 20 / (174.5 + 10 + 200))


def test_shield_regenerates_after_ten_seconds():
    env = make_battle("protoss", [("zealot", 1, 1)], [("zealot", 31, 31)])
    env.units["shield"][0] = 0
    shields = [step_battle(env, STOP)[0]["shield"] for _ in range(22)]
    assert shields[19:] == [0, 1, 2]
    assert env.step_batch.reward[0] == 0  # Regenerating enemy shields give no negative reward.


def test_marine_attacks_every_14_frames():
    env = make_battle("terran", [("marine", 10, 10)], [("marauder", 14, 10)])
    assert [step_battle(env, 6)[1]["health"] for _ in range(7)][-1] == 125 - 4 * (6 - 1)


def test_colossus_deals_splash_damage():
    enemies = [("zealot", 16, 10), ("zealot", 16, 11.1), ("zealot", 16, 14)]
    units = step_battle(make_battle("protoss", [("colossus", 10, 10)], enemies), 6)
    assert units["shield"][1:].tolist() == [20, 20, 50]


def test_baneling_explosion_damages_only_opponents():
    allies = [("baneling", 10, 10), ("hydralisk", 8.9, 10)]
    enemies = [("zergling", 10.9, 10), ("zergling", 11, 11), ("zergling", 20, 20)]
    env = make_battle("zerg", allies, enemies)
    units = step_battle(env, 6, STOP)
    assert units["is_alive"].tolist() == [False, True, False, False, True]
    assert units[1]["health"] == 80
    assert not env.step_batch.obs[0, 0].any()
    assert np.flatnonzero(env.step_batch.available[0, 0]).tolist() == [NO_OP]


def test_medivac_spends_energy_to_heal():
    allies = [("marine", 5, 5, 10), ("medivac", 7, 5), ("medivac", 7, 6)]
    env = make_battle("terran", allies, [("marine", 30, 30)])
    assert env.step_batch.available[0, 1, 6:].tolist() == [True, False, False]
    units = step_battle(env, STOP, 6, STOP)
    assert units[0]["health"] == 10 + 4.5
    assert units[2]["energy"] - units[1]["energy"] == pytest.approx(1.5)


def test_enemy_medivac_heals_and_marauder_cannot_attack_it():
    env = make_battle("terran", [("marauder", 10, 10)], [("medivac", 15, 10), ("marine", 18, 10, 10)])
    assert step_battle(env, 6)["health"][1:].tolist() == [150, 14.5]


@pytest.mark.parametrize(("ally_health", "enemy_health", "won"), [(45, 1, 1), (1, 45, 0), (1, 1, 0)])
def test_team_of_only_medivacs_loses(ally_health, enemy_health, won):
    allies = [("marine", 10, 10, ally_health), ("medivac", 1, 1)]
    env = make_battle("terran", allies, [("marine", 14, 10, enemy_health), ("medivac", 31, 31)])
    step_battle(env, 6, STOP)
    assert (env.step_batch.terminated[0], env.step_batch.truncated[0], env.step_batch.won[0]) == (
        True,
        False,
        won,
    )


def test_collision_separates_coincident_units():
    first, second, _ = step_battle(
        make_battle("zerg", [("hydralisk", 5, 5)] * 2, [("zergling", 30, 30)]), STOP, STOP
    )
    assert np.hypot(first["x"] - second["x"], first["y"] - second["y"]) == pytest.approx(1.25)


def test_time_limit_sets_terminated_and_truncated():
    env = make_battle("terran", [("marine", 5, 5)], [("marine", 30, 30)])
    env.unit_types["speed"] = 0
    for _ in range(200):
        assert not env.step_batch.terminated[0] and not env.step_batch.truncated[0]
        step_battle(env, STOP)
    assert (env.step_batch.terminated[0], env.step_batch.truncated[0], env.step_batch.won[0]) == (
        True,
        True,
        0,
    )


@pytest.mark.parametrize("actions", [(NO_OP,), (6,), (7,), (-1,), (STOP, STOP)])
def test_step_rejects_unavailable_action(actions):
    with pytest.raises(ValueError, match="action"):
        step_battle(make_battle("terran", [("marine", 5, 5)], [("marine", 30, 30)]), *actions)


def test_spawn_matches_smacv2_distribution():
    scenario = get_scenario("terran_5_vs_5")
    battles = np.array([scenario.spawn_units(Random(seed)) for seed in range(2000)], UNIT_DTYPE)
    allies, enemies = battles[:, :5], battles[:, 5:]
    assert np.bincount(allies["type_index"].ravel()) / allies.size == pytest.approx(
        [0.45, 0.45, 0.1], abs=0.02
    )
    assert (np.sort(allies["type_index"]) == np.sort(enemies["type_index"])).all()
    is_reflected = np.isclose(np.sort(allies["x"]), np.sort(32 - enemies["x"])).all(1)
    assert is_reflected.mean() == pytest.approx(0.5, abs=0.05)
    assert np.hypot(allies["x"] - 16, allies["y"] - 16)[~is_reflected].max() < 2
    for team in allies[:50]:
        order = [(RACES["terran"][unit["type_index"]].name, unit["x"], unit["y"]) for unit in team]
        assert order == sorted(order)


def test_spawn_excludes_teams_of_only_medivacs():
    scenario = get_scenario("terran_2_vs_1")
    battles = np.array([scenario.spawn_units(Random(seed)) for seed in range(300)], UNIT_DTYPE)
    assert (battles["type_index"][:, :2] != 2).any(1).all() and (battles["type_index"][:, 2] != 2).all()


@pytest.mark.parametrize("scenario", [*get_family("skirmish").scenarios, "terran_64_vs_1", "zerg_1_vs_64"])
def test_scenario_runs_to_completion(scenario):
    def check_and_sample_actions(env):
        assert env.step_batch.available.any(-1).all()
        assert np.abs(env.step_batch.obs).max() <= 1 and np.abs(env.step_batch.state).max() <= 1.3
        return random_policy(env)

    random_policy = make_random_policy()
    results = run_episodes(make_env(scenario, 4), check_and_sample_actions)
    assert results.lengths.max() <= get_family("skirmish").get_spec(scenario, {}).episode_limit


@pytest.mark.parametrize("scenario", ["quickstart", *FIVE_VS_FIVE_SCENARIOS])
def test_episode_depends_only_on_seed(scenario):
    assert_envs_are_independent(make_env(scenario, 3))


@pytest.mark.parametrize("scenario", FIVE_VS_FIVE_SCENARIOS)
def test_focus_fire_outperforms_random_policy_and_win_returns_about_20(scenario):
    env = make_env(scenario, 500)
    assert run_episodes(env, make_random_policy()).won.mean() < 0.03
    focus_fire_results = run_episodes(env, select_focus_fire_actions)
    assert 0.1 < focus_fire_results.won.mean() < 0.9
    assert focus_fire_results.returns[focus_fire_results.won == 1].mean() == pytest.approx(20, abs=3)


def test_quickstart_requires_focus_fire():
    env = make_env("quickstart", 1000)
    focus_fire_results = run_episodes(env, select_focus_fire_actions)
    assert focus_fire_results.won.mean() >= 0.95
    assert focus_fire_results.returns[focus_fire_results.won == 1] == pytest.approx(20)
    rng = np.random.default_rng(0)
    baselines = [
        make_random_policy(),
        make_priority_policy(rng.random((1000, 1, 9))),
        make_priority_policy(rng.random((1000, 3, 9))),
    ]
    for fallback_action in (STOP, NORTH, SOUTH, EAST, WEST):
        baselines += [
            make_priority_policy([*np.eye(6)[fallback_action], *attack_scores])
            for attack_scores in ((2, 3, 4), (4, 3, 2))
        ]
    assert max(run_episodes(env, policy).won.mean() for policy in baselines) < 0.05
