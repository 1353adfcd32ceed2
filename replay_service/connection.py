"""Code shared by the gRPC reader and writer: routing, channels and error translation."""

import queue
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from qfleet.core.errors import CorruptDataError, RunError
from qfleet.formats.episode import EpisodeId
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.protos.replay_pb2_grpc import ReplayStub
from qfleet.replay_service.interface import ShardUnavailableError
from qfleet.replay_service.protocol import KEEPALIVE_MS, SECRET_HEADER, get_message_size_options


class RequestRejectedError(RunError):
    """A shard rejected a request. A retry would fail in the same way."""


_ERROR_TYPES = {
    grpc.StatusCode.INVALID_ARGUMENT: RequestRejectedError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: RequestRejectedError,
    grpc.StatusCode.NOT_FOUND: RequestRejectedError,
    grpc.StatusCode.FAILED_PRECONDITION: RequestRejectedError,
    grpc.StatusCode.UNAUTHENTICATED: RequestRejectedError,
    grpc.StatusCode.DATA_LOSS: CorruptDataError,
}


def get_shard_index(id: EpisodeId, shard_count: int) -> int:
    """Return the shard that stores `id`. Each actor's episodes are distributed round-robin."""
    return (id.actor + id.sequence) % shard_count


def drain_queue[T](source: queue.SimpleQueue[T], timeout_s: float | None) -> list[T]:
    """Remove and return all items of `source`. Block up to `timeout_s` for the first, or forever if None."""
    items = []
    with suppress(queue.Empty):
        items.append(source.get(timeout=timeout_s))
        while True:
            items.append(source.get_nowait())
    return items


class ShardConnection:
    """A gRPC channel to one shard, with the call metadata that authenticates to it."""

    def __init__(self, address: str, schema: EpisodeSchema, secret: str) -> None:
        options = [
            *get_message_size_options(schema),
            ("grpc.enable_http_proxy", 0),
            ("grpc.keepalive_time_ms", KEEPALIVE_MS),
            ("grpc.http2.max_pings_without_data", 0),
        ]
        self.address = address
        self.channel = grpc.insecure_channel(address, options)
        self.stub = ReplayStub(self.channel)
        self.metadata = ((SECRET_HEADER, secret),)

    @contextmanager
    def translate_rpc_errors(self) -> Iterator[None]:
        """Raise a `grpc.RpcError` as RequestRejectedError, CorruptDataError or ShardUnavailableError."""
        try:
            yield
        except grpc.RpcError as error:
            details = error.details() or ""
            # An unhandled exception in the server has the same status code as some connection failures.
            default_type = RequestRejectedError if details.startswith("Exception") else ShardUnavailableError
            error_type = _ERROR_TYPES.get(error.code(), default_type)
            raise error_type(f"Replay shard {self.address}: {details}") from None
