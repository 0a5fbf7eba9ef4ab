"""A decoupled model that answers a whole sequence through its first step's sender."""

import asyncio
import os
import signal

import numpy as np
import pytest

from support.callers import floats_in
from support.models import X_TO_Y, python_model
from support.pipelines import DECOUPLED, chain, ensemble, numbers_in, read, read_all
from support.waiting import until

SOURCE = """
    import os, threading, time
    FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

    class TritonPythonModel:
        def initialize(self, args):
            self.folder, self.senders, self.sums = args["model_repository"], {}, {}

        def watch(self, key, sender):
            while key in self.senders and not sender.is_cancelled():
                time.sleep(0.005)
            if sender.is_cancelled():
                open(f"{self.folder}/cancelled-{key}", "w").close()

        def execute(self, requests):
            for request in requests:
                key, orders = request.correlation_id(), json.loads(request.parameters())
                if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                    self.senders[key], self.sums[key] = request.get_response_sender(), 0
                    threading.Thread(target=self.watch, args=(key, self.senders[key]), daemon=True).start()
                elif not orders.get("drop"):
                    request.get_response_sender().send(flags=FINAL)
                self.sums[key] = 10 * self.sums[key] + pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
                y = pb_utils.Tensor("y", self.sums[key])
                self.senders[key].send(pb_utils.InferenceResponse([y], None, {"pid": os.getpid()}))
                if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                    self.senders.pop(key).send(flags=FINAL)
"""
SAME = """
    class TritonPythonModel:
        def execute(self, requests):
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy())]) for r in requests]
"""
CONFIG = (
    X_TO_Y
    + DECOUPLED
    + "sequence_batching { max_sequence_idle_microseconds: %d oldest { max_candidate_sequences: 8 } }"
)


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet, repository = shared_cluster, shared_cluster.repository
    fleet.digits = python_model(repository, "digits", CONFIG % 600e6, SOURCE)
    python_model(repository, "hasty", CONFIG % 100e3, SOURCE)
    python_model(repository, "same", X_TO_Y, SAME)
    ensemble(repository, "around", chain("same", "digits", "same"))
    fleet.nats(), fleet.redis(), fleet.gateway(), fleet.worker()
    fleet.leader = fleet.scheduler()
    for model in ("digits", "hasty", "around"):
        fleet.wait_for(model)
    return fleet


def step(key, x, last=0, **parameters):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [x]}
    marks = {"sequence_id": key, "sequence_start": x == 1, "sequence_end": x == last}
    return {"inputs": [tensor], "parameters": marks | parameters}


async def two_steps(producer, key, **parameters):
    """Returns the first step, whose stream is open, and the id of its process."""
    first = await producer.send("digits", step(key, 1, **parameters))
    assert (await read(await producer.send("digits", step(key, 2))))["final"]
    bodies = [await read(first), await read(first)]
    assert list(map(floats_in, bodies)) == [[1], [12]]
    return first, bodies[0]["parameters"]["pid"]


@pytest.mark.parametrize("model", ["digits", "around"])
@pytest.mark.parametrize("drop", [False, True])
async def test_every_step_is_answered_in_order_through_the_first(fleet, model, drop):
    async with fleet.producer() as producer:
        sent = [await producer.send(model, step(f"{model}{drop}", x, last=5, drop=drop)) for x in range(1, 6)]
        first, *others = await asyncio.gather(*map(read_all, sent))
        assert [floats_in(body) for body in first[:-1]] == [[1], [12], [123], [1234], [12345]] and first[-1]["final"]
        assert [[(body.get("final"), body.get("outputs")) for body in other] for other in others] == [[(True, [])]] * 4
        await until(lambda: fleet.depth(model) == 0)


async def test_a_sequence_is_not_idle_while_its_latest_step_streams(fleet):
    async with fleet.producer() as producer:
        patient = await producer.send("hasty", step("patient", 1))
        await read(patient)
        # This one's latest step ends, so it expires, and it began later.
        await producer.send("hasty", step("idle", 1))
        await read(await producer.send("hasty", step("idle", 2)))
        await until(lambda: fleet.metric("inferfleet_sequences_reaped_total", "hasty") == 1)
        await producer.send("hasty", step("patient", 2, last=2))
        assert floats_in(await read(patient)) == [12]


async def test_the_model_sees_a_cancel_of_the_open_stream(fleet):
    async with fleet.producer() as producer:
        first, _ = await two_steps(producer, "left")
        await producer.cancel("digits", first)
        assert (await read(first))["error"]["code"] == "CANCELLED"
        await until((fleet.digits / "cancelled-left").exists)


async def test_the_model_sees_that_the_open_streams_caller_has_gone(fleet):
    async with fleet.producer() as producer:
        # As a gateway sends it. Plain producers are not checked.
        await read(await producer.send("digits", step("gone", 1) | {"grouped": True}))
        await read(await producer.send("digits", step("gone", 2)))
    await until((fleet.digits / "cancelled-gone").exists)


async def test_the_open_stream_ends_at_its_deadline(fleet):
    async with fleet.producer() as producer:
        first, _ = await two_steps(producer, "late", timeout=2_000_000)
        assert (await read(first))["error"]["code"] == "DEADLINE_EXCEEDED"


async def test_the_python_client_gets_the_whole_stream(fleet):
    async with fleet.client() as client:

        def send(x):
            marks = {"sequence_id": "client", "sequence_start": x == 1, "sequence_end": x == 3}
            return client.stream("digits", {"x": np.float32([x])}, **marks)

        first = send(1)
        assert (await anext(first))["y"].tolist() == [1]
        assert [await numbers_in(send(2)), await numbers_in(send(3)), await numbers_in(first)] == [[], [], [12, 123]]


async def test_the_stream_outlives_its_router_and_the_next_says_when_its_instance_dies(fleet):
    async with fleet.producer() as producer:
        first, pid = await two_steps(producer, "orphan")
        fleet.leader.kill()
        assert (await read(await producer.send("digits", step("orphan", 3))))["final"]
        assert floats_in(await read(first)) == [123]
        os.kill(pid, signal.SIGKILL)
        failure = (await read(first))["error"]
        assert failure["code"] == "UNAVAILABLE" and "was cut" in failure["message"]
