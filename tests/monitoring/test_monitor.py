"""The alert rules, the dashboard files and `qfleet monitor`. test_lab.py runs each panel's query."""

import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import yaml

from qfleet.monitoring.provisioning import write_config_files
from qfleet.runs.scrape_targets import (
    ScrapeTargetFile,
    get_targets_directory,
    make_scrape_target,
    remove_expired_targets,
)
from tests.cli.test_cli import invoke_cli
from tests.support.cli import CLI_COMMAND
from tests.support.processes import has_exited, wait_until
from tests.support.requirements import require_program

HEALTHY_SERIES = {
    "up": "1x40",
    "qfleet_run_env_steps": "0+1000x40",
    "qfleet_run_restarts_total": "0+1x40",
    "qfleet_shard_bytes": "80x40",
    "qfleet_shard_max_bytes": "100x40",
    "qfleet_node_memory_used_ratio": "0.8x40",
    "qfleet_run_checkpoint_age_seconds": "700x40",
    "qfleet_run_checkpoint_interval_seconds": "60x40",
}
ALERT_CASES = [
    (None, {}),
    (None, {"qfleet_run_env_steps": "_x24 0x15"}),  # The run has just started.
    (None, dict.fromkeys(("up", "qfleet_run_env_steps"), "1x22 stale")),  # The run has finished.
    (
        None,
        {"qfleet_run_checkpoint_age_seconds": "3000x40", "qfleet_run_checkpoint_interval_seconds": "3600x40"},
    ),
    ("RunStalled", {"qfleet_run_env_steps": "0+1000x15 15000x25"}),
    ("RunDown", {"up": "1x20 0x20"}),
    ("RestartStorm", {"qfleet_run_restarts_total": "0+3x40"}),
    ("ShardNearItsCap", {"qfleet_shard_bytes": "91x40"}),
    ("NodeMemoryNearItsCap", {"qfleet_node_memory_used_ratio": "0.93x40"}),
    ("OldCheckpoint", {"qfleet_run_checkpoint_age_seconds": "0+60x40"}),
]


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_alert_fires_only_for_its_fault(tmp_path):
    require_program("promtool")
    write_config_files(tmp_path, 9091)
    labels, tests = '{sweep="s", run="s/r", slot="driver", node="h"}', []
    for alert, changed_series in ALERT_CASES:
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing", run="s/r", sweep="s"})'
        tests.append(
            {
                "interval": "1m",
                "input_series": [
                    {"series": name + labels, "values": values}
                    for name, values in (HEALTHY_SERIES | changed_series).items()
                ],
                "promql_expr_test": [{"expr": query, "eval_time": "33m", "exp_samples": firing}],
            }
        )
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": ["alerts.yml"], "tests": tests}))
    for arguments in ["test", "rules", "tests.yml"], ["check", "config", "prometheus.yml"]:
        result = subprocess.run(["promtool", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_dashboards_use_provisioned_datasource_and_panels_do_not_overlap(tmp_path):
    write_config_files(tmp_path, 9091)
    (datasource,) = yaml.safe_load((tmp_path / "provisioning/datasources/qfleet.yml").read_text())[
        "datasources"
    ]
    dashboards = [json.loads(path.read_text()) for path in tmp_path.glob("dashboards/*.json")]
    assert len(dashboards) == 2
    for dashboard in dashboards:
        assert {panel["datasource"]["uid"] for panel in dashboard["panels"] if "targets" in panel} == {
            datasource["uid"]
        }
        positions = [panel["gridPos"] for panel in dashboard["panels"]]
        cells = [
            (position["x"] + x, position["y"] + y)
            for position in positions
            for x in range(position["w"])
            for y in range(position["h"])
        ]
        assert len(set(cells)) == len(cells)
        assert [position["y"] for position in positions].count(0) == 4


def test_scrape_target_labels_are_sanitized_and_stale_files_expire():
    ScrapeTargetFile("run-location").publish([target := make_scrape_target("a:1", run='x"} or {a=\\$b')])
    assert target["labels"] == {"run": "x__ or _a=__b"}
    (path,) = get_targets_directory().iterdir()
    for age_s, should_exist in (500, True), (700, False):
        os.utime(path, (time.time() - age_s,) * 2)
        remove_expired_targets()
        assert path.exists() == should_exist


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


def test_monitor_starts_servers_on_loopback_and_terminates_them(tmp_path, monkeypatch):
    """A fake Grafana listens at the address in its environment variables."""
    require_program("prometheus")
    (grafana := tmp_path / "grafana").write_text(
        f"#!{sys.executable}\nimport os, socket, time\n"
        "host, port = os.environ['GF_SERVER_HTTP_ADDR'], int(os.environ['GF_SERVER_HTTP_PORT'])\n"
        "listener = socket.create_server((host, port))\n"
        "time.sleep(600)\n"
    )
    grafana.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    ports = [find_free_port(), find_free_port()]
    arguments = ["monitor", f"--prometheus-port={ports[0]}", f"--port={ports[1]}"]
    with subprocess.Popen([*CLI_COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as monitor:
        try:
            lines = [monitor.stdout.readline().strip() for _ in ports]
            assert lines == [
                f"Prometheus: http://127.0.0.1:{ports[0]}",
                f"Grafana: http://127.0.0.1:{ports[1]}",
            ]
            listeners = [
                connection
                for connection in psutil.net_connections()
                if connection.status == "LISTEN" and connection.laddr.port in ports
            ]
            assert [connection.laddr.ip for connection in listeners] == ["127.0.0.1"] * 2
            assert "Choose another with --prometheus-port" in invoke_cli(*arguments).output
        finally:
            monitor.terminate()
    assert monitor.returncode == 0
    wait_until(lambda: all(has_exited(connection.pid) for connection in listeners))


def test_monitor_prints_install_hints_for_missing_servers(monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = invoke_cli("monitor")
    assert (result.exit_code, "apt-get install" in result.output, "grafana.com" in result.output) == (
        2,
        True,
        True,
    )
