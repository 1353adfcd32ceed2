"""The CPUs and memory that this process may use, including cgroup limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")


def _read_tokens(path: Path) -> list[str]:
    """Return the whitespace-separated tokens of a kernel file, or an empty list if it is unreadable."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def _find_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups, v1 and v2, and of their ancestors."""
    for line in _PROCESS_CGROUP_FILE.read_text().splitlines() if _PROCESS_CGROUP_FILE.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = _CGROUP_ROOT / controllers
        if not mount.is_dir():
            mount = _CGROUP_ROOT / controller
        # A container without a cgroup namespace sees the host's path, but has only its subtree mounted.
        parts = Path(path).parts[1:]
        while parts and not mount.joinpath(*parts).is_dir():
            parts = parts[1:]
        yield from (mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def get_cpu_count() -> int:
    """Return the number of CPUs that this process's affinity mask and cgroup quotas allow."""
    cpu_counts = [len(os.sched_getaffinity(0))]
    for group in _find_cgroups("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        tokens = [token for name in names for token in _read_tokens(group / name)]
        if len(tokens) == 2 and tokens[0].isdigit():  # An unlimited quota is `max` in v2 and -1 in v1.
            cpu_counts.append(math.ceil(int(tokens[0]) / int(tokens[1])))
    return min(cpu_counts)


def get_available_memory() -> int:
    """Return the number of bytes that are available on the machine and within every cgroup limit."""
    free_bytes = [psutil.virtual_memory().available]
    for group in _find_cgroups("memory"):
        tokens = _read_tokens(group / "memory.stat")
        counters = dict(zip(tokens[::2], tokens[1::2], strict=True))
        used_bytes = int(counters.get("anon") or counters.get("total_rss") or 0)
        limits = [
            *_read_tokens(group / "memory.max"),
            *_read_tokens(group / "memory.limit_in_bytes"),
            counters.get("hierarchical_memory_limit", "max"),  # Covers v1 ancestors that are not mounted.
        ]
        free_bytes += [max(int(limit) - used_bytes, 0) for limit in limits if limit != "max"]
    return min(free_bytes)
