"""A run's code executes only for the user who started the run, or with consent."""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

import qfleet
from tests.support.cli import REPOSITORY_ROOT, run_cli

MIXER_SOURCE = """
import os, pathlib
pathlib.Path(os.environ["IMPORT_MARKER"]).touch()

def mix(q, state):
    return q.sum(dim=-1)
"""
OVERRIDES = ["env=matrix/3x3", "runtime=serial", "steps=8", "learner.hidden=4", "learner.mixer=mixer:mix"]
RUN = "sweep/seed=0"
OPERATIONS = {
    "evaluate": lambda **options: qfleet.evaluate(RUN, episodes=1, **options),
    "watch": lambda **options: qfleet.watch(RUN, **options),
    "export": lambda **options: qfleet.export(RUN, "export", **options),
    "load_policy": lambda **options: qfleet.load_policy(RUN, **options),
    "resume": lambda **options: qfleet.resume(RUN, **options),
    "train": lambda **options: qfleet.train(*OVERRIDES, out=RUN, resume=True, **options),
    "sweep": lambda **options: qfleet.sweep("sweep.yaml", *OVERRIDES, out="sweep", index=0, **options),
    "forecast": lambda **options: qfleet.forecast("sweep.yaml", *OVERRIDES, out="sweep", **options),
}


@pytest.fixture
def author_directory(tmp_path, monkeypatch):
    """Train a sweep of one run with a custom mixer, whose import creates the file `imported`."""
    (directory := tmp_path / "author").mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "author-state"))
    monkeypatch.setenv("IMPORT_MARKER", "imported")
    Path("mixer.py").write_text(MIXER_SOURCE)
    Path("sweep.yaml").write_text("grid: {seed: [0]}")
    OPERATIONS["sweep"](progress=False)
    return directory


@pytest.fixture
def reader_directory(author_directory, tmp_path, monkeypatch):
    """Switch to another user, who has a copy of the sweep but no `mixer.py`."""
    (author_directory / "mixer.py").unlink()
    (author_directory / "imported").unlink()
    monkeypatch.chdir(directory := shutil.copytree(author_directory, tmp_path / "reader"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "reader-state"))
    return directory


@pytest.mark.parametrize("name", OPERATIONS)
def test_other_users_code_is_not_executed_without_consent(reader_directory, name):
    with pytest.raises(qfleet.ConfigError, match=r"the module mixer.*--trust-code"):
        OPERATIONS[name]()
    assert not Path("imported").exists()


@pytest.mark.parametrize("name", ["evaluate", "load_policy", "resume", "train", "sweep", "forecast"])
def test_consent_is_remembered(reader_directory, name):
    OPERATIONS[name](trust_code=True)
    Path("imported").unlink()
    OPERATIONS[name]()
    assert Path("imported").exists()


def test_cli_accepts_consent(reader_directory):
    result = run_cli("resume", RUN, "--trust-code", cwd=reader_directory)
    assert (result.returncode, Path("imported").exists()) == (0, True), result.stderr


def test_author_needs_no_consent_until_snapshot_changes(author_directory):
    Path("mixer.py").unlink()
    assert qfleet.evaluate(RUN, episodes=1)["episodes"] == 1
    with zipfile.ZipFile(f"{RUN}/code.zip", "a") as archive:
        archive.writestr("added.py", "")
    with pytest.raises(qfleet.ConfigError, match="the module added"):
        qfleet.evaluate(RUN, episodes=1)


@pytest.mark.parametrize("name", ["train", "sweep"])
def test_command_needs_no_consent_while_local_files_equal_snapshot(
    author_directory, monkeypatch, tmp_path, name
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-machine"))
    Path("imported").unlink()
    OPERATIONS[name]()
    assert Path("imported").exists()


def test_config_that_names_installed_function_needs_consent(tmp_path):
    run = shutil.copytree(REPOSITORY_ROOT / "tests/data/run-format-1", tmp_path / "run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config |= {"env": "python/os:mkdir", "env_args": {"path": str(tmp_path / "created")}}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(qfleet.ConfigError, match=r"env=python/os:mkdir.*--trust-code"):
        qfleet.evaluate(run, episodes=1)
    assert not (tmp_path / "created").exists()
