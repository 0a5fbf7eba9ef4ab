"""A gateway's small requests share a message. Its core runs in the test, so nothing depends on speed."""

import asyncio
import contextlib
import os
import signal
from math import inf

import numpy as np
import pytest

from inferfleet.client.packing import patience_in
from inferfleet.gateway.core import Core
from inferfleet.gateway.exchange import Exchange
from inferfleet.gateway.grants import KEYLESS
from inferfleet.gateway.http.codec import answer_head, answer_headers
from inferfleet.gateway.http.server.heads import render_head
from inferfleet.gateway.options import GatewayOptions
from inferfleet.runtime.role import Role
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.errors import Code
from inferfleet.schemas.wire.arrays import from_array, to_array
from inferfleet.schemas.wire.messages import Answer, Request
from support.callers import body_of
from support.models import X_TO_Y, Puppet, python_model
from support.pipelines import chain, ensemble
from support.waiting import until

MINUTE = 60_000_000
ADD_ONE = """
    class TritonPythonModel:
        def execute(self, requests):
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy() + 1)]) for r in requests]
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    shared_cluster.puppet = Puppet(shared_cluster.repository)
    for name, policy in (("plain", ""), ("limited", "default_queue_policy { max_queue_size: 9 }")):
        config = f"{X_TO_Y} max_batch_size: 8 dynamic_batching {{ {policy} }}"
        python_model(shared_cluster.repository, name, config, ADD_ONE)
    ensemble(shared_cluster.repository, "pipeline", chain("puppet"), max_batch_size=8)
    shared_cluster.up()
    shared_cluster.wait_for("pipeline")
    return shared_cluster


@pytest.fixture
async def submit(fleet):
    role = Role(Settings(fleet.nats_url, metrics_port=0), "gateway")
    core = Core(role, GatewayOptions())
    await role.join()
    await core.producer.start()
    core.refusal = None
    for model, microseconds in (("puppet", 1), ("pipeline", 20_000)):
        await until(lambda: (model, 1) in core.view.configs)  # noqa: B023
        served = {"batch_size": 1, "compute_infer_us": microseconds}
        core.target(model, None).packer.note(Answer("1", [], {}, served, 0), inf)

    def submit(name, value=0, model="puppet", rows=1, **parameters):
        request = Request([from_array("x", np.full((rows, 1), value, np.float32))], name, (), parameters)
        return exchanges.enter_context(Exchange(core, core.target(model, None), KEYLESS)).submit(request)

    submit.cancel = core.producer.cancel
    with contextlib.ExitStack() as exchanges:
        yield submit
    core.producer.cancel_all()
    await role.leave()


def test_only_a_timeout_and_a_middle_steps_marks_let_a_request_into_a_pack():
    step = {"sequence_id": 7, "sequence_start": False}
    assert [patience_in(given) for given in ({}, {"timeout": 0}, step, step | {"timeout": MINUTE})] == [0, 0, 0, 1200]
    alone = [{"timeout": 1000}, {"hint": 1}, {"sequence_id": 0}, {"sequence_end": False}]
    alone += [step | more for more in ({"sequence_start": True}, {"sequence_end": True}, {"sequence_end": 0}, {"a": 1})]
    assert {patience_in(given) for given in alone} == {None}


async def test_requests_share_a_message_only_with_those_of_about_their_timeout(submit):
    plain = [submit("", n) for n in (0, 1)]
    patient = [submit("", n, timeout=MINUTE + n) for n in (2, 3)]
    more_patient = [submit("", n, timeout=2 * MINUTE) for n in (4, 5)]
    told = [submit("", 6, timeout=MINUTE, hint="a"), submit("", 7, hint="a"), submit("", 8, hint="a")]
    calls = [*plain, *patient, *more_patient, *told]
    assert [to_array((await call.answer).outputs[0]).item() for call in calls] == list(range(1, 10))
    packs = [{call.packed_in for call in together} for together in (plain, patient, more_patient)]
    assert [len(pack) for pack in packs] == [1, 1, 1] and len(set.union(*packs) - {None}) == 3
    assert not any(call.packed_in for call in told)


async def test_the_python_client_packs_like_requests_once_an_instance_allows_it(fleet, monkeypatch):
    def ask(value, rows=1, model="plain", **options):
        return client.infer(model, {"x": np.full((rows, 1), value, np.float32)}, request_id=str(value), **options)

    async with fleet.client() as client:
        await ask(0), await ask(0, model="limited")
        assert list(client._packing._packers) == ["inferfleet.infer.plain"]
        quick = Answer("1", [], {}, {"batch_size": 1, "compute_infer_us": 1}, 0)
        client._packing._packers["inferfleet.infer.plain"].note(quick, inf)
        packs, send_pack = [], (producer := client._link[1]).send_pack
        monkeypatch.setattr(producer, "send_pack", lambda calls: (packs.append(calls), send_pack(calls)))
        asked = [ask(1), ask(2, rows=2), ask(3, parameters={"a": 1}), ask(4), ask(5, rows=2), ask(6, outputs=["y"])]
        results = await asyncio.gather(*asked, ask(7, rows=9), ask(8, rows=9), return_exceptions=True)
    assert [[call.request.id for call in calls] for calls in packs] == [["1", "4"], ["2", "5"], ["6"], ["7", "8"]]
    assert [(result.id, result["y"][0, 0]) for result in results[:6]] == [(str(n), n + 1) for n in range(1, 7)]
    assert [error.code for error in results[6:]] == [Code.INVALID_ARGUMENT] * 2


@pytest.mark.parametrize("is_local", [True, False])
async def test_large_requests_share_a_message_and_keep_their_own_bytes(fleet, is_local):
    async with fleet.client(shared_memory=is_local) as client:
        await client.infer("plain", {"x": np.float32([[0]])})
        x, packs = np.zeros((1, 40_000), np.float32), []
        producer, quick = client._link[1], Answer("1", [], {}, {"batch_size": 1, "compute_infer_us": 1}, 0)
        client._packing._packers["inferfleet.infer.plain"].note(quick, inf)
        send_pack = producer.outbox.send_pack
        producer.outbox.send_pack = lambda token, calls, body: packs.append(body) or send_pack(token, calls, body)

        async def ask(value):
            x[:] = value
            return (await client.infer("plain", {"x": x}))["y"]

        asked = [asyncio.create_task(ask(value)) for value in range(5)]
        await until(lambda: packs)
        asked.pop().cancel()
        assert [set(y.ravel()) for y in await asyncio.gather(*asked)] == [{1}, {2}, {3}, {4}]
        await until(lambda: not len(producer.tickets))
    assert [len(body["pack"][1]) for body in packs] == [5] and ("local" in packs[0]["ticket"]) is is_local


ROW = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": bytes(4)}
SMALL = {"inputs": [ROW], "pack": ["1 2", ["a", "b"], [bytes(8)]]}
HUGE = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1 << 20], "parameters": {"binary_data_size": 4 << 20}}],
    "ticket": {"id": "a" * 16, "holder": "_INBOX.nobody", "size": 4 << 20},
    "pack": ["1 2", ["a", "b"], [["a" * 16, None], ["b" * 16, None]]],
}
# It fits in a message, and its member's failure would not.
LONG_ID = {"inputs": [ROW], "parameters": {"raise": "no"}, "pack": ["1", ["a" * ((1 << 20) - 160)], [bytes(4)]]}


@pytest.mark.parametrize(
    ("model", "body", "said"),
    [
        pytest.param("plain", SMALL | {"format": 2}, "reads format 1", id="of a later format"),
        pytest.param("limited", SMALL, "unpack", id="past a queue policy"),
        pytest.param("plain", HUGE, "unpack", id="of huge tensors"),
        pytest.param("puppet", LONG_ID, "unpack", id="with too long an id"),
    ],
)
async def test_a_pack_that_must_not_run_goes_back_to_its_producer(fleet, model, body, said):
    async with fleet.producer() as producer:
        answer = str(await producer.ask(model, {"grouped": True, **body}))
        # The sweeper may get there first.
        assert said in answer or "one by one" in answer
    await until(lambda: fleet.depth(model) == 0)
    assert model not in [event["model"] for event in fleet.processes[0].events("instance died")]


async def test_a_running_pack_stops_when_its_producer_has_gone(fleet):
    pack = {"grouped": True, "inputs": [ROW], "pack": ["1", ["orphan"], [bytes(4)]]}
    async with fleet.producer() as producer:
        # On a busy machine it may have to wait, and is then handed back.
        for _ in range(15):
            await producer.send("puppet", pack | {"parameters": {"gate": "never", "timeout": 10 * MINUTE}})
            with contextlib.suppress(AssertionError):
                await until(lambda: "orphan" in fleet.puppet.started, 2)
                break
    await until(lambda: fleet.puppet.has("saw-cancel"))


async def test_requests_in_a_pack_are_not_run_after_their_timeout(fleet, submit):
    async with fleet.producer() as producer:
        held = await producer.send("puppet", {"id": "held", **body_of(gate="go")})
        await until(lambda: "held" in fleet.puppet.started)
        late = [submit("late", timeout=500_000) for _ in range(2)]
        hasty = [submit("late", timeout=100_000) for _ in range(2)]
        await until(lambda: late[0].was_published)
        assert late[0].packed_in and not any(call.packed_in for call in hasty)
        await asyncio.wait([call.answer for call in late + hasty])
        fleet.puppet.open("go")
        await held
    await submit("after").answer
    assert {call.answer.exception().code for call in late + hasty} == {Code.DEADLINE_EXCEEDED}
    assert "late" not in fleet.puppet.started


async def test_a_pack_that_has_to_wait_is_counted_in_the_depth_as_its_requests(fleet, submit):
    async with fleet.producer() as producer:
        held = await producer.send("puppet", {"id": "in the way", **body_of(gate="moved")})
        await until(lambda: "in the way" in fleet.puppet.started)
        calls = [submit("unpacked", n) for n in range(5)]
        await until(lambda: fleet.depth("puppet") == 5)
        fleet.puppet.open("moved")
        await held
    assert [to_array((await call.answer).outputs[0]).item() for call in calls] == [1, 2, 3, 4, 5]
    assert fleet.puppet.started.count("unpacked") == 5


async def test_an_ensemble_takes_hundreds_of_batches_in_one_step(fleet, submit):
    calls = [submit("", n, "pipeline", rows=8) for n in range(500)]
    assert [to_array((await call.answer).outputs[0])[0, 0] for call in calls] == list(range(1, 501))
    assert fleet.metric("inferfleet_instance_restarts_total", "pipeline") == 0


async def test_a_pack_outlives_its_ensembles_instance_and_a_member_who_left_is_not_run(fleet, submit):
    def depth():
        return next(q["depth"] for q in fleet.get("/v2/fleet/queues").json["queues"] if q["model"] == "puppet")

    async with fleet.producer() as producer:
        held = await producer.send("puppet", {"id": "blocker", **body_of(gate="later")})
        await until(lambda: "blocker" in fleet.puppet.started)
        left, *kept = [submit(name, n, "pipeline") for n, name in enumerate(["left", "kept", "kept"])]
        await until(lambda: depth() == 3)
        assert left.packed_in and {call.packed_in for call in kept} == {left.packed_in}
        submit.cancel(left)
        await until(lambda: depth() == 2)
        ready = [event for event in fleet.processes[0].events("instance is ready") if event["model"] == "pipeline"]
        os.kill(ready[-1]["pid"], signal.SIGKILL)
        await until(lambda: not any(call.packed_in for call in kept))
        fleet.puppet.open("later")
        await held
    assert [to_array((await call.answer).outputs[0]).item() for call in kept] == [2, 3]
    assert left.answer.exception().code is Code.CANCELLED and "left" not in fleet.puppet.started


def test_answers_of_one_batch_share_a_head_and_keep_their_own_time_in_the_queue():
    stages = {f"compute_{stage}_us": 1500 for stage in ("input", "infer", "output")}
    served = {"instance": "host/queue;dur=1,%a\r\n/1/0", "batch_size": 2, **stages}
    for queue_us, json_length in [(0, None), (1234567, None), (7, 40), (-3, 41)]:
        answer = Answer("1", [], {}, served, queue_us)
        assert answer_head(answer, json_length) == render_head(200, answer_headers(answer, json_length))
