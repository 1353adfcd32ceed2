"""The rollout loop, shared by training actors and by `qfleet eval`, `watch`, `bench` and `doctor`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from qfleet.actors.action_selectors import ActionSelection, Exploration
from qfleet.actors.recorder import EpisodeRecorder
from qfleet.envs.interface import EnvIndices
from qfleet.envs.pools.base import EnvPool
from qfleet.formats.episode import Episode
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.protos.episode_pb2 import EpisodeMetadata, EpisodeStats


class RolloutPolicy(Protocol):
    """A policy with one recurrent state for each environment of a pool."""

    def reset_hidden_state(self, env_index: int) -> None:
        """Reset the state of environment `env_index` for a new episode."""

    def select_actions(
        self,
        env_indices: EnvIndices,
        obs: NDArray[np.float32],
        available: NDArray[np.bool_],
        previous_actions: NDArray[np.int64],
        explorations: Sequence[Exploration],
    ) -> ActionSelection:
        """Advance the states of `env_indices` by one step and select their actions.

        Every other argument has one entry per index. `previous_actions` is -1 in an episode's first step.
        """


@dataclass(frozen=True, slots=True)
class EpisodeRequest[TagT]:
    """An episode to run."""

    policy: RolloutPolicy
    env_seed: int
    exploration: Exploration
    tag: TagT
    """The caller's identifier, which the worker returns when the episode finishes or is aborted."""


def make_episode_request[TagT](
    policy: RolloutPolicy, exploration: Exploration, tag: TagT
) -> EpisodeRequest[TagT]:
    """Return a request whose environment seed is the first sample of `exploration.rng`."""
    return EpisodeRequest(policy, int(exploration.rng.integers(2**31)), exploration, tag)


class FinishedEpisode[TagT](NamedTuple):
    """An episode that terminated or was truncated."""

    tag: TagT
    env_index: int
    stats: EpisodeStats


class RolloutFailure[TagT](NamedTuple):
    """A crash or timeout of an environment, which the pool restarts."""

    aborted_request: EpisodeRequest[TagT] | None
    """The episode that was aborted, or None if the environment was idle."""
    cause: str


class RolloutWorker[TagT]:
    """Runs requested episodes in an environment pool, with one batched forward pass per policy and step.

    The caller decides which episodes to run and what to do with them, and closes the pool.
    """

    def __init__(self, schema: EpisodeSchema, pool: EnvPool) -> None:
        self._pool = pool
        self._recorder = EpisodeRecorder(schema, pool.step_batch)
        self._n_agents = schema.spec.n_agents
        self.env_count = pool.step_batch.size
        self.active_requests: dict[int, EpisodeRequest[TagT]] = {}
        """The running episodes by environment index. Callers must not modify it."""
        self.step_count = 0
        """Number of environment steps so far, including those of aborted episodes."""

    def start_episodes(self, requests: Iterator[EpisodeRequest[TagT]]) -> None:
        """Start one of `requests` in each idle, ready environment, with one batched reset. Does not block.

        No request is consumed unless there is an environment for it, so `requests` may be endless.
        """
        if len(self.active_requests) == self.env_count:
            return
        env_indices, seeds = [], []
        for env_index in np.flatnonzero(self._pool.get_ready_mask()).tolist():
            if env_index in self.active_requests:
                continue
            if (request := next(requests, None)) is None:
                break
            self.active_requests[env_index] = request
            request.policy.reset_hidden_state(env_index)
            self._recorder.start_episode(env_index)
            env_indices.append(env_index)
            seeds.append(request.env_seed)
        if env_indices:
            self._pool.reset(np.array(env_indices), np.array(seeds))

    def step(self, timeout_s: float) -> tuple[list[FinishedEpisode[TagT]], list[RolloutFailure[TagT]]]:
        """Poll the pool for up to `timeout_s`, and send actions to the environments that responded.

        Returns the episodes that finished and the environments that failed, each in the pool's order.
        """
        env_indices, env_failures = self._pool.poll(timeout_s)
        failures = [
            RolloutFailure(self.active_requests.pop(failure.env_index, None), failure.cause)
            for failure in env_failures
        ]
        if not len(env_indices):
            return [], failures
        has_ended = self._recorder.record_observations(env_indices)
        if len(continuing_indices := env_indices[~has_ended]):
            self._send_actions(continuing_indices)
        finished = [
            FinishedEpisode(self.active_requests.pop(index).tag, index, self._recorder.get_stats(index))
            for index in env_indices[has_ended].tolist()
        ]
        return finished, failures

    def get_episode(self, finished: FinishedEpisode[TagT], metadata: EpisodeMetadata) -> Episode:
        """Return the data of `finished`, as views that are valid until the next `start_episodes`."""
        return self._recorder.get_episode(finished.env_index, metadata)

    def _send_actions(self, env_indices: EnvIndices) -> None:
        requests = [self.active_requests[env_index] for env_index in env_indices.tolist()]
        rows_by_policy: dict[RolloutPolicy, list[int]] = defaultdict(list)
        for row, request in enumerate(requests):
            rows_by_policy[request.policy].append(row)
        step_batch = self._pool.step_batch
        actions = np.empty((len(env_indices), self._n_agents), np.int64)
        selections = []
        for policy, rows in rows_by_policy.items():
            policy_indices = env_indices[rows]
            selection = policy.select_actions(
                policy_indices,
                step_batch.obs[policy_indices],
                step_batch.available[policy_indices],
                self._recorder.previous_actions[policy_indices],
                [requests[row].exploration for row in rows],
            )
            actions[rows] = selection.actions
            selections.append((policy_indices, selection))
        self._pool.step(env_indices, actions)  # Before recording, so that subprocesses start at once.
        for policy_indices, selection in selections:
            self._recorder.record_actions(policy_indices, selection.actions, selection.extras)
        self.step_count += len(env_indices)
