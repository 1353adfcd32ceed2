"""An episode's fields, base and extra, from the recorder through the codec to the padded batch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from qfleet.actors.recorder import EpisodeRecorder
from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import StepBatch
from qfleet.formats.episode import EpisodeError, EpisodeId, decode_episode, encode_episode, validate_episode
from qfleet.formats.episode_schema import EpisodeField, EpisodeSchema
from qfleet.formats.synthetic import make_random_episode
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.cuda_graphs import PaddedShape, StaticBatchBuffer
from qfleet.learner.episode_buffer import EpisodeBuffer
from qfleet.protos.episode_pb2 import EpisodeMetadata

CPU = torch.device("cpu")
SPEC = EnvSpec(n_agents=2, n_actions=3, obs_size=4, state_size=5, episode_limit=9)
LOG_PROBS = EpisodeField("log_probs", "float32", ("n_agents",), padding=-1)
OPTIONS = EpisodeField("options", "int32", (3,), is_per_row=True, padding=7)
BASE_SCHEMA, SCHEMA = EpisodeSchema(SPEC), EpisodeSchema(SPEC, [LOG_PROBS, OPTIONS])


def record_episodes(lengths, schema=SCHEMA):
    """Record one episode in each environment, in lockstep. All values of step t in env i are 10·i + t."""
    step_batch = StepBatch(SPEC, len(lengths))
    recorder, lengths = EpisodeRecorder(schema, step_batch), np.array(lengths)
    env_indices, step = np.arange(len(lengths)), 0
    step_batch.available[:] = True
    for env_index in env_indices:
        recorder.start_episode(env_index)
    while len(env_indices):
        for array in step_batch.obs, step_batch.state, step_batch.reward:
            array.T[..., env_indices] = 10 * env_indices + step
        step_batch.terminated[env_indices] = lengths[env_indices] == step
        env_indices = env_indices[~recorder.record_observations(env_indices)]
        values = 10 * env_indices[:, None] + step
        extras = {
            field.name: values.repeat(*schema.get_step_shape(field), axis=1) for field in schema.extra_fields
        }
        recorder.record_actions(env_indices, values.repeat(2, axis=1) % 3, extras)
        step += 1
    return [
        recorder.get_episode(index, EpisodeMetadata(stats=recorder.get_stats(index)))
        for index in range(len(lengths))
    ]


def make_batch(episodes):
    return Batch.from_episodes([DeviceEpisode.from_episode(episode, CPU) for episode in episodes])


def assert_tensors_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_codec_and_batch_preserve_extra_fields():
    episodes = [decode_episode(encode_episode(episode), SCHEMA) for episode in record_episodes([2, 3])]
    for episode in episodes:
        validate_episode(episode)
    batch = make_batch(episodes)
    assert batch.obs[:, 0, 0].tolist() == [0, 1, 2, 10, 11, 12, 13]
    assert batch.rewards.tolist() == [1, 2, 11, 12, 13]
    assert batch.actions[:, 0].tolist() == [0, 1, 1, 2, 0]
    assert_tensors_equal(
        batch.extras,
        {
            "log_probs": torch.tensor([0.0, 1, 10, 11, 12])[:, None].expand(-1, 2),
            "options": torch.tensor([0, 1, 7, 10, 11, 12, 7])[:, None].expand(-1, 3),
        },
    )


def test_padded_batch_uses_each_fields_padding_value():
    batch = make_batch(record_episodes([2, 3]))
    shape = PaddedShape.from_batch(batch)
    padded_batch = StaticBatchBuffer(batch, shape).pad_batch(batch, shape)
    assert padded_batch.lengths.tolist() == [2, 3, 1]
    assert padded_batch.extras["log_probs"][:, 0].tolist() == [0, 1, 10, 11, 12, -1]
    assert padded_batch.extras["options"][:, 0].tolist() == [0, 1, 7, 10, 11, 12, 7, 7, 7]
    assert padded_batch.available[7:].all()
    assert_tensors_equal(padded_batch.slice_episodes(0, 2).arrays, batch.arrays)


@pytest.mark.parametrize(("start", "stop"), [(0, 2), (1, 3), (2, 99)])
def test_batch_slice_equals_batch_of_those_episodes(start, stop):
    episodes = [
        replace(episode, terminated=len(episode.rewards) > 2) for episode in record_episodes([3, 1, 5, 2])
    ]
    actual, expected = (
        vars(make_batch(episodes).slice_episodes(start, stop)),
        vars(make_batch(episodes[start:stop])),
    )
    assert actual.pop("fields") == expected.pop("fields")
    assert_tensors_equal(actual, expected)


@pytest.mark.parametrize("schema", [BASE_SCHEMA, SCHEMA])
def test_episode_buffer_round_trip_preserves_encoded_record(schema):
    (episode,) = record_episodes([3], schema)
    original, restored = EpisodeBuffer(CPU, schema.fields), EpisodeBuffer(CPU, schema.fields)
    original.episodes.append(DeviceEpisode.from_episode(episode, CPU))
    restored.load_state_dict(original.state_dict())
    copy = restored.episodes[0].to_episode(episode.metadata, episode.truncated)
    assert encode_episode(copy) == encode_episode(episode)


@pytest.mark.parametrize("schema", [BASE_SCHEMA, SCHEMA])
def test_size_estimates_match_longest_episode(schema):
    (episode,) = record_episodes([SPEC.episode_limit], schema)
    episode.metadata.key.CopyFrom(EpisodeId(2**32 - 1, 2**32 - 1, 2**64 - 1).key)
    array_bytes = DeviceEpisode.from_episode(episode, CPU).nbytes
    assert array_bytes == schema.get_episode_bytes(SPEC.episode_limit)
    assert array_bytes < len(encode_episode(episode)) <= schema.max_record_bytes


def test_record_without_extras_keeps_its_stored_bytes():
    spec = EnvSpec(n_agents=1, n_actions=2, obs_size=1, state_size=1, episode_limit=1)
    record = bytes.fromhex(
        "0a150a06080110021803120b0801110000008003c8e43f1001220827dcadbf7013453f"
        "2a0832c75ebf0dc58c3f3204010101013a040100000042041c40263f"
    )
    episode = decode_episode(record, EpisodeSchema(spec))
    assert (episode.id, episode.terminated, episode.extras) == ((1, 2, 3), True, {})
    assert encode_episode(episode) == record


def test_decode_rejects_extras_that_differ_from_schema():
    (episode,) = record_episodes([3])
    with pytest.raises(EpisodeError, match=r"keys \[\], not \['log_probs', 'options'\]"):
        decode_episode(encode_episode(episode), BASE_SCHEMA)
    with pytest.raises(EpisodeError, match=r"keys \['log_probs', 'options'\], not \[\]"):
        decode_episode(encode_episode(make_random_episode(SPEC, 3, np.random.default_rng(0))), SCHEMA)
    with pytest.raises(EpisodeError, match=r"log_probs should be float32 of shape \(4, 2\)"):
        decode_episode(
            encode_episode(episode), EpisodeSchema(SPEC, [replace(LOG_PROBS, is_per_row=True), OPTIONS])
        )


def test_validation_rejects_non_finite_extra():
    (episode,) = record_episodes([3])
    episode.extras["log_probs"][2, 1] = -np.inf
    with pytest.raises(EpisodeError, match="log_probs contains a NaN or an infinity at step 2"):
        validate_episode(episode)


def test_recorder_validates_extras_and_pads_omitted_ones():
    recorder = EpisodeRecorder(EpisodeSchema(SPEC, [LOG_PROBS]), StepBatch(SPEC, 1))
    env_indices, actions = np.array([0]), np.zeros((1, 2), np.int64)
    recorder.start_episode(0)
    with pytest.raises(ValueError, match=r"keys \['log_probs'\], not \['values'\]"):
        recorder.record_actions(env_indices, actions, {"values": np.ones((1, 2))})
    with pytest.raises(ValueError, match=r"shape \(1, 2\), not \(1,\)"):
        recorder.record_actions(env_indices, actions, {"log_probs": np.ones(1)})
    recorder.record_actions(env_indices, actions, {"log_probs": np.ones((1, 2))})
    recorder.start_episode(0)
    recorder.record_actions(env_indices, actions, {})
    assert recorder.get_episode(0, EpisodeMetadata()).extras["log_probs"].tolist() == [[-1, -1]]


def test_schema_rejects_duplicate_field_name():
    with pytest.raises(ValueError, match="should be unique"):
        EpisodeSchema(SPEC, [EpisodeField("obs", "float32")])
