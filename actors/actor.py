"""The training actor: a rollout worker connected to the learner and the replay service."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qfleet.actors.action_selectors import Exploration
from qfleet.actors.evaluator import Evaluator
from qfleet.actors.policy import Policy
from qfleet.actors.rollout import (
    EpisodeRequest,
    FinishedEpisode,
    RolloutFailure,
    RolloutWorker,
    make_episode_request,
)
from qfleet.actors.scheduling import (
    ActorAssignment,
    EpisodeAttempt,
    EpisodeSeedSequence,
    EvaluationEpisodeId,
)
from qfleet.core.seeding import RandomStream
from qfleet.formats.episode import GREEDY_ACTOR_OFFSET, EpisodeId, encode_episode
from qfleet.messaging.control_channel import ControlChannel
from qfleet.messaging.events import EnvRestartEvent, EventSink
from qfleet.protos.control_pb2 import ControlState
from qfleet.protos.episode_pb2 import EpisodeMetadata
from qfleet.replay_service.interface import EpisodeWriter


class _ReplayEpisodeTag(NamedTuple):
    """Identifies a training or greedy episode, which goes to replay."""

    attempt: EpisodeAttempt
    weights_version: int
    """Version of the policy's weights at the start of the episode."""
    is_greedy: bool


type EpisodeTag = _ReplayEpisodeTag | EvaluationEpisodeId


class Actor:
    """Runs the episodes that the learner's control state allows, and writes them to replay.

    Evaluation episodes have priority over the others, and use the snapshots of `evaluator`, not `policy`.
    While the quota allows fewer than `min_active_envs` concurrent episodes and none is an evaluation, the
    actor waits for more quota instead of stepping. If `greedy_every` is set, a greedy episode starts before
    the first training episode and after every `greedy_every` of them; greedy episodes use no quota.
    """

    def __init__(
        self,
        assignment: ActorAssignment,
        seed: int,
        worker: RolloutWorker[EpisodeTag],
        policy: Policy,
        evaluator: Evaluator,
        writer: EpisodeWriter,
        channel: ControlChannel,
        emit_event: EventSink,
        min_active_envs: int = 1,
        greedy_every: int | None = None,
    ) -> None:
        self._assignment, self._worker, self._policy, self._evaluator = assignment, worker, policy, evaluator
        self._writer, self._channel, self._emit_event = writer, channel, emit_event
        self._min_active_envs, self._greedy_every = min_active_envs, greedy_every
        self._control_state = ControlState()
        self._training_seeds = EpisodeSeedSequence(seed, RandomStream.TRAINING, assignment.actor_id)
        self._greedy_seeds = EpisodeSeedSequence(seed, RandomStream.GREEDY, assignment.actor_id)
        self._sent_counts = Counter[int]()
        self._restart_count = 0
        self._idle_s = 0.0

    @property
    def is_finished(self) -> bool:
        """Whether the last control state said that training has finished."""
        return self._control_state.finished

    def sync_with_learner(self, active_ranks: Sequence[int] | None = None) -> None:
        """Read the latest control state, and load newer weights for all environments at once.

        `active_ranks` are the ranks that have a running actor. None means all ranks.
        """
        state = self._channel.get_state()
        if state is None:
            return
        self._writer.update_routing(state.shard_addresses, state.admitted_counts)
        # Checked until the first episode starts, not once: a resumed learner may request evaluations
        # before it has admitted its backlog of episodes from earlier generations.
        if state.episodes and self._training_seeds.is_unused and self._greedy_seeds.is_unused:
            self._training_seeds.start_at(state.episodes)
            self._greedy_seeds.start_at(state.episodes // (self._greedy_every or 1) + 1)
        self._control_state = state
        if state.weights_version > self._policy.version and (weights := self._channel.get_weights()):
            self._policy.load_weights(weights)
        self._evaluator.update_requests(list(self._assignment.iter_evaluation_episodes(state, active_ranks)))

    def step(self, timeout_s: float, evaluations_only: bool = False) -> bool:
        """Start the allowed episodes, and step the environments that respond within `timeout_s`.

        Returns False if the actor was idle. With `evaluations_only`, no other episodes start.
        """
        if self._policy.version >= 0:
            self._worker.start_episodes(self._iter_requests(evaluations_only))
        active_requests = self._worker.active_requests
        if 0 < len(active_requests) < self._min_active_envs and not any(
            isinstance(request.tag, EvaluationEpisodeId) for request in active_requests.values()
        ):
            time.sleep(timeout_s)
            self._idle_s += timeout_s
            return False
        is_idle, start_s = not active_requests, time.monotonic()
        finished_episodes, failures = self._worker.step(timeout_s)
        if is_idle:
            self._idle_s += time.monotonic() - start_s
        for failure in failures:
            self._handle_failure(failure)
        for finished in finished_episodes:
            self._send_episode(finished)
        return not is_idle

    def get_metrics(self) -> dict[str, float]:
        """Return the values of the `qfleet_actor_*` Prometheus series."""
        return {
            "steps_total": self._worker.step_count,
            "episodes_total": self._sent_counts.total(),
            "simulator_restarts_total": self._restart_count,
            "idle_seconds_total": self._idle_s,
            "envs": self._worker.env_count,
            "playing_envs": len(self._worker.active_requests),
            "weights_version": self._policy.version,
        }

    def _iter_requests(self, evaluations_only: bool) -> Iterator[EpisodeRequest[EpisodeTag]]:
        """Yield the episodes that may start now, by priority. Each counts as started once it is yielded."""
        training, greedy = self._training_seeds, self._greedy_seeds
        while True:
            if request := self._evaluator.queue.pop_request():
                yield request
            elif evaluations_only:
                return
            elif self._greedy_every and greedy.total_count * self._greedy_every <= training.total_count:
                yield self._make_replay_request(is_greedy=True)
            elif self._assignment.get_remaining_quota(self._control_state, training.started_count) > 0:
                yield self._make_replay_request(is_greedy=False)
            else:
                return

    def _get_seed_sequence(self, is_greedy: bool) -> EpisodeSeedSequence:
        return self._greedy_seeds if is_greedy else self._training_seeds

    def _make_replay_request(self, is_greedy: bool) -> EpisodeRequest[EpisodeTag]:
        attempt, rng = self._get_seed_sequence(is_greedy).start_episode()
        exploration = Exploration(rng, 0.0 if is_greedy else self._control_state.epsilon, is_greedy)
        tag = _ReplayEpisodeTag(attempt, self._policy.version, is_greedy)
        return make_episode_request(self._policy, exploration, tag)

    def _send_episode(self, finished: FinishedEpisode[EpisodeTag]) -> None:
        """Report an evaluation episode's result, or write any other episode to replay."""
        tag = finished.tag
        if isinstance(tag, EvaluationEpisodeId):
            self._evaluator.report_result(tag, finished.stats)
            return
        sender_id = self._assignment.actor_id + GREEDY_ACTOR_OFFSET * tag.is_greedy
        id = EpisodeId(self._channel.generation, sender_id, self._sent_counts[sender_id])
        metadata = EpisodeMetadata(key=id.key, stats=finished.stats, weights_version=tag.weights_version)
        self._writer.insert(id, encode_episode(self._worker.get_episode(finished, metadata)))
        self._sent_counts[sender_id] += 1

    def _handle_failure(self, failure: RolloutFailure[EpisodeTag]) -> None:
        """Report an environment restart, and queue a retry of the aborted episode, which is discarded."""
        if (request := failure.aborted_request) is not None:
            if isinstance(request.tag, EvaluationEpisodeId):
                self._evaluator.queue.abort_episode(request.tag)
            else:
                self._get_seed_sequence(request.tag.is_greedy).abort_episode(request.tag.attempt)
        self._restart_count += 1
        self._emit_event(
            EnvRestartEvent(self._assignment.rank, failure.cause, has_aborted_episode=request is not None)
        )
