"""Counters of training progress, which depend only on the order in which episodes are admitted."""

from dataclasses import dataclass

from qfleet.core.settings import Count, Fraction


@dataclass(frozen=True)
class TrainingCounters:
    """The step counts and the scheduled values. The field names are keys of manifests and metrics rows."""

    env_steps: Count
    episodes: Count
    updates: Count
    td_lambda: Fraction
    epsilon: Fraction
    greedy_steps: Count = 0
    """The steps of greedy episodes within `env_steps`. The ε and λ schedules exclude them."""


@dataclass(frozen=True)
class EvaluationPoint:
    """A task to snapshot the weights after all earlier updates, and to record their score at `step`."""

    step: Count
    counters: TrainingCounters
