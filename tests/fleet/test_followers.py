"""Real workers that follow a bulletin. Members that run nothing, in the test's own process, make the fleet large."""

import asyncio
import collections
import shutil

import pytest

from inferfleet.runtime import catalog
from inferfleet.runtime.members.membership import SMALL_FLEET
from inferfleet.runtime.role import Role
from inferfleet.runtime.settings import Settings
from inferfleet.scheduler.sweeper import cut_streams
from inferfleet.schemas.fleet.catalog import InstanceReport, ModelSpec, State
from support.callers import body_of, floats_in
from support.models import Puppet
from support.processes import Cluster
from support.waiting import PATIENCE, until


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, forks_roles=True) as cluster:
        cluster.broker = cluster.nats()
        yield cluster


@pytest.fixture
async def elders(cluster, monkeypatch):
    """Workers that are older than any which the test starts, and so fill the front."""
    monkeypatch.setattr("gc.freeze", lambda: None)
    roles = [Role(Settings(cluster.nats_url), "worker") for _ in range(SMALL_FLEET + 1)]
    for role in roles:
        await role.join()
    await until(lambda: roles[-1].catalog.membership.follows)
    yield roles
    await end(roles)


async def end(roles):
    while roles:
        role = roles.pop()
        await role.catalog.stop_watching()
        role.catalog.membership._act_as_relay(False)
        await role.bus.close()


async def test_followers_scale_by_the_relays_survey_outlive_it_and_fall_silent(cluster, elders):
    puppet, heard = Puppet(cluster.repository, config="max_batch_size: 1"), collections.Counter()
    bus = elders[0].bus
    await bus.subscribe(bus.names.internal(">"), lambda message: heard.update([message.subject]))
    scheduler = cluster.scheduler()
    workers = [cluster.worker("--min-instances", 0, "--max-instances", 2, "--scale-down-delay", 1) for _ in range(2)]
    await until(lambda: sum(bool(one.revision) for one in elders[0].catalog.view.members.values()) == 2)
    (first_relay,) = await until(lambda: elders[0].catalog.view.schedulers)

    def sizes():
        return [[0, *(event["instances"] for event in worker.events("scaling"))][-1] for worker in workers]

    def questions_to(relay):
        return heard[bus.names.internal("wanted", relay.id)]

    async with cluster.producer() as producer:
        # Until it is known what an instance can do, one is wanted.
        assert floats_in(await producer.ask("puppet", body_of(sleep=0.3))) == [2]
        await until(lambda: elders[0].catalog.view.capacities)
        burst = [await producer.send("puppet", body_of(x, gate="go")) for x in range(60)]
        await until(lambda: sizes() == [2, 2] and questions_to(first_relay))
        scheduler.kill()
        await until(lambda: questions_to(elders[0].catalog.me))
        assert sizes() == [2, 2]
        puppet.open("go")
        assert [floats_in(await sent) for sent in burst] == [[x + 1] for x in range(60)]
        await until(lambda: sizes() == [0, 0])

    async with asyncio.timeout(PATIENCE):
        while any(".wanted." in subject or subject.endswith(".ask") for subject in list(heard)):
            heard.clear()
            await until(lambda: heard[bus.names.internal("bulletin")] > 2)


async def test_a_follower_restores_what_was_loaded_when_the_broker_and_the_whole_front_are_lost(cluster, elders):
    Puppet(cluster.repository)
    scheduler = cluster.scheduler("--model-control-mode", "explicit", "--load-model", "puppet")
    worker = cluster.worker()
    await until(lambda: any(report.state == State.READY for report in elders[-1].catalog.view.reports()))
    scheduler.kill(), cluster.broker.kill()
    await end(elders)
    shutil.rmtree(cluster.folder / f"nats-{cluster.nats_port}")
    cluster.broker.start()
    await until(lambda: worker.events("reconnected to NATS"))
    scheduler = cluster.scheduler("--model-control-mode", "explicit")
    (ready,) = await until(lambda: scheduler.events("scheduler is ready"))
    assert ready["models"] == 1


async def test_a_stream_is_not_cut_for_an_instance_that_the_view_has_yet_to_show(cluster, elders, monkeypatch):
    monkeypatch.setattr(catalog, "_VIEW_GAP_SECONDS", 1000)
    leader, streamer = elders[0], elders[-1].catalog
    streamer.me.instances = [InstanceReport("new", "m", 1, State.READY)]
    streamer.announce()
    await until(lambda: leader.catalog.membership.members[streamer.me.id].instances)

    async def find(bus, model, number, stored_at):
        return {1: "dead", 2: "new"}[number]

    monkeypatch.setattr(cut_streams.stream_marks, "find", find)
    streams = cut_streams.CutStreams(leader, ModelSpec("m"))
    streams._last_suspect = 2
    assert await streams.among({1: 0.0, 2: 0.0}) == [1]
