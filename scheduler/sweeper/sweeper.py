"""Ends requests that should not go on: expired, cancelled, orphaned, invalid, unservable or too many.

It reads, answers and deletes, and never pulls, so it is not in a request's way. It ends once its queue has been idle.
What it reads also goes to `Sharing`, which reorders a queue that several tenants wait in.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from ...runtime.nats import jetstream
from ...runtime.nats.bus import BROKER_ERRORS, retry
from ...runtime.nats.clock import BrokerClock
from ...runtime.nats.jetstream import Stored
from ...runtime.nats.storage_probe import is_probe
from ...runtime.process import wait_for_event
from ...runtime.queue import queues
from ...runtime.queue.arrivals import Arrivals
from ...runtime.queue.envelope import Envelope, count_invalid, open_envelope, refuse_unopened
from ...runtime.queue.held_requests import ask_workers
from ...runtime.queue.overtaking import first_stored
from ...runtime.queue.queues import QueueState
from ...runtime.role import Role
from ...schemas.config.queue_policy import Limits
from ...schemas.errors import Code, InferenceError, bad_subject, cancelled
from ...schemas.fleet.catalog import ModelSpec, State
from ...schemas.wire.names import Lane, split_subject
from ...schemas.wire.streams import stream_cut
from ...schemas.wire.tenants import MAX_TENANT_BYTES, account_of
from ..policy.cancellations import Cancellations
from .backlog import Backlog, Entry
from .cut_streams import CutStreams
from .ending import Ending
from .gauge import Gauge, lengths_of, stats_of
from .overload import Overload
from .pace import PASS_SECONDS, READ_AGE_SECONDS, at_once
from .queued_callers import QueuedCallers
from .sharing import QUICK_PASS_SECONDS, Sharing
from .skipped import LOOK_SECONDS, Skipped

_READS_PER_PASS = 2000
# For this long after a refusal, requests are read as they come.
_ALERT_SECONDS = 5.0
_IDLE_SECONDS = 5.0
# All the sweepers whose models keep up share this many looks a second, though none waits longer than this.
_LOOKS_PER_SECOND, _LONGEST_REST_SECONDS = 100, 1.0


class Sweeper:
    def __init__(
        self, role: Role, clock: BrokerClock, spec: ModelSpec, cancellations: Cancellations, last: int | None = None
    ) -> None:
        """`last` is the queue's last number when its previous sweeper ended."""
        self._role, self._bus, self._clock, self._spec = role, role.bus, clock, spec
        self._stream, self._cancellations = role.bus.names.stream(spec.name), cancellations
        self._alert_until = 0.0
        # Whether a request has been published since the last look, and the queue's last number at that look.
        self._expects_more, self.last_stored = False, last or 0
        self._has_arrival, self._may_rest_long = asyncio.Event(), False
        self._gauge = Gauge(role, spec, last)
        self._orphans = QueuedCallers(role.bus, spec.config)
        self._sharing = Sharing(role, spec)
        self._start_over()

    def _start_over(self) -> None:
        self._sharing.start_over()
        # How long the oldest request had waited at the last look.
        self._oldest_seconds = 0.0
        self._view = self._role.catalog.view
        self._skipped, self._next_rescue = Skipped(self._bus, self._spec.name), 0.0
        self._cut_streams, self._next_sequence = CutStreams(self._role, self._spec), 1
        self._backlog, self._held = Backlog(), set[int]()
        self._overload = Overload(self._role, self._spec, self._backlog, self._sharing, self._gauge)
        self._ending = Ending(self._role, self._spec, self._backlog, self._sharing, self._orphans)

    def waiting_by_tenant(self) -> Counter[str]:
        """The requests that have been read and not yet seen to start."""
        return self._sharing.waiting_by_tenant()

    def cancel(self, reply: str) -> None:
        now = time.monotonic()
        self._alert_until = max(self._alert_until, now + READ_AGE_SECONDS)
        if (sequence := self._backlog.find(reply)) is not None:
            self._backlog.condemn(sequence, cancelled(), now + PASS_SECONDS)

    def hear_arrival(self, is_live: bool) -> None:
        """A background request waits until its lane is opened, so it is not left for long."""
        self._has_arrival.set()
        self._may_rest_long &= is_live

    async def run(self, arrivals: Arrivals, count_sweepers: Callable[[], int]) -> None:
        """Returns once the queue has been idle for a while. What `arrivals` tells must reach `hear_arrival`."""
        is_news = True
        try:
            await self._orphans.callers.start()
            await self._sharing.start()
            while True:
                if self._has_arrival.is_set():
                    self._expects_more = is_news
                    # With many models that keep up, looks at their empty queues are most of a scheduler's work.
                    share = min(count_sweepers() / _LOOKS_PER_SECOND, _LONGEST_REST_SECONDS) * self._may_rest_long
                    await self._rest(time.monotonic() + max(READ_AGE_SECONDS, share), max(PASS_SECONDS, share / 3))
                self._has_arrival.clear()
                self._may_rest_long = self._spec.name in self._role.catalog.view.running_models
                arrivals.watch(self._spec.name, looks_now=False)
                await retry(self.sweep_until_empty, f"sweep the queue of {self._spec.name}")
                # One that was heard before the last look may have been counted by it.
                is_news = not self._has_arrival.is_set()
                while not await wait_for_event(self._has_arrival, _IDLE_SECONDS):
                    if not self._orphans.callers.awaits_any:
                        return
        finally:
            await self._orphans.callers.stop()
            await self._sharing.stop()
            await self._gauge.stop()

    async def sweep_until_empty(self) -> None:
        while True:
            state = await self._look()
            if not state.messages:
                self._start_over()
                return
            self._backlog.forget_before(state.first)
            self._sharing.forget_before(state.first)
            await self._sharing.open_lanes(state)
            now = time.monotonic()
            self._oldest_seconds = now - self._clock.to_local(state.oldest_stored_at, now)
            self._may_rest_long &= self._oldest_seconds < READ_AGE_SECONDS
            read_at = await self._read_on(state)
            if self._view is not self._role.catalog.view:
                self._view = self._role.catalog.view
                self._condemn_the_unservable()
            if self._cut_streams.is_due(state.last):
                stored_at = {number: entry.stored_at for number, entry in self._backlog.entries.items()}
                for sequence in await self._cut_streams.among(stored_at):
                    self._backlog.condemn(sequence, stream_cut(self._spec.name))
            await self._condemn_the_orphans(state)
            await self._overload.apply_policies(state, self._next_sequence)
            await self._ending.end_what_is_due(state)
            await self._reorder(state)
            await self._rescue_the_skipped(state)
            if read_at > 0:
                await self._rest(read_at)

    async def _look(self) -> QueueState:
        """Also notices a request that was published and not stored, since producers on NATS pass no gateway."""
        expects_more, self._expects_more = self._expects_more, False
        try:
            state = await self._gauge.look(has_read_some=bool(self._backlog.entries))
        except BROKER_ERRORS:
            self._role.storage.doubt(self._spec.name)
            raise
        if expects_more and state.last == self.last_stored:
            self._role.storage.doubt(self._spec.name)
        self.last_stored = state.last
        return state

    async def _rest(self, until: float, step: float = PASS_SECONDS) -> None:
        """For one pass at least, and no longer if there is something to do."""
        await asyncio.sleep(QUICK_PASS_SECONDS if self._sharing.is_moving else PASS_SECONDS)
        while not (self._backlog.to_end or self._is_urgent() or time.monotonic() >= until):
            await asyncio.sleep(step)

    def _is_urgent(self) -> bool:
        """Whether even young requests are worth reading."""
        is_served = self._role.catalog.view.status(self._spec, self._spec.version_for(None)).state is State.READY
        is_contested = self._sharing.wants_young_requests(self._oldest_seconds, READ_AGE_SECONDS)
        return not is_served or is_contested or self._spec.has_queue_policy or time.monotonic() < self._alert_until

    async def _read_on(self, state: QueueState) -> float:
        """Returns when the first unread request will be old enough to read; 0 if it is so now."""
        age, now = 0.0 if self._is_urgent() else READ_AGE_SECONDS, time.monotonic()
        if now < (ripe_at := self._clock.to_local(state.oldest_stored_at, now) + age):
            return ripe_at
        lengths = lengths_of(self._spec, state)
        read = 0
        while read < _READS_PER_PASS:
            # It starts with one, so that few are read in vain for being too young.
            if not (batch := await self._read_next(min(read, at_once(state)), state.last)):
                return now
            now, read = time.monotonic(), read + len(batch)
            for stored in batch:
                stored_at = self._clock.to_local(stored.stored_at, now)
                if now < stored_at + age:
                    return stored_at + age
                stored_at += first_stored(stored.headers, stored.stored_at) - stored.stored_at
                if limits := await self._note(stored, stored_at):
                    left = Limits(limits.total + stored_at - now, limits.in_queue + stored_at - now)
                    if self._overload.refuse_if_hopeless(stored.sequence, left, lengths, state.last - stored.sequence):
                        self._alert_until = time.monotonic() + _ALERT_SECONDS
                self._next_sequence = stored.sequence + 1
        return 0.0

    async def _read_next(self, count: int, last: int) -> list[Stored]:
        """Reads what is stored under the next `count` numbers, or else the next request, however far off."""
        if (first := self._next_sequence) > last:
            return []
        if batch := await jetstream.read_all(self._bus, self._stream, range(first, min(first + count, last + 1))):
            return batch
        stored = await jetstream.read_from(self._bus, self._stream, first)
        return [stored] if stored and stored.sequence <= last else []

    async def _note(self, stored: Stored, stored_at: float) -> Limits | None:
        """Returns its limits if it is a request that can be served."""
        if is_probe(stored.data):
            await jetstream.delete(self._bus, self._stream, stored.sequence)
            return None
        try:
            envelope, body = open_envelope(stored.data, self._bus.settings.reply_prefix, self._bus.settings.limits)
        except InferenceError as error:
            if await jetstream.delete(self._bus, self._stream, stored.sequence):
                refuse_unopened(self._bus, stored.data, error)
                count_invalid(stats_of(self._role, self._spec, Lane()), self._spec.name, error)
            return None
        lane, sequence = split_subject(stored.subject)[1], stored.sequence
        if lane and "pack" in body and body.get("grouped") is True:
            await self._break_up(stored, envelope, lane)
        policy = self._spec.policy_of(lane or Lane())
        limits = policy.limits(body.get("parameters"), self._spec.default_timeout)
        is_grouped = envelope.is_grouped(body)
        entry = Entry(envelope, lane or Lane(), stored.stored_at, stored_at + limits.total, is_grouped)
        entry.size = len(stored.data)
        entry.tenant = account_of(tenant[:MAX_TENANT_BYTES]) if type(tenant := body.get("tenant")) is str else ""
        self._backlog.add(sequence, entry, entry.deadline + PASS_SECONDS)
        if policy.delays:
            limits = Limits(limits.total)
        elif limits.in_queue < limits.total:
            self._backlog.to_start.add(stored_at + limits.in_queue + PASS_SECONDS, sequence)
        if lane is None:
            self._backlog.condemn(sequence, bad_subject(stored.subject))
        elif envelope.reply in self._cancellations:
            self._backlog.condemn(sequence, cancelled(), time.monotonic() + PASS_SECONDS)
        elif error := self._why_unservable(lane):
            self._backlog.condemn(sequence, error, is_unservable=True)
        if entry.error:
            return None
        self._sharing.add(sequence, entry)
        # One that was moved ahead has been admitted already, and one in the background waits until its deadline.
        return None if entry.lane.is_on_demand else limits

    async def _break_up(self, pack: Stored, envelope: Envelope, lane: Lane) -> None:
        """A pack that has to wait would hide its requests from the depth. Any answer makes its producer resend them."""
        consumer = await queues.consumer_of(self._bus, self._spec.name, lane)
        if consumer and pack.sequence > consumer["delivered"]["stream_seq"]:
            envelope.send_failure(self._bus, InferenceError(Code.ABORTED, "send these requests one by one"))
            await jetstream.delete(self._bus, self._stream, pack.sequence)

    async def _reorder(self, state: QueueState) -> None:
        moved = await self._sharing.reorder(state, self._oldest_seconds)
        self._gauge.discount(len(moved))
        for sequence in moved:
            # Its copy is read like any other request.
            self._backlog.entries.pop(sequence, None)

    def _why_unservable(self, lane: Lane) -> InferenceError | None:
        try:
            self._role.catalog.view.resolve(self._spec.name, lane.ordinary)
        except InferenceError as error:
            return error
        return None

    def _condemn_the_unservable(self) -> None:
        errors = {lane: self._why_unservable(lane) for lane in self._spec.open_lanes}
        for sequence, entry in self._backlog.entries.items() if any(errors.values()) else ():
            if error := errors.get(entry.lane.ordinary):
                self._backlog.condemn(sequence, error, is_unservable=True)

    async def _condemn_the_orphans(self, state: QueueState) -> None:
        if not (entries := self._backlog.entries) or not self._orphans.is_due:
            return
        if self._orphans.may_miss_held(len(entries), state.messages):
            held = await ask_workers(self._role, self._spec.name)
            self._held = self._held if held is None else held.running | held.waiting
        for sequence, absence in self._orphans.absent(entries, state.messages, self._held).items():
            if entries[sequence].error is None:
                entries[sequence].absence = absence
                self._backlog.condemn(sequence, absence.error)

    async def _rescue_the_skipped(self, state: QueueState) -> None:
        if not self._backlog.entries or time.monotonic() < self._next_rescue:
            return
        deadlines = [self._backlog.deadlines_up_to(await self._skipped.passed(lane), lane) for lane in state.by_lane]
        for sequence in await self._skipped.clear(deadlines):
            del self._backlog.entries[sequence]
            self._sharing.remove(sequence, has_started=True)
        self._next_rescue = time.monotonic() + LOOK_SECONDS
