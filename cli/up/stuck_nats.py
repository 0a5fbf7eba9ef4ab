"""Tells `up` when to restart its nats-server, since 2.9 and 2.15 never get over a write that has failed."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from math import inf
from pathlib import Path

from ...runtime.logs import log
from ...schemas.wire.names import Names
from .data_folder import has_room
from .own_nats import Login

# Roles repeat their report for as long as it holds. After a mere pause of the broker, all reports arrive at once.
_LASTING_SECONDS, _OVER_SECONDS = 5.0, 30.0
_RECONNECT_SECONDS = 1.0


async def restart_when_stuck(
    host: str, port: int, login: Login, names: Names, store: Path, restart: Callable[[], object]
) -> None:
    """Calls `restart` whenever the roles find the broker stuck and the disk of `store` has room. It never returns."""
    while True:
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(host, port)
            with contextlib.closing(writer):
                writer.write(f"{login.greeting}SUB {names.internal('stuck')} 1\r\n".encode())
                if await _is_time_to_restart(reader, writer, store):
                    log.warning("nats-server has stopped storing requests, and its disk has room; restarting it")
                    restart()
        await asyncio.sleep(_RECONNECT_SECONDS)


async def _is_time_to_restart(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, store: Path) -> bool:
    """Listens to the roles' reports. Returns False when the connection ends first."""
    first = last = -inf
    has_said_why = False
    while line := await reader.readline():
        if line == b"PING\r\n":
            writer.write(b"PONG\r\n")
        elif line.startswith(b"MSG "):
            now = time.monotonic()
            if now - last > _OVER_SECONDS:
                first, has_said_why = now, False
            last = now
            if has_room(store):
                if now - first > _LASTING_SECONDS:
                    return True
            elif not has_said_why:
                has_said_why = True
                log.error("no space is left on the disk of the queues, so requests fail", folder=str(store))
    return False
