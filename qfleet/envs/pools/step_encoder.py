"""Validation of an environment's spec and steps, and the encoding of steps as responses."""

import json
import operator
from dataclasses import asdict, fields

import numpy as np
from numpy.typing import NDArray

from qfleet.core.errors import ConfigError
from qfleet.core.specs import Entities, EnvSpec
from qfleet.envs.interface import WON_UNDEFINED, Step, parse_flag
from qfleet.envs.pools import protocol


class InvalidStepError(ValueError):
    """An environment returned a step that does not match its spec."""


def validate_spec(spec: object) -> EnvSpec:
    """Return `spec` with its sizes converted to built-in integers. Raises ConfigError if it is invalid."""
    if not isinstance(spec, EnvSpec):
        raise ConfigError(f"The environment's spec should be a qfleet.EnvSpec, but is {spec!r}.")
    sizes = {field.name: getattr(spec, field.name) for field in fields(EnvSpec) if field.name != "entities"}
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise ConfigError(f"The environment's spec.{name} should be a positive integer, but is {size!r}.")
    if not isinstance(spec.entities, Entities | None):
        raise ConfigError(
            f"The environment's spec.entities should be a qfleet.Entities, not {spec.entities!r}."
        )
    normalized = EnvSpec.from_dict(json.loads(json.dumps(asdict(spec), default=operator.index)))
    if normalized.entities and (error := normalized.entities.get_validation_error(normalized)):
        raise ConfigError(f"The environment's spec.entities does not match its sizes: {error}.")
    return normalized


class StepEncoder:
    """Validates each `Step`, and encodes it as a response in a reused buffer."""

    def __init__(self, spec: EnvSpec) -> None:
        self._episode_limit = spec.episode_limit
        dtype = protocol.make_record_dtype(spec)
        self._record_bytes = dtype.itemsize
        self._buffer = bytearray(protocol.HEADER.size + self._record_bytes)
        record = np.ndarray((), dtype, self._buffer, protocol.HEADER.size)
        self._fields: dict[str, NDArray[np.generic]] = {name: record[name] for name in dtype.names or ()}
        float_count = spec.n_agents * spec.obs_size + spec.state_size + 1
        self._floats = np.frombuffer(self._buffer, np.float32, float_count, protocol.HEADER.size)
        self._last_valid_mask = b""

    def encode(self, step: object, step_count: int) -> bytearray:
        """Return the response for `step`, which is valid until the next call. Raises InvalidStepError.

        `step_count` is the number of steps since the reset. At the episode limit, the step is truncated.
        """
        if not isinstance(step, Step):
            raise InvalidStepError(f"Expected a qfleet.Step, found {type(step).__name__}.")
        self._write_field("obs", step.obs)
        self._write_field("state", step.state)
        self._write_field("available", step.available)
        self._write_field("reward", step.reward)
        if np.count_nonzero(np.isfinite(self._floats)) != len(self._floats):
            self._raise_non_finite()
        terminated = parse_flag(step.terminated, "Step.terminated")
        truncated = parse_flag(step.truncated, "Step.truncated")
        truncated |= step_count >= self._episode_limit and not terminated
        is_final = terminated or truncated
        if not is_final:
            self._validate_action_mask()
        elif step_count == 0:
            raise InvalidStepError(
                f"Expected an active episode after reset, found {terminated=} and {truncated=}."
            )
        self._fields["terminated"][()] = terminated
        self._fields["truncated"][()] = truncated
        self._fields["won"][()] = WON_UNDEFINED if step.won is None else parse_flag(step.won, "Step.won")
        response_type = protocol.FINAL_TIMESTEP if is_final else protocol.TIMESTEP
        protocol.HEADER.pack_into(self._buffer, 0, response_type, self._record_bytes)
        return self._buffer

    def _write_field(self, name: str, value: object) -> None:
        field = self._fields[name]
        try:
            array = np.asarray(value, field.dtype)
        except (TypeError, ValueError) as error:
            raise InvalidStepError(f"Step.{name}: expected numbers of shape {field.shape}. {error}") from None
        if array.shape != field.shape:
            raise InvalidStepError(f"Step.{name}: expected shape {field.shape}, found {array.shape}.")
        field[...] = array

    def _raise_non_finite(self) -> None:
        """Raise an InvalidStepError that names the first non-finite element."""
        for name in ("obs", "state", "reward"):
            values = self._fields[name]
            for index in np.argwhere(~np.isfinite(values)).tolist():
                raise InvalidStepError(
                    f"Step.{name}{index or ''}: expected a finite float32, found {values[tuple(index)]}."
                )

    def _validate_action_mask(self) -> None:
        available = self._fields["available"]
        if (mask_bytes := available.tobytes()) == self._last_valid_mask:
            return
        has_action = np.logical_or.reduce(available, axis=1)
        if np.count_nonzero(has_action) != len(has_action):
            raise InvalidStepError(
                f"Step.available: expected at least one action for agent {has_action.argmin()}, found none."
            )
        self._last_valid_mask = mask_bytes
