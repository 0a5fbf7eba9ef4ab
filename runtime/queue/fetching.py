"""Fetches a ticket's bytes from its holder over core NATS, however slow the link is.

Only a few chunks are asked of one holder at a time, for the tickets in the order of their coming. More would wait in
the broker, ahead of every other message to this process, and the broker would take it for a slow consumer.
"""

import asyncio
import contextlib
import mmap
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from nats.errors import NoRespondersError

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.messages import Body, pack
from ..nats.bus import BROKER_ERRORS, Bus
from ..process import spawn

_CHUNKS_IN_FLIGHT = 8
_SMALLEST_CHUNK, _FIRST_CHUNK, _LARGEST_CHUNK = 16 << 10, 128 << 10, 512 << 10
# Chunks grow while one takes less than the first, and shrink while one takes more than the second.
_QUICK_SECONDS, _SLOW_SECONDS = 0.1, 1.0
_LOOK_SECONDS = 1.0
_NO_TIMEOUT = 1e6
_REMEMBERED_HOLDERS = 256


@dataclass(slots=True)
class _Holder:
    window: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_CHUNKS_IN_FLIGHT))
    chunk_bytes: int = _FIRST_CHUNK
    heard_at: float = 0.0
    # Each belongs to a chunk that has been asked for. When one expires, its chunk is asked for again.
    unanswered: set[asyncio.Timeout] = field(default_factory=set)


class TicketFetcher:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        # The latest comes last.
        self._holders: dict[str, _Holder] = {}

    async def fetch(self, ticket: Body, gives_up: Callable[[float], bool]) -> memoryview:
        """`gives_up` is asked once a second while the holder is silent, with the seconds that it has been so."""
        size, subject, started, epoch = ticket["size"], ticket["holder"], time.monotonic(), self._bus.epoch
        holder = self._holders[subject] = self._holders.pop(subject, None) or _Holder()
        if len(self._holders) > _REMEMBERED_HOLDERS:
            del self._holders[next(iter(self._holders))]
        # Unlike a bytearray, this takes memory only as chunks arrive.
        buffer, asked_up_to = memoryview(mmap.mmap(-1, size or 1))[:size], 0

        async def fetch_chunks() -> None:
            nonlocal asked_up_to
            async with holder.window:
                while (offset := asked_up_to) < size:
                    end = asked_up_to = min(offset + holder.chunk_bytes, size)
                    while offset < end:
                        chunk = await self._fetch_chunk(holder, ticket, offset, end - offset)
                        buffer[offset : offset + len(chunk)] = chunk
                        offset += len(chunk)

        count = min(_CHUNKS_IN_FLIGHT, size // holder.chunk_bytes + 1)
        tasks = [spawn(fetch_chunks(), is_vital=False) for _ in range(count)]
        whole = asyncio.gather(*tasks)
        try:
            while not (await asyncio.wait([whole], timeout=_LOOK_SECONDS))[0]:
                if (silence := time.monotonic() - max(started, holder.heard_at)) >= _LOOK_SECONDS:
                    if gives_up(silence) or self._bus.epoch != epoch:
                        raise TimeoutError
                    await self._probe(holder, ticket)
            whole.result()
        except BROKER_ERRORS as error:
            why = "no longer has them" if isinstance(error, NoRespondersError) else "does not answer"
            raise InferenceError(Code.UNAVAILABLE, f"cannot fetch the tensors: their ticket's holder {why}") from None
        finally:
            for task in tasks:
                task.cancel()
            whole.add_done_callback(lambda done: done.cancelled() or done.exception())
        return buffer

    async def _probe(self, holder: _Holder, ticket: Body) -> None:
        """Asks for one byte. That shows a holder that has died; and if it overtakes chunks, those have been lost."""
        earlier = holder.unanswered.copy()
        with contextlib.suppress(TimeoutError):
            await self._ask(ticket, 0, 1, _LOOK_SECONDS)
            for lost in earlier & holder.unanswered:
                holder.unanswered.remove(lost)
                lost.reschedule(0)

    async def _fetch_chunk(self, holder: _Holder, ticket: Body, offset: int, size: int) -> bytes:
        """Empty if the chunk was lost."""
        asked_at, patience = time.monotonic(), asyncio.timeout(None)
        try:
            async with patience:
                holder.unanswered.add(patience)
                chunk = await self._ask(ticket, offset, size, _NO_TIMEOUT)
        except TimeoutError:
            return b""
        finally:
            holder.unanswered.discard(patience)
        holder.heard_at = time.monotonic()
        if holder.heard_at - asked_at > _SLOW_SECONDS:
            holder.chunk_bytes = max(min(holder.chunk_bytes, size // 2), _SMALLEST_CHUNK)
        elif holder.heard_at - asked_at < _QUICK_SECONDS:
            holder.chunk_bytes = min(max(holder.chunk_bytes, 2 * size), _LARGEST_CHUNK)
        return chunk

    async def _ask(self, ticket: Body, offset: int, size: int, timeout: float) -> bytes:
        ask = pack({"id": ticket["id"], "offset": offset, "size": size})
        if not (chunk := (await self._bus.request(ticket["holder"], ask, timeout)).data[:size]):
            raise NoRespondersError
        return chunk
