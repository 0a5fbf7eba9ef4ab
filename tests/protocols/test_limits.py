"""Each limit, on each protocol: a request at the limit is served, and one past it is told which flag to raise."""

import contextlib
import json
import socket

import grpc
import msgpack
import pytest
from fuzz.oversized import Cost, cases, nats_cases, nats_refusal_of, process_of, refusal_of
from tritonclient.grpc import service_pb2

from support.models import X_TO_Y, echo_model, write_model
from support.rpc import ExtraGateway, stub_for
from support.sequences import STATE, Tally
from support.waiting import PATIENCE, wait_until

LIMITS = {"tensors": 3, "rank": 2, "elements": 2000, "values": 1000, "fields": 100, "nesting": 10}
SIZE = 32 << 20


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    echo_model(shared_cluster.repository)
    Tally(shared_cluster.repository, "tally", STATE)
    # No worker runs it, so only its sweeper reads its queue.
    write_model(shared_cluster.repository, "idle", X_TO_Y, {"model.py": ""})
    flags = [f"--max-{name}={value}" for name, value in LIMITS.items()]
    flags += ["--max-request-bytes", 2 * SIZE, "--grpc-port", shared_cluster.grpc_port]
    shared_cluster.top = shared_cluster.up(*flags, "--models", "echo")
    return shared_cluster


def tensor(datatype="UINT8", shape=(1, 1), data=(1,)):
    return {"name": datatype, "datatype": datatype, "shape": list(shape), "data": data}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def with_outputs(*inputs, **more):
    return {"inputs": inputs, "outputs": [{"name": inputs[0]["name"] + "_out"}], **more}


# Each gives a body that is at the limit, or with True just past it.
BODIES = {
    "tensors": lambda past: with_outputs(*map(tensor, ["UINT8", "INT8", "INT16", "INT32"][: 3 + past])),
    "tensors, asked for": lambda past: {"inputs": [tensor()], "outputs": [{"name": "UINT8_out"}] * (3 + past)},
    "rank": lambda past: with_outputs(tensor(shape=[1] * (2 + past))),
    "elements": lambda past: with_outputs(tensor(shape=(1, 2000 + past), data=bytes(2000 + past))),
    "values, as strings": lambda past: with_outputs(tensor("BYTES", (1, 1000 + past), bytes(4000 + 4 * past))),
    "values, in two tensors": lambda past: with_outputs(*[tensor("BYTES", (1, 600), bytes(2400))] * (1 + past)),
    "values": lambda past: with_outputs(tensor(shape=(1, 970 + 40 * past), data=[1] * (970 + 40 * past))),
    "fields": lambda past: with_outputs(tensor(), parameters={f"p{n}": n for n in range(100 if past else 15)}),
    "nesting": lambda past: with_outputs(tensor(), ignored=nested(9 + past)),
}


async def over_http(fleet, body):
    attached = b"".join(entry["data"] for entry in body["inputs"] if type(entry["data"]) is bytes)
    inputs = [
        {**entry, "data": None, "parameters": {"binary_data_size": len(data)}}
        if type(data := entry["data"]) is bytes
        else entry
        for entry in body["inputs"]
    ]
    head = json.dumps({**body, "inputs": inputs}).encode()
    response = fleet.infer("echo", head + attached, {"Inference-Header-Content-Length": len(head)})
    assert response.status in (200, 400)
    return response.json.get("error")


async def over_grpc(fleet, body):
    message = service_pb2.ModelInferRequest(model_name="echo", outputs=body["outputs"])
    for entry in body["inputs"]:
        added = message.inputs.add(name=entry["name"], datatype=entry["datatype"], shape=entry["shape"])
        if type(entry["data"]) is bytes:
            message.raw_input_contents.append(entry["data"])
        else:
            field = "uint_contents" if entry["datatype"] == "UINT8" else "int_contents"
            getattr(added.contents, field).extend(entry["data"])
    for name, value in body.get("parameters", {}).items():
        message.parameters[name].int64_param = value
    with stub_for(fleet) as stub:
        try:
            stub.ModelInfer(message, timeout=PATIENCE)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
            return error.details()
    return None


async def over_nats(fleet, body, encode=msgpack.packb):
    async with fleet.producer() as producer:
        answer = await producer.ask("echo", {**body, "id": "mine"}, encode=encode)
    assert answer["id"] == "mine" and ("outputs" in answer or answer["error"]["code"] == "INVALID_ARGUMENT")
    return answer.get("error", {}).get("message")


async def over_nats_in_json(fleet, body):
    return await over_nats(fleet, body, lambda body: json.dumps(body).encode())


WAYS = [
    *((over_http, name) for name in BODIES),
    *((over_nats, name) for name in BODIES),
    # Protobuf's schema fixes its nesting, and JSON on NATS has no raw bytes.
    *((over_grpc, name) for name in BODIES if name != "nesting"),
    *((over_nats_in_json, name) for name in ("tensors", "rank", "values", "fields", "nesting")),
]


@pytest.mark.parametrize(("send", "name"), WAYS)
async def test_a_request_is_served_up_to_a_limit_and_refused_past_it(fleet, send, name):
    assert await send(fleet, BODIES[name](False)) is None
    assert f"(--max-{name.partition(',')[0]})" in await send(fleet, BODIES[name](True))


@pytest.mark.parametrize("name", cases(SIZE))
def test_a_huge_body_is_refused_before_it_is_parsed(fleet, name):
    flag, make = cases(SIZE)[name]
    refusal, cost = refusal_of(fleet, process_of(fleet.top, "gateway"), make)
    assert ("--max-elements" if name.startswith("binary") else flag) in refusal
    # A gRPC message is counted once it is whole. Parsed, any of them would take many times its size.
    assert cost.memory < (2.5 if name.startswith("gRPC") else 0.9) * (SIZE >> 20)


@pytest.mark.parametrize(
    ("verb", "model", "reader"),
    [
        ("infer", "echo", "instance"),
        ("infer", "idle", "scheduler"),
        ("infer", "tally", "scheduler"),
        ("call", "echo", "gateway"),
    ],
)
async def test_whoever_reads_a_costly_message_on_nats_answers_without_parsing_it(fleet, verb, model, reader):
    with Cost(process_of(fleet.top, reader)) as cost:
        for name in nats_cases(""):
            answer = await nats_refusal_of(fleet, model, name, verb)
            assert answer["id"] == "r" and answer["error"]["code"] == "INVALID_ARGUMENT"
            assert "(--max-" in answer["error"]["message"]
    assert cost.memory < 30


@pytest.fixture(scope="module")
def strict(fleet):
    return ExtraGateway(fleet, "--max-header-bytes=2000", "--body-timeout=1", "--max-connections=8")


def connect(gateway, data=b""):
    link = socket.create_connection(("127.0.0.1", gateway.http_port), PATIENCE)
    link.sendall(data)
    return link


def all_from(link):
    with link, link.makefile("rb") as reader:
        return reader.read()


def test_a_head_is_served_up_to_its_limit(strict):
    assert strict.request("GET", "/v2", headers={"x-filler": "x" * 1800}).status == 200
    response = strict.request("GET", "/v2", headers={"x-filler": "x" * 2000})
    assert (response.status, "--max-header-bytes" in response.json["error"]) == (431, True)


def test_callers_who_stop_halfway_are_told_and_closed(strict):
    head = b"POST /v2/models/echo/infer HTTP/1.1\r\nhost: localhost\r\n"
    starts = [head, head + b"content-length: 9\r\n\r\n{", head + b"content-length: 999999\r\n\r\n{"]
    starts.append(head + b"transfer-encoding: chunked\r\n\r\n1\r\n{\r\n")
    for link in [connect(strict, start) for start in starts]:
        response = all_from(link)
        assert response.startswith(b"HTTP/1.1 408") and b"--body-timeout" in response


def test_a_connection_past_the_limit_is_told_and_the_next_is_served_once_there_is_room(strict):
    with contextlib.ExitStack() as stack:

        def is_turned_away():
            links = [
                stack.enter_context(connect(strict, b"GET /v2 HTTP/1.1\r\nhost: localhost\r\n\r\n")) for _ in range(9)
            ]
            return any(b"--max-connections" in link.recv(4096) for link in links)

        wait_until(is_turned_away)
    wait_until(strict.is_ready)
