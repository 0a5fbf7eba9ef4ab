"""What the listeners for HTTP and gRPC have in common: how connections come to them, and how many there may be."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Generic, TypeVar

from ...options import GatewayOptions
from ...tls import server_context

_Connection = TypeVar("_Connection", bound=asyncio.Protocol)
_BACKLOG = 4096


def listening_socket(host: str, port: int, stall_seconds: float, *, keeps_alive: bool = False) -> socket.socket:
    """Its connections inherit its options. `keeps_alive` ends an idle one whose host has long gone."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, keeps_alive)
    # A response stays in memory until it is read, even after a close. Only Linux has this.
    with contextlib.suppress(AttributeError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(stall_seconds * 1000), 1 << 30))
    return listener


class Listening(Generic[_Connection]):
    def __init__(self, options: GatewayOptions, alpn: str, new_connection: Callable[[], _Connection]) -> None:
        # Those that have been admitted.
        self.connections: set[_Connection] = set()
        self._most_connections, self._new_connection = options.max_connections, new_connection
        self._count_elsewhere: Callable[[], int] = lambda: 0
        self._tls = server_context(options, alpn)
        self._handshake_seconds = options.body_timeout if self._tls else None
        self._server: asyncio.Server | None = None

    async def _listen(self, listener: socket.socket) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            self._new_connection,
            sock=listener,
            backlog=_BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=self._handshake_seconds,
        )

    async def adopt(self, connection: socket.socket) -> None:
        """Serves a connection that another process has accepted."""
        await asyncio.get_running_loop().connect_accepted_socket(
            self._new_connection, connection, ssl=self._tls, ssl_handshake_timeout=self._handshake_seconds
        )

    def count_together(self, connections: set[_Connection], count_elsewhere: Callable[[], int]) -> None:
        """Shares the limit with other processes, which can read the size of this set."""
        self.connections, self._count_elsewhere = connections, count_elsewhere

    def _admit_if_room(self, connection: _Connection) -> bool:
        if self._is_full():
            self.evict_the_idle()
        if has_room := not self._is_full():
            self.connections.add(connection)
        return has_room

    def _is_full(self) -> bool:
        return len(self.connections) + self._count_elsewhere() >= self._most_connections

    def evict_the_idle(self) -> None:
        """Closes idle connections, only to make room: not every client retries when a kept connection closes."""
        raise NotImplementedError
