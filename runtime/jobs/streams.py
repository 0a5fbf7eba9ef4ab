"""The streams of jobs, which are made when they are first written to, and the room in them.

A stream never shrinks and is never removed, since either could take what another gateway has just stored.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from ...schemas.errors import QuotaExceeded
from ...schemas.jobs import JobRecord, R, decode, encode
from ...schemas.wire.names import escape, unescape
from ..logs import log
from ..nats import jetstream
from ..nats.bus import Bus
from ..nats.jetstream import JetStreamError, Stored
from ..nats.stream_setup import Storage, ensure_stream, is_out_of_room
from .calls import Calls, StoreAway, as_store_away, scan

# What the broker stores with each message, about.
OVERHEAD_BYTES = 200
RETRY_AFTER_SECONDS = 10.0
_FRESH_SECONDS = 0.5
_FEWEST_BYTES, _SPARE_BYTES = 2 << 20, 16 << 20
_NAME_IN_USE = 10058
_SHARE_OF_FREE = 4
# The rest is for the states of jobs, so that a tenant that is full can still cancel.
_SHARE_WITH_RESULTS = 0.9


def as_token(text: str) -> str:
    return escape(text) or "~"


def from_token(token: str) -> str:
    return "" if token == "~" else unescape(token)


class JobStream:
    """A stream, and what the broker last said of it."""

    def __init__(
        self, bus: Bus, calls: Calls, storage: Callable[[], Storage], config: dict[str, Any], wanted_bytes: int
    ) -> None:
        self.name: str = config["name"]
        self.bus, self.calls, self._storage = bus, calls, storage
        self._config, self._wanted_bytes = {**config, "discard": "new"}, wanted_bytes
        # 0 while it does not exist.
        self.size = 0
        self.used = 0
        self._looked_at, self._made_in, self._used_in = 0.0, -1, -1
        self._looking = asyncio.Lock()

    async def has_messages(self) -> bool:
        """Whether it has ever stored anything. nats-server 2.9 crashes if one that is being made is read."""
        if self._used_in != self.bus.epoch:
            await self.look(time.monotonic())
        return self._used_in == self.bus.epoch

    async def look(self, since: float) -> None:
        """Asks the broker, unless that has been done since then."""
        if self._looked_at >= since:
            return
        async with self._looking:
            if self._looked_at < since:
                with as_store_away():
                    await self._look()

    async def _look(self) -> None:
        asked_at, epoch = time.monotonic(), self.bus.epoch
        info = await jetstream.find(self.bus, f"STREAM.INFO.{self.name}")
        self.size, self.used = (info["config"]["max_bytes"], info["state"]["bytes"]) if info else (0, 0)
        self._looked_at = asked_at
        if info and info["state"]["last_seq"]:
            self._used_in = epoch

    async def make(self) -> None:
        if self._made_in == self.bus.epoch:
            return
        async with self._looking:
            if self._made_in != (epoch := self.bus.epoch):
                with as_store_away():
                    await self._make()
                self._made_in = epoch

    async def _make(self) -> None:
        """Makes or enlarges it. Of a broker that has less than is wanted, it takes a part and leaves the rest."""
        await self._look()
        if self.size < self._wanted_bytes and not await self._reserve(self._config, self._wanted_bytes):
            size = max(await self._free_bytes() // _SHARE_OF_FREE, _FEWEST_BYTES)
            if size > self.size:
                await ensure_stream(self.bus, self._storage(), self._config, size)
                log.warning("NATS has less room for jobs than their limits allow", stream=self.name, bytes=size)
        await self._look()

    async def _reserve(self, config: dict[str, Any], size: int) -> bool:
        try:
            await ensure_stream(self.bus, self._storage(), config, size)
        except JetStreamError as error:
            if error.code == _NAME_IN_USE:
                # Another gateway is making it too.
                return await self._reserve(config, size)
            if not is_out_of_room(error):
                raise
            return False
        return True

    async def _free_bytes(self) -> int:
        """Finds what the broker can still reserve, which it tells only by making a stream or refusing to."""
        size, name = self._wanted_bytes // 2, f"{self.name}-trial"
        while size > _FEWEST_BYTES and not await self._reserve({"name": name}, size):
            size //= 2
        await jetstream.find(self.bus, f"STREAM.DELETE.{name}")
        return size

    async def write(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> int:
        await self.make()
        try:
            sequence = await self.calls.put(subject, data, headers)
        except StoreAway:
            # Someone may have removed it.
            self._made_in = -1
            raise
        self._used_in = self.bus.epoch
        return sequence

    async def delete(self, sequence: int) -> None:
        await self.calls.delete(self.name, sequence)


class TenantStream(JobStream):
    """One tenant's records and blobs. New work may take half of it, and the other half is kept for results."""

    def __init__(self, bus: Bus, calls: Calls, storage: Callable[[], Storage], tenant: str, limit: int) -> None:
        self.prefix = bus.names.internal("jobs", as_token(tenant), "")
        config = {"name": bus.names.job_stream(tenant), "subjects": [self.prefix + ">"], "max_msgs_per_subject": 1}
        super().__init__(bus, calls, storage, config, limit + max(limit, _SPARE_BYTES))
        self._limit, self._unwritten = limit, 0

    @property
    def largest_result(self) -> int:
        """What is sure to fit once the results before it have gone."""
        return self._most_bytes(is_result=True) - self._most_bytes(is_result=False)

    def _most_bytes(self, is_result: bool) -> int:
        return int(self.size * _SHARE_WITH_RESULTS) if is_result else min(self._limit, self.size // 2)

    async def require_room(self, size: int, is_result: bool = False) -> None:
        await self.make()
        now = time.monotonic()
        # A refusal must not rest on what has been deleted since the last look.
        for since in (now - _FRESH_SECONDS, now):
            await self.look(since)
            if self.used + self._unwritten + size + OVERHEAD_BYTES <= self._most_bytes(is_result):
                return
        held = f"this tenant's jobs, results and files take {self.used + self._unwritten} bytes"
        limit = f"the limit of {self._most_bytes(is_result=False)} (--max-job-storage)"
        raise QuotaExceeded(f"{held}, and {size} more would be over {limit}; delete some", RETRY_AFTER_SECONDS)

    async def put(self, key: str, data: bytes, headers: dict[str, str] | None = None) -> int:
        self._unwritten += (size := len(data) + OVERHEAD_BYTES)
        try:
            sequence = await self.write(self.prefix + key, data, headers)
        finally:
            self._unwritten -= size
        self.used += size
        return sequence

    async def replace(self, key: str, revision: int, record: JobRecord, **headers: str) -> int:
        """Stores a record if the one under its key has this number, or with 0 if there is none. Returns 0 if not."""
        return await self.put(key, encode(record), {"Nats-Expected-Last-Subject-Sequence": str(revision), **headers})

    async def read(self, key: str, kind: type[R]) -> tuple[int, R | None]:
        if not await self.has_messages():
            return 0, None
        sequence, data = await self.calls.get(self.name, last_by_subj=self.prefix + key)
        return sequence, decode(data, kind) if sequence else None

    async def scan(
        self, keys: str, first: int = 1, *, headers_only: bool = False
    ) -> AsyncGenerator[list[Stored], None]:
        if await self.has_messages():
            reading = scan(self.bus, self.name, self.prefix + keys, first, headers_only=headers_only)
            async with contextlib.aclosing(reading):
                async for messages in reading:
                    yield messages
