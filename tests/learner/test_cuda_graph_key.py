"""Two batches with one graph key launch the same operations. The Triton launches are recorded, not run."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from qfleet.envs.smac_scenarios import parse_scenario
from qfleet.learner.algorithms.base import UpdateContext
from qfleet.learner.config import LearnerConfig
from qfleet.learner.cuda_graphs import PaddedShape, StaticBatchBuffer
from qfleet.learner.kernels.dispatch import get_reference_kernels
from qfleet.learner.kernels.gpu.gru_autograd import GpuUnroll
from qfleet.learner.learner import Learner
from qfleet.learner.registry import ALGORITHMS
from qfleet.learner.targets import q_lambda
from tests.learner.test_update import SPEC, make_batch, make_ragged_episodes
from tests.support.requirements import require_module

TRITON_KERNELS = (
    "gru._forward_kernel",
    "gru._backward_kernel",
    "linear._linear_kernel",
    "linear._gradient_kernel",
)


class OperationRecorder(TorchDispatchMode):
    """Records what a CUDA graph fixes: each operation, its tensors' layouts and its other arguments."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def record_operation(self, *operation):
        self.operations.append(tree_map_only(torch.Tensor, get_layout, operation))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.lift_fresh.default:  # A tensor that is made from host values.
            self.record_operation(function, args[0].tolist())
        elif function.namespace == "aten":
            self.record_operation(function, args, kwargs)
        return function(*args, **(kwargs or {}))


def get_layout(tensor):
    return f"{tensor.dtype} {tuple(tensor.shape)} {tensor.stride()} {tensor.storage_offset()}"


class RecordedKernel:
    """Replaces a Triton kernel, and records its launches."""

    def __init__(self, name, recorder):
        self._name, self._recorder = name, recorder

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self._recorder.record_operation(self._name, grid, args, kwargs)


def record_operations(recorder, function, batch, *arguments):
    shape = PaddedShape.from_batch(batch)
    padded_batch = StaticBatchBuffer(batch, shape).pad_batch(batch, shape)
    recorder.operations = []
    with recorder:
        function(padded_batch, *arguments)
    return recorder.operations


def test_equal_keys_give_equal_lambda_return_operations():
    learner = Learner(SPEC, ALGORITHMS["vdn"], LearnerConfig(ensemble=1, device="cpu"), seed=0)
    rng, recorder, operations_by_key = np.random.default_rng(0), OperationRecorder(), defaultdict(list)
    all_lengths = [[16] + [12] * 31, [20, 8] + [12] * 30]
    all_lengths += [[1] * 100, [2] + [1] * 99]  # In the first, a padding episode is the longest.
    all_lengths += [1 + rng.multinomial(30, rng.dirichlet([0.7] * 4)) for _ in range(40)]

    def compute_returns(batch):
        q_lambda(batch, batch.rewards, 0.99, torch.tensor(0.5))

    for lengths in all_lengths:
        batch = make_batch(make_ragged_episodes(SPEC, lengths), learner)
        operations_by_key[PaddedShape.from_batch(batch)].append(
            record_operations(recorder, compute_returns, batch)
        )
    assert len(operations_by_key) < 10
    for key, (expected, *others) in operations_by_key.items():
        assert all(operations == expected for operations in others), key


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        *((algo, {}) for algo in ("qplex_star", "cw_qmix", "qtran", "facmac", "maddpg")),
        ("aeqmix", {"bootstrap": "min", "mixers": 2, "mixer_dropout": 0.5}),
        ("aeqmix", {"bootstrap": "average_first", "precision": "bfloat16"}),
        ("aeqmix", {"agent": "entity"}),
    ],
    ids=str,
)
def test_equal_keys_give_equal_update_operations(algo, settings, monkeypatch):
    require_module("triton", "pip install triton")
    recorder, rng = OperationRecorder(), np.random.default_rng(0)
    for name in TRITON_KERNELS:
        monkeypatch.setattr(f"qfleet.learner.kernels.gpu.{name}", RecordedKernel(name, recorder))
    config = LearnerConfig(ensemble=2, device="cpu", **settings)
    spec = parse_scenario("terran_4_vs_5").spec if config.agent == "entity" else SPEC
    kernels = get_reference_kernels(False)._replace(unroll=GpuUnroll(config.precision == "bfloat16"))
    learner = Learner(spec, ALGORITHMS[algo], config, seed=0, kernels=kernels)
    # The first update creates the optimizers' state.
    learner.update(make_batch(make_ragged_episodes(spec, [2]), learner), 0.5)

    # The batches differ in their transition counts, longest episodes, terminal flags, contents and λ.
    all_lengths = [[16, 16, 16, 16], [17, 16, 16, 15], [9, 32, 4, 20], [1, 31, 30, 2]]
    operations_by_key = defaultdict(list)
    for seed, lengths in enumerate(all_lengths):
        batch = make_batch(make_ragged_episodes(spec, lengths, seed), learner)
        update_context = UpdateContext(td_lambda=torch.tensor(rng.random()).float())
        batch.terminal.logical_and_(torch.tensor(seed % 2 == 0))
        operations = record_operations(recorder, learner.algorithm.update, batch, update_context)
        operations_by_key[PaddedShape.from_batch(batch)].append(operations)
        learner.sync_targets()
    assert len(operations_by_key) <= 2
    for expected, *others in operations_by_key.values():
        names = {str(operation[0]) for operation in expected}
        assert "gru._backward_kernel" in names
        assert "aten._local_scalar_dense.default" not in names  # The host reads no tensor's value.
        assert all(operations == expected for operations in others)
