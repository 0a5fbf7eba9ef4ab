"""The streams of jobs, and the room in them. Each is made when it is first written to, and grows as it fills.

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
from ..nats.stream_setup import Storage
from ..tally import SharedTally
from .calls import Calls, StoreAway, as_store_away, scan
from .growing import enlarge
from .unseen_writes import UnseenWrites

# What the broker stores with each message, about.
OVERHEAD_BYTES = 200
RETRY_AFTER_SECONDS = 10.0
FRESH_SECONDS, _ASK_AGAIN_SECONDS = 0.5, 5.0
_FIRST_BYTES, _SPARE_BYTES = 2 << 20, 16 << 20
_NAME_IN_USE = 10058
# The rest is for the states of jobs, so that a tenant that is full can still cancel.
_SHARE_WITH_RESULTS = 0.9


def as_token(text: str) -> str:
    return escape(text) or "~"


def from_token(token: str) -> str:
    return "" if token == "~" else unescape(token)


class JobStream:
    """A stream, and what the broker last said of it. It is kept at least half empty until it has `most_bytes`."""

    def __init__(
        self,
        bus: Bus,
        calls: Calls,
        storage: Callable[[], Storage],
        config: dict[str, Any],
        most_bytes: int,
        tally: SharedTally | None,
    ) -> None:
        self.name: str = config["name"]
        self.bus, self.calls, self._storage = bus, calls, storage
        self._config, self._most_bytes = {**config, "discard": "new"}, most_bytes
        # The size is 0 while it does not exist.
        self._size = self._used = self._unwritten = 0
        self.unseen = UnseenWrites(tally, self.name)
        self._looked_at, self._made_in, self._used_in = 0.0, -1, -1
        self._looking, self._growing = asyncio.Lock(), asyncio.Lock()
        # Why the broker last refused to enlarge it, and when.
        self._refusal, self._refused_at = "", 0.0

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
                with as_store_away(), self.unseen.looking():
                    await self._look()

    async def _look(self) -> None:
        asked_at, epoch = time.monotonic(), self.bus.epoch
        info = await jetstream.find(self.bus, f"STREAM.INFO.{self.name}")
        self._size, self._used = (info["config"]["max_bytes"], info["state"]["bytes"]) if info else (0, 0)
        self._looked_at = asked_at
        if info and info["state"]["last_seq"]:
            self._used_in = epoch

    async def make(self) -> None:
        if self._made_in == self.bus.epoch:
            return
        async with self._looking:
            if self._made_in != (epoch := self.bus.epoch):
                with as_store_away():
                    await self._look()
                    if not self._size:
                        await self._create()
                        await self._look()
                self._made_in = epoch

    async def _create(self) -> None:
        storage = self._storage()
        config = {**self._config, "storage": storage.kind, "num_replicas": storage.replicas, "max_bytes": _FIRST_BYTES}
        try:
            await jetstream.call(self.bus, f"STREAM.CREATE.{self.name}", config)
        except JetStreamError as error:
            if error.code != _NAME_IN_USE:
                raise

    def _needed(self, size: int) -> int:
        return self._used + self._unwritten + self.unseen.amount() + size + OVERHEAD_BYTES

    def _should_grow(self, size: int) -> bool:
        is_small = self._size < min(2 * self._needed(size), self._most_bytes)
        return is_small and time.monotonic() > self._refused_at + _ASK_AGAIN_SECONDS

    async def _grow_for(self, size: int) -> None:
        async with self._growing:
            if self._should_grow(size):
                await self.look(time.monotonic())
            if not self._size:
                self._made_in = -1
                raise StoreAway("its stream has been removed")
            if not self._should_grow(size):
                return
            try:
                await enlarge(
                    self.bus, self.calls, self.name, min(2 << self._needed(size).bit_length(), self._most_bytes)
                )
                self._refusal = ""
            except JetStreamError as error:
                if not self._refusal:
                    log.warning("NATS has no more room for jobs", stream=self.name, reason=str(error))
                self._refusal, self._refused_at = str(error), time.monotonic()
            await self.look(time.monotonic())

    async def _has_room(self, size: int, is_allowed: Callable[[], bool], share: float) -> bool:
        """Whether a limit allows more. Raises if that would fill more than a share of what the broker can give."""
        await self.make()
        now = time.monotonic()
        # A refusal must not rest on what has been deleted since the last look.
        for since in (now - FRESH_SECONDS, now):
            await self.look(since)
            while is_allowed() and self._should_grow(size):
                await self._grow_for(size)
            if is_allowed() and self._needed(size) <= share * self._size:
                return True
        if is_allowed():
            raise QuotaExceeded(f"NATS has no more room for jobs: {self._refusal or 'full'}", RETRY_AFTER_SECONDS)
        return False

    async def write(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> int:
        self._unwritten += (size := len(data) + OVERHEAD_BYTES)
        try:
            with self.unseen.writing(size):
                await self.make()
                sequence = await self._put(subject, data, headers)
        finally:
            self._unwritten -= size
        self._used, self._used_in = self._used + size, self.bus.epoch
        return sequence

    async def _put(self, subject: str, data: bytes, headers: dict[str, str] | None) -> int:
        while True:
            if self._should_grow(0):
                await self._grow_for(0)
            size = self._size
            try:
                return await self.calls.put(subject, data, headers)
            except StoreAway as error:
                if not error.is_full_stream:
                    # Someone may have removed it.
                    self._made_in = -1
                    raise
                # Other gateways have filled it since the last look.
                await self.look(time.monotonic())
                if self._size == size and not self._should_grow(0):
                    raise

    async def delete(self, sequence: int) -> None:
        await self.calls.delete(self.name, sequence)


class TenantStream(JobStream):
    """One tenant's records and blobs. New work may take half of it, and the other half is kept for results."""

    def __init__(self, queue: JobStream, storage: Callable[[], Storage], tenant: str, limit: int) -> None:
        bus, self._queue, self._limit = queue.bus, queue, limit
        self.prefix = bus.names.internal("jobs", as_token(tenant), "")
        config = {"name": bus.names.job_stream(tenant), "subjects": [self.prefix + ">"]}
        super().__init__(bus, queue.calls, storage, config, limit + max(limit, _SPARE_BYTES), queue.unseen.tally)
        # What is sure to fit once the results before it have gone.
        self.largest_result = int(self._most_bytes * _SHARE_WITH_RESULTS) - limit
        self.most_with_results = limit + self.largest_result

    async def _grow_for(self, size: int) -> None:
        # The locks lie there.
        await self._queue.make()
        await super()._grow_for(size)

    async def require_room(self, size: int, is_result: bool = False) -> None:
        most, share = (self.most_with_results, _SHARE_WITH_RESULTS) if is_result else (self._limit, 0.5)
        if not await self._has_room(size, lambda: self._needed(size) <= most, share):
            held = f"this tenant's jobs, results and files take {self._used + self._unwritten} bytes"
            over = f"{size} more would be over the limit of {self._limit} (--max-job-storage)"
            raise QuotaExceeded(f"{held}, and {over}; delete some", RETRY_AFTER_SECONDS)

    async def put(self, key: str, data: bytes, headers: dict[str, str] | None = None) -> int:
        return await self.write(self.prefix + key, data, headers)

    async def replace(self, key: str, revision: int, record: JobRecord, **headers: str) -> int:
        """Stores a record if the one under its key has this number, or with 0 if there is none. Returns 0 if not.

        After a fault the earlier record may still be there. A scan finds it, and a read by key does not.
        """
        headers["Nats-Expected-Last-Subject-Sequence"] = str(revision)
        if (sequence := await self.put(key, encode(record), headers)) and revision:
            jetstream.drop_replaced(self.bus, self.name, revision)
        return sequence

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
