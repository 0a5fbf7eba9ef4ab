"""A response of server-sent events."""

from collections.abc import Iterable
from typing import Any

from .sockets import Pacer

# The last asks nginx not to hold events back.
EVENT_HEADERS = [
    ("content-type", "text/event-stream; charset=utf-8"),
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),
]


class Events:
    def __init__(self, scope: Any, protocol: Any) -> None:
        self._protocol, self._pacer = protocol, Pacer(scope.server, scope.client)
        self._transport: Any = None

    @property
    def have_begun(self) -> bool:
        return self._transport is not None

    async def send(self, data: bytes, status: int = 200, headers: Iterable[tuple[str, str]] = ()) -> bool:
        """Waits for a slow reader, and is False once the caller has left. Only the first sets status and headers."""
        if self._transport is None:
            self._transport = self._protocol.response_stream(status, [*EVENT_HEADERS, *headers])
        event = b"data: %b\n\n" % data
        try:
            await self._transport.send_bytes(event)
        except RuntimeError:
            return False
        await self._pacer.note_chunk(len(event))
        return True

    def close(self) -> None:
        self._pacer.close()
