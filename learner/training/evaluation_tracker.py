"""The learner's record of the pending evaluations and of the best evaluation so far."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from qfleet.core.counters import EvaluationPoint
from qfleet.core.metrics import summarize_evaluation
from qfleet.formats import weights
from qfleet.formats.manifest import ScoredEvaluation
from qfleet.formats.weights import Arrays
from qfleet.messaging.control_channel import ControlChannel
from qfleet.messaging.events import BestWeightsEvent, EventSink, MetricsEvent
from qfleet.protos.control_pb2 import EvaluationRequest, Weights
from qfleet.protos.episode_pb2 import EpisodeStats

MAX_PENDING_EVALUATIONS = 3
"""Training blocks at an evaluation point while this many evaluations are pending."""


@dataclass
class _PendingEvaluation:
    point: EvaluationPoint
    snapshot: Weights
    stats_by_index: dict[int, EpisodeStats] = field(default_factory=dict)


class EvaluationTracker:
    """Publishes snapshots of the weights, and collects the results of `episode_count` episodes for each.

    An evaluation is recorded once all its episodes have results and all earlier evaluations are recorded.
    """

    def __init__(self, channel: ControlChannel, episode_count: int, emit_event: EventSink) -> None:
        self._channel, self._episode_count, self._emit_event = channel, episode_count, emit_event
        self._pending: dict[int, _PendingEvaluation] = {}
        self.best: ScoredEvaluation | None = None
        self._best_snapshot = Weights()

    @property
    def pending_count(self) -> int:
        """The number of evaluations that have started and are not yet recorded."""
        return len(self._pending)

    @property
    def pending_points(self) -> list[EvaluationPoint]:
        """The points of the pending evaluations, in step order."""
        return [pending.point for pending in self._pending.values()]

    def start_evaluation(self, point: EvaluationPoint, snapshot: Weights) -> None:
        """Publish `snapshot`, and add `point` to the pending evaluations."""
        self._channel.publish_weights(snapshot, point.step)
        self._pending[point.step] = _PendingEvaluation(point, snapshot)

    def republish_snapshots(self) -> None:
        """Publish the snapshots of all pending evaluations again, after the store has restarted."""
        for step, pending in self._pending.items():
            self._channel.publish_weights(pending.snapshot, step)

    def get_requests(self) -> list[EvaluationRequest]:
        """Return a request for each pending evaluation, listing the episodes that have no result."""
        indices = range(self._episode_count)
        return [
            EvaluationRequest(
                step=step, pending_indices=[index for index in indices if index not in pending.stats_by_index]
            )
            for step, pending in self._pending.items()
        ]

    def collect_results(self) -> None:
        """Read the actors' results, ignoring duplicates, and record each evaluation that is complete."""
        if not self._pending:
            return
        for result in self._channel.pop_results():
            if pending := self._pending.get(result.step):
                pending.stats_by_index.setdefault(result.index, result.stats)
        for step, pending in list(self._pending.items()):
            if len(pending.stats_by_index) < self._episode_count:
                return
            self._record_evaluation(pending)
            self._channel.delete_snapshot(step)
            del self._pending[step]

    def get_snapshot_arrays(self) -> Arrays:
        """Return the best and the pending snapshots, for a checkpoint.

        The partial results of a pending evaluation are not saved: a resumed run repeats all its episodes.
        """
        arrays = weights.add_prefix("best/", weights.decode_weights(self._best_snapshot)) if self.best else {}
        for step, pending in self._pending.items():
            arrays |= weights.add_prefix(f"snapshot/{step}/", weights.decode_weights(pending.snapshot))
        return arrays

    def restore(
        self, points: Sequence[EvaluationPoint], best: ScoredEvaluation | None, arrays: Arrays
    ) -> None:
        """Restart the evaluations at `points` and restore `best`, with their snapshots from `arrays`."""

        def get_snapshot(prefix: str, point: EvaluationPoint) -> Weights:
            return weights.encode_weights(weights.select_prefix(prefix, arrays), point.counters.updates)

        for point in points:
            self.start_evaluation(point, get_snapshot(f"snapshot/{point.step}/", point))
        if best:
            self._set_best(best, get_snapshot("best/", best.point))

    def _record_evaluation(self, pending: _PendingEvaluation) -> None:
        """Emit the metrics row. The best evaluation is the latest with the highest (win rate, return)."""
        point = pending.point
        metrics = summarize_evaluation(pending.stats_by_index[index] for index in range(self._episode_count))
        self._emit_event(MetricsEvent(asdict(point.counters) | metrics | {"env_steps": point.step}))
        score = metrics.get("test_battle_won_mean", 0.0), metrics["test_return_mean"]
        if self.best is None or score >= self.best.score:
            self._set_best(ScoredEvaluation(point, score), pending.snapshot)

    def _set_best(self, best: ScoredEvaluation, snapshot: Weights) -> None:
        self.best, self._best_snapshot = best, snapshot
        self._emit_event(BestWeightsEvent(snapshot, best.point.step))
