"""A response of server-sent events."""

from collections.abc import Iterable

from .server.request import Visit

# The last asks nginx not to hold events back.
EVENT_HEADERS = [
    ("content-type", "text/event-stream; charset=utf-8"),
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),
]


async def send_event(visit: Visit, data: bytes, status: int = 200, headers: Iterable[tuple[str, str]] = ()) -> bool:
    """Waits for a slow reader, and is False once the caller has left. Only the first sets status and headers."""
    if not visit.is_streaming:
        visit.begin_stream(status, [*EVENT_HEADERS, *headers])
    return await visit.stream(b"data: %b\n\n" % data)
