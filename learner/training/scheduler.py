"""The scheduler, which admits episodes one at a time and derives all training tasks from that order.

    updates = max(0, (episodes − batch_size) // episodes_per_update + 1)

Eviction, target syncs, λ, ε and the evaluation steps also depend on the admission order, never on time.

A greedy episode does not enter the replay buffer: it is passed to the next update only. If the algorithm
trains on it, its steps count toward `env_steps`, and therefore toward the evaluation steps, so that
algorithms are compared at equal sample counts. It affects no other schedule.

Planning imports this module, so it must not import torch.
"""

from collections import deque
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

from qfleet.core.counters import EvaluationPoint, TrainingCounters
from qfleet.core.errors import RecoverableError
from qfleet.formats.episode import EpisodeId
from qfleet.formats.manifest import SchedulerState
from qfleet.replay_service.index import ReplayIndex, Sampler


@dataclass(frozen=True)
class ScheduleConfig:
    """The values of a run's config that the scheduler uses."""

    steps: int
    stop_at: int
    capacity: int
    batch_size: int
    episodes_per_update: int
    sync_episodes: int
    td_lambda: float
    is_annealed: bool
    epsilon_start: float
    epsilon_finish: float
    epsilon_steps: int
    eval_interval: int
    sync_updates: int | None = None
    """If set, the target sync interval in updates, which replaces `sync_episodes`."""
    counts_greedy_steps: bool = False
    """Whether the steps of greedy episodes count toward `env_steps`."""

    def compute_td_lambda(self, env_steps: int) -> float:
        """Return λ* + (1 − λ*) / (1 + 10·env_steps/steps) if annealed, else λ*, where λ* is `td_lambda`."""
        if not self.is_annealed:
            return self.td_lambda
        return self.td_lambda + (1 - self.td_lambda) / (1 + 10 * env_steps / self.steps)

    def compute_epsilon(self, env_steps: int) -> float:
        """Return ε, interpolated linearly from `epsilon_start` to `epsilon_finish` over `epsilon_steps`."""
        if env_steps >= self.epsilon_steps:
            return self.epsilon_finish
        return (
            self.epsilon_start + (self.epsilon_finish - self.epsilon_start) * env_steps / self.epsilon_steps
        )

    def get_evaluation_steps(self, start: int, end: int) -> list[int]:
        """Return the evaluation steps in (start, end]: the multiples of `eval_interval`, then `stop_at`."""
        first = (start // self.eval_interval + 1) * self.eval_interval
        steps = list(range(first, min(end + 1, self.stop_at), self.eval_interval))
        return [*steps, self.stop_at] if start < self.stop_at <= end else steps


@dataclass(frozen=True)
class UpdateTask:
    """One gradient step on the episodes `ids`, followed by a target sync if `syncs_targets`."""

    ids: list[EpisodeId]
    td_lambda: float
    syncs_targets: bool
    evicted_ids: list[EpisodeId]
    """The episodes evicted since the previous update. No later batch contains them."""
    epsilon: float
    new_ids: list[EpisodeId]
    """The episodes inserted since the previous update that are still in the buffer."""
    greedy_ids: list[EpisodeId]
    """The greedy episodes admitted since the previous update. The next update evicts them."""


class UpdateScheduler:
    """Admits each episode of `generation` once, and returns the updates and evaluations that become due."""

    def __init__(self, schedule: ScheduleConfig, generation: int, sampler: Sampler) -> None:
        self._schedule, self._generation = schedule, generation
        self.counters = TrainingCounters(0, 0, 0, schedule.compute_td_lambda(0), schedule.compute_epsilon(0))
        self.admitted_counts: dict[int, int] = {}
        """The number of admitted episodes by actor id, which is also that actor's next sequence number."""
        self._backlog = deque[EpisodeId]()
        """Episodes of any generation that are admitted first, in this order, and use no actor's quota."""
        self._index = ReplayIndex(schedule.capacity, sampler)
        self._evicted_ids: list[EpisodeId] = []
        self._new_ids: deque[EpisodeId] = deque(maxlen=schedule.capacity)
        self._greedy_ids: list[EpisodeId] = []
        self._synced_at_episode = self._last_evaluation_step = 0

    @property
    def is_finished(self) -> bool:
        """Whether `env_steps` has reached `stop_at`, after which no episode is admitted."""
        return self.counters.env_steps >= self._schedule.stop_at

    @property
    def retained_ids(self) -> list[EpisodeId]:
        """The episodes that later updates may read, in eviction order."""
        return [*self._greedy_ids, *self._index.ids, *self._backlog]

    def is_next(self, id: EpisodeId) -> bool:
        """Return whether `id` may be admitted now: the backlog first, then each actor's episodes in order."""
        if self._backlog:
            return id == self._backlog[0]
        return id.generation == self._generation and id.sequence == self.admitted_counts.get(id.actor, 0)

    def is_in_backlog(self, id: EpisodeId) -> bool:
        """Return whether `id` is waiting in the backlog."""
        return id in self._backlog

    def is_duplicate(self, id: EpisodeId) -> bool:
        """Return whether `id` is already admitted, or is of another generation and not in the backlog."""
        if self.is_in_backlog(id):
            return False
        return id.generation != self._generation or id.sequence < self.admitted_counts.get(id.actor, 0)

    def admit(
        self, id: EpisodeId, length: int, defer_final_evaluations: bool = False
    ) -> list[UpdateTask | EvaluationPoint]:
        """Count an episode of `length` steps and return the tasks that become due. Requires `is_next(id)`.

        Any other episode is ignored. With `defer_final_evaluations`, the episode that reaches `stop_at`
        returns no evaluations; `pop_due_evaluations` returns them later.
        """
        if self.is_finished or not self.is_next(id):
            return []
        if self._backlog:
            self._backlog.popleft()
        else:
            self.admitted_counts[id.actor] = id.sequence + 1
        updates = self._admit_greedy(id, length) if id.is_greedy else self._admit_training(id, length)
        points = [] if defer_final_evaluations and self.is_finished else self.pop_due_evaluations()
        return [*updates, *points]

    def extend_backlog(self, ids: Iterable[EpisodeId]) -> None:
        """Append the elements of `ids` that are not yet in the backlog."""
        self._backlog = deque(dict.fromkeys([*self._backlog, *ids]))

    def pop_due_evaluations(self) -> list[EvaluationPoint]:
        """Return the evaluations that are due. After `stop_at` is increased, some are due at once."""
        steps = self._schedule.get_evaluation_steps(self._last_evaluation_step, self.counters.env_steps)
        self._last_evaluation_step = max(steps, default=self._last_evaluation_step)
        return [EvaluationPoint(step, self.counters) for step in steps]

    def remove_lost(self, lost_ids: Set[EpisodeId]) -> None:
        """Remove episodes that no shard stores any more. The counters do not change."""
        self._index.remove(lost_ids)
        self._new_ids = deque((id for id in self._new_ids if id not in lost_ids), self._new_ids.maxlen)
        self._greedy_ids = [id for id in self._greedy_ids if id not in lost_ids]
        self._backlog = deque(id for id in self._backlog if id not in lost_ids)

    def validate_episode_count(self) -> None:
        """Raise RecoverableError if `remove_lost` has left too few episodes to sample the next batch."""
        batch_size = self._schedule.batch_size
        if len(self._index) < min(self.counters.episodes, batch_size):
            raise RecoverableError(
                f"Only {len(self._index)} episodes remain in the replay buffer "
                f"(learner.batch_size={batch_size})."
            )

    def resample(self, update: UpdateTask, lost_greedy_ids: Set[EpisodeId]) -> UpdateTask:
        """Return `update` with a new sample from the current buffer, and without its lost episodes."""
        buffer_ids = set(self._index.ids)
        return replace(
            update,
            ids=self._index.sample(self._schedule.batch_size),
            new_ids=[id for id in update.new_ids if id in buffer_ids],
            greedy_ids=[id for id in update.greedy_ids if id not in lost_greedy_ids],
        )

    def get_state(self) -> SchedulerState:
        """Return the state to checkpoint. It excludes `admitted_counts`, which each generation restarts."""
        slots, sampler_state = self._index.get_state()
        return SchedulerState(
            counters=self.counters,
            buffer_ids=slots,
            new_ids=list(self._new_ids),
            greedy_ids=list(self._greedy_ids),
            synced_at_episode=self._synced_at_episode,
            last_evaluation_step=self._last_evaluation_step,
            rng_state=sampler_state,
            backlog=list(self._backlog),
        )

    def set_state(self, state: SchedulerState) -> None:
        """Restore `state` into a scheduler that has admitted nothing."""
        self.counters = state.counters
        self._index.set_state(state.buffer_ids, state.rng_state, state.counters.episodes)
        self._new_ids.extend(state.new_ids)
        self._greedy_ids = list(state.greedy_ids)
        self._backlog = deque(state.backlog)
        self._synced_at_episode = state.synced_at_episode
        self._last_evaluation_step = state.last_evaluation_step

    def _admit_greedy(self, id: EpisodeId, length: int) -> list[UpdateTask]:
        self._greedy_ids.append(id)
        if self._schedule.counts_greedy_steps:
            counters = self.counters
            self.counters = replace(
                counters, env_steps=counters.env_steps + length, greedy_steps=counters.greedy_steps + length
            )
        return []

    def _admit_training(self, id: EpisodeId, length: int) -> list[UpdateTask]:
        schedule = self._schedule
        self._new_ids.append(id)
        if evicted_id := self._index.insert(id):
            self._evicted_ids.append(evicted_id)
        env_steps = self.counters.env_steps + length
        self.counters = replace(
            self.counters,
            env_steps=env_steps,
            episodes=self.counters.episodes + 1,
            epsilon=schedule.compute_epsilon(env_steps - self.counters.greedy_steps),
        )
        count_after_first_batch = self.counters.episodes - schedule.batch_size
        is_due = count_after_first_batch >= 0 and count_after_first_batch % schedule.episodes_per_update == 0
        return [self._schedule_update()] if is_due else []

    def _schedule_update(self) -> UpdateTask:
        """Count an update and sample its batch. λ changes only after an update that syncs the targets."""
        schedule, counters = self._schedule, self.counters
        if schedule.sync_updates:
            syncs_targets = (counters.updates + 1) % schedule.sync_updates == 0
        else:
            syncs_targets = counters.episodes - self._synced_at_episode >= schedule.sync_episodes
        self.counters = replace(counters, updates=counters.updates + 1)
        if syncs_targets:
            self._synced_at_episode = counters.episodes
            td_lambda = schedule.compute_td_lambda(counters.env_steps - counters.greedy_steps)
            self.counters = replace(self.counters, td_lambda=td_lambda)
        update = UpdateTask(
            ids=self._index.sample(schedule.batch_size),
            td_lambda=counters.td_lambda,
            syncs_targets=syncs_targets,
            evicted_ids=self._evicted_ids,
            epsilon=counters.epsilon,
            new_ids=list(self._new_ids),
            greedy_ids=self._greedy_ids,
        )
        self._evicted_ids, self._greedy_ids = list(self._greedy_ids), []
        self._new_ids.clear()
        return update
