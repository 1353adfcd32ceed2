"""Reading an environment's spec in a temporary worker process, before a run starts."""

import json
import selectors
import time

from qfleet.core.errors import ConfigError
from qfleet.core.redaction import redact_text
from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import EnvDescriptor
from qfleet.envs.pools import protocol
from qfleet.envs.pools.base import SimulatorError, Timeouts
from qfleet.envs.pools.worker_client import (
    CLOSE_TIMEOUT_S,
    EXIT_STATUS_TIMEOUT_S,
    OperationTimeout,
    WorkerClient,
)


def probe_spec(descriptor: EnvDescriptor, timeouts: Timeouts) -> EnvSpec:
    """Construct the environment in a worker, and return its spec. Raises ConfigError or SimulatorError."""
    worker = WorkerClient(descriptor)
    try:
        response_type, text = _wait_for_first_response(worker, timeouts.start_s)
    finally:
        worker.close()
        worker.process.wait(CLOSE_TIMEOUT_S + EXIT_STATUS_TIMEOUT_S)
    if response_type == protocol.CONFIG_ERROR:
        raise ConfigError(redact_text(text, descriptor.args))
    if response_type == protocol.CRASH:
        raise SimulatorError(f"{descriptor.name} failed to start:\n{redact_text(text, descriptor.args)}")
    return EnvSpec.from_dict(json.loads(text))


def _wait_for_first_response(worker: WorkerClient, timeout_s: float) -> tuple[int, str]:
    """Return the type and text of the worker's first response. An exit or a timeout is a CRASH."""
    deadline = time.monotonic() + timeout_s
    expired_timeout: OperationTimeout | None = None
    try:
        with selectors.DefaultSelector() as selector:
            selector.register(worker.socket, selectors.EVENT_READ)
            while selector.select(deadline - time.monotonic()):
                if response := worker.receive():
                    response_type, body = response
                    return response_type, str(body, "utf-8")
        expired_timeout = OperationTimeout("start", timeout_s)
        worker.interrupt()
    except EOFError:
        pass
    worker.process.wait(EXIT_STATUS_TIMEOUT_S)
    return protocol.CRASH, worker.describe_failure(expired_timeout)
