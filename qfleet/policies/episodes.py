"""Greedy rollouts of a trained policy, for `qfleet eval` and `qfleet watch`."""

from collections.abc import Callable
from dataclasses import dataclass

from qfleet.actors.evaluation_queue import EvaluationQueue
from qfleet.actors.rollout import RolloutFailure, RolloutWorker
from qfleet.actors.scheduling import EvaluationEpisodeId
from qfleet.cluster.trainer_builder import set_torch_threads
from qfleet.core.specs import EnvSpec
from qfleet.envs.pools.sync_pool import SyncEnvPool
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.policies.loading import TrainedRun
from qfleet.protos.episode_pb2 import EpisodeStats
from qfleet.system.console import print_notice

_SEEDING_STEP = 2**63
"""The evaluation step that seeds these episodes. No run reaches it, so training uses other seeds."""


@dataclass(frozen=True)
class RolloutResults:
    """The results of `run_episodes`."""

    episode_stats: list[EpisodeStats]
    """In the order in which the episodes were issued, not the order in which they finished."""
    failures: list[RolloutFailure[EvaluationEpisodeId]]
    """One for each environment restart."""


def run_episodes(
    run: TrainedRun,
    spec: EnvSpec,
    pool: SyncEnvPool,
    episode_count: int,
    seed: int,
    on_progress: Callable[[int], None] = lambda finished_count: None,
) -> RolloutResults:
    """Run `episode_count` greedy episodes in `pool`, whose environments have `spec`.

    An aborted episode is retried with another seed. `on_progress` receives the number of finished episodes
    after each step.
    """
    stats_by_id: dict[EvaluationEpisodeId, EpisodeStats] = {}
    failures: list[RolloutFailure[EvaluationEpisodeId]] = []
    ids = [EvaluationEpisodeId(_SEEDING_STEP, index) for index in range(episode_count)]
    with set_torch_threads(1):
        worker = RolloutWorker[EvaluationEpisodeId](EpisodeSchema(spec), pool)
        policy = run.make_policy(worker.env_count)
        queue = EvaluationQueue(seed, lambda step: policy)
        queue.set_pending(ids)
        while len(stats_by_id) < episode_count:
            worker.start_episodes(iter(queue.pop_request, None))
            finished_episodes, new_failures = worker.step(timeout_s=0)
            for failure in new_failures:
                _print_failure(failure, show_traceback=not failures)
                failures.append(failure)
                if failure.aborted_request:
                    queue.abort_episode(failure.aborted_request.tag)
            stats_by_id |= {finished.tag: finished.stats for finished in finished_episodes}
            on_progress(len(stats_by_id))
    return RolloutResults([stats_by_id[id] for id in ids], failures)


def _print_failure(failure: RolloutFailure[EvaluationEpisodeId], show_traceback: bool) -> None:
    retry_note = " and retrying its episode" if failure.aborted_request else ""
    detail = failure.cause if show_traceback else failure.cause.strip().rpartition("\n")[2]
    print_notice(f"Restarting a simulator{retry_note}: {detail}")
