"""Measures the gRPC throughput of one replay shard. Run as a module, this file is the shard's process."""

import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import cycle

import numpy as np
import psutil

from qfleet.core.specs import EnvSpec
from qfleet.formats.episode import EpisodeId, encode_episode
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.formats.synthetic import get_benchmark_lengths, make_random_episode
from qfleet.protos.episode_pb2 import EpisodeMetadata, EpisodeRecord
from qfleet.replay_service.reader import ReplayReader
from qfleet.replay_service.server import ShardServer
from qfleet.replay_service.shard import Shard
from qfleet.replay_service.writer import ReplayWriter
from qfleet.system.storage import LocalStorage

_GROUP_SIZE = 64
"""Number of episodes that are inserted or fetched together."""
_MAX_GROUPS = 300


def _insert_episodes(
    writer: ReplayWriter, reader: ReplayReader, ids: Sequence[EpisodeId], templates: Sequence[bytes]
) -> None:
    """Insert one of the encoded `templates` under each of `ids`, and wait until the shard has them all."""
    for id, template in zip(ids, cycle(templates)):  # In protobuf, appending a message merges it.
        writer.insert(id, template + EpisodeRecord(metadata=EpisodeMetadata(key=id.key)).SerializeToString())
    pending_count = len(ids)
    while pending_count:
        writer.update_routing(reader.addresses, {ids[0].actor: ids[-1].sequence + 1})
        pending_count -= len(reader.poll_new_episodes(timeout_s=1))


def measure_replay_throughput(spec: EnvSpec, total_bytes: int) -> dict[str, float]:
    """Transfer about `total_bytes` of episodes in each of three phases, and return the throughputs.

    `filling_bytes_per_s` is for inserts into an empty shard, `out_bytes_per_s` for fetches, and
    `in_bytes_per_s` for inserts that each replace an episode. `memory_ratio` is the growth of the shard's
    resident memory over all phases, per stored byte.
    """
    schema, rng, secret = EpisodeSchema(spec), np.random.default_rng(0), secrets.token_hex()
    templates = [
        encode_episode(make_random_episode(spec, length, rng))
        for length in get_benchmark_lengths(_GROUP_SIZE, spec.episode_limit)
    ]
    group_bytes = sum(map(len, templates))
    group_count = min(max(total_bytes // group_bytes, 1), _MAX_GROUPS)
    initial_groups, replacement_groups = (
        [
            [EpisodeId(1, actor, group_index * _GROUP_SIZE + offset) for offset in range(_GROUP_SIZE)]
            for group_index in range(group_count)
        ]
        for actor in (0, 1)
    )
    argv = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shard:
        assert shard.stdin and shard.stdout
        print(json.dumps([asdict(spec), secret]), file=shard.stdin, flush=True)
        with closing(ReplayWriter(schema, secret)) as writer, closing(ReplayReader(schema, secret)) as reader:
            reader.connect([shard.stdout.readline().strip()])
            writer.update_routing(reader.addresses, {})
            initial_rss, timestamps = psutil.Process(shard.pid).memory_info().rss, [time.perf_counter()]
            for ids in initial_groups:
                _insert_episodes(writer, reader, ids, templates)
            timestamps.append(time.perf_counter())
            for ids in initial_groups:
                reader.fetch(ids)
            timestamps.append(time.perf_counter())
            for old_ids, new_ids in zip(initial_groups, replacement_groups, strict=True):
                reader.delete(old_ids)
                _insert_episodes(writer, reader, new_ids, templates)
            timestamps.append(time.perf_counter())
            rss_growth = psutil.Process(shard.pid).memory_info().rss - initial_rss
    names = "filling_bytes_per_s", "out_bytes_per_s", "in_bytes_per_s"
    rates = dict(zip(names, (group_count * group_bytes / np.diff(timestamps)).tolist(), strict=True))
    return rates | {"memory_ratio": rss_growth / (group_count * group_bytes)}


def _serve_shard() -> None:
    """Read the spec and the secret from stdin, print the shard's address, and serve until stdin closes."""
    spec_values, secret = json.loads(input())
    schema = EpisodeSchema(EnvSpec.from_dict(spec_values))
    with closing(
        ShardServer(Shard(schema, sys.maxsize, LocalStorage(os.devnull)), schema, "127.0.0.1", secret)
    ) as server:
        print(server.address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _serve_shard()
