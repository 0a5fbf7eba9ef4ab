"""W3C trace context, as it travels in headers and in the fields of a queued request."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

# `traceparent`, and perhaps `tracestate`.
TraceFields = Mapping[str, str]

# Says that the dice have been thrown, so that the next hop does not throw them again.
NOT_SAMPLED: TraceFields = {"traceparent": f"00-{1:032x}-{1:016x}-00"}

# A later version may add fields. Version ff, and ids of all zeros, are invalid.
_TRACEPARENT = re.compile(
    r"(?!ff|00.{53}-)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-[ -~]{0,200})?"
)
_TRACESTATE = re.compile(r"[ -~]{1,512}")


class Parent(NamedTuple):
    trace_id: int
    span_id: int
    is_sampled: bool
    state: str = ""

    @property
    def fields(self) -> TraceFields:
        header = f"00-{self.trace_id:032x}-{self.span_id:016x}-{self.is_sampled:02x}"
        return {"traceparent": header, "tracestate": self.state} if self.state else {"traceparent": header}


def parent_in(fields: Mapping[str, Any]) -> Parent | None:
    """Reads the caller's trace context. A malformed one counts as none."""
    header, state = fields.get("traceparent"), fields.get("tracestate")
    if type(header) is not str or not (match := _TRACEPARENT.fullmatch(header.strip(" \t"))):
        return None
    trace_id, span_id, flags = (int(part, 16) for part in match.groups())
    return Parent(
        trace_id, span_id, bool(flags & 1), state if type(state) is str and _TRACESTATE.fullmatch(state) else ""
    )


def first_sampled(traces: Iterable[TraceFields | None]) -> TraceFields:
    return next((trace for trace in traces if trace and trace is not NOT_SAMPLED), NOT_SAMPLED)
