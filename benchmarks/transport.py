"""Measures the throughput of a replay shard, and the traffic of shards and Redis during training.

python -m benchmarks.transport
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median

import redis

import qfleet
from qfleet.bench import replay
from qfleet.cluster.actor_builder import build_actor
from qfleet.cluster.plan import ResumePoint, make_plan
from qfleet.cluster.ray_runtime.redis_store import RedisServer, RedisStore
from qfleet.cluster.trainer_builder import build_trainer
from qfleet.core.specs import EnvSpec
from qfleet.messaging.control_channel import ControlChannel
from qfleet.replay_service.reader import ReplayReader
from qfleet.replay_service.server import ShardServer
from qfleet.replay_service.shard import Shard
from qfleet.replay_service.writer import ReplayWriter
from qfleet.system.storage import LocalStorage


def benchmark_shard():
    """Print the median and the range of each shard metric over three trials, for two episode sizes."""
    for name, spec in ("5v5", EnvSpec(5, 11, 92, 130, 200)), ("20v23", EnvSpec(20, 29, 389, 901, 200)):
        trials = [replay.measure_replay_throughput(spec, 2 * 10**9) for _ in range(3)]
        for metric in trials[0]:
            values = sorted(trial[metric] / (1 if metric == "memory_ratio" else 1e6) for trial in trials)
            label = metric.replace("bytes_per_s", "MB/s")
            print(f"{name} {label}: {median(values):.4g} ({values[0]:.4g} to {values[-1]:.4g})", flush=True)


def run_with_actors(actor_count, *overrides):
    """Train with a real trainer, gRPC shard and Redis, and actors that share one thread so that 64 fit.

    Returns the shard's metrics, and the bytes per second that Redis sent.
    """
    with ExitStack() as stack:
        enter = stack.enter_context
        out = enter(tempfile.TemporaryDirectory())
        plan = make_plan(
            qfleet.load_config("env=skirmish/protoss_5_vs_5", "eval.interval=1G", *overrides, out=out)
        )
        # Set after planning, because the memory estimate would count one process per actor.
        config = qfleet.load_config(plan.config, f"actors.count={actor_count}")
        plan = replace(plan, config=config, actor_assignments=plan.runtime.assign_actors(config))
        url, events = enter(closing(RedisServer("127.0.0.1", "secret"))).url, []
        channel = ControlChannel(RedisStore(url, ""), generation=1)
        shard = Shard(plan.episode_schema, plan.memory_limits.shard_bytes, LocalStorage(out))
        reader = enter(closing(ReplayReader(plan.episode_schema, "secret")))
        writer = enter(closing(ReplayWriter(plan.episode_schema, "secret")))
        reader.connect(
            [enter(closing(ShardServer(shard, plan.episode_schema, "127.0.0.1", "secret"))).address]
        )
        trainer = enter(build_trainer(plan, ResumePoint(), reader, channel, events.append))
        actors = [
            enter(build_actor(plan, assignment, writer, channel, events.append))
            for assignment in plan.actor_assignments
        ]

        def run_trainer():
            while not trainer.is_finished:
                trainer.request_checkpoint_if_due()
                trainer.step(0.01)

        start_s, trainer_future = time.monotonic(), enter(ThreadPoolExecutor(1)).submit(run_trainer)
        while not trainer_future.done():
            for actor in actors:
                actor.sync_with_learner()
                actor.step(0.001 / actor_count)
        trainer_future.result()
        sent_bytes = redis.Redis.from_url(url).info("stats")["total_net_output_bytes"]
        return shard.get_metrics(), sent_bytes / (time.monotonic() - start_s)


if __name__ == "__main__":
    benchmark_shard()
    shard_metrics, _ = run_with_actors(1, "algo=vdn", "learner.hidden=16", "steps=400k")
    transfer_ratio = shard_metrics["sent_bytes_total"] / shard_metrics["received_bytes_total"]
    print(
        f"bytes to the learner: {transfer_ratio:.3f} of those in {shard_metrics['episodes_total']} episodes"
    )
    _, rate = run_with_actors(64, "actors.envs=1", "learner.batch_size=4", "steps=40k")
    print(f"weights to 64 actors: {rate / 1e6:.1f} MB/s")
