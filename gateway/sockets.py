"""Reaches the sockets that Granian does not show. Linux only; elsewhere none is found."""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Callable, Container, Iterator

_MOST_UNREAD_BYTES = 1 << 20
# Of Linux's `tcp_info`: the state, and how many bytes the peer has acknowledged.
_TCP_INFO = struct.Struct("=B119xQ")
_ESTABLISHED = 1


def _copy_of(descriptor: int) -> socket.socket:
    copy = os.dup(descriptor)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        # Its number has gone to something else meanwhile.
        os.close(copy)
        raise


def _find_all(is_wanted: Callable[[socket.socket], bool]) -> Iterator[socket.socket]:
    """Copies of this process's own."""
    for name in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                found = stack.enter_context(_copy_of(int(name)))
                if found.family in (socket.AF_INET, socket.AF_INET6) and is_wanted(found):
                    stack.pop_all()
                    yield found


def _find(is_wanted: Callable[[socket.socket], bool]) -> socket.socket | None:
    return next(_find_all(is_wanted), None)


def listener_on(port: int) -> socket.socket | None:
    return _find(lambda s: bool(s.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)) and s.getsockname()[1] == port)


def _written(address: tuple[str, int]) -> str:
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def connections(wanted: Container[tuple[int, str]]) -> dict[tuple[int, str], socket.socket]:
    """By our port and the caller's address."""

    def ends_of(found: socket.socket) -> tuple[int, str]:
        return found.getsockname()[1], _written(found.getpeername())

    by_ends: dict[tuple[int, str], socket.socket] = {}
    for found in _find_all(lambda found: ends_of(found) in wanted):
        with contextlib.suppress(OSError):
            if by_ends.setdefault(ends_of(found), found) is found:
                continue
        found.close()
    return by_ends


class Pacer:
    """Holds back a streamed response whose caller reads slowly. Granian would buffer all of it."""

    def __init__(self, server: str, client: str) -> None:
        self._port, self._client = int(server.rpartition(":")[2]), client
        self._socket: socket.socket | None = None
        self._has_looked = False
        self._sent = 0

    async def note_chunk(self, size: int) -> None:
        # HTTP frames each chunk with its size in hexadecimal and two line ends.
        self._sent += size + len(f"{size:x}") + 4
        # Looking visits every connection, and most streams end before they need it.
        if not self._has_looked and self._sent > _MOST_UNREAD_BYTES:
            self._has_looked = True
            self._socket = await asyncio.to_thread(_find, self._is_the_callers)
            self._sent = self._progress()[1]
        while self._socket:
            state, acknowledged = self._progress()
            if state != _ESTABLISHED or self._sent - acknowledged <= _MOST_UNREAD_BYTES:
                return
            await asyncio.sleep(0.005)

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def _is_the_callers(self, found: socket.socket) -> bool:
        return found.getsockname()[1] == self._port and _written(found.getpeername()) == self._client

    def _progress(self) -> tuple[int, int]:
        if self._socket is None:
            return 0, 0
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        # Some sandboxes tell less.
        return _TCP_INFO.unpack(info) if len(info) == _TCP_INFO.size else (0, 0)
