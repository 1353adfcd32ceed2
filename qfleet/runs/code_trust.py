"""The user's consent to execute a run's code.

A run directory names code in two ways: the modules in its snapshot, and the import paths and arguments in its
config. The SHA-256 digest of each is recorded when this user starts the run or consents to it. The record is
outside the run directory, so whoever wrote that directory cannot forge it.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError
from qfleet.system.cache_directory import get_cache_directory, is_writable_directory
from qfleet.system.code_snapshot import CodeSnapshot

_MAX_LISTED_NAMES = 8


def _get_record_path() -> Path:
    directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "qfleet"
    return (directory if is_writable_directory(directory) else get_cache_directory()) / "trusted_code"


def _read_trusted_digests() -> set[str]:
    with suppress(OSError):
        return set(_get_record_path().read_text("ascii", "replace").split())
    return set()


def _get_entry_points(config: RunConfig) -> dict[str, object]:
    """Return the arguments that each import path in `config` is called with, by a description of the path."""
    learner, env_config = config.learner, config.env_config
    entry_points: dict[str, object] = {
        f"learner.{key}={path}": getattr(learner, f"{key}_args")
        for key, path in learner.custom_components.items()
    }
    if env_config.family.get_user_modules(env_config.scenario):
        entry_points[f"env={config.env}"] = config.env_args
    return entry_points


def _compute_digests(code: CodeSnapshot, configs: Iterable[RunConfig]) -> dict[str, str]:
    """Return a description of each module of `code` and each entry point of `configs`, by its digest.

    The descriptions are hashed too, so rewording one revokes the recorded consent.
    """
    items = [(f"the module {name}", entry) for name, entry in code.modules.items()]
    entry_points = [item for config in configs for item in _get_entry_points(config).items()]
    return {hashlib.sha256(ascii(item).encode()).hexdigest(): item[0] for item in (*entry_points, *items)}


def _find_untrusted(code: CodeSnapshot, configs: Iterable[RunConfig]) -> dict[str, str]:
    digests = _compute_digests(code, configs)
    trusted_digests = _read_trusted_digests() if digests else set()
    return {digest: name for digest, name in digests.items() if digest not in trusted_digests}


def is_trusted(code: CodeSnapshot) -> bool:
    """Return whether the user trusts every module of `code`."""
    return not _find_untrusted(code, [])


def record_trust(code: CodeSnapshot, *configs: RunConfig) -> None:
    """Record that the user trusts `code` and `configs`. If the record is read-only, nothing is stored."""
    if new_digests := _find_untrusted(code, configs):
        with suppress(OSError):
            (path := _get_record_path()).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with path.open("a") as record:
                record.write("".join(f"{digest}\n" for digest in new_digests))


def require_trust(location: str, code: CodeSnapshot, *configs: RunConfig, consent: bool) -> None:
    """Raise ConfigError unless `code` and `configs`, read from `location`, are trusted.

    With `consent`, record them as trusted instead.
    """
    if consent:
        record_trust(code, *configs)
    elif names := list(_find_untrusted(code, configs).values()):
        listed_names = ", ".join(names[:_MAX_LISTED_NAMES]) + ", ..." * (len(names) > _MAX_LISTED_NAMES)
        raise ConfigError(
            f"{location} would execute code that you have not run on this machine: {listed_names}. "
            "If you trust its author, add --trust-code (trust_code=True in Python). "
            "The consent is remembered until that code changes."
        )
