"""A single-machine Ray instance that listens only on loopback and makes no external connection.

Every use of `ray._private` is in this file.
"""

import logging
import os
import signal
import site
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import ray_constants
from ray._private import utils as ray_utils
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from qfleet.cluster.ray_runtime.overrides import override_attribute, override_environment
from qfleet.core.errors import ConfigError
from qfleet.system.cache_directory import get_cache_directory, is_writable_directory
from qfleet.system.resources import get_cpu_count

_OBJECT_STORE_BYTES = 256 * 2**20  # Small, because episodes go over gRPC and weights through Redis.
_MAX_TEMP_PATH_BYTES = 32
"""A Unix socket path is limited to 107 bytes, of which Ray's session directory and socket name take 70."""
_SHORT_TEMP_DIRECTORIES = "/tmp", "/var/tmp", "/dev/shm"


def _create_private_home() -> Path:
    """Return a HOME for Ray that contains `ray_bootstrap_config.yaml`.

    Without that file, Ray probes the cloud providers' metadata addresses, regardless of its settings.
    """
    home = get_cache_directory() / "ray-home"
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return home


def _create_token(private_home: Path) -> str:
    """Create Ray's token if there is none, and return its path: under HOME, unless that is read-only."""
    home, token_name = Path.home(), Path(".ray", "auth_token")
    if not (os.access(home / token_name, os.R_OK) or is_writable_directory(home / token_name.parent)):
        home = private_home
    with override_environment({"HOME": str(home)}):
        ensure_token_if_auth_enabled()
    return os.environ.get("RAY_AUTH_TOKEN_PATH", str(home / token_name))


@contextmanager
def _open_temp_directory() -> Iterator[Path]:
    """Yield the directory for Ray's logs and sockets, through a short symlink if its path is too long."""
    directory = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray").absolute()
    if len(os.fsencode(directory)) <= _MAX_TEMP_PATH_BYTES:
        yield directory
        return
    directory.mkdir(parents=True, exist_ok=True)
    parent = next((path for path in _SHORT_TEMP_DIRECTORIES if os.access(path, os.W_OK)), None)
    with tempfile.TemporaryDirectory(prefix="qfleet-", dir=parent) as link_directory:
        (link := Path(link_directory, "ray")).symlink_to(directory)
        yield link


@contextmanager
def _block_sigterm() -> Iterator[None]:
    """Block SIGTERM, so that the processes started in the context inherit the signal mask.

    Slurm and `timeout` send SIGTERM to every process of a job, and Ray must survive until the final
    checkpoint is written.
    """
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            # Ray's C++ core installs a handler that aborts. Python is unaware of it, so reinstall Python's.
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)


def _stop_ray(servers: Iterable[psutil.Process]) -> None:
    """Shut Ray down, then kill `servers` and their descendants.

    Ray sends its servers SIGTERM and then SIGKILL, which orphans their children.
    """
    processes = []
    for server in servers:
        with suppress(psutil.Error):
            processes += [server, *server.children(recursive=True)]
    ray.shutdown()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _start_ray(temp_directory: Path) -> list[psutil.Process]:
    """Start Ray, connect to it, and return its server processes."""
    home = _create_private_home()
    variables = {
        "HOME": str(home),
        "RAY_AUTH_TOKEN_PATH": _create_token(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_worker_niceness": "0",
        # By default Ray starts an idle worker of 45 MB for each CPU.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    }
    with (
        override_environment(variables),
        # Ray's SIGTERM handler would exit without a final checkpoint.
        override_attribute(ray_utils, "set_sigterm_handler", lambda handler: None),
        _block_sigterm(),
    ):
        ray.init(
            address="local",
            num_cpus=get_cpu_count(),
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _temp_dir=str(temp_directory),
        )
    node: Any = ray._private.worker._global_node
    return [psutil.Process(info.process.pid) for infos in node.all_processes.values() for info in infos]


@contextmanager
def start_local_ray() -> Iterator[None]:
    """Run a local Ray instance for the duration of the context, unless this process is connected to one.

    Raise ConfigError if Ray cannot start.
    """
    if ray.is_initialized():
        yield
        return
    servers: list[psutil.Process] = []
    with override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False), ExitStack() as cleanup:
        try:
            temp_directory = cleanup.enter_context(_open_temp_directory())
            cleanup.callback(_stop_ray, servers)
            servers += _start_ray(temp_directory)
        except Exception as error:
            raise ConfigError(
                f"Ray could not start: {type(error).__name__}: {str(error).strip().rstrip('.')}. "
                "Its logs go to ray/ under RAY_TMPDIR, or else TMPDIR, which must be writable. "
                "`qfleet train runtime=serial` needs no Ray."
            ) from error
        yield
