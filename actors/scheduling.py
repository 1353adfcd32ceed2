"""Which episodes each actor runs: its in-flight limit, its evaluation episodes and its episode seeds.

An episode is in flight from its start until the learner admits it to the replay buffer. An actor's quota is
the number of training episodes that it may still start. This module does not import torch.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qfleet.core.seeding import RandomStream, make_rng
from qfleet.protos.control_pb2 import ControlState


class EvaluationEpisodeId(NamedTuple):
    """Identifies one episode of the evaluation at environment step `step`."""

    step: int
    episode_index: int


@dataclass(frozen=True)
class ActorAssignment:
    """One actor's partition of a run's training and evaluation episodes."""

    rank: int
    """Index of the actor in `range(actor_count)`. A replacement actor keeps it."""
    actor_count: int
    max_in_flight: int
    """Maximum number of training episodes that this actor has in flight."""
    actor_id: int
    """Unique ID of the actor process. A replacement gets a new ID, and therefore a full quota."""

    def get_remaining_quota(self, control_state: ControlState, started_count: int) -> int:
        """Return the number of training episodes that this actor may start.

        `started_count` is the number that it has started, excluding aborted episodes.
        """
        return control_state.admitted_counts.get(self.actor_id, 0) + self.max_in_flight - started_count

    def iter_evaluation_episodes(
        self, control_state: ControlState, active_ranks: Sequence[int] | None
    ) -> Iterator[EvaluationEpisodeId]:
        """Yield this actor's pending evaluation episodes.

        Episodes are assigned round-robin to `active_ranks`, or to all ranks if that is None.
        """
        active_ranks = range(self.actor_count) if active_ranks is None else active_ranks
        for evaluation in control_state.evaluations if active_ranks else ():
            for index in evaluation.pending_indices:
                if active_ranks[index % len(active_ranks)] == self.rank:
                    yield EvaluationEpisodeId(evaluation.step, index)


def compute_max_in_flight(count: int, envs: int, episodes_per_update: int, max_lead: int) -> int:
    """Return the total in-flight limit of `count` actors with `envs` environments each, at most `max_lead`.

    The limit allows one running episode per environment, plus a queue of finished episodes: those of two
    updates, and at least one per actor. A learner that is not the bottleneck admits episodes at every
    update, so a longer queue would only increase the policy lag.
    """
    return min(count * envs + max(2 * episodes_per_update, count), max_lead)


def assign_actors(count: int, envs: int, episodes_per_update: int, max_lead: int) -> list[ActorAssignment]:
    """Return the assignments of `count` actors, which divide `compute_max_in_flight` evenly."""
    quotient, remainder = divmod(compute_max_in_flight(count, envs, episodes_per_update, max_lead), count)
    return [
        ActorAssignment(rank, count, quotient + (rank < remainder), actor_id=rank) for rank in range(count)
    ]


class EpisodeAttempt(NamedTuple):
    """Identifies one attempt at an episode of an `EpisodeSeedSequence`."""

    episode_number: int
    attempt_number: int
    """1 for the first attempt."""


class EpisodeSeedSequence:
    """Numbers one actor's episodes of one random stream, and seeds a random generator for each.

    An aborted episode is retried with a different seed, because its seed may always crash the simulator.
    """

    def __init__(self, seed: int, stream: RandomStream, actor_id: int) -> None:
        self._seed, self._stream, self._actor_id = seed, stream, actor_id
        self._first_number = self._next_number = 0
        self._retries = deque[EpisodeAttempt]()

    def start_at(self, first_number: int) -> None:
        """Number the episodes from `first_number`. Valid only while `is_unused`."""
        self._first_number = self._next_number = first_number

    @property
    def is_unused(self) -> bool:
        """Whether no episode has started."""
        return self._next_number == self._first_number

    @property
    def total_count(self) -> int:
        """`started_count` plus the episode numbers that `start_at` skipped."""
        return self._next_number - len(self._retries)

    @property
    def started_count(self) -> int:
        """Number of episodes that have started and were not aborted."""
        return self.total_count - self._first_number

    def start_episode(self) -> tuple[EpisodeAttempt, np.random.Generator]:
        """Return the oldest retry, or else the next episode, with its random generator."""
        if self._retries:
            attempt = self._retries.popleft()
        else:
            attempt = EpisodeAttempt(self._next_number, 1)
            self._next_number += 1
        rng = make_rng(
            self._seed, self._stream, attempt.attempt_number, self._actor_id, attempt.episode_number
        )
        return attempt, rng

    def abort_episode(self, attempt: EpisodeAttempt) -> None:
        """Queue a retry of the episode of `attempt`."""
        self._retries.append(EpisodeAttempt(attempt.episode_number, attempt.attempt_number + 1))
