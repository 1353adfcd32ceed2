"""`marl-eval.json` uses a saved evaluation only if it is of the run's current best weights."""

import json

import numpy as np
import pytest

from qfleet.formats import weights
from qfleet.results.rendering import marl_eval
from tests.results.run_factories import load_comparison, write_run


def export_absolute_returns(run, **weights_fields):
    """Save an evaluation with `weights_fields`, and return the exported `absolute_metrics` returns."""
    evaluation = {"weights": "best", "episodes": 1, "returns": [99.0], "wins": [1]}
    (run / "evaluation.json").write_text(json.dumps(evaluation | weights_fields))
    data, _ = marl_eval.export_comparison(load_comparison(run))
    return data["smac"]["2s3z"]["qmix"]["run_0"]["absolute_metrics"]["return"]


@pytest.mark.parametrize(
    ("weights_fields", "is_used"),
    [
        ({"env_steps": 1000, "updates": 40}, True),
        ({"env_steps": 500, "updates": 20}, False),
        ({"env_steps": 1000, "updates": 39}, False),
        ({"env_steps": 1000, "updates": 40, "weights_sha256": "0" * 64}, False),
    ],
)
def test_evaluation_is_compared_with_the_best_weights(tmp_path, weights_fields, is_used):
    run = write_run(tmp_path / "run", "steps=1000")
    (run / "checkpoints").mkdir()
    data = weights.serialize_arrays({"agent.bias": np.ones(2, np.float32)}, env_steps=1000, updates=40)
    (run / "checkpoints" / "best.safetensors").write_bytes(data)
    assert export_absolute_returns(run, **weights_fields) == ([99.0] if is_used else [10.0, 10.0])


@pytest.mark.parametrize(("env_steps", "is_used"), [(600, True), (300, False), (1000, False)])
def test_without_checkpoints_the_metrics_identify_the_best_weights(tmp_path, env_steps, is_used):
    run = write_run(tmp_path / "run", "steps=1000", win_rate=lambda progress: float(progress in (0.3, 0.6)))
    assert (export_absolute_returns(run, env_steps=env_steps, updates=1) == [99.0]) == is_used
