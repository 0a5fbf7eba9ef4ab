"""The JetStream calls of jobs. Thousands are under way at once, so they share one subscription and one timer."""

import asyncio
import base64
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import orjson

from ...schemas.errors import Code, InferenceError
from ..alarm import Alarm
from ..nats import jetstream
from ..nats.bus import BROKER_ERRORS, Bus
from ..nats.jetstream import Delivery, JetStreamError, Stored
from ..nats.wire import Message

_ANSWER_SECONDS, _SCAN_SECONDS = 5.0, 3.0
_WRONG_LAST_SEQUENCE = (10071, 10164)
# The message, or the whole stream.
_NOT_FOUND = (10037, 10043, 10057, 10059)
_MOST_PULLED = 256
_PULL_LIMIT = "Exceeded MaxRequestBatch of "


class StoreAway(InferenceError):
    """NATS did not do what was asked, or did not say that it did."""

    def __init__(self, cause: object = "") -> None:
        super().__init__(Code.UNAVAILABLE, f"NATS cannot keep jobs now: {str(cause) or 'it does not answer'}")
        self.is_full_stream = isinstance(cause, JetStreamError) and cause.is_full_stream


@contextlib.contextmanager
def as_store_away() -> Iterator[None]:
    try:
        yield
    except BROKER_ERRORS as error:
        raise StoreAway(error) from None


class Calls:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._inbox = bus, bus.new_inbox() + "."
        self._tokens = map(str, itertools.count())
        # In the order of their deadlines.
        self._open: dict[str, tuple[float, asyncio.Future[bytes]]] = {}
        self._expiry = Alarm(lambda: self._fail_until(time.monotonic()))
        self._is_listening, self._subscribing = False, asyncio.Lock()

    async def put(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> int:
        """Stores a message and returns its number, or 0 if its subject does not have the expected last one."""
        reply = await self._ask(subject, data, headers, _WRONG_LAST_SEQUENCE)
        return reply["seq"] if reply else 0

    async def get(self, stream: str, **selector: Any) -> tuple[int, bytes]:
        """A message's number and data. The number is 0 where there is none."""
        reply = await self._ask(f"$JS.API.STREAM.MSG.GET.{stream}", orjson.dumps(selector), None, _NOT_FOUND)
        return (reply["message"]["seq"], base64.b64decode(reply["message"].get("data", ""))) if reply else (0, b"")

    async def delete(self, stream: str, sequence: int) -> None:
        request = b'{"seq":%d,"no_erase":true}' % sequence
        await self._ask(f"$JS.API.STREAM.MSG.DELETE.{stream}", request, None, _NOT_FOUND)

    async def _ask(
        self, subject: str, data: bytes, headers: dict[str, str] | None, expected: tuple[int, ...]
    ) -> dict[str, Any] | None:
        """Returns the reply, or None for an error whose code is `expected`."""
        if not self._is_listening:
            await self._listen()
        token, deadline = next(self._tokens), time.monotonic() + _ANSWER_SECONDS
        if not self._bus.send(subject, data, self._inbox + token, headers):
            raise StoreAway("the connection is down")
        self._open[token] = deadline, (answer := asyncio.get_running_loop().create_future())
        self._expiry.set(deadline)
        if not (content := await answer):
            raise StoreAway
        if error := (reply := orjson.loads(content)).get("error"):
            if error.get("err_code") in expected:
                return None
            raise StoreAway(JetStreamError(error))
        return reply

    async def _listen(self) -> None:
        async with self._subscribing:
            if not self._is_listening:
                with as_store_away():
                    await self._bus.subscribe(self._inbox + "*", self._hear)
                self._is_listening = True
                self._bus.on_disconnect.append(lambda: self._fail_until(float("inf")))

    def _hear(self, message: Message) -> None:
        self._answer(message.subject.rpartition(".")[2], message.data)

    def _answer(self, token: str, data: bytes) -> None:
        if (waiting := self._open.pop(token, None)) and not waiting[1].done():
            waiting[1].set_result(data)

    def _fail_until(self, now: float) -> None:
        for token, (deadline, _) in list(self._open.items()):
            if deadline > now:
                self._expiry.set(deadline)
                return
            self._answer(token, b"")


async def pull(bus: Bus, stream: str, consumer: str, count: int, seconds: float) -> tuple[list[Message], bool]:
    """Takes up to `count` messages that a consumer has at hand. Also returns whether it is known to have no more.

    One that is gone gives neither. Nor does one of nats-server 2.9 that still counts deleted messages, until it is
    asked about itself.
    """
    inbox, messages, count = bus.new_inbox(), list[Message](), min(count, _MOST_PULLED)
    is_over, status = asyncio.Event(), dict[str, str]()

    def ask() -> None:
        bus.send(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}", b'{"batch":%d,"no_wait":true}' % count, inbox)

    def hear(message: Message) -> None:
        nonlocal count
        if message.reply:
            messages.append(message)
        elif (said := (message.headers or {}).get("Description", "")).startswith(_PULL_LIMIT):
            count = int(said.removeprefix(_PULL_LIMIT))
            ask()
        else:
            status.update(message.headers or {})
        if status or len(messages) == count:
            is_over.set()

    with as_store_away():
        subscription = await bus.subscribe(inbox, hear)
    try:
        ask()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await is_over.wait()
    finally:
        await bus.unsubscribe(subscription)
    return messages, status.get("Status") in ("404", "408")


async def scan(
    bus: Bus, stream: str, pattern: str, first: int, *, headers_only: bool = False
) -> AsyncGenerator[list[Stored], None]:
    """Reads the messages whose subjects match, in order from number `first`, a few at first and then more at a time."""
    config = {"filter_subject": pattern, "deliver_policy": "by_start_sequence", "opt_start_seq": first}
    config |= {"ack_policy": "none", "headers_only": headers_only, "mem_storage": True, "num_replicas": 1}
    # The broker removes it if this process dies.
    config["inactive_threshold"] = 60 * 10**9
    with as_store_away():
        consumer = await jetstream.call(bus, f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config})
    try:
        count, received, name, is_drained = 16, 0, consumer["name"], not consumer["num_pending"]
        while not is_drained:
            messages, is_drained = await pull(bus, stream, name, count, _SCAN_SECONDS)
            places = [(message, Delivery.parse(message.reply)) for message in messages]
            count, received = min(4 * count, _MOST_PULLED), received + len(messages)
            delivered = places[-1][1].position if places else received
            if not places and not is_drained:
                with as_store_away():
                    consumer = await jetstream.call(bus, f"CONSUMER.INFO.{stream}.{name}")
                delivered, is_drained = consumer["delivered"]["consumer_seq"], not consumer["num_pending"]
            if delivered != received:
                raise StoreAway("some of what it sent was lost")
            if places:
                yield [Stored(m.subject, at.sequence, at.stored_ns / 1e9, m.data, m.headers) for m, at in places]
    finally:
        bus.send(f"$JS.API.CONSUMER.DELETE.{stream}.{consumer['name']}", b"", bus.new_inbox())
