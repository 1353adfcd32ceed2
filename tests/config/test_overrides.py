"""Overriding a run's `config.yaml` equals composing the user's original settings with the overrides."""

import shutil

import pytest
import yaml

import qfleet
from qfleet.sweeps.grid import read_sweep
from tests.support.cli import REPOSITORY_ROOT

FORMAT_1_CONFIG = REPOSITORY_ROOT / "tests/data/run-format-1/config.yaml"
USER_SETTINGS = ["env=matrix/random", "runtime=serial", "learner.lr=0.002", "learner.hidden=4", "steps=8"]


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    qfleet.train(*USER_SETTINGS, out=output_directory, progress=False)
    return output_directory / "config.yaml"


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "algo=qmix",
        "algo=facmac learner.sync_episodes=50",
        "preset=classic",
        "seed=1",
        "env_args.agents=5",
        "env=skirmish/terran_5_vs_5",
    ],
)
def test_override_equals_override_of_original_settings(config_path, overrides):
    overrides = [*overrides.split(), "out=new"]
    expected = qfleet.load_config(*USER_SETTINGS, *overrides)
    assert qfleet.load_config(config_path, *overrides) == expected


def test_override_of_config_object_equals_override_of_original_settings(tmp_path):
    qfleet.train(qfleet.load_config(*USER_SETTINGS), algo="qmix", out=tmp_path, progress=False)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["learner"]["ensemble"] == 1


def test_explicit_value_that_equals_its_default_is_kept(tmp_path):
    qfleet.train(*USER_SETTINGS, "learner.ensemble=8", out=tmp_path, progress=False)
    qfleet.resume(tmp_path, stop_at=16, progress=False)
    config = qfleet.load_config(tmp_path / "config.yaml", algo="qmix")
    assert (config.learner.ensemble, config.learner.td_lambda) == (8, 0.6)


def test_edited_value_is_kept(config_path, tmp_path):
    (tmp_path / "edited.yaml").write_text(config_path.read_text().replace("gamma: 0.99", "gamma: 0.5"))
    config = qfleet.load_config(tmp_path / "edited.yaml", algo="qmix")
    assert (config.learner.gamma, config.learner.ensemble) == (0.5, 1)


def test_grid_over_resolved_base_selects_defaults_of_each_algorithm(config_path, tmp_path):
    sweep = {"base": yaml.safe_load(config_path.read_text()), "grid": {"algo": ["aeqmix", "qmix"]}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    runs = read_sweep(tmp_path / "sweep.yaml", [{"out": str(tmp_path / "sweep")}]).runs
    assert [run.learner.ensemble for run in runs.values()] == [8, 1]


def test_stored_stop_at_conflicts_with_steps(config_path, tmp_path):
    shutil.copytree(config_path.parent, tmp_path / "run")
    qfleet.resume(tmp_path / "run", stop_at=16, progress=False)
    with pytest.raises(qfleet.ConfigError, match="steps=1000 conflicts with stop_at=16"):
        qfleet.load_config(tmp_path / "run/config.yaml", "steps=1k")
    assert qfleet.load_config(tmp_path / "run/config.yaml", "steps=1k", "stop_at=null").last_step == 1000


def test_format_1_config_rejects_ambiguous_override():
    with pytest.raises(qfleet.ConfigError, match=r"learner\.ensemble \(1 stored, 8 by default\)"):
        qfleet.load_config(FORMAT_1_CONFIG, "algo=aeqmix")
    config = qfleet.load_config(FORMAT_1_CONFIG, "algo=aeqmix", "learner.ensemble=8", "learner.td_lambda=0.4")
    assert (config.learner.ensemble, config.learner.hidden) == (8, 4)


def test_format_1_config_keeps_its_stored_values():
    stored_values = yaml.safe_load(FORMAT_1_CONFIG.read_text())
    values = qfleet.load_config(FORMAT_1_CONFIG, "seed=0").model_dump()
    learner_values = {key: values["learner"][key] for key in stored_values["learner"]}
    assert {key: values[key] for key in stored_values} | {"learner": learner_values} == stored_values


def test_later_format_is_rejected(config_path, tmp_path):
    (tmp_path / "later.yaml").write_text(config_path.read_text().replace("format: 2", "format: 3"))
    with pytest.raises(qfleet.ConfigError, match="has format 3"):
        qfleet.load_config(tmp_path / "later.yaml")


def test_sweep_with_stop_at_below_checkpoint_is_rejected_before_launch(tmp_path):
    (tmp_path / "sweep.yaml").write_text("grid: {seed: [0]}")
    arguments = tmp_path / "sweep.yaml", *USER_SETTINGS, f"out={tmp_path / 'sweep'}"
    qfleet.sweep(*arguments, index=0, progress=False)
    with pytest.raises(qfleet.ConfigError, match="stop_at should be greater than the 8 steps"):
        qfleet.sweep(*arguments, stop_at=4, progress=False)
