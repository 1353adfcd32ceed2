"""The entry point of a worker process, which runs one environment.

It reads the environment's descriptor and the code snapshot from stdin, and then serves requests on a socket.
"""

import contextlib
import faulthandler
import json
import signal
import socket
import sys
import traceback
from dataclasses import asdict

import numpy as np

from qfleet.core.arguments import decode_json_value
from qfleet.core.errors import ConfigError
from qfleet.envs.interface import EnvDescriptor, Environment
from qfleet.envs.pools import protocol
from qfleet.envs.pools.step_encoder import StepEncoder, validate_spec
from qfleet.envs.registry import make_worker_env
from qfleet.system.code_snapshot import CodeSnapshot


def main(socket_fd: int) -> None:
    """Construct the environment and serve it on `socket_fd`. An exception is sent as the last response."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)  # Prints a hung worker's stack, and terminates it.
    connection = socket.socket(fileno=socket_fd)
    connection.setblocking(True)
    connection.set_inheritable(False)
    descriptor_fields, modules = json.load(sys.stdin)
    descriptor = EnvDescriptor(**decode_json_value(descriptor_fields))
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(CodeSnapshot(modules).activate())
        try:
            env = make_worker_env(descriptor)
            cleanup.callback(env.close)
            _serve_requests(env, connection)
        except ConfigError as error:
            _send_response(connection, protocol.encode_text_response(protocol.CONFIG_ERROR, str(error)))
        except BaseException:  # Includes SystemExit, since simulators call sys.exit.
            message = traceback.format_exc().rstrip()
            _send_response(connection, protocol.encode_text_response(protocol.CRASH, message))


def _serve_requests(env: Environment, connection: socket.socket) -> None:
    """Send the spec, and then respond to requests until the parent closes `connection`."""
    spec = validate_spec(env.spec)
    encoder = StepEncoder(spec)
    request = np.zeros(1 + spec.n_agents, np.int64)
    step_count = 0
    _send_response(connection, protocol.encode_text_response(protocol.SPEC, json.dumps(asdict(spec))))
    while _receive_request(connection, request.data):
        if request[0] == protocol.RESET:
            step_count, step = 0, env.reset(int(request[1]))
        else:
            step_count, step = step_count + 1, env.step(request[1:].copy())
        _send_response(connection, encoder.encode(step, step_count))


def _receive_request(connection: socket.socket, buffer: memoryview) -> bool:
    """Fill `buffer` with the next request. Return False if `connection` is closed."""
    try:
        return connection.recv_into(buffer, 0, socket.MSG_WAITALL) == buffer.nbytes
    except ConnectionError:
        return False


def _send_response(connection: socket.socket, response: bytes | bytearray) -> None:
    with contextlib.suppress(ConnectionError):
        connection.sendall(response)
