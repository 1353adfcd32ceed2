"""The StarCraft II adapters inside `SubprocessEnvPool`."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from qfleet.envs.pools.subprocess_pool import SubprocessEnvPool
from qfleet.envs.registry import resolve_env
from qfleet.envs.smac_scenarios import SmacV2Scenario
from tests.envs.starcraft.fake_behavior import get_launched_pids, get_triggered_faults
from tests.envs.starcraft.rollouts import select_last_available
from tests.support.processes import has_exited, wait_until


def run_pool(n_episodes, size, timeout_s):
    """Return the length and the win flag of each finished episode, and the cause of each failure."""
    env_config = resolve_env("smacv2/protoss_5_vs_5", {})
    timeouts = replace(
        env_config.family.default_timeouts, reset_s=timeout_s, step_s=timeout_s, stagger_s=0.05
    )
    pool = SubprocessEnvPool(env_config, SmacV2Scenario("protoss", 5, 5).spec, size, timeouts)
    batch, lengths, episode_results, causes = pool.step_batch, {}, [], []
    try:
        while len(episode_results) < n_episodes:
            for env_index in set(np.flatnonzero(pool.get_ready_mask())) - set(lengths):
                lengths[env_index] = 0
                pool.reset(np.array([env_index]), np.array([len(episode_results)]))
            ready_indices, failures = pool.poll(1.0)
            for env_index in ready_indices:
                if batch.terminated[env_index]:
                    episode_results.append((lengths.pop(env_index), batch.won[env_index]))
                else:
                    lengths[env_index] += 1
                    pool.step(np.array([env_index]), select_last_available(batch.available[[env_index]]))
            for failure in failures:
                lengths.pop(failure.env_index, None)
                causes.append(failure.cause)
    finally:
        pool.close()
    return episode_results, causes


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    """Return the TMPDIR of the processes that the test starts."""
    directory = tmp_path / "tmpdir"
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    return directory


@pytest.mark.parametrize(
    ("faults", "expected_causes"),
    [
        (["crash", "hang", "no_launch"], ["Failed to connect", "StarCraft II crashed", "step timeout"]),
        (["hang_in_reset", "no_spawn"], ["reset timeout", "CannotResetException"]),
    ],
    ids=["in_battle", "in_reset"],
)
def test_faults_are_reported_as_failures_and_pool_recovers(
    install_fakes, temporary_directory, monkeypatch, faults, expected_causes
):
    variables = install_fakes(faults=faults, battles_before_fault=1)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    episode_results, causes = run_pool(n_episodes=5, size=1, timeout_s=4)
    assert episode_results == [(6, 1)] * 5
    assert len(causes) == len(expected_causes)
    assert all(any(cause in text for text in causes) for cause in expected_causes), causes
    assert len(get_launched_pids(variables)) == len(faults) + 1
    assert all(map(has_exited, get_launched_pids(variables)))
    assert not any(temporary_directory.iterdir())


def test_killed_parent_leaves_no_game_or_temporary_directory(install_fakes, temporary_directory):
    variables = install_fakes(faults=["hang"] * 2)
    code = f"from {__name__} import run_pool; run_pool(n_episodes=1, size=2, timeout_s=600)"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | variables) as parent:
        try:
            wait_until(lambda: len(get_triggered_faults(variables)) == 2, timeout_s=60)
            running_count = sum(not has_exited(pid) for pid in get_launched_pids(variables))
            assert running_count == len(list(temporary_directory.rglob("sc-*"))) == 2
        finally:
            parent.kill()
    wait_until(
        lambda: all(map(has_exited, get_launched_pids(variables))) and not any(temporary_directory.iterdir()),
        timeout_s=60,
    )
