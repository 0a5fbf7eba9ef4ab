"""`inferfleet.client`, and tensors far over NATS's message limit."""

import asyncio
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import psutil
import pytest
from tritonclient.http import InferInput

from inferfleet.client import AsyncClient, Client, InferenceError
from support.models import Puppet, echo_model
from support.ports import free_port
from support.waiting import until, wait_until

ONE = {"x": np.ones((1, 1), np.float32)}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    echo_model(shared_cluster.repository)
    shared_cluster.puppet = Puppet(shared_cluster.repository)
    shared_cluster.process = shared_cluster.up()
    return shared_cluster


@pytest.fixture(scope="module")
def hundred_megabytes():
    return np.random.default_rng(0).integers(0, 1 << 32, (25, 1 << 20), dtype=np.uint32)


def tickets_held(processes):
    held = []
    for process in processes:
        for descriptor in os.scandir(f"/proc/{process.pid}/fd"):
            held += [path for path in [os.path.realpath(descriptor)] if "memfd:inferfleet-" in path]
    return [path for path in held if "ledger" not in path]


async def test_arrays_go_in_and_come_out(fleet):
    inputs = {"FP16": np.float16([[1.5, np.inf]]), "BYTES": [["ż", b"\0\xff\0"]], "INT64": np.arange(6).reshape(2, 3).T}
    async with fleet.client() as client:
        result = await client.infer("echo", inputs, request_id="mine")
    assert result["FP16_out"].tolist() == [[1.5, np.inf]]
    assert result["BYTES_out"].tolist() == [["ż".encode(), b"\0\xff\0"]]
    assert result["INT64_out"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (result.id, result.model_version, result.batch_size) == ("mine", 1, 1)
    assert result.timings.keys() == {"queue", "compute_input", "compute_infer", "compute_output"}


def test_threads_share_a_synchronous_client(fleet):
    with Client(fleet.nats_url) as client, ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda n: client.infer("puppet", {"x": np.float32([[n]])}, outputs=["y"]), range(50))
        assert [{name: array.item() for name, array in r.items()} for r in results] == [{"y": n + 1} for n in range(50)]


@pytest.mark.parametrize(
    ("model", "inputs", "options", "code"),
    [
        ("nobody", ONE, {}, "NOT_FOUND"),
        ("puppet", ONE, {"version": 2}, "NOT_FOUND"),
        ("puppet", ONE, {"version": "newest"}, "INVALID_ARGUMENT"),
        ("puppet", ONE, {"timeout": "1s"}, "INVALID_ARGUMENT"),
        ("puppet", {"x": [[1.0]]}, {}, "INVALID_ARGUMENT"),
        ("puppet", {"x": np.ones((1, 1), complex)}, {}, "INVALID_ARGUMENT"),
        ("puppet", ONE, {"parameters": {"gate": "never"}, "timeout": 0.05}, "DEADLINE_EXCEEDED"),
        ("puppet", ONE, {"parameters": {"raise": "no"}}, "INTERNAL"),
    ],
)
async def test_a_failure_is_raised_with_its_code(fleet, model, inputs, options, code):
    async with fleet.client() as client:
        with pytest.raises(InferenceError) as raised:
            await client.infer(model, inputs, **options)
    assert raised.value.code == code


async def test_arguments_may_be_given_as_tritonclient_and_numpy_give_them(fleet):
    async with fleet.client() as client:
        options = {"version": "", "timeout": None, "request_id": uuid.UUID(int=1), "parameters": {"k": np.int64(1)}}
        result = await client.infer("puppet", ONE, **options)
    assert (result.parameters["k"], result.parameters["saw_id"]) == (1, str(uuid.UUID(int=1)))


async def test_an_absent_broker_is_named():
    url = f"nats://127.0.0.1:{free_port()}"
    with pytest.raises(InferenceError, match=f"UNAVAILABLE: cannot reach NATS at {url}"):
        await AsyncClient(url, connect_timeout=0.2).infer("puppet", ONE)


async def test_cancelling_the_task_cancels_the_request(fleet):
    async with fleet.client() as client:
        task = asyncio.ensure_future(client.infer("puppet", ONE, parameters={"gate": "never"}, request_id="unwanted"))
        await until(lambda: "unwanted" in fleet.puppet.started)
        task.cancel()
        assert (await client.infer("puppet", ONE))["y"].item() == 2
    assert fleet.metric("nv_inference_request_failure", "puppet", reason="CANCELED") == 1


@pytest.mark.parametrize("is_same_host", [True, False])
async def test_100_megabytes_go_in_and_come_out(fleet, hundred_megabytes, is_same_host):
    # Other tests have run in this process.
    earlier = len(tickets_held([psutil.Process()]))
    async with fleet.client(shared_memory=is_same_host) as client, fleet.producer() as producer:
        assert producer.connection.max_payload == 1 << 20
        result = await client.infer("echo", {"UINT32": hundred_megabytes})
        assert (result["UINT32_out"] == hundred_megabytes).all()
        await until(lambda: not tickets_held(fleet.process.descendants()))
        await until(lambda: len(tickets_held([psutil.Process()])) <= earlier)


def echo_over_http(cluster, array):
    with cluster.triton_client() as triton:
        given = InferInput("UINT32", list(array.shape), "UINT32").set_data_from_numpy(array)
        return triton.infer("echo", [given]).as_numpy("UINT32_out")


def test_100_megabytes_go_through_a_gateway_on_the_same_host(fleet, hundred_megabytes):
    assert (echo_over_http(fleet, hundred_megabytes) == hundred_megabytes).all()
    wait_until(lambda: not tickets_held(fleet.process.descendants()))


def test_100_megabytes_go_through_a_gateway_that_shares_no_memory_with_the_worker(cluster, hundred_megabytes):
    echo_model(cluster.repository)
    cluster.nats(), cluster.scheduler(), cluster.gateway("--shared-memory=no"), cluster.worker("--shared-memory=no")
    cluster.wait_for("echo")
    assert (echo_over_http(cluster, hundred_megabytes) == hundred_megabytes).all()


async def test_a_plain_producer_can_hold_and_redeem_tickets(fleet):
    data = os.urandom(3 << 20)
    async with fleet.producer() as producer:
        connection = producer.connection

        async def serve(message):
            ask = msgpack.unpackb(message.data)
            await message.respond(data[ask["offset"] : ask["offset"] + ask["size"]])

        ticket = {"id": os.urandom(16).hex(), "holder": connection.new_inbox(), "size": len(data)}
        await connection.subscribe(ticket["holder"], cb=serve)
        tensor = {"name": "UINT8", "datatype": "UINT8", "shape": [3, 1 << 20]}
        tensor["parameters"] = {"binary_data_size": len(data)}
        theirs = (await producer.ask("echo", {"inputs": [tensor], "ticket": ticket}))["ticket"]
        back = b""
        while len(back) < theirs["size"]:
            ask = {"id": theirs["id"], "offset": len(back), "size": 1 << 19}
            back += (await connection.request(theirs["holder"], msgpack.packb(ask), 10)).data
        await connection.publish(theirs["holder"], msgpack.packb({"id": theirs["id"], "release": True}))
        assert back == data
        await until(lambda: not tickets_held(fleet.process.descendants()))
        gone = {**ticket, "holder": connection.new_inbox()}
        failure = await producer.ask("echo", {"inputs": [tensor], "ticket": gone})
        assert "holder no longer has them" in failure["error"]["message"]
