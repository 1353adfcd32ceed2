"""The gRPC server of one replay shard."""

import hmac
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from qfleet.core.errors import CorruptDataError
from qfleet.formats.episode import EpisodeError
from qfleet.formats.episode_schema import EpisodeSchema
from qfleet.protos import replay_pb2_grpc
from qfleet.protos.replay_pb2 import (
    DESCRIPTOR,
    Empty,
    EpisodeBatch,
    EpisodeKeys,
    EpisodeMetadataBatch,
    SaveRequest,
    SegmentFile,
    WatchRequest,
)
from qfleet.replay_service.protocol import (
    KEEPALIVE_MS,
    SECRET_HEADER,
    chunk_records,
    from_keys,
    get_message_size_options,
    segment_from_proto,
    segment_to_proto,
    to_keys,
)
from qfleet.replay_service.shard import Shard, ShardFullError
from qfleet.system.storage import StorageError

SERVICE_NAME = DESCRIPTOR.services_by_name["Replay"].full_name
_MAX_METADATA_PER_MESSAGE = 4096
_MAX_THREADS = 4096  # Each open stream occupies one thread. Threads start on demand.


@contextmanager
def _abort_on_error(context: grpc.ServicerContext) -> Iterator[None]:
    """Abort the call with the status code that corresponds to the shard's exception."""
    try:
        yield
    except EpisodeError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"An episode was rejected: {error}.")
    except ShardFullError as error:
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
    except KeyError as error:
        context.abort(grpc.StatusCode.NOT_FOUND, f"The shard does not store the episode {error}.")
    except CorruptDataError as error:
        context.abort(grpc.StatusCode.DATA_LOSS, str(error))
    except StorageError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


class _ReplayServicer(replay_pb2_grpc.ReplayServicer):
    """Maps each RPC of `replay.proto` to a method of `shard`."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    def Insert(self, request_iterator: Iterator[EpisodeBatch], context: grpc.ServicerContext) -> Empty:
        with _abort_on_error(context):
            for message in request_iterator:
                for record in message.records:
                    self._shard.insert(record)
        return Empty()

    def Watch(self, request: WatchRequest, context: grpc.ServicerContext) -> Iterator[EpisodeMetadataBatch]:
        cursor = 0
        while context.is_active():
            metadata, cursor = self._shard.wait_for_metadata(cursor, timeout_s=0.5)
            for chunk in batched(metadata, _MAX_METADATA_PER_MESSAGE):
                yield EpisodeMetadataBatch(metadata=chunk)

    def Fetch(self, request: EpisodeKeys, context: grpc.ServicerContext) -> Iterator[EpisodeBatch]:
        with _abort_on_error(context):
            return chunk_records(self._shard.fetch(from_keys(request.keys)))

    def Delete(self, request: EpisodeKeys, context: grpc.ServicerContext) -> Empty:
        self._shard.delete(from_keys(request.keys))
        return Empty()

    def FindMissing(self, request: EpisodeKeys, context: grpc.ServicerContext) -> EpisodeKeys:
        return EpisodeKeys(keys=to_keys(self._shard.find_missing(from_keys(request.keys))))

    def Save(self, request: SaveRequest, context: grpc.ServicerContext) -> Iterator[SegmentFile]:
        with _abort_on_error(context):
            segments = self._shard.save(request.file_prefix, from_keys(request.keys))
            yield SegmentFile()  # Acknowledges that the records are pinned.
            yield from map(segment_to_proto, segments)

    def Load(self, request: SegmentFile, context: grpc.ServicerContext) -> Empty:
        with _abort_on_error(context):
            self._shard.load(segment_from_proto(request))
        return Empty()

    def Restore(self, request: EpisodeBatch, context: grpc.ServicerContext) -> Empty:
        with _abort_on_error(context):
            self._shard.restore(request.records)
        return Empty()


class _AuthInterceptor(grpc.ServerInterceptor):
    """Rejects every call whose metadata lacks the run's secret."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        client_secret = str(dict(handler_call_details.invocation_metadata).get(SECRET_HEADER, ""))
        if hmac.compare_digest(client_secret.encode(), self._secret):
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._reject_call)

    @staticmethod
    def _reject_call(requests: object, context: grpc.ServicerContext) -> None:
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "The run's secret is missing or incorrect.")


class ShardServer:
    """Serves `shard` and the standard gRPC health check on an ephemeral port of `host`."""

    def __init__(self, shard: Shard, schema: EpisodeSchema, host: str, secret: str) -> None:
        options = [
            *get_message_size_options(schema),
            ("grpc.so_reuseport", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
        ]
        self._server = grpc.server(
            ThreadPoolExecutor(_MAX_THREADS), interceptors=[_AuthInterceptor(secret)], options=options
        )
        replay_pb2_grpc.add_ReplayServicer_to_server(_ReplayServicer(shard), self._server)
        health_servicer = health.HealthServicer()
        health_servicer.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(health_servicer, self._server)
        self.address = f"{host}:{self._server.add_insecure_port(f'{host}:0')}"
        self._server.start()

    def close(self) -> None:
        """Cancel all calls, and block until the server has stopped."""
        self._server.stop(grace=None).wait()
