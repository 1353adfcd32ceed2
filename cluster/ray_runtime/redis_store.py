"""The Redis implementation of `KeyValueStore`, and the Redis server that a run manages."""

import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from qfleet.core.errors import ConfigError, RecoverableError, RunError
from qfleet.core.redaction import redact_text
from qfleet.system.managed_process import ManagedProcess

_START_TIMEOUT_S = 30.0
_KEY_TTL_S = 3600
"""Each write renews the TTL, so only the keys of a killed run expire."""
MAXMEMORY_HINT = "Raise its maxmemory, free memory in it, or omit redis= so that the run starts a server."


def generate_key_prefix() -> str:
    """Return a random key prefix, which separates one store's keys from the others on a server."""
    return f"qfleet/{secrets.token_hex(8)}/"


class RedisStore:
    """A `KeyValueStore` whose keys start with `prefix`, so that runs can share a server. It is picklable.

    It uses only commands of Redis 6.0. All values are fields of one hash, so they expire or are evicted
    together, which the learner detects in the same way as a restart of the server.
    """

    def __init__(self, url: str, prefix: str, timeout_s: float | None = None) -> None:
        """With `timeout_s=None`, a call retries until a server responds at `url`."""
        self._url, self._prefix, self._timeout_s = url, prefix, timeout_s
        self._hash_key = prefix + "values"
        self._redis = redis.Redis.from_url(
            url,
            protocol=2,
            socket_connect_timeout=timeout_s or 5,
            socket_timeout=timeout_s or 60,
            retry=Retry(ConstantBackoff(0.1), 0 if timeout_s else 2**62),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RedisStore, (self._url, self._prefix, self._timeout_s)

    def put(self, key: str, value: bytes) -> None:
        """Set `key` to `value`."""
        self._execute(("HSET", self._hash_key, key, value), ("EXPIRE", self._hash_key, _KEY_TTL_S))

    def get(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it is missing."""
        with self._translate_errors():
            return cast("bytes | None", self._redis.hget(self._hash_key, key))

    def get_and_set(self, key: str, value: bytes) -> bytes | None:
        """Atomically set `key` to `value`, and return its previous value."""
        previous_value: bytes | None = self._execute(
            ("HGET", self._hash_key, key),
            ("HSET", self._hash_key, key, value),
            ("EXPIRE", self._hash_key, _KEY_TTL_S),
        )
        return previous_value

    def delete(self, key: str) -> None:
        """Delete the value of `key`, if it exists."""
        with self._translate_errors():
            self._redis.hdel(self._hash_key, key)

    def push(self, key: str, value: bytes) -> None:
        """Append `value` to the queue `key`."""
        self._execute(("RPUSH", self._prefix + key, value), ("EXPIRE", self._prefix + key, _KEY_TTL_S))

    def pop_all(self, key: str) -> list[bytes]:
        """Atomically remove and return all values of the queue `key`, oldest first."""
        values: list[bytes] = self._execute(
            ("LRANGE", self._prefix + key, 0, -1), ("DEL", self._prefix + key)
        )
        return values

    def clear(self) -> None:
        """Delete this store's keys and disconnect. Ignore Redis errors, which must not fail the run."""
        with self._redis, suppress(redis.RedisError):
            self._redis.delete(self._hash_key)
            for key in self._redis.scan_iter(self._prefix + "*", count=1000):
                self._redis.delete(key)

    def _execute(self, *commands: tuple[str | bytes | int, ...]) -> Any:
        """Execute `commands` as one transaction, and return the reply to the first."""
        with self._translate_errors(), self._redis.pipeline() as transaction:
            for command in commands:
                transaction.execute_command(*command)  # type: ignore[no-untyped-call]
            return transaction.execute()[0]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise RunError at `maxmemory`, and RecoverableError for any other Redis error.

        The original error is not chained, because it can quote the password.
        """
        try:
            yield
        except redis.OutOfMemoryError:
            raise RunError(f"Redis has reached maxmemory and rejects writes. {MAXMEMORY_HINT}") from None
        except redis.RedisError as error:
            # A server echoes the arguments of an unknown command, such as AUTH, truncated to 128 bytes.
            message = re.sub(r"(?s)^Command # .* caused error: |, with args beginning with.*", "", str(error))
            raise RecoverableError(f"Redis error: {redact_text(message, {'redis': self._url})}") from None


def check_reachable(url: str) -> None:
    """Raise ConfigError unless the server at `url` accepts a write."""
    try:
        store = RedisStore(url, generate_key_prefix(), timeout_s=5)
        store.put("probe", b"")
    except RunError as error:
        raise ConfigError(f"The Redis server given with redis= cannot be used. {error}") from None
    except (ValueError, TypeError, AttributeError, redis.RedisError):  # The message can quote the password.
        raise ConfigError(
            "The URL given with redis= has an invalid port or query parameter. "
            "Percent-encode special characters in the password: / is %2F, # is %23, ? is %3F, & is %26."
        ) from None
    store.clear()


class RedisServer:
    """A `redis-server` child process on a free port of `host`, with persistence disabled."""

    def __init__(self, host: str, password: str) -> None:
        with socket.create_server((host, 0)) as placeholder:
            self._host, self._port = host, port = placeholder.getsockname()
        self.url = f"redis://:{password}@{host}:{port}"
        self._config_text = (
            f'bind {host}\nport {port}\nrequirepass {password}\nsave ""\ndir /\ndbfilename qfleet-none.rdb\n'
        )
        self._start()

    def restart(self) -> None:
        """Replace the process with an empty server at the same URL."""
        self.close()
        self._start()

    def close(self) -> None:
        """Terminate the process and wait until it has exited."""
        self.process.terminate()
        self.process.wait()

    def _start(self) -> None:
        # The config goes to standard input, where no other user can read the password.
        self.process = ManagedProcess(["redis-server", "-"], stdin_text=self._config_text)
        try:
            self.process.wait_for_port(self._host, self._port, _START_TIMEOUT_S)
        except OSError as error:
            raise type(error)(f"redis-server {error}") from None
