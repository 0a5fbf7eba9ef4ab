"""The receiving end of one stream: checks that it is whole, and acknowledges chunks as they are read."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable
from typing import NamedTuple

from ..runtime.nats.bus import Bus
from ..schemas.errors import InferenceError
from ..schemas.wire.messages import Answer
from ..schemas.wire.streams import STILL_READING

_PROGRESS_SECONDS = 0.2

Received = Answer | InferenceError | None


class Chunk(NamedTuple):
    """One message of a stream. Only the final one can be empty. An error that is not final is one the model sent."""

    outcome: Received
    is_final: bool


class StreamReader:
    def __init__(self, bus: Bus) -> None:
        # Which run of the request it follows. One that was sent twice can have two.
        self.run: str | None = None
        self.received = 0
        self._bus = bus
        # Each with the subject that waits for its acknowledgement, if one does.
        self._unread: deque[tuple[Chunk | Awaitable[Chunk], str]] = deque()
        self._asking: deque[str] = deque()
        self._arrived = asyncio.Event()
        self._told_at = 0.0
        self._has_final = False

    def add(self, chunk: Chunk | Awaitable[Chunk], acknowledgement: str = "", *, is_final: bool) -> None:
        """`chunk` is an awaitable while its tensors are being fetched."""
        if self._has_final:
            return
        self._has_final = is_final
        self._unread.append((chunk, acknowledgement))
        if acknowledgement:
            self._asking.append(acknowledgement)
        self._arrived.set()

    async def read(self) -> Chunk:
        while not self._unread:
            self._arrived.clear()
            await self._arrived.wait()
        item, acknowledgement = self._unread[0]
        chunk = item if isinstance(item, Chunk) else await asyncio.shield(item)
        self._unread.popleft()
        if acknowledgement:
            self._bus.send(self._asking.popleft())
        elif self._asking and time.monotonic() > self._told_at + _PROGRESS_SECONDS:
            self.say_still_reading()
        return chunk

    def say_still_reading(self) -> None:
        """A slow reader is not a silent one."""
        if self._asking:
            self._told_at = time.monotonic()
            self._bus.send(self._asking[0], STILL_READING)
