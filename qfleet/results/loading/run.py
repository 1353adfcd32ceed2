"""The representation of a run that the report uses, independent of the program that wrote it."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from qfleet.config.parsing import FlatConfig
from qfleet.core.redaction import redact_text
from qfleet.system.code_snapshot import CodeSnapshot

WIN_RATE = "test_battle_won_mean"
RETURN = "test_return_mean"
STEPS, WALL_TIME, POLICY_LAG = "env_steps", "wall_s", "policy_lag"
QFLEET_PROGRAM = "qfleet"
PRETRAINED = "pretrained"
"""The placeholder for the path of the initial weights, which usually differs for each seed."""

FloatArray = NDArray[np.float64]

_MAX_VALUE_LENGTH = 60


def _format_json(value: object) -> str:
    """Return compact JSON, except that a mapping's keys keep their types and are sorted."""
    if isinstance(value, dict):
        items = (f"{_format_json(key)}:{_format_json(item)}" for key, item in value.items())
        return f"{{{','.join(sorted(items))}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_format_json, value))}]"
    return json.dumps(value, default=str)


def format_value(value: object) -> str:
    """Return `value` in command-line syntax, with long values truncated and hashed.

    Two settings are considered equal if and only if their formatted values are equal.
    """
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int) and 10_000 <= value < 10**9:
        unit, suffix = (10**6, "M") if value >= 10**6 else (1000, "k")
        if value % (unit // 100) == 0:
            return f"{value / unit:g}{suffix}"
    text = value if isinstance(value, str) else _format_json(value)
    if len(text) > _MAX_VALUE_LENGTH:
        return f"{text[:30]}...{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return text


def format_error(error: Exception) -> str:
    """Return a one-line description of an `error` that was raised while reading a file."""
    if isinstance(error, ValidationError):
        first_error = error.errors()[0]
        return f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}".removeprefix(": ")
    return str(error).partition("\n")[0].rstrip(".")


@dataclass(frozen=True)
class RunSettings:
    """A run's configuration, normalized for comparison with other runs."""

    program: str
    """The program that wrote the run. A key has the same meaning in all runs of one program."""
    env: str
    algo: str
    seed: int | None
    budget: int
    """The environment step at which the run is configured to stop."""
    values: FlatConfig
    """Every setting that can affect the results, with defaults for those that the run does not record."""
    defaults: FlatConfig
    """The `values` of a config that specifies only the environment and the algorithm."""
    recorded_keys: frozenset[str] = frozenset()
    """Every key in the run's config, including those that cannot affect the results."""
    masked_values: FlatConfig = field(default_factory=dict, repr=False)
    """The unredacted values that do not affect grouping. They are never shown, as some are credentials."""

    def format_setting(self, key: str) -> str:
        """Return the formatted value of `key`, or "null" if the run has no such key."""
        return format_value(self.values.get(key))

    def get_overrides(self) -> dict[str, str]:
        """Return the formatted values that differ from their defaults, by key."""
        return {
            key: value
            for key in self.values
            if (value := self.format_setting(key)) != format_value(self.defaults.get(key))
        }


class BestEvaluation(BaseModel):
    """An evaluation of a run's best weights, as saved by `qfleet eval --weights best --save`."""

    returns: Annotated[list[FiniteFloat], Field(min_length=1)]
    wins: Annotated[list[FiniteFloat], Field(min_length=1)] | None = None
    weights_sha256: str | None = None
    """None in version 1 of the file format, which identifies the weights by `env_steps` and `updates`."""
    env_steps: int | None = None
    updates: int | None = None


@dataclass(eq=False)
class RunRecord:
    """The data loaded from one run directory. Records are compared and hashed by identity."""

    location: str
    status: str = "unreadable"
    reason: str = ""
    """Sentences that explain the status and any read errors."""
    settings: RunSettings | None = None
    metrics: pd.DataFrame = field(default_factory=pd.DataFrame)
    best_evaluation: BestEvaluation | None = None
    name: str = ""
    """The location without the prefix that is common to all runs of the report."""
    code: CodeSnapshot | None = None
    """The code snapshot, which is empty without code.zip. None for a queued run or a sacred run."""
    versions: dict[str, str] = field(default_factory=dict)
    start_time: str | None = None
    """The ISO 8601 start time, which only sacred records."""
    raw_config: FlatConfig = field(default_factory=dict, repr=False)
    """The config with its credentials, for `redact_text`."""

    def redact_text(self, text: str) -> str:
        """Return `text` with the credentials of this run's config masked."""
        return redact_text(text, self.raw_config)

    def add_reason(self, sentence: str) -> None:
        """Append `sentence` to `reason`."""
        self.reason = f"{self.reason} {sentence}".strip()

    def get_series(self, metric: str, value_column: str | None = None) -> tuple[FloatArray, FloatArray]:
        """Return the sorted steps at which `metric` is finite, and its values at those steps.

        If `value_column` is given, the values are taken from that column. A repeated step uses its last row.
        """
        if not {STEPS, metric} <= set(self.metrics.columns):
            return np.empty(0), np.empty(0)
        steps, values = (self.metrics[name].to_numpy(np.float64) for name in (STEPS, metric))
        rows = np.flatnonzero(np.isfinite(steps) & np.isfinite(values))[::-1]
        steps, latest_indices = np.unique(steps[rows], return_index=True)
        if value_column is not None:
            values = self.metrics.reindex(columns=[value_column])[value_column].to_numpy(np.float64)
        return steps, values[rows[latest_indices]]

    def has_metric(self, metric: str) -> bool:
        """Return whether `metric` has a finite value at any step."""
        return self.get_series(metric)[0].size > 0

    @property
    def last_evaluated_step(self) -> int | None:
        """The step of the last evaluation, or None if there is none."""
        steps, _ = self.get_series(RETURN)
        return int(steps[-1]) if steps.size else None
