"""Checkpoints and resumes, on the serial runtime."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from unittest.mock import PropertyMock, patch

import numpy as np
import pytest
import safetensors.numpy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qfleet
from qfleet.formats.manifest import MANIFEST_FORMAT, add_checksum_header
from qfleet.learner.learner import Learner
from qfleet.runs.checkpoints import CheckpointManager
from qfleet.system.signals import StopSignal
from qfleet.system.storage import LocalStorage
from tests.runs.file_faults import read_files
from tests.support.cli import (
    CLI_COMMAND,
    REPOSITORY_ROOT,
    SMALL_RUN_OVERRIDES,
    assert_schedule_invariants,
    read_metrics,
    read_repeatable_outputs,
    run_cli,
    start_training,
)
from tests.support.faulty_env import FAULTY_ENV
from tests.support.processes import wait_until
from tests.support.requirements import require_command

SERIAL_OVERRIDES = [
    *SMALL_RUN_OVERRIDES,
    "runtime=serial",
    "steps=1500",
    "eval.interval=400",
    "log_interval=170",
]
FREQUENT_CHECKPOINTS = "checkpoint.interval_s=0.001"


def train_run(out, *overrides, **options):
    return qfleet.train(*SERIAL_OVERRIDES, *overrides, out=out, progress=False, **options)


def resume_run(out, *overrides):
    return qfleet.resume(out, *overrides, progress=False)


def patch_stop_signal(poll_count):
    """Patch StopSignal to request a stop from its `poll_count`th poll on, which may be in mid-round."""
    reason = PropertyMock(side_effect=lambda: "max_wall_s" if reason.call_count >= poll_count else None)
    return patch.object(StopSignal, "reason", reason)


def load_latest_manifest(out):
    return CheckpointManager(LocalStorage(out)).load_latest(pytest.fail)


@pytest.mark.parametrize("algo", ["aeqmix", "aeqplex_star", "facmac", "gvr"])
def test_resume_after_kill_is_bit_identical_to_uninterrupted_run(tmp_path, algo):
    uninterrupted_out, killed_out = tmp_path / "uninterrupted", tmp_path / "killed"
    overrides, rng = [f"algo={algo}", "steps=3000", "checkpoint.interval_s=0.02"], random.Random(algo)
    train_run(uninterrupted_out, *overrides)
    row_count = rng.randrange(6, 14)
    with subprocess.Popen(
        [*CLI_COMMAND, "train", *SERIAL_OVERRIDES, *overrides, f"out={killed_out}"]
    ) as process:
        metrics_path = killed_out / "metrics.jsonl"
        wait_until(
            lambda: metrics_path.exists() and metrics_path.read_text().count("\n") >= row_count, timeout_s=180
        )
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
    assert (
        0
        < load_latest_manifest(killed_out).state.counters.updates
        < qfleet.status(uninterrupted_out)["updates"]
    )
    assert resume_run(killed_out)["status"] == "finished"
    assert read_repeatable_outputs(killed_out) == read_repeatable_outputs(uninterrupted_out)


DIAGNOSTIC_OVERRIDES = [
    f"learner.diagnostics.{name}=true" for name in ("target_error", "unseen", "central_q", "variance")
]


@pytest.mark.parametrize(
    "overrides",
    [
        ["steps=3000", *DIAGNOSTIC_OVERRIDES],
        ["algo=gvr", "env=matrix/3x3", "learner.start_action=2", "steps=500", "log_interval=17"],
        ["algo=cw_qmix", "preset=classic"],
        ["algo=qtran", "eval.interval=8", "eval.episodes=2", "steps=500"],
        ["algo=aemaddpg", "actors.envs=2"],
        ["learner.bootstrap=average_first", "learner.mixer_dropout=0.1", "learner.mixers=2"],
        [
            f"env={FAULTY_ENV}",
            "env_args.fault=raise",
            "env_args.every=6",
            "actors.envs=1",
            "steps=150",
        ],
    ],
    ids=" ".join,
)
def test_repeated_stop_and_resume_is_bit_identical_to_uninterrupted_run(tmp_path, overrides):
    uninterrupted_out, stopped_out = tmp_path / "uninterrupted", tmp_path / "stopped"
    with patch_stop_signal(10**9) as stop_reason:
        train_run(uninterrupted_out, *overrides)
    for _ in range(3):
        with patch_stop_signal(stop_reason.call_count // 4):
            summary = train_run(stopped_out, *overrides, resume=True)
        assert (summary["status"], summary["checkpoint_env_steps"]) == ("interrupted", summary["env_steps"])
    assert summary["updates"] > 0
    assert train_run(stopped_out, *overrides, resume=True)["status"] == "finished"
    assert read_repeatable_outputs(stopped_out) == read_repeatable_outputs(uninterrupted_out)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_writes_checkpoint_and_releases_lease(tmp_path, signal_number):
    with start_training(tmp_path, *SERIAL_OVERRIDES, "steps=1G") as process:
        for operation in lambda: resume_run(tmp_path), lambda: train_run(tmp_path, "steps=1G", resume=True):
            with pytest.raises(qfleet.ConfigError, match=f"in use by process {process.pid}"):
                operation()
        process.send_signal(signal_number)
        assert process.wait(60) == 130
    summary = qfleet.status(tmp_path)
    assert load_latest_manifest(tmp_path).state.counters.env_steps == summary["env_steps"] > 0
    assert resume_run(tmp_path, "max_wall_s=1")["wall_s"] > summary["wall_s"] + 0.9


def test_later_stop_at_continues_training_without_duplicate_evaluations(tmp_path):
    assert train_run(tmp_path, "stop_at=399")["env_steps"] >= 400
    result = run_cli("resume", tmp_path)
    assert (result.returncode, result.stderr) == (
        0,
        "The run has finished. To train longer, set a later stop_at.\n",
    )
    with pytest.raises(qfleet.ConfigError, match="stop_at should be greater than"):
        resume_run(tmp_path, "stop_at=200")
    assert run_cli("resume", tmp_path, "stop_at=2k", "actors.envs=2", "learner.device=cpu").returncode == 0
    steps = [0, 400, 800, 1200, 1600, 2000]
    assert [row["env_steps"] for row in read_metrics(tmp_path)[1]] == steps
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("test_return_mean")] == steps
    assert qfleet.load_config(tmp_path / "config.yaml").stop_at == 2000


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("original")
    with patch_stop_signal(400):
        train_run(out, FREQUENT_CHECKPOINTS, "log_interval=1", "steps=2500")
    return out


@pytest.fixture
def interrupted_run(original_run, tmp_path):
    """Return a copy of an interrupted run, which also tests resuming from another path."""
    return shutil.copytree(original_run, tmp_path / "moved")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learner.lr=0.01", "learner.lr from 0.001 to 0.01"),
        ("steps=1M", "steps from 2500 to 1000000. To train for longer, set stop_at"),
        ("algo=eqmix", "algo from aeqmix to eqmix"),
        ("seed=1", "seed from 0 to 1"),
        ("replay.capacity=41", "replay.capacity"),
        ("learner.precision=bfloat16", "learner.precision"),
        ("learner.gvr.alpha=0.5", "learner.gvr.alpha"),
    ],
)
def test_resume_rejects_change_of_immutable_key(interrupted_run, override, message):
    expected_files = read_files(interrupted_run)
    for operation in (
        lambda: resume_run(interrupted_run, override),
        lambda: train_run(interrupted_run, "steps=2500", override, resume=True),
    ):
        with pytest.raises(qfleet.ConfigError, match=message):
            operation()
    assert read_files(interrupted_run) == expected_files


def test_resume_rejects_edited_config_file(interrupted_run):
    config_path = interrupted_run / "config.yaml"
    config_path.write_text(config_path.read_text().replace("gamma: 0.99", "gamma: 0.9"))
    with pytest.raises(qfleet.ConfigError, match=r"learner\.gamma from 0\.99 to 0\.9"):
        resume_run(interrupted_run)


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("file_kind", ["manifest", "tensors", "episodes"])
@pytest.mark.parametrize("corrupt_file", [flip_bit, os.remove, lambda path: os.truncate(path, 40)])
def test_corrupt_latest_checkpoint_falls_back_to_previous_with_notice(
    interrupted_run, capsys, file_kind, corrupt_file
):
    with patch_stop_signal(100):
        resume_run(interrupted_run, "checkpoint.interval_s=1000")
    manifest = load_latest_manifest(interrupted_run)
    names = {
        "manifest": manifest.name,
        "tensors": manifest.state.tensors.name,
        "episodes": manifest.state.files[-1].name,
    }
    corrupt_file(interrupted_run / names[file_kind])
    capsys.readouterr()
    resume_run(interrupted_run)
    stderr = capsys.readouterr().err
    assert ("is corrupt" in stderr) == ((file_kind, corrupt_file) != ("manifest", os.remove))
    assert "Resuming from" in stderr
    assert f"step {manifest.state.counters.env_steps:,}." not in stderr
    assert_schedule_invariants(interrupted_run)


def test_resume_rejects_newer_format_and_corrupt_checkpoints_without_writing(interrupted_run):
    manifest_path = interrupted_run / load_latest_manifest(interrupted_run).name
    valid_data = manifest_path.read_bytes()
    manifest_path.write_bytes(add_checksum_header(valid_data.splitlines()[1], format=MANIFEST_FORMAT + 1))
    with pytest.raises(qfleet.ConfigError, match=f"format {MANIFEST_FORMAT + 1}"):
        resume_run(interrupted_run)
    for path in interrupted_run.glob("checkpoints/*.jsonl"):
        path.write_bytes(valid_data[:100])
    expected_files = read_files(interrupted_run)
    with pytest.raises(qfleet.ConfigError, match="no valid checkpoint"):
        resume_run(interrupted_run)
    assert read_files(interrupted_run) == expected_files


def test_corrupt_shared_segment_loses_only_its_episodes(interrupted_run, capsys):
    with patch_stop_signal(1):
        resume_run(interrupted_run)
    segment = load_latest_manifest(interrupted_run).state.segments[-1]
    flip_bit(interrupted_run / segment.file.name)
    summary = resume_run(interrupted_run)
    assert "Continuing without the episodes of corrupt segments" in capsys.readouterr().err
    assert summary["lost_episodes"] == len(segment.ids) > 0
    assert_schedule_invariants(interrupted_run)


def test_resume_with_deleted_checkpoints_does_not_overwrite_results(interrupted_run):
    for path in interrupted_run.glob("checkpoints/1-*"):
        path.unlink()
    expected_files = read_files(interrupted_run)
    with pytest.raises(qfleet.ConfigError, match="are missing, so it cannot be resumed"):
        resume_run(interrupted_run)
    assert read_files(interrupted_run) == expected_files


def test_train_preserves_user_files_in_output_directory(tmp_path):
    for name in "a/tensorboard/events.out.tfevents.17.host", "b/checkpoints/3-5000.safetensors":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("user data")
    expected_files = read_files(tmp_path)
    train_run(tmp_path / "a", "steps=10")
    with pytest.raises(qfleet.ConfigError, match="3-5000"):
        train_run(tmp_path / "b", "steps=10")
    assert expected_files.items() <= read_files(tmp_path).items()


def test_episodes_are_written_once_and_two_checkpoints_are_kept(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "notes.txt").write_text("user data")
    with patch.object(LocalStorage, "write", autospec=True, side_effect=LocalStorage.write) as write:
        summary = train_run(tmp_path, FREQUENT_CHECKPOINTS, "steps=4000")
    writes = [call.args[1:] for call in write.call_args_list]
    assert sum(name.endswith(".jsonl") for name, *_ in writes) > 20
    records = [record for name, parts, *_ in writes if name.endswith(".episodes") for record in parts[1::2]]
    episode_count = summary["episodes"] + len(load_latest_manifest(tmp_path).state.trainer.scheduler.backlog)
    assert episode_count / 2 < len(records) == len(set(records)) <= episode_count

    manifests = [
        json.loads(path.read_text().splitlines()[1]) for path in tmp_path.glob("checkpoints/*.jsonl")
    ]
    referenced_names = {
        file["name"]
        for state in (manifest["cut"] for manifest in manifests)
        for file in [state["tensors"], *(segment["file"] for segment in state["segments"])]
    }
    stored_names = {
        f"checkpoints/{path.name}" for path in tmp_path.glob("checkpoints/*") if path.suffix != ".jsonl"
    }
    assert len(manifests) == 2
    assert stored_names - referenced_names == {
        f"checkpoints/{name}" for name in ("final.safetensors", "best.safetensors", "notes.txt")
    }


def test_start_from_loads_weights_of_another_run(interrupted_run, tmp_path, capsys):
    def get_initial_weights(name, *overrides):
        train_run(tmp_path / name, "steps=10", "seed=3", *overrides)
        return safetensors.numpy.load_file(tmp_path / name / "checkpoints" / "final.safetensors")

    final, best = (interrupted_run / "checkpoints" / f"{name}.safetensors" for name in ("final", "best"))
    np.testing.assert_equal(
        get_initial_weights("same", f"start_from={interrupted_run}"), safetensors.numpy.load_file(final)
    )
    other_weights = get_initial_weights("other", f"start_from={best}", "algo=qplex")
    assert "no mixer that fits" in capsys.readouterr().err
    for name, array in safetensors.numpy.load_file(best).items():
        np.testing.assert_equal(other_weights[name], array)
    with pytest.raises(qfleet.ConfigError, match=r"does not fit: its agent\..*learner\.hidden"):
        get_initial_weights("wider", f"start_from={interrupted_run}", "learner.hidden=32")
    assert not (tmp_path / "wider").exists()


def test_nonfinite_loss_fails_run_and_keeps_valid_checkpoint(tmp_path):
    def update_with_infinite_rewards(learner, batch, *arguments):
        if learner.update_count == 30:
            batch.rewards.fill_(np.inf)
        return update(learner, batch, *arguments)

    update = Learner.update
    with (
        patch.object(Learner, "update", update_with_infinite_rewards),
        pytest.raises(qfleet.RunError, match="not finite"),
    ):
        train_run(tmp_path, FREQUENT_CHECKPOINTS, "log_interval=1", "steps=2500")
    assert qfleet.status(tmp_path)["status"] == "failed"
    assert 0 < load_latest_manifest(tmp_path).state.counters.updates <= 30
    resume_run(tmp_path)
    assert_schedule_invariants(tmp_path)


def test_full_disk_fails_run_and_keeps_valid_checkpoint(tmp_path):
    require_command(unshare_command := ["unshare", "--map-root-user", "--mount"], "a mount namespace")
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=2m tmpfs "$0" && "$@"; code=$?; cp -r "$0" "$0-copy"; exit $code'
    overrides = (
        *SERIAL_OVERRIDES,
        FREQUENT_CHECKPOINTS,
        "log_interval=1",
        "replay.capacity=5000",
        "steps=8000",
        f"out={disk}",
    )
    result = run_cli("train", *overrides, prefix=[*unshare_command, "sh", "-c", script, disk])
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    summary = qfleet.status(copy := tmp_path / "disk-copy")
    assert (summary["status"], "No space left on device" in summary["reason"]) == ("failed", True)
    assert load_latest_manifest(copy).state.counters.updates > 0
    resume_run(copy, "checkpoint.interval_s=60")
    assert_schedule_invariants(copy)


def test_format_1_run_directory_opens_and_resumes(tmp_path):
    out = shutil.copytree(REPOSITORY_ROOT / "tests" / "data" / "run-format-1", tmp_path / "run")
    initial, initial_evaluations = qfleet.status(out), read_metrics(out)[1]
    assert (initial["versions"]["format"], initial["status"]) == (1, "interrupted")
    assert load_latest_manifest(out).state.counters.updates == initial["updates"] > 0
    result = run_cli("resume", out)
    assert result.returncode == 0
    assert f"Resuming from the checkpoint at step {initial['env_steps']}." in result.stderr
    final, evaluations = qfleet.status(out), read_metrics(out)[1]
    assert (final["status"], final["updates"]) == ("finished", (final["episodes"] - 8) // 4 + 1)
    assert evaluations[: len(initial_evaluations)] == initial_evaluations
    assert [row["env_steps"] for row in evaluations] == list(range(0, 601, 100))
