"""Measures how throughput scales with slow simulators, and where the learner, a shard and Redis saturate.

python -m benchmarks.scaling
"""

import csv
import subprocess
from contextlib import closing

import qfleet
from benchmarks.runs import measure_run
from qfleet.bench import replay
from qfleet.cluster.plan import load_env_spec
from qfleet.cluster.ray_runtime.local_cluster import start_local_ray
from qfleet.cluster.ray_runtime.redis_store import RedisServer
from qfleet.formats.episode_schema import EpisodeSchema

ENV, DELAY_S, ENVS_PER_ACTOR = "env=skirmish/protoss_5_vs_5", 0.05, 64
POLLS_PER_S, CONTROL_STATE_BYTES, WEIGHTS_BYTES = 100, 1000, 1_050_000


def measure_steps_per_s(env_count, *overrides):
    """Return the training throughput without evaluations, once each environment has run a few episodes."""
    actor_count = -(-env_count // ENVS_PER_ACTOR)
    actor_overrides = (
        f"actors.count={actor_count}",
        f"actors.envs={env_count // actor_count}",
        f"actors.max_lead={2 * env_count + 16}",
    )
    steps = max(2500, 450 * env_count)
    limits = f"stop_at={steps}", "eval.interval=1G", "eval.episodes=1", f"log_interval={steps // 200}"
    overrides = (
        ENV,
        f"env_args.step_delay={DELAY_S}",
        *actor_overrides,
        *limits,
        "learner.threads=1",
        *overrides,
    )
    return measure_run(*overrides, row_filter=lambda row: row["env_steps"] >= steps / 4)["steps_per_s"]


def measure_redis_reads_per_s(value_bytes, request_count):
    """Return the GET requests per second that `redis-benchmark` measures on a temporary local server."""
    with closing(RedisServer("127.0.0.1", "benchmark")) as server:
        port = server.url.rpartition(":")[2]
        flags = f"-p {port} -a benchmark -t set,get -d {value_bytes} -n {request_count} -c 64 --csv".split()
        rows = subprocess.run(["redis-benchmark", *flags], capture_output=True, text=True, check=True).stdout
        return next(float(row[1]) for row in csv.reader(rows.splitlines()) if row[0] == "GET")


def benchmark_runs():
    """Print the throughput of training runs with increasing numbers of environments."""
    with start_local_ray():
        for env_count in 8, 16, 32, 64, 128, 256, 512:
            rate = measure_steps_per_s(env_count, "algo=qmix", "learner.batch_size=8")
            print(
                f"{env_count} environments: {rate:,.0f} steps/s, "
                f"{rate * DELAY_S / env_count:.0%} of the ideal",
                flush=True,
            )
        for env_count in 8, 16:
            rate = measure_steps_per_s(env_count, "stop_at=11k", "log_interval=50")
            print(f"{env_count} environments under the paper's AEQMIX: {rate:,.0f} steps/s", flush=True)


def benchmark_components():
    """Print the capacities of one replay shard and of Redis."""
    for scenario in "5_vs_5", "20_vs_23":
        schema = EpisodeSchema(load_env_spec(qfleet.load_config(f"env=skirmish/protoss_{scenario}")))
        step_bytes = schema.get_episode_bytes(1) - schema.get_episode_bytes(0)
        rate = replay.measure_replay_throughput(schema.spec, 5 * 10**8)["in_bytes_per_s"] / step_bytes
        print(f"A shard accepts {rate:,.0f} steps/s at {scenario}", flush=True)
    actor_count = measure_redis_reads_per_s(CONTROL_STATE_BYTES, 200_000) / POLLS_PER_S
    print(f"Redis serves the polls of {actor_count:,.0f} actors")
    weights_bytes_per_s = measure_redis_reads_per_s(WEIGHTS_BYTES, 2000) * WEIGHTS_BYTES
    print(f"Redis serves weights at {weights_bytes_per_s / 1e6:,.0f} MB/s")


if __name__ == "__main__":
    benchmark_runs()
    benchmark_components()
