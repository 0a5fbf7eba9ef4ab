"""Sends requests' answers and failures, counts them, and acknowledges each request once it has ended."""

import time
from collections.abc import Callable, Iterable
from functools import partial

from ...runtime.logs import log, shown_levels
from ...runtime.queue.answers import send_answer
from ...runtime.queue.queues import ACK, HAND_BACK
from ...runtime.queue.tickets import INLINE_LIMIT, TicketHolder, total_bytes
from ...runtime.telemetry import stats
from ...runtime.telemetry.stats import ModelStats
from ...runtime.telemetry.tracing import open_tracer
from ...schemas.errors import Code, InferenceError, cancelled
from ...schemas.wire.answers import PACKABLE, GroupMember, encode_group, encode_plain
from ...schemas.wire.messages import Body, pack
from ..model.loaded import Model
from ..model.outcomes import Execution, Result
from .meter import Meter
from .monitoring.slow_requests import SlowRequestSampler
from .monitoring.traces import RequestTraces
from .record import ANSWERING, ENDED, Record, by_lane, by_tenant
from .table import Ending, RequestTable

_ACKNOWLEDGE_SECONDS, _BACK_TO_BACK_SECONDS = 0.01, 0.003
_UNPACK = pack({"unpack": True})


class Replies:
    def __init__(self, model: Model, totals: ModelStats, table: RequestTable) -> None:
        self._checks_requests = model.backend.checks_requests
        host = model.host
        self.totals, self.tickets = totals, TicketHolder(host.bus)
        self.sampler = SlowRequestSampler(host, totals, lambda: host.open_records())
        self.meter = Meter(model, table)
        # Told of each result that the model gives, while its tensors are still valid.
        self.on_result: Callable[[Record, Result], None] | None = None
        self._bus, self._table, self._instance = host.bus, table, host.launch.name
        self._model_name, self._version = host.launch.spec.name, str(host.launch.version)
        self._ticket_ids: dict[Record, str] = {}
        # The request that left the table empty, and when it is acknowledged at the latest.
        self.unacknowledged: Record | None = None
        self.acknowledge_at = self._idle_since = 0.0
        table.on_finish.append(self._acknowledge)
        tracer = open_tracer(host.bus.settings, "instance")
        self.traces = RequestTraces(tracer, host.launch, table) if tracer else None
        # A queue policy counts messages, and a trace begins with one.
        self._packable: Body = {} if tracer or host.launch.spec.has_queue_policy else {PACKABLE: True}

    def served_by(self, records: list[Record], execution: Execution) -> Body:
        return {
            "instance": self._instance,
            "batch_size": execution.batch_rows or sum([record.rows for record in records]),
            "compute_input_us": int((execution.gathered - execution.started) * 1e6),
            "compute_infer_us": int((execution.ran - execution.gathered) * 1e6),
            "compute_output_us": int((execution.scattered - execution.ran) * 1e6),
        }

    def answer(self, records: list[Record], execution: Execution) -> None:
        """Answers a batch. One of our own producers gets all of its small answers in one message."""
        started, served = execution.started, self.served_by(records, execution)
        if self.traces:
            self.traces.note_batch(records, execution, served["batch_size"])
        groups: dict[str, tuple[list[Record], list[GroupMember]]] = {}
        messages: list[tuple[str, bytes]] = []
        sent: list[Record] = []
        alone: list[tuple[Record, Result]] = []
        on_result, most_bytes, timings = self.on_result, self._bus.max_payload, {"queue_us": 0, **served}
        for record, outcome in zip(records, execution.outcomes, strict=True):
            if record.state is ENDED:
                continue
            queue_us, envelope = int((started - record.stored_at) * 1e6), record.envelope
            if isinstance(outcome, InferenceError):
                self._send_failure([record], outcome, {"queue_us": queue_us, **served}, from_model=True)
                continue
            if on_result:
                on_result(record, outcome)
            if outcome.parameters or outcome.marks or envelope.is_json or total_bytes(outcome.outputs) > INLINE_LIMIT:
                alone.append((record, outcome))
            elif record.is_grouped:
                inbox, _, token = envelope.reply.rpartition(".")
                own, members = groups.get(inbox) or groups.setdefault(inbox, ([], []))
                own.append(record)
                members.append((token, queue_us, outcome.outputs))
            else:
                timings["queue_us"] = queue_us
                data = encode_plain(envelope.id, self._model_name, self._version, timings, outcome.outputs)
                if len(data) > most_bytes:
                    alone.append((record, outcome))
                    continue
                messages.append((envelope.reply, data))
                sent.append(record)
        for own, members in groups.values():
            if len(data := encode_group(members, self._version, served | self._packable)) > most_bytes:
                alone += [(record, Result(outputs)) for record, (_, _, outputs) in zip(own, members, strict=True)]
                continue
            # Any of the replies reaches the producer, and each has been checked.
            messages.append((own[0].envelope.reply, data))
            sent += own
        self._bus.send_all(messages)
        self._table.finish(sent, Ending.ANSWERED)
        for record, result in alone:
            if self.send_alone(record, result, {"queue_us": int((started - record.stored_at) * 1e6), **served}):
                sent.append(record)
        self._count(sent, execution, served)

    def _count(self, successes: list[Record], execution: Execution, served: Body) -> None:
        totals = self.totals
        stages = served["compute_input_us"], served["compute_infer_us"], served["compute_output_us"]
        if not execution.batch_rows:
            totals.count_batch(served["batch_size"], *stages)
        if not successes:
            return
        # Until now, since a step's answer waits for Redis after its batch has ended.
        count, started, now = len(successes), execution.started, time.monotonic()
        for is_background, records in by_lane(successes):
            for tenant, own in by_tenant(records).items():
                self.sampler.answered(own[0], execution, served["batch_size"])
                if tenant:
                    self.meter.count_answers(own, started, stages)
            waits = [int((started - record.stored_at) * 1e6) for record in records]
            totals.count_waits(waits, int((now - started) * 1e6), is_background=is_background)
        totals.count_successes(count, sum([record.rows for record in successes]), *stages)
        for record in successes if "debug" in shown_levels else ():
            log.debug("answered", request_id=record.envelope.id, **served)

    def answer_body(self, result: Result, served: Body) -> Body:
        """All of an answer but its id and its outputs."""
        body = {
            "model_name": self._model_name,
            "model_version": self._version,
            "served": served,
            **(result.marks or {}),
        }
        return {**body, "parameters": result.parameters} if result.parameters else body

    def send_alone(self, record: Record, result: Result, served: Body) -> bool:
        """Returns False where the result cannot be sent, and the caller was told so instead.

        A request that is answered by ticket ends only once its caller has the bytes, so that they cannot die with
        this process.
        """
        body, released = self.answer_body(result, served), partial(self._end_ticket, record)
        try:
            ticket_id = send_answer(self.tickets, record.envelope, record.is_grouped, body, result.outputs, released)
        except InferenceError as error:
            self._send_failure([record], error, served)
            return False
        if not ticket_id:
            self._table.finish([record], Ending.ANSWERED)
            return True
        self._ticket_ids[record], record.request.inputs = ticket_id, []
        if record.state is not ANSWERING:
            self._table.move([record], ANSWERING)
        return True

    def _end_ticket(self, record: Record, error: InferenceError | None) -> None:
        self._send_failure([record], error) if error else self._table.finish([record], Ending.ANSWERED)

    def fail(self, records: Iterable[Record], error: InferenceError) -> None:
        """Ends requests with an error that is not their model's."""
        self._send_failure(records, error)

    def drop(self, record: Record) -> None:
        """Ends a request whose caller has said that it wants nothing more."""
        self._table.finish([record], Ending.DROPPED, cancelled())

    def _send_failure(
        self, records: Iterable[Record], error: InferenceError, served: Body | None = None, *, from_model: bool = False
    ) -> None:
        records = [record for record in records if record.state is not ENDED]
        from_model &= not (self._checks_requests and error.code is Code.INVALID_ARGUMENT)
        for record in records:
            if record.envelope.send_failure(self._bus, error, served or {"instance": self._instance}):
                self.totals.count_failure(error.code, from_model=from_model, is_background=record.is_background)
                if not from_model:
                    self.sampler.failed(record, error.code)
            if "debug" in shown_levels:
                log.debug("failed", request_id=record.envelope.id, code=error.code.value, reason=error.message)
        self._table.finish(records, Ending.FAILED, error)

    def _acknowledge(self, records: list[Record], ending: Ending, _error: object) -> None:
        for record in records if self._ticket_ids else ():
            self.tickets.release(self._ticket_ids.pop(record, ""))
        self._settle(records, ending)

    def _settle(self, records: list[Record], ending: Ending) -> None:
        """Tells the queue how its requests have ended. It follows their answers, so a crash repeats one at worst."""
        if ending is Ending.HANDED_OVER:
            return
        messages, epoch, is_handed_back = [], self._bus.epoch, ending is Ending.HANDED_BACK
        last = None
        if ending is Ending.ANSWERED and not self._table:
            # Where the next request is unlikely to come in time, waiting would only cost a wake.
            gap = _ACKNOWLEDGE_SECONDS if records[0].pack else _BACK_TO_BACK_SECONDS
            last = records[-1] if records[0].stored_at < self._idle_since + gap else None
            self.send_last_acknowledgement()
            self._idle_since = time.monotonic()
        self.totals.row[stats.HANDED_BACK] += is_handed_back and len(records)
        for record in records:
            if whole := record.pack:
                if is_handed_back:
                    messages.append((record.envelope.reply, _UNPACK))
                whole.unended -= 1
                if whole.unended:
                    continue
            # After an outage the stream may be a new one, in which the same number is someone else's request.
            if record.epoch != epoch:
                continue
            if record is last:
                self.unacknowledged, self.acknowledge_at = record, self._idle_since + _ACKNOWLEDGE_SECONDS
            else:
                messages.append((record.ack_subject, HAND_BACK if is_handed_back and not whole else ACK))
        self._bus.send_all(messages)

    def send_last_acknowledgement(self) -> None:
        """Acknowledges the request that left the table empty, which waits a moment for the next to come.

        Whenever a queue becomes empty, nats-server deletes its file and makes a new one. That takes longer than all
        else that it does for a request.
        """
        if record := self.unacknowledged:
            self.unacknowledged, self._table.has_changed = None, True
            if record.epoch == self._bus.epoch:
                self._bus.send(record.ack_subject, ACK)
