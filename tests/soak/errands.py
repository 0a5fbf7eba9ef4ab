"""What the soak's callers do, again and again. Each errand checks its own answers."""

import asyncio
import contextlib
import gzip
import json
import uuid

import aiohttp
import grpc
import msgpack
import numpy as np
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from inferfleet.client import InferenceError
from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, python_model
from support.pipelines import Streamer, X, chain, ensemble, numbers_in, read_all, stream_body
from support.rpc import first_value, message_of
from support.sequences import STATE, Tally, output, step
from support.waiting import PATIENCE

# Large enough to travel by ticket.
WIDE = 150_000
_QUICK = """
    class TritonPythonModel:
        def execute(self, requests):
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy() + 1)]) for r in requests]
"""
_GRPC_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
# Each with the seconds that its caller rests in between.
ERRANDS = {}


def write_models(repository):
    batching = "max_batch_size: 32 dynamic_batching {}"
    python_model(repository, "quick", X_TO_Y + batching, _QUICK)
    Puppet(repository)
    Streamer(repository)
    ensemble(repository, "pair", chain("quick", "quick"), max_batch_size=32)
    slots = f"max_sequence_idle_microseconds: 5000000 oldest {{ max_candidate_sequences: 64 }} {STATE}"
    Tally(repository, "tally", slots, tombstone_microseconds=5_000_000)


class Callers:
    """Connections that last for the whole run."""

    def __init__(self, fleet, http, stub, producer, client):
        self.fleet, self.http, self.stub, self.producer, self.client = fleet, http, stub, producer, client

    @classmethod
    @contextlib.asynccontextmanager
    async def of(cls, fleet):
        async with (
            aiohttp.ClientSession(f"http://127.0.0.1:{fleet.http_port}") as http,
            grpc.aio.insecure_channel(fleet.grpc_address, _GRPC_OPTIONS) as channel,
            fleet.producer() as producer,
            fleet.client() as client,
        ):
            yield cls(fleet, http, GRPCInferenceServiceStub(channel), producer, client)

    async def post(self, model, body, verb="infer", **headers):
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        async with self.http.post(f"/v2/models/{model}/{verb}", data=data, headers=headers) as response:
            return response.status, await response.read()

    @contextlib.asynccontextmanager
    async def sending(self, model, body):
        sent = await self.producer.send(model, body)
        try:
            yield sent
        finally:
            await sent.subscription.unsubscribe()

    async def ask(self, model, body):
        async with self.sending(model, body) as sent:
            return await sent


def errand(rest):
    def register(function):
        ERRANDS[function] = rest
        return function

    return register


async def code_of(call):
    try:
        await call
    except grpc.aio.AioRpcError as error:
        return error.code().name
    except InferenceError as error:
        return error.code.value
    return "OK"


@errand(0.1)
async def small_over_http(callers, dice):
    """Together, so that they are packed."""
    answers = await asyncio.gather(*(callers.post("quick", {**body_of(n), "id": uuid.uuid4().hex}) for n in range(8)))
    assert [floats_in(json.loads(content)) for _, content in answers] == [[n + 1] for n in range(8)]


@errand(0.1)
async def small_over_grpc(callers, dice):
    calls = [callers.stub.ModelInfer(message_of("quick", n, width=dice.randint(1, 3000))) for n in range(3)]
    assert [first_value(answer) for answer in await asyncio.gather(*calls)] == [1, 2, 3]


@errand(0.1)
async def small_on_nats(callers, dice):
    assert floats_in(await callers.ask("quick", body_of())) == [2]
    answer = await callers.producer.connection.request("inferfleet.call.quick", msgpack.packb(body_of()), PATIENCE)
    assert floats_in(msgpack.unpackb(answer.data)) == [2]


@errand(1)
async def large(callers, dice):
    x = np.ones((1, WIDE + dice.randrange(1000)), np.float32)
    assert (await callers.client.infer("quick", {"x": x}))["y"].sum() == 2 * x.size
    assert first_value(await callers.stub.ModelInfer(message_of("quick", width=x.size))) == 2
    entry = {"name": "x", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    headers = {"Inference_Header_Content_Length": str(len(head))}
    for data, more in ((head + x.tobytes(), {}), (gzip.compress(head + x.tobytes(), 1), {"Content_Encoding": "gzip"})):
        assert (await callers.post("quick", data, **headers, **more))[1].endswith((x + 1).tobytes())


@errand(0.5)
async def sequences(callers, dice):
    """Some are left to idle out."""
    key, ends = dice.randrange(1, 1 << 60), dice.random() < 0.8
    assert output(await callers.ask("tally", step(key, 1, start=True))) == 1
    assert output(json.loads((await callers.post("tally", step(key, 2)))[1])) == 3
    assert output(await callers.ask("tally", step(key, 3, end=ends))) == 6


@errand(0.5)
async def streams(callers, dice):
    assert await numbers_in(callers.client.stream("streamer", X, parameters={"count": 5})) == [0, 1, 2, 3, 4]
    assert (await callers.post("streamer", {"x": [1], "count": 4}, "generate_stream"))[1].count(b"data:") == 4
    async with callers.sending("streamer", stream_body()) as sent:
        assert "error" not in (await read_all(sent))[-1]
    call = callers.stub.ModelStreamInfer(iter([message_of("quick", 1), message_of("quick", 1)]))
    assert [first_value(one.infer_response) async for one in call] == [2, 2]


@errand(1)
async def streams_left_halfway(callers, dice):
    orders = {"count": 10**6, "thread": True, "width": dice.choice([1, 50_000])}
    async with contextlib.aclosing(callers.client.stream("streamer", X, parameters=orders)) as stream:
        assert (await anext(stream))["y"][0] == 0
    async with callers.http.post(
        "/v2/models/streamer/generate_stream", json={"x": [1], **orders, "width": 1}
    ) as events:
        assert (await events.content.readline()).startswith(b"data:")


@errand(0.2)
async def ensembles(callers, dice):
    x = np.ones((1, WIDE if dice.random() < 0.1 else 1), np.float32)
    assert (await callers.client.infer("pair", {"x": x}))["y"][0, 0] == 3


@errand(0.5)
async def cancels(callers, dice):
    """The model holds each until it is cancelled."""
    width = dice.choice([1, 40_000])
    async with callers.sending("puppet", body_of(gate="never")) as sent:
        calls = [callers.post("puppet", body_of(width=width, gate="never"))]
        calls.append(callers.stub.ModelInfer(message_of(width=width, gate="never")))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*calls), dice.uniform(0.001, 0.1))
        await callers.producer.cancel("puppet", sent)
        assert (await sent).get("error", {"code": "CANCELLED"})["code"] == "CANCELLED"


@errand(0.5)
async def timeouts(callers, dice):
    late = {"gate": "never", "timeout": 20_000}
    assert (await callers.post("puppet", body_of(**late)))[0] in (200, 503, 504)
    codes = ("OK", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")
    assert await code_of(callers.stub.ModelInfer(message_of(gate="never"), timeout=0.02)) in codes
    assert (await callers.ask("puppet", body_of(**late))).get("error", {"code": "OK"})["code"] in codes


@errand(0.2)
async def bad_input(callers, dice):
    name = uuid.uuid4().hex
    assert (await callers.post(name, body_of()))[0] == 404
    assert (await callers.post("quick", dice.choice([b"{", b"[" * 100_000, dice.randbytes(300)])))[0] == 400
    assert await code_of(callers.stub.ModelInfer(message_of(name))) == "NOT_FOUND"
    wrong = {"inputs": [{"name": name, "datatype": "FP32", "shape": [1], "data": [1]}]}
    assert (await callers.ask("quick", wrong))["error"]["code"] == "INVALID_ARGUMENT"
    assert "error" in await callers.ask("tally", step(name))
    await callers.producer.store("quick", dice.randbytes(50))


@errand(1)
async def a_model_that_raises(callers, dice):
    assert (await callers.post("puppet", body_of(**{"raise": uuid.uuid4().hex})))[0] == 500
    # Or its process would be replaced in the end.
    assert (await callers.post("puppet", body_of()))[0] == 200


@errand(0.3)
async def passing_connections(callers, dice):
    head = b"POST /v2/models/quick/infer HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
    body = json.dumps(body_of()).encode()
    for data in (b"", head[:20], head % 10**6 + b" " * 50_000, head % len(body) + body):
        _, writer = await asyncio.open_connection("127.0.0.1", callers.fleet.http_port)
        writer.write(data)
        await writer.drain()
        dice.choice([writer.close, writer.transport.abort])()
    async with grpc.aio.insecure_channel(callers.fleet.grpc_address, _GRPC_OPTIONS) as channel:
        assert first_value(await GRPCInferenceServiceStub(channel).ModelInfer(message_of("quick"))) == 2
    async with callers.fleet.client() as client:
        assert (await client.infer("quick", {"x": np.ones((1, 1), np.float32)}))["y"][0, 0] == 2


@errand(5)
async def watching(callers, dice):
    for path in ("/v2/models/stats", "/v2/fleet/queues", "/v2/models/quick/config", "/v2/health/ready"):
        async with callers.http.get(path) as response:
            assert response.status == 200, await response.text()
    assert await asyncio.to_thread(callers.fleet.samples, "nv_inference_count")
