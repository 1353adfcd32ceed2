"""Service discovery for `qfleet monitor`: each run or sweep writes its scrape targets to a cache file."""

import json
import re
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from qfleet.runs.directory import hash_location
from qfleet.system.cache_directory import get_cache_directory
from qfleet.system.storage import LocalStorage, StorageError

ScrapeTargets = list[dict[str, Any]]
"""Target groups in Prometheus's `file_sd` format."""

_REFRESH_INTERVAL_S = 30.0
_TARGET_TTL_S = 600.0
"""How long the targets of a killed run remain, during which Prometheus reports them as down."""


def get_targets_directory() -> Path:
    """Return the directory of this machine's target files."""
    return get_cache_directory() / "targets" / socket.gethostname()


def make_scrape_target(address: str, **labels: str) -> dict[str, Any]:
    """Return the target group for `address`. Label characters that are unsafe in a query become `_`."""
    safe_labels = {name: re.sub(r"[^\w=,.+/ -]", "_", value) for name, value in labels.items()}
    return {"targets": [address], "labels": safe_labels}


def remove_expired_targets() -> None:
    """Delete the target files that were not refreshed within their TTL."""
    for path in get_targets_directory().glob("*.json"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _TARGET_TTL_S:
                path.unlink()


class ScrapeTargetFile:
    """The target file of the run or sweep at `location`. Write errors are ignored: monitoring is optional."""

    def __init__(self, location: str) -> None:
        self._storage = LocalStorage(get_targets_directory())
        self._name = f"{hash_location(location)}.json"
        self._published_targets: ScrapeTargets = []
        self._refresh_due_s = 0.0

    def publish(self, targets: ScrapeTargets) -> None:
        """Write `targets` if they have changed or are due for a refresh. An empty list deletes the file."""
        if targets == self._published_targets and time.monotonic() < self._refresh_due_s:
            return
        self._published_targets, self._refresh_due_s = targets, time.monotonic() + _REFRESH_INTERVAL_S
        with suppress(StorageError):
            if targets:
                self._storage.write(self._name, [json.dumps(targets).encode()], is_durable=False)
            else:
                self._storage.delete(self._name)
