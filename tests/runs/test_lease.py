"""The lease allows one writer, and `qfleet.status` detects a dead one."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

import qfleet
from qfleet.runs import lease as lease_module
from qfleet.runs.lease import Lease, LeaseLostError
from qfleet.system.storage import LocalStorage
from tests.runs.file_faults import inject_io_error


def acquire_lease(path):
    return Lease(LocalStorage(path), notify=lambda message: None)


@pytest.fixture
def separate_machines(monkeypatch):
    """Give each lease another PID namespace, as on separate machines, and shorten the lease intervals."""
    monkeypatch.setattr(lease_module, "_get_pid_namespace", map(str, range(1000)).__next__)
    monkeypatch.setattr(lease_module, "LEASE_TTL_S", 1.0)
    monkeypatch.setattr(lease_module, "RENEWAL_INTERVAL_S", 0.05)


def test_exactly_one_concurrent_contender_acquires_lease(tmp_path):
    def try_acquire(_):
        with suppress(qfleet.ConfigError):
            return acquire_lease(tmp_path)

    with ThreadPoolExecutor(6) as executor:
        (holder,) = filter(None, executor.map(try_acquire, range(6)))
    assert holder.increment_generation(after=4) == 5
    holder.close()
    with closing(acquire_lease(tmp_path)) as new_holder:
        assert new_holder.increment_generation(after=0) == 6


def test_remote_holder_keeps_lease_by_renewing(tmp_path, separate_machines):
    with closing(acquire_lease(tmp_path)) as holder:
        with pytest.raises(qfleet.ConfigError, match="in use"):
            acquire_lease(tmp_path)
        holder.verify()


def test_expired_holder_is_replaced_and_fails_verification(tmp_path, separate_machines, monkeypatch):
    monkeypatch.setattr(lease_module, "RENEWAL_INTERVAL_S", 1000.0)
    with closing(acquire_lease(tmp_path)) as expired_holder, closing(acquire_lease(tmp_path)) as new_holder:
        for operation in expired_holder.verify_if_stale, lambda: expired_holder.increment_generation(after=0):
            with pytest.raises(LeaseLostError):
                operation()
        new_holder.verify()


@pytest.mark.parametrize(
    "corrupt_file", [os.remove, lambda path: os.truncate(path, 9)], ids=["missing", "corrupt"]
)
def test_verify_fails_for_missing_or_corrupt_holder_file(tmp_path, corrupt_file):
    with closing(acquire_lease(tmp_path)) as holder:
        corrupt_file(tmp_path / "lease" / "holder.json")
        with pytest.raises(LeaseLostError, match="cannot be verified"):
            holder.verify()
    acquire_lease(tmp_path).close()


def test_unreadable_lease_files_neither_verify_nor_release_lease(tmp_path):
    with closing(acquire_lease(tmp_path)) as holder:
        with inject_io_error(Path, "read_bytes", "*/lease/*"):
            for operation in holder.verify, lambda: acquire_lease(tmp_path):
                with pytest.raises(qfleet.RunError, match="Input/output error"):
                    operation()
        holder.verify()


def test_corrupt_claim_is_live_only_if_it_is_renewed(tmp_path, separate_machines, monkeypatch):
    monkeypatch.setattr(lease_module, "RENEWAL_INTERVAL_S", 0.2)
    with closing(acquire_lease(tmp_path)):
        (claim,) = tmp_path.glob("lease/*.claim")
        claim.write_bytes(b"")
        with pytest.raises(qfleet.ConfigError, match="in use"):
            acquire_lease(tmp_path)
    monkeypatch.setattr(lease_module, "LEASE_TTL_S", 0.1)
    claim.write_bytes(b"")
    acquire_lease(tmp_path).close()


def test_copy_of_a_directory_in_use_is_not_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(lease_module, "LEASE_TTL_S", 0.1)
    with closing(acquire_lease(tmp_path / "run")):
        acquire_lease(shutil.copytree(tmp_path / "run", tmp_path / "copy")).close()


def write_running_summary(path):
    (path / "summary.json").write_text(json.dumps({"status": "running", "written_at": time.time()}))
    (path / "processes.json").write_text('[{"role": "learner", "host": "host", "pid": 1}]')


def test_status_of_a_killed_driver_is_interrupted_without_a_write(tmp_path):
    script = (
        "import sys; from qfleet.runs.lease import Lease; from qfleet.system.storage import LocalStorage;"
        "Lease(LocalStorage(sys.argv[1]), print); print(flush=True); input()"
    )
    write_running_summary(tmp_path)
    argv = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        driver.stdout.readline()
        assert qfleet.status(tmp_path)["status"] == "running"
        driver.kill()
    expected_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    status = qfleet.status(tmp_path)
    assert (status["status"], status["processes"]) == ("interrupted", [])
    assert f"process {driver.pid} " in status["reason"]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == expected_times


def test_status_of_remote_driver_follows_its_renewals(tmp_path, separate_machines, monkeypatch):
    monkeypatch.setattr(lease_module, "RENEWAL_INTERVAL_S", 1000.0)
    write_running_summary(tmp_path)
    with closing(acquire_lease(tmp_path)):
        assert qfleet.status(tmp_path)["status"] == "running"
        monkeypatch.setattr(time, "time", (time.time() + 200).__float__)
        assert "has not renewed its lease for 20" in qfleet.status(tmp_path)["reason"]
