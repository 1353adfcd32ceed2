"""Measures each process's memory and the run directory's size during a long run.

python -m benchmarks.soak [MINUTES] [key=value ...]

The run has the 5v5 sizes and a buffer of 5,000 episodes. The time after the buffer has filled and been
replaced once is split into thirds, and the median of each is printed. Memory is resident memory that is not
file-backed, because the kernel can reclaim file-backed pages at any time.
"""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import qfleet

OVERRIDES = (
    "env=skirmish/protoss_5_vs_5",
    "steps=1G",
    "learner.batch_size=32",
    "learner.episodes_per_update=16",
    "learner.threads=1",
)


def measure_sizes(out, driver, status):
    """Return the bytes of memory for each process role, and of disk for each kind of file."""
    roles = {process["pid"]: process["role"] for process in status["processes"]} | {driver.pid: "driver"}
    sizes = defaultdict(int)
    for pid in {*roles, *(child.pid for child in psutil.Process(driver.pid).children(recursive=True))}:
        memory = psutil.Process(pid).memory_info()
        sizes[roles.get(pid, "Ray")] += memory.rss - memory.shared
    for path in Path(out).rglob("*"):
        is_metrics_file = path.name == "metrics.jsonl" or "tensorboard" in path.parts
        sizes["metrics files" if is_metrics_file else "other files"] += path.stat().st_size
    return sizes


def main(minutes=30, *overrides):
    """Train for `minutes`, sample the memory and disk usage every 5 s, and print their medians."""
    samples, overrides = defaultdict(list), [*OVERRIDES, *overrides, f"max_wall_s={60 * float(minutes)}"]
    capacity = qfleet.load_config(*overrides).replay.capacity
    with tempfile.TemporaryDirectory() as out:
        argv = [sys.executable, "-P", "-m", "qfleet", "train", *overrides, f"out={out}"]
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as driver:
            while driver.poll() is None:
                time.sleep(5)
                with suppress(qfleet.ConfigError, psutil.Error, FileNotFoundError):
                    if (status := qfleet.status(out))["episodes"] > 2 * capacity:
                        for name, size in measure_sizes(out, driver, status).items():
                            samples[name].append(size / 1e6)
        summary = qfleet.status(out)
    print({name: summary[name] for name in ("wall_s", "env_steps", "episodes", "updates", "restarts")})
    for name, values in samples.items():
        thirds = ", ".join(f"{np.median(third):,.1f}" for third in np.array_split(values, 3))
        print(f"{name}: {thirds} MB; max {max(values):,.1f}; {len(values)} samples")


if __name__ == "__main__":
    main(*sys.argv[1:])
