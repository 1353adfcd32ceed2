"""The values of `env_args` and `learner.*_args`: their validation, and a lossless JSON encoding."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator

_FLOAT_TAG, _ITEMS_TAG = "!float", "!items"


def _validate_value(value: object) -> Any:
    """Return a copy of `value` that consists of the built-in types that YAML stores without loss."""
    if isinstance(value, Mapping):
        return {_validate_value(key): _validate_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_validate_value(item) for item in value]
    if isinstance(value, float):
        if math.isnan(value):
            raise ValueError("should not contain NaN")
        return float(value)
    if value is None or type(value) in (bool, int, str):
        return value
    raise ValueError(
        "should consist of numbers, strings, booleans, null, lists and mappings, "
        f"but contains a value of type {type(value).__name__}"
    )


Arguments = dict[str, Annotated[Any, AfterValidator(_validate_value)]]
"""Keyword arguments for a user's code. A nested mapping can have keys of any scalar type."""


def encode_json_value(value: Any) -> Any:
    """Return `value` as strict JSON, in which infinities and mappings with non-string keys are tagged."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key not in (_FLOAT_TAG, _ITEMS_TAG) for key in value):
            return {key: encode_json_value(item) for key, item in value.items()}
        return {_ITEMS_TAG: [encode_json_value(list(pair)) for pair in value.items()]}
    if isinstance(value, list):
        return [encode_json_value(item) for item in value]
    return {_FLOAT_TAG: str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def decode_json_value(value: Any) -> Any:
    """Invert `encode_json_value`."""
    if isinstance(value, list):
        return [decode_json_value(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if _FLOAT_TAG in value:
        return float(value[_FLOAT_TAG])
    if _ITEMS_TAG in value:
        return dict(decode_json_value(value[_ITEMS_TAG]))
    return {key: decode_json_value(item) for key, item in value.items()}
