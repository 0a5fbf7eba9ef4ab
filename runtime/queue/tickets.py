"""Large tensors travel by ticket: the message names the bytes, and their holder keeps them.

A reader on the same host opens the holder's anonymous file. Any other asks the holder for chunks over core NATS.
The file has no name in any folder, so the kernel frees it when the holder dies.
"""

import asyncio
import contextlib
import mmap
import os
import re
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nats import errors as nats_errors
from nats.aio.msg import Msg

from ...schemas.errors import Code, InferenceError, invalid
from ...schemas.wire.messages import Body, decode, pack
from ...schemas.wire.tensor import Buffer, Tensor
from ..nats.bus import BROKER_ERRORS, Bus
from ..process import spawn
from .shared_files import SharedFile, SharedFiles, read_shared

# Beyond this, sharing the bytes is cheaper than copying them through the broker.
INLINE_LIMIT = 128 << 10
_CHUNK_BYTES = 512 << 10
_CHUNKS_IN_FLIGHT = 8
_TICKET_ID = re.compile(r"[A-Za-z0-9_-]{16,64}")


def total_bytes(tensors: list[Tensor]) -> int:
    return len(tensors[0].data) if len(tensors) == 1 else sum([len(tensor.data) for tensor in tensors])


@dataclass(slots=True)
class _Held:
    size: int
    # The bytes themselves where there is no shared memory.
    source: SharedFile | bytes
    on_release: Callable[[], None] | None
    read_at: float


class TicketHolder:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._subject = bus.new_inbox()
        self._held: dict[str, _Held] = {}
        self._files = SharedFiles()

    def __len__(self) -> int:
        return len(self._held)

    async def start(self) -> None:
        await self._bus.subscribe(self._subject, self._serve)

    def hold(self, parts: Sequence[Buffer], on_release: Callable[[], None] | None = None) -> Body:
        """Copy the parts, end to end, and return their ticket."""
        ticket_id, size = secrets.token_hex(16), sum(map(len, parts))
        ticket: Body = {"id": ticket_id, "holder": self._subject, "size": size}
        file = self._files.write(ticket_id, size, parts) if self._bus.settings.shared_memory else None
        if file:
            ticket["local"] = [os.getpid(), file.descriptor]
        self._held[ticket_id] = _Held(size, file or b"".join(parts), on_release, time.monotonic())
        return ticket

    def release(self, ticket_id: str) -> None:
        held = self._held.pop(ticket_id, None)
        if held is None:
            return
        if isinstance(held.source, SharedFile):
            self._files.release(held.source)
        if held.on_release:
            held.on_release()

    def close_spare_files(self) -> None:
        self._files.close()

    def trim(self, most_bytes: int) -> None:
        """Drops the oldest, but never the only one, so that callers who do not fetch their answers cost little."""
        total = sum(held.size for held in self._held.values())
        for ticket_id, held in list(self._held.items())[:-1]:
            if total <= most_bytes:
                return
            total -= held.size
            self.release(ticket_id)

    def release_when_unread(self, ticket_id: str, seconds: float) -> None:
        if held := self._held.get(ticket_id):
            left = held.read_at + seconds - time.monotonic()
            if left > 0:
                asyncio.get_running_loop().call_later(left + 0.001, self.release_when_unread, ticket_id, seconds)
            else:
                self.release(ticket_id)

    def _serve(self, message: Msg) -> None:
        chunk = b""
        with contextlib.suppress(InferenceError):
            chunk = self._read(decode(message.data)[0])
        if self._bus.may_answer(message.reply):
            self._bus.send(message.reply, chunk)

    def _read(self, ask: Body) -> bytes:
        ticket_id, offset, size = ask.get("id"), ask.get("offset"), ask.get("size")
        if type(ticket_id) is not str or (held := self._held.get(ticket_id)) is None:
            return b""
        if ask.get("release"):
            self.release(ticket_id)
            return b""
        if type(offset) is not int or type(size) is not int or not 0 <= offset < held.size or size < 0:
            return b""
        held.read_at, size = time.monotonic(), min(size, held.size - offset, self._bus.max_payload)
        if isinstance(held.source, SharedFile):
            return held.source.read(offset, size)
        return held.source[offset : offset + size]


def check_ticket(bus: Bus, ticket: Any, limit: int | None = None) -> Body:
    if (
        type(ticket) is not dict
        or type(ticket.get("id")) is not str
        or not _TICKET_ID.fullmatch(ticket["id"])
        or type(ticket.get("size")) is not int
        or ticket["size"] < 0
        or not bus.may_answer(ticket.get("holder"))
    ):
        raise invalid(
            "a ticket needs an 'id' of 16 to 64 letters and digits, a 'size', "
            f"and a 'holder' subject under {bus.settings.reply_prefix}"
        )
    if limit is not None and ticket["size"] > limit:
        raise invalid(f"the ticket is for {ticket['size']} bytes, and the limit is {limit} (--max-request-bytes)")
    return ticket


def map_ticket(bus: Bus, ticket: Body) -> memoryview | None:
    """The bytes, if their holder is a process that this one can see."""
    local = ticket.get("local")
    if not bus.settings.shared_memory or type(local) is not list or [type(part) for part in local] != [int, int]:
        return None
    return read_shared(local[0], local[1], ticket["id"], ticket["size"])


async def fetch_ticket(bus: Bus, ticket: Body, patience: float) -> memoryview:
    """The bytes, in chunks from their holder, who may be silent for `patience` seconds."""
    size = ticket["size"]
    # Unlike a bytearray, this takes memory only as chunks arrive.
    buffer = memoryview(mmap.mmap(-1, size or 1))[:size]
    offsets = iter(range(0, size, _CHUNK_BYTES))

    async def fetch_chunks() -> None:
        for offset in offsets:
            end = min(offset + _CHUNK_BYTES, size)
            while offset < end:
                ask = pack({"id": ticket["id"], "offset": offset, "size": end - offset})
                chunk = (await bus.request(ticket["holder"], ask, patience)).data[: end - offset]
                if not chunk:
                    raise nats_errors.NoRespondersError
                buffer[offset : offset + len(chunk)] = chunk
                offset += len(chunk)

    tasks = [spawn(fetch_chunks(), is_vital=False) for _ in range(min(_CHUNKS_IN_FLIGHT, size // _CHUNK_BYTES + 1))]
    try:
        await asyncio.gather(*tasks)
    except BROKER_ERRORS as error:
        why = "no longer has them" if isinstance(error, nats_errors.NoRespondersError) else "does not answer"
        raise InferenceError(Code.UNAVAILABLE, f"cannot fetch the tensors: their ticket's holder {why}") from None
    finally:
        for task in tasks:
            task.cancel()
    return buffer


def release_ticket(bus: Bus, ticket: Body) -> None:
    bus.send(ticket["holder"], pack({"id": ticket["id"], "release": True}))
