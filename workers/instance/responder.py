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
from .job import Job
from .slow_requests import Notebook
from .traces import JobTraces

_STAGES = ("compute_input", "compute_infer", "compute_output")
_QUEUE, _REQUEST = stats.STAGES["queue"], stats.STAGES["request"]
# With its microseconds in the queue.
_Success = tuple[Job, Result, int]


def served_by(instance: str, jobs: list[Job], execution: Execution) -> Body:
    return {
        "instance": instance,
        "batch_size": execution.batch_rows or sum([job.rows for job in jobs]),
        "compute_input_us": int((execution.gathered - execution.started) * 1e6),
        "compute_infer_us": int((execution.ran - execution.gathered) * 1e6),
        "compute_output_us": int((execution.scattered - execution.ran) * 1e6),
    }


class Responder:
    # Its batcher provides it.
    notebook: Notebook

    def __init__(self, bus: Bus, launch: Launch, totals: ModelStats, on_release: Callable[[], None]) -> None:
        self._bus, self._totals, self._on_release = bus, totals, on_release
        self._model, self._version, self._instance = launch.spec.name, str(launch.version), launch.name
        self.traces = JobTraces(tracer, launch) if (tracer := open_tracer(bus.settings, "instance")) else None
        self._origin = {"model_name": self._model, "model_version": self._version}
        self.tickets = tickets.TicketHolder(bus)
        # Acknowledged only once the caller has the bytes, so that they cannot die with this process.
        self.answered_by_ticket: set[Job] = set()
        # Told of each result that the model gives, while its tensors are still valid.
        self.on_result: Callable[[Job, Result], None] | None = None

    def answer(self, jobs: list[Job], execution: Execution) -> None:
        outcomes, started, served = execution.outcomes, execution.started, served_by(self._instance, jobs, execution)
        if self.traces:
            self.traces.note_batch(jobs, execution, served["batch_size"])
        groups: dict[str, list[_Success]] = {}
        successes: list[Job] = []
        for job, outcome in zip(jobs, outcomes, strict=True):
            if job.is_ended:
                continue
            queue_us = int((started - job.stored_at) * 1e6)
            if self.on_result and isinstance(outcome, Result):
                self.on_result(job, outcome)
            if isinstance(outcome, InferenceError):
                self.fail(job, outcome, {"queue_us": queue_us, **served}, from_model=True)
            elif (
                outcome.parameters
                or outcome.marks
                or job.envelope.is_json
                or tickets.total_bytes(outcome.outputs) > tickets.INLINE_LIMIT
            ):
                if self.send_alone(job, outcome, {"queue_us": queue_us, **served}):
                    successes.append(job)
            elif job.is_grouped:
                groups.setdefault(job.envelope.reply.rpartition(".")[0], []).append((job, outcome, queue_us))
                successes.append(job)
            elif self._send_plain(job, outcome, {"queue_us": queue_us, **served}):
                successes.append(job)
        for inbox, members in groups.items():
            self._send_group(inbox, members, served)
        self._count(successes, execution, served)
        if "debug" in shown_levels:
            for job in successes:
                log.debug("answered", request_id=job.envelope.id, **served)

    def _count(self, successes: list[Job], execution: Execution, served: Body) -> None:
        totals = self._totals
        if successes:
            self.notebook.answered(successes[0], execution, served["batch_size"])
        totals.row[stats.SUCCESSES] += len(successes)
        totals.row[stats.ROWS] += sum([job.rows for job in successes])
        if not execution.batch_rows:
            totals.count_batch(served["batch_size"], *[served[f"{stage}_us"] for stage in _STAGES])
        for stage in _STAGES:
            totals.observe(stats.STAGES[stage], served[f"{stage}_us"], len(successes))
        for stage, until in ((_QUEUE, execution.started), (_REQUEST, execution.scattered)):
            totals.observe_all(stage, [int((until - job.stored_at) * 1e6) for job in successes])

    def fail(self, job: Job, error: InferenceError, served: Body | None = None, *, from_model: bool = False) -> None:
        job.request.is_abandoned = True
        if self.traces:
            self.traces.end(job, error)
        if job.envelope.send_failure(self._bus, error, served or {"instance": self._instance}):
            self._totals.count_failure(error.code, from_model=from_model)
            if not from_model:
                self.notebook.failed(job, error.code)
        self._acknowledge(job)
        if "debug" in shown_levels:
            log.debug("failed", request_id=job.envelope.id, code=error.code.value, reason=error.message)

    def drop(self, job: Job) -> None:
        """Someone else has answered it, or will."""
        if self.traces:
            self.traces.end(job, dropped=True)
        job.request.is_abandoned = True
        self._acknowledge(job)

    def hand_back(self, job: Job) -> None:
        self._totals.row[stats.HANDED_BACK] += 1
        if self.traces:
            self.traces.end(job, handed_back=True)
        if job.pack:
            self._bus.send(job.envelope.reply, pack({"unpack": True}))
        self._acknowledge(job, ACK if job.pack else HAND_BACK)

    def _acknowledge(self, job: Job, verdict: bytes = ACK) -> None:
        job.is_ended = True
        if self.traces:
            self.traces.end(job)
        if job.pack:
            job.pack.unended -= 1
            if job.pack.unended:
                return
        # After an outage the stream may be a new one, in which the same number is someone else's request.
        if job.epoch == self._bus.epoch:
            self._bus.send(job.ack_subject, verdict)

    def _send_group(self, inbox: str, members: list[_Success], served: Body) -> None:
        start = len(inbox) + 1
        group = [
            (job.envelope.reply[start:], queue_us, [(t.name, t.datatype, t.shape, t.data) for t in result.outputs])
            for job, result, queue_us in members
        ]
        data = pack({"group": group, "model_version": self._version, "served": served})
        if len(data) > self._bus.max_payload:
            for job, result, queue_us in members:
                self.send_alone(job, result, {"queue_us": queue_us, **served})
            return
        # Any of the replies reaches the producer, and each has been checked.
        self._bus.send(members[0][0].envelope.reply, data)
        for job, _, _ in members:
            self._acknowledge(job)

    def _send_plain(self, job: Job, result: Result, served: Body) -> bool:
        """What `send_alone` does for the usual answer, in half the time."""
        outputs = [{"name": t.name, "datatype": t.datatype, "shape": t.shape, "data": t.data} for t in result.outputs]
        data = pack({"id": job.envelope.id, **self._origin, "served": served, "outputs": outputs})
        if len(data) > self._bus.max_payload:
            return self.send_alone(job, result, served)
        self._bus.send(job.envelope.reply, data)
        self._acknowledge(job)
        return True

    def answer_body(self, result: Result, served: Body) -> Body:
        """All but the id and the outputs."""
        body = {**self._origin, "served": served, **(result.marks or {})}
        return {**body, "parameters": result.parameters} if result.parameters else body

    def send_alone(self, job: Job, result: Result, served: Body) -> bool:
        """Returns False where the result cannot be sent, and the caller was told so instead."""

        def released() -> None:
            self.answered_by_ticket.discard(job)
            self._acknowledge(job)
            self._on_release()

        body = self.answer_body(result, served)
        try:
            by_ticket = send_answer(
                self._bus, self.tickets, job.envelope, job.is_grouped, body, result.outputs, released
            )
        except InferenceError as error:
            self.fail(job, error, served)
            return False
        if by_ticket:
            job.request.inputs = []
            self.answered_by_ticket.add(job)
        else:
            self._acknowledge(job)
        return True
