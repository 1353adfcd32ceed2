"""The handling of update metrics that are NaN or infinite."""

import pytest
import torch

from qfleet.core.errors import RunError
from qfleet.learner.training.metrics import UpdateMetrics


def summarize_updates(*updates):
    metrics = UpdateMetrics(torch.device("cpu"))
    for values in updates:
        metrics.record_update(
            lambda values=values: {name: torch.tensor(value) for name, value in values.items()}
        )
    return metrics.pop_row()


def test_nonfinite_metric_is_counted_and_excluded_from_mean():
    values = 1.0, torch.nan, 3.0, -torch.inf
    row = summarize_updates(*({"loss": 1.0, "grad_norm": 1.0, "entropy": value} for value in values))
    assert (row["entropy"], row["entropy_nonfinite_count"]) == (2.0, 2)


@pytest.mark.parametrize("prefix", ["", "actor_", "critic_", "central_"])
@pytest.mark.parametrize("name", ["loss", "grad_norm"])
def test_nonfinite_loss_or_gradient_raises(prefix, name):
    with pytest.raises(RunError, match=f"not finite.*{prefix}{name}=nan"):
        summarize_updates({f"{prefix}loss": 1.0, f"{prefix}grad_norm": 1.0} | {prefix + name: torch.nan})
