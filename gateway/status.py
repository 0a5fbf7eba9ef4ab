"""The fleet's summary, read at most once a second however many pages are open."""

import asyncio
import time

import orjson

from ..runtime.nats.bus import BROKER_ERRORS
from ..runtime.role import Role
from ..scheduler.status.reading import read_summary
from ..schemas.errors import Code, InferenceError

_FRESH_SECONDS = 1.0


class Status:
    def __init__(self, role: Role) -> None:
        self._role, self._reading = role, asyncio.Lock()
        self._content, self._fresh_until = b"", 0.0

    async def read(self) -> bytes:
        role = self._role
        async with self._reading:
            if time.monotonic() >= self._fresh_until:
                try:
                    self._content = orjson.dumps(await read_summary(role.bus, role.survey, role.catalog.view))
                except BROKER_ERRORS:
                    raise InferenceError(Code.UNAVAILABLE, "NATS does not answer") from None
                self._fresh_until = time.monotonic() + _FRESH_SECONDS
            return self._content
