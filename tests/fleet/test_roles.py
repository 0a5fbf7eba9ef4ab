"""Roles that run apart: start order, placement, and what happens when one dies."""

import asyncio
import os
import signal

import pytest

from support.callers import body_of, floats_in
from support.models import Puppet
from support.ports import free_port
from support.waiting import until, wait_until


@pytest.mark.parametrize(
    "order", ["nats scheduler worker gateway", "gateway worker scheduler nats", "worker nats gateway scheduler"]
)
async def test_roles_start_in_any_order_with_queues_on_disk(cluster, order):
    Puppet(cluster.repository)
    for name in order.split():
        process = getattr(cluster, name)(*([] if name == "nats" else ["--log-level", "debug"]))
        wait_until(lambda process=process: process.log)
    cluster.wait_for("puppet")
    assert floats_in(cluster.infer("puppet", body_of()).json) == [2]
    async with cluster.producer() as producer:
        assert (await producer.connection.jetstream().stream_info("inferfleet_puppet")).config.storage == "file"


def test_health_says_what_the_gateway_is_waiting_for(cluster):
    puppet = Puppet(cluster.repository)
    puppet.open("hold-loading")

    def waits_for(cause):
        wait_until(lambda: cause in cluster.get("/v2/health/ready").json["error"])
        assert cluster.get("/v2/health/live").status == 200 and not cluster.is_ready("puppet")

    gateway = cluster.gateway()
    wait_until(lambda: gateway.events("waiting for NATS"))
    waits_for("not connected to NATS")
    cluster.nats(), waits_for("no scheduler")
    assert cluster.get("/v2/fleet/queues").status == 503
    cluster.scheduler(), waits_for("no worker")
    worker = cluster.worker()
    waits_for("loading")
    (puppet.folder / "hold-loading").unlink()
    wait_until(cluster.is_ready)
    worker.kill()
    wait_until(lambda: not cluster.is_ready())


async def test_a_worker_can_be_limited_and_other_requests_wait_for_theirs(cluster):
    Puppet(cluster.repository, "a"), Puppet(cluster.repository, "b")
    cluster.nats(), cluster.scheduler(), cluster.gateway(), cluster.worker(environment={"INFERFLEET_MODELS": "a"})
    cluster.wait_for("a")
    async with cluster.producer() as producer:
        sent = await producer.send("b", body_of())
        assert (cluster.depth("b"), cluster.is_ready("b")) == (1, False)
        cluster.worker("--models", "b")
        assert floats_in(await sent) == [2]


async def test_two_namespaces_share_a_broker(cluster):
    Puppet(cluster.repository)
    cluster.nats(), cluster.scheduler(), cluster.worker()
    cluster.scheduler("--namespace", "blue"), cluster.gateway("--namespace", "blue")
    cluster.worker("--namespace", "blue")
    cluster.wait_for("puppet")
    async with cluster.producer("blue") as producer:
        assert floats_in(await producer.ask("puppet", body_of())) == [2]
    assert cluster.metric("inferfleet_instances_ready", "puppet") == 1


async def test_queues_have_as_many_replicas_as_asked(cluster):
    Puppet(cluster.repository)
    routes = [f"nats://127.0.0.1:{free_port()}" for _ in range(3)]
    for index, route in enumerate(routes):
        flags = ["--name", f"n{index}", "--cluster_name", "c", "--cluster", route, "--routes", ",".join(routes)]
        cluster.nats(*flags, port=free_port() if index else None)
    cluster.scheduler("--queue-replicas", 3), cluster.gateway(), cluster.worker()
    cluster.wait_for("puppet")
    async with cluster.producer() as producer:
        assert floats_in(await producer.ask("puppet", body_of())) == [2]
        assert (await producer.connection.jetstream().stream_info("inferfleet_puppet")).config.num_replicas == 3


@pytest.fixture
def fleet(cluster):
    cluster.puppet = Puppet(cluster.repository)
    cluster.broker, cluster.planner, cluster.front = cluster.nats(), cluster.scheduler(), cluster.gateway()
    cluster.staff = cluster.worker()
    cluster.wait_for("puppet")
    return cluster


def test_stateless_models_serve_with_no_scheduler_and_no_redis(fleet):
    fleet.planner.kill(), fleet.front.kill(), fleet.staff.kill()
    fleet.gateway(), fleet.worker()
    fleet.wait_for("puppet")
    assert floats_in(fleet.infer("puppet", body_of()).json) == [2]


@pytest.mark.parametrize("victim", ["instance", "worker"])
async def test_a_running_request_outlives_its_process(fleet, victim):
    async with fleet.producer() as producer:
        pid = (await producer.ask("puppet", body_of()))["parameters"]["pid"]
        sent = await producer.send("puppet", {**body_of(gate="go"), "id": "lucky"})
        await until(lambda: "lucky" in fleet.puppet.started)
        if victim == "worker":
            fleet.staff.kill(), fleet.worker()
        else:
            os.kill(pid, signal.SIGKILL)
        await until(lambda: fleet.puppet.started.count("lucky") == 2)
        fleet.puppet.open("go")
        assert (await sent)["parameters"]["pid"] != pid


async def test_a_request_that_kills_its_instance_fails_alone(fleet):
    async with fleet.producer() as producer:
        await producer.send("puppet", body_of(gate="go"))
        await until(lambda: fleet.puppet.started)
        sent = [await producer.send("puppet", body) for body in (body_of(1), body_of(die=True), body_of(3))]
        fleet.puppet.open("go")
        before, killer, after = await asyncio.gather(*sent)
    assert (floats_in(before), floats_in(after)) == ([2], [4])
    assert "died 3 times while running this request" in killer["error"]["message"]


async def test_a_model_that_holds_the_interpreter_is_not_taken_for_dead(fleet):
    fleet.worker()
    fleet.wait_for("puppet", 2)
    async with fleet.producer() as producer:
        assert floats_in(await producer.ask("puppet", {**body_of(hold_interpreter=6), "id": "slow"})) == [2]
    assert fleet.puppet.started == ["slow"]


async def test_a_stopping_worker_finishes_what_it_started_and_leaves_the_rest(fleet):
    async with fleet.producer() as producer:
        started = await producer.send("puppet", body_of(gate="go"))
        await until(lambda: fleet.puppet.started)
        waiting = await producer.send("puppet", body_of())
        fleet.staff.popen.terminate()
        await until(lambda: not fleet.is_ready("puppet"))
        fleet.worker()
        other = (await waiting)["served"]["instance"]
        fleet.puppet.open("go")
        assert (await started)["served"]["instance"] != other
    assert fleet.staff.popen.wait(30) == 0


def test_the_fleet_rebuilds_what_an_emptied_broker_forgot(fleet):
    fleet.broker.kill()
    wait_until(lambda: not fleet.is_ready())
    assert fleet.infer("puppet", body_of()).status == 503
    (fleet.folder / f"nats-{fleet.nats_port}").rename(fleet.folder / "lost")
    fleet.broker.start()
    fleet.front.kill(), fleet.gateway()
    fleet.wait_for("puppet")
    wait_until(lambda: fleet.get("/v2/models/puppet/config").status == 200)
    assert floats_in(fleet.infer("puppet", body_of()).json) == [2]
