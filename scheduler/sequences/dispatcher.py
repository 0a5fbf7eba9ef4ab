"""Carries out what a router decides: answers, acknowledgements, and orders to instances."""

from dataclasses import dataclass

import msgpack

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
from .step_queues import Effects, Step

# Beyond this a step's body is left in the queue, where its instance reads it.
_MOST_BYTES_HELD = 64 << 20
_ORDER_BYTES = 1024


@dataclass(slots=True)
class Parcel:
    envelope: Envelope
    ack_subject: str
    is_grouped: bool
    data: bytes | None


class Dispatcher:
    def __init__(self, bus: Bus, holder: tickets.TicketHolder, totals: ModelStats, queue: str) -> None:
        self._bus, self._holder, self._totals, self._queue = bus, holder, totals, queue
        self._bytes_held = 0

    def keep(self, data: bytes) -> bytes | None:
        if self._bytes_held > _MOST_BYTES_HELD or len(data) > self._bus.max_payload // 2:
            return None
        self._bytes_held += len(data)
        return data

    def carry_out(self, effects: Effects, transaction: int) -> None:
        for owner, orders in effects.orders.items():
            self._send_orders(owner, orders, transaction)
        for step, error in effects.failures:
            step.parcel.envelope.send_failure(self._bus, error)
            self._totals.count_failure(error.code, split_key(step.key)[0])
        for step, answer in effects.repeats:
            self._repeat(step.parcel, as_bytes(answer))
        for step in effects.finished:
            self._bus.send(step.parcel.ack_subject, ACK)
            self._bytes_held -= len(step.parcel.data or b"")

    def ask_to_check(self, owner: str) -> None:
        """Has an instance check its sequences against Redis, since it may have missed the end of some."""
        self._bus.send(self._bus.names.orders(owner), pack({"check": True}))

    def cancel_stream(self, stream: OpenStream) -> None:
        self._bus.send(self._bus.names.orders(stream.owner), pack({"cancel": stream.envelope.reply}))

    def fail_stream(self, stream: OpenStream, error: InferenceError) -> None:
        stream.envelope.send_failure(self._bus, error)
        self._totals.count_failure(error.code)

    def _send_orders(self, owner: str, orders: list[Step | tuple[str, str, str]], transaction: int) -> None:
        entries, followed, size = [], [], 0

        def flush() -> None:
            body = {"turn": transaction, "queue": self._queue, "orders": entries}
            self._bus.send(self._bus.names.orders(owner), pack(body | {"followed": followed} if followed else body))
            entries.clear()
            followed.clear()

        for order in orders:
            if not isinstance(order, Step):
                entries.append(order)
            elif order.slot and order.slot.owner == owner:
                parcel = order.parcel
                entries.append(
                    (
                        order.key,
                        order.slot.generation,
                        order.slot.number,
                        order.is_start,
                        parcel.ack_subject,
                        parcel.data,
                    )
                )
                if order.is_followed:
                    followed.append((order.key, order.number))
                size += len(parcel.data or b"")
            size += _ORDER_BYTES
            if size > self._bus.max_payload // 3:
                flush()
                size = 0
        if entries:
            flush()

    def _repeat(self, parcel: Parcel, stored: bytes) -> None:
        def tell_of_failure(error: InferenceError | None) -> None:
            if error:
                parcel.envelope.send_failure(self._bus, error)

        try:
            if not stored:
                raise InferenceError(Code.ABORTED, "this step has been applied, and its answer is no longer kept")
            body = msgpack.unpackb(stored)
            outputs = parse_answer(body).outputs
            send_answer(self._holder, parcel.envelope, parcel.is_grouped, body, outputs, tell_of_failure)
        except InferenceError as error:
            tell_of_failure(error)
