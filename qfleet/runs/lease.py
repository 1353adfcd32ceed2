"""A lease that gives each run one writer, on any storage with read-after-write consistency.

A contender writes its claim file and then lists the other claims, so of two concurrent contenders at least
one sees the other. A claim from this machine is live if its process is running. A claim from another machine
is live if it is being renewed. An unreadable lease file never counts as missing.
"""

import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from qfleet.core.errors import ConfigError, CorruptDataError, RunError
from qfleet.system.storage import DirectoryRemovedError, LocalStorage, MissingFileError, Storage, StorageError

RENEWAL_INTERVAL_S = 5.0
LEASE_TTL_S = 30.0
_CLAIM_DIRECTORY = "lease"
_HOLDER_FILE = "lease/holder.json"
_MAX_ACQUIRE_ATTEMPTS = 4
_STATUS_TTL_S = 180.0
"""The TTL for status checks, which compare timestamps. It allows for an S3 outage and clock skew."""
_open_tokens: set[str] = set()
"""Tokens of this process's open claims. A closed claim's file remains in a moved or unreachable directory."""


class LeaseLostError(RunError):
    """This process cannot verify that it still holds the lease, so it must stop writing."""


class LeaseHeldError(ConfigError):
    """Another live process holds the lease."""


class _Claim(BaseModel):
    """The contents of a claim file and of `holder.json`. A field with an alias is stored under that key."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    token: str
    host: str
    pid: int
    pid_namespace: str = Field(validation_alias="pid_space", serialization_alias="pid_space")
    start_ticks: int = Field(validation_alias="born", serialization_alias="born")
    """The start time of the process, which distinguishes it from a later process with the same `pid`."""
    renewal_count: int = Field(default=0, validation_alias="renewals", serialization_alias="renewals")
    generation: int = Field(default=0, validation_alias="epoch", serialization_alias="epoch")
    location: str | None = None
    renewed_at: float | None = None


def _get_pid_namespace() -> str:
    """Return an id of this boot and PID namespace. Two PIDs are comparable only if their ids are equal."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id} {Path('/proc/self/ns/pid').readlink()}"


def _get_start_ticks(pid: int) -> int | None:
    """Return the start time of `pid` in ticks since boot, which ignore clock changes. None if it exited."""
    with suppress(OSError, psutil.Error):
        if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    return None


def _get_uptime_s() -> float:
    """Return a monotonic time that, unlike `time.monotonic`, advances while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _read_claim(storage: Storage, name: str) -> _Claim:
    """Return the claim in the file `name`. Raises MissingFileError, UnreadableError or CorruptDataError."""
    try:
        return _Claim.model_validate_json(storage.read(name, max_bytes=4096))
    except ValidationError:
        raise CorruptDataError(f"{storage.location}/{name} is corrupt") from None


def _list_claims(storage: Storage) -> list[str]:
    return [name for name in storage.list_files(_CLAIM_DIRECTORY) if name.endswith(".claim")]


def _resolve_location(storage: Storage) -> str:
    return os.path.realpath(storage.path) if isinstance(storage, LocalStorage) else storage.location


def _is_claim_process_alive(storage: Storage, claim: _Claim, pid_namespace: str) -> bool | None:
    """Return whether `claim` is live, or None if only its renewals can determine that."""
    if claim.pid_namespace != pid_namespace:
        return None
    is_closed = claim.pid == os.getpid() and claim.token not in _open_tokens
    if is_closed or _get_start_ticks(claim.pid) != claim.start_ticks:
        return False
    # A claim made under another path may have been moved or copied here with its directory.
    return True if claim.location in (None, _resolve_location(storage)) else None


def describe_dead_holder(storage: Storage, last_write_at: float) -> str | None:
    """Return a message if the last holder is known to be dead, and otherwise None. Neither writes nor waits.

    `last_write_at` is the Unix time of the holder's last known write, for a claim without `renewed_at`.
    """
    try:
        holder, reason = _read_claim(storage, _HOLDER_FILE), "exited without recording a result"
        for name in _list_claims(storage):
            claim = _read_claim(storage, name)
            is_live = _is_claim_process_alive(storage, claim, _get_pid_namespace())
            if is_live is None:
                age_s = time.time() - (claim.renewed_at or last_write_at)
                is_live, reason = age_s < _STATUS_TTL_S, f"has not renewed its lease for {age_s:,.0f} s"
            if is_live:
                return None
    except (CorruptDataError, StorageError):
        return None
    return f"The driver, process {holder.pid} on {holder.host}, {reason}."


class Lease:
    """Exclusive write access to a run directory, renewed by a background thread until `close`."""

    def __init__(self, storage: Storage, notify: Callable[[str], None]) -> None:
        """Acquire the lease, which can block for `LEASE_TTL_S`. `notify` receives messages for the user.

        Raises LeaseHeldError, or StorageError if another holder cannot be ruled out.
        """
        self._storage, self._notify, pid = storage, notify, os.getpid()
        self._claim = _Claim(
            token=secrets.token_hex(8),
            host=socket.gethostname(),
            pid=pid,
            pid_namespace=_get_pid_namespace(),
            start_ticks=_get_start_ticks(pid) or 0,
            location=_resolve_location(storage),
        )
        self._claim_name = f"{_CLAIM_DIRECTORY}/{self._claim.token}.claim"
        storage.on_outage = notify
        self._acquire()
        storage.require_root()
        self._verified_at_s = _get_uptime_s()
        self._closed = threading.Event()
        self._renewal_thread = threading.Thread(target=self._run_renewal_loop, daemon=True)
        self._renewal_thread.start()

    def increment_generation(self, after: int) -> int:
        """Record and return a generation that is greater than `after` and than any earlier holder's."""
        self.verify()
        self._claim.generation = max(self._claim.generation, after) + 1
        self._write_claim(_HOLDER_FILE)
        return self._claim.generation

    def verify(self) -> None:
        """Raise LeaseLostError, DirectoryRemovedError or UnreadableError unless the lease is still held."""
        read_start_s = _get_uptime_s()
        try:
            holder = _read_claim(self._storage, _HOLDER_FILE)
        except MissingFileError as error:
            if not self._storage.exists(self._claim_name):
                raise DirectoryRemovedError.for_location(self._storage.location) from None
            raise LeaseLostError(f"The lease cannot be verified: {error}.") from None
        except CorruptDataError as error:
            raise LeaseLostError(f"The lease cannot be verified: {error}.") from None
        if holder.token != self._claim.token:
            raise LeaseLostError(f"Process {holder.pid} on {holder.host} has taken over this run's lease.")
        self._verified_at_s = read_start_s

    def verify_if_stale(self) -> None:
        """Call `verify` if it last succeeded more than half of `LEASE_TTL_S` ago."""
        if _get_uptime_s() - self._verified_at_s > LEASE_TTL_S / 2:
            self.verify()

    def close(self) -> None:
        """Stop the renewals and release the lease."""
        self._closed.set()
        self._renewal_thread.join()
        self._delete_claim()

    def _delete_claim(self) -> None:
        _open_tokens.discard(self._claim.token)
        with suppress(StorageError):
            self._storage.delete(self._claim_name)

    def _acquire(self) -> None:
        _open_tokens.add(self._claim.token)
        try:
            for _ in range(_MAX_ACQUIRE_ATTEMPTS):
                self._write_claim(self._claim_name)
                if (other_claim := self._find_live_claim()) is None:
                    holder = self._read_if_valid(_HOLDER_FILE)
                    self._claim.generation = holder.generation if holder else 0
                    return self._write_claim(_HOLDER_FILE)
                self._storage.delete(self._claim_name)
                if (holder := self._read_if_valid(_HOLDER_FILE)) and holder.token == other_claim.token:
                    break
                time.sleep(random.uniform(0.05, 0.5))  # The other contender may be backing off too.
            assert other_claim
            raise LeaseHeldError(
                f"{self._storage.location} is in use by process {other_claim.pid} on {other_claim.host}. "
                "Stop that process, or set out= to another directory."
            )
        except BaseException:
            self._delete_claim()
            raise

    def _find_live_claim(self) -> _Claim | None:
        """Return another contender's live claim, if any. Deletes the dead claims that it reads."""
        for name in _list_claims(self._storage):
            if name != self._claim_name:
                with suppress(MissingFileError):
                    if claim := self._read_if_live(name):
                        return claim
                    self._storage.delete(name)
        return None

    def _read_if_live(self, name: str) -> _Claim | None:
        """Return the claim in the file `name` if it is live. Raises MissingFileError.

        A corrupt claim, which a power failure can leave, is live if it is renewed.
        """
        claim = self._read_unless_corrupt(name)
        if claim:
            is_live = _is_claim_process_alive(self._storage, claim, self._claim.pid_namespace)
            if is_live is not None:
                return claim if is_live else None
        owner = f"process {claim.pid} on {claim.host}" if claim else f"the owner of the corrupt {name}"
        self._notify(f"Waiting up to {LEASE_TTL_S:g} s to see whether {owner} renews its lease.")
        deadline_s = _get_uptime_s() + LEASE_TTL_S
        while (current_claim := self._read_unless_corrupt(name)) in (claim, None):
            if _get_uptime_s() >= deadline_s:
                return None
            write_start_s = _get_uptime_s()
            self._renew_claim()
            if _get_uptime_s() - write_start_s > LEASE_TTL_S / 2:
                # A storage outage has blocked the owner's renewals too.
                deadline_s = _get_uptime_s() + LEASE_TTL_S
            time.sleep(LEASE_TTL_S / 60)
        return current_claim

    def _run_renewal_loop(self) -> None:
        while not self._closed.wait(RENEWAL_INTERVAL_S):
            try:
                self.verify()
                self._renew_claim()
            except (LeaseLostError, DirectoryRemovedError):
                self._verified_at_s = float("-inf")  # The next `verify_if_stale` raises.
            except StorageError:
                continue

    def _renew_claim(self) -> None:
        self._claim.renewal_count += 1
        self._write_claim(self._claim_name)

    def _write_claim(self, name: str) -> None:
        self._claim.renewed_at = time.time()
        self._storage.write(name, [self._claim.model_dump_json().encode()], is_durable=name == _HOLDER_FILE)

    def _read_unless_corrupt(self, name: str) -> _Claim | None:
        """Return the claim, or None if its file is corrupt. Raises MissingFileError or UnreadableError."""
        try:
            return _read_claim(self._storage, name)
        except MissingFileError:
            raise
        except CorruptDataError:
            return None

    def _read_if_valid(self, name: str) -> _Claim | None:
        """Return the claim, or None if its file is missing or corrupt. Raises UnreadableError."""
        with suppress(CorruptDataError):
            return _read_claim(self._storage, name)
        return None
