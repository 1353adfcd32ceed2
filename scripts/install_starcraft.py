"""Install the SMACv2 and SMAC clients for this interpreter, then StarCraft II and its maps into SC2PATH.

Only missing files are installed, so the script is safe to rerun. Each option can also be given as an
environment variable: --game-url as GAME_URL, and so on.
"""

import argparse
import fcntl
import http.client
import os
import shutil
import signal
import subprocess
import sys
import urllib.request
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qfleet.envs.starcraft import install

DEFAULT_OPTIONS = {
    "accept_licence": "no",
    "smacv2_url": "https://github.com/oxwhirl/smacv2.git",
    "smacv2_commit": "577ab5a2cff2391f8df582da5731ea9cd6adf3c6",
    "smac_url": "https://github.com/oxwhirl/smac.git",
    "smac_commit": "d6aab33f76abc3849c50463a8592a84f59a5ef84",
    "game_url": "https://blzdistsc2-a.akamaihd.net/Linux/SC2.4.10.zip",
    "smac_maps_url": "https://github.com/oxwhirl/smac/releases/download/v0.1-beta1/SMAC_Maps.zip",
    "smacv2_maps_url": "https://github.com/oxwhirl/smacv2/releases/download/maps/SMAC_Maps.zip",
}
# The packages that only the clients import. Without --no-deps, their requirements would downgrade protobuf.
CLIENT_DEPENDENCIES = (
    "pysc2==4.0.0",
    "s2clientprotocol==5.0.17.98310.0",
    "absl-py",
    "portpicker",
    "websocket-client",
)
LICENSE_URL = "https://blzdistsc2-a.akamaihd.net/AI_AND_MACHINE_LEARNING_LICENSE.html"
ARCHIVE_PASSWORD = "iagreetotheeula"


class InstallError(Exception):
    """An installation step failed. The message states the cause."""


def run_command(purpose: str, *command: str | Path) -> None:
    """Run `command`, and raise an InstallError that names `purpose` if it fails."""
    if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        raise InstallError(f"Could not {purpose}; the cause is above.")


def require_program(program: str) -> None:
    """Raise InstallError if `program` is not on PATH."""
    if shutil.which(program) is None:
        raise InstallError(
            f"The program {program} is missing. On Debian or Ubuntu: apt-get install {program}"
        )


def install_packages(description: str, *arguments: str) -> None:
    """Run `pip install --no-deps` with `arguments`. `description` names the packages in an error."""
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    run_command(f"install {description}", *pip, "install", "--quiet", "--no-deps", *arguments)


def install_client(name: str, location: str, commit: str) -> None:
    """Install the client `name` from the git repository `location`, unless it is already at `commit`."""
    if install.get_client_commit(name) != commit:
        require_program("git")
        install_packages(name, "--force-reinstall", f"git+{convert_to_url(location)}@{commit}")
    print(f"{name} is at {commit}.")


def convert_to_url(location: str) -> str:
    """Return `location` as a URL. A local path becomes a file URL."""
    return location if "://" in location else Path(location).expanduser().absolute().as_uri()


def download_archive(location: str, file: Path) -> Path:
    """Download the zip archive at `location` to `file`, and return `file`."""
    print(f"Downloading {location}", flush=True)
    try:
        with (
            urllib.request.urlopen(convert_to_url(location), timeout=60) as source,
            file.open("wb") as output,
        ):
            size = int(source.headers.get("Content-Length", 0))
            while chunk := source.read(2**24):
                output.write(chunk)
                if sys.stdout.isatty():
                    print(f"{output.tell() // 10**6} of {size // 10**6 or '?'} MB", end="\r", flush=True)
    except (OSError, http.client.HTTPException) as error:
        raise InstallError(f"Could not download {location}: {error}") from error
    if not zipfile.is_zipfile(file):
        raise InstallError(f"{location} is not a zip archive, or is truncated.")
    return file


def confirm_license(response: str) -> bool:
    """Return whether the user accepts Blizzard's license. On a terminal, prompt unless `response` is yes."""
    if response.lower() != "yes" and sys.stdin.isatty():
        print(f"StarCraft II is covered by Blizzard's AI and Machine Learning License:\n  {LICENSE_URL}")
        with suppress(EOFError):
            response = input("Type yes to accept it and download the game: ")
    return response.strip().lower() == "yes"


@contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty, exclusively locked subdirectory of `directory`, from which a rename is atomic."""
    partial_directory = directory / ".qfleet-partial"
    partial_directory.mkdir(parents=True, exist_ok=True)
    with (partial_directory / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InstallError(f"Another installer is running in {directory}.") from None
        staging_directory = partial_directory / "work"
        try:
            shutil.rmtree(staging_directory, ignore_errors=True)  # A killed installer may have left files.
            staging_directory.mkdir()
            yield staging_directory
        finally:
            shutil.rmtree(partial_directory, ignore_errors=True)


def move_missing_files(source: Path, target: Path) -> None:
    """Move the files that `target` is missing. `Versions` marks an installed game, so it is moved last."""
    if not os.path.lexists(target):
        source.rename(target)
    elif source.is_dir():
        for child in sorted(source.iterdir(), key=lambda path: path.name == "Versions"):
            move_missing_files(child, target / child.name)


def install_game(location: str, license_response: str) -> None:
    """Download the game from `location` and extract it into SC2PATH, if the user accepts its license."""
    directory = install.get_game_directory()
    if sys.platform != "linux":
        raise InstallError(
            f"StarCraft II is not in {directory}. Install it with Battle.net, then run this again."
        )
    require_program("unzip")  # Python's zipfile decrypts too slowly for gigabytes.
    if not confirm_license(license_response):
        raise InstallError(
            f"StarCraft II is not in {directory}, and downloading it requires accepting Blizzard's license "
            f"({LICENSE_URL}). To accept it, run: {install.INSTALL_COMMAND} ACCEPT_LICENCE=yes"
        )
    with create_staging_directory(directory) as staging_directory:
        archive = download_archive(location, staging_directory / "game.zip")
        print("Extracting the game", flush=True)
        run_command(
            "extract the game", "unzip", "-q", "-P", ARCHIVE_PASSWORD, archive, "-d", staging_directory
        )
        if not any(staging_directory.glob("StarCraftII/Versions/Base*/SC2_x64")):
            raise InstallError(f"{location} does not contain StarCraft II for Linux.")
        move_missing_files(staging_directory / "StarCraftII", directory)


def list_missing_maps() -> list[str]:
    """Return the names of the SMAC and SMACv2 maps that are not installed."""
    return [
        name for name in (*install.SMAC_MAPS, install.SMACV2_MAP) if not install.get_map_path(name).exists()
    ]


def install_maps(location: str) -> None:
    """Install the missing maps of the archive at `location`, from any of its directories."""
    directory = install.get_map_path(install.SMACV2_MAP).parent
    with (
        create_staging_directory(directory) as staging_directory,
        zipfile.ZipFile(download_archive(location, staging_directory / "maps.zip")) as archive,
    ):
        for member in archive.namelist():
            file = staging_directory / Path(member).name
            if file.suffix == ".SC2Map" and not file.name.startswith("."):
                file.write_bytes(archive.read(member))
                move_missing_files(file, directory / file.name)


def install_all(options: argparse.Namespace) -> None:
    """Install whichever of the clients, the game and the maps are missing."""
    install_packages("the clients' dependencies", *CLIENT_DEPENDENCIES)
    install_client("smacv2", options.smacv2_url, options.smacv2_commit)
    install_client("smac", options.smac_url, options.smac_commit)

    if install.find_game_executable() is None:
        install_game(options.game_url, options.accept_licence)
    if (executable := install.find_game_executable()) is None:
        raise InstallError(
            f"Base{install.get_latest_build()} in {install.get_game_directory()}/Versions has no executable."
        )
    if not os.access(executable, os.X_OK):
        executable.chmod(executable.stat().st_mode | 0o111)

    for location in (options.smac_maps_url, options.smacv2_maps_url):
        if list_missing_maps():
            install_maps(location)
    if missing := list_missing_maps():
        raise InstallError(f"The map archives do not contain {', '.join(missing)}.")
    print(
        f"StarCraft II (Base{install.get_latest_build()}) and its maps are in {install.get_game_directory()}."
    )


def main() -> int:
    """Run the installer, and return the process's exit code."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in DEFAULT_OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(
            flag, default=os.environ.get(name.upper()) or default, help="default: %(default)s"
        )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        install_all(options)
    except (InstallError, OSError, zipfile.BadZipFile) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the installer again to finish.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
