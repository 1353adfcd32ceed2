"""The keys of a checkpoint's arrays, and a restore with missing or unexpected ones."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from qfleet.core.errors import CorruptDataError
from qfleet.learner.algorithms.base import UpdateContext
from qfleet.learner.config import LearnerConfig
from qfleet.learner.kernels.dispatch import get_reference_kernels
from qfleet.learner.learner import Learner
from qfleet.learner.registry import ALGORITHMS
from qfleet.learner.state_dict import to_arrays
from tests.learner.algorithms.test_losses import to_device_episodes
from tests.learner.test_update import SPEC, make_batch, make_ragged_episodes

DIAGNOSTICS = dict.fromkeys(("target_error", "variance", "unseen", "central_q"), True)
CASES = {
    **{algo: (algo, {}) for algo in ("qmix", "qplex", "ow_qmix", "qtran", "iql", "facmac", "maddpg", "gvr")},
    "rmsprop": ("vdn", {"optimiser": "rmsprop"}),
    "diagnostics": ("vdn", {"diagnostics": DIAGNOSTICS}),
}
STORED_KEYS = Path(__file__).with_name("stored_keys.txt")
"""The keys of checkpoint format 1. A line changes only together with a migration of stored runs."""


def make_learner(case):
    algo, settings = CASES[case]
    config = LearnerConfig.parse({"ensemble": 2, "hidden": 4, "device": "cpu"} | settings)
    return Learner(SPEC, ALGORITHMS[algo], config, seed=0, kernels=get_reference_kernels(False))


@cache
def compute_state(case, has_greedy_episodes=True):
    """Return the checkpoint state of the learner of `case` after one update."""
    learner, episodes = make_learner(case), make_ragged_episodes(SPEC, [3])
    new_episodes = to_device_episodes(episodes, learner)
    learner.update(
        make_batch(episodes, learner),
        0.5,
        UpdateContext(0.1, new_episodes, new_episodes * has_greedy_episodes),
    )
    return learner.get_state()


def describe_keys(case):
    """Return a line for each stateful item. An optimizer's `*avg` keys include their shapes."""
    state, names_by_item = compute_state(case), {}
    for key, array in sorted(state.items()):
        item, _, name = key.partition("/")
        names_by_item.setdefault(item, []).append(name + str(list(array.shape)) * name.endswith("avg"))
    assert names_by_item.pop("target") == names_by_item["online"]
    return [f"{case} {item}/ {' '.join(names)}" for item, names in names_by_item.items()]


@pytest.mark.parametrize("case", CASES)
def test_stored_keys_are_unchanged(case):
    expected = [line for line in STORED_KEYS.read_text().splitlines() if line.startswith(f"{case} ")]
    assert describe_keys(case) == expected


@pytest.mark.parametrize("case", CASES)
def test_restore_loads_every_array(case):
    learner = make_learner(case)
    learner.set_state(learner.get_state(), update_count=0)
    learner.set_state(compute_state(case), update_count=1)
    np.testing.assert_equal(learner.get_state(), compute_state(case))


def test_gvr_state_restores_before_first_critic_step():
    make_learner("gvr").set_state(compute_state("gvr", has_greedy_episodes=False), update_count=1)


@pytest.mark.parametrize(
    ("case", "prefix"),
    [
        ("qmix", "descent/"),
        ("qmix", "descent/3."),
        ("qmix", "descent/3.exp_avg_sq"),
        ("rmsprop", "descent/0.square_avg"),
        ("facmac", "actor_descent/"),
        ("gvr", "critic_descent/"),
        ("gvr", "greedy/0.obs"),
        ("gvr", "superior/priorities"),
        ("diagnostics", "CentralQ.descent/"),
        ("diagnostics", "Unseen.joint/"),
    ],
)
def test_restore_error_names_the_missing_key(case, prefix):
    state = {key: array for key, array in compute_state(case).items() if not key.startswith(prefix)}
    with pytest.raises(CorruptDataError, match=f"missing keys {re.escape(prefix)}"):
        make_learner(case).set_state(state, update_count=1)


@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("qmix", "optimiser/0.step"),
        ("qmix", "CentralQ.descent/0.step"),
        ("qmix", "descent/99.step"),
        ("rmsprop", "descent/0.exp_avg"),
        ("gvr", "greedy/1.obs"),
        ("diagnostics", "Unseen.joint/extra"),
    ],
)
def test_restore_error_names_the_unexpected_key(case, key):
    with pytest.raises(CorruptDataError, match=f"unexpected keys {re.escape(key)}"):
        make_learner(case).set_state(compute_state(case) | {key: np.zeros((), np.float32)}, update_count=1)


def test_load_weights_requires_complete_networks():
    learner = make_learner("qmix")
    agent = {key: array for key, array in to_arrays(learner.online).items() if key.startswith("agent.")}
    learner.load_weights(agent)
    agent["agent.renamed.bias"] = agent.pop("agent.output.bias")
    message = r"missing keys agent\.output\.bias; unexpected keys agent\.renamed\.bias"
    with pytest.raises(CorruptDataError, match=message):
        learner.load_weights(agent)
