"""Ends queued requests that no instance will: expired, cancelled, invalid, or for something that cannot be served.

It reads, answers and deletes, and never pulls, so it is not in a request's way. While a queue is empty it does
nothing: a subscription that fires once tells it of the next arrival.
"""

import asyncio
import heapq
import time
from dataclasses import dataclass

from ..runtime import jetstream
from ..runtime.bus import retry
from ..runtime.clock import BrokerClock
from ..runtime.envelope import Envelope, count_rubbish, open_envelope
from ..runtime.jetstream import Stored
from ..runtime.role import Role
from ..runtime.stats import ModelStats
from ..schemas.catalog import State
from ..schemas.errors import Code, InferenceError, cancelled, expired, invalid, quoted
from ..schemas.messages import DEFAULT_TIMEOUT_SECONDS, timeout_of
from ..schemas.names import Lane, split_subject
from .cancellations import Cancellations

# An instance that holds a request ends it itself. Staying this far behind spares its caller a second answer.
_PASS_SECONDS = 0.05
# Most requests of a served model are gone by this age, and reading those too would double the broker's work.
_READ_AGE_SECONDS = 0.2
_READS_PER_PASS = 200


@dataclass(slots=True)
class _Entry:
    envelope: Envelope
    lane: Lane
    # The broker's time, which tells this message from one with the same number in a recreated stream.
    stored_at: float
    error: InferenceError | None = None


class Sweeper:
    def __init__(self, role: Role, clock: BrokerClock, model: str) -> None:
        self._role, self._bus, self._clock, self._model = role, role.bus, clock, model
        self._stream = role.bus.names.stream(model)
        self._cancellations = Cancellations()
        self._cancelled_at = 0.0
        self._arrival = asyncio.Event()
        self._listening: set[str] = set()
        self._start_over()

    def _start_over(self) -> None:
        self._epoch, self._view = self._bus.epoch, self._role.catalog.view
        self._next_sequence = 1
        self._entries: dict[int, _Entry] = {}
        self._by_reply: dict[str, int] = {}
        self._due: list[tuple[float, int]] = []

    def wake(self) -> None:
        self._arrival.set()

    def cancel(self, reply: str) -> None:
        self._cancelled_at = now = time.monotonic()
        self._cancellations.add(reply, now)
        if (sequence := self._by_reply.get(reply)) in self._entries:
            self._condemn(sequence, cancelled(), now + _PASS_SECONDS)

    async def run(self) -> None:
        while True:
            await retry(self.sweep_until_empty, f"sweep the queue of {self._model}")
            self._arrival.clear()
            await retry(self._listen, f"watch the queue of {self._model}")
            await self._arrival.wait()

    async def _listen(self) -> None:
        subject = self._bus.names.infer(self._model)
        for pattern in {subject, f"{subject}.>"} - self._listening:

            def ring(_: object, pattern: str = pattern) -> None:
                self._listening.discard(pattern)
                self._arrival.set()

            self._listening.add(pattern)
            await self._bus.subscribe(pattern, ring, once=True)
        # Something may have come between the last pass and the subscription.
        if await jetstream.read_from(self._bus, self._stream, 1):
            self._arrival.set()

    async def sweep_until_empty(self) -> None:
        read_at = 0.0
        while True:
            await asyncio.sleep(_PASS_SECONDS)
            if not self._due and not self._is_urgent() and time.monotonic() < read_at:
                continue
            if self._epoch != self._bus.epoch:
                self._start_over()
            oldest = await jetstream.read_from(self._bus, self._stream, 1)
            if oldest is None:
                self._start_over()
                return
            self._forget_before(oldest.sequence)
            read_at = await self._read_on(oldest)
            if self._view is not self._role.catalog.view:
                self._view = self._role.catalog.view
                for sequence in self._entries:
                    self._condemn_if_unservable(sequence)
            await self._end_what_is_due()

    def _is_urgent(self) -> bool:
        """Whether even young requests are worth reading."""
        view = self._role.catalog.view
        spec = (view.specs or {}).get(self._model)
        is_served = spec and view.status(spec, spec.version_for(None)).state is State.READY
        return not is_served or time.monotonic() - self._cancelled_at < _READ_AGE_SECONDS

    def _forget_before(self, sequence: int) -> None:
        if self._entries and next(iter(self._entries)) < sequence:
            self._entries = {number: entry for number, entry in self._entries.items() if number >= sequence}
            if len(self._due) > 2 * len(self._entries):
                self._by_reply = {entry.envelope.reply: number for number, entry in self._entries.items()}
                self._due = sorted(item for item in self._due if item[1] in self._entries)

    async def _read_on(self, oldest: Stored) -> float:
        """Returns when the first unread request will be old enough to read."""
        age = 0.0 if self._is_urgent() else _READ_AGE_SECONDS
        for _ in range(_READS_PER_PASS):
            if oldest.sequence >= self._next_sequence:
                stored = oldest
            elif (stored := await jetstream.read_from(self._bus, self._stream, self._next_sequence)) is None:
                break
            now = time.monotonic()
            stored_at = self._clock.to_local(stored.stored_at, now)
            if now < stored_at + age:
                return stored_at + age
            await self._note(stored, stored_at)
            self._next_sequence = stored.sequence + 1
        return 0.0

    async def _note(self, stored: Stored, stored_at: float) -> None:
        try:
            envelope, body = open_envelope(stored.data, self._bus.settings.reply_prefix)
        except InferenceError as error:
            if await jetstream.delete(self._bus, self._stream, stored.sequence):
                count_rubbish(self._stats(Lane()), self._model, error)
            return
        lane, sequence = split_subject(stored.subject)[1], stored.sequence
        if lane and "pack" in body and body.get("grouped") is True:
            await self._break_up(stored, envelope, lane)
        spec = (self._role.catalog.view.specs or {}).get(self._model)
        timeout = timeout_of(body.get("parameters"), spec.default_timeout if spec else DEFAULT_TIMEOUT_SECONDS)
        self._entries[sequence] = _Entry(envelope, lane or Lane(), stored.stored_at)
        self._by_reply[envelope.reply] = sequence
        heapq.heappush(self._due, (stored_at + timeout + _PASS_SECONDS, sequence))
        if lane is None:
            self._condemn(sequence, invalid(f"subject {quoted(stored.subject)} must end in <model>[.v<N>][.p<N>]"))
        elif envelope.reply in self._cancellations:
            self._condemn(sequence, cancelled(), time.monotonic() + _PASS_SECONDS)
        else:
            self._condemn_if_unservable(sequence)

    async def _break_up(self, pack: Stored, envelope: Envelope, lane: Lane) -> None:
        """A pack that has to wait would hide its requests from the depth. Any answer makes its producer resend them."""
        consumer = await jetstream.find(self._bus, f"CONSUMER.INFO.{self._stream}.{lane.consumer}")
        if consumer and pack.sequence > consumer["delivered"]["stream_seq"]:
            envelope.send_failure(self._bus, InferenceError(Code.ABORTED, "send these requests one by one"))
            await jetstream.delete(self._bus, self._stream, pack.sequence)

    def _condemn_if_unservable(self, sequence: int) -> None:
        view = self._role.catalog.view
        try:
            if view.specs is not None:
                view.resolve(self._model, self._entries[sequence].lane)
        except InferenceError as error:
            self._condemn(sequence, error)

    def _condemn(self, sequence: int, error: InferenceError, when: float = 0.0) -> None:
        if self._entries[sequence].error is None:
            self._entries[sequence].error = error
            heapq.heappush(self._due, (when, sequence))

    async def _end_what_is_due(self) -> None:
        while self._due and self._due[0][0] <= time.monotonic():
            item = heapq.heappop(self._due)
            try:
                if entry := self._entries.get(item[1]):
                    await self._end(item[1], entry)
                    self._entries.pop(item[1], None)
            except BaseException:
                heapq.heappush(self._due, item)
                raise

    async def _end(self, sequence: int, entry: _Entry) -> None:
        stored = await jetstream.read(self._bus, self._stream, seq=sequence)
        if stored is None or stored.stored_at != entry.stored_at:
            return
        # Answer first: a crash in between repeats an answer, where the other order would lose it.
        error = entry.error or expired()
        entry.envelope.send_failure(self._bus, error)
        if await jetstream.delete(self._bus, self._stream, sequence):
            self._stats(entry.lane).count_failure(error.code)
            if error.code in (Code.INVALID_ARGUMENT, Code.NOT_FOUND):
                count_rubbish(self._stats(entry.lane), self._model, error, entry.envelope.id)

    def _stats(self, lane: Lane) -> ModelStats:
        spec = (self._role.catalog.view.specs or {}).get(self._model)
        if spec is None or not spec.versions:
            return ModelStats()
        return self._role.stats[self._model, lane.version if lane.version in spec.versions else spec.versions[-1]]
