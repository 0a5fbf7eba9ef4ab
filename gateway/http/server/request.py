"""One request and its response, as the application sees them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from math import inf
from typing import Any, Protocol

from ....schemas.wire.tensor import Buffer
from .heads import Head, Headers, date_line, render_head

Response = tuple[int, Headers, bytes]
_COPIED_BYTES = 16 << 10


class CutShort(Exception):
    """The body will not come. Whoever is still connected has been told why."""


class Drainable(Protocol):
    is_draining: bool


class RequestHost(Protocol):
    """What a request needs of its connection."""

    transport: Any

    @property
    def server(self) -> Drainable: ...
    @property
    def socket(self) -> Any: ...
    @property
    def has_more_body(self) -> bool: ...
    def read_body(
        self, http_request: "HttpRequest", allow: Callable[[Any], None], enough: float, room: memoryview | None = None
    ) -> asyncio.Future[Any]: ...
    def prepare_response(self, http_request: "HttpRequest") -> None: ...
    def end_request(self, http_request: "HttpRequest") -> None: ...
    def keep_little_unsent(self) -> None: ...
    async def wait_for_room(self) -> None: ...


class HttpRequest:
    """One request. It must end in `respond`, `respond_with` or `end_stream`, even once the caller has left."""

    __slots__ = ("body", "connection", "has_left", "head", "is_streaming", "keeps_alive", "on_departure")

    def __init__(self, connection: RequestHost, head: Head, body: bytes | None) -> None:
        self.connection, self.head = connection, head
        # None for one that is large or in chunks, which is not taken in until it is read.
        self.body = body
        self.keeps_alive = head.keeps_alive
        self.has_left = self.is_streaming = False
        self.on_departure: Callable[[], object] | None = None

    def when_left(self, act: Callable[[], object]) -> None:
        self.on_departure = act
        if self.has_left:
            act()

    def read(self, allow: Callable[[bytes], None]) -> asyncio.Future[bytes]:
        """Reads the body. `allow` is shown each piece as it arrives, and what it raises ends the reading."""
        return self.connection.read_body(self, allow, inf)

    def read_into(self, room: memoryview, allow: Callable[[Buffer], None]) -> asyncio.Future[Any]:
        """The same for a body of known length, which goes into `room`, mostly straight from the socket."""
        return self.connection.read_body(self, allow, inf, room)

    async def read_in_parts(self, size: int) -> AsyncIterator[bytes]:
        """Reads the body in parts of about this size. The caller is held back while a part is dealt with."""
        if self.body is not None:
            yield self.body
            return
        while self.connection.has_more_body or self.has_left:
            yield await self.connection.read_body(self, lambda _: None, size)

    def respond(self, status: int, headers: Headers, content: bytes) -> None:
        self.respond_with(render_head(status, headers), content)

    def respond_with(self, head: bytes, content: bytes) -> None:
        """Sends a whole response whose `head` is from `render_head`."""
        connection = self.connection
        if not self.has_left:
            if self.body is None or connection.server.is_draining:
                connection.prepare_response(self)
            # The usual case is written out, for speed.
            rest = b"" if self.keeps_alive and not self.head.is_http_1_0 else self._connection_line()
            start = b"%b%b%bcontent-length: %d\r\n\r\n" % (head, date_line(), rest, len(content))
            if self.head.method == "HEAD":
                connection.transport.write(start)
            elif len(content) < _COPIED_BYTES:
                connection.transport.write(start + content)
            else:
                connection.transport.writelines((start, content))
        connection.end_request(self)

    def _connection_line(self) -> bytes:
        return b"connection: keep-alive\r\n" if self.keeps_alive else b"connection: close\r\n"

    def begin_stream(self, status: int, headers: Headers) -> None:
        self.is_streaming = True
        if not self.has_left:
            self.keeps_alive &= not self.head.is_http_1_0
            self.connection.prepare_response(self)
            self.connection.keep_little_unsent()
            framing = b"" if self.head.is_http_1_0 else b"transfer-encoding: chunked\r\n"
            head = render_head(status, headers) + date_line() + self._connection_line()
            self.connection.transport.write(head + framing + b"\r\n")

    async def stream(self, data: bytes) -> bool:
        """Sends a chunk, and waits for a slow reader. False once the caller has left."""
        if not self.has_left:
            self.connection.transport.write(data if self.head.is_http_1_0 else b"%x\r\n%b\r\n" % (len(data), data))
            await self.connection.wait_for_room()
        return not self.has_left

    def end_stream(self, *, is_whole: bool = True) -> None:
        self.keeps_alive &= is_whole
        if is_whole and not self.has_left and not self.head.is_http_1_0:
            self.connection.transport.write(b"0\r\n\r\n")
        self.connection.end_request(self)
