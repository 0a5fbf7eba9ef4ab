"""Large requests and answers: on a slow link, with a holder that dies or drops them, and as JSON."""

import asyncio
import contextlib
import itertools
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import psutil
import pytest

from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.queue import tickets
from inferfleet.runtime.queue.fetching import TicketFetcher
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.errors import Code, InferenceError
from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, python_model
from support.waiting import PATIENCE, wait_until

MEGABYTE = 1 << 20
WIDEN = """
    class TritonPythonModel:
        def execute(self, requests):
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", np.ones((1, 1 << 19), "f4"))]) for _ in requests]
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    Puppet(shared_cluster.repository), Puppet(shared_cluster.repository, "flat", "max_batch_size: 0")
    python_model(shared_cluster.repository, "widen", X_TO_Y + "max_batch_size: 8", WIDEN)
    shared_cluster.nats(), shared_cluster.scheduler(), shared_cluster.worker("--max-buffered-bytes", 3 * MEGABYTE)
    shared_cluster.front = shared_cluster.gateway()
    shared_cluster.wait_for("puppet"), shared_cluster.wait_for("flat"), shared_cluster.wait_for("widen")
    return shared_cluster


@pytest.fixture
async def bus(fleet):
    await (bus := Bus(Settings(fleet.nats_url), "test")).connect()
    yield bus
    await bus.close()


async def test_transfers_that_make_progress_outlast_their_patience(fleet, bus):
    data, patience = bytes(range(250)) * 4, 1.0

    async def serve_slowly(message):
        await asyncio.sleep(0.1)
        offset = msgpack.unpackb(message.data)["offset"]
        await message.respond(data[offset : offset + 100])

    async with fleet.producer() as holder:
        await holder.connection.subscribe(subject := holder.connection.new_inbox(), cb=serve_slowly)
        await holder.connection.flush()
        fetcher, ticket = TicketFetcher(bus), {"id": "a" * 16, "holder": subject, "size": len(data)}
        fetched = await asyncio.gather(*[fetcher.fetch(ticket, lambda silence: silence > patience) for _ in range(3)])
    assert list(map(bytes, fetched)) == [data] * 3


async def test_chunks_that_are_lost_are_asked_for_again(fleet, bus):
    data, asks = bytes(range(256)) * 8192, itertools.count()

    async def lose_the_first(message):
        ask = msgpack.unpackb(message.data)
        if next(asks) >= 8:
            await message.respond(data[ask["offset"] :][: ask["size"]])

    async with fleet.producer() as holder:
        await holder.connection.subscribe(subject := holder.connection.new_inbox(), cb=lose_the_first)
        await holder.connection.flush()
        fetcher, ticket = TicketFetcher(bus), {"id": "a" * 16, "holder": subject, "size": len(data)}
        fetched = await asyncio.gather(*[fetcher.fetch(ticket, lambda silence: silence > PATIENCE) for _ in range(2)])
    assert list(map(bytes, fetched)) == [data] * 2


async def test_a_holder_that_dies_during_a_fetch_ends_it_however_patient_the_reader_is(fleet, bus):
    async with fleet.producer() as holder:
        asks = await holder.connection.subscribe(subject := holder.connection.new_inbox())
        await holder.connection.flush()
        ticket = {"id": "a" * 16, "holder": subject, "size": MEGABYTE}
        fetch = asyncio.create_task(TicketFetcher(bus).fetch(ticket, lambda _: False))
        await asks.next_msg(PATIENCE)
    with pytest.raises(InferenceError, match="no longer has them"):
        await asyncio.wait_for(fetch, PATIENCE)


async def test_an_answer_that_is_dropped_for_room_ends_in_an_error_and_leaves_the_queue(fleet):
    async with fleet.producer() as producer:
        first, second = [await producer.send("widen", body_of()) for _ in range(2)]
        assert "ticket" in await first
        kept = (await second)["ticket"]
        error = (await first)["error"]
        assert error["code"] == "RESOURCE_EXHAUSTED" and "--max-buffered-bytes" in error["message"]
        ask = msgpack.packb({"id": kept["id"], "offset": 0, "size": 4})
        assert (await producer.connection.request(kept["holder"], ask, PATIENCE)).data == np.float32(1).tobytes()
        await producer.connection.publish(kept["holder"], msgpack.packb({"id": kept["id"], "release": True}))
        async with asyncio.timeout(PATIENCE):
            while await producer.stored("widen"):
                await asyncio.sleep(0.01)


async def test_an_answer_that_nobody_fetches_ends_in_an_error(bus, monkeypatch):
    monkeypatch.setattr(tickets, "_UNREAD_SECONDS", 0.01)
    holder, ended = tickets.TicketHolder(bus), asyncio.get_running_loop().create_future()
    holder.hold([b"answer"], ended.set_result)
    holder.drop_the_unfetched()
    error = await asyncio.wait_for(ended, PATIENCE)
    assert (error.code, len(holder)) == (Code.UNAVAILABLE, 0) and "nobody fetched it" in error.message
    holder.close_spare_files()


def frozen_parser_of(gateway):
    def find():
        for child in psutil.Process(gateway.popen.pid).children():
            with contextlib.suppress(psutil.Error):
                if child.cmdline()[-1:] == ["inferfleet.gateway.http.large_json"]:
                    child.suspend()
                    return child

    return wait_until(find)


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_other_callers_are_served_while_large_json_is_parsed(fleet, ending):
    width = 1_200_000
    with ThreadPoolExecutor() as threads:
        large = threads.submit(
            fleet.infer, "puppet", json.dumps({**body_of(0.5, width=width), "outputs": [{"name": "y"}]})
        )
        parser = frozen_parser_of(fleet.front)
        try:
            assert floats_in(fleet.infer("puppet", body_of()).json) == [2] and not large.done()
        finally:
            parser.send_signal(ending)
        response = large.result()
    if ending is signal.SIGCONT:
        assert floats_in(response.json) == [1.5] * width
    else:
        assert response.status == 503 and "binary data" in response.json["error"]


def test_large_json_is_read_and_written_for_generate_too(fleet):
    response = fleet.request("POST", "/v2/models/flat/generate", {"x": [0.5] * 1_200_000})
    assert response.json["y"] == [1.5] * 1_200_000


def test_large_json_that_is_wrong_gets_the_usual_error(fleet):
    body = body_of(0.5, width=1_200_000)
    body["inputs"][0]["data"][-1] = "a"
    response = fleet.infer("puppet", body)
    assert response.status == 400 and "'a' is not a value of datatype FP32" in response.json["error"]
