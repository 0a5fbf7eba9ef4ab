"""KServe v2 over gRPC: unary calls and streams to models that answer once."""

import asyncio
import queue
import socket

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc.aio
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import InferInput, InferRequestedOutput, service_pb2
from tritonclient.utils import InferenceServerException

from inferfleet.schemas.wire.tensor import DATATYPES
from protocols.test_http import extremes_of
from support.models import X_TO_Y, Puppet, echo_model, python_model, write_model
from support.rpc import (
    ExtraGateway,
    OpenStream,
    about_symbol,
    channel_to,
    first_value,
    is_final,
    message_of,
    reflection_of,
    stub_for,
)
from support.waiting import PATIENCE, wait_until

LIMIT = 16 << 20
TOTALS = """
    class TritonPythonModel:
        totals = {}

        def execute(self, requests):
            return [self.step(request) for request in requests]

        def step(self, request):
            x, key = pb_utils.get_input_tensor_by_name(request, "x").as_numpy(), request.correlation_id()
            self.totals[key] = x if request.flags() & 1 else (self.totals[key] * 3 + x) % 1009
            return pb_utils.InferenceResponse([pb_utils.Tensor("y", self.totals[key])])
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository = shared_cluster.repository
    echo_model(repository)
    shared_cluster.puppet = Puppet(repository)
    config = "max_batch_size: 1 dynamic_batching { preserve_ordering: true } instance_group { count: 2 }"
    shared_cluster.pair = Puppet(repository, "pair", config)
    config = "max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 60000000 oldest {} }"
    python_model(repository, "totals", X_TO_Y + config, TOTALS)
    config = "max_batch_size: 1 dynamic_batching { priority_levels: 2 default_priority_level: 2 }"
    shared_cluster.ranked = Puppet(repository, "ranked", config)
    step = 'model_name: "ranked" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }'
    config = f'platform: "ensemble" max_batch_size: 1 {X_TO_Y} ensemble_scheduling {{ step {{ {step} }} }}'
    write_model(repository, "pipeline", config, {})
    shared_cluster.top = shared_cluster.up("--grpc-port", shared_cluster.grpc_port, "--max-request-bytes", LIMIT)
    shared_cluster.wait_for("pair", 2)
    yield shared_cluster
    assert [
        line for line in shared_cluster.top.events() if line["level"] == "error" and line["role"] == "gateway"
    ] == []


@pytest.fixture
def triton(fleet):
    with fleet.grpc_client() as client:
        yield client


@pytest.fixture
def stub(fleet):
    with stub_for(fleet) as stub:
        yield stub


def echo(triton, datatype, array, **options):
    given = InferInput(datatype, list(array.shape), datatype).set_data_from_numpy(array)
    return triton.infer("echo", [given], **options).as_numpy(f"{datatype}_out")


def failure_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value


def test_health_metadata_and_config_describe_the_model(fleet, triton):
    assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("puppet", "1")
    assert not triton.is_model_ready("puppet", "2") and not triton.is_model_ready("nobody")
    assert triton.get_server_metadata(as_json=True) == fleet.get("/v2").json
    metadata = triton.get_model_metadata("puppet")
    assert (metadata.versions, metadata.inputs[0].datatype, metadata.inputs[0].shape) == (["1"], "FP32", [-1, -1])
    config = triton.get_model_config("pair").config
    assert (config.backend, config.instance_group[0].count, config.dynamic_batching.preserve_ordering) == (
        "python",
        2,
        True,
    )
    assert triton.get_model_config("totals").config.sequence_batching.HasField("oldest")
    assert triton.get_model_repository_index(as_json=True)["models"] == fleet.index()


@pytest.mark.parametrize("datatype", DATATYPES)
def test_raw_tensors_of_every_datatype_come_back_exactly(triton, datatype):
    array = extremes_of(datatype)
    back = echo(triton, datatype, array)
    assert (back.dtype, back.shape) == (array.dtype, array.shape)
    assert back.tolist() == array.tolist() if datatype == "BYTES" else back.tobytes() == array.tobytes()


@pytest.mark.parametrize("datatype", [name for name in DATATYPES if name not in ("FP16", "BF16")])
def test_typed_contents_are_read_as_raw_ones_are(stub, datatype):
    array = extremes_of(datatype)
    field = datatype.lower() if datatype in ("INT64", "UINT64", "FP32", "FP64") else datatype.lower().rstrip("12368")
    tensor = {"name": datatype, "datatype": datatype, "shape": [2, 2]}
    tensor["contents"] = {f"{field}_contents": array.ravel().tolist()}
    response = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="echo", inputs=[tensor]))
    assert response.raw_output_contents == [InferInput("", [2, 2], datatype).set_data_from_numpy(array)._get_content()]


def test_ids_parameters_chosen_outputs_and_timings_come_back(stub):
    message = message_of(id="żółć", colour="red", count=-3, ratio=0.5, flag=True)
    message.outputs.add(name="negated")
    response, call = stub.ModelInfer.with_call(message)
    assert (response.id, response.model_name, response.model_version) == ("żółć", "puppet", "1")
    assert ([output.name for output in response.outputs], first_value(response)) == (["negated"], -1)
    assert all(response.parameters[name] == value for name, value in message.parameters.items())
    trailers = dict(call.trailing_metadata())
    assert "/puppet/1/" in trailers["inferfleet-instance"] and "compute_infer;dur=" in trailers["server-timing"]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_messages_may_be_large_and_compressed_up_to_the_limit(triton, compression):
    array = (np.arange(LIMIT // 4 - 100, dtype=np.int32) // 1000).reshape(2, -1)
    assert (echo(triton, "INT32", array, compression_algorithm=compression) == array).all()
    with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
        echo(triton, "INT32", np.zeros((1, LIMIT // 4), np.int32), compression_algorithm=compression)


def changed(raw=(bytes(4),), tensor=None, **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], **(tensor or {})}
    return service_pb2.ModelInferRequest(**{"model_name": "puppet", **fields}, inputs=[tensor], raw_input_contents=raw)


@pytest.mark.parametrize(
    ("message", "code", "cause"),
    [
        (changed(model_name="nobody"), "NOT_FOUND", "Request for unknown model: 'nobody'"),
        (changed(model_version="7"), "NOT_FOUND", "version 7 is not found"),
        (changed(model_version="one"), "INVALID_ARGUMENT", "version should be an integral value"),
        (changed(raw=[]), "INVALID_ARGUMENT", "unable to find data for input tensor 'x'"),
        (changed(raw=[b"abc"]), "INVALID_ARGUMENT", "needs 4 bytes, got 3"),
        (changed(tensor={"shape": [1, -1]}), "INVALID_ARGUMENT", "whole numbers from 0"),
        (changed(tensor={"datatype": "INT32"}), "INVALID_ARGUMENT", "expects 'FP32'"),
        (changed(tensor={"contents": {"fp32_contents": [1]}}), "INVALID_ARGUMENT", "must not be specified when using"),
        (changed([], {"contents": {"int_contents": [1]}}), "INVALID_ARGUMENT", "goes in fp32_contents"),
        (changed([], {"datatype": "INT8", "contents": {"int_contents": [300]}}), "INVALID_ARGUMENT", "out of range"),
        (changed(parameters={"empty": {}}), "INVALID_ARGUMENT", "parameter 'empty' must be"),
        (message_of(triton_mine=1), "INVALID_ARGUMENT", "reserved for Triton usage"),
        (message_of(triton_enable_empty_final_response=1), "INVALID_ARGUMENT", "expected bool_param"),
        (message_of(refuse="ż" * 8000), "INVALID_ARGUMENT", "żżż"),
        (message_of(**{"raise": "out of ideas"}), "INTERNAL", "out of ideas"),
        (message_of(gate="never", timeout=50_000), "DEADLINE_EXCEEDED", "Request timeout expired"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_has_its_status_and_cause(stub, message, code, cause):
    failure = failure_of(stub.ModelInfer, message, timeout=PATIENCE)
    assert (failure.code().name, cause in failure.details()) == (code, True), failure.details()


def test_bytes_that_are_no_message_are_refused(fleet):
    with channel_to(fleet) as channel:
        failure = failure_of(channel.unary_unary("/inference.GRPCInferenceService/ModelInfer"), b"\xff\xff")
    assert (failure.code(), "not a valid ModelInferRequest" in failure.details()) == (StatusCode.INVALID_ARGUMENT, True)


def test_a_deadline_stops_the_request_in_the_fleet(fleet, stub):
    (fleet.puppet.folder / "saw-cancel").unlink(missing_ok=True)
    # On a busy machine it may expire before it starts.
    while "hurried" not in fleet.puppet.started:
        failure = failure_of(stub.ModelInfer, message_of(id="hurried", gate="never"), timeout=0.5)
        assert failure.code() == StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: fleet.puppet.has("saw-cancel"))


@pytest.mark.parametrize("how", ["unary", "stream"])
def test_cancelling_stops_what_runs_and_what_is_queued(fleet, stub, how):
    (fleet.puppet.folder / "saw-cancel").unlink(missing_ok=True)
    before = fleet.metric("nv_inference_request_failure", "puppet", reason="CANCELED")

    def start(message):
        return stub.ModelInfer.future(message) if how == "unary" else stub.ModelStreamInfer(iter([message]))

    running = start(message_of(id=f"running {how}", gate="never"))
    wait_until(lambda: f"running {how}" in fleet.puppet.started)
    queued = start(message_of(id=f"queued {how}"))
    wait_until(lambda: fleet.depth("puppet") == 1)
    queued.cancel()
    wait_until(lambda: fleet.metric("nv_inference_request_failure", "puppet", reason="CANCELED") == before + 1)
    running.cancel()
    wait_until(lambda: fleet.puppet.has("saw-cancel"))
    assert first_value(stub.ModelInfer(message_of())) == 2
    assert f"queued {how}" not in fleet.puppet.started


async def test_the_asyncio_client_sends_a_burst_and_a_stream(fleet):
    def inputs(number):
        return [InferInput("INT32", [1, 1], "INT32").set_data_from_numpy(np.int32([[number]]))]

    async def requests():
        for number in range(20):
            yield {"model_name": "echo", "inputs": inputs(number), "outputs": [InferRequestedOutput("INT32_out")]}

    async with tritonclient.grpc.aio.InferenceServerClient(fleet.grpc_address) as client:
        results = await asyncio.gather(*(client.infer("echo", inputs(number)) for number in range(1200)))
        assert [result.as_numpy("INT32_out").item() for result in results] == list(range(1200))
        streamed = [result.as_numpy("INT32_out").item() async for result, _ in client.stream_infer(requests())]
        assert streamed == list(range(20))


def test_pipelined_sequences_on_a_stream_are_applied_in_order(stub):
    expected, totals = [], {}
    with OpenStream(stub) as stream:
        for step in range(60):
            for key in (7, "7", "other"):
                flags = {"sequence_start": step == 0, "sequence_end": step == 59}
                stream.send(message_of("totals", step + len(repr(key)), sequence_id=key, **flags))
                totals[key] = (totals.get(key, 0) * 3 + step + len(repr(key))) % 1009
                expected.append(totals[key])
        assert [first_value(message.infer_response) for message in stream.finish()] == expected


def test_an_error_on_a_stream_is_one_message_and_the_stream_lives_on(stub):
    with OpenStream(stub) as stream:
        stream.send(message_of(id="a", refuse="not today"), message_of("nobody", id="b"), changed(raw=[], id="c"))
        stream.send(message_of("totals", id="d", sequence_id=99), message_of(id="e"))
        messages = stream.finish()
    assert [(message.infer_response.id, is_final(message)) for message in messages] == [(id, True) for id in "abcde"]
    causes = ["not today", "unknown model", "unable to find data", "START flag"]
    assert all(cause in message.error_message for cause, message in zip(causes, messages, strict=False))
    assert (messages[4].error_message, first_value(messages[4].infer_response)) == ("", 2)


def test_with_triton_grpc_error_the_first_error_of_a_queued_request_ends_the_stream(stub):
    with OpenStream(stub, metadata=[("triton_grpc_error", "true")]) as stream:
        stream.send(message_of("nobody"), message_of(id="a"), message_of(refuse="not today"), message_of())
        assert "unknown model" in stream.read().error_message
        assert stream.read().infer_response.id == "a"
        failure = failure_of(stream.read)
    assert (failure.code(), failure.details()) == (StatusCode.INVALID_ARGUMENT, "not today")


def test_a_stream_answers_in_order_though_a_later_request_finishes_first(fleet, stub):
    before = fleet.metric("nv_inference_request_success", "pair")
    with OpenStream(stub) as stream:
        stream.send(message_of("pair", id="slow", gate="go"))
        wait_until(lambda: "slow" in fleet.pair.started)
        stream.send(message_of("pair", id="quick"))
        wait_until(lambda: fleet.metric("nv_inference_request_success", "pair") > before)
        fleet.pair.open("go")
        assert [message.infer_response.id for message in stream.finish()] == ["slow", "quick"]


def test_a_stream_has_a_bounded_number_of_requests_in_flight(fleet, stub):
    # With time enough that none is refused for overload.
    with OpenStream(stub, timeout=1e6) as stream:
        stream.send(message_of(id="first", gate="flood"))
        wait_until(lambda: "first" in fleet.puppet.started)
        stream.send(*(message_of(value=number) for number in range(4300)))
        wait_until(lambda: fleet.depth("puppet") >= 4095)
        assert first_value(stub.ModelInfer(message_of("pair"))) == 2
        assert fleet.depth("puppet") == 4095
        fleet.puppet.open("flood")
        assert [first_value(message.infer_response) for message in stream.finish()[1:]] == list(range(1, 4301))


def fields_in(data, number):
    """A message's fields of one number, read with no schema, so that the gateway's own is not what checks it."""
    return [field.data for field in UnknownFieldSet(Empty.FromString(data)) if field.field_number == number]


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_is_enough_to_call_every_service(fleet, version):
    with channel_to(fleet) as channel:

        def ask(*questions):
            return list(reflection_of(channel, version)(iter(questions), timeout=PATIENCE))

        (listed,) = fields_in(ask(b"\x3a\0")[0], 6)
        services = [fields_in(service, 1)[0].decode() for service in fields_in(listed, 1)]
        assert len(services) == 4 and f"grpc.reflection.{version}.ServerReflection" in services
        unknown, *answers = ask(*map(about_symbol, ["no.Such", *services, "grpc.health.v1.Health.Check"]))
        assert fields_in(fields_in(unknown, 7)[0], 1) == [grpc.StatusCode.NOT_FOUND.value[0]]
        pool = DescriptorPool()
        for answer in answers:
            for file in reversed(fields_in(fields_in(answer, 4)[0], 1)):
                pool.AddSerializedFile(file)

        def call(path, **fields):
            method = pool.FindMethodByName(path)
            send = channel.unary_unary(f"/{method.containing_service.full_name}/{method.name}")
            data = send(GetMessageClass(method.input_type)(**fields).SerializeToString(), timeout=PATIENCE)
            return MessageToDict(GetMessageClass(method.output_type).FromString(data))

        assert call("inference.GRPCInferenceService.ModelConfig", name="puppet")["config"]["maxBatchSize"] == 8
        assert call("grpc.health.v1.Health.Check") == {"status": "SERVING"}


def test_an_open_reflection_call_does_not_hold_a_stopping_gateway(fleet):
    gateway, questions = ExtraGateway(fleet, "--drain-timeout=600"), queue.SimpleQueue()
    with channel_to(gateway) as channel:
        answers = reflection_of(channel)(iter(questions.get, None), timeout=PATIENCE)
        questions.put(about_symbol("inference.ModelConfig"))
        next(answers)
        assert gateway.process.stop() == 0
        assert failure_of(next, answers).code() is grpc.StatusCode.UNAVAILABLE
        questions.put(None)


def test_the_gateway_loads_neither_numpy_nor_grpcio(fleet):
    [gateway] = [process for process in fleet.top.descendants() if process.cmdline()[-1] == "gateway"]
    files = " ".join(mapping.path for mapping in psutil.Process(gateway.pid).memory_maps())
    assert "_upb" in files and "cygrpc" not in files and "numpy" not in files


def test_a_taken_port_is_a_start_error_even_if_its_owner_would_share_it(cluster):
    with socket.create_server(("127.0.0.1", cluster.grpc_port), reuse_port=True):
        gateway = cluster.gateway("--grpc-port", cluster.grpc_port)
        assert gateway.popen.wait(PATIENCE) == 1
    assert "Check --host and --grpc-port" in gateway.log and "Traceback" not in gateway.log


def test_a_full_gateway_refuses_a_call_and_holds_a_stream_back(fleet):
    second = ExtraGateway(fleet, "--max-buffered-bytes", 1 << 20)
    with stub_for(second) as stub, OpenStream(stub) as stream:
        stream.send(message_of(id="holder", width=100_000, gate="room"))
        wait_until(lambda: "holder" in fleet.puppet.started)
        stream.send(*(message_of(width=100_000) for _ in range(5)))
        failure = failure_of(stub.ModelInfer, message_of(width=100_000))
        assert (failure.code(), "--max-buffered-bytes" in failure.details()) == (StatusCode.RESOURCE_EXHAUSTED, True)
        fleet.puppet.open("room")
        assert [message.error_message for message in stream.finish()] == [""] * 6
        assert first_value(stub.ModelInfer(message_of(width=100_000))) == 2
    assert second.process.stop() == 0


def test_a_stopping_gateway_says_so_and_finishes_what_it_has(fleet):
    second, serving = ExtraGateway(fleet), health_pb2.HealthCheckResponse.SERVING
    with stub_for(second) as stub, channel_to(second) as channel, OpenStream(stub) as busy, OpenStream(stub) as idle:
        health = health_pb2_grpc.HealthStub(channel)
        watch = health.Watch(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
        assert next(watch).status == health.Check(health_pb2.HealthCheckRequest()).status == serving
        idle.send(message_of())
        idle.read()
        unary = stub.ModelInfer.future(message_of(id="unary", gate="drained"))
        busy.send(message_of("pair", id="streamed", gate="drained"))
        wait_until(lambda: "unary" in fleet.puppet.started and "streamed" in fleet.pair.started)
        second.process.popen.terminate()
        assert [update.status for update in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]
        assert (
            failure_of(idle.read).code() == failure_of(stub.ModelInfer, message_of()).code() == StatusCode.UNAVAILABLE
        )
        fleet.puppet.open("drained")
        fleet.pair.open("drained")
        assert first_value(unary.result()) == first_value(busy.read().infer_response) == 2
        assert failure_of(busy.read).details() == "the gateway is stopping"
    assert second.process.popen.wait(PATIENCE) == 0
    assert [line["event"] for line in second.process.events()] == ["gateway is ready"]
    assert len(second.process.log.splitlines()) == 1


def test_a_priority_given_to_an_ensemble_reaches_its_step(fleet, stub):
    blocker = stub.ModelInfer.future(message_of("ranked", id="blocker", gate="go"))
    wait_until(lambda: "blocker" in fleet.ranked.started)
    calls = []
    for name, priority in (("low", 2), ("high", 1)):
        calls.append(stub.ModelInfer.future(message_of("pipeline", id=name, priority=priority)))
        wait_until(lambda: fleet.depth("ranked") == len(calls))
    fleet.ranked.open("go")
    assert [first_value(call.result()) for call in (blocker, *calls)] == [2, 2, 2]
    assert fleet.ranked.started == ["blocker", "high", "low"]
