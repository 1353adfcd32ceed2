"""The real `ray up`, a sweep, its monitoring and `ray down`, on three ssh hosts."""

import json
import shlex
import shutil
import subprocess
import time
from contextlib import closing, suppress
from urllib.parse import urlencode

import numpy as np
import pytest
import yaml

import qfleet
from qfleet.monitoring.dashboards import render_dashboard
from qfleet.monitoring.panels import DASHBOARDS
from qfleet.runs.directory import RunDirectory
from tests.support.cli import REPOSITORY_ROOT, assert_schedule_invariants
from tests.support.namespace_cluster import NamespaceCluster
from tests.support.processes import wait_until
from tests.support.requirements import require_program

SWEEP = {
    "base": {
        "steps": 40_000,
        "log_interval": 1,
        "env_args.step_delay": 0.04,
        "learner": {"batch_size": 8, "sync_episodes": 20, "ensemble": 2, "agent": "custom_agent:LstmAgent"},
        "learner.agent_args.width": 8,
        "actors": {"count": 3, "envs": 4},
        "eval": {"interval": 2000, "episodes": 7},
        "replay.capacity": 100,
        "checkpoint.interval_s": 3,
    },
    "grid": {"algo": ["aeqmix"]},
    "sweep": {"learner_cpus": 0.5, "spread": True},
}
LIST_PROCESSES_COMMAND = "ps -e -o comm="
SWEEP_COMMAND = "ray exec /srv/lab.yaml 'qfleet sweep experiment.yaml {}'"


def query_prometheus(cluster, query, timestamp):
    url = f"http://127.0.0.1:9091/api/v1/query?{urlencode({'query': query, 'time': timestamp})}"
    fetch_script = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"
    command = shlex.join(["python", "-S", "-c", fetch_script, url])
    response = json.loads(cluster.run_command(command, on="h0"))
    return [(sample["metric"], float(sample["value"][1])) for sample in response["data"]["result"]]


def iter_queries(dashboard):
    value = {"sweep": "experiment", "run": "experiment/algo=aeqmix"}[dashboard.label]
    for panel in json.loads(render_dashboard(dashboard))["panels"]:
        for target in panel.get("targets", []):
            yield (
                (panel["title"], target["legendFormat"]),
                target["expr"].replace(f"${dashboard.label}", value),
            )


def assert_dashboards_match_run(cluster, out):
    summary, now = qfleet.status(out), time.time() - 5
    results = [
        {name: query_prometheus(cluster, query, now) for name, query in iter_queries(dashboard)}
        for dashboard in DASHBOARDS
    ]
    for panels in results:
        assert len(panels) > 15
        assert [name for name, series in panels.items() if not series or not np.isfinite(series[0][1])] == []
    panels = results[1]
    rows = [row for row in RunDirectory(out).read_metrics() if "return_mean" in row]
    end_s = now - (summary["written_at"] - summary["wall_s"])
    first_steps, last_steps = np.interp(
        [end_s - 60, end_s], *zip(*((row["wall_s"], row["env_steps"]) for row in rows), strict=True)
    )
    assert panels["Throughput", "steps/s"][0][1] == pytest.approx((last_steps - first_steps) / 60, rel=0.05)
    assert panels["Replay ratio", "samples per episode"][0][1] == pytest.approx(1, rel=0.05)
    assert panels["Health", "processes down"][0][1] == 0
    nodes = {labels["node"] for labels, rate in panels["Steps per second by node", "{{node}}"] if rate > 0}
    assert nodes == get_hosts(out, "actor")


def get_hosts(out, role):
    return {process["host"] for process in qfleet.status(out)["processes"] if process["role"] == role}


def wait_for_steps(out, step_count, timeout_s=180):
    def read_env_steps():
        with suppress(qfleet.ConfigError):
            return qfleet.status(out)["env_steps"]
        return 0

    target_steps = read_env_steps() + step_count
    wait_until(lambda: time.sleep(0.2) or read_env_steps() >= target_steps, timeout_s)


@pytest.mark.timeout(900)
def test_sweep_survives_loss_of_connection_worker_and_head(tmp_path):
    require_program("prometheus")
    out = tmp_path / "qfleet-runs" / "experiment" / "algo=aeqmix"
    with closing(NamespaceCluster(tmp_path, host_count=3)) as cluster:
        cluster.write_lab_file()
        (tmp_path / "h0" / "experiment.yaml").write_text(yaml.safe_dump(SWEEP))
        # Only the head has this module.
        shutil.copy(REPOSITORY_ROOT / "examples" / "lstm_agent.py", tmp_path / "h0" / "custom_agent.py")
        cluster.run_command("ray up -y /srv/lab.yaml")
        wait_until(lambda: "/6.0 CPU" in cluster.run_command("ray status || true", on="h0"), 180)
        with subprocess.Popen(
            cluster.build_argv(SWEEP_COMMAND.format("")), stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ):
            wait_for_steps(out, 1)
            cluster.run_command("kill -9 -1")  # Every process in the laptop's PID namespace.
        start_s = time.monotonic()
        wait_until(lambda: len(qfleet.status(out)["processes"]) == 6, 120)
        assert len(get_hosts(out, "actor")) >= 2
        assert get_hosts(out, "shard") != get_hosts(out, "learner")
        time.sleep(start_s + 68 - time.monotonic())  # The panels' rates use a one-minute window.
        assert_dashboards_match_run(cluster, out)

        learner_hosts = get_hosts(out, "learner")
        killed_host = min(get_hosts(out, "actor") - {"h0"}, key=lambda host: host in learner_hosts)
        cluster.kill_host(killed_host)
        wait_until(lambda: get_hosts(out, "actor") and killed_host not in get_hosts(out, "actor"), 180)
        wait_for_steps(out, 300)
        assert qfleet.status(out)["status"] == "running"

        cluster.restart_all_hosts()
        cluster.run_command("ray up -y /srv/lab.yaml")
        output = cluster.run_command(SWEEP_COMMAND.format("env_args.step_delay=0"))
        assert "Resuming from the checkpoint" in output
        assert "1 finished" in output
        cluster.run_command("ray down -y /srv/lab.yaml")
        wait_until(
            lambda: (
                not {"raylet", "prometheus"}
                & set(cluster.run_command(LIST_PROCESSES_COMMAND, on="h0").split())
            )
        )
    assert_schedule_invariants(out)
