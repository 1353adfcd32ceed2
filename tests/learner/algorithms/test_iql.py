"""IQL's defaults, and its per-agent values in custom components and diagnostics."""

import pytest
import torch

import qfleet
from tests.learner.algorithms.test_losses import TD_LAMBDA, average_step_terms, copy_weights, make_learner
from tests.learner.test_diagnostics import run_update
from tests.learner.test_update import SPEC, make_ragged_episodes
from tests.reference import stepwise_reference as reference

COMPONENTS = "tests.learner.example_components"


def get_training_settings(*overrides):
    return qfleet.load_config(*overrides).model_dump(exclude={"out", "algo", "preset"})


@pytest.mark.parametrize("env", ["smac/2s3z", "smacv2/zerg_5_vs_5", "skirmish/terran_5_vs_5"])
def test_defaults_on_large_task_are_pymarl_settings(env):
    expected = get_training_settings(f"env={env}", "algo=qmix", "preset=classic")
    assert get_training_settings(f"env={env}", "algo=iql") == expected


@pytest.mark.parametrize("env", ["skirmish/quickstart", "matrix/3x3", "predator_prey/small"])
def test_defaults_on_small_task_equal_those_of_qmix(env):
    assert get_training_settings(f"env={env}", "algo=iql") == get_training_settings(f"env={env}", "algo=qmix")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mixer=vdn", "algo=iql has no mixer"),
        (f"mixer={COMPONENTS}:mix_by_sum", "algo=iql has no mixer"),
        ("mixers=2", "not of iql"),
        ("bootstrap=mean", "not of iql"),
        ("mixer_dropout=0.1", "not of iql"),
    ],
)
def test_mixer_settings_and_ablations_are_rejected(override, message):
    with pytest.raises(qfleet.ConfigError, match=message):
        qfleet.load_config("algo=iql", f"learner.{override}")


def test_custom_target_is_called_with_one_agent_at_a_time():
    episodes = make_ragged_episodes(SPEC, [4, 1, 7])
    expected = run_update(make_learner("iql")[0], episodes)
    actual = run_update(make_learner("iql", target=f"{COMPONENTS}:compute_targets_in_loop")[0], episodes)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_custom_loss_receives_per_agent_values_and_targets():
    learner, _ = make_learner("iql", ensemble=2, loss=f"{COMPONENTS}:compute_absolute_error")
    shapes = {}
    learner.online.extra[0].register_forward_pre_hook(
        lambda module, args, inputs: shapes.update({name: value.shape for name, value in inputs.items()}),
        with_kwargs=True,
    )
    metrics = run_update(learner, make_ragged_episodes(SPEC, [4, 7]))
    assert shapes == {"values": (2, SPEC.n_agents, 11), "targets": (SPEC.n_agents, 11)}
    assert metrics["extra_loss"] == pytest.approx(metrics["td_error_abs"])


def test_ensemble_variance_is_averaged_over_agents(device):
    learner, _ = make_learner("iql", device, ensemble=4, diagnostics={"variance": True})
    episodes = make_ragged_episodes(SPEC, [4, 6, 2])
    online, target = copy_weights(learner.online), copy_weights(learner.target)

    def compute_variances(episode):
        bootstraps = torch.stack(reference.compute_iql_bootstraps(online, target, episode))
        return bootstraps[:, 1 : -1 if episode.terminated else None].var(dim=2).mean(dim=0) / 4

    expected = average_step_terms(episodes, compute_variances).item()
    assert run_update(learner, episodes)["ensemble_variance"] == pytest.approx(expected, rel=1e-4)


def test_target_error_compares_each_agent_with_team_return(device):
    learner, _ = make_learner("iql", device, diagnostics={"target_error": True})
    greedy_episodes = make_ragged_episodes(SPEC, [2, 3, 5, 1] * 4)
    actual = run_update(learner, make_ragged_episodes(SPEC, [4]), greedy_episodes=greedy_episodes)
    online, target = copy_weights(learner.online), copy_weights(learner.target)
    episodes = [reference.to_tensors(episode) for episode in greedy_episodes]
    errors = [
        reference.compute_lambda_targets(
            episode, bootstraps[:, 0], 0.9, TD_LAMBDA, truncation_is_terminal=True
        )
        - reference.compute_returns(episode, 0.9)
        for episode in episodes
        for bootstraps in reference.compute_iql_bootstraps(online, target, episode)
    ]
    mean_return = torch.cat([reference.compute_returns(episode, 0.9) for episode in episodes]).mean()
    assert actual["tee"] == pytest.approx((torch.cat(errors) / mean_return).abs().mean().item(), rel=1e-4)
