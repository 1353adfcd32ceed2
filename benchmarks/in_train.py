"""Measures `update_s` in training runs on the Ray runtime, with one learner thread.

python -m benchmarks.in_train
"""

from dataclasses import astuple

from benchmarks import learner, scripted
from benchmarks.runs import measure_run

COMMON_OVERRIDES = ["learner.threads=1", "eval.interval=1G", "eval.episodes=1", "log_interval=200"]


def compare_with_padded_learner(case):
    """Print the update time of `case` in each precision, and its speedup over the padded learner."""
    spec, _, ensemble_size, _ = learner.CASES[case]
    padded_s, _ = learner.measure_in_subprocess(case, "padded", 1, "cpu")
    env_settings = {"env": scripted.ENV, "env_args.sizes": list(astuple(spec)[:4]), "steps": 13_000}
    paper_settings = {"ensemble": ensemble_size, "batch_size": 128, "episodes_per_update": 4}
    for precision in learner.get_precisions("cpu"):
        update_s = measure_run(
            *COMMON_OVERRIDES, env_settings, {"learner": paper_settings | {"precision": precision}}
        )["update_s"]
        print(f"{case} {precision}: {update_s * 1e3:,.0f} ms, {padded_s / update_s:.1f}×", flush=True)


def measure_full_buffer(capacity):
    """Print the update time and throughput with a full buffer. ε stays 1 to keep the episodes stationary."""
    overrides = f"replay.capacity={capacity}", f"steps={9 * capacity + 100_000}", "actors.epsilon_finish=1"
    infrequent_updates = "learner.batch_size=128", "learner.episodes_per_update=64", "log_interval=2000"
    result = measure_run(
        *COMMON_OVERRIDES, *overrides, *infrequent_updates, row_filter=lambda row: row["episodes"] > capacity
    )
    print(
        f"buffer of {capacity}: {result['update_s'] * 1e3:.1f} ms, {result['steps_per_s']:,.0f} steps/s",
        flush=True,
    )


if __name__ == "__main__":
    for name in "aeqmix", "qmix", "10v11":
        compare_with_padded_learner(name)
    for size in 5000, 50_000:
        measure_full_buffer(size)
