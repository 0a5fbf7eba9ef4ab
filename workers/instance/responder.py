"""Answers, acknowledges and counts an instance's requests."""

from collections.abc import Callable

from ...runtime.logs import log, shown_levels
from ...runtime.nats.bus import Bus
from ...runtime.queue import tickets
from ...runtime.queue.answers import send_answer
from ...runtime.queue.queues import ACK, HAND_BACK
from ...runtime.telemetry import stats
from ...runtime.telemetry.stats import ModelStats
from ...runtime.telemetry.tracing import open_tracer
from ...schemas.errors import InferenceError
from ...schemas.wire.messages import Body, pack
from ..launch import Launch
from ..model.outcomes import Execution, Result
from .record import Record
from .slow_requests import SlowRequestSampler
from .traces import RequestTraces

_STAGES = ("compute_input", "compute_infer", "compute_output")
_QUEUE, _REQUEST = stats.STAGES["queue"], stats.STAGES["request"]
# With its microseconds in the queue.
_Success = tuple[Record, Result, int]


def served_by(instance: str, records: list[Record], execution: Execution) -> Body:
    return {
        "instance": instance,
        "batch_size": execution.batch_rows or sum([record.rows for record in records]),
        "compute_input_us": int((execution.gathered - execution.started) * 1e6),
        "compute_infer_us": int((execution.ran - execution.gathered) * 1e6),
        "compute_output_us": int((execution.scattered - execution.ran) * 1e6),
    }


class Responder:
    # Its batcher provides it.
    sampler: SlowRequestSampler

    def __init__(self, bus: Bus, launch: Launch, totals: ModelStats, on_release: Callable[[], None]) -> None:
        self._bus, self._totals, self._on_release = bus, totals, on_release
        self._model, self._version, self._instance = launch.spec.name, str(launch.version), launch.name
        self.traces = RequestTraces(tracer, launch) if (tracer := open_tracer(bus.settings, "instance")) else None
        self._origin = {"model_name": self._model, "model_version": self._version}
        self.tickets = tickets.TicketHolder(bus)
        # Acknowledged only once the caller has the bytes, so that they cannot die with this process.
        self.answered_by_ticket: set[Record] = set()
        # Told of each result that the model gives, while its tensors are still valid.
        self.on_result: Callable[[Record, Result], None] | None = None

    def answer(self, records: list[Record], execution: Execution) -> None:
        outcomes, started, served = execution.outcomes, execution.started, served_by(self._instance, records, execution)
        if self.traces:
            self.traces.note_batch(records, execution, served["batch_size"])
        groups: dict[str, list[_Success]] = {}
        successes: list[Record] = []
        for record, outcome in zip(records, outcomes, strict=True):
            if record.is_ended:
                continue
            queue_us = int((started - record.stored_at) * 1e6)
            if self.on_result and isinstance(outcome, Result):
                self.on_result(record, outcome)
            if isinstance(outcome, InferenceError):
                self.fail(record, outcome, {"queue_us": queue_us, **served}, from_model=True)
            elif (
                outcome.parameters
                or outcome.marks
                or record.envelope.is_json
                or tickets.total_bytes(outcome.outputs) > tickets.INLINE_LIMIT
            ):
                if self.send_alone(record, outcome, {"queue_us": queue_us, **served}):
                    successes.append(record)
            elif record.is_grouped:
                groups.setdefault(record.envelope.reply.rpartition(".")[0], []).append((record, outcome, queue_us))
                successes.append(record)
            elif self._send_plain(record, outcome, {"queue_us": queue_us, **served}):
                successes.append(record)
        for inbox, members in groups.items():
            self._send_group(inbox, members, served)
        self._count(successes, execution, served)
        if "debug" in shown_levels:
            for record in successes:
                log.debug("answered", request_id=record.envelope.id, **served)

    def _count(self, successes: list[Record], execution: Execution, served: Body) -> None:
        totals = self._totals
        if successes:
            self.sampler.answered(successes[0], execution, served["batch_size"])
        totals.row[stats.SUCCESSES] += len(successes)
        totals.row[stats.ROWS] += sum([record.rows for record in successes])
        if not execution.batch_rows:
            totals.count_batch(served["batch_size"], *[served[f"{stage}_us"] for stage in _STAGES])
        for stage in _STAGES:
            totals.observe(stats.STAGES[stage], served[f"{stage}_us"], len(successes))
        for stage, until in ((_QUEUE, execution.started), (_REQUEST, execution.scattered)):
            totals.observe_all(stage, [int((until - record.stored_at) * 1e6) for record in successes])

    def fail(
        self, record: Record, error: InferenceError, served: Body | None = None, *, from_model: bool = False
    ) -> None:
        record.request.is_abandoned = True
        if self.traces:
            self.traces.end(record, error)
        if record.envelope.send_failure(self._bus, error, served or {"instance": self._instance}):
            self._totals.count_failure(error.code, from_model=from_model)
            if not from_model:
                self.sampler.failed(record, error.code)
        self._acknowledge(record)
        if "debug" in shown_levels:
            log.debug("failed", request_id=record.envelope.id, code=error.code.value, reason=error.message)

    def drop(self, record: Record) -> None:
        """Someone else has answered it, or will."""
        if self.traces:
            self.traces.end(record, dropped=True)
        record.request.is_abandoned = True
        self._acknowledge(record)

    def hand_back(self, record: Record) -> None:
        self._totals.row[stats.HANDED_BACK] += 1
        if self.traces:
            self.traces.end(record, handed_back=True)
        if record.pack:
            self._bus.send(record.envelope.reply, pack({"unpack": True}))
        self._acknowledge(record, ACK if record.pack else HAND_BACK)

    def _acknowledge(self, record: Record, verdict: bytes = ACK) -> None:
        record.is_ended = True
        if self.traces:
            self.traces.end(record)
        if record.pack:
            record.pack.unended -= 1
            if record.pack.unended:
                return
        # After an outage the stream may be a new one, in which the same number is someone else's request.
        if record.epoch == self._bus.epoch:
            self._bus.send(record.ack_subject, verdict)

    def _send_group(self, inbox: str, members: list[_Success], served: Body) -> None:
        start = len(inbox) + 1
        group = [
            (record.envelope.reply[start:], queue_us, [(t.name, t.datatype, t.shape, t.data) for t in result.outputs])
            for record, result, queue_us in members
        ]
        data = pack({"group": group, "model_version": self._version, "served": served})
        if len(data) > self._bus.max_payload:
            for record, result, queue_us in members:
                self.send_alone(record, result, {"queue_us": queue_us, **served})
            return
        # Any of the replies reaches the producer, and each has been checked.
        self._bus.send(members[0][0].envelope.reply, data)
        for record, _, _ in members:
            self._acknowledge(record)

    def _send_plain(self, record: Record, result: Result, served: Body) -> bool:
        """What `send_alone` does for the usual answer, in half the time."""
        outputs = [{"name": t.name, "datatype": t.datatype, "shape": t.shape, "data": t.data} for t in result.outputs]
        data = pack({"id": record.envelope.id, **self._origin, "served": served, "outputs": outputs})
        if len(data) > self._bus.max_payload:
            return self.send_alone(record, result, served)
        self._bus.send(record.envelope.reply, data)
        self._acknowledge(record)
        return True

    def answer_body(self, result: Result, served: Body) -> Body:
        """All but the id and the outputs."""
        body = {**self._origin, "served": served, **(result.marks or {})}
        return {**body, "parameters": result.parameters} if result.parameters else body

    def send_alone(self, record: Record, result: Result, served: Body) -> bool:
        """Returns False where the result cannot be sent, and the caller was told so instead."""

        def released() -> None:
            self.answered_by_ticket.discard(record)
            self._acknowledge(record)
            self._on_release()

        body = self.answer_body(result, served)
        try:
            by_ticket = send_answer(
                self._bus, self.tickets, record.envelope, record.is_grouped, body, result.outputs, released
            )
        except InferenceError as error:
            self.fail(record, error, served)
            return False
        if by_ticket:
            record.request.inputs = []
            self.answered_by_ticket.add(record)
        else:
            self._acknowledge(record)
        return True
