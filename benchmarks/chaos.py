"""Measures recovery times in the quick start while random processes are killed with SIGKILL.

python -m benchmarks.chaos [KILLS] [key=value ...]

Each kill happens at a step that is sampled in advance. A recovery lasts until `qfleet status` lists the
replacement process and shows new steps, so it is overestimated by up to a second.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from statistics import median

import qfleet

OVERRIDES = "actors.count=2", "replay.shards=2", "checkpoint.interval_s=2", "stop_at=250k"
ROLES = "actor", "shard", "learner", "redis"


def wait_for_status(out, driver, condition):
    """Return the first status that lists all 6 processes and satisfies `condition`.

    The result is None if the run ends first.
    """
    while driver.poll() is None:
        with suppress(qfleet.ConfigError):
            if len((status := qfleet.status(out))["processes"]) == 6 and condition(status):
                return status
        time.sleep(0.05)
    return None


def measure_recovery_s(out, driver, step, rng, role):
    """Kill a process of `role` at `step`, and return the recovery time, or None if the run ends first."""
    if not (status := wait_for_status(out, driver, lambda status: status["env_steps"] >= step)):
        return None
    target = rng.choice([process for process in status["processes"] if process["role"] == role])
    os.kill(target["pid"], signal.SIGKILL)
    start_s = time.monotonic()
    replaced_status = wait_for_status(out, driver, lambda status: target not in status["processes"])
    next_status = replaced_status and wait_for_status(
        out, driver, lambda status: status["written_at"] > replaced_status["written_at"]
    )
    progressed_status = next_status and wait_for_status(
        out, driver, lambda status: status["env_steps"] > next_status["env_steps"]
    )
    return progressed_status and time.monotonic() - start_s


def main(kill_count=50, *overrides):
    """Train while killing `kill_count` processes, and print each role's recovery times."""
    rng, recovery_times = random.Random(0), defaultdict(list)
    steps = qfleet.load_config(*OVERRIDES, *overrides).last_step
    with tempfile.TemporaryDirectory() as out:
        argv = [sys.executable, "-P", "-m", "qfleet", "train", *OVERRIDES, *overrides, f"out={out}"]
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
            for step in sorted(rng.uniform(0.01, 0.6) * steps for _ in range(int(kill_count))):
                if elapsed_s := measure_recovery_s(out, driver, step, rng, role := rng.choice(ROLES)):
                    recovery_times[role].append(elapsed_s)
        summary = qfleet.status(out)
    for role, durations in recovery_times.items():
        print(
            f"{role}: {len(durations)} kills, median recovery {median(durations):.1f} s, "
            f"max {max(durations):.1f} s"
        )
    names = (
        "status",
        "reason",
        "restarts",
        "lost_episodes",
        "episodes",
        "updates",
        "wall_s",
        "test_battle_won_mean",
    )
    print({name: summary[name] for name in names if name in summary})


if __name__ == "__main__":
    main(*sys.argv[1:])
