"""Tests of the `EnvFamily` interface that in-process and subprocess families share."""

import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from qfleet.envs.pools.base import Timeouts
from qfleet.envs.pools.sync_pool import SyncEnvPool
from qfleet.envs.registry import get_family, resolve_env
from tests.support.faulty_env import FAULTY_ENV, FaultyEnv

RESOLVE_SCRIPT = """
import sys
from qfleet.envs.registry import FAMILIES, get_family, list_env_names, resolve_env

list_env_names()
for name in FAMILIES:
    resolve_env(f"{name}/{next(iter(get_family(name).scenarios), 'module:Env')}", {})
print(sorted({"torch", "ray", "numba", "jax"} & sys.modules.keys()))
"""


def test_listing_and_resolving_import_no_heavy_package():
    assert subprocess.check_output([sys.executable, "-c", RESOLVE_SCRIPT], text=True) == "[]\n"


@pytest.mark.parametrize("name", ["matrix/3x3", FAULTY_ENV])
def test_make_pool_returns_pool_of_requested_size(name):
    env_config = resolve_env(name, {})
    family = env_config.family
    spec = family.load_spec(env_config, family.default_timeouts)
    with closing(SyncEnvPool(family.make_pool(env_config, spec, 2, family.default_timeouts))) as pool:
        pool.reset(np.arange(2), np.arange(2))
        env_indices, failures = pool.poll(0)
        assert (env_indices.tolist(), failures, pool.step_batch.size) == ([0, 1], [], 2)
        assert pool.step_batch.available.all()


def test_make_pool_delays_first_launch_by_stagger_fraction(monkeypatch):
    launch_times = []

    def record_launch(descriptor):
        launch_times.append(time.monotonic())
        raise InterruptedError

    monkeypatch.setattr("qfleet.envs.pools.subprocess_pool.WorkerClient", record_launch)
    env_config, start_time = resolve_env(FAULTY_ENV, {}), time.monotonic()
    pool = env_config.family.make_pool(env_config, FaultyEnv().spec, 1, Timeouts(stagger_s=100), 0.002)
    with closing(pool), pytest.raises(InterruptedError):
        pool.poll(30)
    assert launch_times[0] - start_time >= 0.2


def test_in_process_family_loads_spec_without_worker():
    env_config = resolve_env("skirmish/protoss_5_vs_5", {})
    assert env_config.family.load_spec(env_config, Timeouts(start_s=0)).obs_size == 92


def test_only_subprocess_family_uses_cpu_and_memory_per_env():
    in_process_family, subprocess_family = get_family("matrix"), get_family("python")
    assert (in_process_family.get_usable_cpus(8), in_process_family.bytes_per_env) == (1, 0)
    assert (subprocess_family.get_usable_cpus(8), subprocess_family.get_usable_cpus(8, 2.5)) == (8, 2.5)
    assert subprocess_family.bytes_per_env > 0
