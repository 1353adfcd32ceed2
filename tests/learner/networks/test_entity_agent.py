"""The entity agent's symmetries, and the agreement of its policy, kernel and reference implementations."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from qfleet.actors.policy import Policy
from qfleet.bench.learner import make_random_episodes, make_update_function
from qfleet.core.specs import Block, Entities, EnvSpec
from qfleet.envs.smac_scenarios import parse_scenario
from qfleet.formats import weights
from qfleet.learner.config import LearnerConfig
from qfleet.learner.kernels.dispatch import get_reference_kernels
from qfleet.learner.learner import Learner
from qfleet.learner.networks.entity_agent import EntityAgent
from qfleet.learner.registry import ALGORITHMS
from qfleet.learner.state_dict import to_arrays
from tests.learner.test_update import make_batch

SPEC = parse_scenario("terran_4_vs_5").spec
ENEMIES, ALLIES, HEALER_FEATURE = SPEC.entities.enemies, SPEC.entities.allies, SPEC.entities.healer_feature
IS_HEALER = torch.tensor([True, False, False, True])
CONFIG = LearnerConfig(agent="entity", ensemble=2)


def make_histories(step_count=4, env_count=3):
    """Return random observations and previous actions, with time as the first axis."""
    rng = torch.Generator().manual_seed(0)
    obs = torch.randn(step_count, env_count, SPEC.n_agents, SPEC.obs_size, generator=rng)
    obs[..., HEALER_FEATURE] = IS_HEALER
    obs[1, :, :, ENEMIES.start : ENEMIES.start + ENEMIES.size] = 0  # The first enemy is invisible.
    return obs, torch.randint(-1, 10, obs.shape[:3], generator=rng)


@torch.no_grad()
def compute_utilities(obs, previous_actions):
    """Step a new agent through the histories, and return its utilities [steps, M, envs, n, m]."""
    torch.manual_seed(0)
    agent, hidden, utilities = EntityAgent(SPEC, 2, 16), torch.zeros(2, *obs.shape[1:3], 16), []
    for step_obs, step_actions in zip(obs, previous_actions, strict=True):
        values, hidden = agent.step(step_obs, step_actions, hidden)
        utilities.append(values)
    return torch.stack(utilities)


def permute_entities(obs, block, order):
    obs = obs.clone()
    rows = obs[..., block.start : block.feature_indices.stop].unflatten(-1, (block.count, block.size))
    rows.copy_(rows[..., order, :])
    return obs


def test_permuting_enemies_permutes_only_attack_utilities():
    (obs, previous_actions), order = make_histories(), torch.tensor([3, 0, 4, 2, 1])
    actions = torch.cat([torch.arange(6), 6 + order])
    permuted_actions = torch.where(
        IS_HEALER | (previous_actions < 0), previous_actions, actions.argsort()[previous_actions]
    )
    before, after = (
        compute_utilities(obs, previous_actions),
        compute_utilities(permute_entities(obs, ENEMIES, order), permuted_actions),
    )
    torch.testing.assert_close(after[..., ~IS_HEALER, :], before[..., ~IS_HEALER, :][..., actions])
    torch.testing.assert_close(after[..., IS_HEALER, :], before[..., IS_HEALER, :])
    assert (after - before)[..., ~IS_HEALER, 6:].abs().mean() > 0.01


@pytest.mark.parametrize("agent", range(4))
def test_permuting_allies_permutes_only_heal_utilities(agent):
    (obs, previous_actions), order = make_histories(), torch.tensor([2, 0, 1])
    heal_actions, actions = (
        torch.tensor([6 + j for j in range(4) if j != agent]),
        torch.arange(SPEC.n_actions),
    )
    if IS_HEALER[agent]:
        actions[heal_actions] = heal_actions[order]
    permuted_actions = torch.where(
        previous_actions < 0, previous_actions, actions.argsort()[previous_actions]
    )
    before = compute_utilities(obs, previous_actions)[..., agent, :]
    after = compute_utilities(permute_entities(obs, ALLIES, order), permuted_actions)[..., agent, :]
    torch.testing.assert_close(after, before[..., actions])
    assert bool((after - before).abs().max() > 0.01) == IS_HEALER[agent]


def make_episodes(spec):
    episodes = make_random_episodes(spec, [5, 1, 9, 3])
    if spec == SPEC:
        episodes = [replace(episode, obs=episode.obs * (episode.obs > -0.5)) for episode in episodes]
    return episodes


LAYOUTS = {
    "healers": SPEC,
    "no allies": parse_scenario("zerg_1_vs_2").spec,
    "both groups targeted": EnvSpec(3, 9, 13, 4, 9, Entities(Block(7, 2, 3, 1), Block(1, 2, 2, 4))),
    "no targeted action": EnvSpec(3, 4, 13, 4, 9, Entities(Block(7, 2, 3), Block(1, 2, 2))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_policy_kernel_and_reference_outputs_match(device, layout):
    spec, notices, config = LAYOUTS[layout], [], CONFIG.model_copy(update={"device": device})
    assert spec.entities.get_validation_error(spec) is None
    episodes, learner = make_episodes(spec), Learner(spec, ALGORITHMS["aeqmix"], config, 0, notices.append)
    batch, agent = make_batch(episodes, learner), learner.online.agent
    actual, expected = (
        agent.unroll(batch, kernels.unroll).utilities
        for kernels in (learner.kernels, get_reference_kernels(False))
    )
    gradients = [torch.autograd.grad(q.square().mean(), list(agent.parameters())) for q in (actual, expected)]
    torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]), atol=1e-4, rtol=1e-4)

    policy, episode = Policy(spec, ALGORITHMS["aeqmix"], config, size=2), episodes[0]
    policy.load_weights(weights.encode_weights(to_arrays(agent), 0))
    previous_actions = np.concatenate([np.full((1, spec.n_agents), -1), episode.actions])
    stepwise = [
        policy.compute_utilities(np.array([1]), obs[None], actions[None])
        for obs, actions in zip(episode.obs, previous_actions, strict=True)
    ]
    torch.testing.assert_close(
        torch.cat(stepwise, dim=1), actual[:, : len(stepwise)].cpu(), atol=1e-4, rtol=1e-4
    )
    assert notices == []


@pytest.mark.parametrize("algo", ["aeqmix", "vdn", "qplex", "ow_qmix", "qtran", "gvr", "facmac"])
def test_each_algorithm_family_updates_all_parameters(device, algo):
    notices = []
    learner = Learner(SPEC, ALGORITHMS[algo], CONFIG.model_copy(update={"device": device}), 0, notices.append)
    before = to_arrays(learner.online.agent)
    make_update_function(learner, make_episodes(SPEC), update_count=3)()
    for name, array in to_arrays(learner.online.agent).items():
        assert 0 < np.abs(array - before[name]).max() < 0.1
    assert notices == []
