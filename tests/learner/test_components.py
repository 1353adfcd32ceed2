"""Custom agents, mixers, targets and losses in the learner."""

import json

import numpy as np
import pytest
import torch

import qfleet
from qfleet.actors.policy import Policy
from qfleet.bench.learner import make_random_episodes
from qfleet.cluster.plan import make_plan
from qfleet.cluster.warm_start import load_initial_weights
from qfleet.core.specs import EnvSpec
from qfleet.formats.weights import encode_weights
from qfleet.learner.config import LearnerConfig
from qfleet.learner.kernels.cpu.gru_autograd import CpuUnroll
from qfleet.learner.learner import Learner
from qfleet.learner.registry import ALGORITHMS
from qfleet.learner.state_dict import to_arrays
from tests.learner.test_update import make_batch
from tests.support.cli import REPOSITORY_ROOT, SMALL_RUN_OVERRIDES

SPEC = EnvSpec(3, 5, 7, 9, 20)
EPISODES = make_random_episodes(SPEC, [4, 1, 9])
AGENT, MIXER = "examples.lstm_agent:LstmAgent", "examples.attention_mixer:AttentionMixer"
LOSS, COMPONENTS = "examples.state_loss:PredictState", "tests.learner.example_components"


def run_first_update(algo, td_lambda=0.5, **settings):
    """Return a learner after one update on `EPISODES`, its initial weights and the update's metrics."""
    learner = Learner(SPEC, ALGORITHMS[algo], LearnerConfig(ensemble=2, device="cpu", **settings), seed=0)
    initial_weights = to_arrays(learner.online)
    return learner, initial_weights, learner.update(make_batch(EPISODES, learner), td_lambda)


def test_each_example_is_under_60_lines():
    assert all(len(path.read_text().splitlines()) < 60 for path in REPOSITORY_ROOT.glob("examples/*.py"))


@pytest.mark.parametrize(
    ("custom", "td_lambda", "built_in"),
    [
        ({"mixer": f"{COMPONENTS}:mix_by_sum"}, 0.5, {"mixer": "vdn"}),
        ({"mixer": "qfleet.learner.networks.mixers:QplexMixer"}, 0.5, {"mixer": "qplex"}),
        ({"target": f"{COMPONENTS}:compute_one_step_targets"}, 0.0, {}),
        ({"loss": f"{COMPONENTS}:compute_zero_loss"}, 0.5, {}),
        ({"agent": "qfleet.learner.networks.agent:GruAgent"}, 0.5, {}),
    ],
)
def test_custom_component_matches_equivalent_built_in(custom, td_lambda, built_in):
    expected = run_first_update("aeqmix", td_lambda, **built_in)[0]
    actual = run_first_update("aeqmix", **custom)[0]
    torch.testing.assert_close(actual.online.state_dict(), expected.online.state_dict())


@pytest.mark.parametrize("algo", ["aeqmix", "ow_qmix", "qtran", "iql", "gvr", "aefacmac"])
@pytest.mark.parametrize("agent", ["gru", AGENT])
def test_custom_components_train_and_log_under_every_algorithm_family(algo, agent):
    mixer = MIXER if ALGORITHMS[algo].mixer else None
    target, agent_args = f"{COMPONENTS}:log_td_lambda", {"width": 32} if agent == AGENT else {}
    learner, initial_weights, metrics = run_first_update(
        algo, 0.25, agent=agent, agent_args=agent_args, mixer=mixer, loss=LOSS, target=target
    )
    weights = to_arrays(learner.online)
    unchanged_names = [name for name in weights if np.array_equal(weights[name], initial_weights[name])]
    assert [name for name in unchanged_names if not (algo == "gvr" and name.startswith("critics."))] == []
    assert metrics["extra_loss"] == pytest.approx(0.1 * metrics["state_error"])
    assert (metrics["received_lambda"], "attention_entropy" in metrics) == (0.25, bool(mixer))
    assert isinstance(learner.kernels.unroll, CpuUnroll)
    # The kernel's backward pass leaves a free buffer, which shows that the kernel ran.
    assert bool(learner.kernels.unroll.free_buffers) == (agent == "gru")


def test_custom_agent_has_same_utilities_in_acting_and_training_and_distinct_members():
    learner, _, _ = run_first_update("aeqmix", agent=AGENT)
    policy, episode = Policy(SPEC, ALGORITHMS["aeqmix"], learner.config, size=2), EPISODES[0]
    policy.load_weights(encode_weights(to_arrays(learner.policy_network), 1))
    previous_actions = np.concatenate([np.full((1, 3), -1), episode.actions])
    acting_utilities = [
        policy.compute_utilities(np.array([1]), obs[None], actions[None])
        for obs, actions in zip(episode.obs, previous_actions, strict=True)
    ]
    utilities = learner.algorithm.unroll(learner.policy_network, make_batch(EPISODES, learner)).utilities
    torch.testing.assert_close(torch.cat(acting_utilities, dim=1), utilities[:, : len(acting_utilities)])
    assert not torch.allclose(*utilities)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            f"mixer={COMPONENTS}:mix_with_extra_axis",
            r"\[members, transitions\], here \[8, 26\], but returned \[8, 26, 1\]",
        ),
        (
            f"target={COMPONENTS}:compute_targets_with_extra_axis",
            r"\[transitions\], here \[23\], but returned \[23, 1\]",
        ),
        (f"target={COMPONENTS}:ScaledTarget", r"trainable parameters \(scale\).*learner.loss"),
        (f"loss={COMPONENTS}:compute_unreduced_loss", r"a scalar, here \[\], but returned \[8, 23\]"),
        (
            f"agent={COMPONENTS}:MissingAxisAgent",
            r"\[envs, agents, actions\], here \[3, 3, 9\], but returned \[3, 9\]",
        ),
        (f"agent={COMPONENTS}:WrongInputSizeMixer", "hidden_size"),
        (
            f"mixer={COMPONENTS}:WrongInputSizeMixer",
            r"(?s)example_components\.py.*self\.layer\(state\).*cannot be multiplied",
        ),
        (f"loss={COMPONENTS}:request_unknown_input", "parameter 'weight'.*batch, utilities, hidden"),
        (f"loss={COMPONENTS}:log_reserved_metric", "'epsilon' cannot name a metric"),
        (f"mixer={COMPONENTS}:mix_by_summ", "Did you mean 'mix_by_sum'"),
        ("mixer=no_such_file:Mixer", "No module 'no_such_file'"),
        ("mixer=mine.py", "an import path"),
        (f"mixer={MIXER} mixer_args.head=2", "Did you mean 'learner.mixer_args.heads'"),
        (
            f"mixer={MIXER} mixer_args.heads=many",
            "'learner.mixer_args.heads': 'many' should be a valid integer",
        ),
        ("mixer_args.heads=2", "learner.mixer is not a custom component"),
    ],
)
def test_invalid_component_is_reported_before_launch(tmp_path, overrides, message):
    with pytest.raises(qfleet.ConfigError, match=message):
        qfleet.train(*(f"learner.{override}" for override in overrides.split()), out=tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def train_short_run(output_directory, *overrides):
    settings = "env=matrix/3x3", "runtime=serial", "steps=200", "stop_at=30", "log_interval=50"
    qfleet.train(*SMALL_RUN_OVERRIDES, *settings, *overrides, out=output_directory, progress=False)


def test_nonfinite_custom_metric_is_counted_and_run_resumes(tmp_path):
    train_short_run(tmp_path, f"learner.loss={COMPONENTS}:log_nonfinite_metrics")
    qfleet.resume(tmp_path, stop_at=60, progress=False)
    text = (tmp_path / "metrics.jsonl").read_text()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]
    rows = [row for row in rows if "loss" in row]
    assert {row["finite_metric"] for row in rows} == {2.0}
    for name in "nan_metric", "auxiliary_loss":
        assert not any(name in row for row in rows)
        assert sum(row[f"{name}_nonfinite_count"] for row in rows) == qfleet.status(tmp_path)["updates"]


def test_target_with_frozen_parameters_is_accepted():
    overrides = f"learner.target={COMPONENTS}:ScaledTarget", "learner.target_args.trainable=false"
    make_plan(qfleet.load_config(*overrides))


def test_stored_run_with_trainable_target_parameters_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("qfleet.learner.dry_run.find_trainable_target_parameters", lambda _: [])
        train_short_run(tmp_path, f"learner.target={COMPONENTS}:ScaledTarget")
    qfleet.resume(tmp_path, stop_at=60, progress=False)
    assert qfleet.status(tmp_path)["env_steps"] == 60


def test_start_from_reports_unused_arrays(tmp_path):
    train_short_run(tmp_path / "qmix", "algo=qmix")
    config = qfleet.load_config(*SMALL_RUN_OVERRIDES, "env=matrix/3x3", "algo=vdn")
    messages = []
    load_initial_weights(make_plan(config), str(tmp_path / "qmix"), messages.append)
    assert len(messages) == 1
    assert "mixer.b1.bias" in messages[0]


def test_component_that_needs_positive_features_passes_validation():
    config = qfleet.load_config(f"learner.mixer={COMPONENTS}:mix_with_log_state")
    assert make_plan(config).spec.n_agents == 3


def test_entity_agent_requires_entity_layout(tmp_path):
    with pytest.raises(qfleet.ConfigError, match="matrix/3x3 has none"):
        qfleet.train("env=matrix/3x3", "learner.agent=entity", out=tmp_path / "run")
