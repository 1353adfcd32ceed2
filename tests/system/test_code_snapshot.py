"""Tests of code snapshots, and of their use by runs and sweeps."""

import importlib
import sys
import zipfile

import pytest
import yaml

import qfleet
from qfleet.runs.directory import RunDirectory
from qfleet.system import code_snapshot
from tests.support.cli import REPOSITORY_ROOT, SMALL_RUN_OVERRIDES, run_cli

MIXER_SOURCE = """
from helpers.scales import SCALE

def mix(q, state, *, shift: float = 0.5):
    return q.sum(dim=-1), {"scale": SCALE, "shift": shift}
"""
OVERRIDES = [*SMALL_RUN_OVERRIDES, "runtime=serial", "steps=200", "learner.mixer=custom:mix"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers" / "scales.py").write_text("SCALE = 1")
    (tmp_path / "custom.py").write_bytes(MIXER_SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    return tmp_path


def read_last_metric(run, name):
    return [row[name] for row in RunDirectory(run).read_metrics() if name in row][-1]


def test_snapshot_contains_only_transitive_user_imports(project):
    for name in "unused", "numpy", "json":
        (project / f"{name}.py").write_text("raise SystemExit")
    (project / "data.txt").write_text("adjacent data")
    (project / "top.py").write_text(
        "import json, numpy, pathlib, qfleet, custom\n"
        "DATA = pathlib.Path(__file__).with_name('data.txt').read_text()"
    )
    snapshot = code_snapshot.CodeSnapshot.from_zip(
        code_snapshot.create_snapshot(["top"]).to_zip(), "code.zip"
    )
    assert sorted(snapshot.modules) == ["custom", "helpers", "helpers.scales", "top"]
    for path in project.rglob("*.py"):
        path.unlink()
    with snapshot.activate():
        assert (importlib.import_module("top").DATA, sys.modules["custom"].SCALE) == ("adjacent data", 1)
    assert "top" not in sys.modules


def test_snapshot_rejects_sources_over_size_limit(project, monkeypatch):
    monkeypatch.setattr(code_snapshot, "MAX_SNAPSHOT_BYTES", 50)
    with pytest.raises(qfleet.ConfigError, match="Install that package instead"):
        code_snapshot.create_snapshot(["custom"])


def test_resume_ignores_edits_until_snapshot_is_deleted(project, capsys):
    qfleet.train(*OVERRIDES, out="run")
    assert yaml.safe_load(RunDirectory("run").read_config())["learner"]["mixer_args"] == {"shift": 0.5}
    assert "custom.py" in zipfile.ZipFile("run/code.zip").namelist()
    (project / "helpers" / "scales.py").write_text("SCALE = 2")
    qfleet.train(*OVERRIDES, "stop_at=300", out="run", resume=True)
    assert (read_last_metric("run", "scale"), "scales.py has changed" in capsys.readouterr().err) == (1, True)
    (project / "run" / "code.zip").unlink()
    # A row is the mean since the previous row, so the last row must not include updates before the resume.
    qfleet.resume("run", "stop_at=500", "log_interval=100")
    assert read_last_metric("run", "scale") == 2


def test_queued_trial_ignores_edits_and_status_and_report_import_no_user_code(project):
    (project / "sweep.yaml").write_text("grid: {learner.mixer_args.shift: [1, 2]}")
    qfleet.sweep("sweep.yaml", *OVERRIDES, index=0)
    (project / "helpers" / "scales.py").write_text("SCALE = 2")
    (second_run,) = qfleet.sweep("sweep.yaml", *OVERRIDES, index=1)
    assert (read_last_metric(second_run["out"], "scale"), read_last_metric(second_run["out"], "shift")) == (
        1,
        2,
    )

    for arguments in ["status", "runs/sweep"], ["status", second_run["out"]], ["report", "runs"]:
        result = run_cli(*arguments, cwd=project, env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert result.returncode == 0, result.stderr[-2000:]
        imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert imported_modules & {"custom", "torch", "yaml"} == {"yaml"}


def test_custom_env_is_imported_from_snapshot(project):
    (project / "custom_env.py").write_text((REPOSITORY_ROOT / "examples" / "own_environment.py").read_text())
    qfleet.train(*OVERRIDES, "env=python/custom_env:Rendezvous", "actors.envs=1", out="run")
    for path in project.rglob("*.py"):
        path.unlink()
    assert qfleet.resume("run", "stop_at=300")["status"] == "finished"
    assert qfleet.evaluate("run", episodes=2)["episodes"] == 2


def test_sweep_keeps_one_snapshot_of_each_module(project, capsys):
    (project / "sweep.yaml").write_text("grid: {learner.loss: [null]}")
    qfleet.sweep("sweep.yaml", *OVERRIDES, index=0)
    (project / "helpers" / "scales.py").write_text("SCALE = 2")
    (project / "helpers" / "losses.py").write_text("def penalize(values):\n    return values.mean() * 0")
    (added_run,) = qfleet.sweep(
        "sweep.yaml", *OVERRIDES, "grid.learner.loss=[null, helpers.losses:penalize]", index=1
    )
    assert (
        read_last_metric(added_run["out"], "scale"),
        read_last_metric(added_run["out"], "extra_loss"),
    ) == (1, 0)
    assert "scales.py has changed" in capsys.readouterr().err


def test_name_missing_from_snapshot_is_reported_with_snapshot_location(project):
    (project / "sweep.yaml").write_text("grid: {learner.mixer: ['custom:mix']}")
    qfleet.sweep("sweep.yaml", *OVERRIDES[:-1], index=0)
    (project / "custom.py").write_text(f"{MIXER_SOURCE}\nmix_again = mix")
    with pytest.raises(
        qfleet.ConfigError, match=r"snapshot of custom in \S+runs/sweep/code has no 'mix_again'"
    ):
        qfleet.forecast("sweep.yaml", *OVERRIDES[:-1], "grid.learner.mixer=[custom:mix, custom:mix_again]")


def test_component_override_drops_defaults_of_replaced_component(project):
    qfleet.train(*OVERRIDES, out="run")
    assert qfleet.load_config("run/config.yaml").learner.mixer_args == {"shift": 0.5}
    assert qfleet.load_config("run/config.yaml", "learner.mixer=vdn").learner.mixer_args == {}


def test_component_receives_nested_arguments_unchanged_after_resume(project):
    source = "def mix(q, state, *, weights=None):\n    return q.sum(dim=-1), {'weight': weights[0.5]}"
    (project / "custom.py").write_text(source)
    qfleet.train(*OVERRIDES, "learner.mixer_args.weights={0.5: 3, limit: .inf}", out="run")
    qfleet.resume("run", "stop_at=400")
    assert read_last_metric("run", "weight") == 3
