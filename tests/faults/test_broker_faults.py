"""Brokers that die, forget or have too little room, and schedulers that disagree."""

import asyncio
import collections
import itertools
import json
import shutil
import signal
import time

import msgpack
import nats
import numpy as np
import pytest

from inferfleet.cli.up.brokers import find_broker
from inferfleet.client import AsyncClient, outbox
from inferfleet.client.producer import Producer
from inferfleet.runtime.nats import jetstream
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.nats.stream_setup import Storage, ensure_stream
from inferfleet.runtime.queue import queues
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.wire.messages import Request
from inferfleet.schemas.wire.names import escape
from support.callers import PlainProducer, body_of, floats_in
from support.models import Puppet
from support.ports import free_port
from support.processes import is_listening
from support.sequences import PATIENT, STATE, Tally, cause
from support.waiting import PATIENCE, until, wait_until

ELECTION_SECONDS = 90


def announced(cluster):
    index = cluster.index()
    return {entry["name"] for entry in index} if isinstance(index, list) else set()


def start_scheduler(cluster, *flags):
    scheduler = cluster.scheduler(*flags)
    wait_until(lambda: scheduler.events("scheduler is ready"))
    return scheduler


def start_nodes(cluster, *flags):
    ports, routes = [cluster.nats_port, free_port(), free_port()], [f"nats://127.0.0.1:{free_port()}" for _ in range(3)]
    flags = [*flags, "--cluster_name", "c", "--routes", ",".join(routes)]
    return [cluster.nats("--name", p, "--cluster", r, *flags, port=p) for p, r in zip(ports, routes, strict=True)]


async def streams(producer):
    return {info.config.name: info for info in await producer.connection.jetstream().streams_info()}


async def test_acknowledged_requests_on_disk_survive_a_killed_broker(cluster):
    Puppet(cluster.repository)
    broker, _ = cluster.nats(), start_scheduler(cluster)
    async with cluster.producer() as producer:
        sent = [await producer.send("puppet", body_of(number)) for number in range(50)]
        broker.kill()
        await until(lambda: not producer.connection.is_connected)
        broker.start()
        await until(lambda: producer.connection.is_connected)
        cluster.worker()
        assert list(map(floats_in, await asyncio.gather(*sent))) == [[number + 1] for number in range(50)]


@pytest.mark.timeout(300)
async def test_callers_see_no_error_while_each_node_of_a_cluster_dies_in_turn(cluster):
    Puppet(cluster.repository), Tally(cluster.repository, "tally", f"{PATIENT} {STATE}")
    nodes = start_nodes(cluster)
    urls = ",".join(f"nats://127.0.0.1:{node.port}" for node in nodes)
    cluster.redis(), cluster.scheduler("--nats-url", urls, "--queue-replicas", 3)
    cluster.gateway("--nats-url", urls), cluster.worker("--nats-url", urls)
    cluster.wait_for("puppet"), cluster.wait_for("tally")

    async with AsyncClient(urls) as client:

        async def over_http(number):
            answer = await asyncio.to_thread(cluster.infer, "puppet", body_of(number), patience=ELECTION_SECONDS)
            assert floats_in(answer.json) == [number + 1]

        async def by_client(number):
            assert (await client.infer("puppet", {"x": np.float32([[number]])}))["y"].item() == number + 1

        async def in_sequence(number):
            result = await client.infer("tally", {"x": np.int32([[1]])}, sequence_id=1, sequence_start=number == 0)
            assert result["sum"].item() == number + 1

        answered, stop = dict.fromkeys((over_http, by_client, in_sequence), 0), asyncio.Event()
        pause = 0

        async def keep_calling(call):
            for answered[call] in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                await call(answered[call])
                await asyncio.sleep(pause)

        async def go_on():
            before = dict(answered)
            await until(lambda: all(answered[call] > before[call] + 10 for call in before), ELECTION_SECONDS)

        async with asyncio.TaskGroup() as callers:
            for call in answered:
                callers.create_task(keep_calling(call))
            for node in nodes:
                # At full speed when it dies, so that requests are in flight.
                pause = 0
                await go_on()
                node.kill()
                pause = 0.05
                await go_on()
                await asyncio.to_thread(node.start)
                cluster.nats_port = node.port
                await until_every_replica_is_current(cluster)
            await go_on()
            stop.set()
    await until(lambda: cluster.depth("puppet") == 0, ELECTION_SECONDS)


async def until_every_replica_is_current(cluster):
    """Losing a second node before then is more than three can bear."""

    async def is_current(connection, subject):
        try:
            group = json.loads((await connection.request(f"$JS.API.{subject}", timeout=1)).data).get("cluster", {})
        except Exception:
            return False
        return "leader" in group and [replica["current"] for replica in group.get("replicas", ())] == [True, True]

    subjects = [f"STREAM.INFO.inferfleet{name}" for name in ("_puppet", "_tally", "-catalog")]
    subjects += ["CONSUMER.INFO.inferfleet_puppet.default", "CONSUMER.INFO.inferfleet_tally.sequences"]
    async with cluster.producer() as producer, asyncio.timeout(2 * PATIENCE):
        while not all([await is_current(producer.connection, subject) for subject in subjects]):
            await asyncio.sleep(0.1)


async def test_with_no_scheduler_a_worker_rebuilds_an_emptied_broker_and_expires_requests(cluster):
    Puppet(cluster.repository), Puppet(cluster.repository, "unserved")
    broker, scheduler, gateway, _ = (
        cluster.nats(),
        cluster.scheduler(),
        cluster.gateway(),
        cluster.worker("--models", "puppet"),
    )
    cluster.wait_for("puppet")
    scheduler.stop(), gateway.kill(), broker.kill()
    shutil.rmtree(cluster.folder / f"nats-{cluster.nats_port}")
    broker.start(), cluster.gateway()
    cluster.wait_for("puppet")
    assert floats_in(cluster.infer("puppet", body_of()).json) == [2]
    async with cluster.producer() as producer:
        answer = await producer.ask("unserved", body_of(timeout=100_000))
        assert cause(answer).startswith("DEADLINE_EXCEEDED") and "no worker runs this model" in cause(answer)
        assert "inferfleet-dead-letters" in await streams(producer)


async def test_a_second_repository_counts_only_while_its_scheduler_runs(cluster):
    Puppet(cluster.repository), Puppet(cluster.folder / "others", "other")
    cluster.nats(), cluster.gateway()
    first = start_scheduler(cluster)
    async with cluster.producer() as producer:
        sent = await producer.send("puppet", body_of())
        await until(lambda: is_listening(cluster.http_port))
        second = cluster.role("scheduler", "--model-repository", cluster.folder / "others", "--metrics-port", 0)
        await until(lambda: "a newer scheduler" in first.log and announced(cluster) == {"other"})
        orphan = await producer.send("other", body_of())
        # Long enough for it to have heard everyone, after which a scheduler removes unused queues.
        beats = collections.Counter()
        members = await producer.connection.subscribe("inferfleet.fleet.member.*")
        while max(beats.values(), default=0) < 4:
            beats[(await members.next_msg(PATIENCE)).subject] += 1
        second.kill()
        await until(lambda: announced(cluster) == {"puppet"})
        cluster.worker()
        assert floats_in(await sent) == [2]
        assert cause(await orphan).startswith("NOT_FOUND")


async def test_a_model_that_left_the_repository_has_its_requests_told_and_its_queue_removed(cluster):
    Puppet(cluster.repository)
    gone = Puppet(cluster.repository, "gone.v2")
    cluster.nats()
    first = start_scheduler(cluster)
    async with cluster.producer() as producer:
        before = set(await streams(producer))
        sent = [await producer.send(escape("gone.v2") + lane, body_of()) for lane in ("", ".v1")]
        kept = await producer.send("puppet", body_of())
        first.stop(), shutil.rmtree(gone.folder)
        second = cluster.scheduler()
        for answer in await asyncio.gather(*sent):
            assert cause(answer).startswith("NOT_FOUND") and "gone.v2" in cause(answer)
        await until(lambda: second.events("removed the queue of a model that is not loaded"))
        assert len(before - set(await streams(producer))) == 1
        assert await producer.stored("puppet") == 1 and not kept.has_answer


# Round shares fill 128 and 576 to the last byte. 48 is less than the dead letters alone ask for.
@pytest.mark.parametrize(
    ("storage", "megabytes", "nodes"), [("file", 128, 1), ("memory", 48, 1), ("file", 576, 1), ("file", 600, 3)]
)
async def test_a_broker_with_too_little_room_serves_every_model(cluster, storage, megabytes, nodes):
    models = [Puppet(cluster.repository, name).folder.name for name in "abcd"]
    (cluster.folder / "small.conf").write_text(f"jetstream {{ max_mem: {megabytes}MB, max_file: {megabytes}MB }}")
    cluster.nats("-c", "small.conf") if nodes == 1 else start_nodes(cluster, "-c", "small.conf")
    flags = ["--queue-storage", storage, "--queue-replicas", nodes]
    scheduler = start_scheduler(cluster, *flags)
    assert scheduler.events("NATS has no room for --max-queue-bytes for every model")
    async with cluster.producer() as producer:
        sent = [await producer.send(model, body_of()) for model in models]
        scheduler.kill(), start_scheduler(cluster, *flags), cluster.worker()
        assert list(map(floats_in, await asyncio.gather(*sent))) == [[2]] * 4


@pytest.mark.parametrize("storage", ["memory", "file"])
@pytest.mark.parametrize("oldest", ["is cancelled", "runs"])
async def test_a_request_between_two_that_were_removed_is_still_served(cluster, storage, oldest):
    puppet = Puppet(cluster.repository, "m", "max_batch_size: 1")
    cluster.nats()
    gateway, scheduler = cluster.gateway(), cluster.scheduler("--queue-storage", storage)
    await until(lambda: gateway.events("gateway is ready") and scheduler.events("scheduler is ready"))
    async with cluster.producer() as producer:

        async def cancel(sent, depth):
            await producer.cancel("m", sent)
            await until(lambda: cluster.metric("nv_inference_pending_request_count", "m") == depth)

        first, middle, last = [await producer.send("m", {**body_of(), "id": name}) for name in "abc"]
        pinned = await producer.send("m.v1", {**body_of(), "id": "d"})
        await cancel(last, 3)
        if oldest == "is cancelled":
            await cancel(first, 2)
        cluster.worker()
        assert floats_in(await middle) == floats_in(await pinned) == [2]
        await until(lambda: cluster.metric("nv_inference_pending_request_count", "m") == 0)
        assert sorted(puppet.started) == (["a", "b", "d"] if oldest == "runs" else ["b", "d"])


async def test_requests_that_outlive_their_broker_run_once_and_reach_a_producer_that_is_slow_to_return(cluster):
    puppet, broker = Puppet(cluster.repository, config="max_batch_size: 1"), cluster.nats()
    cluster.scheduler("--queue-storage", "file"), cluster.gateway(), cluster.worker()
    cluster.wait_for("puppet")
    # With nats-py's defaults, it stays away for 2 s.
    plain = PlainProducer(await nats.connect(cluster.nats_url), "inferfleet")
    async with cluster.producer() as producer:
        await producer.send("puppet", {"id": "held", **body_of(gate="go")})
    await until(lambda: puppet.started)
    sent = [await plain.send("puppet", {"id": f"plain {n}", **body_of(n)}) for n in range(3)]
    bodies = [{"id": f"call {n}", **body_of(n, sleep=0.05)} for n in range(3)]
    calls = [asyncio.create_task(asyncio.to_thread(cluster.infer, "puppet", body)) for body in bodies]
    await until(lambda: cluster.depth("puppet") == 6)
    broker.kill(), cluster.nats(), puppet.open("go")
    assert [floats_in(await one) for one in sent] == [floats_in((await call).json) for call in calls] == [[1], [2], [3]]
    async with asyncio.timeout(PATIENCE):
        while await plain.stored("puppet"):
            await asyncio.sleep(0.01)
    await plain.connection.close()
    # The last one's copy can start before its cancel has come.
    assert len([name for name in puppet.started if name.startswith("call")]) <= 4


async def with_a_queue(cluster):
    await (bus := Bus(Settings(cluster.nats_url), "test", quiet=True)).connect()
    await ensure_stream(bus, Storage(), {"name": bus.names.stream("m"), "subjects": [bus.names.infer("m")]}, 1 << 20)
    return bus


async def test_a_request_is_sent_again_if_it_was_lost_and_not_if_the_broker_only_stalls(cluster, monkeypatch):
    monkeypatch.setattr(outbox, "_SILENCE_SECONDS", 0.05)
    broker, bus = cluster.nats(), await with_a_queue(cluster)
    await (producer := Producer(bus)).start()
    doubts, copies = [], []
    producer.outbox.on_doubt = doubts.append
    await bus.subscribe("unstored", copies.append)
    broker.popen.send_signal(signal.SIGSTOP)
    try:
        # Each silence would have the earlier requests sent once more.
        for number in range(1, 4):
            producer.send(producer.open("m", bus.names.infer("m"), Request([]), PATIENCE))
            await until(lambda number=number: len(doubts) >= number)
    finally:
        broker.popen.send_signal(signal.SIGCONT)
    producer.send(producer.open("m", "unstored", Request([]), PATIENCE))
    await until(lambda: len(copies) > 1)
    assert (await queues.state_of(bus, "m")).messages == 3
    producer.cancel_all()
    await bus.close()


async def test_a_message_that_is_counted_and_cannot_be_read_is_no_part_of_the_depth(cluster, monkeypatch):
    cluster.nats()
    bus, look_into = await with_a_queue(cluster), jetstream.look_into

    async def count_a_lost_message(*arguments):
        """As nats-server 2.12 does after a full disk."""
        reply = await look_into(*arguments)
        if state := reply and reply.get("state"):
            count = state["messages"] + 1
            state.update(messages=count, subjects={bus.names.infer("m"): count}, first_seq=1, first_ts="2020-01-01")
        return reply

    await jetstream.store(bus, bus.names.infer("m"), b"lost")
    await jetstream.delete(bus, bus.names.stream("m"), 1)
    monkeypatch.setattr(jetstream, "look_into", count_a_lost_message)
    assert await queues.state_of(bus, "m") == queues.QueueState(last=1)
    await jetstream.store(bus, bus.names.infer("m"), b"real")
    state = await queues.state_of(bus, "m")
    assert (state.messages, state.first, *state.by_lane.values()) == (1, 2, 1)
    assert state.oldest_stored_at == (await jetstream.read(bus, bus.names.stream("m"), seq=2)).stored_at
    await bus.close()


@pytest.mark.parametrize("gap", [False, True], ids=["whole", "with a gap"])
async def test_requests_that_expire_together_are_each_told_once_in_few_round_trips(cluster, gap):
    Puppet(cluster.repository)
    cluster.nats()
    scheduler, count = start_scheduler(cluster), 2000
    async with cluster.producer() as producer:
        link = producer.connection
        answers, deletions = await link.subscribe("_INBOX.r.*"), await link.subscribe("$JS.API.STREAM.MSG.DELETE.*")
        # So that it finds them all expired.
        scheduler.popen.send_signal(signal.SIGSTOP)
        for number in range(count):
            data = msgpack.packb({"reply": f"_INBOX.r.{number}", **body_of(timeout=1)})
            await (link.request if number == count - 1 else link.publish)("inferfleet.infer.puppet", data)
        if gap:
            await link.jetstream().delete_msg("inferfleet_puppet", 1001)
        scheduler.popen.send_signal(signal.SIGCONT)
        async with asyncio.timeout(PATIENCE):
            while await producer.stored("puppet"):
                await asyncio.sleep(0.05)
        told = [await answers.next_msg(PATIENCE) for _ in range(count - gap)]
        assert {answer.subject for answer in told} == {f"_INBOX.r.{n}" for n in range(count) if n != 1000 or not gap}
        assert {msgpack.unpackb(answer.data)["error"]["code"] for answer in told} == {"DEADLINE_EXCEEDED"}
        assert not answers.pending_msgs
        # The calls of one round trip share an inbox.
        inboxes = {(await deletions.next_msg(PATIENCE)).reply.rpartition(".")[0] for _ in range(count)[gap:]}
        assert len(inboxes) < count / 20


async def test_an_outage_is_never_older_than_its_start(cluster):
    broker, bus = cluster.nats(), Bus(Settings(cluster.nats_url), "test", quiet=True)
    await bus.connect()
    for _ in range(2):
        before, is_back = time.monotonic(), asyncio.Event()
        bus.on_reconnect.append(is_back.set)
        broker.kill()
        while bus.send("anything"):
            await asyncio.sleep(0)
        assert bus.down_since >= before
        await asyncio.to_thread(broker.start)
        await is_back.wait()
    await bus.close()


async def test_reading_a_queue_while_it_is_being_made_does_not_crash_the_broker(cluster):
    broker = cluster.nats()
    maker, reader = (Bus(Settings(cluster.nats_url), name, quiet=True) for name in ("maker", "reader"))
    await maker.connect(), await reader.connect()
    for model in map(str, range(100)):
        stream = maker.names.stream(model)
        config = {"name": stream, "subjects": [maker.names.infer(model)]}
        making = asyncio.ensure_future(ensure_stream(maker, Storage(), config, 1 << 20))
        while not making.done():
            assert await asyncio.gather(*[jetstream.read_from(reader, stream, 1) for _ in range(8)]) == [None] * 8
            assert await queues.state_of(reader, model) == queues.QueueState()
        await making
        await jetstream.store(maker, maker.names.infer(model), b"first")
        assert (await jetstream.read_from(reader, stream, 1)).data == b"first"
    assert broker.popen.poll() is None
    await maker.close(), await reader.close()


def test_nats_without_jetstream_is_named_in_the_log(cluster):
    Puppet(cluster.repository)
    program = find_broker("nats-server")
    cluster.run([program.path, "-a", "127.0.0.1", "-p", cluster.nats_port], program.environment, cluster.nats_port)
    roles = [cluster.scheduler(), cluster.gateway(), cluster.worker()]
    wait_until(lambda: all("does nats-server run with --jetstream?" in role.log for role in roles))
    assert "JetStream" in cluster.get("/v2/health/ready").json["error"]
