"""Closes the connections of HTTP callers whose hosts have vanished, so that their generations are cancelled.

Such a host sends no reset, and with nothing to write we would never know. So TCP's keep-alive probes it, and a live
host's kernel answers whatever its program is doing. Linux only.
"""

import asyncio
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import Any

from ....runtime.process import spawn

_LOOK_SECONDS, _SILENT_MS = 0.5, 3500
# Of Linux's `tcp_info`: unanswered retransmissions and probes, and milliseconds since the last acknowledgement.
_TCP_INFO = struct.Struct("=2xBB52xI")


def _probe(link: socket.socket, is_on: bool) -> None:
    with contextlib.suppress(OSError):
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            link.setsockopt(socket.IPPROTO_TCP, option, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, is_on)


def has_vanished(link: socket.socket) -> bool:
    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmissions, probes, silent_ms = _TCP_INFO.unpack(info) if len(info) == _TCP_INFO.size else (0, 0, 0)
    # A reader that has stalled is probed seldom, but answers each time.
    return silent_ms >= _SILENT_MS and max(retransmissions, probes) >= 2


class Keepalives:
    def __init__(self) -> None:
        self._links: set[socket.socket] = set()
        self._looking: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def watch(self, connection: Any) -> Iterator[None]:
        """Probes a transport's socket with TCP keepalives during the block. `connection` is None once it has closed."""
        if sys.platform != "linux" or connection is None or connection.fileno() < 0:
            yield
            return
        # A transport's own socket cannot be shut down.
        with socket.socket(fileno=os.dup(connection.fileno())) as link:
            _probe(link, True)
            self._links.add(link)
            if not self._looking or self._looking.done():
                self._looking = spawn(self._look_while_watched())
            try:
                yield
            finally:
                self._links.discard(link)
                _probe(link, False)

    async def _look_while_watched(self) -> None:
        while self._links:
            await asyncio.sleep(_LOOK_SECONDS)
            for link in self._links:
                with contextlib.suppress(OSError):
                    if has_vanished(link):
                        # The server then sees the connection end, as if the caller had closed it.
                        link.shutdown(socket.SHUT_RDWR)
