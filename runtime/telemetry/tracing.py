"""Whether this process sends traces. While it does not, nothing of OpenTelemetry is imported."""

import functools
import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from ..settings import Settings

if TYPE_CHECKING:
    from .otel import Tracer

DEFAULT_RATIO = 0.01
_PATH = "/v1/traces"
_FIXED_RATIOS = {"always_on": 1.0, "always_off": 0.0}
_opened: list["Tracer"] = []


class Export(NamedTuple):
    url: str
    # Of requests whose callers have not decided.
    ratio: float


def export_of(settings: Settings, variables: Mapping[str, str] = os.environ) -> Export | None:
    """Where and how traces are sent, if they are. Flags win over OpenTelemetry's own variables."""
    url = settings.otlp_endpoint
    if url and not urlsplit(url).path.strip("/"):
        url = url.rstrip("/") + _PATH
    url = url or _url_in(variables)
    if not url:
        return None
    return Export(url, _ratio_in(variables) if settings.trace_ratio is None else settings.trace_ratio)


def _url_in(variables: Mapping[str, str]) -> str:
    is_disabled = variables.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if is_disabled or "otlp" not in (variables.get("OTEL_TRACES_EXPORTER") or "otlp").lower():
        return ""
    base = variables.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    return variables.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or (base.rstrip("/") + _PATH if base else "")


def _ratio_in(variables: Mapping[str, str]) -> float:
    sampler = variables.get("OTEL_TRACES_SAMPLER", "").lower().removeprefix("parentbased_")
    if sampler != "traceidratio":
        return _FIXED_RATIOS.get(sampler, DEFAULT_RATIO)
    try:
        ratio = float(variables.get("OTEL_TRACES_SAMPLER_ARG") or 1)
    except ValueError:
        return DEFAULT_RATIO
    return ratio if 0 <= ratio <= 1 else DEFAULT_RATIO


def why_no_traces(settings: Settings, variables: Mapping[str, str] = os.environ) -> str:
    """Why traces that were asked for cannot be sent, or else an empty string."""
    if not export_of(settings, variables):
        return ""
    protocol = variables.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or variables.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol == "grpc" and not settings.otlp_endpoint:
        return "traces are sent over OTLP/HTTP, not gRPC; give the collector's HTTP port in --otlp-endpoint"
    try:
        is_installed = find_spec("opentelemetry.sdk") and find_spec("opentelemetry.exporter.otlp.proto.http")
    except ImportError:
        is_installed = None
    return "" if is_installed else "traces need OpenTelemetry. Install it with: pip install 'inferfleet[otel]'"


def open_tracer(settings: Settings, role: str) -> "Tracer | None":
    export = export_of(settings)
    return _tracer_for(export, role) if export and not why_no_traces(settings) else None


@functools.cache
def _tracer_for(export: Export, role: str) -> "Tracer":
    from .otel import Tracer

    _opened.append(tracer := Tracer(export.url, export.ratio, role))
    return tracer


def flush_traces() -> None:
    for tracer in _opened:
        tracer.flush()
