"""Skipping of tests whose dependencies are missing. With QFLEET_REQUIRE_ALL set, as in CI, they fail."""

import importlib.util
import os
import shutil
import subprocess

import pytest


def _skip_or_fail(reason):
    if os.environ.get("QFLEET_REQUIRE_ALL"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_program(name):
    """Skip the test unless the executable `name` is on PATH."""
    if shutil.which(name) is None:
        _skip_or_fail(f"requires the program {name}")


def require_module(name, install_command):
    """Skip the test unless the module `name` is installed. The reason includes `install_command`."""
    if importlib.util.find_spec(name) is None:
        _skip_or_fail(f"requires {name}: {install_command}")


def require_command(prefix, description):
    """Skip the test unless the argv `prefix` can run a program. `description` names the capability."""
    if shutil.which(prefix[0]) is None or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        _skip_or_fail(f"requires {description}: {' '.join(prefix)}")
