"""The panels of the run dashboard and the sweep dashboard.

In a query, SELECTOR is a placeholder for the label matcher of the selected run or sweep.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Panel:
    """One Grafana panel. `unit` is a Grafana unit id."""

    title: str
    queries: Mapping[str, str]
    """PromQL queries by legend."""
    unit: str = "short"
    description: str = ""
    alert_threshold: float | None = None
    """In a summary panel, a value at or above this is red."""


@dataclass(frozen=True)
class DashboardSpec:
    """One dashboard: a row of single-value summary panels, then titled rows of time series."""

    uid: str
    title: str
    label: str
    """The Prometheus label whose value the user selects."""
    summary_panels: list[Panel]
    rows: Mapping[str, list[Panel]]


def _format_rate(counter: str, group_by: str = "") -> str:
    """Return a query for the per-second rate of `qfleet_COUNTER_total` over the last minute."""
    return f"sum by ({group_by}) (rate(qfleet_{counter}_total{{SELECTOR}}[1m]))"


def _format_ratio(numerator: str, denominator: str) -> str:
    """Return a query for the ratio of the rates of two counters."""
    return f"{_format_rate(numerator)} / {_format_rate(denominator)}"


def _make_run_panel(title: str, legend: str, metric: str, unit: str = "short") -> Panel:
    """Return a panel that shows the gauge `qfleet_run_METRIC` of each run."""
    return Panel(title, {legend: f"max by (run) (qfleet_run_{metric}{{SELECTOR}})"}, unit)


def _make_summary_panels(remaining_steps_query: str) -> list[Panel]:
    return [
        Panel(
            "Health",
            {
                "alerts": 'count(ALERTS{alertstate="firing", SELECTOR}) or vector(0)',
                "processes down": "sum(1 - up{SELECTOR})",
            },
            alert_threshold=1,
        ),
        Panel(
            "Throughput",
            {"steps/s": _format_rate("learner_env_steps"), "updates/s": _format_rate("learner_updates")},
        ),
        Panel(
            "Bottleneck",
            {
                "learner idle": "1"
                " - clamp_max(avg(rate(qfleet_learner_update_seconds_total{SELECTOR}[1m])), 1)",
                "environments blocked": "1"
                " - sum(avg_over_time(qfleet_actor_playing_envs{SELECTOR}[1m]))"
                " / sum(avg_over_time(qfleet_actor_envs{SELECTOR}[1m]))",
            },
            "percentunit",
            "If the learner is idle, add actors. If environments are blocked, the learner is the bottleneck.",
        ),
        Panel(
            "Remaining time",
            {
                "time remaining": f"sum({remaining_steps_query})"
                " / sum(rate(qfleet_learner_env_steps_total{SELECTOR}[5m]))"
            },
            "dtdurations",
        ),
    ]


_RUN_DASHBOARD = DashboardSpec(
    "qfleet-run",
    "qfleet run",
    "run",
    _make_summary_panels("clamp_min(qfleet_run_stop_at{SELECTOR} - qfleet_run_env_steps{SELECTOR}, 0)"),
    {
        "Throughput": [
            Panel("Training steps per second", {"admitted": _format_rate("learner_env_steps")}),
            Panel(
                "Steps per second by node",
                {"{{node}}": _format_rate("actor_steps", "node")},
                description="All environment steps of the actors, including evaluation.",
            ),
            Panel("Updates per second by node", {"{{node}}": _format_rate("learner_updates", "node")}),
            _make_run_panel("Policy lag", "updates", "policy_lag"),
            Panel(
                "Replay ratio",
                {"samples per episode": _format_ratio("learner_drawn_episodes", "learner_episodes")},
                description="Expected value: learner.batch_size / learner.episodes_per_update.",
            ),
            Panel(
                "Simulator restarts",
                {
                    "{{node}}": "sum by (node)"
                    " (increase(qfleet_actor_simulator_restarts_total{SELECTOR}[10m]))"
                },
                description="In the last 10 minutes.",
            ),
        ],
        "Machines": [
            Panel(
                "Shard memory",
                {
                    "{{slot}}": "qfleet_shard_bytes{SELECTOR}",
                    "{{slot}} limit": "qfleet_shard_max_bytes{SELECTOR}",
                },
                "bytes",
            ),
            Panel(
                "Shard latency",
                {"per fetch": _format_ratio("learner_fetch_seconds", "learner_fetches")},
                "s",
                "Time that the learner takes to fetch the uncached episodes of a batch.",
            ),
            Panel(
                "Node memory in use",
                {"{{node}}": "max by (node) (qfleet_node_memory_used_ratio{SELECTOR})"},
                "percentunit",
            ),
            Panel(
                "GPU utilization",
                {"{{node}}": _format_rate("learner_update_seconds", "node")},
                "percentunit",
                "Fraction of time in this run's updates, measured on the GPU, or without one on the CPU.",
            ),
            Panel("GPU memory", {"{{node}}": "qfleet_learner_gpu_memory_bytes{SELECTOR}"}, "bytes"),
            _make_run_panel("Checkpoint age", "age", "checkpoint_age_seconds", "s"),
        ],
        "Learning": [
            _make_run_panel("Win rate", "evaluation", "test_battle_won_mean", "percentunit"),
            _make_run_panel("Return", "evaluation", "test_return_mean"),
            _make_run_panel("Loss", "loss", "loss"),
            _make_run_panel("λ", "λ", "td_lambda"),
            _make_run_panel("ε", "ε", "epsilon"),
            _make_run_panel("Restarts", "total", "restarts_total"),
        ],
    },
)

_SWEEP_DASHBOARD = DashboardSpec(
    "qfleet-sweep",
    "qfleet sweep",
    "sweep",
    _make_summary_panels("qfleet_sweep_steps_left{SELECTOR}"),
    {
        "Runs": [
            Panel(
                "Runs",
                {
                    state: f"qfleet_sweep_runs_{state}{{SELECTOR}}"
                    for state in ("queued", "running", "finished", "failed")
                },
            ),
            Panel(
                "Progress",
                {"{{run}}": "qfleet_run_env_steps{SELECTOR} / qfleet_run_stop_at{SELECTOR}"},
                "percentunit",
            ),
            _make_run_panel("Win rate", "{{run}}", "test_battle_won_mean", "percentunit"),
        ],
        "Throughput": [
            Panel("Training steps per second by run", {"{{run}}": _format_rate("learner_env_steps", "run")}),
            Panel("Steps per second by node", {"{{node}}": _format_rate("actor_steps", "node")}),
            Panel("Updates per second by node", {"{{node}}": _format_rate("learner_updates", "node")}),
            Panel(
                "GPU utilization by node",
                {"{{node}}": _format_rate("learner_update_seconds", "node")},
                "percentunit",
            ),
            _make_run_panel("Policy lag", "{{run}}", "policy_lag"),
            _make_run_panel("Restarts", "{{run}}", "restarts_total"),
        ],
    },
)

DASHBOARDS = _SWEEP_DASHBOARD, _RUN_DASHBOARD
"""The first is Grafana's home dashboard."""
