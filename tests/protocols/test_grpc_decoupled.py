"""Decoupled models through a gateway: ModelStreamInfer, generate and generate_stream."""

import contextlib
import http.client
import json
import time

import grpc
import msgpack
import pytest

from support.callers import body_of
from support.models import X_TO_Y, python_model
from support.rpc import ExtraGateway, OpenStream, first_value, is_final, message_of, stub_for
from support.waiting import PATIENCE, wait_until

COUNTER = """
    import threading
    import time
    from pathlib import Path

    class TritonPythonModel:
        def initialize(self, args):
            self.folder = Path(args["model_repository"]).parent.parent

        def execute(self, requests):
            for request in requests:
                threading.Thread(target=self.count, args=(request, request.get_response_sender())).start()

        def count(self, request, sender):
            orders, name = json.loads(request.parameters()), request.request_id()
            for number in range(orders["count"]):
                while number == orders.get("pause_at") and not (self.folder / f"{name}.go").exists():
                    if sender.is_cancelled():
                        break
                    time.sleep(0.002)
                if sender.is_cancelled():
                    (self.folder / f"{name}.cancelled").touch()
                    break
                y = pb_utils.Tensor("y", np.full((1, orders.get("floats", 1)), number, np.float32))
                error = pb_utils.TritonError("unlucky", pb_utils.TritonError.INVALID_ARG)
                is_bad = number == orders.get("fail_at")
                sender.send(pb_utils.InferenceResponse(error=error) if is_bad else pb_utils.InferenceResponse([y]))
                with (self.folder / f"{name}.sent").open("a") as file:
                    file.write(".")
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    config = X_TO_Y + "max_batch_size: 4 model_transaction_policy { decoupled: true }"
    python_model(shared_cluster.repository, "counter", config, COUNTER)
    python_model(
        shared_cluster.repository, "ordered", config + " dynamic_batching { preserve_ordering: true }", COUNTER
    )
    top = shared_cluster.up("--grpc-port", shared_cluster.grpc_port)
    yield shared_cluster
    assert [line for line in top.events() if line["level"] == "error" and line["role"] == "gateway"] == []


@pytest.fixture
def stub(fleet):
    with stub_for(fleet) as stub:
        yield stub


def sent(fleet, name):
    file = fleet.folder / f"{name}.sent"
    return file.stat().st_size if file.exists() else 0


def was_cancelled(fleet, name):
    return (fleet.folder / f"{name}.cancelled").exists()


def settled(count):
    """Once it has stopped rising. On a slow machine that is early, which only makes a bound easier to keep."""
    before = wait_until(count)
    time.sleep(0.3)
    return before if count() == before else settled(count)


def summary(message):
    response = message.infer_response
    return response.id, message.error_message or (first_value(response) if response.outputs else None)


@contextlib.contextmanager
def events_from(endpoints, **fields):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", endpoints.http_port, PATIENCE)) as link:
        link.request("POST", "/v2/models/counter/generate_stream", json.dumps({"x": 1, **fields}))
        with link.getresponse() as response:
            yield (json.loads(line.removeprefix(b"data: ")) for line in response if line.strip())


async def test_calls_that_take_one_answer_refuse_a_decoupled_model(fleet, stub):
    words = "doesn't support models with decoupled transaction policy"
    response = fleet.infer("counter", body_of())
    assert (response.status, response.json["error"]) == (501, f"HTTP end point {words}")
    with pytest.raises(grpc.RpcError) as raised:
        stub.ModelInfer(message_of("counter"))
    assert (raised.value.code().name, raised.value.details()) == ("UNIMPLEMENTED", f"ModelInfer RPC {words}")
    async with fleet.producer() as producer:
        answer = await producer.connection.request("inferfleet.call.counter", msgpack.packb(body_of()), PATIENCE)
    assert words in msgpack.unpackb(answer.data)["error"]["message"]


def test_responses_come_in_order_and_an_empty_final_one_only_on_request(stub):
    with OpenStream(stub) as stream:
        stream.send(message_of("counter", id="plain", count=300), message_of("counter", id="silent", count=0))
        stream.send(message_of("counter", id="marked", count=3, fail_at=1, triton_enable_empty_final_response=True))
        found = [(*summary(message), is_final(message)) for message in stream.finish()]
    assert [row for row in found if row[0] != "marked"] == [("plain", number, False) for number in range(300)]
    assert [row[1:] for row in found if row[0] == "marked"] == [
        (0, False),
        ("unlucky", False),
        (2, False),
        (None, True),
    ]


def test_requests_overtake_each_other_unless_the_model_preserves_ordering(fleet, stub):
    with OpenStream(stub) as stream:
        stream.send(message_of("counter", id="slow", count=1, pause_at=0), message_of("counter", id="quick", count=1))
        assert summary(stream.read()) == ("quick", 0)
        (fleet.folder / "slow.go").touch()
        assert summary(stream.read()) == ("slow", 0)
        stream.send(message_of("ordered", id="1st", count=2, pause_at=1))
        stream.send(message_of("ordered", id="2nd", count=501, pause_at=500))
        wait_until(lambda: sent(fleet, "2nd") == 500)
        (fleet.folder / "1st.go").touch()
        assert [summary(stream.read()) for _ in range(502)] == [
            ("1st", 0),
            ("1st", 1),
            *(("2nd", n) for n in range(500)),
        ]
        (fleet.folder / "2nd.go").touch()
        assert list(map(summary, stream.finish())) == [("2nd", 500)]


def test_a_grpc_caller_who_does_not_read_holds_the_model_back_and_loses_nothing(fleet):
    with stub_for(fleet, ("grpc.http2.bdp_probe", 0)) as stub, OpenStream(stub) as stream:
        stream.send(message_of("counter", id="unread", count=600, floats=25_000))
        assert settled(lambda: sent(fleet, "unread")) < 400
        assert [first_value(message.infer_response) for message in stream.finish()] == list(range(600))


def test_an_http_caller_who_does_not_read_holds_the_model_back_and_loses_nothing(fleet):
    with events_from(fleet, id="unheard", count=600, floats=10_000) as events:
        assert settled(lambda: sent(fleet, "unheard")) < 400
        assert [event["y"][0] for event in events] == list(range(600))


@pytest.mark.parametrize("orders", [{"count": 2, "pause_at": 1}, {"count": 1 << 30, "floats": 10_000}], ids=str)
def test_a_caller_who_leaves_cancels_the_stream(fleet, stub, orders):
    name = f"left-{orders['count']}"
    with OpenStream(stub) as stream, events_from(fleet, id=f"{name}-http", **orders) as events:
        stream.send(message_of("counter", id=name, **orders))
        assert summary(stream.read()) == (name, 0) and next(events)["id"] == f"{name}-http"
    wait_until(lambda: was_cancelled(fleet, name) and was_cancelled(fleet, f"{name}-http"))


def test_with_triton_grpc_error_an_error_ends_the_stream_and_its_requests(fleet, stub):
    with OpenStream(stub, metadata=[("triton_grpc_error", "true")]) as stream:
        stream.send(message_of("counter", id="ended", count=3, fail_at=1, pause_at=2))
        assert summary(stream.read()) == ("ended", 0)
        with pytest.raises(grpc.RpcError, match="unlucky"):
            stream.read()
        wait_until(lambda: was_cancelled(fleet, "ended"))


def test_generate_needs_exactly_one_response_and_generate_stream_takes_any_number(fleet):
    def generate(verb, **orders):
        return fleet.request("POST", f"/v2/models/counter/{verb}", {"x": 1, **orders})

    assert generate("generate", count=1).json["y"] == 0
    for response in (generate("generate", count=0), generate("generate", count=1 << 30, id="endless")):
        assert (response.status, "exactly 1 response" in response.json["error"]) == (500, True)
    wait_until(lambda: was_cancelled(fleet, "endless"))
    for orders, expected in [
        ({"count": 0}, (200, b"")),
        ({"count": 1, "fail_at": 0}, (400, b'data: {"error":"unlucky"}\n\n')),
    ]:
        response = generate("generate_stream", **orders)
        assert (response.status, response.content) == expected
    with events_from(fleet, count=3, fail_at=1) as events:
        assert [event.get("error", event.get("y")) for event in events] == [0, "unlucky", 2]


def test_open_streams_finish_when_a_gateway_drains(fleet):
    gateway, orders = ExtraGateway(fleet), {"count": 50, "pause_at": 1}
    with stub_for(gateway) as stub, OpenStream(stub) as stream, events_from(gateway, id="drain", **orders) as events:
        stream.send(message_of("counter", id="drain", **orders))
        assert summary(stream.read())[1] == next(events)["y"] == 0
        gateway.process.popen.terminate()
        wait_until(lambda: not gateway.is_ready())
        (fleet.folder / "drain.go").touch()
        assert [event["y"] for event in events] == [summary(stream.read())[1] for _ in range(49)] == list(range(1, 50))
        assert gateway.process.popen.wait(PATIENCE) == 0


def test_a_gateway_gives_up_on_streams_that_stall_or_outlast_its_drain(fleet):
    gateway = ExtraGateway(fleet, "--stall-timeout", 1, "--drain-timeout", 0.1)
    endless = {"count": 1 << 30, "floats": 25_000}
    with stub_for(gateway) as stub, OpenStream(stub) as stream, events_from(gateway, id="stall-http", **endless):
        stream.send(message_of("counter", id="stall", **endless))
        wait_until(lambda: was_cancelled(fleet, "stall") and was_cancelled(fleet, "stall-http"))
    orders = {"count": 2, "pause_at": 1}
    with (
        stub_for(gateway) as stub,
        OpenStream(stub) as stream,
        events_from(gateway, id="late-http", **orders) as events,
    ):
        stream.send(message_of("counter", id="late", **orders))
        assert summary(stream.read())[1] == next(events)["y"] == 0
        assert gateway.process.stop() == 0
        assert summary(stream.read())[1] == next(events)["error"] == "the gateway stopped before the answer came"
    wait_until(lambda: was_cancelled(fleet, "late") and was_cancelled(fleet, "late-http"))
    assert len(gateway.process.log.splitlines()) == 1, gateway.process.log
