"""The NATS subjects, as a producer with nats-py and msgpack sees them."""

import asyncio
import json

import msgpack
import numpy as np
import pytest

from support.callers import body_of, floats_in
from support.models import Puppet
from support.waiting import PATIENCE, until

PRIORITIES = "max_batch_size: 1 dynamic_batching { priority_levels: 2 default_priority_level: 2 }"


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository = shared_cluster.repository
    shared_cluster.puppet = Puppet(repository)
    shared_cluster.ranked = Puppet(repository, "ranked", PRIORITIES)
    Puppet(repository, "two.versions ż", "max_batch_size: 8 version_policy { all {} }", versions=(1, 5))
    Puppet(repository, "unstaffed")
    shared_cluster.process = shared_cluster.up("--models", "puppet,ranked,two.versions ż")
    return shared_cluster


@pytest.fixture
async def producer(fleet):
    async with fleet.producer() as producer:
        yield producer


def as_json(body):
    return json.dumps(body).encode()


async def emptied(producer, model):
    async with asyncio.timeout(PATIENCE):
        while await producer.stored(model):
            await asyncio.sleep(0.01)


async def test_an_answer_has_the_documented_fields(producer):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": np.float32([1, 2]).tobytes()}
    body = {"id": "a", "inputs": [tensor], "outputs": [{"name": "y"}], "format": 1, "unknown": [1], 5: 6}
    answer = await producer.ask("puppet", body | {"inputs": [tensor | {"parameters": []}]})
    assert (answer["id"], answer["model_name"], answer["model_version"]) == ("a", "puppet", "1")
    assert answer["outputs"] == [{**tensor, "name": "y", "data": np.float32([2, 3]).tobytes()}]
    stages = {"queue_us", "compute_input_us", "compute_infer_us", "compute_output_us"}
    assert answer["served"].keys() == {"instance", "batch_size", *stages}


async def test_json_is_answered_in_json(producer):
    sent = await producer.send("puppet", body_of(4), encode=as_json)
    await sent
    assert json.loads(sent.data)["outputs"][0]["data"] == [5]


@pytest.mark.parametrize(("encode", "decode"), [(msgpack.packb, msgpack.unpackb), (as_json, json.loads)])
async def test_call_is_ordinary_request_and_reply(producer, encode, decode):
    async def call(model, data):
        return decode((await producer.connection.request(f"inferfleet.call.{model}", data, PATIENCE)).data)

    assert floats_in(await call("puppet", encode(body_of(7)))) == [8]
    assert (await call("nobody", encode(body_of())))["error"]["code"] == "NOT_FOUND"
    assert (await call("puppet", encode(body_of())[:-3]))["error"]["code"] == "INVALID_ARGUMENT"


async def test_the_subject_decides_the_version_and_escapes_the_name(producer):
    model = "two~2Eversions~20~C5~BC"
    assert floats_in(await producer.ask(model, body_of(0))) == [5]
    assert floats_in(await producer.ask(f"{model}.v1", body_of(0))) == [1]
    assert (await producer.ask(f"{model}.v5", {**body_of(), "model_version": "5"}))["model_name"] == "two.versions ż"
    assert "disagrees" in (await producer.ask(f"{model}.v5", {**body_of(), "model_version": "1"}))["error"]["message"]


async def test_the_subject_decides_the_priority(fleet, producer):
    first = await producer.send("ranked", {**body_of(gate="go"), "id": "first"})
    await until(lambda: fleet.ranked.started)
    later = [await producer.send(lane, {**body_of(), "id": lane}) for lane in ("ranked", "ranked.p2", "ranked.p1")]
    await producer.until_newest_is_held(fleet.process, "ranked")
    fleet.ranked.open("go")
    await asyncio.gather(first, *later)
    assert fleet.ranked.started == ["first", "ranked.p1", "ranked", "ranked.p2"]


@pytest.mark.parametrize(
    ("model", "body", "code", "cause"),
    [
        ("puppet", {"inputs": 3}, "INVALID_ARGUMENT", "Expected `array`, got `int` - at `$.inputs`"),
        ("puppet", body_of(rows=9), "INVALID_ARGUMENT", "batch-size"),
        ("puppet", {**body_of(), "format": 2}, "UNIMPLEMENTED", "reads format 1"),
        ("puppet", {**body_of(), "model_name": "other"}, "INVALID_ARGUMENT", "the subject names"),
        ("puppet", {**body_of(), "ticket": "/etc/passwd"}, "INVALID_ARGUMENT", "a ticket needs"),
        ("puppet", body_of(priority=1), "INVALID_ARGUMENT", "disagrees"),
        ("puppet.v9", body_of(), "NOT_FOUND", "version 9"),
        ("puppet.p1", body_of(), "INVALID_ARGUMENT", "no priority level 1"),
        ("puppet.what.ever", body_of(), "INVALID_ARGUMENT", "must end in"),
        ("unstaffed", body_of(timeout=1000), "DEADLINE_EXCEEDED", "timeout expired: no worker runs this model"),
    ],
)
async def test_a_request_that_cannot_run_is_told_why_and_leaves_the_queue(producer, model, body, code, cause):
    answer = await producer.ask(model, {**body, "id": 7})
    assert (answer["id"], answer["error"]["code"]) == (7, code) and cause in answer["error"]["message"], answer
    await emptied(producer, model.partition(".")[0])


@pytest.mark.parametrize("model", ["puppet", "unstaffed"])
async def test_invalid_messages_are_counted_and_dropped_and_harm_nobody(fleet, producer, model):
    replies = [None, 7, "", "_INBOX.>", "_INBOX.a b", "_INBOX.a\r\nPUB x 0", "$JS.API.STREAM.DELETE.inferfleet_puppet"]
    garbage = [b"", b"\xc1", b"{", b"\xff" * 1000, msgpack.packb([1]), b"\x81\x90\x01", b"\x91" * 100_000]
    garbage += [msgpack.packb({**body_of(), "reply": reply}) for reply in replies]
    before = fleet.metric("inferfleet_rubbish_total", model)
    for data in garbage:
        await producer.store(model, data)
        assert floats_in(await producer.ask("puppet", body_of())) == [2]
    await emptied(producer, model)
    await until(lambda: fleet.metric("inferfleet_rubbish_total", model) == before + len(garbage))
    assert fleet.metric("inferfleet_instance_restarts_total", model) == 0


async def test_broken_headers_and_subjects_stop_no_reader(fleet, producer):
    _, writer = await asyncio.open_connection("127.0.0.1", fleet.nats_port)
    writer.write(b'CONNECT {"headers":true,"verbose":false}\r\n')
    for verb in (b"infer", b"call", b"cancel"):
        writer.write(b"PUB inferfleet.%b.puppet.\xff _INBOX.\xfe 1\r\nx\r\n" % verb)
        for header in (b"NATS/1.0", b"NATS/1.0 \r\n\r\n", b"NATS/1.0 408\r\n\r\n", b"NATS/1.0\r\n\xff: \xfe\r\n\r\n"):
            writer.write(
                b"HPUB inferfleet.%b.puppet _INBOX.a %d %d\r\n%b\r\n" % (verb, len(header), len(header), header)
            )
    await writer.drain()
    assert floats_in(await producer.ask("puppet", body_of())) == [2]
    await emptied(producer, "puppet")
    assert fleet.infer("puppet", body_of()).status == 200
    assert fleet.metric("inferfleet_instance_restarts_total", "puppet") == 0
    writer.close()


async def test_a_cancelled_request_leaves_the_queue_with_no_worker_up(fleet, producer):
    first, second = [await producer.send("unstaffed", body_of()) for _ in range(2)]
    assert fleet.depth("unstaffed") == 2
    await producer.cancel("unstaffed", second)
    assert (await second)["error"]["code"] == "CANCELLED"
    await until(lambda: fleet.depth("unstaffed") == 1)
    await producer.cancel("unstaffed", first)
    await emptied(producer, "unstaffed")


async def test_requests_that_are_cancelled_or_expire_behind_a_busy_model_never_run(fleet, producer):
    running = await producer.send("puppet", {**body_of(gate="busy"), "id": "running"})
    await until(lambda: "running" in fleet.puppet.started)
    # More than the instance holds, so that some are still in the queue.
    unwanted = [await producer.send("puppet", {**body_of(), "id": "unwanted"}) for _ in range(300)]
    late = await producer.send("puppet", {**body_of(timeout=1000), "id": "unwanted"})
    for sent in unwanted:
        await producer.cancel("puppet", sent)
    assert {answer["error"]["code"] for answer in await asyncio.gather(*unwanted)} == {"CANCELLED"}
    assert (await late)["error"]["code"] == "DEADLINE_EXCEEDED"
    fleet.puppet.open("busy")
    assert floats_in(await running) == [2]
    await emptied(producer, "puppet")
    assert "unwanted" not in fleet.puppet.started


def plain_body(value=1.0, **changes):
    """It uses no feature, so an instance checks only the first of its form in full."""
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": np.float32([value, value]).tobytes()}
    return {"inputs": [tensor | changes]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (plain_body(data=b"1234"), "needs 8 bytes, got 4"),
        (plain_body(data="12345678"), "must be a list or raw bytes"),
        (plain_body(shape=[2]), "unexpected shape"),
        (plain_body(shape=[-1, -2]), "whole numbers from 0"),
        (plain_body(datatype="INT32"), "expects 'FP32'"),
        (plain_body(name="z"), "unexpected inference input"),
        ({"inputs": plain_body()["inputs"] * 2}, "given twice"),
        ({**plain_body(), "tenant": "t" * 129}, "'tenant' must be"),
    ],
)
async def test_a_plain_request_is_not_let_in_for_looking_like_a_sound_one(producer, body, cause):
    before, refused, after = await producer.ask_all("puppet", [plain_body(1), body, plain_body(2)])
    assert (floats_in(before), floats_in(after)) == ([2, 2], [3, 3])
    assert refused["error"]["code"] == "INVALID_ARGUMENT" and cause in refused["error"]["message"]


async def test_a_plain_request_whose_cancel_came_first_never_runs(fleet, producer):
    await producer.ask("puppet", plain_body())
    sent = await producer._listen()
    await producer.cancel("puppet", sent)
    await producer.store("puppet", msgpack.packb({"reply": sent.reply, "id": "unwanted", **plain_body()}))
    assert (await sent)["error"]["code"] == "CANCELLED" and "unwanted" not in fleet.puppet.started
