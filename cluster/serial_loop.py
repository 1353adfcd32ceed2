"""The main loop of the serial runtime, in which the actor and the trainer alternate in one process.

In each round the actor runs until its quota is used, and then the trainer runs until it is idle. A periodic
checkpoint starts only between rounds, when every episode is admitted, and a stop discards the current round.
A resumed run therefore has the same rounds as an uninterrupted one.

`stop_at` can fall within a round. The last checkpoint then also contains the round's unadmitted episodes, and
precedes the final evaluation. A resume admits those episodes first, as a run with a later `stop_at` would.
"""

import os
import socket
from contextlib import closing

from qfleet.actors.actor import Actor
from qfleet.cluster.actor_builder import build_actor
from qfleet.cluster.plan import ResumePoint, RunPlan
from qfleet.cluster.prometheus import MetricsServer
from qfleet.cluster.trainer_builder import build_trainer
from qfleet.learner.training.trainer import Trainer
from qfleet.messaging.control_channel import ControlChannel
from qfleet.messaging.memory_store import InMemoryStore
from qfleet.replay_service.interface import LocalReplay
from qfleet.replay_service.shard import Shard
from qfleet.runs.directory import ProcessInfo
from qfleet.runs.logger import RunLogger
from qfleet.system.signals import StopSignal
from qfleet.system.storage import open_storage

_CHECKPOINT_POLL_S = 0.001


def run_generation(plan: RunPlan, resume_point: ResumePoint, logger: RunLogger, stop: StopSignal) -> None:
    """Train from `resume_point` until the run is complete or `stop` is requested."""
    channel, config = ControlChannel(InMemoryStore(), resume_point.generation), plan.config
    max_bytes = plan.memory_limits.shard_bytes * config.replay.shards
    shard = Shard(plan.episode_schema, max_bytes, open_storage(config.out))
    replay = LocalReplay(shard)
    with (
        closing(MetricsServer("127.0.0.1")) as metrics_server,
        build_trainer(plan, resume_point, replay, channel, logger.handle_event) as trainer,
        build_actor(plan, plan.actor_assignments[0], replay, channel, logger.handle_event) as actor,
    ):
        for role, source in ("run", logger), ("learner", trainer), ("actor", actor), ("shard", shard):
            metrics_server.register_source(role, source.get_metrics)
        host, pid = socket.gethostname(), os.getpid()
        processes = [ProcessInfo(role, host, pid) for role in ("learner", "actor", "shard")]
        logger.record_processes(processes, {"serial": (host, metrics_server.address)})
        _run_trainer_until_idle(trainer, actor, logger)
        while not (trainer.is_stopping or stop.reason):
            actor.sync_with_learner()
            while not stop.reason and actor.step(timeout_s=0, evaluations_only=trainer.has_reached_stop_at):
                logger.poll()
            if not stop.reason:
                _run_trainer_until_idle(trainer, actor, logger)
        trainer.request_stop()
        while not trainer.is_finished:
            trainer.step(_CHECKPOINT_POLL_S)
            logger.poll()


def _run_trainer_until_idle(trainer: Trainer, actor: Actor, logger: RunLogger) -> None:
    """Run all due tasks, with any evaluation episodes that block them, and then start a checkpoint if due."""
    while True:
        while trainer.step(timeout_s=0):
            logger.poll()
        if trainer.is_blocked_on_evaluation:
            actor.sync_with_learner()
            while actor.step(timeout_s=0, evaluations_only=True):
                logger.poll()
        elif trainer.is_awaiting_final_checkpoint:  # An earlier checkpoint is still being written.
            trainer.step(_CHECKPOINT_POLL_S)
            logger.poll()
        else:
            break
    if trainer.request_checkpoint_if_due():
        trainer.step(timeout_s=0)
