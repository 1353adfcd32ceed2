"""The scenes that the StarCraft II adapters provide to `qfleet watch`."""

from itertools import pairwise

import pytest

from qfleet.policies.api import watch
from tests.envs.starcraft.fake_behavior import get_launched_pids, get_triggered_faults
from tests.envs.starcraft.fakes import call_in_subprocess, install_fake_game_server
from tests.envs.starcraft.rollouts import make_env, select_last_available
from tests.policies.conftest import train_small_run
from tests.policies.test_watch import read_frames
from tests.support.processes import has_exited


def record_scenes(name, seeds):
    env, episodes = make_env(name), []
    for seed in seeds:
        step, scenes = env.reset(seed), [env.get_scene()]
        while not step.terminated:
            step = env.step(select_last_available(step.available))
            scenes.append(env.get_scene())
        episodes.append(scenes)
    return episodes


def test_scene_shows_teams_and_dead_units(install_fakes):
    ((first, *_, last),) = call_in_subprocess(install_fakes(), record_scenes, "smac/2s3z", [0])
    team = ["stalker"] * 2 + ["zealot"] * 3
    assert [(unit.unit_type, unit.is_ally) for unit in first.units] == [
        (unit_type, is_ally) for is_ally in (True, False) for unit_type in team
    ]
    assert [unit.position for unit in first.units] == [(x, 14 + row) for x in (9, 23) for row in range(5)]
    assert {(unit.health, unit.shield, unit.target_index) for unit in first.units} == {(1, 1, None)}
    assert [unit.health for unit in last.units] == [1] * 5 + [0] * 5


def test_scene_targets_match_damaged_and_healed_units(tmp_path):
    observed_targets = set()
    for episode in call_in_subprocess(
        install_fake_game_server(tmp_path), record_scenes, "smacv2/terran_10_vs_10", range(4)
    ):
        for before, after in pairwise(episode):
            damaged_indices = {
                index for index in range(10, 20) if after.units[index].health < before.units[index].health
            }
            assert {unit.target_index for unit in after.units} - {None, *range(10)} == damaged_indices
            observed_targets |= {
                (unit.unit_type, unit.target_index < 10)
                for unit in after.units
                if unit.target_index is not None
            }
    assert observed_targets == {("marine", False), ("marauder", False), ("medivac", True)}


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    return train_small_run(tmp_path_factory.mktemp("run"), "env=skirmish/protoss_5_vs_5")


def test_watch_recovers_from_crash_and_leaves_no_process(install_fakes, trained_run, tmp_path, monkeypatch):
    variables = install_fakes(faults=["crash"])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(variables["PYTHONPATH"].split(":")[0])
    assert len(read_frames(watch(trained_run, env="smacv2/protoss_5_vs_5", out=tmp_path / "battle.gif"))) >= 7
    assert (get_triggered_faults(variables), len(get_launched_pids(variables))) == (["crash"], 2)
    assert all(map(has_exited, get_launched_pids(variables)))
