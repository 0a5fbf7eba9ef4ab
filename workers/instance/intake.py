"""The first stage: turns delivered messages into checked requests in the table. What cannot run is answered here.

When nats-server 2.9 offers a handed-back request to a dead instance's pull, it steps back in the queue, and delivers
the newest request once more as if for the first time. So a first attempt can be a double too.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Hashable
from math import inf

from ...runtime.nats.bus import BROKER_ERRORS, retry
from ...runtime.nats.clock import BrokerClock
from ...runtime.nats.jetstream import Delivery
from ...runtime.nats.wire import Message, handle_each
from ...runtime.process import spawn
from ...runtime.queue import stream_marks
from ...runtime.queue.envelope import Envelope, count_invalid, open_request, refuse_unopened
from ...runtime.queue.fetching import TicketFetcher
from ...runtime.queue.overtaking import first_stored
from ...runtime.queue.queues import ACK
from ...runtime.queue.tickets import check_ticket, map_ticket
from ...scheduler.policy.cancellations import Cancellations
from ...schemas.config.model_config import is_decoupled
from ...schemas.config.queue_policy import QueuePolicy
from ...schemas.config.signature import Fit
from ...schemas.errors import Code, InferenceError, cancelled, expired
from ...schemas.wire.messages import Body, Request
from ...schemas.wire.names import is_reply_subject
from ...schemas.wire.requests import QueuedRequest, decode_msgpack, decode_plain, request_of
from ...schemas.wire.streams import stream_cut
from ...schemas.wire.tenants import MAX_TENANT_BYTES
from ...schemas.wire.tensor import Buffer, Tensor
from .loop import Loop, Stage
from .pull_consumer import Delivered, PullConsumer
from .record import Record
from .table import Ending
from .unpacking import Unpacking

_HOLDER_PATIENCE_SECONDS = 10.0
# After this a fetch no longer keeps the instance from pulling, so a silent holder holds up nobody else.
_SLOW_FETCH_SECONDS = 0.5
# A first attempt that is younger than this is taken at its word, which spares a stream's start a round trip.
_FRESH_SECONDS = 0.1
# NATS's clients try to reconnect every 2 s by default, and an answer that is sent before its producer is back is lost.
_PRODUCERS_RECONNECT_SECONDS = 2.5
_LONGEST_CHAIN = 64
_REMEMBERED_FORMS = 1024


class Intake:
    def __init__(self, loop: Loop, next_stage: Stage) -> None:
        self.next_stage, self.cancellations = next_stage, Cancellations()
        self._loop, self._table, self._bus, self._model = loop, loop.table, loop.bus, loop.model
        self._spec, self._totals, self._traces = loop.launch.spec, loop.ledger.stats, loop.replies.traces
        self._clock, self._fetcher, self._limits = (
            BrokerClock(loop.bus),
            TicketFetcher(loop.bus),
            loop.bus.settings.limits,
        )
        self._is_decoupled, self._unpacking = is_decoupled(loop.model.config), Unpacking(loop)
        # Streams and traces need more than a plain request's way does, and the strings of each request are counted.
        has_strings = any(tensor["data_type"] == "TYPE_STRING" for tensor in loop.model.config["input"])
        self._takes_plain = not (self._is_decoupled or self._traces or has_strings)
        # By delivery: streams, and other requests up to the newest that has come again.
        self._held: dict[str, Record] = {}
        self._newest_repeated = 0
        self._fetches: dict[Record, asyncio.Task[None]] = {}
        # By tenant and tensors: how a plain request has fitted, once all its checks were passed.
        self._checked: dict[Hashable, Fit] = {}
        self._reconnected_at = -inf
        loop.bus.on_reconnect.append(self._note_reconnection)
        loop.table.on_finish.append(self._forget)
        loop.on_start.append(lambda: retry(self._clock.measure, "read the broker's clock"))

    def _note_reconnection(self) -> None:
        self._reconnected_at = time.monotonic()

    def _forget(self, records: list[Record], *_: object) -> None:
        for record in records if self._held or self._fetches else ():
            if record.ack_subject and self._held.get(identity := Delivery.parse(record.ack_subject).identity) is record:
                del self._held[identity]
            if fetch := self._fetches.pop(record, None):
                fetch.cancel()

    def receive(self, consumer: PullConsumer, delivered: list[Delivered]) -> None:
        is_settled = consumer.heard_at > self._reconnected_at + _PRODUCERS_RECONNECT_SECONDS
        if self._takes_plain and consumer.is_plain and is_settled:
            delivered = self._receive_plain(consumer, delivered)
        if delivered:
            handle_each(lambda pair: self._receive_any(consumer, *pair), delivered)

    def _receive_plain(self, consumer: PullConsumer, delivered: list[Delivered]) -> list[Delivered]:
        """Takes the requests that use no feature, and returns the others. Each form is checked once."""
        others, by_fit, now = [], defaultdict(list), consumer.heard_at
        limits, prefix, epoch = self._limits, self._bus.settings.reply_prefix, self._bus.epoch
        quarantined, timeout = self._loop.briefing.quarantined, self._spec.default_timeout
        for pair in delivered:
            message, delivery = pair
            if delivery.attempt > 1:
                self._newest_repeated = max(self._newest_repeated, delivery.stored_ns)
            is_quarantined = quarantined and delivery.identity in quarantined
            is_usual = delivery.stored_ns > self._newest_repeated and not is_quarantined
            plain = is_usual and decode_plain(message.data, limits)
            if not plain or not is_reply_subject(plain.reply, prefix):
                others.append(pair)
                continue
            form: list[Hashable] = [plain.tenant]
            inputs = []
            for t in plain.inputs:
                form += t.name, t.datatype, t.shape, len(t.data)
                inputs.append(Tensor(t.name, t.datatype, t.shape, t.data))
            if (fit := self._checked.get(key := tuple(form)) or self._check_form(key, message.data)) is None:
                others.append(pair)
                continue
            request = Request(inputs, plain.id)
            request.tenant, stored_at = plain.tenant, self._clock.to_local(delivery.stored_ns / 1e9, now)
            self._model.prepare(request)
            envelope = Envelope(plain.reply, plain.id, False)
            record = Record(envelope, request, message.reply, epoch, consumer.priority, stored_at, stored_at + timeout)
            record.is_grouped, record.rows, record.key = plain.grouped, fit.rows, fit.key
            by_fit[fit].append(record)
        for records in by_fit.values():
            self._take_checked(records)
        return others

    def _check_form(self, form: Hashable, data: bytes) -> Fit | None:
        """None where the request is at fault."""
        try:
            queued = decode_msgpack(data, self._limits)
            fit = self._model.signature.check(request_of(queued, None, self._limits, queued.tenant))
        except InferenceError:
            return None
        if len(self._checked) >= _REMEMBERED_FORMS:
            self._checked.clear()
        self._checked[form] = fit
        return fit

    def _take_checked(self, records: list[Record]) -> None:
        self._table.add(records)
        if self.cancellations:
            self._loop.replies.fail([r for r in records if r.envelope.reply in self.cancellations], cancelled())
            records = [record for record in records if not record.is_ended]
        if records:
            self.next_stage(records)

    def _receive_any(self, consumer: PullConsumer, message: Message, delivery: Delivery) -> None:
        try:
            envelope, queued, fault = open_request(message.data, self._bus.settings.reply_prefix, self._limits)
        except InferenceError as error:
            refuse_unopened(self._bus, message.data, error)
            self._bus.send(message.reply, ACK)
            count_invalid(self._totals, self._spec.name, error)
            return
        now, policy = consumer.heard_at, consumer.policy
        stored_at = delivery.stored_ns / 1e9
        if consumer.lane.is_ahead:
            stored_at = first_stored(message.headers, stored_at)
        record = self._new_record(envelope, queued, message.reply, stored_at, now, consumer.priority, policy)
        if delivery.attempt > 1:
            self._newest_repeated = max(self._newest_repeated, delivery.stored_ns)
        if self._is_decoupled or delivery.stored_ns <= self._newest_repeated:
            if (twin := self._held.get(delivery.identity)) and twin.epoch == record.epoch:
                return
            self._held[delivery.identity] = record
        if policy.delays:
            record.delayed = (consumer.lane.ordinary._replace(is_late=True), message.data)
        fault = fault or queued.disagreement(self._spec.name, consumer.lane)
        if fault or queued.pack is None or not record.is_grouped:
            self._admit(record, queued, delivery, now, fault)
            return
        self._held.pop(delivery.identity, None)
        if queued.ticket:
            for member, its_request in self._unpacking.tickets_in(record, queued, delivery):
                self._admit(member, its_request, delivery, now, None)
        elif members := self._unpacking.requests_in(record, queued, delivery):
            self._take_checked(members)

    def _note_quarantine(self, record: Record, delivery: Delivery) -> None:
        if (quarantined := self._loop.briefing.quarantined) and delivery.identity in quarantined:
            record.key, record.is_quarantined = delivery.identity, True

    def _new_record(
        self,
        envelope: Envelope,
        queued: QueuedRequest,
        ack_subject: str,
        brokers_stored_at: float,
        now: float,
        priority: float,
        policy: QueuePolicy,
    ) -> Record:
        stored_at = self._clock.to_local(brokers_stored_at, now)
        limits = policy.limits(queued.parameters, self._spec.default_timeout)
        record = Record(
            envelope,
            Request([]),
            ack_subject,
            self._bus.epoch,
            priority,
            stored_at,
            stored_at + limits.total,
            queued.grouped is True and not envelope.is_json,
            stored_at + limits.in_queue,
        )
        if type(tenant := queued.tenant) is str and len(tenant) <= MAX_TENANT_BYTES:
            # One that is refused before it is opened still counts as its tenant's.
            record.request.tenant = tenant
        if queued.chain or queued.step_priority or queued.max_priority:
            record.max_priority = queued.max_priority or 0
            record.chain, record.step_priority = (queued.chain or ())[:_LONGEST_CHAIN], queued.step_priority or 0
        return record

    def _admit(
        self, record: Record, queued: QueuedRequest, delivery: Delivery, now: float, fault: InferenceError | None
    ) -> None:
        self._table.add([record])
        self._note_quarantine(record, delivery)
        if self._traces:
            self._traces.begin(record, {"traceparent": queued.traceparent, "tracestate": queued.tracestate})
        if record.deadline <= now:
            self._refuse(record, expired())
        elif self.cancellations and record.envelope.reply in self.cancellations:
            self._refuse(record, cancelled())
        elif fault:
            self._refuse(record, fault)
        elif record.step:
            self._open(record, queued)
        elif pause := self._wait_for_producer(record, now):
            spawn(self._open_later(record, queued, delivery, pause))
        elif self._is_decoupled and (delivery.attempt > 1 or now - record.stored_at > _FRESH_SECONDS):
            spawn(self._open_unless_streamed(record, queued, delivery))
        else:
            self._open(record, queued)

    def _wait_for_producer(self, record: Record, now: float) -> float:
        """For how long a request from before an outage is kept. Our own producers send theirs again instead."""
        if record.is_grouped or record.stored_at > self._reconnected_at:
            return 0.0
        latest = (now + min(record.deadline, record.start_by)) / 2
        return max(0.0, min(self._reconnected_at + _PRODUCERS_RECONNECT_SECONDS, latest) - now)

    async def _open_later(self, record: Record, queued: QueuedRequest, delivery: Delivery, pause: float) -> None:
        await asyncio.sleep(pause)
        if self._is_decoupled:
            await self._open_unless_streamed(record, queued, delivery)
        elif not record.is_ended:
            self._open(record, queued)
            self._loop.wake()

    async def _open_unless_streamed(self, record: Record, queued: QueuedRequest, delivery: Delivery) -> None:
        try:
            mark = await stream_marks.find(self._bus, self._spec.name, delivery.sequence, delivery.stored_ns / 1e9)
        except BROKER_ERRORS:
            mark = delivery.attempt > 1
        if mark and delivery.attempt == 1:
            # Its instance may be alive. If not, it comes again.
            self._table.finish([record], Ending.HANDED_OVER)
        elif mark:
            self._refuse(record, stream_cut(self._spec.name))
        elif not record.is_ended:
            self._open(record, queued)
        self._loop.wake()

    def _open(self, record: Record, queued: QueuedRequest) -> None:
        attached = None
        if queued.ticket is not None:
            try:
                ticket = check_ticket(self._bus, queued.ticket, self._bus.settings.max_request_bytes)
            except InferenceError as error:
                return self._refuse(record, error)
            if (attached := map_ticket(self._bus, ticket)) is None:
                self._fetches[record] = spawn(self._fetch(record, queued, ticket))
                return None
        return self._accept(record, queued, attached)

    async def _fetch(self, record: Record, queued: QueuedRequest, ticket: Body) -> None:
        def note_slow() -> None:
            record.is_slow = True
            self._loop.wake()

        timer = asyncio.get_running_loop().call_later(_SLOW_FETCH_SECONDS, note_slow)
        try:
            attached = await self._fetcher.fetch(ticket, lambda silence: silence > _HOLDER_PATIENCE_SECONDS)
        except InferenceError as error:
            # A caller whose deadline has passed has let go of its ticket.
            self._refuse(record, expired() if record.deadline <= time.monotonic() else error)
        else:
            del self._fetches[record]
            record.is_slow = False
            self._accept(record, queued, attached)
            self._loop.wake()
        finally:
            timer.cancel()

    def _accept(self, record: Record, queued: QueuedRequest, attached: Buffer | None) -> None:
        try:
            request = record.request = request_of(queued, attached, self._limits, queued.tenant)
            fit = self._model.signature.check(request)
        except InferenceError as error:
            self._refuse(record, error)
            return
        if self._traces:
            request.trace = self._traces.fields_of(record)
        record.rows, record.key = fit.rows, record.key or fit.key
        if request.tenant and not record.step and "sequence_id" in request.parameters:
            # The model may pass the id on in a nested call, and its batch then has to show whose id that is.
            record.key = (record.key, request.tenant)
        self._model.prepare(request)
        self.next_stage([record])

    def _refuse(self, record: Record, error: InferenceError) -> None:
        if error.code in (Code.INVALID_ARGUMENT, Code.UNIMPLEMENTED):
            count_invalid(self._totals, self._spec.name, error, record.envelope.id)
        self._loop.replies.fail([record], error)
