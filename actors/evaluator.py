"""An actor's side of the evaluation protocol: it loads weight snapshots and reports episode results."""

import time
from collections.abc import Callable, Sequence

from qfleet.actors.evaluation_queue import EvaluationQueue
from qfleet.actors.policy import Policy
from qfleet.actors.scheduling import EvaluationEpisodeId
from qfleet.messaging.control_channel import ControlChannel
from qfleet.protos.control_pb2 import EvaluationResult
from qfleet.protos.episode_pb2 import EpisodeStats

_RESEND_INTERVAL_S = 2.0
"""A result still pending after this time is resent: a restart of the channel's store may have lost it."""


class Evaluator:
    """Connects an `EvaluationQueue` to the control channel.

    `make_policy` returns a new greedy policy, into which the evaluator loads one snapshot.
    """

    def __init__(self, seed: int, channel: ControlChannel, make_policy: Callable[[], Policy]) -> None:
        self._channel, self._make_policy = channel, make_policy
        self._snapshots: dict[int, Policy] = {}
        self._sent_results: dict[EvaluationEpisodeId, tuple[EpisodeStats, float]] = {}
        self.queue = EvaluationQueue(seed, self._get_snapshot)

    def update_requests(self, pending_ids: Sequence[EvaluationEpisodeId]) -> None:
        """Queue `pending_ids`, and drop the snapshots and results of other episodes.

        Results that were sent more than `_RESEND_INTERVAL_S` ago and are still pending are resent.
        """
        self.queue.set_pending(pending_ids)
        self._snapshots = {step: self._snapshots[step] for step, _ in pending_ids if step in self._snapshots}
        self._sent_results = {id: self._sent_results[id] for id in pending_ids if id in self._sent_results}
        for id, (stats, sent_s) in self._sent_results.items():
            if time.monotonic() - sent_s > _RESEND_INTERVAL_S:
                self.report_result(id, stats)

    def report_result(self, id: EvaluationEpisodeId, stats: EpisodeStats) -> None:
        """Send the `stats` of episode `id` to the learner, and keep them while the episode is pending."""
        self._channel.push_result(EvaluationResult(step=id.step, index=id.episode_index, stats=stats))
        self._sent_results[id] = stats, time.monotonic()

    def _get_snapshot(self, step: int) -> Policy | None:
        if step not in self._snapshots:
            if (weights := self._channel.get_weights(step)) is None:
                return None  # The evaluation has finished, or the learner has yet to republish its snapshot.
            self._snapshots[step] = self._make_policy()
            self._snapshots[step].load_weights(weights)
        return self._snapshots[step]
