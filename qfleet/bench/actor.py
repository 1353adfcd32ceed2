"""Measures the rollout throughput of one actor, without a learner or a quota."""

import itertools
import time

from qfleet.actors.action_selectors import Exploration
from qfleet.actors.rollout import RolloutWorker, make_episode_request
from qfleet.cluster.actor_builder import make_training_policy, open_actor_pool
from qfleet.cluster.plan import RunPlan
from qfleet.cluster.trainer_builder import set_torch_threads
from qfleet.core.seeding import RandomStream, make_rng
from qfleet.formats.episode import encode_episode
from qfleet.protos.episode_pb2 import EpisodeMetadata

_WARM_UP_EPISODES_PER_ENV = 2


def measure_actor_throughput(plan: RunPlan, seconds: float) -> float:
    """Return the steps per second of an untrained policy, measured for `seconds` after a warm-up.

    The time includes inference, environment steps, recording and encoding.
    """
    config = plan.config
    with set_torch_threads(1), open_actor_pool(plan, plan.actor_assignments[0]) as pool:
        worker = RolloutWorker[None](plan.episode_schema, pool)
        policy = make_training_policy(plan)
        rngs = (make_rng(config.seed, RandomStream.TRAINING, number) for number in itertools.count())
        requests = (
            make_episode_request(policy, Exploration(rng, config.actors.epsilon_start), None) for rng in rngs
        )

        def step_worker() -> int:
            """Run one rollout step and return the number of episodes that finished."""
            worker.start_episodes(requests)
            finished_episodes, _ = worker.step(timeout_s=0.1)
            for finished in finished_episodes:
                encode_episode(worker.get_episode(finished, EpisodeMetadata(stats=finished.stats)))
            return len(finished_episodes)

        episode_count = 0
        while episode_count < _WARM_UP_EPISODES_PER_ENV * worker.env_count:
            episode_count += step_worker()
        start_s, warm_up_steps = time.perf_counter(), worker.step_count
        while (elapsed_s := time.perf_counter() - start_s) < seconds:
            step_worker()
        return (worker.step_count - warm_up_steps) / elapsed_s
