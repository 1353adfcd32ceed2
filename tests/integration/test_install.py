"""qfleet installs from a wheel and a git URL, and trains beside user modules named like its packages."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import qfleet
from tests.support import requirements
from tests.support.cli import REPOSITORY_ROOT, SMALL_RUN_OVERRIDES, read_repeatable_outputs

OFFLINE_PIP_FLAGS = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def run_command(*argv, cwd):
    result = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_qfleet(tmp_path, source):
    requirements.require_program("git")
    checkout, venv_directory = tmp_path / "checkout", tmp_path / "venv"
    ignore_generated = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(
        REPOSITORY_ROOT,
        checkout,
        symlinks=True,
        ignore=lambda directory, names: {
            *ignore_generated(directory, names),
            *(["runs"] if Path(directory) == REPOSITORY_ROOT else []),
        },
    )
    if source == "wheel":
        run_command(
            sys.executable,
            "-m",
            "pip",
            "wheel",
            *OFFLINE_PIP_FLAGS,
            "--wheel-dir",
            tmp_path,
            ".",
            cwd=checkout,
        )
        (requirement,) = tmp_path.glob("qfleet-*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in ["init"], ["add", "."], [*identity, "commit", "-m", "all"]:
            run_command("git", *arguments, cwd=checkout)
        requirement = f"git+file://{checkout}"

    # The dependencies are added by path, which does not add the editable qfleet.
    venv.create(venv_directory)
    (next(venv_directory.glob("lib/*/site-packages")) / "dependencies.pth").write_text(
        "\n".join(site.getsitepackages())
    )
    run_command(
        venv_directory / "bin/python",
        "-m",
        "pip",
        "install",
        *OFFLINE_PIP_FLAGS,
        "--ignore-installed",
        requirement,
        cwd=tmp_path,
    )
    shutil.rmtree(checkout)
    return venv_directory


@pytest.fixture(scope="module")
def wheel_venv(tmp_path_factory):
    """Return the directory of a virtual environment in which qfleet is installed from a wheel."""
    return install_qfleet(tmp_path_factory.mktemp("wheel"), "wheel")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains_beside_user_learner_module(tmp_path, source, wheel_venv):
    venv_directory, work_directory = (
        wheel_venv if source == "wheel" else install_qfleet(tmp_path, source),
        tmp_path / "work_directory",
    )
    work_directory.mkdir()
    for name in "learner", "actors", "cluster", "protos", "replay_service":
        (work_directory / f"{name}.py").write_text("raise SystemExit('the user\\'s own file was imported')")

    module_path = run_command(
        venv_directory / "bin/python",
        "-c",
        "import qfleet.learner as module; print(module.__file__)",
        cwd=work_directory,
    )
    assert module_path.startswith(str(venv_directory))
    run_command(
        venv_directory / "bin/qfleet",
        "train",
        *SMALL_RUN_OVERRIDES,
        "steps=500",
        "out=run",
        cwd=work_directory,
    )
    assert qfleet.status(work_directory / "run")["updates"] > 0


@pytest.mark.parametrize(
    ("setting", "metric"),
    [
        ("learner.mixer=attention_mixer:AttentionMixer", "attention_entropy"),
        ("learner.agent=lstm_agent:LstmAgent", "loss"),
        ("learner.loss=state_loss:PredictState", "state_error"),
    ],
)
def test_example_trains_and_resumes_bit_for_bit_without_its_file(tmp_path, wheel_venv, setting, metric):
    file = Path(
        shutil.copy(REPOSITORY_ROOT / "examples" / f"{setting.split('=')[1].split(':')[0]}.py", tmp_path)
    )
    arguments = [
        *SMALL_RUN_OVERRIDES,
        setting,
        "runtime=serial",
        "steps=600",
        "eval.interval=300",
        "log_interval=1",
    ]
    script = f"""
import os, qfleet
qfleet.train(*{arguments}, out="uninterrupted")
qfleet.train(*{arguments}, out="resumed", stop_at=300)
os.remove({file.name!r})
"""
    run_command(wheel_venv / "bin/python", "-c", script, cwd=tmp_path)
    run_command(wheel_venv / "bin/qfleet", "resume", "resumed", "stop_at=600", cwd=tmp_path)
    (rows, final_weights, _), (_, expected_weights, _) = (
        read_repeatable_outputs(tmp_path / "resumed"),
        read_repeatable_outputs(tmp_path / "uninterrupted"),
    )
    assert final_weights == expected_weights
    assert any(metric in row and row["env_steps"] > 300 for row in rows)
