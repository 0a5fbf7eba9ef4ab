"""Ensembles, whose steps run through their own models' queues."""

import asyncio
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from inferfleet.client import InferenceError
from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, onnx_model, python_model
from support.pipelines import Streamer, X, chain, ensemble, numbers_in
from support.waiting import PATIENCE, until, wait_until

ROWS = {"x": np.float32([[1, 2]])}
SUM = "sum (float[N, M] a, float[N, M] b) => (float[N, M] total) { total = Add(a, b) }"
RUNNING_TOTAL = """
    class TritonPythonModel:
        totals = {}

        def execute(self, requests):
            (request,) = requests
            before = 0 if request.flags() & 1 else self.totals[request.correlation_id()]
            total = self.totals[request.correlation_id()] = 2 * before + request.inputs()[0].as_numpy()
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", total)])]
"""
# Its tensors are known only once it has loaded.
INTEGERS = "integers (int64[N, M] x) => (int64[N, M] y) { y = Identity(x) }"


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository, fleet = shared_cluster.repository, shared_cluster
    levels = "max_batch_size: 8 dynamic_batching { priority_levels: 2 default_priority_level: 2 }"
    fleet.left = Puppet(repository, "left", levels + " version_policy { all {} }", versions=(1, 2))
    fleet.right = Puppet(repository, "right")
    fleet.streamer = Streamer(repository)
    onnx_model(repository, "sum", SUM, "max_batch_size: 8")
    python_model(
        repository, "total", X_TO_Y + "sequence_batching { max_sequence_idle_microseconds: 60000000 }", RUNNING_TOTAL
    )
    branches = [
        ("sum", {"a": "l", "b": "r"}, {"total": "y"}),
        ("left@1", {"x": "x"}, {"y": "l"}),
        ("right", {"x": "x"}, {"negated": "r", "y": "plus_one"}),
    ]
    ensemble(repository, "diamond", branches, outputs=("y", "l", "plus_one"), max_batch_size=8)
    ensemble(repository, "outer", chain("diamond", "left"), max_batch_size=4)
    ensemble(repository, "flow", chain("right", "streamer", "left", "streamer"))
    ensemble(repository, "running", chain("right", "total"), extra="instance_group { count: 2 }")
    fleet.up()
    for name in ("diamond", "outer", "flow", "running"):
        fleet.wait_for(name)
    return fleet


async def test_branches_join_and_ensembles_nest_for_every_kind_of_caller(fleet):
    outputs = {output["name"]: output["data"] for output in fleet.infer("diamond", body_of(3.0)).json["outputs"]}
    assert outputs == {"y": [1], "l": [4], "plus_one": [4]}
    async with fleet.producer() as producer, fleet.client() as client:
        answer = await producer.ask("outer", {"id": "n", **body_of(5.0, rows=2)})
        assert (floats_in(answer), answer["id"], answer["model_name"]) == ([3, 3], "n", "outer")
        large = np.arange(600_000, dtype=np.float32).reshape(2, -1)
        assert np.array_equal((await client.infer("diamond", {"x": large}))["l"], large + 1)
    metadata = fleet.get("/v2/models/diamond").json
    assert (metadata["platform"], metadata["versions"]) == ("ensemble", ["1"])


async def test_branches_run_side_by_side_and_each_step_batches_by_itself(fleet):
    async with fleet.client() as client:
        first = asyncio.ensure_future(client.infer("diamond", ROWS, request_id="held", parameters={"gate": "both"}))
        await until(lambda: "held" in fleet.left.started and "held" in fleet.right.started)
        others = [asyncio.ensure_future(client.infer("diamond", ROWS, request_id=f"o{n}")) for n in range(5)]
        await until(lambda: fleet.depth("right") == 5)
        fleet.left.open("both"), fleet.right.open("both")
        assert [result["y"].tolist() for result in await asyncio.gather(first, *others)] == [[[1, 1]]] * 6
    assert fleet.right.batches[-1] == [f"o{n}" for n in range(5)]


@pytest.mark.parametrize(("output", "runs"), [("l", [True, False]), ("plus_one", [False, True])])
async def test_only_the_steps_that_the_requested_outputs_need_are_run(fleet, output, runs):
    async with fleet.client() as client:
        result = await client.infer("diamond", ROWS, outputs=[output], request_id=output)
    assert {name: array.tolist() for name, array in result.items()} == {output: [[2, 3]]}
    assert [output in puppet.started for puppet in (fleet.left, fleet.right)] == runs


async def test_a_failed_step_ends_the_request_with_its_code_and_its_name(fleet):
    async with fleet.client() as client:
        with pytest.raises(InferenceError) as raised:
            await client.infer("outer", ROWS, parameters={"refuse": "not today"})
    assert raised.value.code == "INVALID_ARGUMENT"
    inner = "in ensemble 'outer', step 'diamond' failed: in ensemble 'diamond', step '{}' failed: not today"
    assert raised.value.message in map(inner.format, ("left", "right"))


async def test_a_failed_request_lets_go_of_its_large_tensors(fleet):
    (ready,) = [event for event in fleet.processes[0].events("instance is ready") if event["model"] == "outer"]
    async with fleet.client() as client:
        with pytest.raises(InferenceError, match="not today"):
            await client.infer("outer", {"x": np.ones((1, 100_000), np.float32)}, parameters={"refuse": "not today"})
    maps = Path(f"/proc/{ready['pid']}/maps")
    await until(lambda: not re.search("memfd:inferfleet-(?!ledger)", maps.read_text()))


@pytest.mark.parametrize("leaves_by", ["cancelling", "deadline"])
async def test_a_caller_who_leaves_stops_running_steps_and_later_ones_never_run(fleet, leaves_by):
    for puppet in (fleet.left, fleet.right):
        (puppet.folder / "saw-cancel").unlink(missing_ok=True)
    async with fleet.client() as client:
        options = {"request_id": leaves_by, "parameters": {"gate": "never"}}
        call = asyncio.ensure_future(
            client.infer("outer", ROWS, timeout=3 if leaves_by == "deadline" else 99, **options)
        )
        await until(lambda: leaves_by in fleet.left.started and leaves_by in fleet.right.started)
        if leaves_by == "cancelling":
            call.cancel()
        await until(lambda: fleet.left.has("saw-cancel") and fleet.right.has("saw-cancel"))
        await asyncio.gather(call, return_exceptions=True)
        await client.infer("outer", ROWS)
    assert fleet.left.started.count(leaves_by) == 1


async def test_a_priority_passes_down_through_ensembles(fleet):
    async with fleet.client() as client:
        busy = asyncio.ensure_future(client.infer("left", ROWS, version=1, request_id="busy", parameters={"gate": "p"}))
        await until(lambda: "busy" in fleet.left.started)
        usual = [asyncio.ensure_future(client.infer("outer", ROWS, request_id=f"usual{n}")) for n in range(10)]
        await until(lambda: fleet.depth("left") == 10)
        urgent = asyncio.ensure_future(client.infer("outer", ROWS, request_id="urgent", step_priority=1))
        await until(lambda: fleet.depth("left") == 11)
        fleet.left.open("p")
        await asyncio.gather(busy, urgent, *usual)
    assert fleet.left.started[fleet.left.started.index("busy") + 1] == "urgent"


async def test_each_response_of_a_decoupled_step_goes_through_the_later_steps_in_order(fleet):
    assert fleet.get("/v2/models/flow/config").json["model_transaction_policy"] == {"decoupled": True}
    async with fleet.client() as client:
        assert await numbers_in(client.stream("flow", X, parameters={"count": 7})) == list(range(7)) * 7
        assert await numbers_in(client.stream("flow", X, parameters={"count": 0})) == []
        with pytest.raises(InferenceError, match="in ensemble 'flow', step 'streamer' failed: a bad one"):
            await numbers_in(client.stream("flow", X, parameters={"error_at": 1}))
        fleet.left.open("no"), fleet.right.open("no")
        stream = client.stream("flow", X, request_id="left", parameters={"gate_at": 1, "gate": "no", "thread": True})
        await anext(stream)
        await stream.aclose()
        await until(lambda: fleet.streamer.notes("left").count("cancelled") == 2)


async def test_sequences_pass_through_an_ensemble_with_several_instances_in_order(fleet):
    async def run(sequence_id):
        steps = [
            client.infer(
                "running", {"x": np.float32([n])}, sequence_id=sequence_id, sequence_start=n == 0, sequence_end=n == 9
            )
            for n in range(10)
        ]
        return [result["y"].item() for result in await asyncio.gather(*steps)]

    expected = [1]
    for n in range(1, 10):
        expected.append(2 * expected[-1] + n + 1)
    async with fleet.client() as client:
        assert await asyncio.gather(*map(run, (1, 2, "three"))) == [expected] * 3
        with pytest.raises(InferenceError, match="START flag"):
            await client.infer("running", X, sequence_id=1)
    assert "sequence_batching" not in fleet.get("/v2/models/running/config").json


async def test_a_request_outlives_the_ensembles_instance(fleet):
    async with fleet.client() as client:
        call = asyncio.ensure_future(client.infer("diamond", ROWS, request_id="kept", parameters={"gate": "k"}))
        await until(lambda: "kept" in fleet.left.started)
        ready = [event for event in fleet.processes[0].events("instance is ready") if event["model"] == "diamond"]
        os.kill(ready[-1]["pid"], signal.SIGKILL)
        fleet.left.open("k"), fleet.right.open("k")
        assert (await call)["y"].tolist() == [[1, 1]]


def test_a_mismatch_with_a_step_that_is_known_only_once_loaded_is_a_load_error(cluster):
    onnx_model(cluster.repository, "integers", INTEGERS)
    ensemble(cluster.repository, "wrong", chain("integers"), max_batch_size=4)
    cluster.up()
    (entry,) = [entry for entry in cluster.index() if entry["name"] == "wrong"]
    assert entry["state"] == "UNAVAILABLE" and "config.pbtxt:7: " in entry["reason"]
    assert "'x' is TYPE_INT64 in 'integers', but TYPE_FP32 in 'wrong'" in entry["reason"]


async def test_a_worker_that_stops_lets_an_ensemble_reach_its_last_step(cluster):
    first, last = Puppet(cluster.repository, "first"), Puppet(cluster.repository, "last")
    ensemble(cluster.repository, "both", chain("first", "last"), max_batch_size=8)
    _, _, _, worker = cluster.nats(), cluster.scheduler(), cluster.gateway(), cluster.worker()
    cluster.wait_for("both")
    async with cluster.client() as client:
        call = asyncio.ensure_future(client.infer("both", ROWS, parameters={"gate": "go"}))
        await until(lambda: first.started)
        worker.popen.terminate()
        await until(lambda: not cluster.is_ready("both"))
        first.open("go"), last.open("go")
        assert (await call)["y"].tolist() == [[3, 4]]
    assert worker.popen.wait(PATIENCE) == 0
    wait_until(lambda: first.has("finalized") and last.has("finalized"))
