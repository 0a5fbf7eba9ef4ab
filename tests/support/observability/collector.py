"""Receives OTLP over HTTP, as an OpenTelemetry collector does."""

import secrets
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Caller:
    """A span of the caller's own."""

    trace_id: str
    span_id: str

    @classmethod
    def new(cls):
        return cls(secrets.token_hex(16), secrets.token_hex(8))

    def header(self, flags="01"):
        return f"00-{self.trace_id}-{self.span_id}-{flags}"


def attributes_of(owner):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in owner.attributes}


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.resources = [], []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def of(self, caller):
        return [span for span in self.spans if span.trace_id.hex() == caller.trace_id]

    def tree(self, caller):
        """The names below the caller's span, each with those below it. Only ids join them."""
        spans = sorted(self.of(caller), key=lambda span: span.name)

        def below(parent):
            return [(span.name, below(span.span_id)) for span in spans if span.parent_span_id == parent]

        return below(bytes.fromhex(caller.span_id))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        for group in message.resource_spans if self.path == "/v1/traces" else ():
            self.server.resources.append(attributes_of(group.resource))
            self.server.spans += [span for scope in group.scope_spans for span in scope.spans]
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
