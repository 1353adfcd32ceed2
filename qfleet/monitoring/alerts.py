"""The Prometheus alert rules."""

from typing import Any

_RULES = {
    "RunStalled": (
        "max by (sweep, run) (changes(qfleet_run_env_steps[10m])) == 0"
        " and on (run) qfleet_run_env_steps and on (run) (qfleet_run_env_steps offset 10m)",
        "{{ $labels.run }} has made no environment step for 10 minutes.",
    ),
    "RunDown": (
        'max by (sweep, run) (max_over_time(up{slot=~"driver|serial"}[2m])) == 0 and on (run) up',
        "{{ $labels.run }} does not respond to scrapes. It may have been killed.",
    ),
    "RestartStorm": (
        "sum by (sweep, run) (delta(qfleet_run_restarts_total[10m])) > 20",
        "{{ $labels.run }} has had over 20 restarts in 10 minutes. See its log.txt for the causes.",
    ),
    "ShardNearItsCap": (
        "max by (sweep, run) (qfleet_shard_bytes / qfleet_shard_max_bytes) > 0.9",
        "A replay shard of {{ $labels.run }} is over 90% full. The run fails if a shard fills up.",
    ),
    "NodeMemoryNearItsCap": (
        "max by (sweep, run, node) (qfleet_node_memory_used_ratio) > 0.9",
        "{{ $labels.node }} has less than 10% of its memory available. Ray will soon kill processes.",
    ),
    "OldCheckpoint": (
        "max by (sweep, run) (qfleet_run_checkpoint_age_seconds - 2 * qfleet_run_checkpoint_interval_seconds)"
        " > 600",
        "A checkpoint of {{ $labels.run }} is over 10 minutes overdue.",
    ),
}
"""By alert name: the PromQL condition and the summary."""


def build_alert_rules() -> dict[str, Any]:
    """Return the contents of `alerts.yml`. An alert fires once its condition has held for a minute."""
    rules = [
        {"alert": name, "expr": query, "for": "1m", "annotations": {"summary": summary}}
        for name, (query, summary) in _RULES.items()
    ]
    return {"groups": [{"name": "qfleet", "rules": rules}]}
