"""Reader for qfleet's run directories. Configs are treated as data: no module that they name is imported."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json
from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from qfleet.config.compose import compose_config, parse_stored_settings
from qfleet.config.parsing import MAX_CONFIG_BYTES, FlatConfig, merge_sources, unflatten
from qfleet.core.errors import ConfigError, CorruptDataError
from qfleet.core.redaction import redact_values
from qfleet.core.settings import Count, PositiveCount
from qfleet.formats import weights
from qfleet.results.loading.run import (
    PRETRAINED,
    QFLEET_PROGRAM,
    RETURN,
    STEPS,
    WIN_RATE,
    BestEvaluation,
    RunRecord,
    RunSettings,
    format_error,
)
from qfleet.runs.directory import (
    BEST_WEIGHTS_FILE,
    CODE_FILE,
    CONFIG_FILE,
    EVALUATION_FILE,
    MAX_JSON_BYTES,
    METRICS_FILE,
    SUMMARY_FILE,
    read_metrics_bytes,
)
from qfleet.runs.lease import describe_dead_holder
from qfleet.runs.resume import MUTABLE_ON_RESUME
from qfleet.system import code_snapshot
from qfleet.system.storage import MissingFileError, Storage, UnreadableError

_COMPARED_KEYS = {
    "stop_at",
    "runtime",
    "actors.count",
    "actors.envs",
    "actors.max_lead",
    "env_args.step_delay",
}
"""Keys that a resume may change, but that separate methods so that their effect can be compared."""
_IGNORED_KEYS = {
    *MUTABLE_ON_RESUME,
    "env",
    "algo",
    "seed",
    "wandb",
    "checkpoint",
    "supervision",
} - _COMPARED_KEYS
"""Keys and whole sections that are not compared when runs are grouped."""


class _Config(BaseModel):
    model_config = ConfigDict(strict=True)

    env: str
    algo: str
    preset: str = "paper"
    seed: Count = 0
    steps: PositiveCount
    stop_at: PositiveCount | None = None


class _Summary(BaseModel):
    status: Literal["running", "finished", "interrupted", "failed"]
    env_steps: int
    reason: str = ""
    written_at: float = 0.0
    versions: dict[str, object] = {}


def _drop_ignored_keys(values: FlatConfig) -> FlatConfig:
    return {key: value for key, value in values.items() if not {key, key.partition(".")[0]} & _IGNORED_KEYS}


def _resolve_config(*sources: FlatConfig) -> FlatConfig:
    """Return the config that `sources` resolve to, or {} if its algorithm or scenario is unknown."""
    with suppress(ConfigError):
        return merge_sources([compose_config(sources).get_stored_values()])
    return {}


def _create_settings(raw_values: FlatConfig) -> RunSettings:
    config = _Config.model_validate(raw_values)
    values = merge_sources([redact_values(unflatten(raw_values))])
    if values.get("start_from"):
        values["start_from"] = PRETRAINED
    masked_values = {
        key: value for key, value in _drop_ignored_keys(raw_values).items() if value != values.get(key)
    }
    identity = config.model_dump(include={"env", "algo", "preset", "seed"})
    env_args = {key: value for key, value in values.items() if key.startswith("env_args.")}
    base_defaults = _resolve_config(identity)
    # A matrix game's defaults depend on its size, which is one of its `env_args`.
    derived_defaults = {
        key: value for key, value in _resolve_config(identity, env_args).items() if key not in env_args
    }
    defaults = _drop_ignored_keys(base_defaults | derived_defaults | {"preset": "paper"})
    stop_at = None if config.stop_at == config.steps else config.stop_at
    values = defaults | _drop_ignored_keys(values) | {"stop_at": stop_at}
    return RunSettings(
        QFLEET_PROGRAM,
        config.env,
        config.algo,
        config.seed,
        stop_at or config.steps,
        values,
        defaults,
        frozenset(raw_values),
        masked_values,
    )


def read_metrics(storage: Storage, columns: Collection[str] | None = None) -> pd.DataFrame:
    """Return the complete rows of metrics.jsonl, with the columns in `columns` or, by default, all."""
    data = b""
    with suppress(MissingFileError):
        data = read_metrics_bytes(storage)
    for literal in b": NaN", b": Infinity", b": -Infinity":  # Python writes these, but they are not JSON.
        data = data.replace(literal, b": null")
    if not (end := data.rfind(b"\n") + 1):
        return pd.DataFrame({STEPS: pd.Series(dtype="int64")})
    options = pyarrow.json.ParseOptions()
    if columns is not None:
        options.explicit_schema = pa.schema((name, pa.float64()) for name in columns)
        options.unexpected_field_behavior = "ignore"
    lines = pa.BufferReader(pa.py_buffer(data)[:end])
    table = pyarrow.json.read_json(lines, pyarrow.json.ReadOptions(use_threads=False), options)
    frame: pd.DataFrame = table.to_pandas(use_threads=False)
    return frame


def _is_current_evaluation(evaluation: BestEvaluation, storage: Storage, run: RunRecord) -> bool:
    """Return whether `evaluation` was computed with the run's current best weights."""
    try:
        data = storage.read(BEST_WEIGHTS_FILE, weights.MAX_WEIGHTS_BYTES)
    except MissingFileError:
        # Without the checkpoints, apply the learner's rule: the highest win rate, then return, then step.
        steps, returns = run.get_series(RETURN)
        win_rates = np.nan_to_num(run.get_series(RETURN, value_column=WIN_RATE)[1])
        return bool(steps.size and steps[np.lexsort((steps, returns, win_rates))[-1]] == evaluation.env_steps)
    arrays, metadata = weights.deserialize_arrays(data), weights.read_metadata(data)
    if evaluation.weights_sha256:
        return evaluation.weights_sha256 == weights.hash_weights(weights.select_prefix("agent.", arrays))
    return (evaluation.env_steps, evaluation.updates) == (metadata.get(STEPS), metadata.get("updates"))


def read_run(storage: Storage, columns: Collection[str]) -> RunRecord:
    """Return the readable data of the run in `storage`, with the metrics in `columns`.

    If a required file is missing or corrupt, the status is `unreadable` and the reason names the file.
    """
    run = RunRecord(storage.location)

    @contextmanager
    def record_read_errors(name: str, is_required: bool = True) -> Iterator[None]:
        try:
            yield
        except (CorruptDataError, UnreadableError, ValueError) as error:
            description = (
                "is missing"
                if isinstance(error, MissingFileError)
                else f"cannot be read ({format_error(error)})"
            )
            run.status = "unreadable" if is_required else run.status
            run.add_reason(f"{name} {description}.")

    failure_reason = ""
    with record_read_errors(SUMMARY_FILE):
        summary = _Summary.model_validate_json(storage.read(SUMMARY_FILE, MAX_JSON_BYTES))
        run.status, failure_reason = summary.status, summary.reason
        if run.status == "running" and (reason := describe_dead_holder(storage, summary.written_at)):
            run.status, failure_reason = "interrupted", reason
        run.versions = {name: str(version) for name, version in summary.versions.items()}
    with record_read_errors(CONFIG_FILE):
        values = parse_stored_settings(storage.read(CONFIG_FILE, MAX_CONFIG_BYTES), CONFIG_FILE)
        # `failure_reason` is used only if the config was read, since redaction needs its credentials.
        run.raw_config, run.reason = unflatten(values), f"{failure_reason} {run.reason}".strip()
        run.settings = _create_settings(values)
    with record_read_errors(CODE_FILE):
        has_snapshot = storage.exists(CODE_FILE)
        run.code = (
            code_snapshot.CodeSnapshot.from_zip(
                storage.read(CODE_FILE, 2 * code_snapshot.MAX_SNAPSHOT_BYTES), CODE_FILE
            )
            if has_snapshot
            else code_snapshot.CodeSnapshot()
        )
    with record_read_errors(METRICS_FILE):
        run.metrics = read_metrics(storage, columns)
    with record_read_errors(EVALUATION_FILE, is_required=False), suppress(MissingFileError):
        saved_evaluation = from_json(storage.read(EVALUATION_FILE, MAX_JSON_BYTES))
        if not isinstance(saved_evaluation, dict) or saved_evaluation.get("weights") == "best":
            evaluation = BestEvaluation.model_validate(saved_evaluation)
            with record_read_errors(BEST_WEIGHTS_FILE, is_required=False):
                if _is_current_evaluation(evaluation, storage, run):
                    run.best_evaluation = evaluation
                else:
                    run.add_reason(f"{EVALUATION_FILE} is not of the current best weights, and is ignored.")
    return run


def create_queued_run(location: str, config: FlatConfig) -> RunRecord:
    """Return the record of a sweep's run that has not started, from its `config` in the sweep index."""
    try:
        return RunRecord(
            location, "queued", settings=_create_settings(merge_sources([config])), raw_config=config
        )
    except ValueError as error:
        return RunRecord(
            location, reason=f"Its config in the sweep index cannot be read ({format_error(error)})."
        )
