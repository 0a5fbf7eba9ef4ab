"""Gets requests into their queues, through broker restarts and elections, and a sequence's steps in their order."""

import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from math import inf

import orjson

from ..runtime.alarm import Alarm
from ..runtime.nats.bus import BROKER_ERRORS, Bus
from ..runtime.nats.jetstream import JetStreamError
from ..runtime.nats.storage_probe import UNACKNOWLEDGED, fault_of
from ..runtime.nats.wire import Message
from ..runtime.process import spawn
from ..schemas.errors import Code, InferenceError, invalid, unknown_model
from ..schemas.wire.messages import Body, pack
from .call import Call

# How long JetStream may be silent about a message before the broker is pinged, and then once it has answered.
_SILENCE_SECONDS, _AFTER_PING_SECONDS = 2.0, 1.0
# How soon a message is sent again after "not now".
_RETRY_SECONDS = 0.2
# A cluster may take this long to elect a queue's leader.
_PATIENCE_SECONDS = 60.0
# Without a connection, new requests wait this long for one.
_RECONNECT_SECONDS = 2.0
_MOST_BROKEN = 100_000
_UNENCODABLE = (TypeError, ValueError, OverflowError)


class _QueueFull(InferenceError):
    """One model is overloaded, which is no sign of a fault in the broker."""


def refusal_in(acknowledgement: Message, model: str) -> InferenceError | None:
    """Why JetStream did not store a request, if it did not."""
    if not acknowledgement.data:
        return unknown_model(model)
    if b'"error"' not in acknowledgement.data:
        return None
    error = JetStreamError(orjson.loads(acknowledgement.data)["error"])
    if error.is_full_stream:
        return _QueueFull(Code.RESOURCE_EXHAUSTED, f"the queue of model '{model}' refused the request: {error}")
    return InferenceError(Code.UNAVAILABLE if error.is_temporary else Code.RESOURCE_EXHAUSTED, str(fault_of(error)))


@dataclass(slots=True)
class _Unstored:
    calls: list[Call]
    first_sent_at: float
    retry_at: float
    # It was sent, and the broker is not known to have read it.
    is_in_transit: bool = True
    # Those of its calls that have timed out. If it is stored after all, whoever takes it from the queue counts them.
    expired: tuple[Call, ...] = ()

    def count_as_lost(self) -> None:
        for call in self.expired:
            if call.counters:
                call.counters.count_failure(Code.DEADLINE_EXCEEDED, call.request.tenant)
        self.expired = ()


class Outbox:
    def __init__(self, bus: Bus, fail: Callable[[Call, InferenceError], None], unpack: Callable[[str], None]) -> None:
        # Models whose queue is known to exist, so that "no responders" means it is away for a moment.
        self.known_models: set[str] = set()
        # For a producer that does not follow the catalog: whether the fleet has a model whose queue is not there.
        self.has_model: Callable[[str], Awaitable[object]] | None = None
        self._in_doubt: dict[str, list[_Unstored]] = {}
        # Called with a model whose queue has failed to store a request, or has not said that it did.
        self.on_doubt: Callable[[str], None] = lambda _: None
        self._bus, self._fail, self._unpack = bus, fail, unpack
        self._acknowledgements = bus.new_inbox() + "."
        self._unstored: dict[str, _Unstored] = {}
        # A step is published once the one before it is stored, or a lost one could be overtaken.
        self._steps: dict[object, deque[Call]] = {}
        self._broken: dict[object, str] = {}
        self._next_retry = Alarm(self._retry)

    async def start(self) -> None:
        await self._bus.subscribe(self._acknowledgements + "*", self._hear_acknowledgement)

    def fail_denied(self, subject: str) -> None:
        """`subject` is in lower case, as the broker's refusal reaches us."""
        for token, unstored in list(self._unstored.items()):
            if (call := unstored.calls[0]).subject.lower() == subject and token == call.token:
                del self._unstored[token]
                why = f"this NATS user may not publish to {call.subject}"
                self.give_up(call, InferenceError(Code.PERMISSION_DENIED, why))

    def clear(self) -> None:
        while self._unstored:
            self._unstored.popitem()[1].count_as_lost()
        self._steps.clear()
        self._next_retry.clear()

    def note_expiry(self, call: Call) -> None:
        if unstored := self._unstored.get(call.packed_in or call.token):
            unstored.expired += (call,)

    def unstored_steps(self) -> list[Call]:
        """Those that have ended are queued all the same, so that each ends its sequence in its turn."""
        return [call for line in self._steps.values() for call in line]

    def reserve(self, step: Call) -> bool:
        """Keeps later steps behind one that waits for a pack. False if it is not its turn, and it has to be sent."""
        if (sequence := step.sequence) in self._steps or sequence in self._broken:
            return False
        self._steps[sequence] = deque((step,))
        return True

    def send(self, call: Call) -> None:
        if call.request.parameters and (sequence := call.sequence):
            if call.request.parameters.get("sequence_start"):
                self._broken.pop(sequence, None)
            elif sequence in self._broken and not call.was_published:
                self._fail(
                    call, invalid(f"sequence lost, because one of its steps was not queued: {self._broken[sequence]}")
                )
                return
            line = self._steps.setdefault(sequence, deque())
            if not line or line[0] is not call:
                line.append(call)
                if len(line) > 1:
                    return
        self._publish(call, time.monotonic())

    def send_pack(self, token: str, calls: list[Call], body: Body) -> bool:
        """False if they have to go one by one."""
        try:
            data, now = pack(body), time.monotonic()
        except _UNENCODABLE:
            return False
        if len(data) > self._bus.max_payload or not self._bus.send(
            calls[0].subject, data, self._acknowledgements + token
        ):
            return False
        self._unstored[token] = _Unstored(calls, now, now + _SILENCE_SECONDS)
        self._next_retry.set(now + _SILENCE_SECONDS)
        return True

    def _publish(self, call: Call, first_sent_at: float, *, is_late: bool = False) -> None:
        assert call.body is not None
        now = time.monotonic()
        if is_late or call.was_published or call.has_ended:
            left = 0 if call.has_ended else call.deadline - now
            call.body["parameters"] = {**call.request.parameters, "timeout": max(1, int(left * 1e6))}
        if call.was_published:
            # A router then makes sure that a sequence's step is not applied twice.
            call.body["again"] = True
        try:
            data = pack(call.body)
        except _UNENCODABLE as error:
            self.give_up(call, invalid(f"the request cannot be encoded: {error}"))
            return
        if len(data) > self._bus.max_payload:
            self.give_up(call, invalid(f"apart from its tensors, a request must fit in {self._bus.max_payload} bytes"))
            return
        is_sent = self._bus.send(call.subject, data, self._acknowledgements + call.token)
        if not is_sent and not call.was_published and now - self._bus.down_since > _RECONNECT_SECONDS:
            self.give_up(call, InferenceError(Code.UNAVAILABLE, "the connection to NATS is down"))
            return
        call.was_published |= is_sent
        retry_at = now + (_SILENCE_SECONDS if is_sent else _RETRY_SECONDS)
        self._unstored[call.token] = _Unstored([call], first_sent_at, retry_at, is_sent)
        self._next_retry.set(retry_at)

    def give_up(self, call: Call, error: InferenceError) -> None:
        """The steps behind it fail too, since they must not apply without it."""
        if call.sequence and error.code in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED):
            self._broken[call.sequence] = error.message
            if len(self._broken) > _MOST_BROKEN:
                del self._broken[next(iter(self._broken))]
        for failed in self._steps.pop(call.sequence, None) or [call]:
            self._fail(failed, error)

    def _hear_acknowledgement(self, message: Message) -> None:
        token = message.subject.rpartition(".")[2]
        if (unstored := self._unstored.pop(token, None)) is None:
            return
        call = unstored.calls[0]
        refusal = (
            None
            if message.data.startswith(b'{"stream"') and b'"error"' not in message.data
            else refusal_in(message, call.model)
        )
        if refusal:
            unstored.count_as_lost()
        if refusal and not isinstance(refusal, _QueueFull):
            self.on_doubt(call.model)
        if refusal is None:
            self.known_models.add(call.model)
            if self._steps:
                self._send_next_steps(unstored)
        elif token != call.token:
            self._unpack(token)
        elif refusal.code is Code.UNAVAILABLE or (refusal.code is Code.NOT_FOUND and call.model in self.known_models):
            self._unstored[token] = unstored
            self._retry_in(_RETRY_SECONDS, unstored)
        elif refusal.code is Code.NOT_FOUND and self.has_model:
            self._unstored[token], unstored.retry_at = unstored, inf
            if call.model not in self._in_doubt:
                spawn(self._retry_if_found(call.model, self.has_model), is_vital=False)
            self._in_doubt.setdefault(call.model, []).append(unstored)
        else:
            self.give_up(call, refusal)

    async def _retry_if_found(self, model: str, has_model: Callable[[str], Awaitable[object]]) -> None:
        """A sleeping model may have no queue, and nobody makes one until a dead leader has been replaced."""
        is_found = False
        with contextlib.suppress(*BROKER_ERRORS):
            is_found = await has_model(model)
        for unstored in self._in_doubt.pop(model):
            # After an outage it has been sent again.
            if self._unstored.get((call := unstored.calls[0]).token) is not unstored:
                continue
            if is_found:
                self._retry_in(_RETRY_SECONDS, unstored)
            else:
                del self._unstored[call.token]
                self.give_up(call, unknown_model(model))

    def note_answer(self, call: Call) -> None:
        """An answer stands for an acknowledgement that was lost."""
        if (self._steps or call.stream_reader) and (stored := self._unstored.pop(call.packed_in or call.token, None)):
            self._send_next_steps(stored)

    def _send_next_steps(self, stored: _Unstored) -> None:
        for call in stored.calls:
            if (line := self._steps.get(sequence := call.sequence)) and line[0] is call:
                line.popleft()
                if line:
                    self._publish(line[0], time.monotonic(), is_late=True)
                else:
                    del self._steps[sequence]

    def _retry_in(self, seconds: float, unstored: _Unstored) -> None:
        unstored.retry_at, unstored.is_in_transit = time.monotonic() + seconds, False
        self._next_retry.set(unstored.retry_at)

    async def _retry_after_ping(self, in_transit: list[_Unstored]) -> None:
        """A connection that is up loses nothing, so copies sent to a stalled broker would all be stored and run."""
        # Without an answer the connection is given up, and the next one sends everything again.
        with contextlib.suppress(*BROKER_ERRORS):
            await self._bus.flush()
        for unstored in in_transit:
            self._retry_in(_AFTER_PING_SECONDS, unstored)

    def _retry(self) -> None:
        now, in_transit = time.monotonic(), list[_Unstored]()
        for token, unstored in [item for item in self._unstored.items() if item[1].retry_at <= now]:
            call = self._unstored.pop(token).calls[0]
            if self._bus.is_connected:
                self.on_doubt(call.model)
            if unstored.is_in_transit and self._bus.is_connected:
                self._unstored[token], unstored.retry_at = unstored, inf
                in_transit.append(unstored)
                continue
            unstored.count_as_lost()
            if token != call.token:
                self._unpack(token)
            elif call.has_ended and not call.sequence:
                continue
            elif now - unstored.first_sent_at > _PATIENCE_SECONDS and self._bus.is_connected:
                why = f"the queue of model '{call.model}' does not answer: {UNACKNOWLEDGED}"
                self.give_up(call, InferenceError(Code.UNAVAILABLE, why))
            else:
                self._publish(call, unstored.first_sent_at, is_late=True)
        if in_transit:
            spawn(self._retry_after_ping(in_transit), is_vital=False)
        earliest = min((unstored.retry_at for unstored in self._unstored.values()), default=inf)
        # Each pass visits them all.
        self._next_retry.set(max(earliest, now + _RETRY_SECONDS / 4))
