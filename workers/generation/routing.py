"""Passes a request to the instance that has its prefix in its cache.

The request stays in the shared queue, unacknowledged, and only the right to acknowledge it moves. So depth and
cancellation work as ever, every producer benefits, and one that is lost on the way is delivered again.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable

import msgpack

from ...runtime.nats.bus import Bus
from ...runtime.nats.wire import Message
from ...runtime.process import wait_for_event
from ...runtime.queue.envelope import Envelope
from ...scheduler.policy.affinity import LEAST_GAIN_TOKENS, Bid, choose
from ...schemas.wire.messages import pack, tensors_as_bytes
from ...schemas.wire.names import escape
from ...schemas.wire.requests import parse_request
from ..instance.record import Record
from ..launch import Launch

# Only a frozen peer takes this long.
_BID_SECONDS = 0.25
# At 5 bytes each, they fit a message.
_MOST_TOKENS_ASKED = 150_000


class Routing:
    def __init__(
        self, bus: Bus, launch: Launch, bid: Callable[[str, list[int], str], Bid], take: Callable[[Record], None]
    ) -> None:
        """`bid` gets this instance's address, a prompt and its salt."""
        # How many other instances are ready.
        self.peers = 0
        # Only a ready instance does, since the others count the bids.
        self.is_bidding = False
        self._bus, self._bid, self._take = bus, bid, take
        self._asks = bus.names.internal("prefix", escape(launch.spec.name), launch.digest)
        self._address, self._answers, self._numbers = bus.new_inbox(), bus.new_inbox(), itertools.count()
        self._open: dict[str, tuple[list[Bid], asyncio.Event]] = {}

    async def start(self) -> None:
        await self._bus.subscribe(self._asks, self._hear_ask)
        await self._bus.subscribe(f"{self._answers}.*", self._hear_bid)
        await self._bus.subscribe(self._address, self._hear_request)

    async def better_place(self, tokens: list[int], salt: str) -> str | None:
        if not self.peers or self._bid(self._address, tokens, salt).cached_tokens + LEAST_GAIN_TOKENS >= len(tokens):
            return None
        subject = f"{self._answers}.{next(self._numbers)}"
        bids, are_in = self._open[subject] = [], asyncio.Event()
        try:
            if self._bus.send(self._asks, pack([tokens[:_MOST_TOKENS_ASKED], salt]), subject):
                await wait_for_event(are_in, _BID_SECONDS)
        finally:
            del self._open[subject]
        best = choose(self._bid(self._address, tokens, salt), bids)
        return None if best.address == self._address else best.address

    def hand_over(self, record: Record, address: str) -> bool:
        now, envelope, request = time.monotonic(), record.envelope, record.request
        body = {"inputs": tensors_as_bytes(request.inputs), "outputs": [{"name": name} for name in request.outputs]}
        times = [moment - now for moment in (record.stored_at, record.deadline, record.start_by)]
        fields = [envelope.reply, envelope.id, envelope.is_json], record.ack_subject, record.priority, record.is_grouped
        rest = {"id": request.id, "parameters": request.parameters, "trace": request.trace, "tenant": request.tenant}
        data = pack([*fields, times, body | rest])
        return len(data) <= self._bus.max_payload and self._bus.send(address, data)

    def _hear_ask(self, message: Message) -> None:
        is_a_peers = self._bus.may_answer(message.reply)
        if self.is_bidding and is_a_peers and not message.reply.startswith(self._answers):
            # Unlike an inbox, this subject can be guessed, and garbage must not end the instance.
            with contextlib.suppress(ValueError, TypeError, msgpack.UnpackException):
                self._bus.send(message.reply, pack(self._bid(self._address, *msgpack.unpackb(message.data))))

    def _hear_bid(self, message: Message) -> None:
        if message.data and (waiting := self._open.get(message.subject)):
            bids, are_in = waiting
            bids.append(Bid(*msgpack.unpackb(message.data)))
            if len(bids) >= self.peers:
                are_in.set()

    def _hear_request(self, message: Message) -> None:
        envelope, ack_subject, priority, is_grouped, times, body = msgpack.unpackb(message.data)
        request = parse_request(body)
        request.trace, request.tenant = body.get("trace"), body.get("tenant", "")
        stored_at, deadline, start_by = (time.monotonic() + offset for offset in times)
        fields = (ack_subject, self._bus.epoch, priority, stored_at, deadline, is_grouped, start_by)
        self._take(Record(Envelope(*envelope), request, *fields))
