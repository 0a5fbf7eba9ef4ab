"""Spans, sent in batches over OTLP/HTTP by a thread of OpenTelemetry's SDK. Times are in `time.monotonic()`."""

import logging
import os
import random
import threading
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.traces import Parent, parent_in

# A collector that is away must not hold up a stop.
_FLUSH_SECONDS = 2.0
_LONGEST_TEXT = 1024
# Models seed the shared generator, and every instance would then make the same ids.
_dice = random.Random()


class _OwnIds(IdGenerator):
    def generate_span_id(self) -> int:
        return _dice.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return _dice.getrandbits(128) or 1


class Span:
    def __init__(self, tracer: trace.Tracer, span: trace.Span, state: str) -> None:
        self._tracer, self._span = tracer, span
        own = span.get_span_context()
        # What makes another hop's span a child of this one.
        self.fields = Parent(own.trace_id, own.span_id, True, state).fields
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        self._has_failed = False

    def note(self, **attributes: str | int | bool) -> None:
        self._span.set_attributes({f"inferfleet.{name}": value for name, value in attributes.items() if value != ""})

    def add_stage(self, name: str, began: float, ended: float) -> None:
        began_ns, ended_ns = (self._epoch_ns + int(moment * 1e9) for moment in (min(began, ended), ended))
        within = trace.set_span_in_context(self._span, Context())
        self._tracer.start_span(name, within, start_time=began_ns).end(ended_ns)

    def fail(self, error: BaseException) -> None:
        """Marks the span as failed. Only the first cause is kept."""
        if self._has_failed or not self._span.is_recording():
            return
        if not isinstance(error, InferenceError):
            # Its text is for the log. What is no Exception is a task's cancellation.
            code = Code.INTERNAL if isinstance(error, Exception) else Code.CANCELLED
            error = InferenceError(code, type(error).__name__)
        self._has_failed = True
        self._span.set_attribute("error.type", error.code.value)
        # Protobuf refuses half a surrogate pair, and would lose the whole batch of spans.
        self._span.set_status(trace.StatusCode.ERROR, error.message[:_LONGEST_TEXT].encode(errors="replace").decode())

    def end(self) -> None:
        if self._span.is_recording():
            self._span.end()


class Tracer:
    def __init__(self, url: str, ratio: float, role: str) -> None:
        self.ratio = ratio
        self._kind = trace.SpanKind.SERVER if role == "gateway" else trace.SpanKind.CONSUMER
        # It would warn of each caller's malformed tracestate.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        is_named = "OTEL_SERVICE_NAME" in os.environ or "service.name=" in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        resource = Resource.create({"inferfleet.role": role} | ({} if is_named else {"service.name": "inferfleet"}))
        # Not the global provider, which is left to a model's own code.
        self._provider = TracerProvider(
            ALWAYS_ON,
            resource,
            shutdown_on_exit=False,
            id_generator=_OwnIds(),
            span_limits=SpanLimits(max_attribute_length=_LONGEST_TEXT),
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("inferfleet")

    def begin(self, name: str, given: Mapping[str, Any], began: float | None = None) -> Span | None:
        """Starts a span if the request is sampled, by the caller's headers or fields in `given`, or else by chance."""
        parent, within = parent_in(given), Context()
        if not (parent.is_sampled if parent else _dice.random() < self.ratio):
            return None
        if parent:
            state = trace.TraceState.from_header([parent.state])
            theirs = trace.SpanContext(parent.trace_id, parent.span_id, True, trace.TraceFlags(1), state)
            within = trace.set_span_in_context(trace.NonRecordingSpan(theirs), within)
        began_ns = None if began is None else time.time_ns() - int((time.monotonic() - began) * 1e9)
        span = self._tracer.start_span(name, within, self._kind, start_time=began_ns)
        return Span(self._tracer, span, parent.state if parent else "")

    def flush(self) -> None:
        (flushing := threading.Thread(target=self._provider.force_flush, daemon=True)).start()
        flushing.join(_FLUSH_SECONDS)
