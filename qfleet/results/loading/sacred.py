"""Reader for the sacred directories of PyMARL, pymarl2 and EPyMARL. Files are parsed only as plain JSON."""

import json
import re
from collections.abc import Callable
from math import isfinite, nan
from posixpath import basename
from typing import Any

import pandas as pd
from pydantic import BaseModel, TypeAdapter

from qfleet.core.errors import CorruptDataError
from qfleet.core.redaction import redact_values
from qfleet.core.settings import PositiveCount
from qfleet.results.loading import sacred_tasks
from qfleet.results.loading.run import (
    PRETRAINED,
    RETURN,
    STEPS,
    WALL_TIME,
    WIN_RATE,
    RunRecord,
    RunSettings,
    format_error,
)
from qfleet.runs.directory import MAX_LOG_BYTES
from qfleet.system.storage import MissingFileError, Storage, UnreadableError

_CONFIG_FILE, _RUN_FILE, _INFO_FILE, _METRICS_FILE = "config.json", "run.json", "info.json", "metrics.json"
FILE_NAMES = _CONFIG_FILE, _RUN_FILE, _INFO_FILE, _METRICS_FILE, "cout.txt"

METRIC_NAME_MAP = {
    "episode": "episodes",
    "loss_td": "loss",
    "test_total_return_mean": RETURN,
    "test_score_reward_mean": WIN_RATE,
}
"""PyMARL's metric names mapped to qfleet's. A column is renamed only if the run lacks qfleet's name."""

_IGNORED_KEY_PATTERN = re.compile(
    r"""(env|env_args|name|__\w+__|(\w+_)?seed|repeat_id|unique_token|load_step|evaluate|render(_mode)?
    |(use_|which_|visible_|n_|num_)?(gpu|cuda)s?(_(id|ids|idx|index|num|no|devices?|visible_devices))?
    |(buffer_|train_)?device(_(id|ids|idx|index|num|name))?|buffer_cpu_only|cpu_inference
    |(num|n|torch|n_training)_threads|thread_num|host(name)?|port|pid|(slurm_)?job_id|time_?stamp
    |(\w+_)?log_interval|log_level|verbose|save_(model|replay)(_interval|_path|_dir)?
    |(local_)?(results?|logs?|save|out(put)?|tb|tb_logs?|replay|video|sacred)_?(dir|path|root|folder)
    |(use_)?(wandb|tensorboard|swanlab|mlflow|comet)(_\w+)?)(\..*)?""",
    re.VERBOSE | re.IGNORECASE,
)
"""Keys of PyMARL and its forks for the host, logging, output paths and the seed. They are not compared."""
_MASKED_KEYS = {
    *("label", "hypergroup", "group", "tag", "tags", "comment", "remark", "remarks", "note", "notes"),
    *("run_id", "run_name", "exp_id", "test_interval", "test_nepisode"),
}
"""Annotations and the evaluation schedule. They do not affect training, but a difference is reported."""
_STATUS_MAP = {"COMPLETED": "finished", "FAILED": "failed", "INTERRUPTED": "interrupted", "QUEUED": "queued"}


class _Config(BaseModel):
    name: str
    env: str
    env_args: dict[str, Any] = {}
    seed: int | None = None
    t_max: PositiveCount
    test_interval: float = 0
    evaluate: bool = False
    save_replay: bool = False
    checkpoint_path: str | None = None


class _RunState(BaseModel):
    status: str = "RUNNING"
    start_time: str | None = None
    fail_trace: list[str] = []


class _MetricSeries(BaseModel):
    steps: list[Any]
    values: list[Any]
    timestamps: list[str] = []


_JSON_OBJECT_ADAPTER = TypeAdapter(dict[str, Any])
_SERIES_ADAPTER = TypeAdapter(dict[str, _MetricSeries])


def is_run(location: str, file_names: set[str]) -> bool:
    """Return whether `location`, which contains `file_names`, is a sacred run, even an incomplete one."""
    file_count = len(file_names.intersection(FILE_NAMES))
    return file_count > 1 or (file_count == 1 and basename(location).isdecimal())


def _load_json[T](storage: Storage, name: str, parse: Callable[[dict[str, Any]], T]) -> T:
    """Return `parse` of the JSON file `name`, or of {} if it is missing. Raises CorruptDataError."""
    try:
        return parse(_JSON_OBJECT_ADAPTER.validate_python(json.loads(storage.read(name, MAX_LOG_BYTES))))
    except MissingFileError:
        return parse({})
    except (ValueError, RecursionError) as error:
        raise CorruptDataError(f"{name}: {format_error(error)}") from None


def _parse_number(value: object) -> float:
    """Return `value` as a number, or NaN if it is not one.

    jsonpickle stores a numpy scalar as {"value": ...}, and a tensor as a pickle, which is never loaded.
    """
    value = value.get("value") if isinstance(value, dict) else value
    return value if isinstance(value, int | float) else nan


def _build_column(steps: list[Any], values: list[Any]) -> "pd.Series[float]":
    """Return `values` indexed by `steps`. sacred appends to the lists separately, so either can be longer."""
    pairs = zip(map(_parse_number, steps), values, strict=False)
    return pd.Series(
        {int(step): _parse_number(value) for step, value in pairs if isfinite(step)}, dtype="float64"
    )


def _parse_info(info: dict[str, Any]) -> dict[str, _MetricSeries]:
    names = [name for name in info if f"{name}_T" in info]
    return _SERIES_ADAPTER.validate_python(
        {name: {"steps": info[f"{name}_T"], "values": info[name]} for name in names}
    )


def _read_logs(storage: Storage, add_reason: Callable[[str], None]) -> list[tuple[str, _MetricSeries]]:
    """Return the series of both metrics files. sacred rewrites each in place, so either may be truncated."""
    logs: list[tuple[str, _MetricSeries]] = []
    errors = []
    for name, parse in (_INFO_FILE, _parse_info), (_METRICS_FILE, _SERIES_ADAPTER.validate_python):
        try:
            logs += _load_json(storage, name, parse).items()
        except CorruptDataError as error:
            errors.append(error)
    if errors and not logs:
        raise errors[0]
    if errors:
        add_reason(f"One of its two metrics files cannot be read ({errors[0]}), so the other is used.")
    return logs


def _read_state(storage: Storage, add_reason: Callable[[str], None]) -> _RunState:
    try:
        return _load_json(storage, _RUN_FILE, _RunState.model_validate)
    except CorruptDataError as error:
        add_reason(f"Its status is inferred from its metrics ({error}).")
        return _RunState()


def _build_dataframe(logs: list[tuple[str, _MetricSeries]], start_time: str | None) -> pd.DataFrame:
    longest_logs = dict(sorted(logs, key=lambda item: len(item[1].values)))
    columns = {name: _build_column(log.steps, log.values) for name, log in longest_logs.items()}
    if start_time:
        times = {
            _parse_number(step): timestamp
            for _, log in logs
            for step, timestamp in zip(log.steps, log.timestamps, strict=False)
        }
        datetimes = pd.to_datetime([start_time, *times.values()], format="ISO8601", utc=True)
        columns[WALL_TIME] = _build_column(list(times), list((datetimes[1:] - datetimes[0]).total_seconds()))
    frame = pd.DataFrame(columns).dropna(axis="columns", how="all").sort_index()
    frame = frame.rename(
        columns={source: target for source, target in METRIC_NAME_MAP.items() if target not in frame}
    )
    return frame.drop(columns=STEPS, errors="ignore").rename_axis(STEPS).reset_index()


def read_metrics(storage: Storage) -> pd.DataFrame:
    """Return a row for each step at which a metric was logged. Only EPyMARL records the wall time."""
    add_reason = RunRecord(storage.location).add_reason
    return _build_dataframe(_read_logs(storage, add_reason), _read_state(storage, add_reason).start_time)


def _infer_status(state: _RunState, config: _Config, metrics: pd.DataFrame) -> tuple[str, str]:
    """Return the run's status in qfleet's terms, and the reason for it."""
    if state.status in _STATUS_MAP:
        return _STATUS_MAP[state.status], "".join(state.fail_trace[-1:]).strip()
    # PyMARL exits with os._exit, so sacred saves neither the final status nor the last seconds of metrics.
    if (metrics[STEPS] >= config.t_max - max(2 * config.test_interval, config.t_max / 100)).any():
        return "finished", ""
    return "running", "It may have been killed, which sacred does not record."


def _create_settings(raw_values: dict[str, Any], config: _Config) -> RunSettings:
    redacted_values = redact_values(raw_values)
    raw, redacted = sacred_tasks.flatten_values(raw_values), sacred_tasks.flatten_values(redacted_values)
    env, args, defaults = sacred_tasks.translate_env(config.env, redacted_values.get("env_args", {}))
    values = {
        key: value
        for key, value in redacted.items()
        if not (_IGNORED_KEY_PATTERN.fullmatch(key) or key in _MASKED_KEYS)
    }
    values |= args | {"checkpoint_path": PRETRAINED if config.checkpoint_path else None}
    masked_values = {key: raw[key] for key in raw.keys() & values.keys() if raw[key] != redacted[key]}
    masked_values |= {key: raw[key] for key in (*_MASKED_KEYS, "checkpoint_path") if raw.get(key)}
    algo = f"pymarl:{config.name}"
    return RunSettings(
        algo, env, algo, config.seed, config.t_max, values, defaults, frozenset(raw), masked_values
    )


def read_run(storage: Storage) -> RunRecord:
    """Return the sacred run in `storage`. If it is invalid, its status is `unreadable`, with a reason."""
    run = RunRecord(storage.location)
    try:
        if not storage.exists(_CONFIG_FILE):
            return RunRecord(run.location, reason=f"{_CONFIG_FILE} is missing.")
        run.raw_config = _load_json(storage, _CONFIG_FILE, dict)
        config = _Config.model_validate(run.raw_config)
        if config.evaluate or (config.save_replay and config.checkpoint_path):
            run.status, run.reason = "skipped", "It only evaluated a checkpoint."
            return run
        run.settings = _create_settings(run.raw_config, config)
        state = _read_state(storage, run.add_reason)
        run.start_time = state.start_time
        run.metrics = _build_dataframe(_read_logs(storage, run.add_reason), state.start_time)
        run.status, reason = _infer_status(state, config, run.metrics)
        run.add_reason(reason)
    except (CorruptDataError, UnreadableError, ValueError) as error:
        run.reason = f"Its sacred files cannot be read as a PyMARL run ({format_error(error)})."
    return run
