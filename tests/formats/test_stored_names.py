"""Compares stored keys and constants with literals, so that renaming a field cannot change a format."""

import json
import os
import sys
import zlib
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import safetensors

import qfleet
from qfleet.core.seeding import RandomStream, make_rng
from qfleet.formats.manifest import decode_manifest, encode_manifest
from qfleet.runs.lease import Lease, describe_dead_holder
from qfleet.runs.wandb_writer import WandbWriter
from qfleet.system.storage import LocalStorage

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
COUNTERS = {"env_steps": 9, "episodes": 5, "updates": 3, "td_lambda": 0.5, "epsilon": 0.25, "greedy_steps": 2}
FORMAT_2_MANIFEST = {
    "config": {"env": "matrix/3x3"},
    "spec": {
        "n_agents": 3,
        "n_actions": 9,
        "obs_size": 20,
        "state_size": 4,
        "episode_limit": 7,
        "entities": {
            "enemies": {"start": 2, "count": 4, "size": 3, "first_action": 5},
            "allies": {"start": 14, "count": 2, "size": 3, "first_action": 6},
            "healer_feature": 1,
        },
    },
    "lines": 6,
    "cut": {
        "epoch": 2,
        "number": 3,
        "trainer": {
            "ledger": {
                "clock": COUNTERS,
                "ring": [[1, 0, 0], None, [2, 1, 0]],
                "new": [[2, 1, 0]],
                "greedy": [[2, 2**31, 0]],
                "synced_at_episode": 4,
                "last_point": 8,
                "draws": [2**100, 2**90, True, 11],
                "backlog": [[2, 1, 1]],
            },
            "pending": [{"step": 8, "clock": COUNTERS}],
            "best": {"point": {"step": 4, "clock": COUNTERS}, "score": [0.5, 8.0]},
            "unlogged_episodes": {"return_mean": {"count": 4, "total": -4.0, "squares": 204.0}},
            "unlogged_updates": {"loss": {"count": 2, "total": 3.0, "squares": 0.5}},
            "log_due": True,
        },
        "tensors": {"name": "checkpoints/2-3.safetensors", "size": 100, "crc32": 12},
        "segments": [
            {
                "file": {"name": "checkpoints/2-3-0.episodes", "size": 200, "crc32": 13},
                "ids": [[1, 0, 0], [2, 1, 0], [2, 2**31, 0], [2, 1, 1]],
            }
        ],
    },
}
"""A manifest body in which no field has its default value."""


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    """Train for 8 steps. Return the run directory and the arguments of each write to it."""
    out = tmp_path_factory.mktemp("run")
    overrides = "env=matrix/3x3", "runtime=serial", "steps=8", "log_interval=4", "eval.episodes=1"
    learner_config = {"hidden": 4, "batch_size": 2, "episodes_per_update": 1}
    with patch.object(LocalStorage, "write", autospec=True, side_effect=LocalStorage.write) as write:
        qfleet.train(*overrides, learner=learner_config, out=out, progress=False)
    return out, [call.args[1:] for call in write.call_args_list]


@pytest.fixture
def out(training_run):
    return training_run[0]


def iter_leaves(value, path=()):
    """Yield the path and the value of each scalar in the JSON value `value`."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_leaves(item, (*path, key))
    else:
        yield path, value


def test_run_directory_file_names(out):
    assert {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()} == {
        *("config.yaml", "metrics.jsonl", "summary.json", "processes.json", "prometheus.json"),
        *("lease/holder.json", "tensorboard/events.out.tfevents.1.qfleet"),
        *("checkpoints/1-1.jsonl", "checkpoints/1-1.safetensors", "checkpoints/1-1-0.episodes"),
        *("checkpoints/best.safetensors", "checkpoints/final.safetensors"),
    }


def test_summary_keys(out):
    summary = json.loads((out / "summary.json").read_text())
    assert summary.keys() == {
        *("status", "env", "algo", "seed", "out", "stop_at", "env_steps", "episodes", "updates"),
        *("aborted_episodes", "lost_episodes", "restarts", "wall_s", "checkpoint_env_steps", "written_at"),
        *("versions", "device", "kernels", "test_env_steps"),
        *("test_return_mean", "test_return_std", "test_ep_length_mean", "test_battle_won_mean"),
    }
    assert summary["versions"].keys() == {"format", "python", "qfleet", "torch", "numpy", "numba"}


def test_metrics_keys(out):
    *_, training_row, evaluation_row = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    common_keys = {"env_steps", "episodes", "updates", "td_lambda", "epsilon", "greedy_steps", "wall_s"}
    assert training_row.keys() == common_keys | {
        *("return_mean", "return_std", "ep_length_mean", "battle_won_mean", "policy_lag"),
        *("loss", "grad_norm", "td_error_abs", "q_taken_mean", "target_mean", "update_s"),
    }
    assert evaluation_row.keys() == common_keys | {
        *("test_return_mean", "test_return_std", "test_ep_length_mean", "test_battle_won_mean")
    }


def test_processes_keys(training_run):
    _, writes = training_run
    process_lists = [json.loads(b"".join(parts)) for name, parts, *_ in writes if name == "processes.json"]
    keys = {frozenset(process) for processes in process_lists for process in processes}
    assert keys == {frozenset({"role", "host", "pid"})}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("1-1", {"format": "1"}),
        ("best", {"format": "1", "epoch": "1", "updates": "7", "env_steps": "8"}),
        ("final", {"format": "1", "epoch": "1", "updates": "7"}),
    ],
)
def test_weights_metadata(out, name, expected):
    with safetensors.safe_open(out / f"checkpoints/{name}.safetensors", "np") as file:
        assert file.metadata() == expected


def test_lease_claim_keys(tmp_path):
    with closing(Lease(LocalStorage(tmp_path), print)):
        (claim_path,) = tmp_path.glob("lease/*.claim")
        for path in claim_path, tmp_path / "lease/holder.json":
            assert json.loads(path.read_text()).keys() == {
                *("token", "host", "pid", "pid_space", "born", "renewals", "epoch", "location", "renewed_at")
            }


def test_lease_reads_stored_claim(tmp_path):
    claim = {"token": "t", "host": "h", "pid": os.getpid(), "pid_space": "other", "born": 1, "epoch": 4}
    storage = LocalStorage(tmp_path)
    storage.write("lease/holder.json", [json.dumps(claim).encode()])
    assert f"process {os.getpid()} on h" in describe_dead_holder(storage, last_write_at=0)
    with closing(Lease(storage, print)) as lease:
        assert lease.increment_generation(after=0) == 5


def test_wandb_state_keys(tmp_path, monkeypatch):
    config = qfleet.load_config("env=matrix/3x3", "wandb.project=p", out=tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", Mock(**{"init.return_value.offline": False}))
    monkeypatch.setattr("qfleet.runs.wandb_writer.get_cache_directory", lambda: tmp_path)
    WandbWriter(config, LocalStorage(tmp_path), pytest.fail).start_generation([])
    state = json.loads((tmp_path / "wandb.json").read_text())
    assert state.keys() == {"run_id", "out", "row_count", "rows_crc32", "is_offline", "is_closed"}


def test_format_2_manifest_round_trip():
    body = json.dumps(FORMAT_2_MANIFEST).encode()
    header = json.dumps({"format": 2, "crc32": zlib.crc32(body, 2)}).encode()
    manifest = decode_manifest(b"%s\n%s\n" % (header, body))
    assert manifest.name == "checkpoints/2-3.jsonl"
    encoded_header, encoded_body = encode_manifest(manifest).splitlines()
    assert json.loads(encoded_header) == {"format": 2, "crc32": zlib.crc32(encoded_body, 2)}
    assert json.loads(encoded_body) == FORMAT_2_MANIFEST


@pytest.mark.parametrize("name", ["run-format-1", "run-format-1-custom-env"])
def test_format_1_manifest_round_trip_keeps_every_stored_field(name):
    stored = (DATA_DIRECTORY / name / "checkpoints/1-1.jsonl").read_bytes()
    expected, actual = (
        dict(iter_leaves(json.loads(data.splitlines()[1])))
        for data in (stored, encode_manifest(decode_manifest(stored)))
    )
    assert actual.items() >= expected.items()
    assert {path[-1] for path in actual.keys() - expected.keys()} <= {"log_due", "entities"}


@pytest.mark.parametrize(
    ("name", "value", "first_sample"),
    [
        ("WEIGHTS", 0, 3295102561),
        ("REPLAY_SAMPLING", 1, 1186624934),
        ("TRAINING", 2, 3216014840),
        ("EVALUATION", 3, 4249577917),
        ("GREEDY", 4, 2485989294),
        ("UPDATES", 5, 2583325074),
    ],
)
def test_random_stream_values(name, value, first_sample):
    stream = RandomStream[name]
    assert (stream, make_rng(7, stream, 1, 2).integers(2**32)) == (value, first_sample)
