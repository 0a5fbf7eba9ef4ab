"""A decoupled model that answers a whole sequence through its first step's sender."""

import asyncio
import os
import queue
import signal

import numpy as np
import pytest
import tritonclient.grpc

from support.callers import floats_in
from support.models import X_TO_Y, python_model
from support.pipelines import DECOUPLED, chain, ensemble, numbers_in, read, read_all
from support.proxy import Proxy
from support.waiting import PATIENCE, until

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
# Each step has its own stream. The first is the slowest, and one with `crash` is never answered.
STEP_BY_STEP = """
    import asyncio, threading, time

    class TritonPythonModel:
        sums = {}

        async def execute(self, requests):
            (request,) = requests
            key, x, sender = request.correlation_id(), request.inputs()[0].as_numpy(), request.get_response_sender()
            if "crash" in request.parameters():
                return threading.Thread(target=lambda _: time.sleep(0.1), args=[sender]).start()
            await asyncio.sleep(0.2 / x.item() ** 2)
            self.sums[key] = 10 * self.sums.get(key, 0) + x
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", self.sums[key])]), 1)
"""
SLOW_FOR_TWELVE = """
    import time

    class TritonPythonModel:
        def execute(self, requests):
            x = requests[0].inputs()[0].as_numpy()
            time.sleep(0.3 * (x.item() == 12))
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)])]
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
    ordered = CONFIG.replace("oldest {", "oldest { preserve_ordering: true")
    python_model(repository, "ordered", ordered % 600e6, SOURCE)
    python_model(repository, "same", X_TO_Y, SAME)
    ensemble(repository, "around", chain("same", "digits", "same"))
    for name in ("awaits", "last"):
        python_model(repository, name, CONFIG % 600e6, STEP_BY_STEP)
    python_model(repository, "uneven", X_TO_Y + "instance_group { count: 2 }", SLOW_FOR_TWELVE)
    ensemble(repository, "two_sequences", chain("awaits", "uneven", "last"))
    fleet.nats(), fleet.redis(), fleet.gateway("--grpc-port", fleet.grpc_port), fleet.worker()
    fleet.leader = fleet.scheduler()
    for model in ("digits", "hasty", "around", "two_sequences", "ordered"):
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


@pytest.mark.parametrize(("model", "sums"), [("awaits", [1, 12, 123]), ("two_sequences", [1, 22, 343])])
async def test_a_step_cannot_overtake_a_coroutine_or_on_its_way_to_a_later_sequence_model(fleet, model, sums):
    async with fleet.producer() as producer:
        sent = [await producer.send(model, step(model, x, last=3)) for x in (1, 2, 3)]
        assert [floats_in((await read_all(one))[0])[0] for one in sent] == sums


async def test_a_step_whose_sender_is_taken_and_dropped_fails(fleet):
    async with fleet.producer() as producer:
        sent = [await producer.send("awaits", step("crashes", x, last=3, crash=True)) for x in (1, 2, 3)]
        assert ["let go" in (await read(one))["error"]["message"] for one in sent] == [True] * 3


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
        later = await read(await producer.send("digits", step("left", 3)))
        assert "one of its steps was cancelled" in later["error"]["message"]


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


def test_steps_with_nothing_to_say_do_not_fill_a_grpc_stream_that_preserves_order(fleet):
    steps, results = 4200, queue.Queue()
    x = tritonclient.grpc.InferInput("x", [1], "FP32").set_data_from_numpy(np.float32([0]))
    with fleet.grpc_client() as client:
        client.start_stream(lambda result, error: results.put(error))
        for n in range(steps):
            client.async_stream_infer("ordered", [x], sequence_id=1, sequence_start=n == 0, sequence_end=n == steps - 1)
        try:
            assert [results.get(timeout=PATIENCE) for _ in range(steps)] == [None] * steps
        finally:
            client.stop_stream(cancel_requests=True)


async def test_the_stream_outlives_its_router_and_the_next_says_when_its_instance_dies(fleet):
    async with fleet.producer() as producer:
        first, pid = await two_steps(producer, "orphan")
        fleet.leader.kill()
        assert (await read(await producer.send("digits", step("orphan", 3))))["final"]
        assert floats_in(await read(first)) == [123]
        os.kill(pid, signal.SIGKILL)
        failure = (await read(first))["error"]
        assert failure["code"] == "UNAVAILABLE" and "was cut" in failure["message"]


async def test_a_stream_whose_router_and_instance_die_together_is_ended_by_the_next_router(cluster):
    python_model(cluster.repository, "digits", CONFIG % 600e6, SOURCE)
    _, _, _, leader, _ = cluster.nats(), cluster.redis(), cluster.gateway(), cluster.scheduler(), cluster.worker()
    cluster.wait_for("digits")
    async with cluster.producer() as producer:
        first, pid = await two_steps(producer, "both")
        leader.kill()
        os.kill(pid, signal.SIGKILL)
        assert "was cut" in (await read(first))["error"]["message"]


async def test_a_stream_ends_when_its_instance_loses_nats_for_a_moment_or_its_model_is_unloaded(cluster):
    python_model(cluster.repository, "digits", CONFIG % 600e6, SOURCE)
    cluster.nats(), cluster.redis(), cluster.gateway()
    cluster.scheduler("--model-control-mode=explicit", "--load-model=digits")
    async with Proxy(cluster.nats_port) as link:
        cluster.worker("--nats-url", f"nats://127.0.0.1:{link.port}")
        await asyncio.to_thread(cluster.wait_for, "digits")
        async with cluster.producer() as producer:
            first, _ = await two_steps(producer, "cut")
            link.close_connections()
            assert "was cut" in (await read(first))["error"]["message"]
            first, _ = await two_steps(producer, "unloaded")
            await read(only := await producer.send("digits", step("one step", 1)))
            await asyncio.to_thread(cluster.request, "POST", "/v2/repository/models/digits/unload")
            assert ["unloaded" in (await read(sent))["error"]["message"] for sent in (first, only)] == [True] * 2
