"""Traces, as a collector receives them from a fleet."""

import asyncio
import json
import subprocess
import sys

import numpy as np
import pytest
from opentelemetry import trace

from inferfleet.client import Client
from support.callers import body_of
from support.models import X_TO_Y, Puppet, python_model
from support.observability.collector import Caller, Collector, attributes_of
from support.pipelines import Streamer, chain, ensemble
from support.rpc import ExtraGateway, OpenStream, message_of, stub_for
from support.sequences import STATE, Tally, step
from support.waiting import PATIENCE, until, wait_until

X = {"x": np.ones((1, 1), np.float32)}
CALLER = """
    class TritonPythonModel:
        def execute(self, requests):
            return [self.answer(request) for request in requests]

        def answer(self, request):
            given = {"trace": request.trace()} if "names_trace" in request.parameters() else {}
            call = pb_utils.InferenceRequest(request.request_id(), 0, request.inputs(), ["y"], "puppet", **given)
            seen = {"context": request.trace().get_context() or ""}
            return pb_utils.InferenceResponse(call.exec().output_tensors(), parameters=seen)
"""
EMBEDDER = """
    class TritonPythonModel:
        def execute(self, requests):
            return [pb_utils.InferenceResponse([pb_utils.Tensor("v", np.ones(2, np.float32))]) for _ in requests]
"""
TEXT_TO_VECTOR = 'input { name: "t" data_type: TYPE_STRING dims: 1 } output { name: "v" data_type: TYPE_FP32 dims: 2 }'


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def fleet(shared_cluster, collector):
    repository = shared_cluster.repository
    shared_cluster.puppet = Puppet(repository)
    Streamer(repository)
    Tally(repository, "tally", STATE)
    ensemble(repository, "pair", chain("puppet", "caller"), max_batch_size=2)
    batching = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 50000 }"
    python_model(repository, "caller", X_TO_Y + batching, CALLER)
    python_model(repository, "embedder", TEXT_TO_VECTOR, EMBEDDER)
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "30"}
    shared_cluster.up("--grpc-port", shared_cluster.grpc_port, "--trace-ratio=1", environment=variables)
    return shared_cluster


def run(model, *calls):
    stages = [(name, []) for name in ("compute_infer", "compute_input", "compute_output", "queue")]
    return (f"run {model}", [*stages, *calls])


def through_gateway(model, *runs):
    return (f"infer {model}", list(runs or [run(model)]))


def assert_tree(collector, caller, *expected):
    try:
        wait_until(lambda: collector.tree(caller) == list(expected))
    finally:
        assert collector.tree(caller) == list(expected)


def named(collector, caller, name):
    return wait_until(lambda: [span for span in collector.of(caller) if span.name == name])[0]


def with_id(collector, request_id):
    return [span for span in collector.spans if attributes_of(span).get("inferfleet.request_id") == request_id]


def test_a_trace_goes_from_an_http_header_through_the_queue_into_the_stages(fleet, collector):
    caller = Caller.new()
    fleet.infer("puppet", {**body_of(sleep=0.05), "id": "é"}, {"traceparent": caller.header(), "tracestate": "a=b"})
    assert_tree(collector, caller, through_gateway("puppet"))
    gateway, instance, infer = (named(collector, caller, n) for n in ("infer puppet", "run puppet", "compute_infer"))
    assert attributes_of(gateway) == {
        "inferfleet.model": "puppet",
        "inferfleet.protocol": "http",
        "inferfleet.request_id": "é",
    }
    assert attributes_of(instance)["inferfleet.batch_size"] == 1 and instance.trace_state == "a=b"
    assert gateway.start_time_unix_nano < infer.start_time_unix_nano
    assert infer.start_time_unix_nano + 49e6 < infer.end_time_unix_nano < gateway.end_time_unix_nano
    assert not any(span.status.code for span in collector.of(caller))
    roles = {(one["service.name"], one["inferfleet.role"]) for one in collector.resources}
    assert roles == {("inferfleet", "gateway"), ("inferfleet", "instance")}


def test_grpc_metadata_is_the_parent_of_a_call_and_of_each_request_in_a_stream(fleet, collector):
    one, other = Caller.new(), Caller.new()
    with stub_for(fleet) as stub:
        stub.ModelInfer(message_of(), PATIENCE, [("traceparent", one.header())])
        with OpenStream(stub, metadata=[("traceparent", other.header())]) as stream:
            stream.send(message_of(), message_of())
            stream.finish()
    assert_tree(collector, one, through_gateway("puppet"))
    assert_tree(collector, other, *[through_gateway("puppet")] * 2)


def test_an_openai_request_is_one_span_over_all_that_it_becomes(fleet, collector):
    caller = Caller.new()
    body = {"model": "embedder", "input": ["a", "b"]}
    assert fleet.request("POST", "/v1/embeddings", body, {"traceparent": caller.header()}).status == 200
    assert_tree(collector, caller, through_gateway("embedder", run("embedder"), run("embedder")))


async def test_producers_on_nats_pass_it_in_a_field(fleet, collector):
    plain, by_name = Caller.new(), Caller.new()
    async with fleet.producer() as producer, fleet.client() as client:
        await producer.ask("puppet", {**body_of(), "traceparent": plain.header()})
        await client.infer("puppet", X, traceparent=by_name.header())
    for caller in (plain, by_name):
        assert_tree(collector, caller, run("puppet"))


def test_the_python_client_continues_the_current_span(fleet, collector):
    caller = Caller.new()
    own = trace.SpanContext(int(caller.trace_id, 16), int(caller.span_id, 16), False, trace.TraceFlags(1))
    with Client(fleet.nats_url) as client, trace.use_span(trace.NonRecordingSpan(own)):
        client.infer("puppet", X)
    assert_tree(collector, caller, run("puppet"))


def test_it_goes_on_through_an_ensemble_and_a_nested_call(fleet, collector):
    caller = Caller.new()
    assert fleet.infer("pair", body_of(), {"traceparent": caller.header()}).status == 200
    steps = run("pair", run("caller", run("puppet")), run("puppet"))
    assert_tree(collector, caller, through_gateway("pair", steps))


async def test_in_a_batch_a_nested_call_belongs_to_the_request_whose_trace_it_names(fleet, collector):
    callers = [Caller.new(), Caller.new()]
    async with fleet.client() as client:
        orders = {"names_trace": True}
        results = await asyncio.gather(
            *(client.infer("caller", X, parameters=orders, traceparent=c.header()) for c in callers)
        )
    for caller, result in zip(callers, results, strict=True):
        assert_tree(collector, caller, run("caller", run("puppet")))
        own = Caller(caller.trace_id, named(collector, caller, "run caller").span_id.hex())
        assert json.loads(result.parameters["context"]) == {"traceparent": own.header()}


def test_streams_and_sequences_are_traced(fleet, collector):
    stream, sequence = Caller.new(), Caller.new()
    fleet.request("POST", "/v2/models/streamer/generate_stream", {"x": [1]}, {"traceparent": stream.header()})
    for body in (step(5, start=True), step(5, end=True)):
        fleet.infer("tally", body, {"traceparent": sequence.header()})
    assert_tree(collector, stream, through_gateway("streamer"))
    assert_tree(collector, sequence, *[through_gateway("tally")] * 2)
    assert attributes_of(named(collector, sequence, "run tally"))["inferfleet.sequence_id"] == "5"


@pytest.mark.parametrize(
    ("path", "body", "names", "code", "cause"),
    [
        ("puppet/infer", body_of(refuse="no way"), ["infer puppet", "run puppet"], "INVALID_ARGUMENT", "no way"),
        ("puppet/infer", {"inputs": 1}, ["infer puppet"], "INVALID_ARGUMENT", "Expected `array`"),
        (
            "pair/infer",
            body_of(refuse="no way"),
            ["infer pair", "run pair", "run puppet"],
            "INVALID_ARGUMENT",
            "no way",
        ),
        (
            "streamer/generate_stream",
            {"x": [1], "raise_at": 1},
            ["infer streamer", "run streamer"],
            "INTERNAL",
            "words",
        ),
        ("puppet/infer", body_of(gate="never", timeout=300_000), ["infer puppet"], "DEADLINE_EXCEEDED", "expired"),
    ],
)
def test_an_error_marks_each_span_that_it_ends(fleet, collector, path, body, names, code, cause):
    caller = Caller.new()
    fleet.request("POST", f"/v2/models/{path}", body, {"traceparent": caller.header()})
    for span in [named(collector, caller, name) for name in names]:
        assert (span.status.code, attributes_of(span)["error.type"]) == (span.status.STATUS_CODE_ERROR, code)
        assert cause in span.status.message


async def test_a_bad_traceparent_is_ignored(fleet, collector):
    fleet.infer("puppet", {**body_of(), "id": "bad header"}, {"traceparent": "00-nonsense"})
    async with fleet.producer() as producer:
        assert "outputs" in await producer.ask("puppet", {**body_of(), "id": "bad field", "traceparent": [1]})
    for request_id, name in (("bad header", "infer puppet"), ("bad field", "run puppet")):
        roots = await until(lambda i=request_id: [span for span in with_id(collector, i) if not span.parent_span_id])
        assert [span.name for span in roots] == [name]


def test_what_a_caller_has_not_sampled_is_not_traced_at_any_hop(fleet, collector):
    headers, later = {"traceparent": Caller.new().header("00")}, Caller.new()
    assert fleet.infer("pair", {**body_of(), "id": "unsampled"}, headers).status == 200
    # Each process sends its spans in order.
    fleet.infer("pair", body_of(), {"traceparent": later.header()})
    wait_until(lambda: len(collector.of(later)) == 21)
    assert not with_id(collector, "unsampled")


def test_a_gateways_ratio_decides_for_the_hops_behind_it_and_its_stop_sends_what_is_left(fleet, collector):
    gateway = ExtraGateway(fleet, "--otlp-endpoint", collector.url, "--trace-ratio=0")
    caller = Caller.new()
    gateway.infer("pair", {**body_of(), "id": "unlucky"})
    gateway.infer("pair", body_of(), {"traceparent": caller.header()})
    assert gateway.process.stop() == 0
    assert any(span.name == "infer pair" for span in collector.of(caller))
    wait_until(lambda: len(collector.of(caller)) == 21)
    assert not with_id(collector, "unlucky")


def test_tritons_route_says_that_tracing_is_on_and_cannot_turn_it_off(fleet):
    assert fleet.get("/v2/trace/setting").json == {"trace_level": ["TIMESTAMPS"]}
    refusal = fleet.request("POST", "/v2/trace/setting", {"trace_level": ["OFF"]})
    assert (refusal.status, "--otlp-endpoint" in refusal.json["error"]) == (501, True)


def test_while_off_nothing_of_opentelemetry_is_imported():
    program = """
import sys, inferfleet.cli.main, inferfleet.client.api, inferfleet.gateway.service, inferfleet.workers.instance.process
from inferfleet.runtime import settings
from inferfleet.runtime.telemetry import tracing
assert tracing.open_tracer(settings.Settings(), "gateway") is None and not tracing.why_no_traces(settings.Settings())
assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
