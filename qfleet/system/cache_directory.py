"""The location of the cache. `import qfleet` imports this module, so it uses only the standard library."""

import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

_LIBRARY_CACHES = {
    "NUMBA_CACHE_DIR": "numba",
    "TRITON_HOME": "triton",
    "CUDA_CACHE_PATH": "cuda",
    "MPLCONFIGDIR": "matplotlib",
    "WANDB_CACHE_DIR": "wandb-cache",
}
"""Environment variables of the libraries whose default cache is under HOME, and a subdirectory for each."""


def is_writable_directory(path: Path) -> bool:
    """Return whether `path` is a writable directory, or can be created as one."""
    existing_path = next((parent for parent in (path, *path.parents) if os.path.lexists(parent)), path)
    return os.access(existing_path, os.W_OK | os.X_OK) and existing_path.is_dir()


@cache
def _create_fallback_cache(parent: str) -> Path:
    """Return a directory in `parent` that only this user can access: a cache contains executable code."""
    path = Path(parent, f"qfleet-cache-{os.getuid()}")
    with suppress(OSError):
        path.mkdir(mode=0o700)
    with suppress(OSError):
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return path
    return Path(tempfile.mkdtemp(prefix=f"{path.name}-", dir=parent))


def get_cache_directory() -> Path:
    """Return qfleet's directory in the user's cache, or in TMPDIR if that is not writable."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "qfleet"
    return path if is_writable_directory(path) else _create_fallback_cache(tempfile.gettempdir())


def redirect_library_caches() -> None:
    """If HOME is not writable, move library caches to `get_cache_directory()`. Call before importing them."""
    if not is_writable_directory(Path.home()):
        for variable, name in _LIBRARY_CACHES.items():
            os.environ.setdefault(variable, str(get_cache_directory() / name))
