"""The description, default and valid values of every config key, read from the Settings classes."""

import ast
import inspect
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product
from typing import Any, get_args

from qfleet.config import presets
from qfleet.config.compose import DEFAULT_ALGO, DEFAULT_ENV
from qfleet.config.parsing import FlatConfig
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError
from qfleet.core.settings import Settings
from qfleet.envs.registry import list_env_names, resolve_env
from qfleet.learner.registry import ALGORITHMS


@dataclass(frozen=True)
class KeyDescription:
    """One key's entry in `qfleet list --keys` and in docs/keys.md."""

    key: str
    description: str
    default: Any
    """The default for the quick start. None if the key is unset by default."""
    is_preset_dependent: bool
    """Whether `env`, `algo` and `preset` select the default."""
    choices: list[str]
    maximum: float | None

    def format_default(self) -> str:
        """Return the default in override syntax, followed by `*` if it is preset-dependent."""
        value = self.default
        text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
        return f"{text} *".strip() if self.is_preset_dependent else text

    def format_valid_values(self) -> str:
        """Return the choices or the upper bound, or an empty string if the key has neither."""
        return f"at most {self.maximum:,}" if self.maximum else ", ".join(self.choices)


def describe_keys(settings_type: type[Settings], prefix: str = "") -> Iterator[KeyDescription]:
    """Yield the description of each key of `settings_type`, whose dotted keys start with `prefix`."""
    schemas, docstrings = (
        settings_type.model_json_schema()["properties"],
        _read_field_docstrings(settings_type),
    )
    for name, field in settings_type.model_fields.items():
        key = prefix + name
        if inspect.isclass(field.annotation) and issubclass(field.annotation, Settings):
            yield from describe_keys(field.annotation, f"{key}.")
            continue
        schema = schemas[name].get("anyOf", [schemas[name]])[0]
        has_default = not (field.is_required() or field.default_factory)
        yield KeyDescription(
            key=key,
            description=docstrings[name],
            default=_get_quick_start_defaults().get(key, field.default if has_default else None),
            is_preset_dependent=key in _find_preset_dependent_keys(),
            choices=schema.get("enum", []),
            maximum=schema.get("maximum", schema.get("le")),
        )


def _read_field_docstrings(settings_type: type[Settings]) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(settings_type)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(str(ast.literal_eval(docstring.value)).split())
        for field, docstring in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(docstring, ast.Expr)
    }


@cache
def _get_quick_start_defaults() -> FlatConfig:
    defaults = presets.get_defaults(resolve_env(DEFAULT_ENV, {}), ALGORITHMS[DEFAULT_ALGO], "paper")
    return defaults | {"env": DEFAULT_ENV, "algo": DEFAULT_ALGO}


@cache
def _find_preset_dependent_keys() -> set[str]:
    keys: set[str] = set()
    preset_names = get_args(RunConfig.model_fields["preset"].annotation)
    for env, algorithm, preset in product(list_env_names(), ALGORITHMS.values(), preset_names):
        with suppress(ConfigError):  # Some combinations are invalid, or need env_args.
            keys.update(presets.get_defaults(resolve_env(env, {}), algorithm, preset))
    return keys
