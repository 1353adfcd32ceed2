"""Compares the update times of the packed and the padded learner, on the same episodes and threads.

python -m benchmarks.learner [--threads N] [--device cuda] [--entity] [CASE ...]
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import torch

from qfleet.bench.learner import make_random_episodes, make_update_function, measure_median_s
from qfleet.core.specs import EnvSpec
from qfleet.envs.smac_scenarios import parse_scenario
from qfleet.formats.synthetic import get_benchmark_lengths
from qfleet.learner.config import LearnerConfig
from qfleet.learner.kernels.cpu.simd import HAS_NATIVE_BFLOAT16
from qfleet.learner.kernels.dispatch import get_torch_thread_count
from qfleet.learner.learner import Learner
from qfleet.learner.registry import ALGORITHMS
from tests.reference import padded_reference

SPEC_5V5 = replace(parse_scenario("protoss_5_vs_5").spec, episode_limit=2000)
STANDARD_LENGTHS = get_benchmark_lengths()
# Each case is an EnvSpec, the episode lengths, the ensemble size and the hidden size.
COMPARED_CASES = {
    "aeqmix": (SPEC_5V5, STANDARD_LENGTHS, 8, 64),
    "qmix": (SPEC_5V5, STANDARD_LENGTHS, 1, 64),
    "10v11": (EnvSpec(10, 17, 191, 327, 200), STANDARD_LENGTHS, 8, 64),
    "10v11-qmix": (EnvSpec(10, 17, 191, 327, 200), STANDARD_LENGTHS, 1, 64),
    "20v23": (parse_scenario("protoss_20_vs_23").spec, STANDARD_LENGTHS, 8, 64),
    "football": (EnvSpec(4, 19, 115, 460, 200), STANDARD_LENGTHS, 2, 256),
    "equal": (SPEC_5V5, [60] * 128, 8, 64),
    "short": (SPEC_5V5, [1, 2] * 64, 8, 64),
    "uneven": (SPEC_5V5, [5] * 124 + [200] * 4, 8, 64),
}
PACKED_ONLY_CASES = {
    "batch-x10": (SPEC_5V5, STANDARD_LENGTHS * 10, 8, 64),
    "length-x10": (SPEC_5V5, [10 * length for length in STANDARD_LENGTHS], 8, 64),
}
CASES = COMPARED_CASES | PACKED_ONLY_CASES


def get_precisions(device):
    """Return the precisions to benchmark: bfloat16 only if `device` supports it natively."""
    return ["float32", *["bfloat16"] * (device == "cuda" or HAS_NATIVE_BFLOAT16)]


def make_padded_update_function(spec, config, episodes, device):
    """Return a function that runs one update of the padded reference learner on `episodes`."""
    learner = padded_reference.PaddedLearner(spec, "qmix", config)
    learner.online.to(device), learner.target.to(device)
    batch = SimpleNamespace(
        **{name: tensor.to(device) for name, tensor in vars(padded_reference.pad_episodes(episodes)).items()}
    )
    return lambda: float(learner.update(batch, 0.5)["loss"])


def measure_update(case, variant, threads, device, queued_updates=1, agent="gru"):
    """Return the seconds per update and the device's peak memory. `variant` is `padded` or a precision."""
    spec, lengths, ensemble_size, hidden = CASES[case]
    torch.set_num_threads(threads)
    config, episodes = (
        LearnerConfig(ensemble=ensemble_size, hidden=hidden, threads=threads),
        make_random_episodes(spec, lengths),
    )
    if variant == "padded":
        elapsed_s = measure_median_s(make_padded_update_function(spec, config, episodes, device), seconds=3)
    else:
        config = config.model_copy(update={"precision": variant, "device": device, "agent": agent})
        torch.set_num_threads(get_torch_thread_count(config))
        update = make_update_function(
            Learner(spec, ALGORITHMS["aeqmix"], config, seed=0), episodes, queued_updates
        )
        elapsed_s = measure_median_s(update, seconds=3) / queued_updates
    if device == "cuda":
        return elapsed_s, torch.cuda.max_memory_allocated()
    return elapsed_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_in_subprocess(*args):
    """Call `measure_update` in a new process, so that the peak memory is that of one case."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(measure_update, *args).result()


def main():
    """Print the update time and the peak memory of each case on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--queued", type=int, default=1, help="updates between GPU synchronizations")
    parser.add_argument("--entity", action="store_true", help="compare the entity agent with the GRU")
    args = parser.parse_args()
    for case in args.cases or CASES:
        if args.entity:
            gru, entity = (
                measure_in_subprocess(case, "float32", args.threads, args.device, args.queued, agent)
                for agent in ("gru", "entity")
            )
            cells = [
                f"{elapsed_s * 1e3:,.2f} ms {peak_bytes / 1e9:.1f} GB"
                for elapsed_s, peak_bytes in (gru, entity)
            ]
            print(f"{case:<11} gru {cells[0]} | entity {cells[1]} {entity[0] / gru[0]:.2f}×", flush=True)
            continue
        is_compared = case in COMPARED_CASES
        variants = ["padded"] * is_compared + get_precisions(args.device)
        results = {
            variant: measure_in_subprocess(case, variant, args.threads, args.device, args.queued)
            for variant in variants
        }
        cells = [
            f"{variant} {elapsed_s * 1e3:,.2f} ms {peak_bytes / 1e9:.1f} GB"
            + (f" {results['padded'][0] / elapsed_s:.1f}×" if is_compared and variant != "padded" else "")
            for variant, (elapsed_s, peak_bytes) in results.items()
        ]
        print(f"{case:<11}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
