"""Each diagnostic, compared with its definition."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from qfleet.learner.algorithms.base import UpdateContext
from qfleet.learner.config import LearnerConfig
from qfleet.learner.key_set import KeySet
from qfleet.learner.learner import Learner
from qfleet.learner.registry import ALGORITHMS
from qfleet.learner.state_dict import to_arrays
from tests.learner.algorithms.test_losses import (
    TD_LAMBDA,
    average_step_terms,
    copy_weights,
    make_learner,
    make_partly_greedy_episodes,
    to_device_episodes,
)
from tests.learner.test_update import SPEC, make_batch, make_ragged_episodes
from tests.reference import stepwise_reference as reference

ALL_DIAGNOSTICS = dict.fromkeys(("target_error", "variance", "unseen", "central_q", "qplex_weights"), True)


def run_update(learner, episodes, new_episodes=(), greedy_episodes=()):
    """Update `learner` on `episodes`, and return the metrics as floats."""
    context = UpdateContext(
        0.1, to_device_episodes(new_episodes, learner), to_device_episodes(greedy_episodes, learner)
    )
    metrics = learner.update(make_batch(episodes, learner), TD_LAMBDA, context)
    return {name: float(value) for name, value in metrics.items()}


@pytest.mark.filterwarnings("ignore:learner.diagnostics")
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_diagnostics_add_metrics_without_changing_update(algo):
    disabled, enabled = make_learner(algo)[0], make_learner(algo, diagnostics=ALL_DIAGNOSTICS)[0]
    episodes = make_ragged_episodes(SPEC, range(1, 18))
    for _ in range(2):
        base_metrics = run_update(disabled, episodes, episodes, episodes)
        metrics = run_update(enabled, episodes, episodes, episodes)
    assert disabled.diagnostics == []
    assert base_metrics.items() < metrics.items()
    assert {"tee", "central_tee_one_step", "unseen_joint_share"} <= metrics.keys()
    assert ("ensemble_variance" in metrics) == ALGORITHMS[algo].is_ensembled
    assert ("qplex_weight_max" in metrics) == ("qplex" in algo)
    assert np.isfinite(list(metrics.values())).all()
    np.testing.assert_equal(to_arrays(enabled.online), to_arrays(disabled.online))


def test_inapplicable_diagnostic_is_skipped_with_notice():
    messages, config = [], LearnerConfig(ensemble=1, diagnostics=ALL_DIAGNOSTICS)
    Learner(SPEC, ALGORITHMS["qmix"], config, 0, messages.append)
    assert [message.split()[0].rpartition(".")[2] for message in messages] == ["variance", "qplex_weights"]


def test_target_errors_of_algorithm_and_central_q_match_reference(device):
    learner, case = make_learner("eqmix", device, diagnostics={"target_error": True, "central_q": True})
    batch_episodes = make_ragged_episodes(SPEC, [4, 6])
    greedy_episodes = make_ragged_episodes(SPEC, [2, 3, 5, 1] * 4, seed=1)
    central_q, target = learner.diagnostics[0], copy_weights(learner.target)
    central_weights = copy_weights(torch.nn.ModuleDict({"q": central_q.target}))

    def compute_central_values(episode, actions):
        rows = zip(episode.state, reference.encode_one_hot(actions, episode), strict=False)
        inputs = [torch.cat([state, joint_action.flatten()]) for state, joint_action in rows]
        return torch.cat([reference.apply_mlp(central_weights, "q", x) for x in inputs])

    def compute_bootstraps(episode):
        greedy, member_bootstraps = reference.compute_member_bootstraps(online, target, case, episode)
        return {"tee": member_bootstraps.mean(dim=1), "central_tee": compute_central_values(episode, greedy)}

    def compute_central_terms(episode):
        y = reference.compute_lambda_targets(
            episode, compute_bootstraps(episode)["central_tee"], 0.9, TD_LAMBDA
        )
        return (compute_central_values(episode, episode.actions) - y).square()

    online = copy_weights(learner.online)
    metrics = run_update(learner, batch_episodes, greedy_episodes=greedy_episodes[:15])
    expected_loss = 0.5 * average_step_terms(batch_episodes, compute_central_terms).item()
    assert metrics["central_loss"] == pytest.approx(expected_loss, rel=1e-5)
    assert "tee" not in metrics

    metrics = run_update(learner, batch_episodes, greedy_episodes=greedy_episodes[15:])
    online = copy_weights(learner.online)
    episodes = [reference.to_tensors(episode) for episode in greedy_episodes]
    returns = torch.cat([reference.compute_returns(episode, 0.9) for episode in episodes])
    for name in "tee", "central_tee":
        for key, td_lambda in (name, TD_LAMBDA), (f"{name}_one_step", 0):
            targets = [
                reference.compute_lambda_targets(
                    episode, compute_bootstraps(episode)[name], 0.9, td_lambda, truncation_is_terminal=True
                )
                for episode in episodes
            ]
            errors = (torch.cat(targets) - returns).numpy() / returns.mean().abs().item()
            actual = [metrics[key + suffix] for suffix in ("", "_bias", "_std")]
            assert actual == pytest.approx((abs(errors).mean(), errors.mean(), errors.std()), rel=1e-4)

    learner.sync_targets()
    np.testing.assert_equal(to_arrays(central_q.target), to_arrays(central_q.online))


def test_ensemble_variance_and_qplex_weights_match_reference(device):
    learner, case = make_learner(
        "aeqplex_star", device, diagnostics={"variance": True, "qplex_weights": True}
    )
    episodes = make_ragged_episodes(SPEC, [4, 6, 2])
    online, target = copy_weights(learner.online), copy_weights(learner.target)
    metrics = run_update(learner, episodes)

    def compute_variances(episode):
        member_bootstraps = reference.compute_member_bootstraps(online, target, case, episode)[1]
        return member_bootstraps[1 : -1 if episode.terminated else None].var(dim=1) / 3

    expected_variance = average_step_terms(episodes, compute_variances).item()
    assert metrics["ensemble_variance"] == pytest.approx(expected_variance, rel=1e-4)
    online = copy_weights(learner.online)
    weights = torch.stack(
        [
            reference.compute_qplex_weights(
                online, "mixer", episode.state[t], actions, is_bounded=True
            ).detach()
            for episode in map(reference.to_tensors, episodes)
            for t, actions in enumerate(reference.encode_one_hot(episode.actions, episode))
        ]
    ).numpy()
    actual = [metrics[f"qplex_weight_{name}"] for name in ("mean", "std", "max")]
    assert actual == pytest.approx([weights.mean(), weights.std(), weights.max()], rel=1e-4)
    assert 0.5 < weights.min() < weights.max() < 1


@pytest.mark.parametrize("bin_width", [1.0, 2.5])
def test_unseen_fractions_match_exact_sets(device, bin_width):
    learner, _ = make_learner("qmix", device, diagnostics={"unseen": True, "unseen_bin": bin_width})
    joint_pairs, factored_pairs = set(), set()
    for seed in range(3):
        episodes = [
            replace(episode, state=episode.state * np.float32(0.6))
            for episode in make_partly_greedy_episodes(learner, [9, 14, 5], seed)
        ]
        online, bootstrap_pairs = copy_weights(learner.online), []
        for episode in map(reference.to_tensors, episodes):
            keys = [tuple((state / bin_width).trunc().tolist()) for state in episode.state]
            for key, actions in zip(keys, episode.actions.tolist(), strict=False):
                joint_pairs.add((key, *actions))
                factored_pairs |= {(key, *pair) for pair in enumerate(actions)}
            greedy = reference.select_greedy_actions(reference.unroll(online, episode)[0], episode).tolist()
            bootstrap_pairs += [*zip(keys, greedy, strict=True)][1 : -1 if episode.terminated else None]
        metrics = run_update(learner, episodes, episodes)
        expected = (
            np.mean([(key, *g) not in joint_pairs for key, g in bootstrap_pairs]),
            np.mean(
                [(key, *pair) not in factored_pairs for key, g in bootstrap_pairs for pair in enumerate(g)]
            ),
        )
        assert (metrics["unseen_joint_share"], metrics["unseen_factored_share"]) == pytest.approx(expected)
        assert 0 < expected[0] < 1


def test_key_set_matches_python_set_with_few_sorted_runs():
    rng, key_set, expected = np.random.default_rng(0), KeySet(), set()
    for _ in range(300):
        keys = rng.integers(-5000, 5000, rng.integers(0, 40))
        assert key_set.contains(keys).tolist() == [key in expected for key in keys]
        key_set.add(keys)
        expected.update(keys)
    assert sum(map(len, key_set.sorted_runs)) == len(expected)
    assert len(key_set.sorted_runs) <= 12
