"""Checks of a StarCraft II installation that neither import a client nor launch the game."""

import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path

from qfleet.envs.starcraft import install
from qfleet.envs.starcraft.install import BENCHMARK_BUILD, BENCHMARK_VERSION, INSTALL_COMMAND
from qfleet.system.dependencies import CheckResult, check_package, format_install_hint

_INSTALL_HINT = format_install_hint(INSTALL_COMMAND)


def check_client(client_name: str) -> CheckResult:
    """Check that the package `client_name` is installed and is a StarCraft II client.

    The `smac` package on PyPI is an unrelated hyperparameter optimizer.
    """
    spec = importlib.util.find_spec(client_name)
    if spec is not None and not any(
        Path(directory, "env", "starcraft2").is_dir() for directory in spec.submodule_search_locations or ()
    ):
        detail = f"The installed {client_name} is not the StarCraft II client. {_INSTALL_HINT}"
        return CheckResult(client_name, "failed", detail)
    return check_package(client_name, INSTALL_COMMAND)


def check_game(map_names: Iterable[str]) -> list[CheckResult]:
    """Check the game's executable and, if it exists, its version and the maps `map_names`."""
    executable = install.find_game_executable()
    if executable is None:
        cause = f"StarCraft II is not in {install.get_game_directory()}. If it is elsewhere, set SC2PATH."
        return [CheckResult("StarCraft II", "failed", f"{cause} {_INSTALL_HINT}")]
    if os.access(executable, os.X_OK):
        result = CheckResult("StarCraft II", "ok", str(executable))
    else:
        result = CheckResult("StarCraft II", "failed", f"{executable} is not executable. {_INSTALL_HINT}")
    return [result, _check_version(), _check_maps(map_names)]


def get_game_version() -> str:
    """Return the build that the clients launch, with its version number if it is the benchmarks' build."""
    build = install.get_latest_build()
    return f"{BENCHMARK_VERSION} (Base{build})" if build == BENCHMARK_BUILD else f"Base{build}"


def _check_version() -> CheckResult:
    if install.get_latest_build() == BENCHMARK_BUILD:
        return CheckResult("StarCraft II version", "ok", get_game_version())
    detail = (
        f"StarCraft II is {get_game_version()}, not the benchmarks' {BENCHMARK_VERSION} "
        f"(Base{BENCHMARK_BUILD}), and results differ between versions. To install {BENCHMARK_VERSION}, "
        f"set SC2PATH to a new directory. {_INSTALL_HINT}"
    )
    return CheckResult("StarCraft II version", "warning", detail)


def _check_maps(map_names: Iterable[str]) -> CheckResult:
    paths = [install.get_map_path(name) for name in map_names]
    directory = paths[0].parent
    if missing_names := [path.name for path in paths if not path.is_file()]:
        detail = f"{directory} is missing {', '.join(missing_names)}. {_INSTALL_HINT}"
        return CheckResult("StarCraft II maps", "failed", detail)
    return CheckResult("StarCraft II maps", "ok", str(directory))
