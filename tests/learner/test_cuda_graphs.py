"""Batches padded to fixed shapes, and updates replayed from CUDA graphs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from qfleet.learner.algorithms.base import UpdateContext
from qfleet.learner.cuda_graphs import PaddedShape, StaticBatchBuffer
from qfleet.learner.kernels import dispatch
from qfleet.learner.registry import ALGORITHMS
from tests.learner.algorithms.test_losses import make_learner
from tests.learner.conftest import requires_gpu
from tests.learner.test_update import SPEC, make_batch, make_ragged_episodes

CAPTURABLE_ALGORITHMS = [algo for algo in ALGORITHMS if algo != "gvr"]
# The batches shrink, grow, repeat a size with other episodes, and repeat one with a larger maximum length.
LENGTHS = [[20] * 8, [19, 21] * 4, [5] * 8, [30, 31] * 4, [20] * 8, [21, 19] * 4, [90, *[10] * 7], [5] * 8]


def make_ragged_batch(learner, lengths, seed=0):
    return make_batch(make_ragged_episodes(SPEC, lengths, seed), learner)


@pytest.mark.parametrize("algo", CAPTURABLE_ALGORITHMS)
@pytest.mark.usefixtures("fixed_noise")
def test_padding_changes_no_metric_or_gradient(algo):
    (reference, _), (learner, _) = make_learner(algo), make_learner(algo)
    stale_batch, batch = make_ragged_batch(learner, range(1, 40)), make_ragged_batch(learner, range(2, 21))
    stale_batch.obs.fill_(torch.nan), stale_batch.state.fill_(torch.nan), stale_batch.available.fill_(False)
    buffer = StaticBatchBuffer(stale_batch, PaddedShape.from_batch(stale_batch))
    buffer.pad_batch(stale_batch, PaddedShape.from_batch(stale_batch))

    padded_batch = buffer.pad_batch(batch, PaddedShape.from_batch(batch))
    actual = learner.algorithm.update(padded_batch, UpdateContext(td_lambda=torch.tensor(0.7)))

    torch.testing.assert_close(actual, reference.update(batch, 0.7), rtol=2e-5, atol=1e-6)
    for parameter, expected in zip(learner.online.parameters(), reference.online.parameters(), strict=True):
        assert (parameter.grad - expected.grad).norm() <= 1e-4 * expected.grad.norm()


def test_padded_shapes_are_few_and_add_little_padding():
    learner, _ = make_learner("qmix")
    shapes = {
        length: PaddedShape.from_batch(make_ragged_batch(learner, [length] * 16)) for length in range(64, 128)
    }
    assert len({shape.transition_count for shape in shapes.values()}) == 16
    assert len(set(shapes.values())) == 17  # Length 64 shares its size with 65, but needs one pass fewer.
    assert all(
        16 * length + 2 <= shape.transition_count <= 17 * length + 2 for length, shape in shapes.items()
    )


def run_updates(learner, all_lengths=LENGTHS, start=0):
    metrics = []
    for index, lengths in enumerate(all_lengths, start):
        metrics.append(learner.update(make_ragged_batch(learner, lengths, seed=index), 1 / (1 + index)))
        if index % 3 == 2:
            learner.sync_targets()
    return metrics


@pytest.fixture
def replay_calls(monkeypatch):
    """A list that receives one entry for each replay of a CUDA graph."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


@requires_gpu
@pytest.mark.parametrize(
    ("algo", "settings"),
    [(algo, {}) for algo in CAPTURABLE_ALGORITHMS] + [("qmix", {"optimiser": "rmsprop"})],
    ids=str,
)
def test_replayed_updates_match_cpu(algo, settings, replay_calls, fixed_noise):
    # With a larger eps, the optimizer does not amplify rounding errors to full-sized steps.
    actual, expected = (
        run_updates(make_learner(algo, device, optimiser_eps=1e-2, **settings)[0])
        for device in ("cuda", "cpu")
    )
    assert len(replay_calls) == len(LENGTHS) - 1
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-4, check_device=False)


@requires_gpu
@pytest.mark.parametrize(
    ("algo", "settings"),
    [("aeqmix", {}), ("aeqmix", {"bootstrap": "min"}), ("qmix", {"mixer_dropout": 0.5}), ("facmac", {})],
    ids=str,
)
def test_restored_learner_continues_bit_for_bit(algo, settings):
    (original, _), (restored, _) = (
        make_learner(algo, "cuda", **settings),
        make_learner(algo, "cuda", **settings),
    )
    run_updates(original, LENGTHS[:4])
    run_updates(restored, LENGTHS[:2])
    restored.set_state(original.get_state(), original.update_count)
    for learner in original, restored:
        run_updates(learner, LENGTHS[4:], start=4)
    np.testing.assert_equal(restored.get_state(), original.get_state())


@requires_gpu
@pytest.mark.parametrize(("source_device", "target_device"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("optimiser", ["adam", "rmsprop"])
def test_restored_learner_continues_on_another_device(source_device, target_device, optimiser):
    original, restored = (
        make_learner("aeqmix", device, optimiser=optimiser, optimiser_eps=1e-2)[0]
        for device in (source_device, target_device)
    )
    run_updates(original, LENGTHS[:4])
    restored.set_state(original.get_state(), original.update_count)
    actual, expected = (run_updates(learner, LENGTHS[4:], start=4) for learner in (restored, original))
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-4, check_device=False)


@requires_gpu
def test_each_replay_resamples_dropout():
    learner, _ = make_learner("qmix", "cuda", mixer_dropout=0.5, lr=1e-30)
    batch = make_ragged_batch(learner, LENGTHS[0])
    assert len({float(learner.update(batch, 0.5)["loss"]) for _ in range(4)}) == 4


@requires_gpu
def test_each_replay_resamples_member_subset():
    learner, _ = make_learner("aeqmix", "cuda", bootstrap="min", lr=1e-30)
    batch = make_ragged_batch(learner, LENGTHS[0])
    losses = [float(learner.update(batch, 0.5)["loss"]) for _ in range(30)]
    assert len(set(losses[1:])) == 3  # The subsets of 2 of the 3 members.


@requires_gpu
def test_replay_does_not_truncate_lambda_returns():
    def compute_target_mean(device):
        learner, _ = make_learner("qmix", device, gamma=1.0, lr=1e-30)
        for lengths in [16] + [12] * 31, [16] + [12] * 31, [20, 8] + [12] * 30:
            metrics = learner.update(make_ragged_batch(learner, lengths), 1.0)
        return float(metrics["target_mean"])

    assert compute_target_mean("cuda") == pytest.approx(compute_target_mean("cpu"), rel=1e-4)


@requires_gpu
def test_replay_does_not_synchronize_with_gpu():
    learner, _ = make_learner("aeqmix", "cuda")
    run_updates(learner, LENGTHS[:2])
    torch.cuda.set_sync_debug_mode("error")
    try:
        (metrics,) = run_updates(learner, LENGTHS[:1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < metrics["loss"] < torch.inf


@requires_gpu
def test_batches_can_be_fetched_during_capture():
    (learner, _), (reference, _) = make_learner("aeqmix", "cuda"), make_learner("aeqmix", "cuda")
    stop_event = threading.Event()
    lengths = [[length] * 8 for length in range(5, 45)]

    def fetch_batches():
        rng = np.random.default_rng(0)
        while not stop_event.is_set():
            make_ragged_batch(learner, rng.integers(1, 400, 4).tolist())
        return True

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(fetch_batches)
        try:
            run_updates(learner, lengths)
        finally:
            stop_event.set()
        assert future.result()
    run_updates(reference, lengths)
    np.testing.assert_equal(learner.get_state(), reference.get_state())


@requires_gpu
def test_reserved_memory_is_bounded_by_largest_batch():
    def measure_reserved_bytes(all_lengths):
        torch.cuda.empty_cache()
        before, (learner, _) = torch.cuda.memory_reserved(), make_learner("aeqmix", "cuda", ensemble=8)
        run_updates(learner, [[length] * 64 for length in all_lengths])
        return torch.cuda.memory_reserved() - before

    varying_lengths = [*range(100, 400, 15), *range(400, 100, -15)]
    assert measure_reserved_bytes(varying_lengths) < 2 * measure_reserved_bytes([400] * 2)


@requires_gpu
def test_fallback_disables_graph_replay(replay_calls, monkeypatch):
    monkeypatch.setattr(dispatch, "get_tolerance", lambda _: 0.0)
    with pytest.warns(UserWarning, match="slower reference implementation"):
        actual = run_updates(make_learner("aeqmix", "cuda", optimiser_eps=1e-2)[0])
    expected = run_updates(make_learner("aeqmix", optimiser_eps=1e-2)[0])
    assert replay_calls == []
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-4, check_device=False)
