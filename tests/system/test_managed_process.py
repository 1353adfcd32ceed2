"""Tests of managed processes and their cleanup by the reaper."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from qfleet.system.managed_process import ManagedProcess
from tests.support.faulty_env import FAULTY_ENV, read_leftover_resources
from tests.support.processes import has_exited, wait_until


def start_python(source, **options):
    return ManagedProcess([sys.executable, "-c", source], **options)


def start_leaking_process(leak_directory, final_statement="import time; time.sleep(600)"):
    """Start a process that leaks an orphan and a temporary directory, and then runs `final_statement`."""
    process = start_python(
        "from tests.support.faulty_env import FaultyEnv; "
        f"FaultyEnv(leak_directory={str(leak_directory)!r}); {final_statement}"
    )
    wait_until(lambda: read_leftover_resources(leak_directory)[0])
    return process


def assert_cleaned_up(leak_directory):
    pids, directories = read_leftover_resources(leak_directory)
    assert pids
    wait_until(lambda: all(map(has_exited, pids)) and not any(path.exists() for path in directories))


def test_process_receives_stdin_descriptors_env_and_temporary_directory():
    read_fd, write_fd = os.pipe()
    source = (
        f"import os; os.write({write_fd}, input().encode()); "
        "print(os.getpid(), os.environ['TMPDIR'], end=''); exit(int(os.environ['CODE']))"
    )
    process = start_python(source, pass_fds=[write_fd], stdin_text="hi", env={"CODE": "3"})
    os.close(write_fd)
    with os.fdopen(read_fd) as pipe:
        assert pipe.read() == "hi"
    exit_status = process.wait()
    assert (exit_status.status, exit_status.output) == (3, f"{process.pid} {process.temporary_directory}")
    assert not process.is_alive()
    assert not process.temporary_directory.exists()


def test_exit_status_keeps_only_output_tail(capfd):
    exit_status = start_python("print('x' * 50_000_000); print('the end')").wait()
    assert len(exit_status.output) == 4096
    assert exit_status.output.endswith("x\nthe end\n")
    assert capfd.readouterr() == ("", "")


def test_launch_error_names_missing_program():
    process = ManagedProcess(["no-such-program"])
    assert "no-such-program" in str(process.wait())
    with pytest.raises(ChildProcessError, match="no-such-program"):
        _ = process.pid


def test_reaper_is_outside_parent_process_tree_and_session():
    process = ManagedProcess(["sleep", "600"])
    reaper = psutil.Process(process.pid).parent()
    wait_until(lambda: reaper not in psutil.Process().children(recursive=True))
    assert os.getsid(reaper.pid) != os.getsid(0)
    assert process.temporary_directory.stat().st_mode & 0o077 == 0
    process.terminate()
    assert str(process.wait()) == "was killed by SIGKILL."


def test_terminate_kills_only_after_grace_period():
    fast_process, slow_process = ManagedProcess(["sleep", "0.3"]), ManagedProcess(["sleep", "600"])
    fast_process.terminate(grace_period_s=60)
    slow_process.terminate(grace_period_s=0.3)
    assert (fast_process.wait().status, slow_process.wait().status) == (0, -signal.SIGKILL)


def test_wait_returns_only_after_cleanup(tmp_path):
    assert start_leaking_process(tmp_path, "exit(0)").wait().status == 0
    (_, _, orphan_pid), (temporary_directory,) = read_leftover_resources(tmp_path)
    assert has_exited(orphan_pid)
    assert not temporary_directory.exists()


def test_terminate_kills_suspended_process(tmp_path):
    process = start_leaking_process(tmp_path)
    os.kill(process.pid, signal.SIGSTOP)
    process.terminate()
    assert_cleaned_up(tmp_path)


def test_garbage_collected_handle_kills_process(tmp_path):
    start_leaking_process(tmp_path)
    assert_cleaned_up(tmp_path)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_killed_reaper_leaks_no_resources(tmp_path, signal_number):
    process = start_leaking_process(tmp_path)
    psutil.Process(process.pid).parent().send_signal(signal_number)
    wait_until(lambda: has_exited(process.pid))
    assert process.wait().status == (None if signal_number == signal.SIGKILL else -signal.SIGKILL)
    assert_cleaned_up(tmp_path)


FORKING_PARENT_SCRIPT = """
import os, sys
from qfleet.system.managed_process import ManagedProcess

process = ManagedProcess(["sleep", "600"])
print(process.pid, flush=True)
if os.fork():
    os._exit(0)
sys.stdin.read()
"""


def test_reaper_detects_parent_death_despite_forked_child():
    argv = [sys.executable, "-c", FORKING_PARENT_SCRIPT]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        wait_until(lambda: has_exited(pid))


POOL_PARENT_SCRIPT = """
import sys
from qfleet.core.specs import EnvSpec
from qfleet.envs.pools.base import Timeouts
from qfleet.envs.pools.subprocess_pool import SubprocessEnvPool
from qfleet.envs.registry import resolve_env

env_config = resolve_env(sys.argv[1], {"fault": sys.argv[2], "when": "start", "leak_directory": sys.argv[3]})
pool = SubprocessEnvPool(env_config, EnvSpec(2, 3, 4, 2, 10), 2, Timeouts())
while True:
    pool.poll(1)
"""


@pytest.mark.parametrize("fault", ["hang", "stop"])
def test_killed_parent_process_group_leaks_no_resources(tmp_path, fault):
    argv = [sys.executable, "-c", POOL_PARENT_SCRIPT, FAULTY_ENV, fault, tmp_path]
    with subprocess.Popen(argv, start_new_session=True) as parent:
        try:
            wait_until(lambda: len(read_leftover_resources(tmp_path)[1]) == 2)
            pids, directories = read_leftover_resources(tmp_path)
            assert not any(map(has_exited, pids))
            assert all(directory.exists() for directory in directories)
        finally:
            os.killpg(parent.pid, signal.SIGKILL)
    assert_cleaned_up(tmp_path)
