"""scripts/install_starcraft.py, run offline with local sources in a separate virtual environment."""

import os
import pty
import signal
import socket
import subprocess
import venv
from pathlib import Path

import pip
import pytest

from qfleet.envs.starcraft.install import SMAC_MAPS
from tests.envs.starcraft.downloads import write_encrypted_zip, write_repository, write_wheel, write_zip
from tests.envs.starcraft.fakes import REPOSITORY_ROOT
from tests.support.requirements import require_program

EXECUTABLE = "Versions/Base75689/SC2_x64"
GAME_FILES = {f"StarCraftII/{name}": "game" for name in (EXECUTABLE, "Libs/lib.so", "Maps/Melee/Flat.SC2Map")}
INSTALLED_FILES = {name.removeprefix("StarCraftII/"): text for name, text in GAME_FILES.items()}
INSTALLED_FILES |= {f"Maps/SMAC_Maps/{name}.SC2Map": "smac" for name in SMAC_MAPS}
INSTALLED_FILES |= {"Maps/SMAC_Maps/32x32_flat.SC2Map": "smacv2"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Return a virtual environment, the variables that select local sources, and smac's later commit."""
    require_program("git")
    require_program("unzip")
    directory = tmp_path_factory.mktemp("sources")
    venv.create(directory / "venv", symlinks=True)
    (directory / "tools").mkdir()
    (directory / "tools/pip").symlink_to(Path(pip.__file__).parent)
    write_wheel(directory, "pysc2", "4.0.0")
    write_wheel(directory, "s2clientprotocol", "5.0.17.98310.0")
    for name in ("absl-py", "portpicker", "websocket-client"):
        write_wheel(directory, name)
    smac_maps = {f"SMAC_Maps/{name}.SC2Map": "smac" for name in SMAC_MAPS}
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "PYTHONPATH": f"{directory / 'tools'}:{REPOSITORY_ROOT}",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(directory),
        "GAME_URL": write_encrypted_zip(directory / "game.zip", GAME_FILES, "iagreetotheeula"),
        "SMAC_MAPS_URL": write_zip(directory / "v1.zip", smac_maps | {"__MACOSX/._3m.SC2Map": ""}),
        "SMACV2_MAPS_URL": write_zip(
            directory / "v2.zip", {"32x32_flat.SC2Map": "smacv2", "3m.SC2Map": "smacv2"}
        ),
    }
    for name in ("smacv2", "smac"):
        env[f"{name.upper()}_URL"] = (directory / name).as_uri()
        env[f"{name.upper()}_COMMIT"], later_commit = write_repository(directory / name, name)
    return directory / "venv", env, later_commit


@pytest.fixture
def game_directory(tmp_path):
    return tmp_path / "games" / "Star Craft"


@pytest.fixture
def start_installer(sources, game_directory):
    venv_directory, env, _ = sources

    def start_installer(stdin=subprocess.DEVNULL, **variables):
        return subprocess.Popen(
            [venv_directory / "bin/python", REPOSITORY_ROOT / "scripts/install_starcraft.py"],
            env=env | {"SC2PATH": str(game_directory)} | variables,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start_installer


def wait_for_exit(installer, exit_code=0):
    output, _ = installer.communicate(timeout=120)
    assert installer.returncode == exit_code, output
    return output


def read_files(directory):
    return {
        str(file.relative_to(directory)): file.read_text() for file in directory.rglob("*") if file.is_file()
    }


def test_installer_completes_and_rerun_downloads_nothing(sources, start_installer, game_directory, tmp_path):
    venv_directory, _, later_commit = sources
    wait_for_exit(start_installer(ACCEPT_LICENCE="yes", SMAC_COMMIT=later_commit))
    (packages,) = venv_directory.glob("lib/*/site-packages")
    assert (packages / "smac.py").read_text() == "# later"
    wait_for_exit(start_installer())
    assert (packages / "smac.py").read_text() == (packages / "smacv2.py").read_text() == "# pinned"
    assert (packages / "pysc2.py").exists()
    assert read_files(game_directory) == INSTALLED_FILES
    assert os.access(game_directory / EXECUTABLE, os.X_OK)

    names = ["GAME_URL", "SMAC_URL", "SMACV2_URL", "SMAC_MAPS_URL", "SMACV2_MAPS_URL"]
    wait_for_exit(start_installer(**dict.fromkeys(names, str(tmp_path / "nonexistent"))))
    assert read_files(game_directory) == INSTALLED_FILES


def test_game_download_requires_license_acceptance(start_installer, game_directory):
    assert "make starcraft ACCEPT_LICENCE=yes" in wait_for_exit(start_installer(), exit_code=1)
    master_fd, slave_fd = pty.openpty()
    os.write(master_fd, b"no\nyes\n")
    assert "Type yes" in wait_for_exit(start_installer(stdin=slave_fd), exit_code=1)
    assert not game_directory.exists()
    wait_for_exit(start_installer(stdin=slave_fd))
    os.close(master_fd)
    os.close(slave_fd)
    assert read_files(game_directory) == INSTALLED_FILES


@pytest.mark.parametrize(
    "existing_file", ["Versions/Base81009/SC2_x64", "notes.txt"], ids=["game", "no_game"]
)
def test_installer_preserves_existing_files(start_installer, game_directory, existing_file):
    existing_files = {existing_file: "user", "Maps/SMAC_Maps/3m.SC2Map": "user"}
    for name, text in existing_files.items():
        (game_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (game_directory / name).write_text(text)
    has_game = existing_file.startswith("Versions")
    wait_for_exit(start_installer(ACCEPT_LICENCE="no" if has_game else "yes"))
    added_files = {
        name: text for name, text in INSTALLED_FILES.items() if "SMAC_Maps" in name or not has_game
    }
    assert read_files(game_directory) == added_files | existing_files


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-30], "is truncated"),
        (lambda data: data[:200] + bytes(30) + data[230:], "Could not extract"),
        (lambda data: data.replace(b"SC2_x64", b"SC2_x32"), "does not contain StarCraft II"),
    ],
)
def test_corrupt_archive_leaves_no_files(
    sources, start_installer, game_directory, tmp_path, corrupt, message
):
    archive = tmp_path / "bad.zip"
    archive.write_bytes(corrupt(Path(sources[1]["GAME_URL"]).read_bytes()))
    assert message in wait_for_exit(start_installer(ACCEPT_LICENCE="yes", GAME_URL=str(archive)), exit_code=1)
    assert read_files(game_directory) == {}


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_interrupted_install_leaves_no_game_and_rerun_completes(
    start_installer, game_directory, signal_number, exit_code
):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        installer = start_installer(
            ACCEPT_LICENCE="yes", GAME_URL=f"http://127.0.0.1:{server.getsockname()[1]}/"
        )
        with server.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\nPK")
            assert "Another installer" in wait_for_exit(start_installer(ACCEPT_LICENCE="yes"), exit_code=1)
            installer.send_signal(signal_number)
            wait_for_exit(installer, exit_code)
    assert [path.name for path in game_directory.iterdir()] == [".qfleet-partial"] * (
        signal_number == signal.SIGKILL
    )
    wait_for_exit(start_installer(ACCEPT_LICENCE="yes"))
    assert read_files(game_directory) == INSTALLED_FILES
