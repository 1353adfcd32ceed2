"""Times each command and Python entry point, on a small and a large input.

python -m benchmarks.interfaces

Commands are timed as whole processes, with compiled kernels. Functions are timed after a warm-up call.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import qfleet

SIZES = {
    "small": {"env": "skirmish/zerg_3_vs_3", "grid": 1, "matrix_args": "env_args.agents=2"},
    "large": {"env": "skirmish/zerg_24_vs_26", "grid": 50, "matrix_args": "env_args.agents=6"},
}
COMMANDS = [
    "--help",
    "list",
    "train env={env} learner.lr=fast",
    "train env={env} runtime=serial steps=100 eval.episodes=2 replay.capacity=200 out=run",
    "resume run stop_at=200",
    "status run",
    "sweep sweep.yaml --dry-run",
    "sweep sweep.yaml --index 0",
    "status runs/sweep",
    "doctor {env} replay.capacity=200",
    "analyze matrix/random {matrix_args}",
    "eval run",
    "watch run",
    "export run --out policy",
    "report run",
]


def measure_call_s(function):
    """Return the duration of one call of `function`."""
    start_s = time.perf_counter()
    function()
    return time.perf_counter() - start_s


def measure_command_s(command):
    """Return the duration of `qfleet COMMAND`. The command with `learner.lr=fast` must exit with code 2."""
    argv = [Path(sys.executable).with_name("qfleet"), *command.split()]
    start_s, completed = time.perf_counter(), subprocess.run(argv, capture_output=True, text=True)
    assert completed.returncode == 2 * ("fast" in command), completed.stderr
    return time.perf_counter() - start_s


def measure_interfaces(size):
    """Yield the name and the duration of each command and function, for one entry of SIZES."""
    learning_rates = [1e-5 * (1 + index) for index in range(size["grid"])]
    Path("sweep.yaml").write_text(
        f"base: {{env: {size['env']}, runtime: serial, steps: 100, eval.episodes: 2, replay.capacity: 200}}\n"
        f"grid: {{algo: [qmix, aeqmix], seed: {[*range(size['grid'])]}, learner.lr: {learning_rates}}}"
    )
    for command in COMMANDS:
        yield command, measure_command_s(command.format(**size))
    policy = qfleet.load_policy("run")
    spec = policy.spec
    arguments = (
        np.zeros((spec.n_agents, spec.obs_size), np.float32),
        np.ones((spec.n_agents, spec.n_actions), bool),
    )
    calls = {
        "load_config": lambda: qfleet.load_config("run/config.yaml"),
        "load_metrics": lambda: qfleet.load_metrics("run"),
        "load_policy": lambda: qfleet.load_policy("run"),
        "1,000 calls of act": lambda: [policy.act(*arguments) for _ in range(1000)],
    }
    for name, call in calls.items():
        call()
        yield name, measure_call_s(call)


def measure_first_update_s():
    """Return the time from the launch of the quick start until its summary shows an update."""
    with subprocess.Popen(
        [sys.executable, "-m", "qfleet", "train", "out=first"], stdout=subprocess.DEVNULL
    ) as run:
        start_s = time.perf_counter()
        while not (Path("first/summary.json").exists() and qfleet.status("first")["updates"]):
            assert run.poll() is None
            time.sleep(0.1)
        elapsed_s = time.perf_counter() - start_s
        run.terminate()
    return elapsed_s


if __name__ == "__main__":
    timings = {}
    for size in SIZES.values():
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            for name, elapsed_s in measure_interfaces(size):
                timings.setdefault(name, []).append(f"{elapsed_s:7.3f}")
    for name, cells in timings.items():
        print(*cells, name)
    for kernels in "compiled", "not yet compiled":
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            if kernels != "compiled":
                os.environ["NUMBA_CACHE_DIR"] = directory
            print(f"Quick start's first update, with kernels {kernels}: {measure_first_update_s():.1f} s")
