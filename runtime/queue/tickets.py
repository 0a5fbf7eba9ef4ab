"""Large tensors travel by ticket: the message names the bytes, and their holder keeps them.

A reader on the same host opens the holder's anonymous file. Any other asks the holder for chunks over core NATS.
The file has no name in any folder, so the kernel frees it when the holder dies.
"""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from ...schemas.errors import Code, InferenceError, invalid
from ...schemas.wire.messages import Body, decode, pack
from ...schemas.wire.tensor import Buffer, Tensor
from ..alarm import Alarm
from ..nats.bus import Bus
from ..nats.wire import Message
from .shared_files import SharedFile, SharedFileReader, SharedFiles

# Beyond this, sharing the bytes is cheaper than copying them through the broker.
INLINE_LIMIT = 128 << 10
_UNREAD_SECONDS, _GRACE_SECONDS = 30.0, 1.0
_TICKET_ID = re.compile(r"[A-Za-z0-9_-]{16,64}")
_readers = WeakKeyDictionary[Bus, SharedFileReader]()


def total_bytes(tensors: list[Tensor]) -> int:
    return len(tensors[0].data) if len(tensors) == 1 else sum([len(tensor.data) for tensor in tensors])


@dataclass(slots=True)
class _Held:
    size: int
    # The bytes themselves where there is no shared memory.
    source: SharedFile | bytes
    on_end: Callable[[InferenceError | None], None] | None
    read_at: float


class TicketHolder:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self._subject = bus.new_inbox()
        self._held: dict[str, _Held] = {}
        self._files, self._next_look = SharedFiles(), Alarm(self.drop_the_unfetched)
        # Bytes that are received into lent room are held without a copy.
        self.lend, self.give_back = self._files.lend, self._files.give_back

    def __len__(self) -> int:
        return len(self._held)

    async def start(self) -> None:
        await self.bus.subscribe(self._subject, self._serve)

    def hold(self, parts: Sequence[Buffer], on_end: Callable[[InferenceError | None], None] | None = None) -> Body:
        """Copies the parts, end to end, and returns their ticket. `on_end` gets an error if it is dropped unfetched."""
        ticket_id, size = secrets.token_hex(16), sum(map(len, parts))
        ticket: Body = {"id": ticket_id, "holder": self._subject, "size": size}
        file = self._files.write(ticket_id, size, parts) if self.bus.settings.shared_memory else None
        if file:
            ticket["local"] = [os.getpid(), file.descriptor]
        self._held[ticket_id] = _Held(size, file or b"".join(parts), on_end, time.monotonic())
        return ticket

    def release(self, ticket_id: str, error: InferenceError | None = None) -> None:
        held = self._held.pop(ticket_id, None)
        if held is None:
            return
        if isinstance(held.source, SharedFile):
            self._files.release(held.source)
        if held.on_end:
            held.on_end(error)

    def close_spare_files(self) -> None:
        self._files.close()

    def drop_the_unfetched(self) -> None:
        """Drops answers that nobody reads, and the oldest of those that together are over the limit.

        A new one has a second's grace, unless twice the limit is held, and the newest is never dropped for room.
        """
        now, most = time.monotonic(), self.bus.settings.max_buffered_bytes
        total, newest = sum(held.size for held in self._held.values()), next(reversed(self._held), None)
        for ticket_id, held in list(self._held.items()):
            is_over = total > most and ticket_id != newest
            due = held.read_at + (_UNREAD_SECONDS if not is_over else _GRACE_SECONDS if total <= 2 * most else 0)
            if now < due:
                self._next_look.set(due)
                continue
            total -= held.size
            if is_over:
                why = "its instance holds too many answers that have not been fetched (--max-buffered-bytes)"
            else:
                why = f"nobody fetched it for {_UNREAD_SECONDS:g} s"
            code = Code.RESOURCE_EXHAUSTED if is_over else Code.UNAVAILABLE
            self.release(ticket_id, InferenceError(code, f"the answer was dropped: {why}"))

    def _serve(self, message: Message) -> None:
        chunk = b""
        with contextlib.suppress(InferenceError):
            chunk = self._read(decode(message.data)[0])
        if self.bus.may_answer(message.reply):
            self.bus.send(message.reply, chunk)

    def _read(self, ask: Body) -> bytes:
        ticket_id, offset, size = ask.get("id"), ask.get("offset"), ask.get("size")
        if type(ticket_id) is not str or (held := self._held.get(ticket_id)) is None:
            return b""
        if ask.get("release"):
            self.release(ticket_id)
            return b""
        if type(offset) is not int or type(size) is not int or not 0 <= offset < held.size or size < 0:
            return b""
        held.read_at, size = time.monotonic(), min(size, held.size - offset, self.bus.max_payload)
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
    reader = _readers.get(bus) or _readers.setdefault(bus, SharedFileReader())
    return reader.read(local[0], local[1], ticket["id"], ticket["size"])


def release_ticket(bus: Bus, ticket: Body) -> None:
    bus.send(ticket["holder"], pack({"id": ticket["id"], "release": True}))
