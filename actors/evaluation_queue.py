"""The order, seeds and retries of evaluation episodes, shared by training actors and `qfleet eval`."""

from collections import Counter, deque
from collections.abc import Callable, Sequence

from qfleet.actors.action_selectors import Exploration
from qfleet.actors.rollout import EpisodeRequest, RolloutPolicy, make_episode_request
from qfleet.actors.scheduling import EvaluationEpisodeId
from qfleet.core.seeding import RandomStream, make_rng


class EvaluationQueue:
    """Issues a request for each pending evaluation episode, once unless the episode is aborted.

    `get_policy(step)` returns the greedy policy of the evaluation at `step`, or None if it is unavailable.
    """

    def __init__(self, seed: int, get_policy: Callable[[int], RolloutPolicy | None]) -> None:
        self._seed, self._get_policy = seed, get_policy
        self._queued_ids = deque[EvaluationEpisodeId]()
        self._started_ids = set[EvaluationEpisodeId]()
        self._abort_counts = Counter[EvaluationEpisodeId]()

    def set_pending(self, pending_ids: Sequence[EvaluationEpisodeId]) -> None:
        """Replace the queue with the `pending_ids` that have not started."""
        self._started_ids.intersection_update(pending_ids)
        self._queued_ids = deque(id for id in pending_ids if id not in self._started_ids)

    def pop_request(self) -> EpisodeRequest[EvaluationEpisodeId] | None:
        """Return the next episode's request, or None if the queue is empty or its policy is unavailable.

        An episode whose policy is unavailable is skipped until `set_pending` lists it again.
        """
        if not self._queued_ids:
            return None
        id = self._queued_ids.popleft()
        if (policy := self._get_policy(id.step)) is None:
            return None
        self._started_ids.add(id)
        # A retry has a different seed, because the first seed may always crash the simulator.
        rng = make_rng(self._seed, RandomStream.EVALUATION, id.step, id.episode_index, self._abort_counts[id])
        return make_episode_request(policy, Exploration(rng, is_greedy=True), id)

    def abort_episode(self, id: EvaluationEpisodeId) -> None:
        """Put a retry of episode `id` at the front of the queue."""
        self._abort_counts[id] += 1
        self._started_ids.discard(id)
        self._queued_ids.appendleft(id)
