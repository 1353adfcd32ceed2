"""Seeding, win flags and closing, shared by all adapters."""

import contextlib
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from qfleet.envs.interface import parse_flag

_WIN_KEYS = ("battle_won", "won", "is_success")
"""The `info` keys that may contain the win flag, in order of precedence."""


def seed_globals(seed: int) -> None:
    """Seed the global generators of `random` and NumPy. Many environments use them and ignore their seed."""
    random.seed(seed)
    np.random.seed(seed)


def get_win_flag(infos: Iterable[object]) -> bool | None:
    """Return whether all win flags in `infos` are true, or None if there is no win flag."""
    mappings = [info for info in infos if isinstance(info, Mapping)]
    for key in _WIN_KEYS:
        values = [info[key] for info in mappings if info.get(key) is not None]
        if flags := [parse_flag(value, f"info[{key!r}]") for value in values]:
            return all(flags)
    return None


def close_env(env: Any) -> None:
    """Call `env.close()` if it is implemented."""
    if hasattr(env, "close"):
        with contextlib.suppress(NotImplementedError):
            env.close()
