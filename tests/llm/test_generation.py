"""A fleet that generates text: its queue, its routing, its replicas and its metrics."""

import asyncio
import json
import os
import shutil
import signal

import msgpack
import numpy as np
import pytest

from inferfleet.client import InferenceError
from support.llm.llm_models import tiny_model
from support.models import write_model
from support.pipelines import read_all
from support.waiting import until, wait_until

SETTINGS = {"default_max_tokens": 5, "max_tokens_limit": 40, "max_sequences": 2, "kv_cache_tokens": 2048}
CONFIG = 'backend: "llm" instance_group { kind: KIND_CPU }\n' + "".join(
    f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}\n' for name, value in SETTINGS.items()
)
# Steps wait while the file `gate` exists.
GATE = """
import importlib, os, sys, time

if "inferfleet.workers" in sys.orig_argv:
    runner = importlib.import_module("inferfleet.workers.backends.llm.model.runner").Runner
    forward = runner.forward

    def gated(*arguments):
        while os.path.exists("gate"):
            time.sleep(0.005)
        return forward(*arguments)

    runner.forward = gated
"""
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    """Two workers, with copies of one model."""
    fleet = shared_cluster
    tiny_model(write_model(fleet.repository, "m", CONFIG, {}) / "1")
    shutil.copytree(fleet.repository, fleet.folder / "copy")
    (fleet.folder / "sitecustomize.py").write_text(GATE)
    fleet.nats()
    fleet.scheduler()
    fleet.gateway()
    fleet.workers = [worker_on(fleet, name) for name in ("models", "copy")]
    wait_until(lambda: fleet.is_ready("m") and fleet.metric("inferfleet_instances_ready", "m") == 2, 120)
    return fleet


def worker_on(fleet, repository):
    return fleet.role("worker", "--model-repository", repository, environment={"PYTHONPATH": str(fleet.folder)})


@pytest.fixture
def gate(fleet):
    (file := fleet.folder / "gate").touch()
    yield file
    file.unlink(missing_ok=True)


def llm(fleet, name):
    return fleet.metric(f"inferfleet_llm_{name}", "m")


async def generate(client, ids, background=False, **sampling):
    options = {"parameters": GREEDY | sampling, "background": background}
    (answer,) = [a async for a in client.stream("m", {"input_ids": np.int32(ids)}, **options)]
    return answer


def body(text, stream, **sampling):
    inputs = [{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [text]}]
    inputs.append({"name": "stream", "datatype": "BOOL", "shape": [1], "data": [stream]})
    return {"inputs": inputs, "parameters": GREEDY | sampling}


def text_in(chunk):
    return chunk["outputs"][0]["data"][4:].decode()


async def test_a_plain_producer_gets_a_stream_of_tokens_or_one_answer_within_the_models_limits(fleet):
    async with fleet.producer() as producer:
        chunks = await read_all(await producer.send("m", body("Hello", True, max_tokens=999)))
        (whole,) = await read_all(await producer.send("m", body("Hello", False, max_tokens=999)))
        (by_default,) = await read_all(await producer.send("m", body("Hello", False)))
        as_json = await producer.ask("m", body("Hello", False), encode=lambda b: json.dumps(b).encode())
    assert [chunk["chunk"] for chunk in chunks] == list(range(40))
    assert "Hello" + "".join(map(text_in, chunks)) == text_in(whole)
    usage = {"finish_reason": "length", "prompt_tokens": 5, "completion_tokens": 40, "cached_tokens": 0}
    assert chunks[-1]["parameters"] == whole["parameters"] == usage
    assert by_default["parameters"]["completion_tokens"] == 5
    assert as_json["outputs"][0]["data"] == [text_in(by_default)]


@pytest.mark.parametrize(
    ("ids", "sampling", "error"),
    [
        ([1] * 512, {}, "the prompt has 512 tokens, and model 'm' has room for 512"),
        ([1, 257], {}, "257"),
        ([], {}, "the prompt is empty"),
        ([1], {"top_p": 2}, "'top_p' must be a number from 0 to 1"),
    ],
)
async def test_a_bad_request_is_refused(fleet, ids, sampling, error):
    async with fleet.client() as client:
        with pytest.raises(InferenceError, match=f"INVALID_ARGUMENT: .*{error}"):
            await generate(client, ids, **sampling)


async def test_an_invalid_request_on_the_subject_for_counts_is_answered(fleet):
    async with fleet.producer() as producer:
        for data in (b"{}", b"", msgpack.packb({}), msgpack.packb([1])):
            answer = await producer.connection.request("inferfleet.fleet.count-tokens.m.1", data, 10)
            assert msgpack.unpackb(answer.data) == {"tokens": None}


async def test_an_answer_ends_with_the_context(fleet):
    async with fleet.client() as client:
        answer = await generate(client, [2] * 509, max_tokens=30)
    assert (len(answer["token_ids"]), answer.parameters["finish_reason"]) == (3, "length")


async def test_what_the_instances_have_no_room_for_stays_in_the_queue(fleet, gate):
    before = {name: llm(fleet, name) for name in ("generated_tokens_total", "time_to_first_token_seconds_count")}
    async with fleet.client() as client, fleet.producer() as producer:
        calls = asyncio.gather(*(generate(client, [number] * 3) for number in range(10)))
        await until(lambda: fleet.depth("m") == 6 and fleet.metric("inferfleet_queue_in_flight", "m") == 4)
        consumer = await producer.connection.jetstream().consumer_info("inferfleet_m", "default")
        assert (consumer.num_pending, consumer.num_ack_pending) == (6, 4)
        gate.unlink()
        assert len({answer.instance for answer in await calls}) == 2
    await until(lambda: llm(fleet, "generated_tokens_total") == before["generated_tokens_total"] + 50)
    assert llm(fleet, "time_to_first_token_seconds_count") == before["time_to_first_token_seconds_count"] + 10
    assert llm(fleet, "time_between_tokens_seconds_count") >= 40
    await until(lambda: not any(llm(fleet, name) for name in ("requests_running", "requests_waiting", "kv_cache_use")))
    assert fleet.depth("m") == 0


async def test_background_prompts_leave_a_place_in_each_instance_for_live_ones(fleet, gate):
    def counts():
        names = ("in_flight", "depth", "background_in_flight", "background_depth")
        return [fleet.metric(f"inferfleet_queue_{name}", "m") for name in names]

    async with fleet.client() as client:
        background = asyncio.gather(*(generate(client, [number] * 3, background=True) for number in range(6)))
        await until(lambda: counts() == [0, 0, 2, 4])
        live = asyncio.gather(*(generate(client, [number] * 3) for number in range(3)))
        await until(lambda: counts() == [2, 1, 2, 4])
        gate.unlink()
        tokens = [list(answer["token_ids"]) for answer in (*await live, *await background)]
    assert tokens[:3] == tokens[3:6] and len(tokens[-1]) == 5


async def test_a_job_on_nats_generates_the_same_text_as_a_call(fleet):
    inputs = {"input_ids": np.int32([4, 5, 6])}
    async with fleet.client() as client:
        job = await client.jobs.submit("m", inputs, parameters=GREEDY)
        result, direct = await client.jobs.result(job.id, 120), await generate(client, [4, 5, 6])
        assert list(result["token_ids"]) == list(direct["token_ids"]) and result.parameters == direct.parameters
        with pytest.raises(InferenceError, match="cannot be streamed"):
            await client.jobs.submit("m", inputs | {"stream": np.array([True])})


async def test_a_request_goes_to_the_instance_that_holds_its_prefix(fleet):
    hits, prefix = llm(fleet, "cache_hit_tokens_total"), list(range(100, 164))
    async with fleet.client() as client:
        first = await generate(client, [*prefix, 0])
        later = [await generate(client, [*prefix, number]) for number in range(1, 9)]
        salted = await generate(client, [*prefix, 0], cache_salt="another")
    assert [(answer.instance, answer.parameters["cached_tokens"]) for answer in later] == [(first.instance, 64)] * 8
    assert (salted.parameters["cached_tokens"], list(salted["token_ids"])) == (0, list(first["token_ids"]))
    await until(lambda: llm(fleet, "cache_hit_tokens_total") == hits + 8 * 64 and llm(fleet, "cache_hit_rate") > 0)


async def test_each_tenant_is_routed_to_its_own_prefix_and_finds_no_other(fleet):
    request = body("Two tenants and a caller without one all send this prompt, which fills five blocks.", False)
    async with fleet.producer() as producer:
        answers = [await producer.ask("m", request | tenant) for tenant in ({"tenant": "a"}, {"tenant": "b"}, {}) * 5]
    assert [answer["parameters"]["cached_tokens"] for answer in answers] == [0] * 3 + [80] * 12


async def test_a_holder_that_is_full_is_passed_over_and_requests_outlive_it(fleet):
    prefix = list(range(170, 234))
    async with fleet.client() as client:
        first = await generate(client, prefix)
        (gate := fleet.folder / "gate").touch()
        calls = asyncio.gather(*(generate(client, prefix) for _ in range(4)))
        await until(lambda: fleet.metric("inferfleet_queue_in_flight", "m") == 4)
        events = [event for worker in fleet.workers for event in worker.events("instance is ready")]
        os.kill(next(event["pid"] for event in events if event["instance"] == first.instance), signal.SIGKILL)
        gate.unlink()
        assert [list(answer["token_ids"]) for answer in await calls] == [list(first["token_ids"])] * 4


async def test_another_model_under_the_same_name_is_refused_until_the_first_has_gone(fleet):
    tiny_model(write_model(fleet.folder / "other", "m", CONFIG, {}) / "1", seed=1)
    other = worker_on(fleet, "other")
    await until(lambda: "is refused: it has another model" in fleet.index()[0].get("reason", ""), 120)
    assert fleet.index()[0]["state"] == "READY" and len(other.events("two different models have one name")) == 1
    async with fleet.client() as client:
        answers = await asyncio.gather(*(generate(client, [5, 6, 7]) for _ in range(12)))
        (before,) = {tuple(answer["token_ids"]) for answer in answers}
        await asyncio.gather(*(asyncio.to_thread(worker.stop) for worker in fleet.workers))
        await until(lambda: fleet.index() == [{"name": "m", "version": "1", "state": "READY"}])
        assert tuple((await generate(client, [5, 6, 7]))["token_ids"]) != before
