"""Compares the throughput of runs whose environments sleep 12.5 ms per step with the ideal throughput.

python -m benchmarks.slow_simulators [key=value ...]

Both runs have the protoss 5v5 sizes and an ensemble of eight. The batch is small, so that the learner is not
the bottleneck. Only the first and last weights are evaluated, so that all environments run training episodes
throughout.
"""

import sys

from benchmarks import scripted
from benchmarks.runs import measure_run

DELAY_S = 0.0125
COMMON_OVERRIDES = ["learner.batch_size=8", "steps=80k", "eval.interval=1G", f"env_args.step_delay={DELAY_S}"]

if __name__ == "__main__":
    for env, env_count in (scripted.ENV, 32), ("skirmish/protoss_5_vs_5", 48):
        overrides = *COMMON_OVERRIDES, f"env={env}", f"actors.envs={env_count}", *sys.argv[1:]
        rate = measure_run(*overrides, row_filter=lambda row: row["env_steps"] >= 20_000)["steps_per_s"]
        print(
            f"{env_count} of {env}: {rate:,.0f} steps/s, {rate * DELAY_S / env_count:.1%} of the ideal",
            flush=True,
        )
