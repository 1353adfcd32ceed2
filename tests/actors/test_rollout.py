"""Tests of `RolloutWorker`, with an in-process environment and scripted policies."""

import numpy as np

from qfleet.actors.action_selectors import ActionSelection, Exploration
from qfleet.actors.rollout import EpisodeRequest, RolloutFailure, RolloutWorker
from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import StepBatch
from qfleet.envs.pools.base import EnvFailure
from qfleet.formats.episode_schema import EpisodeField, EpisodeSchema
from qfleet.protos.episode_pb2 import EpisodeMetadata

SPEC = EnvSpec(n_agents=2, n_actions=3, obs_size=1, state_size=1, episode_limit=5)


class CountdownPool:
    """An `EnvPool` whose episodes last `seed` steps. The reward is the first agent's action."""

    def __init__(self, size):
        self.step_batch = StepBatch(SPEC, size)
        self.step_batch.available[:] = True
        self.ready_mask, self.reset_calls, self.failures = np.ones(size, bool), [], []
        self._remaining_steps, self._has_response = np.zeros(size, int), np.zeros(size, bool)

    def get_ready_mask(self):
        return self.ready_mask

    def reset(self, env_indices, seeds):
        self.reset_calls.append(env_indices.tolist())
        self._respond(env_indices, seeds)

    def step(self, env_indices, actions):
        self.step_batch.reward[env_indices] = actions[:, 0]
        self._respond(env_indices, self._remaining_steps[env_indices] - 1)

    def poll(self, timeout_s):
        failures, self.failures = self.failures, []
        self._has_response[[failure.env_index for failure in failures]] = False
        env_indices = np.flatnonzero(self._has_response)
        self._has_response[:] = False
        return env_indices, failures

    def _respond(self, env_indices, remaining_steps):
        self._remaining_steps[env_indices], self._has_response[env_indices] = remaining_steps, True
        self.step_batch.obs[env_indices] = remaining_steps[:, None, None]
        self.step_batch.terminated[env_indices] = remaining_steps == 0


class ConstantPolicy:
    """Always selects `action`, returns each of `extras` for every environment, and records its calls."""

    def __init__(self, action, **extras):
        self._action, self._extras = action, extras
        self.reset_indices, self.batches = [], []

    def reset_hidden_state(self, env_index):
        self.reset_indices.append(env_index)

    def select_actions(self, env_indices, obs, available, previous_actions, explorations):
        self.batches.append((env_indices.tolist(), previous_actions[:, 0].tolist()))
        shape = previous_actions.shape
        extras = {name: np.full(shape, value) for name, value in self._extras.items()}
        return ActionSelection(np.full(shape, self._action), extras)


def make_request(policy, length, tag):
    return EpisodeRequest(policy, length, Exploration(np.random.default_rng(0)), tag)


def run_until_idle(worker):
    """Return the finished episodes by tag, in the order in which they finished."""
    episodes = {}
    while worker.active_requests:
        for finished in worker.step(timeout_s=0)[0]:
            episodes[finished.tag] = worker.get_episode(finished, EpisodeMetadata(stats=finished.stats))
    return episodes


def test_start_episodes_consumes_one_request_per_idle_ready_env():
    pool, policy = CountdownPool(3), ConstantPolicy(0)
    worker = RolloutWorker(EpisodeSchema(SPEC), pool)
    requests = (make_request(policy, 2, tag) for tag in range(10))
    pool.ready_mask[1] = False
    worker.start_episodes(requests)
    pool.ready_mask[1] = True
    for _ in range(2):
        worker.start_episodes(requests)
    assert pool.reset_calls == [[0, 2], [1]]
    assert policy.reset_indices == [0, 2, 1]
    assert next(requests).tag == 3


def test_step_batches_by_policy_and_records_each_episode():
    worker = RolloutWorker(EpisodeSchema(SPEC), CountdownPool(3))
    first, second = ConstantPolicy(1), ConstantPolicy(2)
    worker.start_episodes(
        iter([make_request(first, 3, "a"), make_request(second, 2, "b"), make_request(first, 1, "c")])
    )
    episodes = run_until_idle(worker)
    assert first.batches == [([0, 2], [-1, -1]), ([0], [1]), ([0], [1])]
    assert second.batches == [([1], [-1]), ([1], [2])]
    returns = [(tag, episode.metadata.stats.total_reward) for tag, episode in episodes.items()]
    assert returns == [("c", 1), ("b", 4), ("a", 3)]
    assert episodes["b"].obs[:, 0, 0].tolist() == [2, 1, 0]
    assert episodes["b"].actions.tolist() == [[2, 2]] * 2
    assert worker.step_count == 6


def test_step_records_extras_per_policy():
    schema = EpisodeSchema(SPEC, [EpisodeField("log_probs", "float32", ("n_agents",))])
    worker = RolloutWorker(schema, CountdownPool(2))
    policies = {"training": ConstantPolicy(1, log_probs=-0.5), "evaluation": ConstantPolicy(1)}
    worker.start_episodes(make_request(policy, 2, tag) for tag, policy in policies.items())
    episodes = run_until_idle(worker)
    assert episodes["training"].extras["log_probs"].tolist() == [[-0.5, -0.5]] * 2
    assert not episodes["evaluation"].extras["log_probs"].any()


def test_env_failure_aborts_only_its_episode():
    pool, policy = CountdownPool(3), ConstantPolicy(1)
    worker = RolloutWorker(EpisodeSchema(SPEC), pool)
    aborted_request = make_request(policy, 3, "aborted")
    worker.start_episodes(iter([aborted_request, make_request(policy, 3, "finished")]))
    worker.step(timeout_s=0)
    pool.failures = [EnvFailure(0, "crash"), EnvFailure(2, "idle crash")]
    expected_failures = [RolloutFailure(aborted_request, "crash"), RolloutFailure(None, "idle crash")]
    assert worker.step(timeout_s=0) == ([], expected_failures)
    assert list(run_until_idle(worker)) == ["finished"]
