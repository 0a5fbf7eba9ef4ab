"""A fleet with more models than idle queues: what a sleeping model costs, and that no request is lost or doubled."""

import asyncio
import json
import secrets
import subprocess
from types import SimpleNamespace

import msgpack
import pytest

from inferfleet.runtime.catalog_records import read_spec
from inferfleet.runtime.nats import jetstream
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.nats.stream_setup import Storage
from inferfleet.runtime.queue import queues
from inferfleet.runtime.queue.arrivals import Arrivals
from inferfleet.runtime.role import Role
from inferfleet.runtime.settings import Settings
from inferfleet.runtime.telemetry import stats
from inferfleet.scheduler.on_demand_queues import OnDemandQueues
from inferfleet.schemas.fleet.catalog import ModelSpec
from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, python_model
from support.processes import INFERFLEET, is_listening, limited_nats
from support.sequences import PATIENT, STATE, Tally, output, step
from support.waiting import PATIENCE, until

MEGABYTE = 1 << 20


def spec_of(model):
    return ModelSpec(model, [1], {"name": model, "max_batch_size": 0})


async def connected(cluster):
    await (bus := Bus(Settings(cluster.nats_url), "test", quiet=True)).connect()
    return bus


async def until_queues_are(bus, models):
    async with asyncio.timeout(PATIENCE):
        while await queues.queued_models(bus) != models:
            await asyncio.sleep(0.05)


async def stored_in(bus, model):
    state = await queues.counted_state_of(bus, model)
    stored = await jetstream.read_all(bus, bus.names.stream(model), range(state.first, state.last + 1))
    return sorted(message.data for message in stored)


async def test_queues_and_routers_come_with_work_and_go_without_it(cluster):
    puppets = {name: Puppet(cluster.repository, name) for name in ("kept", "burst", "by_http", "unserved", "never")}
    Tally(cluster.repository, "tally", f"{PATIENT} {STATE}")
    broker, *_ = cluster.nats(), cluster.redis(), cluster.gateway()
    bus = await connected(cluster)
    async with cluster.producer() as producer:
        # Every model has its queue, as in each earlier release, and one of them holds a request.
        earlier = cluster.scheduler()
        await until(lambda: earlier.events("scheduler is ready"))
        kept = await producer.send("kept", body_of(1))
        earlier.stop()
        scheduler = cluster.scheduler("--max-idle-queues", 0)
        await until_queues_are(bus, {"kept", "tally"})

        burst = await asyncio.gather(*[producer.send("burst", body_of(n) | {"id": str(n)}) for n in range(200)])
        late = await producer.ask("unserved", body_of(timeout=100_000))
        assert late["error"]["code"] == "DEADLINE_EXCEEDED" and await producer.stored("burst") == 200
        broker.kill(), broker.start()
        await until(lambda: scheduler.events("reconnected to NATS") and producer.connection.is_connected)
        await producer.connection.flush()
        await until(lambda: not cluster.samples("inferfleet_sequences_active"))
        cluster.worker("--models", "kept,burst,by_http,tally", "--max-instances", 1, "--scale-down-delay", 0.1)
        assert floats_in(await kept) == [2]
        assert [floats_in(answer) for answer in await asyncio.gather(*burst)] == [[n + 1] for n in range(200)]
        assert sorted(map(int, puppets["burst"].started)) == list(range(200))
        assert floats_in((await asyncio.to_thread(cluster.infer, "by_http", body_of(3))).json) == [4]

        assert output(await producer.ask("tally", step(7, 2, start=True))) == 2
        assert output(await producer.ask("tally", step(7, 3, end=True))) == 5
        await until_queues_are(bus, {"tally"})
        await until(lambda: not cluster.samples("inferfleet_sequences_active"))
        listing = [*INFERFLEET, "sequences", "tally", "--json", "--nats-url", cluster.nats_url]
        assert json.loads(await asyncio.to_thread(subprocess.check_output, listing)) == []
        assert len(cluster.get("/v2/fleet/queues").json["queues"]) == 6
        assert floats_in(await producer.ask("burst", body_of(5))) == [6]
        assert output(await producer.ask("tally", step(8, 4, start=True))) == 4
    await bus.close()


async def test_an_index_and_a_report_that_outgrow_a_message_arrive_whole(cluster):
    names = sorted(secrets.token_hex(60) for _ in range(250))
    for name in names:
        python_model(cluster.repository, name, X_TO_Y, "")
    (cluster.folder / "small.conf").write_text("max_payload: 16384")
    cluster.nats("-c", "small.conf"), cluster.scheduler(), cluster.gateway()
    await until(lambda: is_listening(cluster.http_port) and len(cluster.index()) == len(names))
    assert [entry["name"] for entry in cluster.index()] == names

    await (late := Role(Settings(cluster.nats_url), "gateway")).join()
    await until(lambda: late.catalog.view.specs)
    assert list(late.catalog.view.specs) == names and (await read_spec(late.bus, names[-1])).name == names[-1]
    assert len(late.catalog.records.by_key["index"]["parts"]) > 1
    for number, name in enumerate(names):
        late.stats[name, 1].row[stats.SUCCESSES] = number
    totals = (await late.survey.take()).totals
    assert [totals[name, 1].row[stats.SUCCESSES] for name in names] == list(range(len(names)))
    assert await queues.queued_models(late.bus) == set()
    await late.leave()


@pytest.fixture(scope="module")
def broker(shared_cluster):
    """It has room for two queues of the full size, and for no more than six streams."""
    limited_nats(shared_cluster, account="max_bytes_required: true, max_file: 20MB, max_streams: 6")
    return shared_cluster


@pytest.fixture
async def leader(broker):
    """The leader's part in making queues, and a producer that notes the acknowledgements."""
    bus, producer, said = await connected(broker), await connected(broker), []
    role = SimpleNamespace(bus=bus, catalog=SimpleNamespace(storage=Storage(queue_bytes=8 * MEGABYTE)))
    await producer.subscribe(inbox := producer.new_inbox(), lambda reply: said.append(json.loads(reply.data)))

    async def publish(model, data, reply=inbox):
        producer.send(bus.names.infer(model), data, reply)
        await producer.flush()

    yield SimpleNamespace(bus=bus, queues=OnDemandQueues(role, lambda _: None), publish=publish, said=said)
    for model in await queues.queued_models(bus):
        await queues.delete_queue(bus, model)
    await bus.close(), await producer.close()


async def test_a_request_is_stored_once_between_any_two_steps_of_making_or_removing_a_queue(leader, monkeypatch):
    spec, request, moment, calls = spec_of("m"), leader.bus.request, 0, 0

    async def request_with_a_rival(*arguments):
        nonlocal calls
        if (calls := calls + 1) == moment:
            await leader.publish("m", b"between")
        return await request(*arguments)

    await leader.queues.open(spec)
    monkeypatch.setattr(leader.bus, "request", request_with_a_rival)
    outcomes = set()
    while True:
        moment, calls = moment + 1, 0
        leader.said.clear()
        outcomes.add(await leader.queues.remove("m"))
        await leader.publish("m", b"first")
        await leader.queues.open(spec)
        if calls < moment:
            break
        await until(lambda: len(leader.said) >= 2)
        assert await stored_in(leader.bus, "m") == [b"between", b"first"], moment
        assert len(leader.said) == 2 and not any("error" in said for said in leader.said), moment
        await jetstream.call(leader.bus, f"STREAM.PURGE.{leader.bus.names.stream('m')}")
    assert moment > 10 and outcomes == {True, False}


async def test_queues_share_the_brokers_room_and_a_refused_one_says_why(leader):
    for model in "abcdef":
        await leader.queues.open(spec_of(model))
    streams = await jetstream.list_all(leader.bus, "STREAM.LIST", "streams")
    assert [stream["config"]["max_bytes"] for stream in streams] == [2 * MEGABYTE] * 6

    leader.queues.stand_in_for("g")
    await leader.bus.subscribe(reply := leader.bus.new_inbox(), (answers := []).append)
    await leader.bus.flush()
    await leader.publish("g", b"refused")
    await leader.publish("g", json.dumps({"reply": reply}).encode(), "")
    await until(lambda: len(leader.queues.held.get("g", ())) == 2)
    opening = asyncio.ensure_future(leader.queues.open(spec_of("g")))
    await until(lambda: leader.said and answers)
    assert "max_streams" in leader.said[0]["error"]["description"]
    assert "max_streams" in json.loads(answers[0].data)["error"]["message"]
    await queues.delete_queue(leader.bus, "a")
    await asyncio.wait_for(opening, PATIENCE)


async def test_a_watch_tells_of_requests_from_before_it_began_and_from_an_outage(cluster):
    broker, bus, told = cluster.nats(), await connected(cluster), []
    for model in ("early", "background", "live", "in_outage"):
        await queues.ensure_stream_of(bus, Storage(), model, MEGABYTE)
    await jetstream.store(bus, bus.names.infer("early"), msgpack.packb({}))
    arrivals = Arrivals(bus, lambda *arrival: told.append(arrival))
    for model in ("early", "background", "live", "in_outage", *map(str, range(1000))):
        arrivals.watch(model)
    await until(lambda: told)
    for subject in ("live.v1", "live", "background.background", "background.v1.background", "background"):
        await jetstream.store(bus, f"inferfleet.infer.{subject}", b"")
    await until(lambda: ("background", True) in told)
    assert told == [("early", True), ("live", True), ("background", False), ("background", True)]

    broker.stop()
    # The same store on another port, which the watcher does not know.
    broker.command[broker.command.index("-p") + 1] = str(port := cluster.grpc_port)
    elsewhere = cluster.run(broker.command, port=port)
    await (other := Bus(Settings(f"nats://127.0.0.1:{port}"), "test", quiet=True)).connect()
    await jetstream.store(other, bus.names.infer("in_outage"), b"")
    await other.close()
    elsewhere.stop(), cluster.nats()
    await until(lambda: len(told) > 4)
    assert told[4:] == [("in_outage", True)]
    arrivals.close()
    await bus.close()
