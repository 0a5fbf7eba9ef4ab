"""Turns delivered messages into checked records. What cannot run is answered and dropped here.

When nats-server 2.9 offers a handed-back request to a dead instance's pull, it steps back in the queue, and delivers
the newest request once more as if for the first time. So a first attempt can be a double too.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

from nats.aio.msg import Msg

from ...runtime.nats.bus import BROKER_ERRORS, Bus
from ...runtime.nats.clock import BrokerClock
from ...runtime.nats.jetstream import Delivery
from ...runtime.process import spawn
from ...runtime.queue import stream_marks, tickets
from ...runtime.queue.envelope import Envelope, count_invalid, open_envelope, refuse_unopened
from ...runtime.queue.queues import ACK
from ...runtime.telemetry.stats import ARRIVALS, ModelStats
from ...scheduler.policy.cancellations import Cancellations
from ...schemas.config.model_config import is_decoupled
from ...schemas.config.queue_policy import NO_POLICY, QueuePolicy
from ...schemas.errors import Code, InferenceError, cancelled, expired
from ...schemas.fleet.catalog import ModelSpec
from ...schemas.wire.messages import Body, Request, check_envelope, parse_request
from ...schemas.wire.names import Lane
from ...schemas.wire.packs import parse_pack
from ...schemas.wire.streams import stream_cut
from ...schemas.wire.tensor import Buffer
from ..model.loaded import Model
from .pull_consumer import PullConsumer
from .record import Pack, Record
from .responder import Responder
from .sequences.owned import OrderedStep

_HOLDER_PATIENCE_SECONDS = 10.0
# After this a fetch no longer keeps the instance from pulling, so a silent holder holds up nobody else.
_SLOW_FETCH_SECONDS = 0.5
# A first attempt that is younger than this is taken at its word, which spares a stream's start a round trip.
_FRESH_SECONDS = 0.1
_LONGEST_CHAIN = 64
_NOT_PARSED = Request([])
# Most requests have no others.
_BARE_FIELDS = frozenset({"id", "reply", "inputs", "outputs", "grouped", "tenant"})


def _chain_in(body: Body) -> Sequence[str]:
    chain = body.get("chain")
    return [entry for entry in chain[:_LONGEST_CHAIN] if type(entry) is str] if type(chain) is list else ()


class Intake:
    def __init__(
        self,
        bus: Bus,
        spec: ModelSpec,
        model: Model,
        responder: Responder,
        totals: ModelStats,
        on_records: Callable[[list[Record]], None],
        on_change: Callable[[], None],
    ) -> None:
        self.clock = BrokerClock(bus)
        self.cancellations = Cancellations()
        # Requests that were running when an instance died. Each runs alone.
        self.quarantined: set[str] = set()
        # Jobs whose tensors are on their way, and whether each still counts as held.
        self.fetching: dict[Record, bool] = {}
        self._bus, self._spec, self._model, self._responder, self._totals = bus, spec, model, responder, totals
        self._on_records, self._on_change = on_records, on_change
        self._limits, self._born_at = bus.settings.limits, time.monotonic()
        self._is_decoupled = is_decoupled(model.config)
        # Streams, and other requests up to the newest that has come again.
        self._held, self._newest_repeated = WeakValueDictionary[str, Record](), 0

    def receive(self, feed: PullConsumer, message: Msg, delivery: Delivery) -> None:
        try:
            envelope, body = open_envelope(message.data, self._bus.settings.reply_prefix, self._limits)
        except InferenceError as error:
            refuse_unopened(self._bus, message.data, error)
            self._bus.send(message.reply, ACK)
            count_invalid(self._totals, self._spec.name, error)
            return
        record = self._new_job(envelope, body, message.reply, delivery, feed.heard_at, feed.priority, feed.policy)
        if delivery.attempt > 1:
            self._newest_repeated = max(self._newest_repeated, delivery.stored_ns)
        if self._is_decoupled or delivery.stored_ns <= self._newest_repeated:
            twin = self._held.get(delivery.identity)
            if twin and not twin.is_ended and twin.epoch == record.epoch:
                return
            self._held[delivery.identity] = record
        if feed.policy.delays:
            record.delayed = (feed.lane._replace(is_late=True), body)
        if record.is_grouped and "pack" in body:
            self._unpack(record, body, delivery)
        else:
            self._admit(record, body, delivery, feed.heard_at, feed.lane)

    def receive_step(self, step: OrderedStep, data: bytes, ack_subject: str, delivery: Delivery, now: float) -> None:
        """Its router has checked its envelope."""
        envelope, body = open_envelope(data, "")
        record = self._new_job(envelope, body, ack_subject, delivery, now, 0, NO_POLICY)
        record.step = step
        self._admit(record, body, delivery, now, None)

    def _new_job(
        self,
        envelope: Envelope,
        body: Body,
        ack_subject: str,
        delivery: Delivery,
        now: float,
        priority: float,
        policy: QueuePolicy,
    ) -> Record:
        stored_at = self.clock.to_local(delivery.stored_ns / 1e9, now)
        total, in_queue = policy.limits(body.get("parameters"), self._spec.default_timeout)
        deadline = stored_at + total
        is_grouped = envelope.is_grouped(body)
        return Record(
            envelope,
            ack_subject,
            self._bus.epoch,
            priority,
            stored_at,
            deadline,
            is_grouped,
            _NOT_PARSED,
            start_by=stored_at + in_queue,
        )

    def _admit(self, record: Record, body: Body, delivery: Delivery, now: float, lane: Lane | None) -> None:
        if self.quarantined and delivery.identity in self.quarantined:
            record.key, record.is_quarantined = delivery.identity, True
        if self._responder.traces:
            self._responder.traces.begin(record, body)
        is_bare = body.keys() <= _BARE_FIELDS
        if not is_bare and ("chain" in body or "step_priority" in body):
            record.chain, priority = _chain_in(body), body.get("step_priority")
            record.step_priority = priority if type(priority) is int and priority > 0 else 0
        try:
            if record.deadline <= now:
                raise expired()
            if record.envelope.reply in self.cancellations:
                raise cancelled()
            if lane is not None and not is_bare:
                check_envelope(body, self._spec.name, lane)
            if (
                self._is_decoupled
                and not record.step
                and (delivery.attempt > 1 or now - record.stored_at > _FRESH_SECONDS)
            ):
                self.fetching[record] = True
                spawn(self._open_unless_begun(record, body, delivery))
            elif is_bare:
                self._accept(record, body, None)
            else:
                self._open(record, body)
        except InferenceError as error:
            self._refuse(record, error)

    def _open(self, record: Record, body: Body) -> None:
        if body.get("ticket") is None:
            self._accept(record, body, None)
        else:
            self._redeem(record, body)

    async def _open_unless_begun(self, record: Record, body: Body, delivery: Delivery) -> None:
        try:
            has_streamed = bool(
                await stream_marks.find(self._bus, self._spec.name, delivery.sequence, delivery.stored_ns / 1e9)
            )
        except BROKER_ERRORS:
            has_streamed = delivery.attempt > 1
        del self.fetching[record]
        try:
            if has_streamed and delivery.attempt == 1:
                # Its instance may be alive. If not, it comes again.
                record.is_ended = True
            elif not record.is_ended:
                if has_streamed:
                    raise stream_cut(self._spec.name)
                self._open(record, body)
        except InferenceError as error:
            self._refuse(record, error)
        self._on_change()

    def _unpack(self, whole: Record, body: Body, delivery: Delivery) -> None:
        """The body is one of the pack's requests, and the others differ only in reply, id and data."""
        try:
            first = parse_request(body, None, self._limits)
            fit = self._model.signature.check(first)
            self._model.prepare(first)
            members = parse_pack(body["pack"], first)
        except InferenceError:
            members = fit = None
        # One that comes again may have killed an instance, and the culprit has to be found. One that is older than
        # this instance may be such a double, and have members whose cancels it never heard.
        if not members or not fit or delivery.attempt > 1 or whole.stored_at < self._born_at:
            whole.pack = Pack(1)
            self._responder.hand_back(whole)
            return
        inbox, pack = whole.envelope.reply.rpartition(".")[0] + ".", Pack(len(members))
        shared = (whole.ack_subject, whole.epoch, whole.priority, whole.stored_at, whole.deadline, True)
        records = [
            Record(Envelope(inbox + token, request.id, False), *shared, request, fit.rows, fit.key, pack)
            for token, request in members
        ]
        # The queue has counted it as one.
        self._totals.row[ARRIVALS] += len(records) - 1
        if chain := _chain_in(body):
            for record in records:
                record.chain = chain
        if self.cancellations:
            for record in records:
                if record.envelope.reply in self.cancellations:
                    self._responder.fail(record, cancelled())
            records = [record for record in records if not record.is_ended]
        if records:
            self._on_records(records)

    def _redeem(self, record: Record, body: Body) -> None:
        ticket = tickets.check_ticket(self._bus, body["ticket"], self._bus.settings.max_request_bytes)
        if (attached := tickets.map_ticket(self._bus, ticket)) is not None:
            self._accept(record, body, attached)
        else:
            self.fetching[record] = True
            spawn(self._fetch(record, body, ticket))

    async def _fetch(self, record: Record, body: Body, ticket: Body) -> None:
        fetch = spawn(tickets.fetch_ticket(self._bus, ticket, _HOLDER_PATIENCE_SECONDS), is_vital=False)
        try:
            await asyncio.wait([fetch], timeout=_SLOW_FETCH_SECONDS)
            self.fetching[record] = False
            self._on_change()
            attached = await fetch
            if not record.is_ended:
                self._accept(record, body, attached)
        except InferenceError as error:
            if not record.is_ended:
                # A caller whose deadline has passed has let go of its ticket.
                self._refuse(record, expired() if record.deadline <= time.monotonic() else error)
        finally:
            del self.fetching[record]
            self._on_change()

    def _accept(self, record: Record, body: Body, attached: Buffer | None) -> None:
        record.request = parse_request(body, attached, self._limits)
        if self._responder.traces:
            record.request.trace = self._responder.traces.fields_of(record)
        fit = self._model.signature.check(record.request)
        record.rows, record.key = fit.rows, record.key or fit.key
        if record.request.tenant and not record.step and "sequence_id" in record.request.parameters:
            # The model may pass the id on in a nested call, and its batch then has to show whose id that is.
            record.key = (record.key, record.request.tenant)
        self._model.prepare(record.request)
        self._on_records([record])

    def _refuse(self, record: Record, error: InferenceError) -> None:
        if error.code in (Code.INVALID_ARGUMENT, Code.UNIMPLEMENTED):
            count_invalid(self._totals, self._spec.name, error, record.envelope.id)
        self._responder.fail(record, error)
