"""Servers and accounts that limit pulls, streams and consumers."""

import asyncio
import base64
import json

import pytest

from inferfleet.runtime.nats import jetstream
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.nats.stream_setup import Storage, ensure_stream
from inferfleet.runtime.settings import Settings
from support.callers import body_of, floats_in
from support.models import Puppet
from support.processes import limited_nats
from support.sequences import PATIENT, STATE, Tally, output, step
from support.waiting import until, wait_until

MEGABYTE = 1 << 20


async def test_a_fleet_serves_under_every_limit_that_it_can_keep(cluster):
    puppet = Puppet(cluster.repository)
    Tally(cluster.repository, "tally", f"{PATIENT} {STATE}")
    Puppet(cluster.repository, "streaming", "model_transaction_policy { decoupled: true }")
    account = "max_bytes_required: true, disk_max_stream_bytes: 3MB, max_file: 100MB, max_ack_pending: 50"
    limited_nats(cluster, "limits { max_request_batch: 3, max_ack_pending: 50 }", account)
    cluster.redis(), cluster.gateway()
    scheduler = cluster.scheduler("--model-control-mode", "explicit", "--load-model", "*")
    await until(lambda: scheduler.events("scheduler is ready"))
    async with cluster.producer() as producer:
        sent = [await producer.send("puppet", body_of(number)) for number in range(100)]
        worker = cluster.worker()
        assert list(map(floats_in, await asyncio.gather(*sent))) == [[number + 1] for number in range(100)]
        assert max(map(len, puppet.batches)) > 3 and "max_request_batch" in worker.log
        steps = [await producer.send("tally", step(1, start=number == 0)) for number in range(100)]
        assert list(map(output, await asyncio.gather(*steps))) == list(range(1, 101))
        sizes = {one.config.name: one.config.max_bytes for one in await producer.connection.jetstream().streams_info()}
    assert {f"inferfleet-{name}" for name in ("catalog", "begun", "uploads", "dead-letters")} < sizes.keys()
    assert all(MEGABYTE < size <= 3 * MEGABYTE for size in sizes.values())
    assert "disk_max_stream_bytes" in scheduler.log

    def load(filler):
        files = {"file:1/model.py": (puppet.folder / "1/model.py").read_bytes(), "file:1/filler": bytes(filler)}
        parameters = {name: base64.b64encode(content).decode() for name, content in files.items()}
        parameters["config"] = json.dumps(cluster.get("/v2/models/puppet/config").json | {"name": "sent"})
        return cluster.request("POST", "/v2/repository/models/sent/load", {"parameters": parameters})

    assert "--max-queue-bytes" in load(4 * MEGABYTE).json["error"]
    assert (loaded := load(MEGABYTE)).status == 200, loaded.json


@pytest.mark.parametrize("setting", ["max_streams", "max_consumers", "max_file"])
def test_a_limit_that_cannot_be_kept_is_named(cluster, setting):
    Puppet(cluster.repository)
    limited_nats(cluster, account=f"{setting}: 1")
    scheduler = cluster.scheduler()
    (warning,) = wait_until(lambda: scheduler.events("cannot create the queues yet; still trying"))
    assert setting in warning["reason"]


async def test_a_pull_that_a_consumer_refuses_is_logged_with_the_reason(cluster):
    Puppet(cluster.repository)
    cluster.nats()
    scheduler = cluster.scheduler()
    await until(lambda: scheduler.events("scheduler is ready"))
    async with cluster.producer() as producer:
        ask, consumer = producer.connection.request, "inferfleet_puppet.default"
        config = json.loads((await ask(f"$JS.API.CONSUMER.INFO.{consumer}")).data)["config"] | {"max_expires": 10**6}
        change = json.dumps({"stream_name": "inferfleet_puppet", "config": config}).encode()
        assert b'"error"' not in (await ask(f"$JS.API.CONSUMER.DURABLE.CREATE.{consumer}", change)).data
    worker = cluster.worker()
    await until(lambda: "Exceeded MaxRequestExpires" in worker.log)


async def test_a_stream_without_a_size_gets_one_and_keeps_all_that_it_holds(cluster):
    cluster.nats()
    await (bus := Bus(Settings(cluster.nats_url), "test")).connect()
    config = {"name": "old", "subjects": ["old"]}
    await jetstream.call(bus, "STREAM.CREATE.old", config)
    for _ in range(6):
        await jetstream.store(bus, "old", bytes(MEGABYTE // 2))
    await ensure_stream(bus, Storage(), config | {"discard": "new"}, MEGABYTE)
    info = await jetstream.call(bus, "STREAM.INFO.old")
    assert info["state"]["messages"] == 6 and info["config"]["max_bytes"] > info["state"]["bytes"]
    await bus.close()


async def test_a_hundred_models_start_in_little_room(cluster):
    models = [Puppet(cluster.repository, f"m{number}").folder.name for number in range(100)]
    limited_nats(cluster, "max_file: 1GB")
    scheduler = cluster.scheduler()
    await until(lambda: scheduler.events("scheduler is ready"), 90)
    async with cluster.producer() as producer:
        for model in models:
            await producer.send(model, body_of())
        assert [await producer.stored(model) for model in models] == [1] * 100
