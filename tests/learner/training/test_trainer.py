"""The trainer on an in-memory `BatchSource`, without shards or actors."""

import math
from collections import deque
from contextlib import closing

import numpy as np

import qfleet
from qfleet.core.counters import EvaluationPoint, TrainingCounters
from qfleet.core.specs import EnvSpec
from qfleet.formats.manifest import CheckpointState, SchedulerState
from qfleet.formats.synthetic import make_random_episode
from qfleet.learner.algorithms.base import UpdateContext
from qfleet.learner.batch import Batch, DeviceEpisode
from qfleet.learner.learner import Learner
from qfleet.learner.training.batch_source import LogTask, SourceState, TrainTask
from qfleet.learner.training.checkpointer import Checkpointer
from qfleet.learner.training.trainer import Trainer, TrainerConfig
from qfleet.messaging.control_channel import ControlChannel
from qfleet.messaging.events import CheckpointStartedEvent, MetricsEvent, TrainingFinishedEvent
from qfleet.messaging.memory_store import InMemoryStore
from qfleet.protos.control_pb2 import EvaluationResult
from qfleet.protos.episode_pb2 import EpisodeStats
from qfleet.system.storage import LocalStorage
from tests.support.processes import wait_until


class InMemoryBatchSource:
    """An exhausted `BatchSource` whose queue contains a fixed list of tasks."""

    addresses, is_exhausted, is_awaiting_checkpoint = (), True, False

    def __init__(self, tasks, counters):
        self._tasks, self.counters = deque(tasks), counters
        self.admitted_counts, self.is_connected = {0: counters.episodes}, False

    @property
    def next_task_type(self):
        return type(self._tasks[0]) if self._tasks else None

    def connect(self, heartbeat):
        self.is_connected = True

    def poll(self, timeout_s):
        assert self.is_connected

    def admit_episode(self):
        return False

    def pop_task(self):
        return self._tasks.popleft()

    def flush_log(self):
        pass

    def start_checkpoint(self, file_prefix):
        assert not self._tasks
        return SourceState(
            SchedulerState(self.counters, [], [], [], 0, 0, (0, 0, False, 0)), {}, False
        ), iter([])

    def restore(self, state, segments):
        self.counters = state.scheduler.counters

    def get_metrics(self):
        return {"queued_tasks": len(self._tasks)}


def test_trainer_runs_source_tasks_in_order_and_finishes_after_last_checkpoint(tmp_path):
    spec, config = EnvSpec(2, 3, 4, 5, 6), qfleet.load_config("algo=vdn", "learner.device=cpu")
    learner = Learner(spec, config.algorithm, config.learner, seed=0)
    episode = DeviceEpisode.from_episode(
        make_random_episode(spec, 4, np.random.default_rng(0)), learner.device
    )
    train_task = TrainTask(Batch.from_episodes([episode]), UpdateContext(), td_lambda=0.5, syncs_targets=True)
    counters = TrainingCounters(env_steps=8, episodes=2, updates=2, td_lambda=0.5, epsilon=1.0)
    tasks = [train_task, EvaluationPoint(4, counters), train_task, LogTask({"env_steps": 8})]
    source, channel, events = InMemoryBatchSource(tasks, counters), ControlChannel(InMemoryStore(), 1), []
    trainer_config = TrainerConfig(
        batch_size=1, eval_episodes=1, weights_bytes_per_s=math.inf, weights_interval_s=0
    )

    with closing(Checkpointer(LocalStorage(tmp_path), 1, math.inf, events.append)) as checkpointer:
        trainer = Trainer(trainer_config, learner, source, checkpointer, channel, events.append)
        assert [trainer.step(0) for _ in range(5)] == [True, True, True, True, False]
        assert (channel.get_weights(step=4).version, channel.get_weights().version) == (1, 2)
        assert (trainer.get_metrics()["updates_total"], trainer.get_metrics()["queued_tasks"]) == (2, 0)
        assert not trainer.is_stopping

        channel.push_result(EvaluationResult(step=4, stats=EpisodeStats(length=4, total_reward=3.0)))
        wait_until(lambda: trainer.step(0.1) and trainer.is_finished)

    event_types = MetricsEvent, CheckpointStartedEvent, CheckpointState, TrainingFinishedEvent
    training, evaluation, started, checkpoint, final = (
        event for event in events if isinstance(event, event_types)
    )
    assert training.row["env_steps"] == 8
    assert training.row["loss"] > 0
    assert (evaluation.row["env_steps"], evaluation.row["test_return_mean"]) == (4, 3.0)
    assert (started, checkpoint.counters) == (CheckpointStartedEvent(), counters)
    assert (final.is_complete, final.weights.version) == (True, 2)
    assert channel.get_state().finished
