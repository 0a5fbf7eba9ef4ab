"""A response of server-sent events."""

from collections.abc import Iterable

from .server.request import HttpRequest

# The last asks nginx not to hold events back.
EVENT_HEADERS = [
    ("content-type", "text/event-stream; charset=utf-8"),
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),
]


async def send_event(
    http_request: HttpRequest, data: bytes, status: int = 200, headers: Iterable[tuple[str, str]] = (), name: str = ""
) -> bool:
    """Sends an event, waiting for a slow reader; False once the caller has left. The first sets status and headers."""
    if not http_request.is_streaming:
        http_request.begin_stream(status, [*EVENT_HEADERS, *headers])
    label = b"event: %b\n" % name.encode() if name else b""
    return await http_request.stream(b"%bdata: %b\n\n" % (label, data))
