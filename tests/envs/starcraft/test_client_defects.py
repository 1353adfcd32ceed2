"""The clients' defects, and how the adapters handle each."""

import numpy as np
import pytest

from qfleet.envs.smac_scenarios import SmacV2Scenario
from qfleet.envs.starcraft.adapters import GameCrashedError, _import_client, make_capability_config
from tests.envs.starcraft.fake_behavior import FAULT_STEP, get_launched_pids, get_triggered_faults
from tests.envs.starcraft.fakes import call_in_subprocess
from tests.envs.starcraft.rollouts import make_env, run_episode, run_episodes, select_last_available

PROTOSS = "smacv2/protoss_5_vs_5"


def reproduce_client_defects():
    client = _import_client("smacv2").StarCraftCapabilityEnvWrapper(
        map_name="10gen_protoss",
        capability_config=make_capability_config(SmacV2Scenario("protoss", 5, 5)),
        seed=0,
    )
    assert client.reset() is None  # The first spawn fails, and the retry's result is lost.
    assert client.max_reward > 500_000
    with pytest.raises(ZeroDivisionError):
        client.get_stats()
    first_state = client.get_state()
    results = [client.step([1] * 5) for _ in range(FAULT_STEP)]
    assert results[-1] == (0, True, {})
    assert client.force_restarts == 1
    assert not np.array_equal(client.reset()[1], first_state)  # Although `seed` is fixed.
    return [client.step([1] * 5) for _ in range(200)][-1]


def test_unwrapped_client_has_known_defects(install_fakes):
    variables = install_fakes(faults=["no_spawn", "crash"], win_step=1000)
    _, is_done, info = call_in_subprocess(variables, reproduce_client_defects)
    assert is_done
    assert "episode_limit" not in info
    assert len(get_launched_pids(variables)) == 4  # One for each of three resets, and one for the crash.


def get_error_name(name, previous_battle_count):
    env = make_env(name)
    for seed in range(previous_battle_count):
        assert run_episode(env, seed)[-1].won
    with pytest.raises(Exception) as error_info:
        run_episode(env, 99)
    return error_info.typename


@pytest.mark.parametrize(
    ("name", "fault", "previous_battle_count", "expected_error"),
    [
        (PROTOSS, "crash", 1, GameCrashedError.__name__),
        ("smac/3m", "crash", 0, GameCrashedError.__name__),
        (PROTOSS, "crash_in_reset", 0, GameCrashedError.__name__),
        ("smac/3m", "crash_in_reset", 1, GameCrashedError.__name__),
        (PROTOSS, "no_spawn", 0, "CannotResetException"),
        (PROTOSS, "no_launch", 0, "ConnectError"),
    ],
)
def test_fault_raises_without_relaunch(install_fakes, name, fault, previous_battle_count, expected_error):
    variables = install_fakes(faults=[fault], battles_before_fault=previous_battle_count)
    assert call_in_subprocess(variables, get_error_name, name, previous_battle_count) == expected_error
    assert get_triggered_faults(variables) == [fault]
    assert len(get_launched_pids(variables)) == 1


def test_seed_determines_episode_in_every_process(install_fakes):
    variables = install_fakes()
    seeds = list(range(12))
    forward_episodes = call_in_subprocess(variables, run_episodes, PROTOSS, seeds)
    reversed_episodes = call_in_subprocess(variables, run_episodes, PROTOSS, seeds[::-1])[::-1]
    for episode, repeated_episode in zip(forward_episodes, reversed_episodes, strict=True):
        np.testing.assert_equal([vars(step) for step in episode], [vars(step) for step in repeated_episode])
    assert len({episode[0].state.tobytes() for episode in forward_episodes}) == len(seeds)

    # A win over five enemies of mean strength, 174.5 hit points, returns 20. Sampled teams vary.
    hit_points = [episode[-1].reward / 20 * (5 * 174.5 + 250) - 250 for episode in forward_episodes]
    valid_hit_points = {
        160 * stalkers + 150 * zealots + 350 * (5 - stalkers - zealots)
        for stalkers in range(6)
        for zealots in range(6 - stalkers)
    }
    assert {round(total, 6) for total in hit_points} <= valid_hit_points
    assert np.ptp(hit_points) > 0


@pytest.mark.parametrize(
    ("args", "expected_return"),
    [
        ({}, 20),
        ({"reward_scale": False}, 2 * 160 + 3 * 150 + 5 * 10 + 200),
        ({"reward_scale_rate": 5, "reward_win": 70, "reward_death_value": 1}, 5),
    ],
)
def test_win_return_matches_reward_settings(install_fakes, args, expected_return):
    for steps in call_in_subprocess(install_fakes(), run_episodes, "smac/2s3z", [0, 1], args):
        assert sum(step.reward for step in steps) == pytest.approx(expected_return)
        assert (len(steps), steps[-1].won, steps[-1].terminated, steps[-1].truncated) == (
            7,
            True,
            True,
            False,
        )


@pytest.mark.parametrize(("name", "continuing", "limit"), [(PROTOSS, False, 200), ("smac/3m", True, 60)])
def test_time_limit_is_terminal_unless_continuing_episode(install_fakes, name, continuing, limit):
    (steps,) = call_in_subprocess(
        install_fakes(win_step=1000), run_episodes, name, [0], {"continuing_episode": continuing}
    )
    assert len(steps) == 1 + limit
    assert (steps[-1].truncated, steps[-1].terminated, steps[-1].won) == (True, not continuing, False)


def reset_during_battle(name):
    env = make_env(name)
    first = env.reset(5)
    env.step(select_last_available(env.reset(6).available))
    return first.state, run_episode(env, 5)[0].state, env.client.battles_game


@pytest.mark.parametrize("name", [PROTOSS, "smac/3m"])
def test_reset_finishes_battle_in_progress(install_fakes, name):
    variables = install_fakes()
    first, repeated, finished_count = call_in_subprocess(variables, reset_during_battle, name)
    assert finished_count == 3
    assert len(get_launched_pids(variables)) == 1
    np.testing.assert_array_equal(first, repeated)


def get_spec(name):
    return make_env(name).spec


def test_spec_is_read_without_launch(install_fakes):
    variables = install_fakes()
    assert call_in_subprocess(variables, get_spec, "smacv2/zerg_7_vs_9") == SmacV2Scenario("zerg", 7, 9).spec
    assert get_launched_pids(variables) == []
