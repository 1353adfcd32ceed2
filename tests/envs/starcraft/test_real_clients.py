"""The real clients against the fake game server, and skirmish against the real SMACv2 client."""

import importlib
import inspect

import numpy as np
import pytest

from qfleet.envs.registry import get_family
from qfleet.envs.skirmish.units import NO_ACTION
from qfleet.envs.smac_scenarios import parse_scenario
from tests.envs.starcraft.fakes import call_in_subprocess, install_fake_game_server
from tests.envs.starcraft.rollouts import make_env, run_episodes, select_last_available

# n_actions, then (obs_size, state_size) for protoss and for the other two races.
SMACV2_SIZES = {
    "5_vs_5": (11, (92, 130), (82, 120)),
    "10_vs_10": (16, (182, 310), (162, 290)),
    "10_vs_11": (17, (191, 327), (170, 306)),
    "20_vs_20": (26, (362, 820), (322, 780)),
    "20_vs_23": (29, (389, 901), (346, 858)),
}
SMAC_SIZES = {
    "3m": (9, 30, 48, 60),
    "2s3z": (11, 80, 120, 120),
    "5m_vs_6m": (12, 55, 98, 70),
    "MMM2": (18, 176, 322, 180),
    "corridor": (30, 156, 282, 400),
    "6h_vs_8z": (14, 78, 140, 150),
    "3s5z_vs_3s6z": (15, 136, 230, 170),
}


def get_specs(family_name):
    return {
        scenario: make_env(f"{family_name}/{scenario}").spec for scenario in get_family(family_name).scenarios
    }


def get_sizes(spec):
    return spec.n_actions, spec.obs_size, spec.state_size, spec.episode_limit


def test_smacv2_specs_match_benchmark_and_skirmish(tmp_path):
    specs = call_in_subprocess(install_fake_game_server(tmp_path), get_specs, "smacv2")
    assert len(specs) == 15
    for scenario, spec in specs.items():
        race, teams = scenario.split("_", 1)
        n_actions, protoss_sizes, other_sizes = SMACV2_SIZES[teams]
        assert get_sizes(spec) == (n_actions, *(protoss_sizes if race == "protoss" else other_sizes), 200)
        assert spec == get_family("skirmish").get_spec(scenario, {})


def get_smac_specs_and_map_names():
    return get_specs("smac"), list(
        importlib.import_module("smac.env.starcraft2.maps").smac_maps.map_param_registry
    )


def test_smac_maps_match_client_registry_and_published_sizes(tmp_path):
    specs, registered_names = call_in_subprocess(
        install_fake_game_server(tmp_path), get_smac_specs_and_map_names
    )
    assert sorted(specs) == sorted(registered_names)
    assert {name: get_sizes(specs[name]) for name in SMAC_SIZES} == SMAC_SIZES
    assert specs == {name: get_family("smac").get_static_spec(name, {}) for name in specs}


def get_client_defaults(name):
    parameters = inspect.signature(type(make_env(name).client)).parameters
    implementation = importlib.import_module("google.protobuf.internal.api_implementation").Type()
    importlib.import_module("grpc_health.v1.health_pb2_grpc")
    return {key: parameter.default for key, parameter in parameters.items()}, implementation


@pytest.mark.parametrize(
    ("name", "changed_keys"), [("smac/3m", set()), ("smacv2/zerg_5_vs_5", {"use_unit_ranges", "obs_own_pos"})]
)
def test_default_args_match_client_and_protobuf_uses_upb(tmp_path, name, changed_keys):
    client_args, implementation = call_in_subprocess(
        install_fake_game_server(tmp_path), get_client_defaults, name
    )
    family_name, scenario = name.split("/")
    default_args = get_family(family_name).resolve_args(scenario, {})
    assert {key for key in default_args if default_args[key] != client_args[key]} == changed_keys
    assert implementation == "upb"


@pytest.mark.parametrize("name", ["smacv2/terran_10_vs_11", "smacv2/zerg_6_vs_4", "smac/2s3z"])
def test_battles_terminate_before_time_limit(tmp_path, name):
    for steps in call_in_subprocess(install_fake_game_server(tmp_path), run_episodes, name, [0, 1, 2]):
        assert steps[-1].terminated
        assert not steps[-1].truncated
        assert sum(step.reward for step in steps) > 0
        assert all(np.isfinite(step.obs).all() and step.available.any(axis=1).all() for step in steps)


def run_with_custom_args():
    args = {"conic_fov": True, "obs_last_action": True, "prob_obs_enemy": 0.5, "difficulty": 3}
    return make_env("smacv2/terran_5_vs_5", **args).spec, run_episodes("smacv2/terran_5_vs_5", [4, 4], args)


def test_env_args_are_passed_to_client(tmp_path):
    spec, (first_episode, second_episode) = call_in_subprocess(
        install_fake_game_server(tmp_path), run_with_custom_args
    )
    assert spec.n_actions == 11 + 12
    assert first_episode[0].obs.shape == (5, spec.obs_size)
    np.testing.assert_equal([step.obs for step in first_episode], [step.obs for step in second_episode])


def compute_client_observations(scenario, snapshots):
    """Return the client's (obs, state, available) for each snapshot of skirmish's unit records."""
    env = make_env(f"smacv2/{scenario}")
    env.reset(0)  # Reads the map and the ids of the unit types.
    client, smacv2_scenario = env.client, parse_scenario(scenario)
    raw = importlib.import_module("s2clientprotocol.raw_pb2")

    def to_raw_units(units, type_ids):
        unit_types = [smacv2_scenario.unit_types[unit["type_index"]] for unit in units]
        return {
            index: raw.Unit(
                unit_type=type_ids[unit_type.name],
                pos={"x": unit["x"], "y": unit["y"]},
                health=unit["health"],
                health_max=unit_type.health,
                shield=unit["shield"],
                energy=unit["energy"],
                weapon_cooldown=max(unit["cooldown"], 0),
            )
            for index, (unit, unit_type) in enumerate(zip(units, unit_types, strict=True))
        }

    observations = []
    for units in snapshots:
        allies, enemies = units[: smacv2_scenario.n_allies], units[smacv2_scenario.n_allies :]
        client.agents = to_raw_units(allies, client.ally_unit_map)
        client.enemies = to_raw_units(enemies, client.enemy_unit_map)
        client.last_action = (
            np.eye(client.n_actions)[allies["action"]] * (allies["action"] != NO_ACTION)[:, None]
        )
        # Mark every enemy as sighted. See test_client_hides_enemies_listed_before_unsighted_enemy.
        client.obs_enemies[:] = 1
        observations.append(
            (np.array(client.get_obs()), client.get_state(), np.array(client.get_avail_actions()))
        )
    return observations


@pytest.mark.parametrize(
    "scenario", ["protoss_5_vs_5", "terran_10_vs_11", "terran_7_vs_4", "zerg_5_vs_5", "zerg_6_vs_3"]
)
def test_skirmish_observations_match_client(tmp_path, scenario):
    variables = install_fake_game_server(tmp_path)
    env, env_indices = get_family("skirmish").make_env(scenario, {}, 1), np.arange(1)
    batch, snapshots, skirmish_steps = env.step_batch, [], []
    rng = np.random.default_rng(0)
    for seed in range(30):
        env.reset(env_indices, env_indices + seed)
        while True:
            snapshots.append(env.units[0].copy())
            skirmish_steps.append((batch.obs[0].copy(), batch.state[0].copy(), batch.available[0].copy()))
            if batch.terminated[0]:
                break
            if seed % 3 == 0:  # These policies alone would never kill the stronger enemies.
                env.units["health"][0, rng.integers(env.units.shape[1])] = 0
            random_actions = (rng.random(batch.available.shape) * batch.available).argmax(axis=-1)
            env.step(env_indices, select_last_available(batch.available) if seed % 2 else random_actions)

    for skirmish_step, client_step in zip(
        skirmish_steps,
        call_in_subprocess(variables, compute_client_observations, scenario, snapshots),
        strict=True,
    ):
        for field_name, actual, expected in zip(
            ("obs", "state", "available"), skirmish_step, client_step, strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=field_name)

    for team in np.split(np.array(snapshots), [batch.obs.shape[1]], axis=1):
        cases = set(zip(team["type_index"].flat, team["is_alive"].flat, strict=True))
        assert len(cases) == 6, "each of the three unit types was compared both alive and dead"


def get_enemy_visibility(distant_enemy_index):
    """Return which enemies the only agent observes when all but `distant_enemy_index` are at its position."""
    env = make_env("smacv2/protoss_1_vs_3")
    env.reset(0)
    client = env.client
    for unit in (*client.agents.values(), *client.enemies.values()):
        unit.pos.x = unit.pos.y = 2
    client.enemies[distant_enemy_index].pos.x = 30
    client.obs_enemies[:], client.enemy_tags = 0, [None] * 3
    return client.get_obs()[0][4 : 4 + 3 * 9].reshape(3, 9).any(axis=1).tolist()


def test_client_hides_enemies_listed_before_unsighted_enemy(tmp_path):
    assert call_in_subprocess(install_fake_game_server(tmp_path), get_enemy_visibility, 1) == [
        False,
        False,
        True,
    ]
