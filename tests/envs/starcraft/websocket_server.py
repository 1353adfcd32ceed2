"""A minimal RFC 6455 server, for one client's unfragmented requests."""

import base64
import hashlib
import re
import socket
import struct

_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_CLOSE_OPCODE = 8


def serve_one_client(address, handle_message):
    """Reply to each message with `handle_message(message)`, until the client disconnects."""
    with socket.create_server(address) as listener:
        connection, _ = listener.accept()
    with connection, connection.makefile("rb") as stream:
        request = b"".join(iter(stream.readline, b"\r\n"))
        key = re.search(rb"Sec-WebSocket-Key: (\S+)", request)[1]
        connection.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n" % base64.b64encode(hashlib.sha1(key + _GUID).digest())
        )
        while (header := stream.read(2)) and header[0] & 15 != _CLOSE_OPCODE:
            size = header[1] & 127
            if size >= 126:
                size = int.from_bytes(stream.read(2 if size == 126 else 8))
            mask = stream.read(4)
            reply = handle_message(bytes(byte ^ mask[i % 4] for i, byte in enumerate(stream.read(size))))
            connection.sendall(struct.pack("!BBQ", 0x82, 127, len(reply)) + reply)
