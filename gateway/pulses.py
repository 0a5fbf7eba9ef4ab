"""Closes the connections of HTTP callers whose hosts have vanished, so that their generations are cancelled.

Such a host sends no reset, and with nothing to write we would never know. So TCP's keep-alive probes it, and a live
host's kernel answers whatever its program is doing. Linux only.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import Any

from ..runtime.process import spawn
from .sockets import connections

_LOOK_SECONDS, _SILENT_MS = 0.5, 3500
# Of Linux's `tcp_info`: unanswered retransmissions and probes, and milliseconds since the last acknowledgement.
_TCP_INFO = struct.Struct("=2xBB52xI")
_Ends = tuple[int, str]


def _probe(link: socket.socket, is_on: bool) -> None:
    with contextlib.suppress(OSError):
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            link.setsockopt(socket.IPPROTO_TCP, option, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, is_on)


def _has_vanished(link: socket.socket) -> bool:
    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmissions, probes, silent_ms = _TCP_INFO.unpack(info) if len(info) == _TCP_INFO.size else (0, 0, 0)
    # A reader that has stalled is probed seldom, but answers each time.
    return silent_ms >= _SILENT_MS and max(retransmissions, probes) >= 2


class Pulses:
    def __init__(self) -> None:
        # Finding sockets visits every connection, so it is done for many at once, and only for requests that last.
        self._unfound: set[_Ends] = set()
        self._links: dict[_Ends, socket.socket] = {}
        self._looking: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def watch(self, scope: Any) -> Iterator[None]:
        self._unfound.add(ends := (int(scope.server.rpartition(":")[2]), scope.client))
        if not self._looking or self._looking.done():
            self._looking = spawn(self._look_while_watched())
        try:
            yield
        finally:
            self._unfound.discard(ends)
            if link := self._links.pop(ends, None):
                _probe(link, False)
                link.close()

    async def _look_while_watched(self) -> None:
        while self._unfound or self._links:
            earlier = set(self._unfound)
            for _ in range(2):
                await asyncio.sleep(_LOOK_SECONDS)
                self._close_the_vanished()
            if lasting := earlier & self._unfound:
                await self._find(lasting)

    async def _find(self, wanted: set[_Ends]) -> None:
        for ends, link in (await asyncio.to_thread(connections, wanted)).items():
            if ends in self._unfound and ends not in self._links:
                self._links[ends] = link
                _probe(link, True)
            else:
                link.close()
        self._unfound -= wanted

    def _close_the_vanished(self) -> None:
        for link in self._links.values():
            with contextlib.suppress(OSError):
                if _has_vanished(link):
                    # The server then sees the connection end, as if the caller had closed it.
                    link.shutdown(socket.SHUT_RDWR)
