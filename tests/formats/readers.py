"""Fuzz targets: each decoder of stored or sent data with the code that consumes its result, and valid inputs.

A target returns, or raises one of EXPECTED_ERRORS. It recomputes checksums, which would reject most inputs.
"""

import zlib
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from qfleet.cluster.plan import make_schedule
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError, CorruptDataError
from qfleet.formats import episode, weights
from qfleet.formats.checkpoint_files import ChecksummedFile, Segment, iter_records
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.formats.manifest import add_checksum_header, decode_manifest
from qfleet.learner.training.scheduler import UpdateScheduler
from qfleet.replay_service.index import UniformSampler
from qfleet.replay_service.shard import Shard
from qfleet.runs.resume import validate_resume

EXPECTED_ERRORS = CorruptDataError, episode.EpisodeError, ConfigError
CHECKPOINTS_PATH = Path(__file__).parents[1] / "data" / "run-format-1" / "checkpoints"
MANIFEST_BYTES = max(CHECKPOINTS_PATH.glob("*.jsonl")).read_bytes()
VALID_MANIFEST = decode_manifest(MANIFEST_BYTES)
RUN_CONFIG = RunConfig.parse(VALID_MANIFEST.config)
SEGMENT_BYTES = (CHECKPOINTS_PATH.parent / VALID_MANIFEST.state.segments[0].file.name).read_bytes()


def read_episodes(data):
    """Decode `data` as an episode record or, if that fails, as a segment."""
    shard = Shard(
        EpisodeSchema(VALID_MANIFEST.spec), 10**8, SimpleNamespace(read=lambda name, max_bytes: data)
    )
    try:
        shard.insert(data)
    except episode.EpisodeError:
        file = ChecksummedFile("checkpoints/1-1.episodes", len(data), zlib.crc32(data))
        shard.load(Segment(file, VALID_MANIFEST.state.segments[0].ids))


def read_weights(data):
    """Decode `data` as a weights file, and encode it for the actors."""
    weights.encode_weights(weights.deserialize_arrays(data), version=0)


def read_manifest(data):
    """Decode `data` as a manifest file and as a manifest body, and resume a scheduler from the body."""
    with suppress(CorruptDataError):
        decode_manifest(data)
    manifest = decode_manifest(add_checksum_header(data.strip()))
    validate_resume(manifest, RUN_CONFIG, VALID_MANIFEST.spec)
    scheduler = UpdateScheduler(make_schedule(RUN_CONFIG), 2**31, UniformSampler(np.random.default_rng()))
    scheduler.set_state(manifest.state.trainer.scheduler)
    scheduler.pop_due_evaluations()
    for sequence in range(8):
        scheduler.admit(episode.EpisodeId(2**31, 0, sequence), length=1)
    for episode_id in scheduler.retained_ids:
        assert episode.EpisodeId.from_key(episode_id.key) == episode_id


def _make_small_weights_file():
    return weights.serialize_arrays(
        {"a": np.ones((2, 3), "f"), "b": np.zeros((), "d"), "c": np.ones((0, 2), bool)}
    )


FUZZ_TARGETS = {
    "episodes": (read_episodes, [SEGMENT_BYTES, next(iter(iter_records(SEGMENT_BYTES)))]),
    "weights": (
        read_weights,
        [_make_small_weights_file(), (CHECKPOINTS_PATH / "best.safetensors").read_bytes()],
    ),
    "checkpoint": (read_manifest, [MANIFEST_BYTES.splitlines()[1]]),
}
