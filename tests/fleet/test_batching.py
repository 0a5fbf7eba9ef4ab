"""Batching, as callers and models see it through real queues."""

import asyncio
import json
from collections import Counter

import numpy as np
import pytest

from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, python_model
from support.waiting import PATIENCE, until

HOUR = "max_queue_delay_microseconds: 3600000000"
CONFIGS = {
    "eager": "max_batch_size: 8 dynamic_batching {}",
    "patient": f"max_batch_size: 8 dynamic_batching {{ {HOUR} }}",
    "choosy": f"max_batch_size: 8 dynamic_batching {{ preferred_batch_size: [ 3 ] {HOUR} }}",
    "brief": "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 200000 }",
    "unbatched": "max_batch_size: 8",
    "eager_pair": "max_batch_size: 4 dynamic_batching {} instance_group { count: 2 }",
    "patient_trio": f"max_batch_size: 4 dynamic_batching {{ {HOUR} }} instance_group {{ count: 3 }}",
}
QUICK = """
    class TritonPythonModel:
        def execute(self, requests):
            xs = [request.inputs()[0].as_numpy() for request in requests]
            if any((x < 0).any() for x in xs):
                raise ValueError("negative")
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x + 1)]) for x in xs]
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    shared_cluster.models = {name: Puppet(shared_cluster.repository, name, text) for name, text in CONFIGS.items()}
    python_model(shared_cluster.repository, "quick", X_TO_Y + "max_batch_size: 64 dynamic_batching {}", QUICK)
    shared_cluster.up()
    shared_cluster.wait_for("eager_pair", 2), shared_cluster.wait_for("patient_trio", 3)
    return shared_cluster


@pytest.fixture
async def producer(fleet):
    async with fleet.producer() as producer:
        yield producer


def sizes_of(answers):
    return [answer["served"]["batch_size"] for answer in answers]


async def behind_a_busy_instance(fleet, producer, model, bodies):
    """The answers to requests that queue up while the model is held."""
    gate, puppet = producer.connection.new_inbox(), fleet.models[model]
    first = await producer.send(model, {**body_of(gate=gate), "id": gate})
    await until(lambda: gate in puppet.started)
    backlog = [await producer.send(model, body) for body in bodies]
    await until(lambda: fleet.depth(model) == len(bodies))
    puppet.open(gate)
    assert sizes_of([await first]) == [1]
    return await asyncio.gather(*backlog)


async def test_with_no_delay_a_lone_request_runs_at_once_and_a_backlog_in_full_batches(fleet, producer):
    answers = await behind_a_busy_instance(fleet, producer, "eager", [body_of(n) for n in range(83)])
    assert sizes_of(answers) == [8] * 80 + [3] * 3
    assert [floats_in(answer) for answer in answers] == [[n + 1] for n in range(83)]
    await until(lambda: fleet.depth("eager") == 0)


async def test_a_request_is_never_split_between_batches(fleet, producer):
    answers = await producer.ask_all("patient", [body_of(rows=rows) for rows in (5, 3, 5, 4, 4)])
    assert sizes_of(answers) == [8, 8, 5, 8, 8]


async def test_only_equal_shapes_are_joined(fleet, producer):
    answers = await behind_a_busy_instance(fleet, producer, "eager", [body_of(width=w) for w in (1, 2, 1, 2, 1, 3)])
    assert sizes_of(answers) == [3, 2, 3, 2, 3, 1]


async def test_each_caller_gets_its_own_outputs_parameters_and_errors(fleet, producer):
    bodies = [body_of(1, tag="a"), body_of(refuse="not you"), body_of(**{"raise": "nor you"})]
    bodies.append({**body_of(2, tag="b"), "outputs": [{"name": "negated"}]})
    first, refused, raised, last = await behind_a_busy_instance(fleet, producer, "eager", bodies)
    assert (floats_in(first), first["parameters"]["tag"], len(first["outputs"])) == ([2], "a", 2)
    assert (floats_in(last), last["parameters"]["tag"], len(last["outputs"])) == ([-2], "b", 1)
    assert refused["error"] == {"code": "INVALID_ARGUMENT", "message": "not you"}
    assert raised["error"]["code"] == "INTERNAL" and "nor you" in raised["error"]["message"]


async def test_without_dynamic_batching_each_request_runs_alone(fleet, producer):
    answers = await behind_a_busy_instance(fleet, producer, "unbatched", [body_of(rows=2)] * 3)
    assert [answer["parameters"]["requests"] for answer in answers] == [1, 1, 1]


async def test_a_waiting_batch_cuts_the_window_short(producer):
    assert sizes_of(await producer.ask_all("patient", [body_of()] * 16)) == [8] * 16


async def test_a_preferred_size_runs_without_waiting_for_more(producer):
    assert sizes_of(await producer.ask_all("choosy", [body_of()] * 3)) == [3] * 3


async def test_a_partial_batch_waits_out_the_window_of_its_oldest_request(producer):
    answer = await producer.ask("brief", body_of())
    assert answer["served"]["queue_us"] >= 200_000


async def test_idle_instances_do_not_split_a_batch_between_them(producer):
    for _ in range(100):
        assert sizes_of(await producer.ask_all("patient_trio", [body_of()] * 4)) == [4] * 4


async def test_a_window_passes_to_the_next_instance_while_one_is_busy(fleet, producer):
    sent = [await producer.send("patient_trio", {**body_of(gate="all"), "id": "held"}) for _ in range(12)]
    await until(lambda: fleet.models["patient_trio"].started.count("held") == 12)
    fleet.models["patient_trio"].open("all")
    assert list(Counter(answer["served"]["instance"] for answer in await asyncio.gather(*sent)).values()) == [4] * 3


async def test_a_busy_instance_hoards_nothing_from_an_idle_one(fleet, producer):
    # Quick batches first, after which an instance pulls furthest ahead.
    await producer.ask_all("eager_pair", [body_of()] * 50)
    stuck = await producer.send("eager_pair", {**body_of(gate="go"), "id": "stuck"})
    await until(lambda: "stuck" in fleet.models["eager_pair"].started)
    answers = await producer.ask_all("eager_pair", [body_of()] * 40)
    fleet.models["eager_pair"].open("go")
    assert (await stuck)["served"]["instance"] not in {answer["served"]["instance"] for answer in answers}


async def test_crowds_of_quick_http_requests_keep_their_own_answers_and_errors(fleet):
    async def caller(number):
        reader, writer = await asyncio.open_connection("127.0.0.1", fleet.http_port)
        for turn in range(60):
            value = -1 if (number + turn) % 97 == 0 else number * 100 + turn
            body = json.dumps({**body_of(value), "id": f"{number}/{turn}"}).encode()
            writer.write(
                b"POST /v2/models/quick/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
                % (len(body), body)
            )
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            answer = json.loads(await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0])))
            if value < 0:
                assert "negative" in answer["error"]
            else:
                assert (answer["id"], floats_in(answer)) == (f"{number}/{turn}", [value + 1])
        writer.close()

    await asyncio.wait_for(asyncio.gather(*map(caller, range(48))), PATIENCE)
    failed = int(np.sum(np.add.outer(range(48), range(60)) % 97 == 0))
    await until(lambda: fleet.metric("nv_inference_request_success", "quick") == 48 * 60 - failed)
    assert fleet.metric("nv_inference_request_failure", "quick") == failed
    assert fleet.depth("quick") == 0
