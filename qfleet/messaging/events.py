"""The events that the learner and the actors send to the driver. Each sender's events arrive in order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from qfleet.formats.manifest import CheckpointState
from qfleet.protos.control_pb2 import Weights

MetricsRow = Mapping[str, float]
"""One row of `metrics.jsonl`."""


@dataclass(frozen=True)
class MetricsEvent:
    """A row of training or evaluation metrics."""

    row: MetricsRow


@dataclass(frozen=True)
class ProgressEvent:
    """The learner's current counts. The field names are keys of `summary.json`."""

    env_steps: int
    episodes: int
    updates: int


@dataclass(frozen=True)
class LearnerBackendEvent:
    """The learner's device and kernel implementation. The field names are keys of `summary.json`."""

    device: str
    kernels: str


@dataclass(frozen=True)
class LogEvent:
    """A message for the user and for `log.txt`."""

    message: str


@dataclass(frozen=True)
class EnvRestartEvent:
    """A simulator crashed or timed out, and is being restarted."""

    actor_id: int
    cause: str
    has_aborted_episode: bool


@dataclass(frozen=True)
class ReplayRestoredEvent:
    """The numbers of episodes missing from the shards that were restored, and that could not be."""

    restored_count: int
    lost_count: int


@dataclass(frozen=True)
class BestWeightsEvent:
    """The agent network with the best evaluation score so far, and the step of that evaluation."""

    weights: Weights
    step: int


@dataclass(frozen=True)
class CheckpointStartedEvent:
    """The next `CheckpointState` covers all events before this one, and none after it."""


@dataclass(frozen=True)
class TrainingFinishedEvent:
    """The learner has stopped. `weights` contains all online networks."""

    weights: Weights
    is_complete: bool
    """Whether training reached `stop_at` and all evaluations finished."""


Event = (
    MetricsEvent
    | ProgressEvent
    | LearnerBackendEvent
    | LogEvent
    | EnvRestartEvent
    | ReplayRestoredEvent
    | BestWeightsEvent
    | CheckpointStartedEvent
    | CheckpointState
    | TrainingFinishedEvent
)
EventSink = Callable[[Event], None]
