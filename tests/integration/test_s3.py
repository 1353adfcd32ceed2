"""Run directories in S3, against moto's server on loopback."""

import json
import os
import signal
from unittest.mock import DEFAULT, patch

import pytest

import qfleet
from qfleet.system.storage import StorageError, open_storage
from tests.support.cli import (
    SMALL_RUN_OVERRIDES,
    assert_schedule_invariants,
    run_cli,
    start_training,
    wait_for_pid,
)


def test_s3_run_recovers_shard_and_resumes_after_kill(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = "s3://runs/a sweep/seed=1"
    overrides = (
        "steps=8k",
        "eval.interval=400",
        "log_interval=1",
        "replay.shards=2",
        "env_args.step_delay=0.03",
    )
    with start_training(out, *SMALL_RUN_OVERRIDES, *overrides, "checkpoint.interval_s=0.5") as driver:
        result = run_cli("resume", out)
        assert (result.returncode, "in use" in result.stderr) == (2, True)
        os.kill(wait_for_pid(out, "shard"), signal.SIGKILL)
        while "restored from the checkpoint" not in (line := driver.stdout.readline()):
            assert line
        driver.send_signal(signal.SIGKILL)
    checkpoint_env_steps = json.loads(run_cli("status", out, "--json").stdout)["checkpoint_env_steps"]
    assert checkpoint_env_steps > 0
    result = run_cli("resume", out, "runtime=serial", "env_args.step_delay=0")
    assert (result.returncode, "Resuming from the checkpoint" in result.stderr) == (0, True)
    assert_schedule_invariants(out)
    keys = [item.key.removeprefix("a sweep/seed=1/") for item in bucket.objects.all()]
    expected = {"config.yaml", "log.txt", "checkpoints/best.safetensors", "checkpoints/final.safetensors"}
    assert expected < set(keys)
    assert sum(key.startswith("checkpoints/") and key.endswith(".jsonl") for key in keys) == 2
    assert len({key.split(".")[3] for key in keys if key.endswith(".qfleet")}) == 1  # One generation.
    assert not any(key.startswith("chunks/") and key != "chunks/" for key in keys)

    qfleet.train(*SMALL_RUN_OVERRIDES, runtime="serial", steps=10, start_from=out, out="next", progress=False)
    with pytest.raises(qfleet.ConfigError, match="s3://no-such-bucket/run"):
        qfleet.train(out="s3://no-such-bucket/run")
    assert [path.name for path in tmp_path.iterdir()] == ["next"]


def test_outage_is_retried_only_after_first_successful_request(bucket):
    storage = open_storage("s3://runs/first", is_known_to_exist=False)
    network_error = OSError("AWS Error NETWORK_CONNECTION during HeadObject operation")
    with patch.object(storage, "_files", wraps=storage._files) as files:
        files.get_file_info.side_effect = [network_error, DEFAULT, network_error, DEFAULT]
        with pytest.raises(StorageError, match="NETWORK_CONNECTION"):
            storage.exists("file")
        assert [storage.exists("file"), storage.exists("file")] == [False, False]
        assert files.get_file_info.call_count == 4
