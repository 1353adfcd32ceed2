"""Tests of the pool of supervised worker processes."""

import os
import signal
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from qfleet.core.specs import EnvSpec
from qfleet.envs.pools.base import SimulatorError, Timeouts
from qfleet.envs.pools.subprocess_pool import SubprocessEnvPool
from qfleet.envs.registry import resolve_env
from tests.support.faulty_env import FAULTY_ENV, FaultyEnv, read_leftover_resources
from tests.support.processes import has_exited, wait_until

DEFAULT_TIMEOUTS = Timeouts()
HEALTHY_SEED, FAULTY_SEED = 1, 2  # With every=2, FaultyEnv fails on even seeds.
LARGE_OBS_SIZE = 500_000  # Makes a record many times larger than a socket's buffer.


def open_pool(size=1, timeouts=DEFAULT_TIMEOUTS, launch_delay_s=0.0, **args):
    spec = FaultyEnv(**args | {"fault": None, "leak_directory": None}).spec
    return closing(SubprocessEnvPool(resolve_env(FAULTY_ENV, args), spec, size, timeouts, launch_delay_s))


def wait_until_ready(pool):
    while not pool.get_ready_mask().all():
        _, failures = pool.poll(1)
        assert failures == []


def wait_for_results(pool):
    """Return the updated indices and the failures of the next poll that has either."""
    while True:
        env_indices, failures = pool.poll(1)
        if len(env_indices) or failures:
            return env_indices.tolist(), failures


def wait_for_failure(pool):
    _, failures = wait_for_results(pool)
    return failures[0]


def send_reset(pool, seed, env_index=0):
    pool.reset(np.array([env_index]), np.array([seed]))


def send_step(pool, env_index=0):
    pool.step(np.array([env_index]), np.array([[1, 2]]))


def run_episode(pool, seed, env_index=0):
    """Run one episode, and return its `EnvFailure`, or None if it completed."""
    send_reset(pool, seed, env_index)
    while True:
        env_indices, failures = wait_for_results(pool)
        if failures:
            return failures[0]
        assert env_indices == [env_index]
        if pool.step_batch.terminated[env_index] or pool.step_batch.truncated[env_index]:
            return None
        send_step(pool, env_index)


def count_context_switches(process):
    return process.num_ctx_switches().voluntary


def test_response_updates_only_its_row():
    with open_pool(3) as pool:
        wait_until_ready(pool)
        assert run_episode(pool, 42, env_index=1) is None
        batch = pool.step_batch
        assert batch.obs[1].tolist() == [[1] * 4, [2] * 4]
        assert batch.state.tolist() == [[0, 0], [42, 3], [0, 0]]
        assert batch.available.all(axis=(1, 2)).tolist() == [False, True, False]
        assert (batch.reward.tolist(), batch.won.tolist()) == ([0, 1, 0], [-1, 1, -1])
        assert (batch.terminated.tolist(), batch.truncated.any()) == ([False, True, False], False)


@pytest.mark.parametrize(("length", "is_truncated"), [(4, False), (5, True)])
def test_episode_limit_truncates_unfinished_episode(length, is_truncated):
    with open_pool(length=length, limit=4) as pool:
        wait_until_ready(pool)
        for _ in range(2):
            run_episode(pool, 0)
            batch = pool.step_batch
            assert (batch.state[0, 1], batch.truncated[0], batch.terminated[0]) == (4, is_truncated, True)


@pytest.mark.parametrize(
    ("fault", "when", "expected_fragments"),
    [
        ("raise", "step", ["Traceback", "in _raise_error", "RuntimeError: the simulator broke"]),
        ("exit", "reset", ["SystemExit: no such scenario"]),
        ("segfault", "step", ["killed by SIGSEGV", "faulty_env.py"]),
        ("kill", "step", ["killed by SIGKILL"]),
        ("flood_output", "step", ["exited with code 7", "final output line"]),
        ("nan", "step", ["Step.state[1]"]),
        ("hang", "step", ["step timeout of 1 s", "in _hang_forever"]),
        ("hang", "reset", ["reset timeout of 1.5 s", "in _hang_forever"]),
        ("stop", "step", ["step timeout of 1 s"]),
    ],
)
def test_pool_reports_cause_of_fault_and_restarts_env(tmp_path, fault, when, expected_fragments):
    timeouts = Timeouts(step_s=1, reset_s=1.5)
    with open_pool(timeouts=timeouts, fault=fault, when=when, every=2, leak_directory=str(tmp_path)) as pool:
        wait_until_ready(pool)
        pids, (temporary_directory,) = read_leftover_resources(tmp_path)
        assert run_episode(pool, HEALTHY_SEED) is None
        failure = run_episode(pool, FAULTY_SEED)
        assert failure.env_index == 0
        assert [text for text in expected_fragments if text not in failure.cause] == [], failure.cause
        assert not pool.get_ready_mask()[0]
        wait_until_ready(pool)
        assert run_episode(pool, HEALTHY_SEED) is None
        wait_until(lambda: all(map(has_exited, pids)) and not temporary_directory.exists())


def test_hung_start_times_out():
    with open_pool(timeouts=Timeouts(start_s=0.5), fault="hang", when="start") as pool:
        assert "start timeout of 0.5 s" in wait_for_failure(pool).cause


def test_first_reset_uses_start_timeout():
    with open_pool(timeouts=Timeouts(start_s=3, reset_s=0.01), fault="hang", when="reset") as pool:
        wait_until_ready(pool)
        assert "(first reset) timeout of 3 s" in run_episode(pool, 0).cause


@pytest.mark.parametrize("obs_size", [4, LARGE_OBS_SIZE])
def test_response_that_is_polled_late_does_not_time_out(obs_size):
    with open_pool(timeouts=Timeouts(step_s=0.5), obs_size=obs_size) as pool:
        wait_until_ready(pool)
        send_reset(pool, 0)
        wait_for_results(pool)
        send_step(pool)
        time.sleep(1)
        assert wait_for_results(pool) == ([0], [])
        assert (pool.step_batch.obs[0, 1] == 2).all()


def test_partial_response_neither_blocks_other_envs_nor_corrupts_its_row(tmp_path):
    with open_pool(
        2, Timeouts(stagger_s=0.01), obs_size=LARGE_OBS_SIZE, leak_directory=str(tmp_path)
    ) as pool:
        wait_until_ready(pool)
        for env_index in range(2):
            run_episode(pool, HEALTHY_SEED, env_index)
        previous_obs = pool.step_batch.obs[0].copy()
        workers = [psutil.Process(pid) for pid in read_leftover_resources(tmp_path)[0][::3]]
        time.sleep(0.2)
        idle_counts = {worker: count_context_switches(worker) for worker in workers}
        send_reset(pool, HEALTHY_SEED, 0)
        (writing_worker,) = wait_until(
            lambda: [worker for worker in workers if count_context_switches(worker) > idle_counts[worker]]
        )
        writing_worker.suspend()
        assert [run_episode(pool, HEALTHY_SEED, 1) for _ in range(3)] == [None] * 3
        assert np.array_equal(pool.step_batch.obs[0], previous_obs)
        writing_worker.resume()
        assert wait_for_results(pool) == ([0], [])
        assert not pool.step_batch.obs[0].any()


def test_hung_env_does_not_block_other_envs():
    with open_pool(2, fault="hang", when="reset", every=2) as pool:
        wait_until_ready(pool)
        send_reset(pool, FAULTY_SEED, 0)
        assert [run_episode(pool, HEALTHY_SEED, 1) for _ in range(50)] == [None] * 50


def test_idle_launches_do_not_block_other_launches(tmp_path):
    size = len(os.sched_getaffinity(0)) + 1
    timeouts = Timeouts(start_s=3600)
    with open_pool(size, timeouts, fault="stop", when="start", leak_directory=str(tmp_path)) as pool:
        wait_until(lambda: pool.poll(0.05) and len(read_leftover_resources(tmp_path)[1]) == size)


def test_death_of_idle_worker_is_reported_once(tmp_path):
    with open_pool(leak_directory=str(tmp_path)) as pool:
        wait_until_ready(pool)
        send_reset(pool, 0)
        wait_for_results(pool)
        worker_pid = read_leftover_resources(tmp_path)[0][0]
        os.kill(worker_pid, signal.SIGKILL)
        wait_until(lambda: has_exited(worker_pid))
        send_step(pool)
        assert "SIGKILL" in wait_for_failure(pool).cause
        wait_until_ready(pool)
        assert run_episode(pool, 0) is None


def test_launches_and_first_resets_are_staggered():
    start_time = time.monotonic()
    with open_pool(3, Timeouts(stagger_s=0.5), launch_delay_s=0.5) as pool:
        wait_until_ready(pool)
        assert time.monotonic() - start_time > 1.5
        start_time = time.monotonic()
        pool.reset(np.arange(3), np.arange(3))
        assert [wait_for_results(pool)[0] for _ in range(3)] == [[0], [1], [2]]
        assert time.monotonic() - start_time > 1.0


@pytest.mark.parametrize(("when", "size"), [("start", 1), ("step", 3)])
def test_persistent_failure_raises_with_worker_traceback(when, size):
    with open_pool(size, fault="raise", when=when) as pool, pytest.raises(SimulatorError) as error_info:
        active_mask = np.zeros(size, bool)
        while True:
            idle_indices = np.flatnonzero(pool.get_ready_mask() & ~active_mask)
            pool.reset(idle_indices, idle_indices)
            active_mask[idle_indices] = True
            env_indices, failures = pool.poll(1)
            active_mask[[failure.env_index for failure in failures]] = False
            pool.step(env_indices, np.zeros((len(env_indices), 2), np.int64))
    assert error_info.match(r"(?s)fails every time.*in _raise_error.*the simulator broke")


def test_close_closes_responsive_envs_and_kills_hung_env(tmp_path):
    with open_pool(3, fault="hang", when="reset", leak_directory=str(tmp_path)) as pool:
        wait_until_ready(pool)
        send_reset(pool, 0)
        pool.poll(0.1)
    pids, temporary_directories = read_leftover_resources(tmp_path)
    worker_pids, orphan_pids = pids[::3], pids[2::3]
    assert len(list(tmp_path.glob("*.closed"))) == 2
    assert all(map(has_exited, worker_pids + orphan_pids))
    assert not any(directory.exists() for directory in temporary_directories)


def test_worker_with_different_spec_is_rejected():
    pool = SubprocessEnvPool(resolve_env(FAULTY_ENV, {}), EnvSpec(2, 3, 5, 2, 10), 1, DEFAULT_TIMEOUTS)
    with closing(pool):
        assert "spec changed" in wait_for_failure(pool).cause
