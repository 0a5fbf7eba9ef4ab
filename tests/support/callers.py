"""Calls a fleet as its users do: over HTTP, as a plain producer on NATS, and with the Python client."""

import asyncio
import contextlib
import http.client
import json
import re
from dataclasses import dataclass
from urllib.parse import quote

import msgpack
import nats
import numpy as np
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families

from inferfleet.client import AsyncClient
from support.waiting import PATIENCE, wait_until


def body_of(value=1.0, rows=1, width=1, **parameters):
    """A request for the puppet model."""
    tensor = {"name": "x", "datatype": "FP32", "shape": [rows, width], "data": [value] * (rows * width)}
    return {"inputs": [tensor], **({"parameters": parameters} if parameters else {})}


def floats_in(answer):
    assert "error" not in answer, answer
    data = answer["outputs"][0]["data"]
    return data if isinstance(data, list) else np.frombuffer(data, "<f4").tolist()


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)


@dataclass
class Endpoints:
    http_port: int
    metrics_port: int
    nats_port: int
    grpc_port: int = 0

    @property
    def nats_url(self):
        return f"nats://127.0.0.1:{self.nats_port}"

    def request(self, method, path, body=None, headers=None, port=None, patience=PATIENCE):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port or self.http_port, patience)) as link:
            link.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
            response = link.getresponse()
            return Response(response.status, response.headers, response.read())

    def get(self, path):
        return self.request("GET", path)

    def infer(self, model, body, headers=None, port=None, patience=PATIENCE):
        return self.request("POST", f"/v2/models/{quote(model)}/infer", body, headers, port, patience)

    def is_ready(self, model=None):
        with contextlib.suppress(OSError):
            return self.get(f"/v2/models/{quote(model)}/ready" if model else "/v2/health/ready").status == 200
        return False

    def wait_for(self, model, instances=1):
        wait_until(lambda: self.is_ready(model) and self.metric("inferfleet_instances_ready", model) >= instances)

    def index(self):
        return self.request("POST", "/v2/repository/index").json

    def samples(self, prefix=""):
        text = self.request("GET", "/metrics", port=self.metrics_port).content.decode()
        if prefix:
            # The parser is slow, and tests ask for one figure again and again.
            text = "\n".join(line for line in text.split("\n") if line.startswith(prefix))
        # The parser would add _total to the names of Triton's counters.
        text = re.sub(r"^(# TYPE \S+) counter$", r"\1 untyped", text, flags=re.MULTILINE)
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name, model, **labels):
        wanted = {"model": model, **labels}.items()
        return sum(one.value for one in self.samples(name) if one.name == name and wanted <= one.labels.items())

    def depth(self, model):
        return self.metric("nv_inference_pending_request_count", model)

    def triton_client(self):
        return tritonclient.http.InferenceServerClient(f"127.0.0.1:{self.http_port}")

    @property
    def grpc_address(self):
        return f"127.0.0.1:{self.grpc_port}"

    def grpc_client(self):
        """The gateway needs `--grpc-port`, since tests' processes serve no gRPC by default."""
        return tritonclient.grpc.InferenceServerClient(self.grpc_address)

    def client(self, **options):
        return AsyncClient(self.nats_url, **options)

    @contextlib.asynccontextmanager
    async def producer(self, namespace="inferfleet", **access):
        connection = await nats.connect(self.nats_url, max_reconnect_attempts=-1, reconnect_time_wait=0.1, **access)
        flush_once = connection.flush

        async def flush():
            # nats-py's ping overtakes what is still in its buffer, so only a second one shows that it has arrived.
            await flush_once()
            await flush_once()

        connection.flush = flush
        try:
            yield PlainProducer(connection, namespace)
        finally:
            with contextlib.suppress(OSError):
                await connection.close()


class Sent:
    """A queued request. Awaiting it gives its next answer."""

    def __init__(self, reply, subscription):
        self.reply, self.subscription = reply, subscription

    def __await__(self):
        return self._next().__await__()

    async def _next(self):
        self.data = (await self.subscription.next_msg(PATIENCE)).data
        return json.loads(self.data) if self.data.startswith(b"{") else msgpack.unpackb(self.data)

    @property
    def has_answer(self):
        return self.subscription.pending_msgs > 0


class PlainProducer:
    """Knows nats-py, msgpack and docs/reference/nats.md, and nothing else."""

    def __init__(self, connection, namespace):
        self.connection, self._namespace = connection, namespace

    async def send(self, model, body, encode=msgpack.packb, headers=None):
        """Returns once the queue has stored it."""
        sent = await self._listen()
        await self.store(model, encode({"reply": sent.reply, **body}), headers)
        return sent

    async def send_refused(self, model, body):
        """Returns once it has been refused in place of being stored."""
        sent = await self._listen()
        data = msgpack.packb({"reply": sent.reply, **body})
        assert "error" in json.loads((await self.connection.request(f"{self._namespace}.infer.{model}", data, 10)).data)
        return sent

    async def _listen(self):
        reply = self.connection.new_inbox()
        return Sent(reply, await self.connection.subscribe(reply))

    async def store(self, model, data, headers=None):
        acknowledgement = await self.connection.request(f"{self._namespace}.infer.{model}", data, 10, headers=headers)
        assert "error" not in json.loads(acknowledgement.data)

    async def ask(self, model, body, **options):
        return await (await self.send(model, body, **options))

    async def ask_all(self, model, bodies):
        return await asyncio.gather(*[await self.send(model, body) for body in bodies])

    async def cancel(self, model, sent):
        await self.connection.publish(f"{self._namespace}.cancel.{model}", msgpack.packb({"reply": sent.reply}))
        await self.connection.flush()

    async def stored(self, model):
        """What JetStream itself counts, as an autoscaler reads it."""
        return (await self.connection.jetstream().stream_info(f"{self._namespace}_{model}")).state.messages

    async def until_held_ahead(self, model, consumer="ahead"):
        """Until an instance has taken a request that was moved."""
        jetstream = self.connection.jetstream()
        async with asyncio.timeout(PATIENCE):
            while True:
                with contextlib.suppress(nats.js.errors.NotFoundError):
                    if (await jetstream.consumer_info(f"{self._namespace}_{model}", consumer)).num_ack_pending:
                        return
                await asyncio.sleep(0.02)

    async def until_newest_is_held(self, up, model):
        """By an instance of that fleet. A request that is still on its way there cannot overtake another."""
        worker = up.events("instance is ready")[0]["instance"].partition("/")[0]
        newest = (await self.connection.jetstream().stream_info(f"{self._namespace}_{model}")).state.last_seq
        async with asyncio.timeout(PATIENCE):
            while True:
                held = await self.connection.request(f"{self._namespace}.fleet.holdings.{worker}", model.encode(), 10)
                if newest in msgpack.unpackb(held.data)[1]:
                    return
                await asyncio.sleep(0.01)
