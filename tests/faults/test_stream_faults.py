"""Streams while instances, workers and brokers die or stop."""

import contextlib
import os
import signal

import msgpack
import numpy as np
import pytest

from inferfleet.client import InferenceError
from support.pipelines import Streamer, X, numbers_in, read, read_all, stream_body
from support.waiting import PATIENCE, until

SERVED = "instance batch_size queue_us compute_input_us compute_infer_us compute_output_us"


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


@pytest.mark.parametrize("goes_on", [True, False])
async def test_a_second_run_of_a_request_cuts_its_stream_only_if_the_first_has_stalled(cluster, monkeypatch, goes_on):
    monkeypatch.setattr("inferfleet.client.producer._FIRST_RUN_SECONDS", 60 if goes_on else 0)
    cluster.nats()

    async def serve(message):
        for run, chunk in [("first", 0), ("second", 0), ("second", 1)] + [("first", 1)] * goes_on:
            y = {"name": "y", "datatype": "UINT8", "shape": [1], "data": bytes([chunk + 10 * (run == "second")])}
            body = {"run": run, "chunk": chunk, "final": chunk == 1, "outputs": [y]}
            body |= {"model_version": "1", "served": dict.fromkeys(SERVED.split(), 0)}
            await instance.connection.publish(msgpack.unpackb(message.data)["reply"], msgpack.packb(body))

    async with cluster.producer() as instance, cluster.client() as client:
        await instance.connection.subscribe("inferfleet.infer.twice", cb=serve)
        await instance.connection.flush()
        read = []
        with contextlib.nullcontext() if goes_on else pytest.raises(InferenceError, match="was cut"):
            async for result in client.stream("twice", {"x": np.float32([1])}):
                read.append(result["y"].item())
    assert read == [0, 1][: 1 + goes_on]
