"""The configuration files of Prometheus and Grafana."""

from pathlib import Path
from typing import Any

import yaml

from qfleet.monitoring.alerts import build_alert_rules
from qfleet.monitoring.dashboards import DATASOURCE_UID, render_dashboard
from qfleet.monitoring.panels import DASHBOARDS
from qfleet.runs.scrape_targets import get_targets_directory
from qfleet.system.storage import LocalStorage

_SCRAPE_INTERVAL = "5s"


def write_config_files(directory: Path, prometheus_port: int) -> None:
    """Write the scrape config, the alert rules, the data source and the dashboards to `directory`."""
    storage = LocalStorage(directory)
    # Prometheus watches the directory only if it exists.
    get_targets_directory().mkdir(parents=True, exist_ok=True)
    discovery = {"files": [f"{get_targets_directory()}/*.json"], "refresh_interval": "30s"}
    datasource = {
        "name": "qfleet",
        "uid": DATASOURCE_UID,
        "type": "prometheus",
        "access": "proxy",
        "url": f"http://127.0.0.1:{prometheus_port}",
        "jsonData": {"timeInterval": _SCRAPE_INTERVAL},
    }
    provider = {"name": "qfleet", "type": "file", "options": {"path": str(storage.path / "dashboards")}}
    yaml_files: dict[str, Any] = {
        "prometheus.yml": {
            "global": {"scrape_interval": _SCRAPE_INTERVAL, "evaluation_interval": "15s"},
            "rule_files": ["alerts.yml"],
            "scrape_configs": [{"job_name": "qfleet", "file_sd_configs": [discovery]}],
        },
        "alerts.yml": build_alert_rules(),
        "provisioning/datasources/qfleet.yml": {"apiVersion": 1, "datasources": [datasource]},
        "provisioning/dashboards/qfleet.yml": {"apiVersion": 1, "providers": [provider]},
    }
    for name, values in yaml_files.items():
        storage.write(name, [yaml.safe_dump(values, sort_keys=False).encode()], is_durable=False)
    for spec in DASHBOARDS:
        storage.write(f"dashboards/{spec.uid}.json", [render_dashboard(spec).encode()], is_durable=False)
