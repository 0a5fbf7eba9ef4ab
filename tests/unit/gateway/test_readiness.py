"""Models that a worker loads on demand are ready, and following only what changed gives what a full look would."""

import asyncio
import random
from types import SimpleNamespace

import msgspec
import pytest

from inferfleet.gateway.readiness import Readiness
from inferfleet.runtime.catalog import Catalog
from inferfleet.runtime.nats.wire import Message
from inferfleet.schemas.fleet.catalog import DesiredState, InstanceReport, Member, ModelSpec, State, StorageFault
from inferfleet.schemas.fleet.view import FleetView
from inferfleet.schemas.wire.names import Names

SPECS = {name: ModelSpec(name, [1]) for name in ("a", "b", "over_a", "over_both")}
SPECS["over_a"].steps, SPECS["over_both"].steps = [("a", None)], [("over_a", None), ("b", None)]


def worker(states, **fields):
    reports = [
        InstanceReport("", name, 1, state, "why" * (state == "FAILED"), digest=SPECS[name].digests[0])
        for name, state in states.items()
    ]
    return Member("w", "worker", instances=reports, **{"loads_on_demand": True, "revision": 1, **fields})


@pytest.mark.parametrize(
    ("states", "fields", "expected"),
    [
        ({}, {}, State.READY),
        ({"a": "DRAINING"}, {}, State.READY),
        ({"a": "LOADING"}, {}, State.LOADING),
        ({"a": "FAILED"}, {}, State.FAILED),
        ({}, {"revision": 0}, State.ABSENT),
        ({}, {"loads_on_demand": False}, State.ABSENT),
        ({}, {"only_models": ["b"]}, State.ABSENT),
        ({}, {"unplaced": {SPECS["a"].digests[0]: "no GPU"}}, State.ABSENT),
    ],
)
def test_a_model_without_a_report_is_ready_where_a_worker_would_load_it(states, fields, expected):
    assert FleetView(SPECS, members={"w": worker(states, **fields)}).status(SPECS["a"], 1).state is expected


def test_a_gateway_is_ready_until_every_model_fails_or_cannot_store():
    readiness = Readiness(is_strict=False)
    readiness.follow(FleetView(SPECS, members={"w": worker({"a": "FAILED"})}), None)
    assert readiness.objections([]) == []
    assert readiness.objections([StorageFault("NATS", "b", "full")])[:2] == [
        "a: why",
        "b: NATS cannot store requests: full",
    ]


async def test_the_models_that_the_catalog_calls_changed_are_all_that_differ():
    catalog = Catalog(SimpleNamespace(names=Names(), used_streams={}, new_inbox=str), Member("me", "gateway"))
    catalog.records = SimpleNamespace(desired=DesiredState(revision=1, serving=SPECS), by_key={})
    following, choices, sizes = Readiness(is_strict=True), random.Random(0), set()
    catalog.on_change.append(lambda: following.follow(catalog.view, catalog.changed))
    states = {}
    for _ in range(300):
        states[choices.choice(list(SPECS))] = choices.choice(["READY", "LOADING", "FAILED", "DRAINING"])
        announced = worker(states, loads_on_demand=choices.random() < 0.9)
        catalog.membership._hear_member(Message("member.w", "", msgspec.msgpack.encode(announced), None))
        await asyncio.sleep(0)
        (whole := Readiness(is_strict=True)).follow(catalog.view, None)
        assert following.objections([]) == whole.objections([])
        sizes.add(catalog.changed and len(catalog.changed))
    assert sizes == {None, 1, 2, 3}
