"""Factories that build an actor and its components from a run's plan."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from qfleet.actors.action_selectors import ACTION_SELECTORS
from qfleet.actors.actor import Actor, EpisodeTag
from qfleet.actors.evaluator import Evaluator
from qfleet.actors.policy import Policy
from qfleet.actors.rollout import RolloutWorker
from qfleet.actors.scheduling import ActorAssignment
from qfleet.cluster.plan import RunPlan, get_timeouts
from qfleet.config.run_config import RunConfig
from qfleet.core.specs import EnvSpec
from qfleet.envs.pools.base import EnvPool
from qfleet.envs.pools.sync_pool import SyncEnvPool
from qfleet.messaging.control_channel import ControlChannel
from qfleet.messaging.events import EventSink
from qfleet.replay_service.interface import EpisodeWriter


def make_env_pool(config: RunConfig, spec: EnvSpec, size: int, stagger_fraction: float = 0.0) -> EnvPool:
    """Return a pool of `size` instances of `config.env`, which the caller must close.

    `stagger_fraction` offsets subprocess launches, so that actors do not all start simulators at once.
    """
    env_config = config.env_config
    return env_config.family.make_pool(env_config, spec, size, get_timeouts(config), stagger_fraction)


@contextmanager
def open_actor_pool(plan: RunPlan, assignment: ActorAssignment) -> Iterator[EnvPool]:
    """Yield the environment pool of one actor, which is synchronous in a lockstep runtime."""
    stagger_fraction = assignment.rank / assignment.actor_count
    with closing(make_env_pool(plan.config, plan.spec, plan.config.actors.envs, stagger_fraction)) as pool:
        yield SyncEnvPool(pool) if plan.runtime.is_lockstep else pool


def make_training_policy(plan: RunPlan) -> Policy:
    """Return one actor's exploring policy, with the algorithm's action selector and no weights loaded."""
    config = plan.config
    action_selector = ACTION_SELECTORS[config.algorithm.action_selector]
    return Policy(plan.spec, config.algorithm, config.learner, config.actors.envs, action_selector)


@contextmanager
def build_actor(
    plan: RunPlan,
    assignment: ActorAssignment,
    writer: EpisodeWriter,
    channel: ControlChannel,
    emit_event: EventSink,
) -> Iterator[Actor]:
    """Yield the actor of `assignment`, and close its environments on exit."""
    config = plan.config
    make_greedy_policy = partial(Policy, plan.spec, config.algorithm, config.learner, config.actors.envs)
    with open_actor_pool(plan, assignment) as pool:
        yield Actor(
            assignment,
            config.seed,
            RolloutWorker[EpisodeTag](plan.episode_schema, pool),
            make_training_policy(plan),
            Evaluator(config.seed, channel, make_greedy_policy),
            writer,
            channel,
            emit_event,
            _get_min_active_envs(plan, assignment),
            config.greedy_every,
        )


def _get_min_active_envs(plan: RunPlan, assignment: ActorAssignment) -> int:
    """Return the number of running episodes below which the actor waits for more quota.

    A vectorized step costs almost as much for a few environments as for all of them, so stepping a few
    wastes CPU time that the learner needs.
    """
    env_config = plan.config.env_config
    family = env_config.family
    if plan.runtime.is_lockstep or not family.is_vectorized or family.get_step_delay_s(env_config.args):
        return 1
    return min(plan.config.actors.envs, assignment.max_in_flight) * 3 // 4
