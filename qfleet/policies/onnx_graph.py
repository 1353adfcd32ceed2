"""Converts one step of the greedy policy to an ONNX model."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qfleet.learner.networks.agent import AgentNetwork, select_greedy_actions
from qfleet.policies.loading import TrainedRun

OPSET = 18
BATCH_AXIS = "batch"
_EXAMPLE_BATCH_SIZE = 2
"""Not 1, because torch.export treats a dimension of size 1 as a constant."""


class TensorSpec(NamedTuple):
    """An input or output of the model. The field names are stored in `policy.json`."""

    dtype: str
    shape: list[Any]
    meaning: str


def get_input_specs(run: TrainedRun) -> dict[str, TensorSpec]:
    """Return the model's inputs by name, in the order of `_PolicyStep.forward`."""
    spec, agents_shape = run.spec, [BATCH_AXIS, run.spec.n_agents]
    return {
        "obs": TensorSpec("float32", [*agents_shape, spec.obs_size], "Each agent's observation."),
        "available": TensorSpec(
            "bool",
            [*agents_shape, spec.n_actions],
            "Action mask, with at least one available action per agent.",
        ),
        "previous_actions": TensorSpec(
            "int64", agents_shape, "Each agent's previous action; -1 at the start of an episode."
        ),
        "hidden": TensorSpec(
            "float32",
            [*agents_shape, run.agent.ensemble_size, run.agent.hidden_size],
            "The previous next_hidden; zeros at the start of an episode.",
        ),
    }


def get_output_specs(run: TrainedRun) -> dict[str, TensorSpec]:
    """Return the model's outputs by name, in the order of `_PolicyStep.forward`."""
    inputs = get_input_specs(run)
    return {
        "actions": inputs["previous_actions"]._replace(
            meaning="The available action with the highest utility."
        ),
        "utilities": TensorSpec(
            "float32", inputs["available"].shape, "Ensemble mean, unmasked. Logits for FACMAC and MADDPG."
        ),
        "next_hidden": inputs["hidden"]._replace(
            meaning="Each ensemble member's hidden state for the next step."
        ),
    }


class _PolicyStep(nn.Module):
    """One greedy step. The hidden state is batch-first, so that users can reset one environment's row."""

    def __init__(self, agent: AgentNetwork) -> None:
        super().__init__()
        self.agent = agent

    def forward(
        self, obs: Tensor, available: Tensor, previous_actions: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        utilities, next_hidden = self.agent.step(
            obs, previous_actions, hidden.permute(2, 0, 1, 3).contiguous()
        )
        return (
            select_greedy_actions(utilities, available),
            utilities.mean(dim=0),
            next_hidden.permute(1, 2, 0, 3),
        )


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress torch.onnx's warnings, which concern its internals and optional packages."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def build_onnx_model(run: TrainedRun) -> bytes:
    """Return the serialized ONNX model of `run`'s policy, with a dynamic batch size."""
    inputs = get_input_specs(run)
    examples = tuple(
        torch.zeros(_EXAMPLE_BATCH_SIZE, *spec.shape[1:], dtype=getattr(torch, spec.dtype))
        for spec in inputs.values()
    )
    shapes = ({0: torch.export.Dim(BATCH_AXIS)},) * len(examples)
    with _suppress_exporter_warnings():
        # Only strict tracing keeps `len(inputs)` symbolic in a custom agent.
        traced = torch.export.export(
            _PolicyStep(run.agent).eval(), examples, dynamic_shapes=shapes, strict=True
        )
        program = torch.onnx.export(
            traced,
            input_names=list(inputs),
            output_names=list(get_output_specs(run)),
            dynamic_shapes=shapes,
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # These contain stack traces with local file paths.
    data: bytes = model.SerializeToString()
    return data
