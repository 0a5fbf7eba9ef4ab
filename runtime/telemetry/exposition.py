"""Serves a collector over HTTP. The library's own server cannot call a counter one unless its name ends in _total."""

import gzip
import re
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from prometheus_client.exposition import choose_encoder

from ..logs import log
from ..process import start_thread

# Nothing else is untyped. OpenMetrics forbids such a counter, so there it stays "unknown".
_UNTYPED = re.compile(rb"^(# TYPE \S+) untyped$", re.MULTILINE)


def serve_metrics(host: str, port: int, collector: Any) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            content = _UNTYPED.sub(rb"\1 counter", encode(collector))
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            if "gzip" in self.headers.get("Accept-Encoding", ""):
                content = gzip.compress(content, 1)
                self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, format: str, *args: Any) -> None:
            """Logs nothing, since a scrape is not worth a line."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def server_bind(self) -> None:
            # The usual one looks the host's name up.
            TCPServer.server_bind(self)

        def handle_error(self, request: Any, client_address: Any) -> None:
            if not isinstance(error := sys.exception(), OSError):
                log.error("cannot serve the metrics", exc_info=error)

    server = Server((host, port), Handler)
    start_thread("metrics", lambda: server.serve_forever(None))  # pyright: ignore[reportArgumentType]
