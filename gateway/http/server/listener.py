"""Listens, and keeps the limits that span connections: how many there are, and how long each may dawdle."""

import asyncio
import time
from collections.abc import Callable

from ....runtime.alarm import Alarm
from ...options import GatewayOptions
from .connection import Connection
from .heads import Headers
from .listening import Listening, listening_socket
from .request import HttpRequest

_LINGER_SECONDS = 5.0
_LOOK_SECONDS = 0.1
# Connections past the limit are kept until they have read why, but only so many.
_MOST_TURNED_AWAY = 256


class Server(Listening[Connection]):
    def __init__(
        self,
        options: GatewayOptions,
        max_body_bytes: int,
        serve: Callable[[HttpRequest], None],
        describe: Callable[[str], tuple[Headers, bytes]],
    ) -> None:
        """`serve` must not raise. `describe` gives the headers and body of a refusal."""
        super().__init__(options, "http/1.1", lambda: Connection(self))
        self.serve, self.describe = serve, describe
        self.max_header_bytes, self.max_body_bytes = options.max_header_bytes, max_body_bytes
        self.patience = options.body_timeout
        self.in_flight = 0
        self.is_draining = False
        # When each connection that owes us bytes is given up.
        self.due: dict[Connection, float] = {}
        self._port = options.http_port
        self._turned_away: set[Connection] = set()
        self._next_look, self._may_evict_at = Alarm(self._give_up_the_late), 0.0

    async def start(self, host: str, stall_seconds: float) -> None:
        await self._listen(listening_socket(host, self._port, stall_seconds))

    async def stop(self, seconds: float) -> None:
        """Stops listening, and gives responses that have been written `seconds` to leave."""
        if self._server:
            self._server.close()
        deadline = time.monotonic() + seconds
        while self.connections and time.monotonic() < deadline:
            for connection in [connection for connection in self.connections if not connection.http_request]:
                connection.transport.close()
            await asyncio.sleep(0.005)

    def admit(self, connection: Connection) -> None:
        if self._admit_if_room(connection):
            return
        self._turned_away.add(connection)
        connection.refuse(503, f"the gateway has its {self._most_connections} connections (--max-connections)")
        if len(self._turned_away) > _MOST_TURNED_AWAY:
            connection.transport.close()

    def evict_the_idle(self) -> None:
        if (now := time.monotonic()) < self._may_evict_at:
            return
        self._may_evict_at = now + _LOOK_SECONDS
        for connection in [c for c in self.connections if not c.http_request and now - c.idle_since > self.patience]:
            self.connections.discard(connection)
            connection.transport.close()

    def forget(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self._turned_away.discard(connection)
        self.due.pop(connection, None)

    def expect(self, connection: Connection) -> None:
        self._next_look.set(self.due.setdefault(connection, time.monotonic() + self.patience))

    def extend(self, connection: Connection, seconds: float) -> None:
        self.due[connection] = min(self.due[connection] + seconds, time.monotonic() + self.patience)

    def linger(self, connection: Connection) -> None:
        self.due[connection] = due = time.monotonic() + min(self.patience, _LINGER_SECONDS)
        self._next_look.set(due)

    def _give_up_the_late(self) -> None:
        now = time.monotonic()
        for connection in [connection for connection, due in self.due.items() if due <= now]:
            del self.due[connection]
            connection.give_up()
        if self.due:
            self._next_look.set(max(min(self.due.values()), now + _LOOK_SECONDS))
