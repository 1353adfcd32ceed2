"""Plots the diagnostics of Figures 1 and 4 of the AEQMIX paper.

python -m benchmarks.diagnostics IMAGE [key=value ...]

It also prints each curve's mean over the second half of its run.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from matplotlib.figure import Figure

import qfleet
from qfleet.runs.directory import RunDirectory
from qfleet.system.resources import get_cpu_count

STEPS, BINS = 300_000, 15
COMMON_OVERRIDES = {
    "env": "skirmish/protoss_5_vs_5",
    "steps": STEPS,
    "runtime": "serial",
    "eval.interval": STEPS,
    "learner": {"batch_size": 32, "episodes_per_update": 8, "threads": 1},
}
ENSEMBLE_SIZES, LAMBDAS = (8, 4, 2), (0, 0.4, 0.8)
RUNS = {
    f"M = {m}": ["algo=eqmix", f"learner.ensemble={m}", "learner.diagnostics.variance=true"]
    for m in ENSEMBLE_SIZES
}
RUNS |= {
    f"λ = {x}": ["algo=qmix", f"learner.td_lambda={x}", "learner.diagnostics.target_error=true"]
    for x in LAMBDAS
}
RUNS["λ = 0.4"] += ["learner.diagnostics.unseen=true", "learner.diagnostics.central_q=true"]
# Each curve is a label, a run and a metric.
PANELS = {
    "Fraction of unseen pairs": [(kind, "λ = 0.4", f"unseen_{kind}_share") for kind in ("joint", "factored")],
    "Target estimation error, λ = 0.4": [
        ("QMIX", "λ = 0.4", "tee"),
        ("centralized Q", "λ = 0.4", "central_tee"),
    ],
    "QMIX's target estimation error": [(f"λ = {x}", f"λ = {x}", "tee") for x in LAMBDAS],
    "Error of one-step targets": [(f"λ = {x}", f"λ = {x}", "tee_one_step") for x in LAMBDAS],
    "Variance of EQMIX's bootstrap": [
        (f"M = {m}", f"M = {m}", "ensemble_variance") for m in ENSEMBLE_SIZES[::-1]
    ],
}


def collect_metrics(overrides, run):
    """Train the variant `RUNS[run]` with `overrides`, and return its metric rows."""
    with tempfile.TemporaryDirectory() as out:
        qfleet.train(COMMON_OVERRIDES, *RUNS[run], *overrides, out=out, progress=False)
        return RunDirectory(out).read_metrics()


def main(image_path, *overrides):
    """Train each of RUNS with `overrides`, and save the plots of PANELS to `image_path`."""
    with ProcessPoolExecutor(get_cpu_count(), multiprocessing.get_context("spawn")) as pool:
        rows = dict(zip(RUNS, pool.map(partial(collect_metrics, overrides), RUNS), strict=True))
    figure = Figure((11, 5.6), dpi=100, layout="constrained")
    panels = figure.subplot_mosaic("aaabbb;ccddee").values()
    for axes, (title, curves) in zip(panels, PANELS.items(), strict=True):
        for label, run, name in curves:
            points = np.array([(row["env_steps"] / 1000, row[name]) for row in rows[run] if name in row])
            axes.plot(
                *np.transpose([bin_points.mean(axis=0) for bin_points in np.array_split(points, BINS)]),
                label=label,
            )
            print(f"{title}, {label}: {points[len(points) // 2 :, 1].mean():.3g}")
        axes.set(title=title, xlabel="thousand steps", ylim=(0, None))
        axes.legend(frameon=False)
    figure.savefig(image_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
