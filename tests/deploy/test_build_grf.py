"""The control flow of scripts/build_grf.sh, with fakes of the programs that it calls."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/build_grf.sh"
WHEEL = f"gfootball-2.10.2-cp314-cp314-linux_{platform.machine()}.whl"
FAKE_PROGRAMS = {
    "dpkg-query": '[[ ${@: -1} != "$MISSING" ]] && echo "install ok installed"',
    "sudo": '"$@"',
    "apt-get": "",
    "tar": "",
    "sed": "",
    "python3": f'[[ $3 != wheel ]] || touch "${{@: -2:1}}/{WHEEL}"',
    "python": 'case $2 in *version_info*) echo cp314;; venv) mkdir -p "$3"; cp -r "${0%/*}" "$3";; esac',
}


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs the script, and returns its result and the log of its calls."""
    (tmp_path / "bin").mkdir()
    log_path = tmp_path / "calls"
    for name, body in FAKE_PROGRAMS.items():
        program = tmp_path / "bin" / name
        program.write_text(f'#!/bin/bash\necho "{name} $*" >> "{log_path}"\n{body}\n')
        program.chmod(0o755)

    def run_script(*options, missing_package=""):
        log_path.write_text("")
        variables = {
            "PATH": f"{tmp_path}/bin:{os.defpath}",
            "XDG_CACHE_HOME": str(tmp_path),
            "MISSING": missing_package,
        }
        result = subprocess.run([SCRIPT, *options, tmp_path], env=variables, capture_output=True, text=True)
        return result, log_path.read_text()

    return run_script


def test_wheel_is_built_once_and_cached(run_script, tmp_path):
    wheel = tmp_path / "qfleet/wheels" / WHEEL
    for expects_build in (True, False):
        result, calls = run_script()
        assert result.returncode == 0, result.stderr
        assert ("pip wheel" in calls) == expects_build
        assert f"--no-deps --force-reinstall {wheel}" in calls
        assert list(wheel.parent.iterdir()) == [wheel]


def test_missing_packages_are_installed_only_with_apt_option(run_script):
    command = "apt-get install -y --no-install-recommends cmake"
    result, calls = run_script(missing_package="cmake")
    assert result.returncode == 1 and command in result.stderr and "apt-get" not in calls
    result, calls = run_script("--apt", missing_package="cmake")
    assert result.returncode == 0 and command in calls


def test_unknown_option_prints_usage(run_script):
    result, calls = run_script("--fast")
    assert (result.returncode, calls) == (2, "") and "Usage" in result.stderr
