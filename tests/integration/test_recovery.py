"""Recovery of the Ray runtime when its processes receive SIGKILL, SIGSTOP or SIGTERM."""

import os
import re
import signal
from contextlib import closing, suppress

import psutil
import pytest

import qfleet
from qfleet.cluster.ray_runtime.redis_store import RedisServer
from tests.support.cli import (
    SMALL_RUN_OVERRIDES,
    assert_schedule_invariants,
    find_marked_processes,
    read_metrics,
    run_cli,
    start_training,
    wait_for_pid,
)
from tests.support.processes import has_exited, wait_until
from tests.support.requirements import require_program
from tests.support.unique_return_env import UNIQUE_RETURN_ENV

OVERRIDES = [
    *SMALL_RUN_OVERRIDES,
    *(
        f"env={UNIQUE_RETURN_ENV}",
        "env_args.step_delay=0.02",
        "actors.count=2",
        "actors.envs=2",
        "replay.shards=2",
    ),
    *("eval.interval=200", "log_interval=1", "checkpoint.interval_s=0.3", "supervision.silence_s=6"),
]


def find_descendants(driver):
    with suppress(psutil.Error):
        return set(psutil.Process(driver.pid).children(recursive=True))
    return set()


def wait_for_progress(out, field="checkpoint_env_steps"):
    initial_value = qfleet.status(out)[field] or 0
    wait_until(lambda: (qfleet.status(out)[field] or 0) > initial_value, timeout_s=90)


def signal_and_wait_for_recovery(out, role, signal_number):
    """Signal a process of `role`, then wait for its replacement and for a later checkpoint."""
    pid, restart_count = wait_for_pid(out, role), qfleet.status(out)["restarts"]
    os.kill(pid, signal_number)
    wait_until(
        lambda: (
            has_exited(pid)
            and len(processes := qfleet.status(out)["processes"]) == 6
            and pid not in [process["pid"] for process in processes]
        ),
        90,
    )
    wait_for_progress(out)
    assert qfleet.status(out)["restarts"] == restart_count + 1


def block_checkpoint_write(out):
    """Block a later checkpoint in mid-write: its temporary file is a FIFO, of which 8 bytes are read."""
    generation, number = max(
        tuple(map(int, path.stem.split("-"))) for path in out.glob("checkpoints/*.jsonl")
    )
    os.mkfifo(path := out / "checkpoints" / f"{generation}-{number + 4}.safetensors.draft")
    pipe = path.open("rb", buffering=0)
    assert pipe.read(8)
    return pipe


@pytest.mark.timeout(600)
def test_run_finishes_after_each_role_is_killed_and_suspended(tmp_path):
    require_program("redis-server")
    out, all_processes = tmp_path / "run", set()
    with start_training(out, *OVERRIDES, "steps=5000", env={"QFLEET_TEST_MARK": str(tmp_path)}) as driver:
        wait_for_progress(out)
        for role in "actor", "shard", "redis", "learner":
            for signal_number in signal.SIGKILL, signal.SIGSTOP:
                all_processes |= find_descendants(driver) | set(find_marked_processes(tmp_path))
                signal_and_wait_for_recovery(out, role, signal_number)
        for signal_number in signal.SIGKILL, signal.SIGSTOP:
            with block_checkpoint_write(out):
                wait_for_progress(out, "updates")  # Training does not wait for the write.
                signal_and_wait_for_recovery(out, "learner", signal_number)
        all_processes |= find_descendants(driver) | set(find_marked_processes(tmp_path))
        assert driver.wait(200) == 0
        assert "Traceback" not in driver.stdout.read()
    assert (
        [process for process in all_processes if not has_exited(process.pid)]
        == find_marked_processes(tmp_path)
        == []
    )
    assert_schedule_invariants(out)
    returns = [row["return_mean"] for row in read_metrics(out)[0]]
    assert len(set(returns)) == len(returns)
    summary, log = qfleet.status(out), (out / "log.txt").read_text()
    assert (
        summary["restarts"],
        log.count("restarts from step"),
        log.count("restored from the checkpoint"),
    ) == (
        10,
        4,
        2,
    )
    lost_counts = [int(count) for count in re.findall(r"and (\d+) are lost", log)]
    assert (len(lost_counts), sum(lost_counts)) == (2, summary["lost_episodes"])


def test_sigterm_to_all_processes_writes_checkpoint_that_resumes_with_other_worker_counts(tmp_path):
    """Slurm ends a job this way. The resumed run also survives a restart of an external Redis server."""
    require_program("redis-server")
    with start_training(tmp_path, *OVERRIDES, "steps=1500", "checkpoint.interval_s=1000") as driver:
        for process in [psutil.Process(driver.pid), *(all_processes := find_descendants(driver))]:
            process.terminate()
        assert driver.wait(60) == 130
    assert [process for process in all_processes if not has_exited(process.pid)] == []
    summary = qfleet.status(tmp_path)
    assert summary["checkpoint_env_steps"] == summary["env_steps"] > 0

    resume_overrides = "actors.count=1", "actors.envs=5", "replay.shards=3", "steps=1500", "--resume"
    with (
        closing(RedisServer("127.0.0.1", "password")) as redis_server,
        start_training(tmp_path, *OVERRIDES, *resume_overrides, f"redis={redis_server.url}") as driver,
    ):
        wait_for_progress(tmp_path)
        redis_server.restart()
        assert driver.wait(120) == 0
    assert_schedule_invariants(tmp_path)
    assert [qfleet.status(tmp_path)[name] for name in ("restarts", "lost_episodes")] == [0, 0]


def test_repeatedly_killed_actor_fails_run_as_crash_loop(tmp_path):
    with start_training(tmp_path, *SMALL_RUN_OVERRIDES, "steps=1G", "checkpoint.interval_s=0.3") as driver:
        wait_for_progress(tmp_path)

        def kill_actors():
            for process in qfleet.status(tmp_path)["processes"]:
                if process["role"] == "actor":
                    with suppress(ProcessLookupError):
                        os.kill(process["pid"], signal.SIGKILL)
            return driver.poll()

        assert wait_until(kill_actors, timeout_s=120) == 1
    summary = qfleet.status(tmp_path)
    assert (summary["status"], summary["processes"]) == ("failed", [])
    assert "crash loop" in summary["reason"]
    assert "Actor 0 died" in summary["reason"]
    stop_override = f"stop_at={summary['env_steps'] + 100}"
    result = run_cli("resume", tmp_path, stop_override, "runtime=serial")
    assert "Resuming from the checkpoint" in result.stderr
    assert result.returncode == 0
