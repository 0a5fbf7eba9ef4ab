"""Asking after callers, on real brokers. Patience is counted in rounds, so these run them faster than a fleet does."""

import asyncio
import contextlib
import json
import signal
from types import SimpleNamespace

import nats
import pytest

from inferfleet.client.producer import Producer
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.queue import callers as callers_module
from inferfleet.runtime.queue.callers import MOST_ROUNDS, Absence, Caller, Callers
from inferfleet.runtime.queue.envelope import Envelope
from inferfleet.runtime.settings import Settings
from inferfleet.runtime.telemetry.stats import ORPHANS, ModelStats
from inferfleet.scheduler.sweeper import queued_callers
from inferfleet.schemas.wire.messages import Request
from inferfleet.workers.generation import orphans
from inferfleet.workers.generation.generator import Load
from support.ports import free_port
from support.waiting import PATIENCE, until

ROUND = 0.05
TEXT_MODEL = {"backend": "llm", "parameters": {}}
LIVE, DEAD = Caller("_INBOX.live", False), Caller("_INBOX.dead", False)


@pytest.fixture
async def links():
    async with contextlib.AsyncExitStack() as stack:

        async def bus(port, user=""):
            await (made := Bus(Settings(f"nats://{user}127.0.0.1:{port}"), "test", quiet=True)).connect()
            stack.push_async_callback(made.close)
            return made

        async def callers(port, user="", **options):
            await (made := Callers(await bus(port, user), **options)).start()
            stack.push_async_callback(made.stop)
            return made

        async def listen(port, subject):
            link = await nats.connect(f"nats://127.0.0.1:{port}")
            stack.push_async_callback(link.close)
            subscription = await link.subscribe(subject)
            await link.flush()
            return subscription

        yield SimpleNamespace(bus=bus, callers=callers, listen=listen)


async def verdicts(callers, asked, wanted=0):
    """Of twice the rounds that a verdict takes, and more until there are `wanted`."""
    found, rounds = {}, 0
    async with asyncio.timeout(PATIENCE):
        while (rounds := rounds + 1) <= 2 * MOST_ROUNDS or len(found) < wanted:
            found = callers.check(asked) | found
            await asyncio.sleep(ROUND)
    return found


def broker_with(cluster, config, port=None):
    (file := cluster.folder / f"{port}.conf").write_text(config)
    return cluster.nats("-c", file, port=port)


async def test_a_plain_producer_is_found_dead_or_alive_and_is_sent_nothing(cluster, links):
    port = cluster.nats().port
    heard, _ = await links.listen(port, LIVE.reply), await links.listen(port, "_INBOX.shared.*")
    asked = [LIVE, DEAD, Caller("_INBOX.shared.1", False)]
    assert await verdicts(await links.callers(port), asked, 1) == {DEAD: Absence.GONE}
    assert heard.pending_msgs == 0
    assert await verdicts(await links.callers(port, checks_plain=False), asked) == {}


async def test_one_miss_is_forgiven(cluster, links):
    port = cluster.nats().port
    callers = await links.callers(port)
    for _ in range(2):
        assert callers.check([LIVE]) == {}
        await asyncio.sleep(ROUND)
    await links.listen(port, LIVE.reply)
    assert await verdicts(callers, [LIVE, DEAD], 1) == {DEAD: Absence.GONE}


async def test_a_plain_producer_that_comes_back_is_told_why_its_request_ended(cluster, links, monkeypatch):
    monkeypatch.setattr(callers_module, "_RETURN_PAUSES", (ROUND,) * 600)
    callers = await links.callers(port := cluster.nats().port)
    callers.tell_on_return(Envelope(DEAD.reply, "mine", is_json=True))
    await verdicts(callers, [DEAD], 1)
    heard = await links.listen(port, DEAD.reply)
    failure = json.loads((await heard.next_msg(PATIENCE)).data)
    assert failure["id"] == "mine" and "nobody listened" in failure["error"]["message"]
    assert await verdicts(callers, [DEAD]) == {} and heard.pending_msgs == 0


async def test_our_producer_says_which_requests_it_has_given_up_and_a_spy_does_not_keep_it_alive(cluster, links):
    bus = await links.bus(port := cluster.nats().port)
    await (producer := Producer(bus)).start()
    await bus.flush()
    calls = [producer.open("model", "nowhere", Request([]), PATIENCE, is_stream=True) for _ in range(2)]
    kept, dropped = asked = [Caller(producer._body(call)["reply"], True) for call in calls]
    producer.cancel(calls[1])
    callers = await links.callers(port)
    assert await verdicts(callers, asked, 1) == {dropped: Absence.GAVE_UP}
    await bus.close()
    assert await verdicts(callers, [kept], 1) == {kept: Absence.GONE}
    await links.listen(port, "_INBOX.>")
    assert await verdicts(await links.callers(port), [kept, DEAD], 1) == {kept: Absence.SILENT}


async def test_a_lenient_check_finds_only_our_producers_that_nobody_listens_for(cluster, links):
    port = cluster.nats().port
    blocked, dead = Caller("_INBOX.blocked.1", True), Caller("_INBOX.killed.1", True)
    await links.listen(port, "_INBOX.blocked.*")
    await (producer := Producer(bus := await links.bus(port))).start()
    await bus.flush()
    # As a pack's reply is, which no call has.
    unknown = Caller(producer._answers + "p1", True)
    callers = await links.callers(port, is_lenient=True)
    assert await verdicts(callers, [blocked, dead, unknown, DEAD], 1) == {dead: Absence.GONE}
    assert await callers.returned([dead, unknown, blocked, DEAD]) == {unknown, blocked}


async def test_a_request_that_runs_on_while_later_ones_end_is_still_checked(cluster, links):
    finder = queued_callers.QueuedCallers(await links.bus(port := cluster.nats().port), TEXT_MODEL)
    await links.listen(port, "_INBOX.live.*")
    await finder.callers.start()
    replies = [f"_INBOX.live.{n}" for n in range(1000)] + [DEAD.reply, "_INBOX.live.last"]
    queued = {n: SimpleNamespace(envelope=Envelope(r, "", False), is_grouped=False) for n, r in enumerate(replies)}
    finder._moving_stretch = lambda _: []
    assert finder.may_miss_held(len(queued), stored=1)
    async with asyncio.timeout(PATIENCE):
        while not (absent := finder.absent(queued, stored=1, held={1000})):
            await asyncio.sleep(ROUND)
    assert absent == {1000: Absence.GONE}


async def test_a_listener_on_another_server_counts_and_so_does_doubt_while_that_one_is_silent(cluster, links):
    routes = [f"nats://127.0.0.1:{free_port()}" for _ in range(2)]
    flags = ["--cluster_name", "c", "--routes", ",".join(routes)]
    near, far = (cluster.nats("--name", f"n{n}", "--cluster", routes[n], *flags, port=free_port()) for n in range(2))
    await until(lambda: all("Route connection created" in server.log for server in (near, far)))
    heard, bus = await links.listen(far.port, LIVE.reply), await links.bus(near.port)
    await reaches(bus, heard)
    callers = await links.callers(near.port)
    assert await verdicts(callers, [LIVE, DEAD], 1) == {DEAD: Absence.GONE}
    far.popen.send_signal(signal.SIGSTOP)
    try:
        assert await verdicts(callers, [LIVE]) == {}
    finally:
        far.popen.send_signal(signal.SIGCONT)


async def reaches(bus, subscription):
    async with asyncio.timeout(PATIENCE):
        while not subscription.pending_msgs:
            bus.send(subscription.subject)
            await asyncio.sleep(ROUND)


@pytest.mark.parametrize("fleet_side", [0, 1], ids=["fleet on the hub", "fleet on the leaf"])
async def test_a_listener_across_a_leaf_connection_counts(cluster, links, fleet_side):
    address = f"127.0.0.1:{free_port()}"
    hub = broker_with(cluster, f'leafnodes {{ listen: "{address}" }}')
    leaf = broker_with(cluster, f'leafnodes {{ remotes: [ {{ url: "nats://{address}" }} ] }}', free_port())
    near, far = (hub, leaf)[fleet_side], (leaf, hub)[fleet_side]
    await reaches(await links.bus(near.port), await links.listen(far.port, LIVE.reply))
    assert await verdicts(await links.callers(near.port), [LIVE, DEAD], 1) == {DEAD: Absence.GONE}


async def test_where_the_question_is_forbidden_every_plain_producer_counts_as_alive(cluster, links):
    user = '{ user: fleet, password: test, permissions: { publish: { deny: "$SYS.>" } } }'
    broker = broker_with(cluster, f"authorization {{ users: [ {user} ] }}")
    callers = await links.callers(broker.port, "fleet:test@")
    assert await verdicts(callers, [DEAD]) == {}
    refusals = broker.log.count("Publish Violation")
    assert await verdicts(callers, [DEAD]) == {}
    assert 0 < refusals == broker.log.count("Publish Violation")


async def test_after_an_outage_callers_are_given_time_to_come_back(cluster, links):
    broker = cluster.nats()
    await (callers := Callers(bus := await links.bus(broker.port))).start()
    broker.kill()
    broker.start()
    await until(lambda: bus.epoch and bus.is_connected)
    assert await verdicts(callers, [DEAD, Caller("_INBOX.ours.1", True)]) == {}


async def test_a_long_backlog_is_gone_through_with_few_questions_in_each_round(cluster, links, monkeypatch):
    monkeypatch.setattr(queued_callers, "ROUND_SECONDS", 0)
    port = cluster.nats().port
    await links.listen(port, "_INBOX.live.*")
    questions = await links.listen(port, "$SYS.REQ.ACCOUNT.PING.CONNZ")
    replies = [f"_INBOX.live.{n}" for n in range(600)] + [DEAD.reply] + [f"_INBOX.ours.{n}" for n in range(5000)]
    queued = {
        number: SimpleNamespace(envelope=Envelope(reply, "", False), is_grouped="ours" in reply)
        for number, reply in enumerate(replies, 1)
    }
    finder = queued_callers.QueuedCallers(await links.bus(port), TEXT_MODEL)
    await finder.callers.start()
    found, rounds = [], 0
    async with asyncio.timeout(PATIENCE):
        while len(queued) > 600:
            if absent := finder.absent(queued, len(queued)):
                found.append(sorted(absent))
            queued, rounds = {n: request for n, request in queued.items() if n not in absent}, rounds + 1
            await asyncio.sleep(2 * ROUND)
    assert sorted(found) == [[601], list(range(602, 5602))]
    assert 0 < questions.pending_msgs <= rounds * 513


async def test_work_in_an_external_engine_that_is_not_ours_is_reported_once_and_then_the_watch_sleeps(
    cluster, links, monkeypatch
):
    monkeypatch.setattr(orphans, "ROUND_SECONDS", 0.001)
    loads, totals = [], ModelStats()

    def load():
        loads.append(Load(running=int(len(loads) < 200), kv_use=0.5))
        return loads[-1]

    config = {"parameters": {"orphan_settle_seconds": {"string_value": "0.001"}}}
    launch, generator = SimpleNamespace(spec=SimpleNamespace(config=config)), SimpleNamespace(load=load, runs=list)
    bus = await links.bus(cluster.nats().port)
    loop = SimpleNamespace(bus=bus, launch=launch, replies=None, ledger=SimpleNamespace(stats=totals))
    await (watch := orphans.OrphanWatch(loop, generator, lambda _: None)).start()
    watch.note_change()
    await asyncio.wait_for(watch._detecting, PATIENCE)
    assert sum(totals.row) == totals.row[ORPHANS["unowned"]] == 1 and len(loads) > 200


async def test_a_broker_that_stalls_is_not_held_against_our_producers(cluster, links):
    broker = cluster.nats()
    await (producer := Producer(await links.bus(broker.port))).start()
    call = producer.open("m", "inferfleet.infer.m", Request([]), PATIENCE)
    asked, callers = [Caller(producer._answers + call.token, True)], await links.callers(broker.port)
    broker.popen.send_signal(signal.SIGSTOP)
    assert await verdicts(callers, asked) == {}
    broker.popen.send_signal(signal.SIGCONT)
    assert await verdicts(callers, asked) == {}
