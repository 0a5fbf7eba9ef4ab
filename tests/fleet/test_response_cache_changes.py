"""The response cache while models change and instances come and go."""

import asyncio
import os
import signal

import numpy as np

from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, python_model, write_model
from support.waiting import until, wait_until

CACHED = "max_batch_size: 1 response_cache { enable: true }"
ADDS = """
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy() + %d)]) for r in requests]
"""
CALLS = """
class TritonPythonModel:
    def execute(self, requests):
        calls = [dict(model_name="step", inputs=r.inputs(), requested_output_names=["y"]) for r in requests]
        return [pb_utils.InferenceRequest(**call).exec() for call in calls]
"""
ENSEMBLE = """platform: "ensemble" ensemble_scheduling { step { model_name: "step" model_version: -1
    input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""
MODELS = ("step", "ensemble", "caller")


def write_step(cluster, addend):
    python_model(cluster.repository, "step", X_TO_Y + CACHED, ADDS % addend)


def write_models(cluster):
    write_step(cluster, 1)
    write_model(cluster.repository, "ensemble", X_TO_Y + CACHED + ENSEMBLE, {})
    python_model(cluster.repository, "caller", X_TO_Y + CACHED, CALLS)


def answers_until_hit(cluster, model):
    answers = set()

    def is_hit():
        response = cluster.infer(model, body_of(0.0))
        answers.update(floats_in(response.json))
        return response.headers["inferfleet-batch-size"] == "0"

    wait_until(is_hit)
    return answers


def start(cluster, *scheduler_flags):
    cluster.nats()
    cluster.store = cluster.redis()
    cluster.scheduler(*scheduler_flags)
    cluster.gateway()
    return cluster.worker()


def test_reloading_a_model_outdates_its_answers_and_those_of_its_callers(cluster):
    write_models(cluster)
    start(cluster, "--model-control-mode", "explicit", "--load-model", "*")
    for model in MODELS:
        cluster.wait_for(model)
    assert [answers_until_hit(cluster, model) for model in MODELS] == [{1}] * 3
    write_step(cluster, 20)
    assert cluster.request("POST", "/v2/repository/models/step/load").status == 200
    assert [answers_until_hit(cluster, model) for model in MODELS] == [{20}] * 3


def test_a_new_worker_with_other_files_serves_no_old_answer(cluster):
    write_models(cluster)
    worker = start(cluster)
    for addend in (1, 20):
        for model in MODELS:
            cluster.wait_for(model)
        assert [answers_until_hit(cluster, model) for model in MODELS] == [{addend}] * 3
        if addend == 1:
            worker.stop()
            write_step(cluster, 20)
            cluster.worker()


async def test_fetched_tensors_are_cached_and_a_drain_loses_no_request_that_waits_for_redis(cluster):
    Puppet(cluster.repository, "puppet", CACHED)
    worker = start(cluster)
    cluster.wait_for("puppet")
    x = np.ones((1, 100_000), np.float32)
    async with cluster.client(shared_memory=False) as client, asyncio.timeout(30):
        while (result := await client.infer("puppet", {"x": x})).batch_size:
            pass
    assert np.array_equal(result["y"], x + 1)

    os.kill(cluster.store.pid, signal.SIGSTOP)
    async with cluster.producer() as producer:
        sent = [await producer.send("puppet", body_of(value)) for value in range(4)]
        assert await asyncio.to_thread(worker.stop) == 0
        cluster.worker()
        assert [floats_in(await one) for one in sent] == [[1], [2], [3], [4]]
        await until(lambda: cluster.depth("puppet") == 0)
