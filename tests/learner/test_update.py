"""The learner's update, compared with values recorded from pymarl2 and with the padded reference."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from qfleet.actors.policy import Policy
from qfleet.core.specs import EnvSpec
from qfleet.formats import weights
from qfleet.formats.synthetic import make_random_episode
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.config import LearnerConfig
from qfleet.learner.learner import Learner
from qfleet.learner.registry import ALGORITHMS
from qfleet.learner.state_dict import to_arrays
from tests.reference import padded_reference

SPEC = EnvSpec(n_agents=3, n_actions=5, obs_size=7, state_size=9, episode_limit=400)


def make_batch(episodes, learner):
    return Batch.from_episodes([DeviceEpisode.from_episode(episode, learner.device) for episode in episodes])


def make_ragged_episodes(spec, lengths, seed=0):
    """Return random episodes of the given `lengths`. Episodes 0, 3, 6 and so on are truncated."""
    rng = np.random.default_rng(seed)
    return [
        make_random_episode(spec, length, rng, terminated=bool(i % 3)) for i, length in enumerate(lengths)
    ]


def make_learner_from_reference(reference, spec, algo):
    learner = Learner(spec, ALGORITHMS[algo], reference.config, seed=0)
    learner.online.load_state_dict(padded_reference.to_packed_weights(reference.online))
    learner.target.load_state_dict(padded_reference.to_packed_weights(reference.target))
    return learner


def assert_matches_padded_reference(spec, algo, config, lengths, tolerance):
    torch.manual_seed(0)
    reference = padded_reference.PaddedLearner(spec, ALGORITHMS[algo].mixer, config)
    reference.target = padded_reference.Networks(spec, ALGORITHMS[algo].mixer, config)
    learner, episodes = (
        make_learner_from_reference(reference, spec, algo),
        make_ragged_episodes(spec, lengths),
    )

    expected, actual = (
        reference.update(padded_reference.pad_episodes(episodes), 0.7),
        learner.update(make_batch(episodes, learner), 0.7),
    )

    for name, value in expected.items():
        assert float(actual[name]) == pytest.approx(float(value), rel=tolerance), name
    gradients = padded_reference.to_packed_weights(reference.online, select=lambda parameter: parameter.grad)
    for name, parameter in learner.online.named_parameters():
        assert (parameter.grad.cpu() - gradients[name]).norm() <= tolerance * gradients[name].norm(), name


def test_qmix_reproduces_three_updates_of_pymarl2(device):
    data = np.load(Path(__file__).parents[1] / "data" / "qmix_three_updates.npz")
    config = LearnerConfig(ensemble=1, hidden=16, mixing_width=8, hypernet_width=12, device=device)

    def select_arrays(prefix):
        return {name.removeprefix(prefix): data[name] for name in data if name.startswith(prefix)}

    def load_networks(prefix):
        loaded = padded_reference.Networks(SPEC, "qmix", config)
        loaded.load_state_dict(
            {
                name.replace("agent.", "agents.0."): torch.tensor(array)
                for name, array in select_arrays(prefix).items()
            }
        )
        return loaded

    def load_episode(prefix):
        arrays = select_arrays(prefix)
        is_terminated = bool(arrays.pop("terminated"))
        episode = make_random_episode(SPEC, len(arrays["rewards"]), np.random.default_rng(0))
        return replace(episode, **arrays, terminated=is_terminated)

    episodes = [load_episode(f"episode{index}/") for index in range(6)]
    reference = padded_reference.PaddedLearner(SPEC, "qmix", config)
    reference.online.load_state_dict(load_networks("online/").state_dict())
    reference.target = load_networks("target/")
    learner = make_learner_from_reference(reference, SPEC, "qmix")

    for loss, grad_norm in zip(data["loss"], data["grad_norm"], strict=True):
        for metrics in (
            learner.update(make_batch(episodes, learner), 0.6),
            reference.update(padded_reference.pad_episodes(episodes), 0.6),
        ):
            assert float(metrics["loss"]) == pytest.approx(loss, rel=1e-6)
            assert float(metrics["grad_norm"]) == pytest.approx(grad_norm, rel=1e-5)
    for name, value in padded_reference.to_packed_weights(load_networks("after/")).items():
        torch.testing.assert_close(learner.online.get_parameter(name).cpu(), value, rtol=0, atol=1e-6)


@pytest.mark.parametrize("lengths", [[9, 1, 4, 17, 4, 2, 30], [1], [5] * 4, [*range(1, 38)]], ids=len)
@pytest.mark.parametrize(("algo", "ensemble_size"), [("qmix", 1), ("aeqmix", 8), ("vdn", 1), ("aevdn", 8)])
def test_loss_and_gradients_match_padded_reference(device, algo, ensemble_size, lengths):
    assert_matches_padded_reference(
        SPEC, algo, LearnerConfig(ensemble=ensemble_size, device=device), lengths, tolerance=2e-5
    )


@pytest.mark.parametrize(
    ("spec", "hidden"),
    [
        (EnvSpec(1, 2, 1, 1, 99), 16),
        (EnvSpec(20, 29, 389, 901, 99), 80),
        (EnvSpec(4, 19, 115, 460, 99), 256),
        (SPEC, 20),
    ],
)
def test_update_matches_padded_reference_at_other_sizes(device, spec, hidden):
    config = LearnerConfig(ensemble=2, hidden=hidden, device=device)
    assert_matches_padded_reference(spec, "aeqmix", config, [3, 11, 1, 7, 6], tolerance=2e-5)


def test_bfloat16_is_close_to_padded_reference(device):
    config = LearnerConfig(ensemble=2, precision="bfloat16", device=device)
    assert_matches_padded_reference(SPEC, "aeqmix", config, [*range(1, 38)], tolerance=3e-2)


def test_gradients_are_independent_of_thread_count():
    def compute_gradients(threads):
        learner = Learner(
            SPEC, ALGORITHMS["aeqmix"], LearnerConfig(ensemble=3, device="cpu", threads=threads), 0
        )
        learner.update(make_batch(make_ragged_episodes(SPEC, range(1, 60)), learner), 0.5)
        return [parameter.grad for parameter in learner.online.parameters()]

    assert all(map(torch.equal, compute_gradients(1), compute_gradients(3)))


@pytest.mark.parametrize("hidden", [64, 20])
def test_utilities_are_equal_in_acting_and_training(device, hidden):
    learner = Learner(SPEC, ALGORITHMS["aeqmix"], LearnerConfig(device=device, hidden=hidden), seed=3)
    episodes = make_ragged_episodes(SPEC, [12, 5])
    policy = Policy(SPEC, ALGORITHMS["aeqmix"], learner.config, size=3)
    policy.load_weights(weights.encode_weights(to_arrays(learner.online.agent), version=0))

    acting_utilities, env_indices = [], np.array([0, 2])
    for episode in episodes:
        policy.reset_hidden_state(2)
        previous_actions = np.concatenate([np.full((1, SPEC.n_agents), -1), episode.actions])
        for t, (obs, action) in enumerate(zip(episode.obs, previous_actions, strict=True)):
            active = slice(t % 2, None)  # A second environment steps at every even t.
            inputs = np.stack([-obs, obs])[active], np.stack([action, action])[active]
            acting_utilities.append(policy.compute_utilities(env_indices[active], *inputs)[:, -1:])

    training_utilities = learner.kernels.unroll(learner.online.agent, make_batch(episodes, learner))
    torch.testing.assert_close(
        torch.cat(acting_utilities, dim=1), training_utilities.cpu(), rtol=0, atol=2e-6
    )


def test_initial_weights_are_seeded_and_differ_between_members():
    first, same_seed, other_seed = (
        to_arrays(Learner(SPEC, ALGORITHMS["aeqmix"], LearnerConfig(), seed).online) for seed in (1, 1, 2)
    )
    assert all(np.array_equal(first[name], same_seed[name]) for name in first)
    assert not any(np.array_equal(first[name], other_seed[name]) for name in first)
    assert len({member.tobytes() for member in first["agent.hidden_gates.weight"]}) == 8
    assert np.abs(first["agent.input.weight"]).max() == pytest.approx(15**-0.5, rel=0.01)
    assert np.abs(first["agent.hidden_gates.bias"]).max() == pytest.approx(64**-0.5, rel=0.01)


def test_target_networks_change_only_at_sync():
    learner = Learner(SPEC, ALGORITHMS["aeqmix"], LearnerConfig(), seed=0)
    initial_weights = to_arrays(learner.online)
    learner.update(make_batch(make_ragged_episodes(SPEC, [4, 6]), learner), 0.5)
    np.testing.assert_equal(to_arrays(learner.target), initial_weights)
    learner.sync_targets()
    np.testing.assert_equal(to_arrays(learner.target), to_arrays(learner.online))
    assert not any(
        np.array_equal(initial_weights[name], value) for name, value in to_arrays(learner.target).items()
    )
