"""Steps that share a message. The test has the packer, so nothing depends on speed."""

import asyncio
import os
import signal
from math import inf

import numpy as np
import pytest

from inferfleet.client.packing import Packer, patience_in
from inferfleet.client.values import as_request
from inferfleet.schemas.wire.answers import PACKABLE
from inferfleet.schemas.wire.arrays import to_array
from inferfleet.schemas.wire.messages import Answer
from inferfleet.schemas.wire.packs import AS_STEPS
from support.sequences import PATIENT, STATE, Tally
from support.waiting import PATIENCE, until


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.own = Tally(fleet.repository, "own", f"{PATIENT} oldest {{ max_candidate_sequences: 3 }}")
    fleet.saved = Tally(fleet.repository, "saved", f"{PATIENT} oldest {{ max_candidate_sequences: 64 }} {STATE}")
    fleet.broker, _ = fleet.nats(), fleet.redis()
    fleet.planner, _, _ = fleet.scheduler("--max-values", 60), fleet.worker(), fleet.gateway()
    fleet.wait_for("own"), fleet.wait_for("saved")
    return fleet


class Caller:
    def __init__(self, producer, model):
        self.producer, self.model, self.packer = producer, model, Packer(producer)
        self.packer.note(Answer("1", [], {}, {"batch_size": 1, "compute_infer_us": 1, PACKABLE: AS_STEPS}, 0), inf)

    def send(self, sequence_id, x=1, tenant="", **parameters):
        request = as_request({"x": np.int32([[x]])}, "", (), {"sequence_id": sequence_id, **parameters})
        request.tenant, patience = tenant, patience_in(request.parameters)
        call = self.producer.open(self.model, f"inferfleet.infer.{self.model}", request, 2 * PATIENCE)
        self.producer.send(call) if patience is None else self.packer.send(call, (patience, tenant))
        return call

    async def start(self, *ids, **options):
        assert await sums(self.send(i, sequence_start=True, **options) for i in ids) == [1] * len(ids)


async def sums(calls):
    """Or the messages of errors."""
    outcomes = await asyncio.gather(*[call.answer for call in calls], return_exceptions=True)
    return [to_array(o.outputs[0]).item() if isinstance(o, Answer) else o.message for o in outcomes]


def share_a_pack(calls):
    return len({call.packed_in for call in calls}) == 1 and calls[0].packed_in


@pytest.fixture
async def caller(fleet):
    async with fleet.client() as client:
        producer = await client._connect()
        yield lambda model: Caller(producer, model)


async def test_a_members_fault_is_its_own_and_tenants_stay_apart(caller):
    saved = caller("saved")
    await saved.start(1, 2), await saved.start(1, 2, tenant="ann")
    calls = [saved.send(i, 10) for i in (-5, 1, "unknown", 2)]
    anns = [saved.send(i, 20, tenant="ann") for i in (1, 2)]
    invalid, first, unknown, second = await sums(calls)
    assert share_a_pack(calls) and share_a_pack(anns) and await sums(anns) == [21, 21]
    assert "not -5" in invalid and "START flag" in unknown and (first, second) == (11, 11)
    assert calls[1].answer.result().served[PACKABLE] == AS_STEPS


def spoil_packs(monkeypatch, caller, tenant, **fields):
    def send_spoilt(token, calls, body):
        return send_pack(token, calls, body | fields if body.get("tenant") == tenant else body)

    send_pack = caller.producer.outbox.send_pack
    monkeypatch.setattr(caller.producer.outbox, "send_pack", send_spoilt)


async def test_a_pack_with_malformed_tensors_is_refused_and_holds_up_nobody(caller, monkeypatch):
    saved = caller("saved")
    await saved.start(31, 32, tenant="bob"), await saved.start(31, 32)
    spoil_packs(monkeypatch, saved, "bob", inputs=5)
    *refused, first, second = await sums([saved.send(i, tenant=name) for name in ("bob", "") for i in (31, 32)])
    assert all("malformed" in message for message in refused) and (first, second) == (2, 2)


async def test_a_packs_ids_do_not_count_against_the_limits_of_one_request(caller):
    saved, ids = caller("saved"), range(100, 140)
    await saved.start(*ids)
    calls = [saved.send(i, x) for x in (10, 100) for i in ids]
    assert await sums(calls) == [11] * 40 + [111] * 40 and share_a_pack(calls[:40])


async def test_no_step_is_answered_without_one_in_a_pack_that_its_router_cannot_read(fleet, caller, monkeypatch):
    saved = caller("saved")
    await saved.start(41, 42, tenant="eve")
    spoil_packs(monkeypatch, saved, "eve", pack="of another release")
    os.kill(fleet.planner.pid, signal.SIGSTOP)
    try:
        calls = [saved.send(i, x, "eve") for i, x in [(41, 10), (42, 10), (42, 100)]]
        await until(lambda: calls[2].was_published)
    finally:
        os.kill(fleet.planner.pid, signal.SIGCONT)
    unfollowed, *lost = await sums(calls)
    lost += await sums([saved.send(42, tenant="eve")])
    assert unfollowed == 11 and all("sequence lost" in str(message) for message in lost), lost
    await saved.start(42, tenant="eve")


async def test_a_partly_applied_pack_counts_its_waiting_steps_and_outlives_its_router(fleet, caller):
    own = caller("own")
    await own.start(1, 2, 3)
    starts = [own.send(i, sequence_start=True) for i in (4, 5, 6)]
    await until(lambda: not own.producer.outbox.unstored_steps())
    calls = [own.send(i, 70) for i in range(1, 7)]
    assert await sums(calls[:3]) == [71] * 3 and share_a_pack(calls)
    own.producer.cancel(calls[5])
    assert await sums(own.send(i) for i in (1, 2)) == [72, 72]
    await until(lambda: fleet.depth("own") == 6)
    fleet.planner.kill()
    assert await sums(own.send(i, sequence_end=True) for i in (1, 2, 3)) == [73, 73, 72]
    assert await sums([*starts, *calls[3:5]]) == [1, 1, 1, 71, 71]
    assert "cancelled" in (await sums([calls[5], own.send(6)]))[1] and fleet.own.runs_of(70) == 5
    await until(lambda: fleet.depth("own") == 0)


async def test_only_the_member_that_kills_its_instances_fails(caller):
    saved = caller("saved")
    await saved.start(11, 12, 13)
    calls = [saved.send(11), saved.send(12, -signal.SIGKILL), saved.send(13)]
    before, killer, after = await sums(calls)
    assert share_a_pack(calls) and (before, after) == (2, 2) and "died 3 times" in killer


async def test_a_pack_that_the_broker_never_stored_is_not_overtaken(fleet, caller):
    saved = caller("saved")
    await saved.start(21, 22)
    os.kill(fleet.broker.pid, signal.SIGSTOP)
    calls = [saved.send(i, x) for x in (10, 100) for i in (21, 22)]
    await until(lambda: share_a_pack(calls[:2]))
    fleet.broker.kill()
    await asyncio.to_thread(fleet.broker.start)
    assert await sums(calls) == [11, 11, 111, 111]
