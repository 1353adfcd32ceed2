"""The locations of StarCraft II, its maps and its clients.

scripts/install_starcraft.py imports this module, so it may import only the standard library.
"""

import importlib.metadata
import json
import os
from pathlib import Path

INSTALL_COMMAND = "make starcraft"
BENCHMARK_VERSION = "4.10"
BENCHMARK_BUILD = 75689
SMACV2_MAP = "32x32_flat"
SMAC_MAPS = (
    *("3m", "8m", "25m", "5m_vs_6m", "8m_vs_9m", "10m_vs_11m", "27m_vs_30m", "MMM", "MMM2"),
    *("2s3z", "3s5z", "3s5z_vs_3s6z", "3s_vs_3z", "3s_vs_4z", "3s_vs_5z", "1c3s5z", "2m_vs_1z"),
    *("corridor", "6h_vs_8z", "2s_vs_1sc", "so_many_baneling", "bane_vs_bane", "2c_vs_64zg"),
)


def get_game_directory() -> Path:
    """Return the absolute path of SC2PATH, which defaults to ~/StarCraftII."""
    return Path(os.environ.get("SC2PATH") or "~/StarCraftII").expanduser().absolute()


def get_latest_build() -> int | None:
    """Return the build number that the clients launch, or None if no build is installed."""
    numbers = (path.name.removeprefix("Base") for path in get_game_directory().glob("Versions/Base*"))
    return max((int(number) for number in numbers if number.isdecimal()), default=None)


def find_game_executable() -> Path | None:
    """Return the executable that the clients launch, or None if it does not exist."""
    executable = get_game_directory() / "Versions" / f"Base{get_latest_build()}" / "SC2_x64"
    return executable if executable.is_file() else None


def get_map_path(name: str) -> Path:
    """Return the path at which the clients expect the map `name`."""
    return get_game_directory() / "Maps" / "SMAC_Maps" / f"{name}.SC2Map"


def get_client_commit(client_name: str) -> str | None:
    """Return the git commit that pip installed `client_name` from, or None if there is none."""
    try:
        origin = importlib.metadata.distribution(client_name).read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        return None
    commit: str | None = json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    return commit
