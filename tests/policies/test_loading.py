"""Tests of which weights are loaded from a run, for each run state and storage backend."""

import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.numpy

import qfleet
from qfleet.cluster import warm_start
from qfleet.formats import weights
from qfleet.policies.api import evaluate, load_policy, watch
from qfleet.policies.loading import open_run
from tests.support.cli import REPOSITORY_ROOT

FORMAT_1_RUN = REPOSITORY_ROOT / "tests" / "data" / "run-format-1"


@pytest.fixture
def run(battle_run, tmp_path):
    return shutil.copytree(battle_run, tmp_path / "run")


def load_output_bias(run, weights_name):
    with open_run(run, weights_name) as trained_run:
        return weights.decode_weights(trained_run.weights)["output.bias"]


def set_output_bias(file, value):
    arrays = safetensors.numpy.load_file(file)
    arrays["agent.output.bias"][:] = value
    file.write_bytes(weights.serialize_arrays(arrays))


def test_last_falls_back_from_checkpoint_to_final_file_and_best_is_separate(run, capsys):
    checkpoint_directory = run / "checkpoints"
    trained_bias = safetensors.numpy.load_file(checkpoint_directory / "final.safetensors")[
        "agent.output.bias"
    ]
    set_output_bias(checkpoint_directory / "final.safetensors", 1)
    set_output_bias(checkpoint_directory / "best.safetensors", 2)
    np.testing.assert_array_equal(load_output_bias(run, "last"), trained_bias)
    assert (load_output_bias(run, "best") == 2).all()
    for manifest in checkpoint_directory.glob("*.jsonl"):
        manifest.write_text("corrupt")
    assert (load_output_bias(run, "last") == 1).all()
    assert "is corrupt" in capsys.readouterr().err
    for manifest in checkpoint_directory.glob("*.jsonl"):
        manifest.unlink()
    assert (load_output_bias(run, "last") == 1).all()


def test_open_run_retries_when_checkpoint_is_pruned(run):
    read_checksummed, before = warm_start.read_checksummed, qfleet.status(run)["env_steps"]

    def resume_then_read(storage, file):
        if Path(run, file.name).exists() and file.name.startswith("checkpoints/1-"):
            for stop_at in (before + 1, before + 300):
                qfleet.resume(run, stop_at=stop_at, progress=False)
        return read_checksummed(storage, file)

    with patch.object(warm_start, "read_checksummed", resume_then_read), open_run(run, "last") as trained_run:
        assert trained_run.env_steps == qfleet.status(run)["env_steps"] > before


def test_load_policy_reports_missing_or_mismatched_weights(run, tmp_path):
    with pytest.raises(qfleet.ConfigError, match="contains no run"):
        load_policy(tmp_path / "nothing")
    (run / "checkpoints" / "best.safetensors").write_text("corrupt")
    with pytest.raises(qfleet.ConfigError, match=r"best\.safetensors cannot be loaded"):
        load_policy(run, "best")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("hidden: 16", "hidden: 32"))
    with pytest.raises(qfleet.ConfigError, match=r"do not match .* shape"):
        load_policy(run)
    shutil.rmtree(run / "checkpoints")
    for weights_name in ("last", "best"):
        with pytest.raises(qfleet.ConfigError, match=f"no {weights_name} weights yet"):
            load_policy(run, weights_name)


def test_load_policy_does_not_need_environment(custom_env_run, tmp_path):
    run = shutil.copytree(custom_env_run, tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("tests.policies.rendering_envs", "missing_module"))
    assert load_policy(run, trust_code=True).act(np.zeros((2, 4)), [[0, 1, 0], [0, 0, 1]]).tolist() == [1, 2]
    with pytest.raises(qfleet.ConfigError, match="No module 'missing_module'"):
        evaluate(run)


def test_format_1_run_reproduces_score_and_is_not_modified(tmp_path):
    before = {path: path.stat().st_mtime_ns for path in FORMAT_1_RUN.rglob("*")}
    payoff = qfleet.status(FORMAT_1_RUN)["test_return_mean"]
    assert evaluate(FORMAT_1_RUN, episodes=2)["returns"] == [payoff] * 2
    assert load_policy(FORMAT_1_RUN, "best").act(np.ones((2, 1)), np.ones((2, 3))).shape == (2,)
    watch(FORMAT_1_RUN, out=tmp_path / "game.gif")
    assert {path: path.stat().st_mtime_ns for path in FORMAT_1_RUN.rglob("*")} == before


def test_evaluate_and_watch_support_s3(bucket, battle_run):
    for path in [battle_run / "config.yaml", *battle_run.glob("checkpoints/*")]:
        bucket.put_object(Key=f"first/{path.relative_to(battle_run)}", Body=path.read_bytes())
    assert evaluate("s3://runs/first", episodes=3, save=True) == evaluate(battle_run, episodes=3)
    assert watch("s3://runs/first", weights="best", out="s3://runs/first/a.gif") == "s3://runs/first/a.gif"
    assert {"first/evaluation.json", "first/a.gif"} < {item.key for item in bucket.objects.all()}
