"""Times each algorithm's update on the standard batch, with one thread.

python -m benchmarks.methods [CASE ...]

The FLOP estimate is QMIX's time (AEQMIX's, for eight utility networks) times the ratio of the matmul FLOPs,
as torch counts them in the reference implementation. Baseline and case alternate, to equalize timing noise.
"""

import sys
import time
from statistics import median
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

import qfleet
from benchmarks.learner import SPEC_5V5, STANDARD_LENGTHS
from qfleet.bench.learner import make_random_episodes, make_update_function
from qfleet.learner import learner as learner_module
from qfleet.learner.kernels.dispatch import get_reference_kernels
from qfleet.learner.registry import ALGORITHMS

CASES = {algo: [f"algo={algo}"] for algo in ALGORITHMS} | {
    "8 mixers": ["algo=qmix", "learner.mixers=8"],
    "min": ["algo=aeqmix", "learner.bootstrap=min"],
    "dropout": ["algo=aeqmix", "learner.bootstrap=average_first", "learner.mixer_dropout=0.1"],
}
ROUNDS = 5


def build_update_function(case, precision="float32"):
    """Return a warmed-up update function for `case`, and its ensemble size."""
    common = "env=skirmish/protoss_5_vs_5", "learner.device=cpu", "learner.threads=1"
    config = qfleet.load_config(*common, *CASES[case], learner={"precision": precision})
    learner = learner_module.Learner(SPEC_5V5, config.algorithm, config.learner, seed=0)
    update = make_update_function(learner, make_random_episodes(SPEC_5V5, STANDARD_LENGTHS))
    for _ in range(3):  # GVR fills the superior buffer, from which it replays a second batch.
        update()
    return update, learner.policy_network.ensemble_size


def count_flops(case):
    """Return the FLOPs of one update of `case`, and its ensemble size."""
    with patch.object(learner_module, "select_kernels", lambda *_: get_reference_kernels(False)):
        update, ensemble_size = build_update_function(case)
    with FlopCounterMode(display=False) as counter:
        update()
    return counter.get_total_flops(), ensemble_size


def measure_interleaved(*updates):
    """Call the `updates` in turn for ROUNDS rounds, and return the median duration of each."""
    durations = [[] for _ in updates]
    for _ in range(ROUNDS):
        for update, update_durations in zip(updates, durations, strict=True):
            start_s = time.perf_counter()
            update()
            update_durations.append(time.perf_counter() - start_s)
    return map(median, durations)


if __name__ == "__main__":
    torch.set_num_threads(1)
    baselines = {
        ensemble_size: (build_update_function(case)[0], count_flops(case)[0])
        for ensemble_size, case in ((1, "qmix"), (8, "aeqmix"))
    }
    for case in sys.argv[1:] or CASES:
        flops, ensemble_size = count_flops(case)
        baseline_update, baseline_flops = baselines[ensemble_size]
        baseline_s, float32_s, bfloat16_s = measure_interleaved(
            baseline_update, build_update_function(case)[0], build_update_function(case, "bfloat16")[0]
        )
        print(
            f"{case:<13}{flops / 1e9:6.1f} GFLOP  float32 {float32_s * 1e3:4.0f} ms  "
            f"bfloat16 {bfloat16_s * 1e3:4.0f} ms  "
            f"{float32_s / (baseline_s * flops / baseline_flops):.2f}× the FLOP estimate",
            flush=True,
        )
