"""Times `qfleet report` on synthetic runs of 1,000 evaluations and 5,000 training rows each.

python -m benchmarks.report 1x100x5 50x2x5 10x10x5

Each argument is TASKSxMETHODSxSEEDS. Each run needs about 3 MB of temporary disk space.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

import qfleet
from qfleet.config.serialization import encode_config
from qfleet.runs.directory import CONFIG_FILE, METRICS_FILE, SUMMARY_FILE

STEPS, EVALUATIONS, ROWS_PER_EVALUATION = 10_000_000, 1000, 5
SCHEDULE_METRICS = "td_lambda", "epsilon"
TRAINING_METRICS = (
    *("return_mean", "return_std", "ep_length_mean", "battle_won_mean", "policy_lag", "loss", "grad_norm"),
    *("td_error_abs", "q_taken_mean", "target_mean", "update_s"),
)


@cache
def format_training_metrics():
    """Return the JSON fields that no curve reads. They are constant, but as long as a real run's."""
    rng = np.random.default_rng(0)
    return json.dumps({name: rng.random() for name in SCHEDULE_METRICS + TRAINING_METRICS})[1:-1]


def write_run(directory, task, method, seed):
    """Write the config, metrics and summary of one synthetic run to `directory`."""
    config = qfleet.load_config(
        env=f"skirmish/protoss_5_vs_{5 + task}",
        algo=("qmix", "aeqmix")[method % 2],
        learner={"lr": round(1e-3 + method // 2 * 1e-4, 6)},
        steps=STEPS,
        seed=seed,
        out=directory,
    )
    rng = np.random.default_rng([task, method, seed])
    final_win_rate = np.random.default_rng([task, method]).uniform(0.3, 0.9) + rng.normal(0, 0.03)
    grid = np.linspace(0, STEPS, EVALUATIONS + 1)
    win_rates = rng.binomial(32, final_win_rate * (1 - np.exp(-grid / STEPS * rng.uniform(4, 7)))) / 32
    lines = []
    for step in range(0, STEPS + 1, STEPS // EVALUATIONS // ROWS_PER_EVALUATION):
        prefix = (
            f'{{"env_steps": {step}, "episodes": {step // 60}, "updates": {step // 240}, "greedy_steps": 0'
        )
        prefix += f', "wall_s": {5 + step / (3000 - method % 2 * 1000):.3f}'
        lines.append(f"{prefix}, {format_training_metrics()}}}\n")
        if step % (STEPS // EVALUATIONS) == 0:
            win_rate = win_rates[step * EVALUATIONS // STEPS]
            scores = f'"test_return_mean": {8 + 12 * win_rate}, "test_battle_won_mean": {win_rate}'
            lines.append(f'{prefix}, {scores}, "test_return_std": 3.25, "test_ep_length_mean": 61.5}}\n')
    directory.mkdir(parents=True)
    (directory / CONFIG_FILE).write_bytes(encode_config(config))
    (directory / METRICS_FILE).write_text("".join(lines))
    (directory / SUMMARY_FILE).write_text(json.dumps({"status": "finished", "env_steps": STEPS}))


def write_runs(root, shape):
    """Write one run under `root` for each task, method and seed of `shape`."""
    for run in product(*(range(int(size)) for size in shape.split("x"))):
        write_run(root / "-".join(map(str, run)), *run)


def get_children_cpu_s():
    """Return the CPU time of the child processes that have exited."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_report(shape):
    """Print the time and the input and output sizes of a report on runs of `shape`."""
    with tempfile.TemporaryDirectory() as directory:
        runs, out = Path(directory, "runs"), Path(directory, "report")
        write_runs(runs, shape)
        metrics_bytes = sum(path.stat().st_size for path in runs.glob(f"*/{METRICS_FILE}"))
        start_s, cpu_s = time.monotonic(), get_children_cpu_s()
        argv = [sys.executable, "-P", "-m", "qfleet", "report", runs, "--out", out]
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
        print(
            f"{shape:<10}{time.monotonic() - start_s:.1f} s, {get_children_cpu_s() - cpu_s:.1f} s of CPU, "
            f"{metrics_bytes / 1e9:.2f} GB of metrics, "
            f"a page of {(out / 'report.html').stat().st_size / 1e6:.1f} MB",
            flush=True,
        )


if __name__ == "__main__":
    for shape in sys.argv[1:] or ["1x100x5", "50x2x5", "10x10x5"]:
        measure_report(shape)
