"""Temporary overrides of process-wide state, for the settings that Ray accepts in no other way."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`. On exit, restore the whole environment, which also reverts the block's changes."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    """Set the existing attribute `name` of `target` to `value`, and restore it on exit."""
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)
