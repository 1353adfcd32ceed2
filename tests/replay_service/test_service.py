"""The replay service, with real gRPC servers on loopback."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

from qfleet.core.errors import CorruptDataError
from qfleet.core.specs import EnvSpec
from qfleet.formats.episode import EpisodeId, decode_episode, encode_episode
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.formats.synthetic import make_random_episode
from qfleet.learner.training.episode_cache import EpisodeCache
from qfleet.protos.replay_pb2 import EpisodeBatch, EpisodeKeys, SaveRequest, SegmentFile, WatchRequest
from qfleet.protos.replay_pb2_grpc import ReplayStub
from qfleet.replay_service.connection import RequestRejectedError
from qfleet.replay_service.interface import ShardUnavailableError
from qfleet.replay_service.protocol import SECRET_HEADER
from qfleet.replay_service.reader import ReplayReader
from qfleet.replay_service.server import SERVICE_NAME, ShardServer
from qfleet.replay_service.shard import Shard
from qfleet.replay_service.writer import ReplayWriter
from qfleet.system.storage import LocalStorage
from tests.support.processes import wait_until

SPEC = EnvSpec(n_agents=3, n_actions=5, obs_size=7, state_size=9, episode_limit=50)
SCHEMA = EpisodeSchema(SPEC)
SECRET = "the secret"


class ReplayServiceHarness:
    """Shard servers, with a connected writer and reader."""

    def __init__(self, exit_stack, schema=SCHEMA, shard_count=1, max_bytes=10**9, directory=os.devnull):
        self.shards = [Shard(schema, max_bytes, LocalStorage(directory)) for _ in range(shard_count)]
        servers = [ShardServer(shard, schema, "127.0.0.1", SECRET) for shard in self.shards]
        self.servers = [exit_stack.enter_context(closing(server)) for server in servers]
        self.addresses = [server.address for server in servers]
        self.writer = exit_stack.enter_context(closing(ReplayWriter(schema, SECRET)))
        self.reader = exit_stack.enter_context(closing(ReplayReader(schema, SECRET)))
        self.writer.update_routing(self.addresses, {})
        self.reader.connect(self.addresses)

    def insert_episodes(self, episodes):
        """Insert `episodes`, and return their metadata once the reader has received all of it."""
        for episode in episodes:
            self.writer.insert(episode.id, encode_episode(episode))
        metadata = []
        wait_until(
            lambda: metadata.extend(self.reader.poll_new_episodes(0.1)) or len(metadata) >= len(episodes)
        )
        return metadata

    def sum_metric(self, name):
        """Return the sum of the metric `name` over all shards."""
        return sum(shard.get_metrics()[name] for shard in self.shards)

    def get_rejection_message(self, id, record):
        """Insert `record`, assert that the shard rejects it, and return the error message."""
        self.writer.insert(id, record)
        with pytest.raises(RequestRejectedError) as error_info:
            wait_until(lambda: self.writer.update_routing(self.addresses, {}))
        return str(error_info.value)


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


def make_episodes(lengths, spec=SPEC):
    rng = np.random.default_rng(0)
    return [
        make_random_episode(spec, length, rng, EpisodeId(1, 0, sequence), bool(sequence % 2))
        for sequence, length in enumerate(lengths)
    ]


def test_episodes_are_distributed_across_shards_and_round_trip_unpadded(exit_stack):
    service, episodes = ReplayServiceHarness(exit_stack, shard_count=3), make_episodes([1, 50, 7, 20, 3, 9])
    metadata = service.insert_episodes(episodes)
    assert sorted(metadata, key=lambda entry: entry.key.sequence) == [
        episode.metadata for episode in episodes
    ]
    assert [shard.get_metrics()["episodes"] for shard in service.shards] == [2, 2, 2]
    array_bytes = sum(SCHEMA.get_episode_bytes(len(episode.rewards)) for episode in episodes)
    assert 0 < service.sum_metric("bytes") - array_bytes < 64 * len(episodes)
    for record in service.reader.fetch([episode.id for episode in episodes]):
        actual = decode_episode(record, SCHEMA)
        np.testing.assert_equal(vars(actual), vars(episodes[actual.id.sequence]))


def test_full_length_protoss_20v23_episode_fits_message_limit(exit_stack):
    spec = EnvSpec(20, 29, 389, 901, 200)
    service, episodes = ReplayServiceHarness(exit_stack, EpisodeSchema(spec)), make_episodes([200, 200], spec)
    service.insert_episodes(episodes)
    assert service.reader.fetch([episode.id for episode in episodes]) == list(map(encode_episode, episodes))


def test_resend_is_ignored_even_after_delete(exit_stack):
    service, (first, second, third) = ReplayServiceHarness(exit_stack), make_episodes([4, 5, 6])
    service.insert_episodes([first, second])
    service.reader.delete([first.id])
    for episode in first, second:
        service.writer.insert(episode.id, encode_episode(episode))
    assert service.insert_episodes([third]) == [third.metadata]
    assert service.sum_metric("episodes") == 2
    with pytest.raises(RequestRejectedError, match="does not store"):
        service.reader.fetch([first.id])


def make_corrupter(name, index, value):
    """Return a function that sets `index` of an episode's array `name` to `value`, and encodes it."""

    def corrupt(episode):
        getattr(episode, name)[index] = value
        return encode_episode(episode)

    return corrupt


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (make_corrupter("obs", (2, 1, 0), np.nan), "obs contains a NaN or an infinity at step 2"),
        (make_corrupter("state", (4, 0), np.inf), "state contains a NaN or an infinity at step 4"),
        (make_corrupter("rewards", 3, np.nan), "rewards contains a NaN"),
        (make_corrupter("actions", (0, 0), 5), "outside 0..4"),
        (make_corrupter("available", (1, 2), False), "agent 2 took an unavailable action at step 1"),
        (
            lambda episode: encode_episode(replace(episode, obs=episode.obs[:, :, 1:])),
            "obs should be float32 of shape (5, 3, 7)",
        ),
        (
            lambda episode: encode_episode(replace(episode, truncated=False)),
            "neither terminated nor truncated",
        ),
        (lambda episode: encode_episode(make_episodes([51])[0]), "length is 51, outside 1..50"),
        (lambda episode: b"\xff\xff", "not an episode record"),
        (lambda episode: bytes(2**23), "larger than max"),
    ],
)
def test_invalid_episode_is_rejected_with_cause(exit_stack, corrupt, cause):
    service, (episode,) = ReplayServiceHarness(exit_stack), make_episodes([4])
    assert cause in service.get_rejection_message(episode.id, corrupt(episode))
    assert service.sum_metric("episodes") == 0


def test_full_shard_rejects_insert_without_evicting(exit_stack):
    first, second = make_episodes([10, 10])
    service = ReplayServiceHarness(exit_stack, max_bytes=len(encode_episode(first)))
    service.insert_episodes([first])
    assert "replay.max_bytes" in service.get_rejection_message(second.id, encode_episode(second))
    assert service.reader.fetch([first.id]) == [encode_episode(first)]


def test_every_rpc_requires_secret(exit_stack):
    channel = exit_stack.enter_context(grpc.insecure_channel(ReplayServiceHarness(exit_stack).addresses[0]))
    stub, health = ReplayStub(channel), health_pb2_grpc.HealthStub(channel)
    request = health_pb2.HealthCheckRequest(service=SERVICE_NAME)
    calls = [
        lambda metadata: health.Check(request, metadata=metadata),
        lambda metadata: stub.Insert(iter([EpisodeBatch()]), metadata=metadata),
        lambda metadata: next(stub.Watch(WatchRequest(), metadata=metadata, timeout=5)),
        lambda metadata: list(stub.Fetch(EpisodeKeys(), metadata=metadata)),
        lambda metadata: stub.Delete(EpisodeKeys(), metadata=metadata),
        lambda metadata: stub.FindMissing(EpisodeKeys(), metadata=metadata),
        lambda metadata: list(stub.Save(SaveRequest(), metadata=metadata)),
        lambda metadata: stub.Load(SegmentFile(), metadata=metadata),
        lambda metadata: stub.Restore(EpisodeBatch(), metadata=metadata),
    ]
    for call in calls:
        for metadata in [], [(SECRET_HEADER, "incorrect secret")]:
            with pytest.raises(grpc.RpcError) as error_info:
                call(metadata)
            assert error_info.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert calls[0]([(SECRET_HEADER, SECRET)]).status == health_pb2.HealthCheckResponse.SERVING


def test_poll_raises_before_timeout_if_shard_fails(exit_stack):
    service = ReplayServiceHarness(exit_stack)
    service.insert_episodes(make_episodes([1]))
    service.servers[0].close()
    start_s = time.monotonic()
    with pytest.raises(ShardUnavailableError, match=service.addresses[0]):
        service.reader.poll_new_episodes(timeout_s=60)
    assert time.monotonic() - start_s < 30


def test_writer_resends_only_unadmitted_episodes_to_replacement_shard(exit_stack):
    failed, replacement, episodes = (
        ReplayServiceHarness(exit_stack),
        ReplayServiceHarness(exit_stack),
        make_episodes([1, 2, 3, 4]),
    )
    failed.insert_episodes(episodes)
    failed.servers[0].close()
    failed.writer.update_routing(replacement.addresses, admitted_counts={0: 2})
    wait_until(lambda: replacement.sum_metric("episodes") == 2)
    assert replacement.reader.find_missing([episode.id for episode in episodes]) == [
        episodes[0].id,
        episodes[1].id,
    ]


def test_saved_episodes_survive_delete_and_load_into_different_shard_count(exit_stack, tmp_path):
    original, resumed = (
        ReplayServiceHarness(exit_stack, shard_count=shard_count, directory=tmp_path)
        for shard_count in (2, 3)
    )
    original.insert_episodes(episodes := make_episodes(range(1, 21)))
    ids = [episode.id for episode in episodes]
    segment_iterator = original.reader.save("checkpoints/1-1", ids)
    original.reader.delete(ids)
    segments = list(segment_iterator)
    for segment in segments * 2:
        resumed.reader.load(replace(segment, ids=[id for id in segment.ids if id != ids[4]]))
    assert (resumed.reader.find_missing(ids), resumed.sum_metric("episodes")) == ([ids[4]], 19)
    assert sorted(resumed.reader.fetch(ids[5:])) == sorted(map(encode_episode, episodes[5:]))

    (tmp_path / segments[0].file.name).write_bytes(b"")
    with pytest.raises(CorruptDataError, match="checksum"):
        resumed.reader.load(segments[0])
    with pytest.raises(CorruptDataError, match="not the name of a checkpoint's file"):
        list(resumed.reader.save("checkpoints/../elsewhere", ids[:1]))


@pytest.mark.parametrize(("cached_count", "expected_fetch_count"), [(6, 6), (2, 2 + 3 * 4), (0, 3 * 6)])
def test_cache_fetches_only_misses_and_respects_max_bytes(exit_stack, cached_count, expected_fetch_count):
    service, episodes = ReplayServiceHarness(exit_stack, shard_count=2), make_episodes([10] * 6)
    service.insert_episodes(episodes)
    ids, episode_bytes = [episode.id for episode in episodes], SCHEMA.get_episode_bytes(10)
    cache = EpisodeCache(service.reader, SCHEMA, torch.device("cpu"), max_bytes=cached_count * episode_bytes)
    for _ in range(3):
        assert np.array_equal(cache.get_batch(ids).obs, np.concatenate([episode.obs for episode in episodes]))
    assert cache.get_metrics()["cache_bytes"] == cached_count * episode_bytes
    assert service.sum_metric("sent_bytes_total") == pytest.approx(
        expected_fetch_count * episode_bytes, rel=0.05
    )
    cache.evict(ids)
    assert cache.get_metrics()["cache_bytes"] == service.sum_metric("bytes") == 0


def test_generated_code_matches_proto_files(tmp_path):
    from google.protobuf import descriptor_pb2, descriptor_pool

    from qfleet.protos import control_pb2

    root = Path(control_pb2.__file__).parents[2]
    files = [str(path.relative_to(root)) for path in root.glob("qfleet/protos/*.proto")]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path}/set", *files]
    subprocess.run(command, cwd=root, check=True)
    compiled = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    assert len(compiled) == 3
    for file in compiled:
        for message in file.message_type:
            for message_type in message, *message.nested_type:
                for field in message_type.field:
                    field.ClearField("json_name")
        generated = descriptor_pool.Default().FindFileByName(file.name).serialized_pb
        assert file == descriptor_pb2.FileDescriptorProto.FromString(generated), "run `make protos`"


def test_cache_restores_identical_records_in_any_order(exit_stack):
    service, episodes = ReplayServiceHarness(exit_stack, shard_count=2), make_episodes([3, 50, 1, 7, 9, 4])
    cached_ids, all_ids = [episode.id for episode in episodes[:5]], [episode.id for episode in episodes]
    service.insert_episodes(episodes)
    cache = EpisodeCache(service.reader, SCHEMA, torch.device("cpu"), max_bytes=10**9)
    cache.get_episodes(cached_ids)
    service.reader.delete(all_ids[1:])
    cache.restore_to_shards(all_ids[::-1], heartbeat=lambda: None)
    assert service.reader.find_missing(all_ids) == all_ids[5:]
    assert sorted(service.reader.fetch(cached_ids)) == sorted(map(encode_episode, episodes[:5]))
    assert service.sum_metric("bytes") == sum(len(encode_episode(episode)) for episode in episodes[:5])
