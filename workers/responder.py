"""Answers, acknowledges and counts an instance's requests."""

from collections.abc import Callable

from ..runtime import stats, tickets
from ..runtime.bus import Bus
from ..runtime.logs import log
from ..runtime.queues import ACK, HAND_BACK
from ..runtime.stats import ModelStats
from ..schemas.errors import Code, InferenceError
from ..schemas.messages import Body, encode, pack, tensor_as_attached, tensor_as_list, tensors_as_bytes
from .backends.base import Result
from .job import Job
from .launch import Launch
from .model import Execution

_UNREAD_TICKET_SECONDS = 30.0
_QUEUE, _REQUEST = stats.STAGES["queue"], stats.STAGES["request"]


class Responder:
    def __init__(self, bus: Bus, launch: Launch, totals: ModelStats, on_release: Callable[[], None]) -> None:
        self._bus, self._totals, self._on_release = bus, totals, on_release
        self._model, self._version, self._instance = launch.spec.name, str(launch.version), launch.name
        self._logs_requests = launch.settings.log_level == "debug"
        self.tickets = tickets.TicketHolder(bus)
        # Acknowledged only once the caller has the bytes, so that they cannot die with this process.
        self.answered_by_ticket: set[Job] = set()

    def answer(self, jobs: list[Job], execution: Execution) -> None:
        _, started, gathered, ran, scattered = execution
        stages = {
            "compute_input": gathered - started,
            "compute_infer": ran - gathered,
            "compute_output": scattered - ran,
        }
        stages_us = {stage: int(seconds * 1e6) for stage, seconds in stages.items()}
        batch_size = sum([job.rows for job in jobs])
        shared = {
            "instance": self._instance,
            "batch_size": batch_size,
            **{f"{s}_us": us for s, us in stages_us.items()},
        }
        groups: dict[str, list[tuple[Job, Body, Result]]] = {}
        succeeded = succeeded_rows = 0
        for job, outcome in zip(jobs, execution.outcomes, strict=True):
            if job.is_ended:
                continue
            served = {"queue_us": int((started - job.stored_at) * 1e6), **shared}
            try:
                if isinstance(outcome, InferenceError):
                    raise outcome
                self._succeed(job, outcome, served, groups)
            except InferenceError as error:
                self.fail(job, error, served, from_model=error is outcome)
                continue
            succeeded, succeeded_rows = succeeded + 1, succeeded_rows + job.rows
            self._totals.observe(_QUEUE, served["queue_us"])
            self._totals.observe(_REQUEST, int((scattered - job.stored_at) * 1e6))
            if self._logs_requests:
                log.debug("answered", request_id=job.envelope.id, **served)
        for inbox, members in groups.items():
            self._send_group(inbox, members)
        self._totals.row[stats.SUCCESSES] += succeeded
        self._totals.row[stats.ROWS] += succeeded_rows
        self._totals.row[stats.EXECUTIONS] += 1
        self._totals.observe(stats.BATCH_SIZE, batch_size)
        for stage, microseconds in stages_us.items():
            self._totals.observe(stats.STAGES[stage], microseconds, succeeded)

    def fail(self, job: Job, error: InferenceError, served: Body | None = None, *, from_model: bool = False) -> None:
        job.request.is_abandoned = True
        if job.envelope.send_failure(self._bus, error, served or {"instance": self._instance}):
            self._totals.count_failure(error.code, from_model=from_model)
        self._acknowledge(job)
        if self._logs_requests:
            log.debug("failed", request_id=job.envelope.id, code=error.code.value, reason=error.message)

    def hand_back(self, job: Job) -> None:
        self._totals.row[stats.HANDED_BACK] += 1
        self._acknowledge(job, HAND_BACK)

    def _acknowledge(self, job: Job, verdict: bytes = ACK) -> None:
        job.is_ended = True
        # After an outage the stream may be a new one, in which the same number is someone else's request.
        if job.epoch == self._bus.epoch:
            self._bus.send(job.ack_subject, verdict)

    def _succeed(
        self, job: Job, result: Result, served: Body, groups: dict[str, list[tuple[Job, Body, Result]]]
    ) -> None:
        envelope = job.envelope
        body = {"id": envelope.id, "model_name": self._model, "model_version": self._version, "served": served}
        if result.parameters:
            body["parameters"] = result.parameters
        if tickets.total_bytes(result.outputs) > (tickets.INLINE_LIMIT if job.is_grouped else self._bus.max_payload):
            self._send_by_ticket(job, body, result)
            return
        body["outputs"] = (
            list(map(tensor_as_list, result.outputs)) if envelope.is_json else tensors_as_bytes(result.outputs)
        )
        if job.is_grouped and not result.parameters:
            groups.setdefault(envelope.reply.rpartition(".")[0], []).append((job, body, result))
        else:
            self._send_alone(job, body, result)

    def _send_group(self, inbox: str, members: list[tuple[Job, Body, Result]]) -> None:
        data = pack([(job.envelope.reply[len(inbox) + 1 :], body) for job, body, _ in members])
        if len(data) > self._bus.max_payload:
            for member in members:
                self._send_alone(*member)
            return
        # Any of the replies reaches the producer, and each has been checked.
        self._bus.send(members[0][0].envelope.reply, data)
        for job, _, _ in members:
            self._acknowledge(job)

    def _send_alone(self, job: Job, body: Body, result: Result) -> None:
        data = self._encode(job, body)
        if len(data) > self._bus.max_payload:
            self._send_by_ticket(job, body, result)
        else:
            self._bus.send(job.envelope.reply, data)
            self._acknowledge(job)

    def _send_by_ticket(self, job: Job, body: Body, result: Result) -> None:
        def released() -> None:
            self.answered_by_ticket.discard(job)
            self._acknowledge(job)
            self._on_release()

        body["outputs"] = [tensor_as_attached(tensor) for tensor in result.outputs]
        if len(self._encode(job, body)) > self._bus.max_payload - 1024:
            raise InferenceError(Code.INTERNAL, "the answer's parameters do not fit in a NATS message")
        body["ticket"] = self.tickets.hold([tensor.data for tensor in result.outputs], released)
        self.answered_by_ticket.add(job)
        self.tickets.release_when_unread(body["ticket"]["id"], _UNREAD_TICKET_SECONDS)
        self._bus.send(job.envelope.reply, self._encode(job, body))

    @staticmethod
    def _encode(job: Job, body: Body) -> bytes:
        try:
            return encode(body, job.envelope.is_json)
        except (TypeError, ValueError) as error:
            raise InferenceError(Code.INTERNAL, f"the model's answer cannot be encoded: {error}") from None
