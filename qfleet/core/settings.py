"""The base class of all config sections, their field types, and the formatting of validation errors."""

import difflib
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from qfleet.core.errors import ConfigError
from qfleet.core.redaction import redact_values


def format_suggestion(invalid_name: str, choices: Iterable[str]) -> str:
    """Return a sentence with the choice closest to `invalid_name`, or with all `choices` if none is close."""
    names = {name.lower(): name for name in choices}
    if not names:
        return "No choices are available."
    if matches := difflib.get_close_matches(invalid_name.lower(), names, n=1, cutoff=0.5):
        return f"Did you mean '{names[matches[0]]}'?"
    return f"Choose from: {', '.join(names.values())}."


def resolve_choice(kind: str, name: str, choices: Iterable[str]) -> str:
    """Return the choice that equals `name`, ignoring case. `kind` describes the choices in a ConfigError."""
    names = {choice.lower(): choice for choice in choices}
    if name.lower() not in names:
        raise ConfigError(f"Unknown {kind} '{name}'. {format_suggestion(name, names.values())}")
    return names[name.lower()]


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_COUNT_PATTERN = re.compile(
    r"([+-]?\d[\d_]{0,30}(?:\.\d{0,30})?(?:e[+-]?\d{1,2})?) ?([kmgt]?)", re.IGNORECASE
)


def _parse_count(value: object) -> object:
    """Convert a string such as `40k` or `1e7` to an int, and leave other types to pydantic."""
    if not isinstance(value, str):
        return _reject_bool(value)
    if match := _COUNT_PATTERN.fullmatch(value.strip()):
        number = Decimal(match[1]) * 1000 ** " kmgt".index(match[2].lower() or " ")
        if number == int(number):
            return int(number)
    raise ValueError("should be an integer, such as 5000, 40k, 10M, 1e7 or 10_000")


Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_parse_count)]
PositiveCount = Annotated[Count, Field(gt=0)]
Number = Annotated[float, BeforeValidator(_reject_bool)]
PositiveNumber = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]


class Settings(BaseModel):
    """An immutable config section that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate `values`, or raise ConfigError. `prefix`, such as `env_args.`, precedes keys in it."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ConfigError(cls._format_error(error.errors()[0], prefix)) from None

    @classmethod
    def list_dotted_keys(cls, prefix: str = "") -> list[str]:
        """Return every key after `prefix`, with the keys of nested sections written as `section.key`."""
        keys = []
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                keys += field.annotation.list_dotted_keys(f"{prefix}{name}.")
            else:
                keys.append(prefix + name)
        return keys

    @classmethod
    def _format_error(cls, error: ErrorDetails, prefix: str) -> str:
        key = prefix + ".".join(str(part) for part in error["loc"])
        if error["type"] == "extra_forbidden":
            return f"Unknown key '{key}'. {format_suggestion(key, cls.list_dotted_keys(prefix))}"
        if error["type"] == "missing":
            return f"'{key}' is required."
        reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if not error["loc"]:  # A validator of several keys names them in its message.
            return reason
        return f"Bad value for '{key}': {redact_values(error['input'], key)!r} {reason}."
