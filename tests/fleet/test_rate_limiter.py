"""Models that share one unit of a resource, on one worker."""

import asyncio
import os
import signal
import time

import pytest

from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, parameters, python_model
from support.releases import Releases
from support.sequences import PATIENT, cause
from support.waiting import until, wait_until

CALLER = """
    import time

    class TritonPythonModel:
        def execute(self, requests):
            if "pause" in requests[0].parameters():
                open(pb_utils.get_model_dir() + "/../pausing", "w").close()
                time.sleep(0.3)
                return [pb_utils.InferenceResponse([], None, {"ended": time.time()})]
            call = {"model_name": "pipeline", "requested_output_names": ["y"]}
            answers = [pb_utils.InferenceRequest(inputs=request.inputs(), **call).exec() for request in requests]
            return [pb_utils.InferenceResponse(answer.output_tensors(), answer.error()) for answer in answers]
"""
PIPELINE = """platform: "ensemble" max_batch_size: 8 ensemble_scheduling { step { model_name: "waiter" model_version: -1
    input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""


def needing(count=1):
    return f'instance_group {{ rate_limiter {{ resources {{ name: "R" count: {count} }} }} }}'


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet, batches = shared_cluster, "max_batch_size: 8 dynamic_batching {}"
    fleet.holder = Puppet(fleet.repository, "holder", f"{batches} {needing()}")
    fleet.waiter = Puppet(fleet.repository, "waiter", f"{batches} {needing()} {parameters(hang_microseconds=500_000)}")
    fleet.steps = Releases(fleet, "steps", f"{X_TO_Y} max_batch_size: 1 sequence_batching {{ {PATIENT} }} {needing()}")
    fleet.steps.publish(1, 10)
    Puppet(fleet.repository, "free")
    Puppet(fleet.repository, "greedy", needing(2))
    python_model(fleet.repository, "caller", f"{X_TO_Y} max_batch_size: 8 {needing()}", CALLER)
    Releases(fleet, "pipeline", X_TO_Y + PIPELINE)
    fleet.up("--rate-limit=execution_count", "--rate-limit-resource=R:1")
    return fleet


async def test_requests_wait_for_a_resource_and_can_end_meanwhile(fleet):
    holder, waiter = fleet.holder, fleet.waiter
    async with fleet.producer() as producer:
        pid = (await producer.ask("waiter", body_of()))["parameters"]["pid"]
        before = len(waiter.batches)
        holding = await producer.send("holder", body_of(gate="first"))
        await until(lambda: holder.started)
        waiting = [await producer.send("waiter", body_of()) for _ in range(3)]
        step = await producer.send("steps", body_of(sequence_id=1, sequence_start=True, sequence_end=True))
        await producer.cancel("waiter", waiting.pop())
        assert floats_in(await producer.ask("free", body_of()))
        # For longer than the waiter may hang, and than its worker takes to notice that.
        # In its last moment it may be refused as too late to run.
        late = await producer.ask("waiter", body_of(timeout=1_700_000))
        assert cause(late).startswith(("DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"))
        assert len(waiter.batches) == before and not step.has_answer
        holder.open("first")
        assert [answer["parameters"]["pid"] for answer in await asyncio.gather(*waiting)] == [pid, pid]
        assert floats_in(await holding) and floats_in(await step)[0] == 10
        assert [len(batch) for batch in waiter.batches[before:]] == [2]


async def test_an_instance_that_dies_or_hangs_keeps_no_resource(fleet):
    async with fleet.producer() as producer:
        pid = (await producer.ask("holder", body_of()))["parameters"]["pid"]
        before = len(fleet.holder.batches)
        holding = await producer.send("holder", body_of(gate="second"))
        await until(lambda: len(fleet.holder.batches) > before)
        waiting = await producer.send("waiter", body_of())
        os.kill(pid, signal.SIGKILL)
        assert floats_in(await waiting)
        fleet.holder.open("second")
        assert floats_in(await holding)

        before = len(fleet.waiter.batches)
        hanging = await producer.send("waiter", body_of(sleep=600))
        await until(lambda: len(fleet.waiter.batches) > before)
        await producer.cancel("waiter", hanging)
        assert floats_in(await producer.ask("holder", body_of()))


def test_a_model_can_call_one_that_needs_the_resource_that_it_holds(fleet):
    assert floats_in(fleet.infer("caller", body_of()).json) == floats_in(fleet.infer("free", body_of()).json)


async def test_a_model_that_has_called_another_before_keeps_it_waiting_all_the_same(fleet):
    fleet.infer("caller", body_of())
    async with fleet.producer() as producer:
        pausing = await producer.send("caller", body_of(pause=True))
        await until((fleet.repository / "caller/pausing").exists)
        floats_in(await producer.ask("waiter", body_of()))
        assert time.time() > (await pausing)["parameters"]["ended"]


def test_a_model_that_needs_more_than_there_is_fails_to_load(fleet):
    (entry,) = [entry for entry in fleet.index() if entry["name"] == "greedy"]
    assert entry["state"] == "UNAVAILABLE" and '"R" is limited to 1' in entry["reason"]


def test_a_limit_that_cannot_be_read_is_a_start_error(fleet):
    worker = fleet.worker("--rate-limit-resource=R")
    wait_until(lambda: worker.popen.poll())
    assert "--rate-limit-resource: 'R' must be NAME:COUNT" in worker.log and "Traceback" not in worker.log
