"""Installation checks for optional packages. No package is imported."""

import importlib.metadata
import importlib.util
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from qfleet.core.errors import ConfigError


@dataclass(frozen=True)
class CheckResult:
    """The result of one installation check. Unless `status` is ok, `detail` states the cause and the fix."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def format_install_hint(command: str) -> str:
    """Return installation instructions that end with the shell command `command`."""
    return f"For a wheel install, see docs/training.md. In the qfleet checkout, run: {command}"


def check_package(module: str, install_command: str) -> CheckResult:
    """Check that the top-level `module` is installed. A failure recommends `install_command`."""
    if importlib.util.find_spec(module) is None:
        hint = format_install_hint(install_command)
        return CheckResult(module, "failed", f"{module} is not installed. {hint}")
    return CheckResult(module, "ok", "installed")


def raise_on_failed_checks(checks: Sequence[CheckResult]) -> list[str]:
    """Raise one ConfigError for all failed `checks`. If none failed, return the details of the warnings."""
    if failures := [check.detail for check in checks if check.status == "failed"]:
        raise ConfigError("\n".join(failures))
    return [check.detail for check in checks if check.status == "warning"]


def get_package_versions(*distributions: str) -> dict[str, str]:
    """Return the version of each of `distributions` that is installed."""
    versions = {}
    for name in distributions:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
