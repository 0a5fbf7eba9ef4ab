"""`response_cache`, with a real Redis."""

import asyncio
import itertools
import os
import signal

import msgpack
import numpy as np
import pytest
import redis

from inferfleet.runtime.redis.response_cache import ResponseCache
from inferfleet.runtime.settings import Settings
from support.callers import body_of, floats_in
from support.models import Puppet
from support.waiting import until, wait_until

CACHED = "max_batch_size: 1 response_cache { enable: true }"
_values = itertools.count(1)


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.one = Puppet(fleet.repository, "one", CACHED + " version_policy { all {} }", (1, 2))
    fleet.pair = Puppet(fleet.repository, "pair", CACHED + " instance_group { count: 2 }")
    fleet.nats()
    fleet.store = fleet.redis()
    fleet.scheduler()
    fleet.gateway()
    fleet.worker()
    fleet.wait_for("one", 2)
    fleet.wait_for("pair", 2)
    return fleet


def is_hit(answer):
    assert "error" not in answer, answer
    return answer["served"]["batch_size"] == 0


async def until_hit(producer, model, body):
    """On a busy machine a look-up can be too slow."""
    async with asyncio.timeout(30):
        while not is_hit(answer := await producer.ask(model, body)):
            pass
    return answer


def keys_in(fleet):
    with redis.Redis(port=fleet.redis_port) as client:
        return set(client.keys("inferfleet:cache:" + "?" * 64))


async def test_a_hit_has_the_same_answer_and_is_counted_without_running_the_model(fleet):
    body = body_of(next(_values), flavour="sweet")
    async with fleet.producer() as producer:
        first = await producer.ask("one", {**body, "id": "first"})
        hit = await until_hit(producer, "one", {**body, "id": "again"})
    assert not is_hit(first)
    assert (hit["id"], hit["outputs"], hit["parameters"]) == ("again", first["outputs"], first["parameters"])
    runs = len(fleet.one.started)
    names = ("nv_cache_num_hits_per_model", "nv_cache_num_misses_per_model", "nv_inference_exec_count")
    assert [fleet.metric(name, "one") for name in (*names, "nv_inference_request_success")] == [1, runs, runs, runs + 1]
    assert fleet.metric("nv_cache_hit_duration_per_model", "one") > 0
    wait_until(lambda: fleet.infer("one", body).headers["inferfleet-batch-size"] == "0" and fleet.depth("one") == 0)


async def test_whatever_the_model_can_see_is_in_the_key(fleet):
    value = next(_values)
    body = body_of(value, width=2, flag=1)
    others = [body_of(value + 0.5, width=2, flag=1), body_of(value, width=3, flag=1), body_of(value, width=2)]
    others += [body_of(value, width=2, flag=True), {**body, "outputs": [{"name": "y"}]}]
    async with fleet.producer() as producer:
        await until_hit(producer, "one", body)
        assert not any([is_hit(await producer.ask("one", other)) for other in others])
        assert floats_in(await producer.ask("one.v1", body)) == [value + 1] * 2
        assert not is_hit(await producer.ask("pair", body))
        timeouts = range(20_000_000, 20_000_020)
        assert any([is_hit(await producer.ask("one", body_of(value, width=2, flag=1, timeout=t))) for t in timeouts])


@pytest.mark.parametrize("failure", ["refuse", "raise"])
async def test_an_error_is_never_cached(fleet, failure):
    async with fleet.producer() as producer:
        for _ in range(3):
            assert "error" in await producer.ask("one", {**body_of(**{failure: "no"}), "id": failure})
    assert fleet.one.started.count(failure) == 3


async def test_a_step_of_a_sequence_is_never_cached(fleet):
    async with fleet.producer() as producer:
        assert not any([is_hit(await producer.ask("one", body_of(sequence_id=7))) for _ in range(3)])


async def test_large_tensors_are_cached_too(fleet):
    x = np.random.default_rng(0).random((1, 500_000), np.float32)
    async with fleet.client() as client, asyncio.timeout(30):
        while (result := await client.infer("one", {"x": x})).batch_size:
            pass
    assert np.array_equal(result["y"], x + 2)


@pytest.mark.parametrize(("model", "instances", "misses_ahead"), [("one", 1, 3), ("pair", 2, 0)])
async def test_a_hit_is_answered_while_every_instance_is_busy(fleet, model, instances, misses_ahead):
    puppet, body = getattr(fleet, model), body_of(next(_values))
    async with fleet.producer() as producer:
        await until_hit(producer, model, body)
        busy = []
        for number in range(instances):
            busy.append(await producer.send(model, {**body_of(number, gate="busy"), "id": f"busy{number}"}))
            await until(lambda number=number: f"busy{number}" in puppet.started)
        busy += [await producer.send(model, body_of(next(_values))) for _ in range(misses_ahead)]
        try:
            assert is_hit(await producer.ask(model, body)) and not any(sent.has_answer for sent in busy)
        finally:
            puppet.open("busy")
        assert not any([is_hit(await sent) for sent in busy])


async def test_an_entry_that_cannot_be_read_is_a_miss(fleet):
    body = body_of(value := next(_values))
    async with fleet.producer() as producer:
        for garbage in (b"\xc1", msgpack.packb({"format": 2}), msgpack.packb({"format": 1, "outputs": [7]})):
            await until_hit(producer, "one", body)
            with redis.Redis(port=fleet.redis_port) as client:
                client.mset(dict.fromkeys(keys_in(fleet), garbage))
            answer = await producer.ask("one", body)
            assert not is_hit(answer) and floats_in(answer) == [value + 2]


async def test_a_silent_redis_fails_no_request_and_one_that_waits_for_it_can_be_cancelled(fleet):
    body = body_of(value := next(_values))
    async with fleet.producer() as producer:
        await until_hit(producer, "one", body)
        os.kill(fleet.store.pid, signal.SIGSTOP)
        try:
            # With its gate shut it cannot succeed, wherever the cancellation finds it.
            waiting = await producer.send("one", body_of(gate="never"))
            await producer.cancel("one", waiting)
            assert (await waiting)["error"]["code"] == "CANCELLED"
            assert [floats_in(answer) for answer in await producer.ask_all("one", [body] * 5)] == [[value + 2]] * 5
        finally:
            os.kill(fleet.store.pid, signal.SIGCONT)
        await until_hit(producer, "one", body)
        await until(lambda: fleet.depth("one") == 0)


async def test_the_cache_comes_back_after_redis_has_died(fleet):
    body = body_of(next(_values))
    async with fleet.producer() as producer:
        await until_hit(producer, "one", body)
        fleet.store.kill()
        assert not any(map(is_hit, await producer.ask_all("one", [body] * 3)))
        fleet.store.start()
        await until_hit(producer, "one", body)


async def test_the_least_recently_used_goes_first_and_other_keys_are_left_alone(fleet, monkeypatch):
    monkeypatch.setattr("inferfleet.runtime.redis.response_cache.PATIENCE_SECONDS", 60)
    cache = ResponseCache(Settings(redis_url=fleet.redis_url, namespace="small", cache_bytes=35_000))
    with redis.Redis(port=fleet.redis_port) as client:
        client.set("small:sequences:m:1", b"state")
        for key in "abcb":
            cache.store(key, key.encode() * 10_000)
        assert await cache.look_up("a") == b"a" * 10_000
        cache.store("d", b"d" * 10_000)
        cache.store("huge", bytes(35_000))
        assert [key for key in [*"abcd", "huge"] if await cache.look_up(key)] == ["a", "b", "d"]
        assert all(client.ttl(key) > 0 for key in client.keys("small:cache:*"))
        assert client.get("small:sequences:m:1") == b"state"
