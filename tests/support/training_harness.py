"""Real actors and a real trainer in one process, which a test steps manually to reach edge cases."""

import qfleet
from qfleet.cluster.actor_builder import build_actor
from qfleet.cluster.plan import ResumePoint, make_plan
from qfleet.cluster.trainer_builder import build_trainer
from qfleet.formats.episode import EpisodeId
from qfleet.messaging.control_channel import ControlChannel
from qfleet.messaging.events import MetricsEvent
from qfleet.messaging.memory_store import InMemoryStore
from qfleet.replay_service.interface import LocalReplay, ReplayTopology
from qfleet.replay_service.shard import Shard
from qfleet.system.storage import LocalStorage
from tests.support.cli import SMALL_RUN_OVERRIDES
from tests.support.processes import wait_until


class TrainingHarness:
    """A trainer, a shard and a control channel. `exit_stack` closes the trainer and all actors."""

    def __init__(self, exit_stack, output_directory, *overrides):
        defaults = [*SMALL_RUN_OVERRIDES, "actors.envs=4"]
        if "env=matrix/3x3" not in overrides:
            # With a step delay, an actor steps any number of active environments, so it uses its whole quota.
            defaults.append("env_args.step_delay=1e-9")
        self.plan = make_plan(qfleet.load_config(*defaults, *overrides, out=output_directory))
        self._exit_stack, self.store, self.events = exit_stack, InMemoryStore(), []
        self.channel = ControlChannel(self.store, generation=1)
        self.shard = Shard(self.plan.episode_schema, 10**9, LocalStorage(output_directory))
        self.replay, self.topology = LocalReplay(self.shard), ReplayTopology(("shard",))
        self.trainer = exit_stack.enter_context(
            build_trainer(
                self.plan, ResumePoint(), self.replay, self.channel, self.events.append, lambda: self.topology
            )
        )
        self.run_trainer()

    @property
    def inserted_count(self):
        """The number of episodes that the shard has ever stored."""
        return self.shard.get_metrics()["episodes_total"]

    def make_actor(self, assignment=None, channel=None):
        """Return a new actor, by default with the first assignment and the trainer's channel."""
        assignment = assignment or self.plan.actor_assignments[0]
        return self._exit_stack.enter_context(
            build_actor(self.plan, assignment, self.replay, channel or self.channel, self.events.append)
        )

    def run_trainer(self):
        """Step the trainer until it is idle."""
        while self.trainer.step(0):
            pass

    def run_rounds(self, actor, round_count):
        """Alternately run `actor` and the trainer until each is idle."""
        for _ in range(round_count):
            run_actor(actor)
            self.run_trainer()

    def reconnect_shard(self):
        """Change the shard's address, as a replacement does, and run the trainer so that it reconnects."""
        (address,) = self.topology.shard_addresses
        self.topology = self.topology._replace(shard_addresses=(f"new-{address}",))
        self.run_trainer()

    def finish_training(self):
        """Assert that training is complete, and run the trainer until its last checkpoint is written."""
        assert self.trainer.is_stopping
        wait_until(lambda: self.run_trainer() or self.trainer.is_finished)

    def get_stored_ids(self):
        """Return the ids of the shard's episodes, in insertion order."""
        return [EpisodeId.from_key(metadata.key) for metadata in self.shard.wait_for_metadata(0, 0)[0]]

    def get_events(self, event_type):
        """Return the emitted events of `event_type`."""
        return [event for event in self.events if isinstance(event, event_type)]

    def get_metric_rows(self):
        """Return all emitted metrics rows."""
        return [event.row for event in self.get_events(MetricsEvent)]

    def get_evaluation_rows(self):
        """Return the metrics rows of evaluations."""
        return [row for row in self.get_metric_rows() if "test_return_mean" in row]


def run_actor(actor):
    """Synchronize `actor` with the learner once, and step it until it is idle."""
    actor.sync_with_learner()
    while actor.step(0):
        pass
