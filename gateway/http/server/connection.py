"""One caller's connection. It has one request under way at a time, and whatever follows that waits unread."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any, Protocol

from .heads import BadRequest, Head, Headers, date_line, parse_head, render_head
from .request import CutShort, HttpRequest
from .upload import Upload

# A body up to this size is awaited before the application hears of its request.
_SMALL_BODY_BYTES = 32 << 10
_UNSENT_BYTES = 64 << 10
# Each time that this much arrives, a caller earns another second.
_SLOWEST_BYTES_A_SECOND = 16 << 10


class ConnectionHost(Protocol):
    """What a connection needs of its server."""

    serve: Callable[[HttpRequest], None]
    describe: Callable[[str], tuple[Headers, bytes]]
    max_header_bytes: int
    max_body_bytes: int
    patience: float
    in_flight: int
    is_draining: bool
    due: dict["Connection", float]

    def admit(self, connection: "Connection") -> None: ...
    def forget(self, connection: "Connection") -> None: ...
    def expect(self, connection: "Connection") -> None: ...
    def extend(self, connection: "Connection", seconds: float) -> None: ...
    def linger(self, connection: "Connection") -> None: ...


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, server: ConnectionHost) -> None:
        self.server = server
        self.http_request: HttpRequest | None = None
        self.idle_since = time.monotonic()
        self._unread = b""
        self._upload: Upload | None = None
        # Set while the caller is behind with reading.
        self._room: asyncio.Event | None = None
        self._is_paused = self._is_parsing = self._is_closing = False

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.server.admit(self)

    def data_received(self, data: bytes) -> None:
        if self._is_closing:
            return
        if self.server.due and self in self.server.due:
            self.server.extend(self, len(data) / _SLOWEST_BYTES_A_SECOND)
        self._unread = self._unread + data if self._unread else data
        self._advance()

    def _advance(self) -> None:
        # A request that is answered at once comes back here.
        if self._is_parsing:
            return
        self._is_parsing = True
        try:
            while self._unread and (self._feed_upload() if self._upload else self._begin_request()):
                pass
        except BadRequest as error:
            self.refuse(400, str(error))
        finally:
            self._is_parsing = False
        if self._unread or self._is_paused or self._upload:
            self._regulate()

    def _begin_request(self) -> bool:
        if self.http_request or self._room:
            return False
        data, server = self._unread, self.server
        start = data.find(b"\r\n\r\n", 0, server.max_header_bytes) + 4
        if start < 4:
            self._await_head()
            return False
        if data[0] in b"\r\n":
            self._unread = data.lstrip(b"\r\n")
            return True
        head = parse_head(data[:start])
        if head.length is None or head.length > _SMALL_BODY_BYTES or (head.expects_continue and head.length):
            self._unread, self._upload, body = data[start:], Upload(head), None
        elif len(data) < (end := start + head.length):
            server.expect(self)
            return False
        else:
            self._unread, body = data[end:], data[start:end]
        if server.due:
            server.due.pop(self, None)
        server.in_flight += 1
        self.http_request = http_request = HttpRequest(self, head, body)
        server.serve(http_request)
        return True

    def _await_head(self) -> None:
        data = self._unread = self._unread.lstrip(b"\r\n")
        if len(data) >= (limit := self.server.max_header_bytes):
            self.refuse(431, f"the request's head is over the limit of {limit} bytes (--max-header-bytes)")
        elif data and not data[:1].isalpha():
            raise BadRequest("this is not an HTTP/1.1 request; if it is TLS, this port has none (--tls-cert)")
        elif b"\n\n" in data:
            raise BadRequest("the lines of a request's head must end in CR LF")
        elif data:
            self.server.expect(self)

    def _feed_upload(self) -> bool:
        upload = self._upload
        if upload is None or (self.http_request and upload.must_wait):
            return False
        self._unread = upload.feed(self._unread)
        if upload.room and (plain := self.socket) and not self.transport.get_extra_info("sslcontext"):
            size = upload.receive(plain.fileno())
            if self in self.server.due:
                self.server.extend(self, size / _SLOWEST_BYTES_A_SECOND)
        # Between two parts, the time is not the caller's.
        if upload.is_whole or (self.http_request and upload.must_wait):
            self.server.due.pop(self, None)
        if upload.is_whole:
            self._upload = None
            if upload.dechunker and upload.dechunker.has_overrun:
                self._end_after_response()
        return True

    def _regulate(self) -> None:
        """Pauses reading only while too much is unread, since reading is how a caller's departure shows."""
        if self._upload:
            must_wait = self.http_request is not None and self._upload.must_wait
        else:
            must_wait = bool(self.http_request or self._room) and len(self._unread) > _SMALL_BODY_BYTES
        if must_wait != self._is_paused and not self.transport.is_closing():
            self._is_paused = must_wait
            self.transport.pause_reading() if must_wait else self.transport.resume_reading()

    @property
    def has_more_body(self) -> bool:
        return self._upload is not None

    def read_body(
        self, http_request: HttpRequest, allow: Callable[[Any], None], enough: float, room: memoryview | None = None
    ) -> asyncio.Future[Any]:
        body: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        if http_request.has_left or self._upload is None:
            body.set_exception(CutShort())
            return body
        if http_request.head.expects_continue and not self._upload.is_read:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._upload.read_into(body, allow, enough, room)
        self.server.expect(self)
        self._advance()
        return body

    def prepare_response(self, http_request: HttpRequest) -> None:
        if self.server.is_draining or (self._upload and not self._may_skip(http_request.head, self._upload)):
            http_request.keeps_alive = False

    def _may_skip(self, head: Head, upload: Upload) -> bool:
        """Whether the rest of a body is sure to come, and to end."""
        will_come = upload.is_read or not head.expects_continue
        return will_come and head.length is not None and head.length <= self.server.max_body_bytes

    def end_request(self, http_request: HttpRequest) -> None:
        self.server.in_flight -= 1
        self.http_request = http_request.on_departure = None
        self.idle_since = time.monotonic()
        if http_request.has_left:
            return
        if not http_request.keeps_alive:
            self._close()
        elif self._upload:
            self._upload.fail(CutShort())
            self.server.expect(self)
            self._advance()
        elif self._unread:
            self._advance()

    def _end_after_response(self) -> None:
        if self.http_request:
            self.http_request.keeps_alive = False
        else:
            self._close()

    def refuse(self, status: int, reason: str) -> None:
        """Answers with an error that ends the connection."""
        # A request whose body is being skipped has had its response.
        if not (self._is_closing or (self._upload and not self.http_request)):
            headers, content = self.server.describe(reason)
            framing = b"connection: close\r\ncontent-length: %d\r\n\r\n" % len(content)
            self.transport.write(render_head(status, headers) + date_line() + framing + content)
        self._close(may_be_sending=True)

    def give_up(self) -> None:
        """Ends the connection of a caller that has been too slow."""
        if self._is_closing or not (self._unread or self._upload):
            self.transport.close()
        else:
            self.refuse(408, f"the request came too slowly, or stalled for {self.server.patience:g} s (--body-timeout)")

    def _close(self, *, may_be_sending: bool = False) -> None:
        """Closes the connection, after draining unread bytes: they would cause a reset that hides the response."""
        lingers = may_be_sending or self._upload is not None or bool(self._unread)
        self._abandon()
        if not lingers or self.transport.is_closing():
            self.transport.close()
            return
        self._regulate()
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.server.linger(self)

    def _abandon(self) -> None:
        self._is_closing, self._unread = True, b""
        if self._upload:
            self._upload.fail(CutShort())
            self._upload = None
        self.resume_writing()
        if (http_request := self.http_request) and not http_request.has_left:
            http_request.has_left = True
            if http_request.on_departure:
                http_request.on_departure()

    def eof_received(self) -> None:
        self._abandon()

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.forget(self)
        self._abandon()

    def pause_writing(self) -> None:
        self._room = asyncio.Event()

    def resume_writing(self) -> None:
        if room := self._room:
            self._room = None
            room.set()
            asyncio.get_running_loop().call_soon(self._advance)

    async def wait_for_room(self) -> None:
        if self._room:
            await self._room.wait()

    def keep_little_unsent(self) -> None:
        """Limits the kernel's send buffer, which would take megabytes of a stream before a reader's stall showed."""
        with contextlib.suppress(AttributeError, OSError):
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)

    @property
    def socket(self) -> Any:
        return None if self.transport.is_closing() else self.transport.get_extra_info("socket")
