"""An HTTP proxy on loopback in front of moto's server, which injects errors and counts uploaded bytes."""

import http.client
import threading
from collections import Counter
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class S3Proxy(ThreadingHTTPServer):
    """Forwards requests to `upstream_url` from a background thread until `close`."""

    def __init__(self, upstream_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream_url).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.intercept = lambda method, path: None
        """Called before each request is forwarded. A status that it returns is the response instead."""
        self.uploaded_bytes = Counter()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        """Stop the server."""
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        body, path = self.read_body(), urlsplit(self.path).path
        if status := self.server.intercept(self.command, path):
            return self.write_response(status, [("Content-Length", "0")], b"")
        self.server.uploaded_bytes[path] += len(body)
        headers = {
            name: value
            for name, value in self.headers.items()
            if name.lower() not in ("expect", "transfer-encoding")
        }
        with closing(http.client.HTTPConnection(self.server.upstream)) as connection:
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            return self.write_response(response.status, response.getheaders(), response.read())

    do_HEAD = do_GET = do_PUT = do_POST = do_DELETE = forward_request

    def read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def write_response(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
