"""Run directories of format 1 resume with their optimizer state and their original defaults."""

import shutil

import pytest
import safetensors.numpy
import yaml

import qfleet
from tests.support.cli import REPOSITORY_ROOT

CUSTOM_ENV_COMMAND = (  # noqa: SIM905
    "env=pettingzoo/environment:Environment algo=qmix runtime=serial steps=240 learner.hidden=4 "
    "learner.mixing_width=2 learner.hypernet_width=2 learner.batch_size=4 replay.capacity=8 actors.envs=1 "
    "eval.episodes=2 eval.interval=120 log_interval=60 learner.episodes_per_update=2"
).split()


def read_optimizer_step_counts(run_directory):
    """Return the step counts of the main optimizer's parameters in the latest checkpoint."""
    arrays = safetensors.numpy.load_file(max(run_directory.glob("checkpoints/[0-9]*.safetensors")))
    return {
        int(array) for name, array in arrays.items() if name.startswith("descent/") and name.endswith(".step")
    }


@pytest.mark.parametrize("name", ["run-format-1", "run-format-1-custom-env"])
def test_resume_continues_optimizer_state(tmp_path, name):
    run_directory = shutil.copytree(REPOSITORY_ROOT / "tests/data" / name, tmp_path / "run")
    initial = qfleet.status(run_directory)
    final = qfleet.resume(run_directory, stop_at=initial["env_steps"] + 60, trust_code=True, progress=False)
    assert final["updates"] > initial["updates"] > 0
    assert read_optimizer_step_counts(run_directory) == {final["updates"]}


def test_original_command_resumes_with_original_defaults(tmp_path):
    run_directory = shutil.copytree(REPOSITORY_ROOT / "tests/data/run-format-1-custom-env", tmp_path / "run")
    for stop_at in 150, 180:  # The second resume reads the config that the first has rewritten.
        summary = qfleet.train(
            *CUSTOM_ENV_COMMAND, stop_at=stop_at, out=run_directory, resume=True, trust_code=True
        )
        assert (summary["status"], summary["env_steps"]) == ("finished", stop_at)
    assert yaml.safe_load((run_directory / "config.yaml").read_text())["env_args"]["bootstrap_on_truncation"]
    with pytest.raises(qfleet.ConfigError, match="bootstrap_on_truncation from True to False"):
        qfleet.train(
            *CUSTOM_ENV_COMMAND, "env_args.bootstrap_on_truncation=false", out=run_directory, resume=True
        )
