"""The Prometheus and Grafana processes of `qfleet monitor`, which listen on loopback."""

import os
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from qfleet.core.errors import ConfigError, RunError, raise_as_config_error
from qfleet.monitoring.panels import DASHBOARDS
from qfleet.monitoring.provisioning import write_config_files
from qfleet.runs.scrape_targets import remove_expired_targets
from qfleet.system.managed_process import ManagedProcess
from qfleet.system.signals import StopSignal

_HOST = "127.0.0.1"
_START_TIMEOUT_S = 300
_PROMETHEUS_MISSING_MESSAGE = (
    "Prometheus is not installed. Run: sudo apt-get install --no-install-recommends prometheus"
)
_GRAFANA_MISSING_MESSAGE = (
    "Grafana is not installed, so there are no dashboards. "
    "Get it from https://grafana.com/grafana/download, and put `grafana` on PATH."
)


def _start_prometheus(directory: Path, port: int) -> ManagedProcess:
    flags = f"--config.file={directory}/prometheus.yml", f"--storage.tsdb.path={directory}/tsdb"
    return ManagedProcess(["prometheus", *flags, f"--web.listen-address={_HOST}:{port}"])


def _start_grafana(executable: Path, directory: Path, port: int) -> ManagedProcess:
    """Start Grafana with anonymous read-only access. It has no account, so nobody can change anything."""
    settings = {
        "SERVER_HTTP_ADDR": _HOST,
        "SERVER_HTTP_PORT": port,
        **{f"PATHS_{kind.upper()}": directory / "grafana" / kind for kind in ("data", "logs", "plugins")},
        "PATHS_PROVISIONING": directory / "provisioning",
        "DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH": directory / "dashboards" / f"{DASHBOARDS[0].uid}.json",
        "AUTH_ANONYMOUS_ENABLED": "true",
        "AUTH_ANONYMOUS_ORG_ROLE": "Viewer",
        "AUTH_BASIC_ENABLED": "false",
        "AUTH_DISABLE_LOGIN_FORM": "true",
        "SECURITY_DISABLE_INITIAL_ADMIN_CREATION": "true",
        "ANALYTICS_REPORTING_ENABLED": "false",
        "ANALYTICS_CHECK_FOR_UPDATES": "false",
        "ANALYTICS_CHECK_FOR_PLUGIN_UPDATES": "false",
        "NEWS_NEWS_FEED_ENABLED": "false",
        "PLUGINS_PREINSTALL_DISABLED": "true",
        "PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED": "true",
    }
    archive_root = executable.resolve().parents[1]
    home = archive_root if (archive_root / "conf" / "defaults.ini").exists() else Path("/usr/share/grafana")
    variables = {f"GF_{name}": str(value) for name, value in settings.items()}
    return ManagedProcess([str(executable), "server", f"--homepath={home}"], env=os.environ | variables)


def _check_port_available(port: int, option: str) -> None:
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise ConfigError(f"Port {port} cannot be used: {cause}. Choose another with {option}.") from None


def run_servers(
    directory: Path, grafana_port: int, prometheus_port: int, print_line: Callable[[str], None]
) -> None:
    """Write the config files to `directory`, and run the servers until Ctrl-C or SIGTERM.

    Grafana is optional. Raise ConfigError if Prometheus is missing or a port is in use, and RunError if a
    server exits.
    """
    with raise_as_config_error():
        write_config_files(directory, prometheus_port)
    grafana_path, stop = shutil.which("grafana"), StopSignal(max_wall_s=None)
    if not shutil.which("prometheus"):
        raise ConfigError(
            _PROMETHEUS_MISSING_MESSAGE + ("" if grafana_path else f"\n{_GRAFANA_MISSING_MESSAGE}")
        )
    _check_port_available(prometheus_port, "--prometheus-port")
    if grafana_path:
        _check_port_available(grafana_port, "--port")
    remove_expired_targets()
    servers = {"Prometheus": (_start_prometheus(directory, prometheus_port), prometheus_port)}
    if grafana_path:
        servers["Grafana"] = _start_grafana(Path(grafana_path), directory, grafana_port), grafana_port
    with ExitStack() as cleanup, stop.handle_signals():
        for name, (server, port) in servers.items():
            cleanup.callback(server.wait)
            cleanup.callback(server.terminate)
            try:
                server.wait_for_port(_HOST, port, _START_TIMEOUT_S)
            except OSError as error:
                raise RunError(f"{name} {error}") from None
            print_line(f"{name}: http://{_HOST}:{port}")
        if not grafana_path:
            print_line(_GRAFANA_MISSING_MESSAGE)
        while not stop.reason:
            time.sleep(0.5)
            remove_expired_targets()
            for name, (server, _) in servers.items():
                if exit_status := server.wait(0):
                    raise RunError(f"{name} {exit_status}")
