"""Carries out what a router decides: answers, acknowledgements, and orders to instances."""

import msgpack
from msgspec import Struct

from ...runtime.nats.bus import Bus
from ...runtime.queue import tickets
from ...runtime.queue.answers import send_answer
from ...runtime.queue.envelope import Envelope
from ...runtime.queue.queues import ACK
from ...runtime.redis.sequence_table import as_bytes
from ...runtime.telemetry.stats import ModelStats
from ...schemas.config.sequences import split_key
from ...schemas.errors import Code, InferenceError
from ...schemas.wire.messages import pack, parse_answer
from .open_streams import OpenStream
from .steps import Effects, Step

# Beyond this a step's body is left in the queue, where its instance reads it.
_MOST_BYTES_HELD = 64 << 20
_ORDER_BYTES = 1024


class Parcel(Struct):
    """A queued message: one step, or a pack of them."""

    ack_subject: str
    # Each step's request id.
    ids: list[str | int]
    is_json: bool
    is_grouped: bool
    is_pack: bool
    data: bytes | None = None
    # It is acknowledged once none of its steps is left.
    unfinished: int = 1


def envelope_of(step: Step) -> Envelope:
    return Envelope(step.reply, step.parcel.ids[step.index], step.parcel.is_json)


class Bodies:
    """Holds messages, within a bound, until they are acknowledged. A pack's steps may go to several versions."""

    def __init__(self, bus: Bus) -> None:
        self._bus, self._bytes_held = bus, 0

    def keep(self, parcel: Parcel, data: bytes) -> None:
        if self._bytes_held <= _MOST_BYTES_HELD and len(data) <= self._bus.max_payload // 2:
            self._bytes_held += len(data)
            parcel.data = data

    def release(self, parcel: Parcel) -> None:
        parcel.unfinished -= 1
        if not parcel.unfinished:
            self._bus.send(parcel.ack_subject, ACK)
            self._bytes_held -= len(parcel.data or b"")


class Dispatcher:
    def __init__(self, bus: Bus, bodies: Bodies, holder: tickets.TicketHolder, totals: ModelStats, queue: str) -> None:
        self._bus, self._bodies, self._holder, self._totals, self._queue = bus, bodies, holder, totals, queue

    def carry_out(self, effects: Effects, transaction: int) -> None:
        for owner, orders in effects.orders.items():
            self._send_orders(owner, orders, transaction)
        for step, error in effects.failures:
            envelope_of(step).send_failure(self._bus, error)
            self._totals.count_failure(error.code, split_key(step.key)[0])
        for step, answer in effects.repeats:
            self._repeat(step, as_bytes(answer))
        for step in effects.finished:
            self._bodies.release(step.parcel)

    def ask_to_check(self, owner: str) -> None:
        """Has an instance check its sequences against Redis, since it may have missed the end of some."""
        self._bus.send(self._bus.names.orders(owner), pack({"check": True}))

    def cancel_stream(self, stream: OpenStream) -> None:
        self._bus.send(self._bus.names.orders(stream.owner), pack({"cancel": stream.envelope.reply}))

    def fail_stream(self, stream: OpenStream, error: InferenceError) -> None:
        stream.envelope.send_failure(self._bus, error)
        self._totals.count_failure(error.code)

    def _send_orders(self, owner: str, orders: list[Step | tuple[str, str, str]], transaction: int) -> None:
        """A step's entry ends with its message, or with its place in one of `packs`."""
        entries, followed, packs, size, most = [], [], dict[str, bytes | None](), 0, self._bus.max_payload // 3

        def flush() -> None:
            body = {"turn": transaction, "queue": self._queue, "orders": entries, "packs": packs}
            self._bus.send(self._bus.names.orders(owner), pack(body | {"followed": followed} if followed else body))
            for part in (entries, followed, packs):
                part.clear()

        for order in orders:
            if not isinstance(order, Step):
                entries.append(order)
            elif (slot := order.slot) and slot.owner == owner:
                parcel = order.parcel
                ack_subject, content = parcel.ack_subject, order.index if parcel.is_pack else parcel.data
                entries.append((order.key, slot.generation, slot.number, order.is_start, ack_subject, content))
                if order.is_followed:
                    followed.append((order.key, order.number))
                if ack_subject not in packs:
                    size += len(parcel.data or b"")
                    if parcel.is_pack:
                        packs[ack_subject] = parcel.data
            size += _ORDER_BYTES
            if size > most:
                flush()
                size = 0
        if entries:
            flush()

    def _repeat(self, step: Step, stored: bytes) -> None:
        envelope = envelope_of(step)

        def tell_of_failure(error: InferenceError | None) -> None:
            if error:
                envelope.send_failure(self._bus, error)

        try:
            if not stored:
                raise InferenceError(Code.ABORTED, "this step has been applied, and its answer is no longer kept")
            body = msgpack.unpackb(stored)
            outputs = parse_answer(body).outputs
            send_answer(self._holder, envelope, step.parcel.is_grouped, body, outputs, tell_of_failure)
        except InferenceError as error:
            tell_of_failure(error)
