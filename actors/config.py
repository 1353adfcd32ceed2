"""The `actors.*` and `eval.*` config keys."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from qfleet.core.settings import Count, Fraction, PositiveCount, PositiveNumber, Settings
from qfleet.envs.pools.base import Timeouts


class ActorsConfig(Settings):
    """The `actors.*` keys: parallelism, exploration and environment timeouts."""

    count: Annotated[PositiveCount, Field(le=4096)] = 1
    """Number of actor processes. The serial runtime always has one."""
    envs: Annotated[PositiveCount, Field(le=4096)] = 8
    """Number of environments in each actor."""
    max_lead: PositiveCount = 256
    """Maximum number of training episodes in flight: started, but not yet admitted by the learner."""
    epsilon_start: Fraction = 1.0
    """Initial ε, the probability that an agent takes a random action."""
    epsilon_finish: Fraction = 0.05
    """Final ε, reached after `actors.epsilon_steps` environment steps."""
    epsilon_steps: Count = 100_000
    """Environment steps over which ε is annealed from `actors.epsilon_start` to `actors.epsilon_finish`."""
    start_deadline_s: PositiveNumber | None = None
    """Timeout in seconds for a subprocess environment to start. Default: set by its family."""
    reset_deadline_s: PositiveNumber | None = None
    """Timeout in seconds for one reset of a subprocess environment. Default: set by its family."""
    step_deadline_s: PositiveNumber | None = None
    """Timeout in seconds for one step of a subprocess environment. Default: set by its family."""

    def resolve_timeouts(self, defaults: Timeouts) -> Timeouts:
        """Return `defaults`, overridden by the `*_deadline_s` keys that are set."""
        return replace(
            defaults,
            start_s=self.start_deadline_s or defaults.start_s,
            reset_s=self.reset_deadline_s or defaults.reset_s,
            step_s=self.step_deadline_s or defaults.step_s,
        )


class EvalConfig(Settings):
    """The `eval.*` keys: the evaluations during training."""

    interval: PositiveCount = 10_000
    """Number of training environment steps between evaluations."""
    episodes: Annotated[PositiveCount, Field(le=100_000)] = 32
    """Number of greedy episodes in each evaluation."""
