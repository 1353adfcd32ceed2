"""The schema of a run's config. Each field's docstring is its description in docs/keys.md."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, PrivateAttr, field_validator, model_validator

from qfleet.actors.config import ActorsConfig, EvalConfig
from qfleet.core.arguments import Arguments
from qfleet.core.redaction import redact_values
from qfleet.core.settings import Count, PositiveCount, PositiveNumber, Settings
from qfleet.envs.registry import EnvConfig
from qfleet.learner.config import LearnerConfig
from qfleet.learner.registry import ALGORITHMS, AlgorithmSpec
from qfleet.replay_service.config import ReplayConfig
from qfleet.system.storage import validate_location


class CheckpointConfig(Settings):
    """The `checkpoint.*` keys."""

    interval_s: PositiveNumber = 60.0
    """Seconds between the end of one checkpoint's write and the start of the next checkpoint."""


class SupervisionConfig(Settings):
    """The `supervision.*` keys."""

    silence_s: Annotated[PositiveNumber, Field(ge=1)] = 60.0
    """Heartbeat timeout in seconds. A process that does not respond for this long is restarted."""
    stall_s: Annotated[PositiveNumber, Field(ge=1)] = 900.0
    """Progress timeout in seconds. A process that takes this long to start or progress is restarted."""


class WandbConfig(Settings):
    """The `wandb.*` keys."""

    project: str | None = None
    """The Weights & Biases project that receives the metrics. Unset disables W&B."""
    entity: str | None = None
    """The W&B team or user that owns `wandb.project`. Default: the account's default entity."""


class RunConfig(Settings):
    """All keys of a run."""

    env: str
    """The environment, as `FAMILY/SCENARIO`. `qfleet list` shows the choices."""
    env_args: Arguments
    """Arguments for the environment, set as `env_args.NAME=VALUE`."""
    algo: str
    """The algorithm. `qfleet list` shows the choices."""
    preset: Literal["paper", "classic"] = "paper"
    """The set of defaults: `paper` for the algorithm's paper, `classic` for the original QMIX code."""
    steps: PositiveCount
    """The training budget in environment steps. It also defines the schedule of an annealed λ."""
    stop_at: PositiveCount | None = None
    """The environment step at which training stops, without changing any schedule. Default: `steps`."""
    max_wall_s: PositiveNumber | None = None
    """Wall time limit in seconds for each start. The run then writes a checkpoint and stops."""
    seed: Count = 0
    """Random seed of the initial weights, replay sampling, exploration and the environments."""
    out: Annotated[str, Field(min_length=1)]
    """The run directory, local or `s3://BUCKET/PREFIX`. Default: a new one in `QFLEET_RUNS` or `runs/`."""
    start_from: Annotated[str, Field(min_length=1)] | None = None
    """A run directory or a weights file that initializes this run's networks."""
    runtime: Literal["ray", "serial"] = "ray"
    """`ray` runs the learner, shards and actors as processes. `serial` is one deterministic process."""
    redis: str | None = None
    """The URL of an external Redis server. Default: the run starts its own."""
    log_interval: PositiveCount = 2000
    """Environment steps between rows of training metrics."""
    learner: LearnerConfig = Field(default_factory=LearnerConfig)
    actors: ActorsConfig = Field(default_factory=ActorsConfig)
    replay: ReplayConfig = Field(default_factory=ReplayConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    supervision: SupervisionConfig = Field(default_factory=SupervisionConfig)
    wandb: WandbConfig = Field(default_factory=WandbConfig)

    _explicit_keys: frozenset[str] | None = PrivateAttr(None)

    def __eq__(self, other: object) -> bool:
        """Compare the values, regardless of which of them were explicit."""
        return isinstance(other, RunConfig) and self.model_dump() == other.model_dump()

    @property
    def explicit_keys(self) -> frozenset[str] | None:
        """The dotted keys that the user set, or None if that is unknown."""
        return self._explicit_keys

    def with_explicit_keys(self, keys: Iterable[str] | None) -> Self:
        """Return a copy whose `explicit_keys` are `keys`."""
        copy = self.model_copy()
        copy._explicit_keys = None if keys is None else frozenset(keys)
        return copy

    @property
    def env_config(self) -> EnvConfig:
        """The resolved `env` with its `env_args`."""
        family, _, scenario = self.env.partition("/")
        return EnvConfig(family, scenario, dict(self.env_args))

    @property
    def algorithm(self) -> AlgorithmSpec:
        """The registry entry of `algo`."""
        return ALGORITHMS[self.algo]

    @property
    def greedy_every(self) -> int | None:
        """Training episodes per greedy episode, or None if the run needs no greedy episodes."""
        return self.learner.greedy_every if self.learner.needs_greedy_episodes(self.algorithm) else None

    @property
    def last_step(self) -> int:
        """The environment step at which training stops."""
        return self.stop_at or self.steps

    @property
    def user_modules(self) -> list[str]:
        """The modules that the config names in import paths."""
        component_modules = [path.partition(":")[0] for path in self.learner.custom_components.values()]
        return sorted(
            {*component_modules, *self.env_config.family.get_user_modules(self.env_config.scenario)}
        )

    def get_stored_values(self) -> dict[str, Any]:
        """Return every value, without the credentials in the Redis URL."""
        values = self.model_dump()
        if self.redis:
            values["redis"] = re.sub(r"(?<=://).*@|(?<=[?&])\w*password=[^&]*", "", self.redis)
        return values

    def get_redacted_values(self) -> dict[str, Any]:
        """Return every value, with the credentials in `redis`, `env_args` and `learner` redacted."""
        values = self.get_stored_values()
        return values | {section: redact_values(values[section]) for section in ("env_args", "learner")}

    @field_validator("algo")
    @classmethod
    def _validate_algorithm(cls, algo: str) -> str:
        if algo not in ALGORITHMS:
            raise ValueError("should be an algorithm that `qfleet list` shows")
        return algo

    @field_validator("out", "start_from")
    @classmethod
    def _validate_location(cls, location: str | None) -> str | None:
        return location and validate_location(location)

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        learner, actors = self.learner, self.actors
        learner.validate_for_algorithm(self.algo, self.algorithm)
        if self.replay.capacity < learner.batch_size:
            raise ValueError(
                f"replay.capacity ({self.replay.capacity}) is smaller than learner.batch_size "
                f"({learner.batch_size}), so no batch can be sampled."
            )
        if actors.max_lead < actors.count:
            raise ValueError(
                f"actors.max_lead ({actors.max_lead}) is below actors.count ({actors.count}), "
                "so some actors could never start an episode."
            )
        if self.redis is not None and not _is_redis_url(self.redis):
            raise ValueError(
                "redis should be a URL such as redis://HOST:PORT or redis://:PASSWORD@HOST:PORT. "
                "Percent-encode /, #, ?, & and @ in the password, as %2F, %23, %3F, %26 and %40."
            )
        return self


def _is_redis_url(url: str) -> bool:
    """Return whether `url` parses such that no part of its password is parsed as a host, port or path."""
    try:
        parts = urlsplit(url)
        _ = parts.port  # Raises ValueError unless it is absent or a valid number.
        parse_qsl(parts.query, strict_parsing=True)  # Raises ValueError for a field without `=`.
    except ValueError:
        return False
    is_ambiguous = "#" in url or "@" in parts.path + parts.query
    return parts.scheme in ("redis", "rediss", "unix") and not is_ambiguous
