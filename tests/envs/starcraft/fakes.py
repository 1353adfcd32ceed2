"""Two ways to run `smacv2/*` and `smac/*` without StarCraft II.

Each creates a game directory, and returns the environment variables that a process needs to use it. The
keyword arguments are the fields of `FakeBehavior`. The clients are never imported into pytest's process,
because the two cannot be imported together.
"""

import importlib.util
import os
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from qfleet.envs.starcraft.install import BENCHMARK_BUILD, SMAC_MAPS, SMACV2_MAP
from tests.envs.starcraft.fake_behavior import FakeBehavior

REPOSITORY_ROOT = Path(__file__).parents[3]


def install_fake_clients(tmp_path, **behavior):
    """Install fakes of both clients, which shadow any real ones and have no dependencies."""
    client_directory = tmp_path / "clients"
    for client, class_name in [("smac", "StarCraft2Env"), ("smacv2", "StarCraftCapabilityEnvWrapper")]:
        (client_directory / client / "env" / "starcraft2").mkdir(parents=True)
        (client_directory / client / "__init__.py").touch()
        (client_directory / client / "env" / "__init__.py").write_text(
            f"from tests.envs.starcraft.fake_client import {class_name}\n"
        )
    return _install_game(tmp_path, "sleep 600", FakeBehavior(**{"win_step": 6} | behavior), client_directory)


def install_fake_game_server(tmp_path, **behavior):
    """Install a fake game for the real clients. Skip the test if they are not installed."""
    for client in ("smacv2", "smac"):
        if importlib.util.find_spec(client) is None:
            pytest.skip(f"needs the StarCraft II client {client}: make starcraft")
    command = f'{shlex.quote(sys.executable)} -m tests.envs.starcraft.fake_game_server "$@"'
    return _install_game(tmp_path, command, FakeBehavior(**behavior))


def _install_game(tmp_path, command, behavior, *import_directories):
    game_directory = tmp_path / "StarCraftII"
    executable = game_directory / "Versions" / f"Base{BENCHMARK_BUILD}" / "SC2_x64"
    executable.parent.mkdir(parents=True)
    executable.write_text(f"#!/bin/sh\nexec {command}\n")
    executable.chmod(0o755)
    map_directory = game_directory / "Maps" / "SMAC_Maps"
    map_directory.mkdir(parents=True)
    for name in (*SMAC_MAPS, SMACV2_MAP):
        (map_directory / f"{name}.SC2Map").write_text(name)
    behavior.save(game_directory)
    return {
        "SC2PATH": str(game_directory),
        "PYTHONPATH": os.pathsep.join(map(str, [*import_directories, REPOSITORY_ROOT])),
    }


_SUBPROCESS_SCRIPT = """
import os, pickle, sys
result_file = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
function, arguments = pickle.load(sys.stdin.buffer)
pickle.dump(function(*arguments), result_file)
result_file.close()
"""


def call_in_subprocess(variables, function, *arguments):
    """Return the result of a module-level `function`, called in a new process with `variables` added."""
    child = subprocess.run(
        [sys.executable, "-c", _SUBPROCESS_SCRIPT],
        input=pickle.dumps((function, arguments)),
        stdout=subprocess.PIPE,
        env=os.environ | variables,
        timeout=120,
        check=True,
    )
    return pickle.loads(child.stdout)
