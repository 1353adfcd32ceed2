"""Construction of the learner and the trainer from a `RunPlan`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import torch

from qfleet.cluster.plan import ResumePoint, RunPlan, make_schedule
from qfleet.core.errors import ConfigError, RunError
from qfleet.core.seeding import RandomStream, make_rng
from qfleet.learner.device import resolve_device
from qfleet.learner.kernels.dispatch import get_torch_thread_count, warm_up_kernels
from qfleet.learner.learner import Learner
from qfleet.learner.training.checkpointer import Checkpointer
from qfleet.learner.training.episode_cache import EpisodeCache
from qfleet.learner.training.replay_source import ReplayBatchSource, ReplaySourceConfig
from qfleet.learner.training.scheduler import UpdateScheduler
from qfleet.learner.training.trainer import Trainer, TrainerConfig
from qfleet.messaging.control_channel import ControlChannel
from qfleet.messaging.events import EventSink, LearnerBackendEvent, LogEvent
from qfleet.replay_service.index import UniformSampler
from qfleet.replay_service.interface import EpisodeReader, ReplayTopology
from qfleet.system.storage import open_storage


@contextmanager
def set_torch_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count for the duration of the context."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def build_learner(plan: RunPlan, log: Callable[[str], None]) -> Iterator[Learner]:
    """Yield the learner of `plan`, with torch's thread count set for it. `log` receives its warnings."""
    config = plan.config
    try:
        learner_config = config.learner.model_copy(update={"device": resolve_device(plan.device)})
    except ConfigError as error:  # The run has already started, and a restart would fail in the same way.
        raise RunError(str(error)) from None
    if plan.allocation:
        thread_count = learner_config.threads or plan.allocation.learner_threads
        learner_config = learner_config.model_copy(update={"threads": thread_count})
    with set_torch_threads(get_torch_thread_count(learner_config)):
        yield Learner(plan.spec, config.algorithm, learner_config, config.seed, log)


@contextmanager
def build_trainer(
    plan: RunPlan,
    resume_point: ResumePoint,
    replay: EpisodeReader,
    channel: ControlChannel,
    emit_event: EventSink,
    get_topology: Callable[[], ReplayTopology] | None = None,
    heartbeat: Callable[[], None] = lambda: None,
) -> Iterator[Trainer]:
    """Yield a trainer that starts at `resume_point` and samples from `replay`.

    The trainer connects `replay` to the shards that `get_topology` returns, by default its current ones.
    """
    config, generation = plan.config, resume_point.generation
    with build_learner(plan, lambda message: emit_event(LogEvent(message))) as learner:
        learner.kernels.add_fallback_listener(lambda: _emit_backend(learner, emit_event))
        _emit_backend(learner, emit_event)
        if resume_point.weights:
            learner.load_weights(resume_point.weights)
        if learner.device.type != "cuda" and not plan.runtime.is_lockstep:
            # Compile while the actors compile their kernels and collect the first batch.
            threading.Thread(target=warm_up_kernels, args=[config.learner], daemon=True).start()
        sampler = UniformSampler(make_rng(config.seed, RandomStream.REPLAY_SAMPLING))
        source = ReplayBatchSource(
            ReplaySourceConfig(
                log_interval=config.log_interval,
                loads_new_episodes=learner.needs_new_episodes,
                defers_final_tasks=plan.runtime.is_lockstep,
            ),
            UpdateScheduler(make_schedule(config), generation, sampler),
            replay,
            EpisodeCache(replay, plan.episode_schema, learner.device, _get_cache_bytes(plan, learner.device)),
            get_topology or (lambda: ReplayTopology(tuple(replay.addresses))),
            emit_event,
        )
        storage = open_storage(config.out)
        checkpointer = Checkpointer(storage, generation, config.checkpoint.interval_s, emit_event)
        rate = plan.runtime.get_publish_rate(config)
        trainer_config = TrainerConfig(
            config.learner.batch_size, config.eval.episodes, rate.bytes_per_s, rate.min_interval_s
        )
        with closing(checkpointer), closing(source):
            trainer = Trainer(trainer_config, learner, source, checkpointer, channel, emit_event, heartbeat)
            if resume_point.checkpoint:
                trainer.restore(resume_point.checkpoint)
            yield trainer


def _emit_backend(learner: Learner, emit_event: EventSink) -> None:
    emit_event(LearnerBackendEvent(learner.device.type, learner.kernel_name))


def _get_cache_bytes(plan: RunPlan, device: torch.device) -> int:
    """Return the episode cache's size limit. On a GPU it defaults to half of the run's free memory."""
    if device.type != "cuda":
        return plan.memory_limits.cache_bytes
    if plan.config.learner.cache_bytes is not None:
        return plan.config.learner.cache_bytes
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    gpu_fraction = (plan.allocation and plan.allocation.gpus) or 1
    return min(free_bytes, int(total_bytes * gpu_fraction)) // 2
