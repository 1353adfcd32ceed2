"""Parsing of settings from YAML files, `key=value` overrides and mappings, with nested or dotted keys."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import yaml

from qfleet.core.errors import ConfigError
from qfleet.core.redaction import redact_values

Source = str | Path | Mapping[str, Any]
FlatConfig = dict[str, Any]
"""Values under dotted keys."""

MAX_CONFIG_BYTES = 2**20
_MAX_VALUES = 100_000
_MAX_DEPTH = 32
_DIGITS_PATTERN = r"\d+([eE][-+]?\d+|[kKmMgG])?"
_STRING_KEYS = {"env", "algo", "out", "redis", "start_from"}
_NUMERIC_NAME = re.compile(r"[-+]?\d+")


class _Loader(yaml.SafeLoader):
    """A loader that rejects duplicate keys and decimal commas. `1e-3` is a number, and a date a string."""

    def construct_document(self, node: yaml.Node) -> Any:
        seen = set()
        for key, name, value in islice(_iter_entries(node), _MAX_VALUES):
            if key in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key}' is given twice", problem_mark=name.start_mark)
            seen.add(key)
            is_string = key.removeprefix("base.") in _STRING_KEYS and isinstance(value, yaml.ScalarNode)
            if is_string and not value.tag.endswith(":null"):
                value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{name}' is given twice", problem_mark=key.start_mark)
            seen.add(name)
        for (_, value), (key, _) in pairwise(node.value):
            if _is_split_by_comma(value, key):
                _raise_comma_error(f"{value.value},{key.value}", value)
        return super().construct_mapping(node, deep)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> Any:
        """Reject decimal commas, as in [0,5, 0,8] and [0,001], but accept [0,1,2] as three numbers."""
        pairs = list(pairwise(node.value))
        has_spaces = any(right.start_mark.index > left.end_mark.index + 1 for left, right in pairs)
        for left, right in pairs:
            if _is_split_by_comma(left, right) and (has_spaces or re.match(r"0\d", right.value)):
                _raise_comma_error(f"{left.value},{right.value}", left)
        return super().construct_sequence(node, deep)


def _iter_entries(node: yaml.Node, prefix: str = "") -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Yield the dotted key, the key node and the value node of each leaf of `node`."""
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            if isinstance(value, yaml.MappingNode) and value.value and prefix.count(".") <= _MAX_DEPTH:
                yield from _iter_entries(value, f"{prefix}{name.value}.")
            else:
                yield _normalize_key(f"{prefix}{name.value}"), name, value


def _is_split_by_comma(left: yaml.Node, right: yaml.Node) -> bool:
    is_adjacent = right.start_mark.index == left.end_mark.index + 1
    return is_adjacent and left.tag == "!integer" and bool(re.fullmatch(_DIGITS_PATTERN, str(right.value)))


def _raise_comma_error(text: str, node: yaml.Node) -> None:
    problem = f"'{text}' has a comma. Write a decimal with a point, and a count as 10_000"
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, regex) for tag, regex in resolvers if tag.endswith((":bool", ":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_NUMBER_FORMATS: dict[str, tuple[str, Callable[[_Loader, yaml.Node], object]]] = {
    "!integer": (r"\d+(_\d+)*", lambda loader, node: int(node.value)),
    "!real": (r"(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", lambda loader, node: float(node.value)),
    "!nonfinite": (r"\.(inf|Inf|INF|nan|NaN|NAN)", lambda loader, node: float(node.value.replace(".", ""))),
    "!prefixed": (r"0(x[\da-fA-F]+|o[0-7]+|b[01]+)", lambda loader, node: int(node.value, 0)),
    "!comma": (rf"(\d+,)+{_DIGITS_PATTERN}", lambda loader, node: _raise_comma_error(node.value, node)),
}
for _tag, (_pattern, _construct) in _NUMBER_FORMATS.items():
    _Loader.add_implicit_resolver(_tag, re.compile(f"[-+]?{_pattern}$"), list("-+.0123456789"))
    _Loader.add_constructor(_tag, _construct)


def _parse_yaml(text: str | bytes, origin: str, has_line_numbers: bool) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if has_line_numbers and error.problem_mark else ""
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise ConfigError(f"{origin}{line}: {problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{origin} cannot be read as YAML in UTF-8: {str(error).splitlines()[0]}") from None


def _check_size(value: object, origin: str) -> None:
    """Reject a `value` that is too large or deep: a few YAML aliases can expand to billions of values."""
    pending = [(value, 0)]
    for _ in range(_MAX_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > _MAX_DEPTH:
            break
        if isinstance(value, Mapping | list):
            pending += [
                (inner, depth + 1) for inner in (value.values() if isinstance(value, Mapping) else value)
            ]
    raise ConfigError(
        f"{origin} holds more than {_MAX_VALUES:,} values, or nests them more than {_MAX_DEPTH} deep."
    )


def _normalize_key(key: str) -> str:
    """Return `key` in lower case, except for the part under an `*_args` section."""
    section, *argument_path = re.split(r"(?i)(?<=_args)\.", key.strip(), maxsplit=1)
    return ".".join([section.lower(), *argument_path])


def _is_path_segment(name: object) -> bool:
    """Return whether the mapping key `name` is unchanged by a round trip through a dotted key."""
    return (
        isinstance(name, str) and bool(re.fullmatch(r"[^.\s]+", name)) and not _NUMERIC_NAME.fullmatch(name)
    )


def _check_argument_name(prefix: str, name: object) -> None:
    """Reject a `name` that would reach the user's code as a different key than was written."""
    if prefix.endswith("_args.") and not _is_path_segment(name):
        raise ConfigError(
            f"{prefix[:-1]} has the key {name!r}, which is not a valid argument name. "
            f"To set a nested value, use a nested mapping or the whole dotted key, {prefix}NAME.KEY."
        )
    _, _, path = f"{prefix}{name}".partition("_args.")
    if path and not all(map(_is_path_segment, path.split("."))):
        raise ConfigError(
            f"The key '{prefix}{name}' has a part that is a number, is empty or contains a space, so its "
            "type is ambiguous. Give the whole mapping as the value, as in env_args.weights='{0: 1.0}'."
        )


def _iter_leaves(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key and its value.

    An argument's mapping stays one value if it is empty, or if a dotted key would alter its keys.
    """
    for name, value in values.items():
        key = _normalize_key(f"{prefix}{name}")
        _check_argument_name(prefix, name.strip() if isinstance(name, str) else name)
        if isinstance(value, Mapping) and (
            "_args." not in key or (value and all(map(_is_path_segment, value)))
        ):
            yield from _iter_leaves(value, f"{key}.")
        elif key in _STRING_KEYS and isinstance(value, Path):
            yield key, str(value)
        else:
            yield key, value


def _flatten_values(values: object, origin: str) -> FlatConfig:
    if not isinstance(values, Mapping):
        raise ConfigError(f"{origin} should contain lines of the form 'key: value'.")
    _check_size(values, origin)
    flat: FlatConfig = {}
    for key, value in _iter_leaves(values):
        if key in flat:
            raise ConfigError(f"{origin} gives '{key}' twice.")
        flat[key] = value
    return flat


def _read_file(path: Path) -> FlatConfig:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        hint = "" if path.suffix in (".yaml", ".yml") else " A setting is written key=value."
        raise ConfigError(f"Cannot read the config file '{path}': {error.strerror}.{hint}") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is too large for a config file: the limit is {MAX_CONFIG_BYTES:,} bytes.")
    return parse_config_file(data, str(path))


def parse_config_file(data: bytes, origin: str) -> FlatConfig:
    """Parse a file that must contain at least one setting, so that a truncated one selects no defaults."""
    if not (values := parse_yaml_file(data, origin)):
        raise ConfigError(f"{origin} holds no settings. Write lines of the form 'key: value'.")
    return values


def parse_yaml_file(data: bytes, origin: str) -> FlatConfig:
    """Parse a YAML file. No-break spaces, common in text from web pages, count as spaces."""
    values = _parse_yaml(data.replace("\N{NO-BREAK SPACE}".encode(), b" "), origin, has_line_numbers=True)
    return {} if values is None else _flatten_values(values, origin)


def _read_source(source: Source) -> FlatConfig:
    if isinstance(source, Mapping):
        return _flatten_values(source, "The mapping")
    # `Path.is_file` raises on a string too long to be a file name.
    if isinstance(source, Path) or "=" not in source or os.path.isfile(source):  # noqa: PTH113
        return _read_file(Path(source))
    key, _, text = source.partition("=")
    if not text.strip():
        raise ConfigError(f"'{source}' has no value. Write key=value, with no spaces.")
    is_string = _normalize_key(key) in _STRING_KEYS and text != "null"
    origin = f"'{key}={redact_values(text, key)}'"
    return _flatten_values(
        {key: text if is_string else _parse_yaml(text, origin, has_line_numbers=False)}, origin
    )


def merge_sources(sources: Iterable[Source]) -> FlatConfig:
    """Return the values of all `sources` under dotted keys. Later sources override earlier ones."""
    merged: FlatConfig = {}
    for source in sources:
        for key, value in _read_source(source).items():
            merged.pop(key, None)
            merged[key] = value
    return merged


def unflatten(flat: FlatConfig) -> dict[str, Any]:
    """Return the dotted keys of `flat` as nested dicts."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        inner = nested
        for section in sections:
            if not isinstance(inner.get(section), dict):
                inner[section] = {}
            inner = inner[section]
        inner[name] = deepcopy(value) if isinstance(value, dict) else value  # A later key can write into it.
    return nested
