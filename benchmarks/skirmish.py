"""Measures the steps per CPU second of vectorized environments under a random policy.

python -m benchmarks.skirmish [ENV ...]

Only `reset` and `step` are timed, so the time includes episode starts and excludes action selection.
"""

import argparse
import time
from typing import cast

import numpy as np

from qfleet.envs.family import InProcessFamily
from qfleet.envs.interface import VectorEnvironment
from qfleet.envs.registry import resolve_env


def measure_steps_per_s(env: VectorEnvironment, rounds: int) -> float:
    """Step all environments of `env` for `rounds` steps, and return the steps per CPU second."""
    rng = np.random.default_rng(0)
    step_batch = env.step_batch
    env_indices = ended_indices = np.arange(step_batch.size)
    cpu_s = 0.0
    for _ in range(rounds):
        if len(ended_indices):
            seeds = rng.integers(2**31, size=len(ended_indices))
            start_s = time.process_time()
            env.reset(ended_indices, seeds)
            cpu_s += time.process_time() - start_s
        actions = np.where(step_batch.available, rng.random(step_batch.available.shape), -1).argmax(-1)
        start_s = time.process_time()
        env.step(env_indices, actions)
        cpu_s += time.process_time() - start_s
        ended_indices = env_indices[step_batch.terminated | step_batch.truncated]
    return rounds * len(env_indices) / cpu_s


def main() -> None:
    """Print the throughput of each environment on the command line, at each of `--sizes`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "envs", nargs="*", default=[f"skirmish/{race}_5_vs_5" for race in ("protoss", "terran", "zerg")]
    )
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 16, 64], help="numbers of environments")
    parser.add_argument("--rounds", type=int, default=3000, help="steps per environment")
    options = parser.parse_args()
    for name in options.envs:
        env_config = resolve_env(name, {})
        family = env_config.family
        if not family.is_vectorized:
            parser.error(f"{name} is not a vectorized environment")
        for size in options.sizes:
            env = cast(InProcessFamily, family).make_env(env_config.scenario, env_config.args, size)
            measure_steps_per_s(env, rounds=2)  # Triggers JIT compilation.
            steps_per_s = measure_steps_per_s(env, options.rounds)
            print(f"{env_config.name:28} {size:4} environments {steps_per_s:10,.0f} steps/s")


if __name__ == "__main__":
    main()
