"""One gRPC connection: reads it, writes once in each iteration of the loop, and checks that the caller is there."""

import asyncio
import contextlib
import functools
import sys
import time
from collections.abc import Mapping
from math import inf
from typing import Protocol, cast

from ..core import Core
from ..http.server.keepalive import has_vanished
from .call import Call, Method
from .http2.connection import Connection
from .http2.frames import Reason, Violation
from .http2.sender import Sender
from .metadata import Metadata

LOOK_SECONDS = 0.5
# Silence is counted in looks, so that a pause of our own is not held against the caller.
_LOOKS_BEFORE_PING = 3
_LINGER_SECONDS = 1.0


class ChannelHost(Protocol):
    """What a channel needs of its listener."""

    core: Core
    methods: Mapping[str, Method]

    def interpret(self, fields: dict[bytes, bytes] | None) -> Metadata: ...
    def admit(self, channel: "Channel") -> None: ...
    def forget(self, channel: "Channel") -> None: ...
    def watch(self, channel: "Channel") -> None: ...


class Channel(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, listener: ChannelHost) -> None:
        self._listener, self.core, self.methods = listener, listener.core, listener.methods
        self.heard_at = time.monotonic()
        # By the read that is being handled.
        self.opened: list[Call] = []
        self._call_soon = asyncio.get_running_loop().call_soon
        self._will_write = self._is_closed = False
        self._is_reading, self._reading_since = True, self.heard_at
        self._silent_looks = 0
        self._drop_at = inf

    @property
    def calls(self) -> list[Call]:
        return cast(list[Call], list(self.sender.streams.values()))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.sender = Sender(self._write_soon)
        most_header_bytes = self.core.options.max_header_bytes
        self.connection = Connection(
            self.sender, self._listener.interpret, functools.partial(Call, self), most_header_bytes
        )
        self.watch()
        self._listener.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(Reason.NO_ERROR, "")
        self._listener.forget(self)
        # They refer to us, and would keep their buffers until a collection.
        del self.connection, self.sender

    def data_received(self, data: bytes) -> None:
        if self._is_closed:
            return
        self.heard_at, self._silent_looks = time.monotonic(), 0
        self._listener.watch(self)
        try:
            self.connection.receive(data, self.heard_at)
        except Violation as violation:
            self.close(violation.reason, str(violation))
        for call in self.opened:
            if not call.is_working and call.is_open:
                call.note_wait()
        self.opened.clear()
        if self.sender.has_more:
            self._write_soon()

    def pause_writing(self) -> None:
        self.sender.is_held = True
        self._drop_at = min(self._drop_at, time.monotonic() + self.core.settings.stall_timeout)
        self.watch()

    def resume_writing(self) -> None:
        if self._is_closed:
            return
        self.sender.is_held, self._drop_at = False, inf
        if not self._is_reading:
            self._is_reading, self._reading_since = True, time.monotonic()
            self.transport.resume_reading()
        self._write_soon()

    def watch(self) -> None:
        self._listener.watch(self)

    def ask_to_leave(self) -> None:
        if not self._is_closed:
            self.connection.ask_to_leave()

    def close(self, reason: Reason, cause: str) -> None:
        """Closes it and cancels its calls. Reading goes on, or the kernel would reset the caller before it knew why."""
        if self._is_closed:
            return
        self._is_closed, self._drop_at = True, time.monotonic() + _LINGER_SECONDS
        self.connection.close(reason, cause)
        if not self.transport.is_closing():
            self.transport.write(self.sender.take())
            self.transport.write_eof() if self.transport.can_write_eof() else self.transport.close()
            self.watch()

    def needs_watching(self, now: float) -> bool:
        """Applies the timeouts, and says whether to check again in `LOOK_SECONDS`. Each read restarts the checks."""
        if now > self._drop_at:
            self.transport.abort()
            return False
        since = self.connection.midway_since if self._is_reading and not self._is_closed else None
        if since is not None and now - max(since, self._reading_since) > self.core.options.body_timeout:
            self.close(Reason.ENHANCE_YOUR_CALM, "a frame or a header block stopped arriving (--body-timeout)")
        has_calls_to_watch = sum([call.needs_watching(now, self._is_reading) for call in self.calls])
        if self._is_reading and any(call.is_working for call in self.calls):
            self._note_silence()
        return bool(has_calls_to_watch) or since is not None or self._drop_at < inf

    def _note_silence(self) -> None:
        """Pings a silent caller, and drops it if its kernel does not acknowledge or its program does not answer."""
        self._silent_looks += 1
        if self._silent_looks == _LOOKS_BEFORE_PING:
            self.connection.ping()
        elif (self._silent_looks - _LOOKS_BEFORE_PING) * LOOK_SECONDS > self.core.settings.stall_timeout:
            self.close(Reason.NO_ERROR, "a ping was not answered (--stall-timeout)")
        elif self._silent_looks > _LOOKS_BEFORE_PING and sys.platform == "linux":
            with contextlib.suppress(OSError):
                # With TLS the socket goes one loop iteration before we are told.
                if not self.transport.is_closing() and has_vanished(self.transport.get_extra_info("socket")):
                    self.transport.abort()

    def _write_soon(self) -> None:
        if not self._will_write:
            self._will_write = True
            self._call_soon(self._write)

    def _write(self) -> None:
        if self._is_closed or self.transport.is_closing():
            return
        was_held, data, self._will_write = self.sender.is_held, self.sender.take(), False
        if data:
            self.transport.write(data)
            if was_held and self._is_reading:
                # A caller who asks and does not read is not heard, so what waits for it stays small.
                self._is_reading = False
                self.transport.pause_reading()
        if self.sender.has_more:
            self._write_soon()
