"""Fair shares on real brokers, with two gateways. A model is held until the order is settled, so no test is timed."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import msgpack
import nats
import pytest

from inferfleet.schemas.wire.names import Lane, Names
from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, write_model
from support.ports import free_port
from support.waiting import PATIENCE, until, wait_until

ALONE = "max_batch_size: 1"
ENSEMBLE = """platform: "ensemble" max_batch_size: 1 ensemble_scheduling { step {
    model_name: "step" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""
CONFIGS = {
    "step": ALONE,
    "plain": ALONE,
    "late": ALONE,
    "raced": ALONE,
    "weighed": ALONE,
    "filled": f"{ALONE} dynamic_batching {{ priority_levels: 2 default_priority_level: 2 }}",
    "bounded": "max_batch_size: 32 dynamic_batching { default_queue_policy { max_queue_size: 10 } }",
}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.puppets = {name: Puppet(fleet.repository, name, config) for name, config in CONFIGS.items()}
    write_model(fleet.repository, "ensemble", X_TO_Y + ENSEMBLE, {})
    (keys := fleet.folder / "keys").write_text(
        "infer ann tenant=ann\ninfer ben tenant=ben\ninfer cy tenant=cy weight=3"
    )
    fleet.ports = free_port(), free_port()
    fleet.nats(), fleet.scheduler("--max-queue-bytes", 1 << 20), fleet.worker(), fleet.gateway()
    gateways = [fleet.role("gateway", "--http-port", port, "--api-keys", keys) for port in fleet.ports]
    wait_until(lambda: all(gateway.events("gateway is ready") for gateway in gateways))
    for model in (*CONFIGS, "ensemble"):
        fleet.wait_for(model)
    return fleet


def of(tenant, number, **parameters):
    return {**body_of(float(number), **parameters), "id": f"{tenant}{number}", "tenant": tenant}


async def stored(producer, model, lane):
    info = await producer.connection.jetstream().stream_info(f"inferfleet_{model}", subjects_filter=">")
    return (info.state.subjects or {}).get(Names().infer(model, lane), 0)


async def until_stored(producer, model, lane, count):
    async with asyncio.timeout(PATIENCE):
        while await stored(producer, model, lane) != count:
            await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def flooded(fleet, model, count=20, **options):
    """The model runs ann's first request until the gate opens, and the rest wait."""
    async with fleet.producer() as producer:
        flood = [await producer.send(model, of("ann", 0, gate="gate"))]
        await until(lambda: fleet.puppets[model].started)
        yield producer, flood + [await producer.send(model, of("ann", n, **options)) for n in range(1, count)]


async def test_a_quiet_tenant_passes_a_flood_and_each_request_runs_and_counts_once(fleet):
    puppet = fleet.puppets["plain"]
    async with flooded(fleet, "plain") as (producer, flood):
        quiet = await producer.send("plain", of("ben", 7))
        await producer.until_held_ahead("plain")
        await until(lambda: fleet.depth("plain") == 20)
        puppet.open("gate")
        assert [floats_in(await sent) for sent in (quiet, *flood)] == [[n + 1] for n in (7, *range(20))]
        await until(lambda: fleet.metric("nv_inference_request_success", "plain") == 21 and not fleet.depth("plain"))
    # The instance may have had the next at hand before it heard of the other.
    assert puppet.started.index("ben7") <= 2
    assert [name for name in puppet.started if name != "ben7"] == [f"ann{n}" for n in range(20)]


async def test_a_request_that_is_moved_keeps_its_deadline_and_its_cancel(fleet):
    async with flooded(fleet, "late") as (producer, flood):
        cancelled = await producer.send("late", of("ben", 1))
        await producer.until_held_ahead("late")
        await producer.cancel("late", cancelled)
        assert (await cancelled)["error"]["code"] == "CANCELLED"
        await until_stored(producer, "late", Lane().ahead, 0)
        # As the leader would store one that first came long ago.
        old = {"Inferfleet-First-Stored": "1.0"}
        assert (await producer.ask("late.ahead", of("ben", 2), headers=old))["error"]["code"] == "DEADLINE_EXCEEDED"
        fresh = await producer.send("late.ahead", of("ben", 3))
        fleet.puppets["late"].open("gate")
        assert floats_in(await fresh) == [4]
        await asyncio.gather(*flood)
    assert not {"ben1", "ben2"} & set(fleet.puppets["late"].started)


async def test_an_instance_hands_back_a_request_that_is_being_moved_until_it_hears_that_it_stays(fleet):
    async with fleet.producer() as producer:

        async def notify(moving, staying):
            await producer.connection.publish(Names().overtaking("raced"), msgpack.packb([Lane(), moving, staying]))

        twin = nats.js.api.ConsumerConfig(durable_name="ahead", filter_subject="inferfleet.infer.raced.ahead")
        await producer.connection.jetstream().add_consumer("inferfleet_raced", twin)
        await notify([1], [])
        sent = await producer.send("raced", of("ann", 1))
        assert floats_in(await producer.ask("raced", of("ann", 2))) == [3]
        await notify([], [1])
        assert floats_in(await sent) == [2]
    assert fleet.puppets["raced"].started == ["ann2", "ann1"]


async def test_weights_hold_across_gateways(fleet):
    puppet = fleet.puppets["weighed"]

    def call(tenant, number):
        body = {**body_of(number, sleep=0.02), "id": f"{tenant}{number}"}
        return fleet.infer("weighed", body, {"authorization": f"Bearer {tenant}"}, fleet.ports[number % 2], 120).status

    async with fleet.producer() as producer:
        # The time at the gate is charged to its tenant.
        await producer.send("weighed", of("ben", 0, gate="gate"))
        await until(lambda: puppet.started)
        with ThreadPoolExecutor(140) as threads:
            calls = [threads.submit(call, "ann", number) for number in range(70)]
            await until_stored(producer, "weighed", Lane(), 71)
            calls += [threads.submit(call, "cy", number) for number in range(70)]
            await until(lambda: fleet.depth("weighed") == 140)
            await producer.until_held_ahead("weighed")
            puppet.open("gate")
            assert set(await asyncio.gather(*map(asyncio.wrap_future, calls))) == {200}
    assert len(puppet.started) == len(set(puppet.started)) == 141
    # In order of arrival there would be none, and with equal weights 35. The benchmark measures how near 52 it is.
    assert 38 < sum(name.startswith("cy") for name in puppet.started[:70]) < 62


async def test_shares_hold_through_an_ensemble_that_one_tenant_has_filled(fleet):
    puppet = fleet.puppets["step"]
    async with fleet.producer() as producer:
        flood = [await producer.send("step", of("ann", 0, gate="gate"))]
        await until(lambda: puppet.started)
        flood += [await producer.send("ensemble", of("ann", n)) for n in range(1, 1500)]
        await until(lambda: fleet.depth("step") >= 1024)
        quiet = await producer.send("ensemble", of("ben", 7))
        await producer.until_held_ahead("step")
        puppet.open("gate")
        assert [floats_in(await sent) for sent in (quiet, *flood)] == [[n + 1] for n in (7, *range(1500))]
    assert puppet.started.index("ben7") <= 2


async def test_at_max_queue_size_the_flood_is_refused_and_not_the_newcomer(fleet):
    async with flooded(fleet, "bounded", 11) as (producer, flood):
        quiet = [await producer.send("bounded", of("ben", n)) for n in range(2)]
        assert [(await sent)["error"]["code"] for sent in flood[-2:]] == ["RESOURCE_EXHAUSTED"] * 2
        fleet.puppets["bounded"].open("gate")
        assert not any("error" in answer for answer in await asyncio.gather(*quiet, *flood[:-2]))


async def test_a_tenant_cannot_fill_a_queue_to_the_brim(fleet):
    async with flooded(fleet, "filled", 1) as (producer, flood):
        urgent = [await producer.send("filled.p1", of("ben", n)) for n in range(5)]
        flood += [await producer.send("filled", of("ann", n, width=10_000)) for n in range(1, 12)]
        (refused,) = await until(lambda: [sent for sent in flood if sent.has_answer])
        assert "largest part" in (await refused)["error"]["message"]
        await until_stored(producer, "filled", Lane(), 11)
        quiet = await producer.send("filled", of("ben", 1, width=10_000))
        fleet.puppets["filled"].open("gate")
        assert floats_in(await quiet) == [2] * 10_000
        assert [floats_in(await sent) for sent in urgent] == [[n + 1] for n in range(5)]
