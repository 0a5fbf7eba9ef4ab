"""A large fleet's heartbeats and bulletin, on a real broker. The test beats for every member, so no clock matters."""

import asyncio
import contextlib

import pytest

from inferfleet.runtime.catalog_records import Records
from inferfleet.runtime.members import bulletin
from inferfleet.runtime.members.membership import Membership
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.nats.stream_setup import Storage
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.fleet.catalog import DesiredState, InstanceReport, Member, State
from support.waiting import until


class Part(Membership):
    def __init__(self, bus, me):
        super().__init__(bus, me, lambda _: None, only_watches=me.role == "instance")
        self.bus, self.me, self.heard, self.heard_bytes = bus, me, 0, 0
        subscribe = bus.subscribe

        def counting(subject, handle):
            def hear(message):
                self.heard, self.heard_bytes = self.heard + 1, self.heard_bytes + len(message.data)
                handle(message)

            return subscribe(subject, hear)

        bus.subscribe = counting


class Fleet:
    def __init__(self, url, namespace):
        self._settings, self.parts, self._count = Settings(url, namespace=namespace), [], 0

    async def add(self, role="worker", started_at=None):
        name, self._count = f"{role}-{self._count:03}", self._count + 1
        instances = [InstanceReport(f"{name}/m/1/0", "m", 1, State.READY, digest="d" * 200)]
        await (bus := Bus(self._settings, name)).connect()
        self.parts.append(part := Part(bus, Member(name, role, started_at or self._count, instances)))
        await part.start()
        part.greet(), part.announce()
        return part

    async def grow_to(self, size):
        while len(self.parts) < size:
            await self.add("worker" if len(self.parts) > 1 else ("scheduler", "gateway")[len(self.parts)])
        await self.beat(5)

    async def settle(self):
        """Returns once a bulletin, a question about it and the answer have had their turns."""
        for _ in range(5):
            await asyncio.gather(*(part.bus.flush() for part in self.parts))

    async def beat(self, times=1):
        for _ in range(times):
            await self.settle()
            for part in self.parts:
                part.beat()
        await self.settle()

    async def kill(self, parts):
        for part in list(parts):
            self.parts.remove(part)
            part._act_as_relay(False)
            await part.bus.close()

    @contextlib.asynccontextmanager
    async def counting(self):
        for part in self.parts:
            part.heard = part.heard_bytes = 0
        yield
        await self.settle()

    @property
    def followers(self):
        return [part for part in self.parts if part.follows]

    def agrees(self):
        everyone = {part.me.id: part.me for part in self.parts if part.me.role != "instance"}
        return all(part.members == everyone for part in self.parts)


@pytest.fixture(scope="module")
def broker(shared_cluster):
    # The whole bulletin takes several messages.
    (shared_cluster.folder / "small.conf").write_text("max_payload: 16384")
    shared_cluster.nats("-c", "small.conf")
    return shared_cluster


@pytest.fixture
async def fleet(broker, request, monkeypatch):
    monkeypatch.setattr(bulletin, "_GAP_SECONDS", 0)
    fleet = Fleet(broker.nats_url, request.node.name[:32])
    yield fleet
    await fleet.kill(fleet.parts)


async def test_what_a_worker_hears_does_not_grow_with_the_fleet(fleet):
    heard = {}
    for size in (20, 80):
        await fleet.grow_to(size)
        assert fleet.agrees() and len(fleet.followers) == size - 6
        for part in fleet.parts:
            part.me.instances[0].capacity += 1
            part.announce()
        await fleet.settle()
        async with fleet.counting():
            await fleet.beat()
        # Its own heartbeat and the bulletin; and for the others every heartbeat too.
        assert {part.heard for part in fleet.parts} == {2, size + 1}
        heard[size] = fleet.parts[-1].heard_bytes
        await fleet.beat(size // 8)
        assert fleet.agrees()
    assert heard[80] < 1.1 * heard[20]

    followers = fleet.followers
    async with fleet.counting():
        gateway, instance = await fleet.add("gateway"), await fleet.add("instance")
    assert len(gateway.members) == 81 and len(instance.members) >= 80
    await until(fleet.agrees)
    assert instance.follows and max(part.heard for part in followers) <= 1


async def test_followers_learn_of_deaths_and_of_what_they_have_missed(fleet):
    await fleet.grow_to(20)
    leaver, away = fleet.parts[-1], fleet.parts[10]
    await away.stop()
    await fleet.settle()
    leaver.leave()
    await fleet.kill(fleet.parts[-2:])
    await fleet.beat()
    assert leaver.me.id in away.members and leaver.me.id not in fleet.parts[11].members
    await away.start()
    await fleet.beat(4)
    assert fleet.agrees()


async def test_a_deadly_request_and_a_models_identity_are_told_at_once_and_other_news_waits(fleet, monkeypatch):
    await fleet.grow_to(20)
    monkeypatch.setattr(bulletin, "_GAP_SECONDS", 1000)
    teller, hearer = fleet.parts[-2:]
    teller.me.revision = 1
    teller.announce()
    await until(fleet.agrees)
    teller.me.revision = 2
    await fleet.beat(2)
    assert hearer.members[teller.me.id].revision == 1
    teller.me.quarantined["request"] = 1
    teller.announce()
    await until(fleet.agrees)
    teller.me.instances[0].identity = "other weights"
    teller.announce()
    await until(fleet.agrees)


async def test_the_next_in_line_sends_the_bulletin_when_its_relay_dies(fleet):
    await fleet.grow_to(20)
    await fleet.kill(fleet.parts[:1])
    for _ in range(5):
        await fleet.beat()
        assert len(fleet.followers) == 14
    assert fleet.agrees() and {part.follows for part in fleet.followers} == {"worker-002"}
    scheduler = await fleet.add("scheduler")
    await fleet.beat(2)
    assert fleet.agrees() and {part.follows for part in fleet.followers} == {scheduler.me.id}


async def test_a_scheduler_that_replaces_the_relay_at_once_hears_of_every_worker(fleet):
    await fleet.grow_to(20)
    await fleet.kill(fleet.parts[:1])
    scheduler = await fleet.add("scheduler")
    workers = {part.me.id for part in fleet.parts if part.me.role == "worker"}
    await until(lambda: workers <= scheduler.members.keys())


async def test_a_worker_that_is_ahead_of_the_relay_takes_over_and_does_not_follow(fleet):
    await fleet.grow_to(20)
    await fleet.kill(fleet.parts[:1])
    await fleet.beat(5)
    # Like one that was frozen, or whose clock is behind. The others leave it the lead, which no follower takes.
    oldest = await fleet.add(started_at=0.5)
    await fleet.settle()
    assert not oldest.follows
    await fleet.beat(2)
    assert fleet.agrees() and {part.follows for part in fleet.followers} == {oldest.me.id}


async def test_few_hear_every_heartbeat_when_the_whole_front_dies(fleet):
    await fleet.grow_to(60)
    await fleet.kill([part for part in fleet.parts if not part.follows])
    for _ in range(13):
        await fleet.beat()
        assert len(fleet.followers) >= 54 - 4
    assert fleet.agrees() and len(fleet.followers) == 50


async def test_all_hear_the_heartbeats_under_a_leader_that_sends_no_bulletin(fleet):
    await fleet.grow_to(20)
    # As one of an earlier release does.
    fleet.parts[0]._act_as_relay(False)
    fleet.parts[0]._review_relay = lambda: None
    await fleet.beat(13)
    await fleet.add()
    await fleet.beat()
    assert fleet.agrees() and not fleet.followers


async def test_workers_that_restore_one_record_are_heard_once(fleet):
    await fleet.grow_to(10)
    listener, news = fleet.parts[0], []
    await (records := Records(listener.bus, news.append)).make_room_for(Storage(), DesiredState())
    await listener.bus.subscribe(listener.bus.names.internal("catalog", ">"), records.hear)
    await fleet.settle()
    async with fleet.counting():
        for part in fleet.parts:
            await Records(part.bus, print).store({"config": {}}, "config", "digest", if_missing=True)
    assert listener.heard == 1
    await records.store({"config": {}}, "config", "digest")
    await fleet.settle()
    assert listener.heard == 2 and news == ["config.digest"]
