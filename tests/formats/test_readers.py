"""Each decoder returns or raises an expected error for any input, within 1 s and 16 MB."""

import json
import os
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qfleet.core.errors import ConfigError, CorruptDataError
from qfleet.formats import weights
from qfleet.formats.manifest import MAX_MANIFEST_BYTES
from qfleet.learner.learner import Learner
from qfleet.runs.checkpoints import CheckpointManager
from qfleet.runs.directory import RunDirectory
from qfleet.system.storage import LocalStorage
from tests.formats.readers import (
    CHECKPOINTS_PATH,
    EXPECTED_ERRORS,
    FUZZ_TARGETS,
    MANIFEST_BYTES,
    RUN_CONFIG,
    VALID_MANIFEST,
    read_manifest,
    read_weights,
)

fuzz_settings = settings(derandomize=True, database=None, max_examples=300, deadline=1000)
replacement_values = st.one_of(
    st.sampled_from([None, -1, 0, 2**32, 2**63, 2**200, 1e308, float("nan"), "", "../x", "F16", [], {}]),
    st.integers(0, 700),
    st.lists(st.integers(-1, 2**64), max_size=3),
)


def assert_handles_input(read, data):
    """Assert that `read(data)` uses under 16 MB, and that any error is expected and has a usable message."""
    tracemalloc.start()
    try:
        read(data)
    except EXPECTED_ERRORS as error:
        assert 10 < len(str(error)) < 2000
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 16e6


def corrupt_random_value(tree, draw):
    """Replace or delete one randomly selected value in the JSON value `tree`."""
    keys = list(tree) if isinstance(tree, dict) else range(len(tree))
    child = tree[key := draw(st.sampled_from(keys))]
    if child and isinstance(child, dict | list) and draw(st.integers(0, 9)):
        corrupt_random_value(child, draw)
    elif draw(st.integers(0, 4)):
        tree[key] = draw(replacement_values)
    else:
        del tree[key]


@pytest.mark.parametrize("name", FUZZ_TARGETS)
def test_decoder_accepts_valid_sample_and_rejects_truncated_one(name):
    read, samples = FUZZ_TARGETS[name]
    for sample in samples:
        read(sample)
        with pytest.raises(EXPECTED_ERRORS):
            read(sample[:-2])


@pytest.mark.parametrize("name", FUZZ_TARGETS)
@fuzz_settings
@given(data=st.data())
def test_decoder_handles_corrupt_bytes(name, data):
    read, samples = FUZZ_TARGETS[name]
    sample = bytearray(data.draw(st.sampled_from(samples)))
    for _ in range(data.draw(st.integers(1, 3))):
        start, replacement = data.draw(st.integers(0, len(sample))), data.draw(st.binary(max_size=8))
        sample[start : start + data.draw(st.sampled_from([len(replacement), 0, 1, 10**9]))] = replacement
    assert_handles_input(read, bytes(sample))


@fuzz_settings
@given(data=st.data())
def test_manifest_decoder_handles_corrupt_value(data):
    tree = json.loads(MANIFEST_BYTES.splitlines()[1])
    corrupt_random_value(
        data.draw(st.sampled_from([tree, tree["cut"], tree["cut"]["trainer"]["ledger"]])), data.draw
    )
    assert_handles_input(read_manifest, json.dumps(tree).encode())


@fuzz_settings
@given(data=st.data())
def test_weights_decoder_handles_corrupt_header_value(data):
    sample = FUZZ_TARGETS["weights"][1][0]
    end = 8 + struct.unpack_from("<Q", sample)[0]
    corrupt_random_value(tree := json.loads(sample[8:end]), data.draw)
    header = json.dumps(tree).encode()
    assert_handles_input(read_weights, struct.pack("<Q", len(header)) + header + sample[end:])


@pytest.mark.parametrize("name", ["online/agent.input.weight", "target/mixer.b1.bias", "descent/0.exp_avg"])
def test_set_state_names_tensor_with_wrong_shape(name):
    tensors_path = CHECKPOINTS_PATH.parent / VALID_MANIFEST.state.tensors.name
    arrays = weights.deserialize_arrays(tensors_path.read_bytes())
    learner = Learner(VALID_MANIFEST.spec, RUN_CONFIG.algorithm, RUN_CONFIG.learner, seed=0)
    learner.set_state(arrays, update_count=1)
    with pytest.raises(CorruptDataError, match=name.replace("/", "(?s:.*)")):
        learner.set_state(arrays | {name: np.zeros(99, np.float32)}, update_count=1)


def test_oversized_file_is_rejected_without_being_read(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    for name in "config.yaml", "checkpoints/1-1.jsonl":
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, 2**40)
    with pytest.raises(ConfigError, match="the limit is 1,048,576"):
        RunDirectory(tmp_path).read_config()
    with pytest.raises(CorruptDataError, match=f"the limit is {MAX_MANIFEST_BYTES:,}"):
        CheckpointManager(LocalStorage(tmp_path)).load_latest(print)
