"""Importing a user's class or function from an import path in the config."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from qfleet.core.errors import ConfigError
from qfleet.core.settings import format_suggestion
from qfleet.system.code_snapshot import get_active_snapshot


def is_import_path(module: str, attribute: str) -> bool:
    """Return whether `module` and `attribute` are dotted identifiers, and `module` is not a file name."""
    return not module.endswith(".py") and all(
        name.isidentifier() for name in f"{module}.{attribute}".split(".")
    )


def import_callable(module_name: str, attribute: str) -> Callable[..., Any]:
    """Return the class or function `attribute` of a module that is installed or in the working directory.

    Raises ConfigError if the module or the attribute does not exist, or the attribute is not callable.
    """
    target: Any = _import_module(module_name)
    origin = target.__spec__.origin
    for name in attribute.split("."):
        if not hasattr(target, name):
            callables = (key for key, value in vars(target).items() if callable(value) and key[0] != "_")
            message = f"{module_name} ({origin}) has no '{attribute}'."
            if (snapshot := get_active_snapshot()).location and origin in snapshot.list_modified_files():
                message = (
                    f"The snapshot of {module_name} in {snapshot.location} has no '{attribute}'. "
                    f"{origin} has changed since. Define it in a new module, or use a different out=."
                )
            raise ConfigError(f"{message} {format_suggestion(name, callables)}")
        target = getattr(target, name)
    if not callable(target):
        raise ConfigError(f"{module_name}:{attribute} should be a class or a function, but is {target!r}.")
    factory: Callable[..., Any] = target
    return factory


def format_optional_suggestion(invalid_name: str, choices: Iterable[str]) -> str:
    """Return a space and the suggestion for `invalid_name`, or an empty string if there are no `choices`."""
    names = list(choices)
    return f" {format_suggestion(invalid_name, names)}" if names else ""


def _import_module(name: str) -> ModuleType:
    """Import `name`. The working directory is searched first for `name`, and last for its imports."""
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        sys.path.append(working_directory)
    top_level_name = name.partition(".")[0]
    local_spec = PathFinder.find_spec(top_level_name, [working_directory])
    if (
        local_spec
        and local_spec.origin
        and local_spec.loader
        and top_level_name not in sys.modules
        and top_level_name not in get_active_snapshot().modules
    ):
        sys.modules[top_level_name] = module_from_spec(local_spec)
        local_spec.loader.exec_module(sys.modules[top_level_name])
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        package, _, missing_name = error.name.rpartition(".")
        search_paths = vars(sys.modules[package]).get("__path__", []) if package else [working_directory]
        siblings = (module.name for module in pkgutil.iter_modules(search_paths) if module.name[0] != "_")
        message = f"No module '{error.name}' is installed or in the working directory, {working_directory}."
        raise ConfigError(message + format_optional_suggestion(missing_name, siblings)) from None
