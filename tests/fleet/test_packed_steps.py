"""An ensemble's small steps share a message. The test stands in for its instance, so nothing depends on speed."""

import asyncio
import time
from math import inf
from types import SimpleNamespace

import numpy as np
import pytest

from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.errors import Code
from inferfleet.schemas.wire.arrays import from_array, to_array
from inferfleet.schemas.wire.messages import Answer, Request
from inferfleet.workers.model import nested_calls as links
from support.callers import body_of
from support.models import Puppet
from support.pipelines import chain, ensemble
from support.waiting import PATIENCE, until

QUICK = {"batch_size": 1, "compute_infer_us": 1}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.step = Puppet(fleet.repository, "step")
    ensemble(fleet.repository, "inner", chain("step"), max_batch_size=8)
    fleet.up()
    fleet.wait_for("inner")
    return fleet


@pytest.fixture
async def link(fleet, monkeypatch):
    monkeypatch.setattr(links, "_FRESH_SECONDS", inf)
    await (bus := Bus(Settings(fleet.nats_url), "test")).connect()
    link = links.NestedCalls(bus, SimpleNamespace(name="test/0", is_limited=False), lambda _: None)
    await link.producer.start()
    await link.catalog.start()
    await until(lambda: all(link.catalog.view.instances(model, 1) for model in ("step", "inner")))
    for model in ("step", "inner"):
        link.callee(model, None).packer.note(Answer("1", [], {}, QUICK, 0), time.monotonic())
    yield link
    link.producer.cancel_all()
    link.catalog.leave()
    await bus.close()


def call(link, name, value=0, *, model="step", seconds=10 * PATIENCE, width=1, depth=0, priority=0, **parameters):
    deadline = time.monotonic() + seconds
    parent = SimpleNamespace(request=Request([]), deadline=deadline, chain=[""] * depth, level=0, max_priority=0)
    parent.step_priority, parent.is_background = priority, False
    request = Request([from_array("x", np.full((1, width), value, np.float32))], name, ("y",), parameters)
    return link.call(model, None, request, [parent], is_stream=False, blocks=False)


async def values_of(calls):
    return [to_array((await one.answer).outputs[0]).flat[0] for one in calls]


async def test_steps_of_one_form_share_a_message_and_each_gets_its_own_answer(fleet, link):
    alike = [call(link, f"alike{n}", n) for n in range(4)]
    others = [call(link, "wide", 4, width=2), call(link, "told", 5, hint="a"), call(link, "urgent", 6, priority=1)]
    others += [call(link, f"large{n}", n, width=2000) for n in (7, 8)]
    assert await values_of(alike + others) == list(range(1, 10))
    assert len({one.packed_in for one in alike}) == 1 and alike[0].packed_in
    assert not any(one.packed_in for one in others)
    assert {f"alike{n}" for n in range(4)} <= set(fleet.step.started)


async def test_a_step_that_cannot_be_encoded_fails_alone(link):
    good, bad = call(link, "good", 1), call(link, "half \ud800")
    assert await values_of([good]) == [2]
    assert "cannot be encoded" in bad.answer.exception().message


async def test_autoscalers_see_every_request_of_a_pack(fleet, link):
    def arrivals():
        queues = fleet.get("/v2/fleet/queues").json["queues"]
        return next(queue["arrivals_per_second"] for queue in queues if queue["model"] == "inner")

    # Alone, the few messages of this whole file would make less than one a second.
    while await asyncio.to_thread(arrivals) < 2:
        await values_of([call(link, "", model="inner") for _ in range(64)])
        assert await messages_ever(fleet, "inner") < 10


async def messages_ever(fleet, model):
    async with fleet.producer() as producer:
        return (await producer.connection.jetstream().stream_info(f"inferfleet_{model}")).state.last_seq


async def test_a_packed_step_keeps_its_own_deadline(fleet, link, monkeypatch):
    monkeypatch.setattr(links, "_PACKED_SECONDS_LEFT", 0)
    async with fleet.producer() as producer:
        held = await producer.send("step", {"id": "held", **body_of(gate="go")})
        await until(lambda: "held" in fleet.step.started)
        cancelled_before = fleet.metric("nv_inference_request_failure", "step")
        hasty, patient = call(link, "hasty", seconds=0.5), call(link, "patient", 1)
        await asyncio.wait([hasty.answer])
        await until(lambda: fleet.metric("nv_inference_request_failure", "step") > cancelled_before)
        fleet.step.open("go")
        await held
    assert hasty.answer.exception().code is Code.DEADLINE_EXCEEDED and await values_of([patient]) == [2]
    assert hasty.was_published and "hasty" not in fleet.step.started


async def test_packed_steps_know_how_deep_they_are_nested(link):
    calls = [call(link, "", model="inner", depth=links.MAX_DEPTH - 1) for _ in range(2)]
    errors = await asyncio.gather(*[one.answer for one in calls], return_exceptions=True)
    assert all(one.packed_in for one in calls) and all("nested over 32 deep" in error.message for error in errors)


async def test_an_ensembles_requests_each_count_as_a_batch_though_they_are_answered_together(fleet, link):
    before = fleet.metric("nv_inference_exec_count", "inner")
    calls = [call(link, "", n, model="inner") for n in range(6)]
    assert await values_of(calls) == list(range(1, 7))
    assert {one.answer.result().served["batch_size"] for one in calls} == {1}
    await until(lambda: fleet.metric("nv_inference_exec_count", "inner") == before + 6)
