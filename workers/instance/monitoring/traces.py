"""An instance's spans: one for each sampled request, with its wait in the queue and its batch's stages inside."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ....schemas.config.sequences import id_in
from ....schemas.wire.traces import NOT_SAMPLED, TraceFields
from ...launch import Launch
from ...model.outcomes import Execution
from ..record import Record
from ..table import Ending, RequestTable

if TYPE_CHECKING:
    from ....runtime.telemetry.otel import Span, Tracer


class RequestTraces:
    def __init__(self, tracer: "Tracer", launch: Launch, table: RequestTable) -> None:
        self._tracer, self._launch = tracer, launch
        self._spans = dict[Record, "Span"]()
        table.on_finish.append(self._end)

    def begin(self, record: Record, given: Mapping[str, Any]) -> None:
        model = self._launch.spec.name
        if span := self._tracer.begin(f"run {model}", given, record.stored_at):
            span.note(model=model, version=self._launch.version, instance=self._launch.name)
            span.note(
                request_id=str(record.envelope.id),
                sequence_id=str(id_in(record.step.sequence.key)) if record.step else "",
            )
            self._spans[record] = span

    def fields_of(self, record: Record) -> TraceFields:
        return span.fields if (span := self._spans.get(record)) else NOT_SAMPLED

    def note_batch(self, records: list[Record], execution: Execution, rows: int) -> None:
        for record in records if self._spans else ():
            if span := self._spans.get(record):
                span.note(batch_size=rows)
                span.add_stage("queue", record.stored_at, execution.started)
                span.add_stage("compute_input", execution.started, execution.gathered)
                span.add_stage("compute_infer", execution.gathered, execution.ran)
                span.add_stage("compute_output", execution.ran, execution.scattered)

    def _end(self, records: list[Record], ending: Ending, error: BaseException | None) -> None:
        for record in records if self._spans else ():
            if span := self._spans.pop(record, None):
                if error:
                    span.fail(error)
                elif ending is not Ending.ANSWERED:
                    span.note(**{ending.value: True})
                span.end()
