"""Streams while instances, workers and brokers die or stop."""

import os
import signal

import pytest

from inferfleet.client import InferenceError
from support.pipelines import Streamer, X, numbers_in, read, read_all, stream_body
from support.waiting import PATIENCE, until


def start(cluster, config=""):
    streamer = Streamer(cluster.repository, config=config)
    broker, _, _, worker = cluster.nats(), cluster.scheduler(), cluster.gateway(), cluster.worker()
    cluster.wait_for("streamer")
    return streamer, broker, worker


async def test_a_stream_whose_instance_dies_ends_in_an_error_and_one_not_begun_starts_over(cluster):
    streamer, _, _ = start(cluster)
    async with cluster.producer() as producer:
        begun = await producer.send("streamer", stream_body("begun", gate_at=1, gate="go", thread=True))
        unbegun = await producer.send("streamer", stream_body("unbegun", gate_at=0, gate="go", thread=True))
        pid = (await read(begun))["parameters"]["pid"]
        await until(lambda: streamer.notes("unbegun"))
        os.kill(pid, signal.SIGKILL)
        failure = await read(begun)
        assert failure["error"]["code"] == "UNAVAILABLE" and "was cut" in failure["error"]["message"]
        streamer.open("go")
        assert [body["chunk"] for body in await read_all(unbegun)] == [0, 1, 2, 3]
        assert streamer.notes("begun") == ["started"]


async def test_a_stream_whose_only_worker_dies_ends_in_an_error_long_before_its_deadline(cluster):
    streamer, _, worker = start(cluster)
    async with cluster.producer() as producer:
        begun = await producer.send("streamer", stream_body(gate_at=1, gate="go"))
        await read(begun)
        waiting = await producer.send("streamer", stream_body())
        worker.kill()
        assert "was cut" in (await read(begun))["error"]["message"]
        streamer.open("go")
        cluster.worker()
        assert [body["chunk"] for body in await read_all(waiting)] == [0, 1, 2, 3]


async def test_a_stream_is_cut_while_the_broker_is_away_and_not_repeated_once_it_is_back(cluster):
    streamer, broker, _ = start(cluster)
    async with cluster.client() as client:
        stream = client.stream("streamer", X, request_id="a", parameters={"gate_at": 1, "gate": "go"})
        await anext(stream)
        broker.stop()
        with pytest.raises(InferenceError, match="was cut"):
            await anext(stream)
        broker.start()
        assert await numbers_in(client.stream("streamer", X)) == [0, 1, 2]
        assert streamer.notes("a") == ["started", "cancelled"]


async def test_a_worker_that_stops_lets_its_streams_finish(cluster):
    streamer, _, worker = start(cluster)
    async with cluster.client() as client:
        stream = client.stream("streamer", X, parameters={"gate_at": 1, "gate": "go", "thread": True})
        await anext(stream)
        worker.popen.terminate()
        await until(lambda: not cluster.is_ready("streamer"))
        streamer.open("go")
        assert await numbers_in(stream) == [1, 2]
    assert worker.popen.wait(PATIENCE) == 0
