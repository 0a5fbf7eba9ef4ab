"""A router's view of its model's queue: every step, once, in order.

A reader that takes over makes the consumer anew, because an old one would deliver the newest steps before those that
its predecessor held. Steps stay in the queue until they have been applied, so a router has nothing to hand over.
"""

import asyncio
import time
from collections.abc import Callable

from ...runtime.nats import jetstream
from ...runtime.nats.bus import Bus
from ...runtime.nats.jetstream import Delivery
from ...runtime.nats.storage_probe import is_probe
from ...runtime.nats.wire import Message
from ...runtime.queue.queues import ACK, SEQUENCE_CONSUMER

_HEARTBEAT_SECONDS = 1
_SILENT_SECONDS = 2.5
_YEAR_NS = 365 * 86400 * 10**9


class Reader:
    def __init__(
        self, bus: Bus, model: str, on_message: Callable[[Message, Delivery], None], end_term: Callable[[], None]
    ) -> None:
        self.inbox = bus.new_inbox()
        self._bus, self._stream = bus, bus.names.stream(model)
        self._on_message, self._end_term = on_message, end_term
        self._deliveries = self._last_number = 0
        self._heard_at = 0.0
        # From then on, a message is one that no earlier router has had.
        self.has_caught_up = False
        self._progress = asyncio.Event()

    async def queue_identity(self) -> str:
        """An id that tells this queue's numbers from those of one that the broker has forgotten."""
        return (await jetstream.call(self._bus, f"STREAM.INFO.{self._stream}"))["config"].get("description", "")

    async def start(self) -> None:
        """Creates the consumer. `hear` must be subscribed to `inbox` by now."""
        config = {
            "durable_name": SEQUENCE_CONSUMER,
            "deliver_subject": self.inbox,
            "ack_policy": "explicit",
            "ack_wait": _YEAR_NS,
            "max_ack_pending": -1,
            "flow_control": True,
            "idle_heartbeat": _HEARTBEAT_SECONDS * 10**9,
        }
        name = f"{self._stream}.{SEQUENCE_CONSUMER}"
        await jetstream.find(self._bus, f"CONSUMER.DELETE.{name}")
        await jetstream.call(
            self._bus, f"CONSUMER.DURABLE.CREATE.{name}", {"stream_name": self._stream, "config": config}
        )
        self._heard_at = time.monotonic()

    def check_alive(self) -> None:
        if self._heard_at and time.monotonic() - self._heard_at > _SILENT_SECONDS:
            self._end_term()

    async def catch_up(self) -> None:
        """Returns once everything that was queued at the call has been heard."""
        while True:
            info = await jetstream.call(self._bus, f"CONSUMER.INFO.{self._stream}.{SEQUENCE_CONSUMER}")
            if info.get("config", {}).get("deliver_subject") != self.inbox:
                raise TimeoutError("another router has the queue")
            target = info["delivered"]["consumer_seq"] + info["num_pending"]
            while self._deliveries < target:
                before = self._deliveries
                self._progress.clear()
                await self._progress.wait()
                if self._deliveries == before:
                    # A heartbeat: what was pending has been deleted.
                    break
            else:
                return

    def hear(self, message: Message) -> None:
        self._heard_at = time.monotonic()
        self._progress.set()
        if not message.reply.startswith("$JS.ACK."):
            self._hear_status(message)
            return
        delivery = Delivery.parse(message.reply)
        if delivery.position != self._deliveries + 1:
            self._end_term()
            return
        self._deliveries += 1
        if is_probe(message.data):
            self._bus.send(message.reply, ACK)
        elif delivery.sequence > self._last_number:
            self._last_number = delivery.sequence
            self._on_message(message, delivery)
        self.has_caught_up |= not delivery.pending

    def _hear_status(self, message: Message) -> None:
        headers = message.headers or {}
        if flow_control := message.reply or headers.get("Nats-Consumer-Stalled"):
            self._bus.send(flow_control)
        if int(headers.get("Nats-Last-Consumer", 0)) > self._deliveries:
            self._end_term()
