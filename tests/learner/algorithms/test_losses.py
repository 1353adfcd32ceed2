"""Every algorithm's loss and gradients, compared with the stepwise reference."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from qfleet.actors.action_selectors import Exploration, SoftmaxSelector
from qfleet.actors.policy import Policy
from qfleet.formats.weights import encode_weights
from qfleet.learner.algorithms.actor_critic import sample_straight_through
from qfleet.learner.algorithms.base import UpdateContext
from qfleet.learner.batch import DeviceEpisode
from qfleet.learner.config import LearnerConfig
from qfleet.learner.joint_actions import JointActions
from qfleet.learner.kernels.cpu.executor import CpuExecutor
from qfleet.learner.kernels.cpu.mlp_autograd import CpuMlp
from qfleet.learner.learner import Learner
from qfleet.learner.networks.layers import Mlp, apply_mlp
from qfleet.learner.networks.mixers import mix_duplex
from qfleet.learner.registry import ALGORITHMS
from qfleet.learner.state_dict import to_arrays
from tests.learner.test_update import SPEC, make_batch, make_ragged_episodes
from tests.reference import stepwise_reference as reference

TD_LAMBDA, EPSILON = 0.7, 0.3
ACTOR_CRITIC_ALGOS = "facmac", "aefacmac", "maddpg", "aemaddpg"
REFERENCE_LOSSES = {
    "ow_qmix": reference.compute_weighted_qmix_loss,
    "cw_qmix": reference.compute_weighted_qmix_loss,
    "qtran": reference.compute_qtran_loss,
    "iql": reference.compute_iql_loss,
    "gvr": reference.compute_gvr_loss,
    **dict.fromkeys(ACTOR_CRITIC_ALGOS, reference.compute_critic_loss),
}
"""All other algorithms have the loss of value decomposition."""


def make_learner(algo, device="cpu", **settings):
    """Return a learner and the reference's `case`. The target weights differ from the online ones.

    `grad_clip` is so large that no gradient is clipped.
    """
    algorithm = ALGORITHMS[algo]
    defaults = {"ensemble": 3 if algorithm.is_ensembled else 1, "grad_clip": 1e9, "gamma": 0.9}
    config = LearnerConfig.parse(defaults | {"device": device} | settings)
    learner = Learner(SPEC, algorithm, config, seed=0)
    learner.target.load_state_dict(Learner(SPEC, algorithm, config, seed=1).online.state_dict())
    mixer = config.mixer or algorithm.mixer
    return learner, SimpleNamespace(
        algo=algo, config=config, mixer=mixer, td_lambda=TD_LAMBDA, epsilon=EPSILON
    )


def copy_weights(module):
    return {name: torch.tensor(array, requires_grad=True) for name, array in to_arrays(module).items()}


def make_partly_greedy_episodes(learner, lengths=(6, 1, 9, 3, 4), seed=0):
    """Return random episodes with rewards of both signs, in which every third joint action is greedy."""
    episodes, online = make_ragged_episodes(SPEC, lengths, seed), copy_weights(learner.online)
    for episode in episodes:
        episode.rewards[:] = 2 * episode.rewards - 1
        for t in range(0, len(episode.rewards), 3):
            tensors = reference.to_tensors(episode)
            episode.actions[t] = reference.select_greedy_actions(
                reference.unroll(online, tensors)[0], tensors
            )[t]
    return episodes


def to_device_episodes(episodes, learner):
    return [DeviceEpisode.from_episode(episode, learner.device) for episode in episodes]


def average_step_terms(episodes, compute_terms):
    """Return the mean of `compute_terms(episode)` over all steps of `episodes`."""
    terms = [term for episode in episodes for term in compute_terms(reference.to_tensors(episode))]
    return reference.compute_mean(terms)


def assert_loss_and_gradients_match(actual_loss, expected_loss, learner, weights, names):
    assert float(actual_loss) == pytest.approx(expected_loss.item(), rel=3e-5)
    expected_gradients = torch.autograd.grad(expected_loss, [weights[name] for name in names])
    for name, expected in zip(names, expected_gradients, strict=True):
        actual = learner.online.get_parameter(name).grad.cpu()
        assert expected.norm() > 0, name
        assert (actual - expected).norm() <= 1e-4 * expected.norm(), name


VARIANTS = [(algo, {}) for algo in ALGORITHMS] + [
    ("qmix", {"mixers": 3}),
    ("eqmix", {"mixers": 2}),
    ("aeqmix", {"bootstrap": "mean"}),
    ("aeqmix", {"bootstrap": "min", "subset": 3}),
    ("aeqmix", {"bootstrap": "max", "subset": 3}),
    ("aeqmix", {"bootstrap": "average_first"}),
    ("qplex", {"qplex": {"heads": 10, "layers": 2}}),
    ("ow_qmix", {"ensemble": 2, "mixer": "vdn"}),
    ("qtran", {"ensemble": 2, "hidden": 20}),
    ("iql", {"ensemble": 2}),
    ("facmac", {"mixer": "vdn"}),
    ("gvr", {"mixer": "vdn", "ensemble": 2}),
    ("gvr", {"gvr": {"shaping": False}}),
    ("gvr", {"gvr": {"adaptive": False}}),
]


@pytest.mark.parametrize(("algo", "settings"), VARIANTS, ids=str)
def test_loss_and_gradients_match_stepwise_reference(device, fixed_noise, algo, settings):
    learner, case = make_learner(algo, device, **settings)
    episodes = make_partly_greedy_episodes(learner)
    online, target = copy_weights(learner.online), copy_weights(learner.target)

    metrics = learner.update(make_batch(episodes, learner), TD_LAMBDA)

    compute_loss = REFERENCE_LOSSES.get(algo, reference.compute_value_decomposition_loss)
    expected = 0.5 * average_step_terms(episodes, lambda episode: compute_loss(online, target, case, episode))
    # The excluded networks have a separate optimizer and loss.
    excluded_prefixes = ("agent.",) if algo in ACTOR_CRITIC_ALGOS else ("critics.",) if algo == "gvr" else ()
    value_names = [name for name in online if not name.startswith(excluded_prefixes)]
    assert_loss_and_gradients_match(metrics["loss"], expected, learner, online, value_names)
    if algo in ACTOR_CRITIC_ALGOS:
        agent_names = [name for name in online if name.startswith("agent.")]
        # The actor's step uses the updated critics.
        weights = copy_weights(learner.online) | {name: online[name] for name in agent_names}
        expected = average_step_terms(
            episodes, lambda episode: reference.compute_actor_loss(weights, case, episode, fixed_noise)
        )
        assert_loss_and_gradients_match(metrics["actor_loss"], expected, learner, weights, agent_names)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_episode_loss_is_independent_of_other_episodes(fixed_noise, algo):
    def compute_loss_sums(episodes):
        learner, _ = make_learner(algo, lr=1e-30)
        metrics = learner.update(make_batch(episodes, learner), TD_LAMBDA)
        step_count = sum(len(episode.rewards) for episode in episodes)
        return step_count * np.array(
            [float(value) for name, value in metrics.items() if name.endswith("loss")]
        )

    short_episodes, long_episodes = (
        make_ragged_episodes(SPEC, [2, 5, 1]),
        make_ragged_episodes(SPEC, [60], seed=1),
    )
    expected = compute_loss_sums(short_episodes) + compute_loss_sums(long_episodes)
    assert compute_loss_sums([*short_episodes, *long_episodes]) == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize(
    "algo", ["qplex", "aeqplex_star", "cw_qmix", "qtran", "iql", "aefacmac", "aemaddpg", "gvr"]
)
def test_bfloat16_is_close_to_float32_with_no_action_available_in_last_row(device, fixed_noise, algo):
    episodes = make_ragged_episodes(SPEC, range(1, 25))
    for episode in episodes:
        episode.available[-1] = False
    learners = [make_learner(algo, device, precision=precision)[0] for precision in ("float32", "bfloat16")]
    expected, actual = (learner.update(make_batch(episodes, learner), TD_LAMBDA) for learner in learners)
    for name in "loss", "grad_norm":
        assert float(actual[name]) == pytest.approx(float(expected[name]), rel=3e-2)


@pytest.mark.parametrize("row_count", [1, 47, 1500])
@pytest.mark.parametrize("sizes", [(3, 1), (130, 64, 5), (17, 20, 90, 33, 17)], ids=str)
def test_mlp_kernel_matches_reference(sizes, row_count):
    torch.manual_seed(0)
    mlp, x = Mlp(*sizes, members=3), torch.randn(row_count, sizes[0], requires_grad=True)
    inputs, output_gradient, results = [x, *mlp.parameters()], torch.rand(3, row_count, sizes[-1]), []
    for mlp.kernel in apply_mlp, CpuMlp(CpuExecutor(bfloat16=False, threads=2)):
        y = mlp(x)
        results.append([y, *torch.autograd.grad(y, inputs, output_gradient)])
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


def test_duplex_mixing_matches_literal_values():
    scaled, advantages, weights = torch.tensor([1.0, 3]), torch.tensor([-2.0, -1]), torch.tensor([2, 0.5])
    assert mix_duplex(scaled, advantages, weights).item() == 2.5
    assert mix_duplex(scaled, advantages, weights.sigmoid()).item() == pytest.approx(4.61595, abs=1e-5)


def compute_target_values(learner, episodes):
    algorithm, batch = learner.algorithm, make_batch(episodes, learner)
    return algorithm.compute_target_values(batch, algorithm.unroll(learner.online.agent, batch).utilities)


def test_min_bootstrap_samples_one_subset_per_update():
    learner, _ = make_learner("aeqmix", ensemble=4, bootstrap="min")
    pairs, sampled_pairs = [(a, b) for a in range(4) for b in range(a)], set()
    torch.manual_seed(0)
    for _ in range(60):
        _, values, bootstraps = compute_target_values(learner, make_ragged_episodes(SPEC, [40, 40]))
        matching_pairs = {pair for pair in pairs if torch.equal(bootstraps, values[list(pair)].amin(dim=0))}
        assert matching_pairs
        sampled_pairs |= matching_pairs if len(matching_pairs) == 1 else set()
    assert len(sampled_pairs) >= 5


def test_average_first_bootstrap_equals_double_under_vdn():
    actual, expected = (
        compute_target_values(make_learner("aevdn", bootstrap=mode)[0], make_ragged_episodes(SPEC, [9]))
        for mode in ("average_first", "double")
    )
    torch.testing.assert_close(actual.bootstraps, expected.bootstraps)


def test_mixer_dropout_is_unbiased_applies_to_target_and_is_seeded():
    episodes = make_ragged_episodes(SPEC, [3])
    baseline, with_dropout = make_learner("qmix")[0], make_learner("qmix", mixer_dropout=0.1)[0]
    torch.manual_seed(0)
    samples = torch.stack([compute_target_values(with_dropout, episodes).bootstraps for _ in range(300)])
    assert samples.std(dim=0).min() > 0.01
    bias = samples.mean(dim=0) - compute_target_values(baseline, episodes).bootstraps
    assert (bias.abs() < 4 * samples.std(dim=0) / 300**0.5).all()
    learners = with_dropout, make_learner("qmix", mixer_dropout=0.1)[0], baseline
    losses = [float(learner.update(make_batch(episodes, learner), 1.0)["loss"]) for learner in learners]
    assert losses[0] == losses[1] != pytest.approx(losses[2], rel=1e-3)


def test_rmsprop_step_matches_formula():
    learner, _ = make_learner("qmix", optimiser="rmsprop", optimiser_eps=1e-5, lr=5e-4)
    initial_networks = copy.deepcopy(learner.online)
    learner.update(make_batch(make_ragged_episodes(SPEC, [5, 8]), learner), 0.0)
    for old, new in zip(initial_networks.parameters(), learner.online.parameters(), strict=True):
        torch.testing.assert_close(new, old - 5e-4 * new.grad / ((0.01 * new.grad**2).sqrt() + 1e-5))


def test_gumbel_samples_follow_softmax_in_training_and_acting():
    learner, _ = make_learner("facmac", start_action=1)
    env_count, available = 20_000, np.array([True, True, False, True, True])
    policy = Policy(SPEC, ALGORITHMS["facmac"], learner.config, env_count, SoftmaxSelector())
    policy.load_weights(encode_weights(to_arrays(learner.policy_network), version=0))
    env_indices, shape = np.arange(env_count), (env_count, SPEC.n_agents)
    obs, previous_actions = np.zeros((*shape, SPEC.obs_size), np.float32), np.full(shape, -1)
    mask = np.tile(available, (*shape, 1))
    logits = policy.compute_utilities(env_indices, obs, previous_actions)[0]
    for env_index in env_indices:
        policy.reset_hidden_state(env_index)
    explorations = [Exploration(np.random.default_rng(0))] * env_count
    acting_samples = policy.select_actions(env_indices, obs, mask, previous_actions, explorations).actions
    torch.manual_seed(0)
    training_samples = sample_straight_through(logits, torch.tensor(mask))
    expected = logits[0, 0].masked_fill(~torch.tensor(available), -torch.inf).softmax(dim=0).tolist()
    assert np.argmax(expected) == 1
    assert np.bincount(acting_samples[:, 0]) / env_count == pytest.approx(expected, abs=0.012)
    assert training_samples[:, 0].mean(dim=0).tolist() == pytest.approx(expected, abs=0.012)


@pytest.mark.parametrize("mixer", ["qmix", "vdn"])
def test_gvr_trains_critics_and_replays_highest_priority_episodes(device, mixer):
    settings = {
        "replay_capacity": 5,
        "replay_batch": 2,
        "greedy_capacity": 3,
        "replay_weight": 0.7,
        "adaptive": False,
    }
    learner, case = make_learner("gvr", device, mixer=mixer, gvr=settings)
    batch_episodes, new_episodes, greedy_episodes = (
        make_partly_greedy_episodes(learner, [4, 7, 2, 5, 6, 3, 8, 9, 1], seed) for seed in (1, 2, 3)
    )
    for episode in new_episodes:
        episode.rewards[:] += 0.5
    new_episodes[0].rewards[:] = -1
    target, superior_buffer = copy_weights(learner.target), learner.algorithm.superior_buffer

    def run_update(new, greedy):
        """Return the metrics, the weights before the update, and those with the critics after their step."""
        initial = copy_weights(learner.online)
        context = UpdateContext(
            EPSILON, to_device_episodes(new, learner), to_device_episodes(greedy, learner)
        )
        metrics = learner.update(make_batch(batch_episodes, learner), TD_LAMBDA, context)
        critics = {
            name: value for name, value in copy_weights(learner.online).items() if name.startswith("critics.")
        }
        return metrics, initial, initial | critics

    def compute_field(weights, episodes, field):
        return [
            getattr(terms, field)
            for episode in episodes
            for terms in reference.compute_gvr_terms(weights, target, case, reference.to_tensors(episode))
        ]

    def compute_critic_terms(episode):
        returns = reference.compute_returns(episode, case.config.gamma)
        return [
            (reference.compute_state_values(initial_weights, state) - step_return).square().sum()
            for state, step_return in zip(episode.state, returns, strict=False)
        ]

    metrics, initial_weights, weights = run_update(new_episodes, greedy_episodes)
    critic_names = [name for name in weights if name.startswith("critics.")]
    expected = average_step_terms(greedy_episodes[-3:], compute_critic_terms)
    assert_loss_and_gradients_match(metrics["critic_loss"], expected, learner, initial_weights, critic_names)
    assert set(compute_field(weights, batch_episodes, "label")) == {"greedy", "superior", "inferior"}
    gains = [sum(compute_field(weights, [episode], "gain")) for episode in new_episodes]
    ranked = sorted(((gain, index) for index, gain in enumerate(gains)), reverse=True)
    assert ranked[5][0] > 0 == ranked[-1][0]
    assert superior_buffer.priorities == pytest.approx([priority for priority, _ in ranked[:5]], rel=1e-4)

    metrics, _, weights = run_update([replace(new_episodes[0], terminated=True)], [])
    replayed = [new_episodes[index] for _, index in ranked[:2]]
    replay_loss = 0.7 * reference.compute_mean(compute_field(weights, replayed, "replay_loss"))
    assert replay_loss > 0.01
    expected = 0.5 * (reference.compute_mean(compute_field(weights, batch_episodes, "loss")) + replay_loss)
    value_names = [name for name in weights if name not in critic_names]
    assert_loss_and_gradients_match(metrics["loss"], expected, learner, weights, value_names)
    priorities = [sum(compute_field(weights, [episode], "gain")) for episode in replayed]
    priorities += [priority for priority, _ in ranked[2:5]]
    assert superior_buffer.priorities == pytest.approx(sorted(priorities, reverse=True), rel=1e-4)


def test_gvr_without_shaping_and_replay_equals_qmix():
    gvr, qmix = make_learner("gvr", gvr={"shaping": False, "replay": False})[0], make_learner("qmix")[0]
    episodes = make_ragged_episodes(SPEC, [5, 9])
    losses = [float(learner.update(make_batch(episodes, learner), 0.0)["loss"]) for learner in (gvr, qmix)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    assert not gvr.config.needs_greedy_episodes(ALGORITHMS["gvr"])


def test_joint_actions_gather_utilities_of_their_rows():
    learner, _ = make_learner("qmix")
    batch = make_batch(make_ragged_episodes(SPEC, [2, 1]), learner)
    utilities = torch.arange(5.0)[None, :, None, None] * 10 + torch.arange(5.0).expand(3, 5)
    actual = JointActions.from_batch(batch).gather_utilities(utilities)[0]
    assert torch.equal(actual, torch.tensor([[0.0], [10], [30]]) + batch.actions)
