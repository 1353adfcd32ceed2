"""Calling a user's environment factory, and distinguishing invalid `env_args` from errors in its code."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from qfleet.core.errors import ConfigError
from qfleet.core.redaction import redact_values
from qfleet.envs.family import EnvArgs
from qfleet.system.imports import format_optional_suggestion


def get_parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `factory`. The result is empty for an extension type without a signature."""
    try:
        return inspect.signature(factory).parameters
    except ValueError:
        return {}


def call_factory(factory: Callable[..., Any], kwargs: EnvArgs) -> Any:
    """Return `factory(**kwargs)`, omitting `episode_limit` if it is rejected.

    Raises ConfigError if any other argument does not match the factory's parameters.
    """
    try:
        return factory(**kwargs)
    except TypeError as error:
        # The signature is not sufficient: many factories forward `**kwargs` to a class that rejects some.
        match = re.search(r"unexpected keyword argument '([^']+)'", str(error))
        rejected_key = match[1] if match else None
        is_binding_error = error.__traceback__ is not None and error.__traceback__.tb_next is None
        if "episode_limit" in kwargs and (
            rejected_key == "episode_limit" or "takes no arguments" in str(error)
        ):
            return call_factory(factory, {key: kwargs[key] for key in kwargs if key != "episode_limit"})
        if rejected_key is not None and rejected_key in kwargs:
            parameter_names = [
                parameter.name
                for parameter in get_parameters(factory).values()
                if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            ]
            suggestion = format_optional_suggestion(rejected_key, parameter_names)
            raise ConfigError(f"Unknown key 'env_args.{rejected_key}': {error}.{suggestion}") from None
        if is_binding_error:
            raise ConfigError(
                f"env_args {redact_values(kwargs)} do not match the environment's parameters: {error}."
            ) from None
        raise
