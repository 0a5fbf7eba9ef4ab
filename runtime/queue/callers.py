"""Finds the requests that nobody waits for any more, while no chunk flows that would show it.

Our own producers are asked which of their requests they have given up. A plain producer gets nothing but answers, so
the brokers are asked whether it still listens. In doubt a caller is alive. Patience is counted in rounds, so that a
pause of this process is not held against anyone.

A lenient check finds only those of our producers that have no connection. One that is slow or blocked is alive, and so
is every plain producer, whose replies may go to a stream.
"""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from itertools import compress
from typing import NamedTuple, Protocol

import msgpack
from nats.aio.subscription import Subscription
from nats.errors import NoRespondersError

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.messages import pack
from ..nats.bus import BROKER_ERRORS, Bus
from ..nats.listeners import Listeners
from ..nats.wire import Message
from .envelope import Envelope

ROUND_SECONDS = 0.5
# In place of a request's token: the question for a producer. It lists tokens, and the answer those that have ended.
QUESTION_TOKEN = "wanted"
# Two misses must lie this far apart, which gives a caller time to reconnect.
_ROUNDS_BETWEEN_MISSES = 4
_SILENT_ROUNDS = 6
# A verdict on any caller takes no more than this.
MOST_ROUNDS = _SILENT_ROUNDS + 2
_ROUNDS_BETWEEN_LOOKS = 2
_LAST_QUESTION_SECONDS = 0.2
# What was learned before a longer pause no longer counts.
_STALE_SECONDS = 3.0
# After an outage of the broker, callers may take longer to come back than we did.
_OUTAGE_GRACE_SECONDS = 10.0
_RETURN_PAUSES, _MOST_AWAITED = (2.0, 2.0, 4.0, 8.0, 16.0, 32.0), 1024


class Absence(StrEnum):
    GAVE_UP = "the caller no longer wants the request"
    GONE = "the caller seemed dead, so its request was ended: nobody listened to its reply subject for 2 s"
    SILENT = "the caller seemed dead, so its request was ended: its process did not respond for 3 s"

    @property
    def error(self) -> InferenceError:
        return InferenceError(Code.CANCELLED, self.value)


class Asked(Protocol):
    """A request, queued or held."""

    envelope: Envelope
    is_grouped: bool


class Caller(NamedTuple):
    reply: str
    # A gateway, a Python client or a model that calls another.
    is_ours: bool

    @classmethod
    def of(cls, request: Asked) -> "Caller":
        return cls(request.envelope.reply, request.is_grouped)

    @property
    def address(self) -> str:
        """All the requests of one of our producers have the same."""
        return f"{self.reply.rpartition('.')[0]}.{QUESTION_TOKEN}" if self.is_ours else self.reply


@dataclass(slots=True)
class _Doubt:
    """What has happened since an address last showed life. Misses are rounds' numbers."""

    unanswered: int = 0
    first_miss: int | None = None
    last_miss: int = 0
    next_look: int = 0

    @property
    def absence(self) -> Absence | None:
        if self.first_miss is not None and self.last_miss - self.first_miss >= _ROUNDS_BETWEEN_MISSES:
            return Absence.GONE
        return Absence.SILENT if self.unanswered >= _SILENT_ROUNDS else None

    def miss(self, number: int) -> None:
        self.first_miss, self.last_miss = number if self.first_miss is None else self.first_miss, number
        self.next_look = self.first_miss + _ROUNDS_BETWEEN_MISSES


class Callers:
    def __init__(self, bus: Bus, *, checks_plain: bool = True, is_lenient: bool = False) -> None:
        self._bus, self._checks_plain, self._is_lenient = bus, checks_plain and not is_lenient, is_lenient
        self._inbox = bus.new_inbox() + "."
        self._subscription: Subscription | None = None
        self._listeners = Listeners(bus, self._hear_listener)
        self._round, self._checked_at = 0, 0.0
        self._doubts: dict[str, _Doubt] = {}
        self._asked: list[_Doubt] = []
        self._given_up: set[str] = set()
        self._awaited: dict[str, Envelope] = {}

    async def start(self) -> None:
        self._subscription = await self._bus.subscribe(self._inbox + ">", self._hear_producer)
        await self._listeners.start()

    async def stop(self) -> None:
        self._awaited.clear()
        if self._subscription:
            await self._bus.unsubscribe(self._subscription)
        await self._listeners.stop()

    @property
    def awaits_any(self) -> bool:
        """Whether a caller that comes back is still to be told something."""
        return bool(self._awaited)

    def check(self, callers: Collection[Caller]) -> dict[Caller, Absence]:
        """One round: returns those that earlier rounds have shown to be absent, and asks about the others."""
        now = time.monotonic()
        for subject in self._listeners.deserted():
            if doubt := self._doubts.get(subject):
                doubt.miss(self._round)
        is_in_outage = not self._bus.is_connected or now < self._bus.reconnected_at + _OUTAGE_GRACE_SECONDS
        if is_in_outage or now > self._checked_at + _STALE_SECONDS:
            self._doubts = {}
        self._round, self._checked_at = self._round + 1, now
        absent = {caller: absence for caller in callers if (absence := self._absence_of(caller))}
        others = [caller for caller in callers if caller not in absent]
        self._doubts = {caller.address: self._doubts.get(caller.address) or _Doubt() for caller in others}
        self._given_up.clear()
        if self._bus.is_connected:
            self._ask_producers([caller for caller in others if caller.is_ours])
            self._ask_brokers({caller.reply for caller in others if self._checks_plain and not caller.is_ours}, now)
        return absent

    async def returned(self, gone: Collection[Caller]) -> set[Caller]:
        """Asks our producers that were found gone once more, just before their requests are ended.

        One that has reconnected has sent them again with the same replies, and those copies must not be ended.
        """

        async def is_there(address: str) -> bool:
            try:
                await self._bus.request(address, pack([]), _LAST_QUESTION_SECONDS)
            except BROKER_ERRORS as error:
                return not isinstance(error, NoRespondersError)
            return True

        addresses = list({caller.address for caller in gone if caller.is_ours})
        back = set(compress(addresses, await asyncio.gather(*map(is_there, addresses))))
        return {caller for caller in gone if caller.address in back}

    def _absence_of(self, caller: Caller) -> Absence | None:
        if caller.reply in self._given_up:
            return Absence.GAVE_UP
        return doubt.absence if (doubt := self._doubts.get(caller.address)) else None

    def _ask_producers(self, callers: list[Caller]) -> None:
        tokens: dict[str, list[str]] = {}
        for caller in callers:
            tokens.setdefault(caller.address, []).append(caller.reply.rpartition(".")[2])
        self._asked = []
        for address, theirs in tokens.items():
            question = pack([] if self._is_lenient else theirs)
            if self._bus.may_answer(address) and len(question) <= self._bus.max_payload:
                self._bus.send(address, question, self._inbox + address)
                self._asked.append(self._doubts[address])
        if self._asked and not self._is_lenient:
            self._bus.send(f"{self._inbox}{self._round}")

    def _ask_brokers(self, replies: set[str], now: float) -> None:
        due = [reply for reply in replies if self._doubts[reply].next_look <= self._round]
        self._listeners.ask(due, now)

    def _hear_producer(self, message: Message) -> None:
        address = message.subject.removeprefix(self._inbox)
        if address == str(self._round):
            # Our own echo. Silence counts only in a round whose questions are known to have passed the broker.
            for doubt in self._asked:
                doubt.unanswered += 1
            # Producers know this inbox, and must not shorten each other's time by repeating the echo.
            self._asked = []
        if address not in self._doubts:
            return
        if not message.data and (message.headers or {}).get("Status") == "503":
            self._doubts[address].miss(self._round)
            return
        self._doubts[address] = _Doubt()
        try:
            ended = msgpack.unpackb(message.data)
        except (ValueError, msgpack.UnpackException):
            return
        if type(ended) is list:
            self._given_up.update(f"{address.removesuffix(QUESTION_TOKEN)}{token}" for token in ended)

    def _hear_listener(self, reply: str) -> None:
        if reply in self._doubts:
            self._doubts[reply] = _Doubt(next_look=self._round + _ROUNDS_BETWEEN_LOOKS)
        if envelope := self._awaited.pop(reply, None):
            envelope.send_failure(self._bus, Absence.GONE.error)

    def tell_on_return(self, envelope: Envelope) -> None:
        """A plain producer was not there to hear its request's failure. Ours send theirs again when they reconnect."""
        if len(self._awaited) < _MOST_AWAITED:
            self._awaited[envelope.reply] = envelope
            self._await_return(envelope.reply, _RETURN_PAUSES)

    def _await_return(self, reply: str, pauses: tuple[float, ...]) -> None:
        def look() -> None:
            if not pauses:
                self._awaited.pop(reply, None)
            elif reply in self._awaited:
                self._listeners.ask_about(reply)
                self._await_return(reply, pauses[1:])

        asyncio.get_running_loop().call_later(pauses[0] if pauses else _STALE_SECONDS, look)
