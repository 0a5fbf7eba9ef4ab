"""Accepts a gateway's connections, and hands each to the process that has the fewest.

The kernel could spread them (SO_REUSEPORT), but by a hash, which piles a few long-lived ones onto one process. It would
also let another gateway share the port unnoticed, and reset what waits for a process that has died.
"""

import asyncio
import contextlib
import socket
import time
from collections import Counter
from collections.abc import Collection

from ...runtime.logs import Throttle, log
from ...runtime.tally import SharedTally
from .pipe import Pipe

_STALLED_SECONDS = 0.25
_PAUSE_SECONDS = 0.1


class Recipient:
    """A process, as the dealer sees it."""

    pipe: Pipe

    def __init__(self, tally: SharedTally, row: int) -> None:
        self.row, self.is_serving = row, False
        self._tally, self._dealt = tally, Counter[str]()
        self._received, self._moved_at, self._dealt_at = 0, 0.0, 0.0

    def connections(self, protocol: str) -> int:
        """Those that are open, or on their way to it."""
        return self._count("open", protocol) + self._dealt[protocol] - self._count("adopted", protocol)

    def rank(self, protocol: str, now: float) -> tuple[bool, bool, int, float]:
        """The process of the lowest rank gets the next connection. One that is frozen or stuck is passed over."""
        if (received := self._count("received")) == self._dealt.total() or received != self._received:
            self._received, self._moved_at = received, now
        return not self.is_serving, now - self._moved_at > _STALLED_SECONDS, self.connections(protocol), self._dealt_at

    def deal(self, connection: socket.socket, protocol: str, now: float) -> None:
        self._dealt[protocol] += 1
        self._dealt_at = now
        self.pipe.tell("take_connection", protocol, descriptor=connection.detach())

    def _count(self, *name: str) -> int:
        return self._tally.counts(self._tally.slot(*name))[self.row]


async def deal(listener: socket.socket, protocol: str, recipients: Collection[Recipient], most: int) -> None:
    """Deals connections for ever. A process refuses those beyond the `most` itself, in its protocol's way."""
    loop, throttle, evictions = asyncio.get_running_loop(), Throttle(), Throttle(_PAUSE_SECONDS)
    listener.setblocking(False)
    while True:
        try:
            connection, _ = await loop.sock_accept(listener)
        except OSError as error:
            if throttle.allows(error.errno):
                log.warning("cannot accept a connection", protocol=protocol, reason=error.strerror)
            await asyncio.sleep(_PAUSE_SECONDS)
            continue
        with contextlib.closing(connection):
            if sum(one.connections(protocol) for one in recipients) >= most and evictions.allows(None):
                # The idle ones may all belong to processes other than the one that gets this.
                await asyncio.wait(
                    [one.pipe.ask("evict_the_idle", protocol) for one in recipients], timeout=_PAUSE_SECONDS
                )
            while not recipients:
                await asyncio.sleep(_PAUSE_SECONDS)
            now = time.monotonic()
            min(recipients, key=lambda one: one.rank(protocol, now)).deal(connection, protocol, now)
