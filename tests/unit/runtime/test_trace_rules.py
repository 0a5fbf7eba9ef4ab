import sys

import pytest

from inferfleet.cli.up.triton_flags import translate
from inferfleet.runtime.settings import Settings
from inferfleet.runtime.telemetry.tracing import export_of, why_no_traces
from inferfleet.schemas.wire.traces import Parent, parent_in

TRACE, SPAN = "0" * 31 + "a", "0" * 15 + "b"
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://c/base/"}


@pytest.mark.parametrize(
    ("header", "is_sampled"),
    [
        (f"00-{TRACE}-{SPAN}-01", True),
        (f" 00-{TRACE}-{SPAN}-02\t", False),
        (f"07-{TRACE}-{SPAN}-03-more", True),
    ],
)
def test_a_traceparent_of_this_version_or_a_later_one_is_read(header, is_sampled):
    assert parent_in({"traceparent": header, "tracestate": "a=b\r\n"}) == Parent(10, 11, is_sampled)


@pytest.mark.parametrize(
    "header",
    [
        *(None, 5, b"", "", f"ff-{TRACE}-{SPAN}-01", f"00-{TRACE}-{SPAN}-01-more", f"00-{TRACE}-{SPAN}-01\n"),
        *(f"00-{'0' * 32}-{SPAN}-01", f"00-{TRACE}-{'0' * 16}-01", f"00-{TRACE.upper()}-{SPAN}-01"),
    ],
)
def test_any_other_counts_as_none(header):
    assert parent_in({"traceparent": header}) is None


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ({"trace_ratio": 1}, {}, None),
        ({"otlp_endpoint": "http://f:1/"}, ENDPOINT, ("http://f:1/v1/traces", 0.01)),
        ({"otlp_endpoint": "http://f/x", "trace_ratio": 0}, {"OTEL_TRACES_SAMPLER": "always_on"}, ("http://f/x", 0)),
        ({}, {**ENDPOINT, "OTEL_TRACES_SAMPLER": "parentbased_always_on"}, ("http://c/base/v1/traces", 1)),
        ({}, {**ENDPOINT, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://t"}, ("http://t", 0.01)),
        ({}, {**ENDPOINT, "OTEL_SDK_DISABLED": "TRUE"}, None),
        ({}, {**ENDPOINT, "OTEL_TRACES_EXPORTER": "none"}, None),
    ],
)
def test_flags_win_over_opentelemetrys_variables(flags, variables, expected):
    assert export_of(Settings(**flags), variables) == expected


@pytest.mark.parametrize(("given", "ratio"), [("0.25", 0.25), ("", 1), ("7", 0.01), ("nan", 0.01), ("x", 0.01)])
def test_the_samplers_argument_is_the_ratio(given, ratio):
    variables = {**ENDPOINT, "OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": given}
    assert export_of(Settings(), variables).ratio == ratio


def test_what_keeps_traces_from_being_sent_is_named(monkeypatch):
    assert why_no_traces(Settings(), ENDPOINT) == ""
    assert "not gRPC" in why_no_traces(Settings(), {**ENDPOINT, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk", None)
    assert "inferfleet[otel]" in why_no_traces(Settings(), ENDPOINT)


ON = "mode=opentelemetry level=TIMESTAMPS opentelemetry,url=c:1/v1/traces"


@pytest.mark.parametrize(
    ("settings", "ratio", "warning"),
    [
        (ON, "0.001", None),
        (f"{ON} rate=0", "0", None),
        (f"{ON} rate=4 count=9", "0.25", "only mode"),
        ("level=OFF", None, None),
        ("mode=opentelemetry", None, "without level=TIMESTAMPS"),
        ("level=TIMESTAMPS triton,file=x", None, "without mode=opentelemetry"),
    ],
)
def test_tritons_trace_config_becomes_our_flags(settings, ratio, warning):
    arguments, warnings = translate([f"--trace-config={setting}" for setting in settings.split()])
    assert arguments == (["--otlp-endpoint=http://c:1/v1/traces", f"--trace-ratio={ratio}"] if ratio else [])
    assert [warning in text for text in warnings] == ([True] if warning else [])
