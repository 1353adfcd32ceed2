"""Scenario names, `env_args`, installation checks and versions, none of which imports a client."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from qfleet.core.errors import ConfigError
from qfleet.envs.registry import get_family, resolve_env
from qfleet.envs.starcraft.checks import check_client
from tests.envs.starcraft.fakes import call_in_subprocess, install_fake_clients
from tests.envs.starcraft.rollouts import make_env


@pytest.fixture
def game_directory(tmp_path, monkeypatch):
    directory = install_fake_clients(tmp_path)["SC2PATH"]
    monkeypatch.setenv("SC2PATH", directory)
    monkeypatch.syspath_prepend(tmp_path / "clients")
    return Path(directory)


def get_check_problems(family_name, scenario):
    problems = [
        check for check in get_family(family_name).check_installation(scenario) if check.status != "ok"
    ]
    assert all("make starcraft" in check.detail for check in problems)
    return [f"{check.status}: {check.detail}" for check in problems]


def test_scenario_names_are_case_insensitive():
    assert resolve_env("SMAC/mmm2", {}).name == "smac/MMM2"
    assert resolve_env("smacv2/Zerg_7_vs_9", {}).name == "smacv2/zerg_7_vs_9"
    with pytest.raises(ConfigError, match="Did you mean 'corridor'"):
        resolve_env("smac/coridor", {})


@pytest.mark.parametrize("name", ["smac/3m", "smacv2/zerg_5_vs_5"])
def test_resolve_args_is_idempotent(name):
    args = resolve_env(name, {"difficulty": 3}).args
    assert args["difficulty"] == "3"
    assert resolve_env(name, args).args == args


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("smac/3m", {"stepmul": 4}, "Did you mean 'env_args.step_mul'"),
        ("smac/3m", {"conic_fov": True}, "Unknown key 'env_args.conic_fov'"),
        ("smac/3m", {"difficulty": 0}, "Bad value for 'env_args.difficulty'"),
        ("smac/3m", {"heuristic_ai": True}, "'env_args.heuristic_ai' cannot be set: the client would"),
        ("smacv2/zerg_5_vs_5", {"seed": 1}, "'env_args.seed' cannot be set"),
        ("smacv2/zerg_5_vs_5", {"capability_config": {}}, "the scenario in `env` sets the teams"),
    ],
)
def test_resolve_args_rejects_invalid_args(name, args, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        resolve_env(name, args)


def test_complete_installation_passes_without_importing_clients(game_directory):
    assert get_check_problems("smacv2", "zerg_5_vs_5") == get_check_problems("smac", None) == []
    assert get_family("smac").get_versions()["starcraft2"] == "4.10 (Base75689)"
    assert not {"smac", "smacv2", "pysc2"} & set(sys.modules)


def test_missing_game_reports_searched_directory(game_directory):
    shutil.rmtree(game_directory)
    (problem,) = get_check_problems("smac", "3m")
    assert problem.startswith(f"failed: StarCraft II is not in {game_directory}")
    assert "starcraft2" not in get_family("smac").get_versions()


def test_non_executable_game_fails_check(game_directory):
    (game_directory / "Versions/Base75689/SC2_x64").chmod(0o644)
    (problem,) = get_check_problems("smac", "3m")
    assert re.match("failed: .*SC2_x64 is not executable", problem)


def test_check_requires_only_scenario_map(game_directory):
    (game_directory / "Maps/SMAC_Maps/32x32_flat.SC2Map").unlink()
    (problem,) = get_check_problems("smacv2", "zerg_5_vs_5")
    assert re.match("failed: .* is missing 32x32_flat.SC2Map", problem)
    assert get_check_problems("smac", "3m") == []


def test_latest_build_is_recorded_with_warning(game_directory):
    shutil.copytree(game_directory / "Versions/Base75689", game_directory / "Versions/Base100001")
    (problem,) = get_check_problems("smac", "3m")
    assert problem.startswith("warning: StarCraft II is Base100001, not the benchmarks' 4.10")
    assert get_family("smac").get_versions()["starcraft2"] == "Base100001"


def test_missing_or_unrelated_client_fails_check(game_directory, tmp_path):
    assert check_client("smacv3").status == "failed"
    shutil.rmtree(tmp_path / "clients/smac/env")
    (problem,) = get_check_problems("smac", "3m")
    assert "is not the StarCraft II client" in problem


def get_import_error_message():
    with pytest.raises(ConfigError) as error_info:
        make_env("smac/3m")
    return str(error_info.value)


def test_missing_client_dependency_reports_install_command(tmp_path):
    variables = install_fake_clients(tmp_path)
    (tmp_path / "clients/smac/env/__init__.py").write_text("import missing_package")
    assert re.search(
        "missing_package.*make starcraft", call_in_subprocess(variables, get_import_error_message)
    )
