"""Prints the final scores of algorithms for each seed.

python -m benchmarks.learning --seeds 3 --algo gvr qmix -- env=matrix/3x3

A run's score is the mean of its evaluations in the last 10% of its steps.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

import qfleet
from qfleet.learner.registry import ALGORITHMS
from qfleet.runs.directory import RunDirectory


def train_and_score(overrides, algo, seed, out):
    """Train one run in a subdirectory of `out`, and return its scores and its wall time."""
    summary = qfleet.train(*overrides, algo=algo, seed=seed, out=Path(out, f"{algo}-{seed}"), progress=False)
    evaluations = [row for row in RunDirectory(summary["out"]).read_metrics() if "test_return_mean" in row]
    final_evaluations = [row for row in evaluations if row["env_steps"] > 0.9 * summary["stop_at"]]
    metric_names = {"return": "test_return_mean", "wins": "test_battle_won_mean"}
    scores = {
        name: fmean(row[key] for row in final_evaluations)
        for name, key in metric_names.items()
        if key in summary
    }
    return scores | {"seconds": summary["wall_s"]}


def main():
    """Train each algorithm with each seed, and print one line of scores per algorithm."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--algo", nargs="+", default=list(ALGORITHMS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="number of concurrent runs")
    parser.add_argument("--out", help="directory in which to keep the runs")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool,
    ):
        runs = {
            run: pool.submit(train_and_score, args.overrides, *run, args.out or temporary_directory)
            for run in product(args.algo, seeds)
        }
        for algo in args.algo:
            scores = [runs[algo, seed].result() for seed in seeds]
            cells = [
                f"{name} {fmean(run[name] for run in scores):.3g}"
                + (f" ({' '.join(f'{run[name]:.3g}' for run in scores)})" if name != "seconds" else "")
                for name in scores[0]
            ]
            print(f"{algo:<13}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
