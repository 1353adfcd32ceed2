"""Tests under the restrictions of shared machines: cgroup v1, a long TMPDIR and a read-only HOME."""

import os
import subprocess
import sys
import tempfile

import pytest

import qfleet
from qfleet.system import cache_directory, resources
from tests.support.cli import REPOSITORY_ROOT

UNLIMITED = 2**63 - 4096


def write_cgroup(root, group, limit_bytes, quota_us, inherited_bytes=UNLIMITED):
    files = {
        f"memory/{group}/memory.limit_in_bytes": limit_bytes,
        f"memory/{group}/memory.stat": f"rss 1\nhierarchical_memory_limit {inherited_bytes}\ntotal_rss 1000",
        f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota_us,
        f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000,
    }
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")


@pytest.fixture
def cgroup_root(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    (tmp_path / "cgroup").write_text(
        "4:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n2:cpuset:/\n0::/\n"
    )
    return tmp_path


@pytest.mark.parametrize(
    ("process_group", "limited_group"),
    [("slurm/job/step", "slurm/job/step"), ("slurm/job/step", "slurm/job"), (".", "."), ("step", "step")],
)
def test_cgroup_v1_limits_apply(cgroup_root, process_group, limited_group):
    for group in ".", process_group:
        write_cgroup(cgroup_root, group, UNLIMITED, -1)
    assert resources.get_cpu_count() == 64
    write_cgroup(cgroup_root, limited_group, 9000, 250000)
    assert (resources.get_cpu_count(), resources.get_available_memory()) == (3, 8000)


def test_cgroup_v1_memory_limit_of_an_unmounted_ancestor_applies(cgroup_root):
    write_cgroup(cgroup_root, ".", UNLIMITED, -1, inherited_bytes=5000)
    assert resources.get_available_memory() == 4000


@pytest.fixture
def restricted_environment(tmp_path, monkeypatch):
    """Set a long TMPDIR, and a HOME that is a regular file, so that not even root can write under it."""
    (tmp_path / "home").touch()
    (temp_directory := tmp_path / ("t" * 110)).mkdir()
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for name in "XDG_CACHE_HOME", "RAY_TMPDIR", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "TRITON_HOME":
        os.environ.pop(name, None)
    os.environ.update(HOME=str(tmp_path / "home"), TMPDIR=str(temp_directory))
    monkeypatch.setattr(tempfile, "tempdir", str(temp_directory))
    return temp_directory


def test_caches_fall_back_to_a_private_directory(restricted_environment):
    (shared_directory := restricted_environment / f"qfleet-cache-{os.getuid()}").mkdir()
    shared_directory.chmod(0o777)
    directory = cache_directory.get_cache_directory()
    assert (directory.parent, directory.stat().st_mode & 0o777) == (restricted_environment, 0o700)
    cache_directory.redirect_library_caches()
    assert os.environ["TRITON_HOME"] == str(directory / "triton")


RAY_PROGRAM = """
import psutil, ray
from qfleet.cluster.ray_runtime.local_cluster import start_local_ray
with start_local_ray():
    (raylet,) = [child for child in psutil.Process().children() if child.name() == "raylet"]
    titles = [" ".join(child.cmdline()) for child in raylet.children()]
    print(sum("ray::IDLE" in title or "_worker.py" in title for title in titles))
    assert ray.get(ray.remote(lambda: 1).remote()) == 1
"""


def test_ray_starts_with_long_tmpdir_and_read_only_home_and_without_idle_workers(restricted_environment):
    variables = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 4}'}
    argv = [sys.executable, "-c", RAY_PROGRAM]
    result = subprocess.run(argv, env=variables, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr
    assert list(restricted_environment.glob("ray/session_2*/logs/raylet.out"))


def test_ray_that_cannot_start_leaves_the_output_directory_unused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / "file"))
    for _ in range(2):
        with pytest.raises(qfleet.ConfigError, match=r"Ray could not start: NotADirectoryError.*RAY_TMPDIR"):
            qfleet.train("env=matrix/3x3", out=tmp_path / "run", progress=False)
