"""Jobs for producers on NATS and for the Python client."""

import asyncio
import json

import msgpack
import numpy as np
import pytest

from inferfleet.client import Client, InferenceError
from support.callers import body_of, floats_in
from support.models import Puppet
from support.pipelines import Streamer
from support.waiting import PATIENCE, until

X = {"x": np.float32([[1, 2]])}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.puppet, fleet.held = Puppet(fleet.repository, versions=(1, 2)), Puppet(fleet.repository, "held", "")
    (config := fleet.puppet.folder / "config.pbtxt").write_text(config.read_text() + " version_policy { all {} }")
    Streamer(fleet.repository)
    fleet.nats(), fleet.scheduler(), fleet.worker(), fleet.gateway("--max-job-bytes", 8 << 20)
    for model in ("held", "streamer", "puppet"):
        fleet.wait_for(model)
    return fleet


async def ask(producer, subject, body, encode=msgpack.packb, decode=msgpack.unpackb):
    return decode((await producer.connection.request(f"inferfleet.jobs.{subject}", encode(body), PATIENCE)).data)


@pytest.mark.parametrize("codec", [(), (lambda body: json.dumps(body).encode(), json.loads)], ids=["msgpack", "json"])
async def test_a_plain_producer_gets_what_a_call_would_have_returned(fleet, codec):
    async with fleet.producer() as producer:
        request = {**body_of(3.0), "id": 7, "outputs": [{"name": "y"}]}
        job = (await ask(producer, "submit.puppet.v1", request, *codec))["job"]
        result = await ask(producer, "result", {"job": job["id"], "wait": PATIENCE}, *codec)
        direct = await producer.ask("puppet.v1", request, **({"encode": codec[0]} if codec else {}))
    assert (job["model"], result.pop("job")["status"], floats_in(result)) == ("puppet", "succeeded", [4.0])
    assert result.pop("served").keys() == direct.pop("served").keys()
    assert result.pop("parameters")["saw_id"] == direct.pop("parameters")["saw_id"]
    assert result == direct


@pytest.mark.parametrize(
    ("subject", "body", "code", "words"),
    [
        ("submit.nothing", body_of(), "NOT_FOUND", "unknown model"),
        ("submit.puppet.p1", body_of(), "INVALID_ARGUMENT", "must end in"),
        ("submit.puppet", {"inputs": 1}, "INVALID_ARGUMENT", "inputs"),
        ("submit.puppet", body_of(rows=9), "INVALID_ARGUMENT", "batch"),
        ("submit.puppet", {**body_of(), "idempotency_key": 5}, "INVALID_ARGUMENT", "idempotency_key"),
        ("submit.puppet", {**body_of(), "webhook": "http://127.0.0.1/"}, "INVALID_ARGUMENT", "ebhook"),
        ("submit.streamer", body_of(), "UNIMPLEMENTED", "decoupled"),
        ("get", {"job": "0" * 32}, "NOT_FOUND", "no job"),
        ("get", {"job": "a.*", "wait": -1}, "INVALID_ARGUMENT", "wait"),
        ("get", [], "INVALID_ARGUMENT", "must be a map"),
        ("frobnicate", {}, "INVALID_ARGUMENT", "submit"),
    ],
)
async def test_a_mistake_is_named_and_stores_nothing(fleet, subject, body, code, words):
    async with fleet.producer() as producer:
        before = await ask(producer, "list", {})
        reply = await ask(producer, subject, body)
        assert "job" not in reply and reply["error"]["code"] == code and words in reply["error"]["message"]
        assert len((await ask(producer, "list", {}))["jobs"]) == len(before["jobs"])


async def test_a_large_job_outlives_its_client_and_one_key_makes_one_job(fleet):
    large = {"x": np.arange(600_000, dtype=np.float32).reshape(1, -1)}
    async with fleet.client(shared_memory=False) as client:
        jobs = await asyncio.gather(*[client.jobs.submit("puppet", large, idempotency_key="k") for _ in range(3)])
        with pytest.raises(InferenceError, match="another request"):
            await client.jobs.submit("puppet", X, idempotency_key="k")
        with pytest.raises(InferenceError, match="max-job-bytes"):
            await client.jobs.submit("puppet", {"x": np.zeros((1, 3 << 20), np.float32)})
    (job_id,) = {job.id for job in jobs}
    for shared_memory in (False, True):
        async with fleet.client(shared_memory=shared_memory) as client:
            result = await client.jobs.result(job_id, PATIENCE)
        assert (result["y"] == large["x"] + 2).all() and result.model_version == 2


async def test_jobs_fail_and_are_cancelled_and_one_that_was_queued_never_runs(fleet):
    x = {"x": np.float32([1])}
    async with fleet.client() as client:
        running = await client.jobs.submit("held", x, request_id="running", parameters={"gate": "never"})
        await until(lambda: fleet.held.started)
        queued = await client.jobs.submit("held", x, request_id="queued")
        with pytest.raises(TimeoutError, match="still"):
            await client.jobs.result(running.id, timeout=0.01)
        assert [(await client.jobs.cancel(job.id)).status for job in (queued, running)] == ["cancelled"] * 2
        failed = await client.jobs.submit("held", x, request_id="failed", parameters={"refuse": "not this"})
        for job, words in ((queued, "CANCELLED"), (failed, "INVALID_ARGUMENT.*not this")):
            with pytest.raises(InferenceError, match=words):
                await client.jobs.result(job.id, PATIENCE)
        assert "not this" in (await client.jobs.get(failed.id)).error
    assert fleet.held.started == ["running", "failed"]


def test_the_blocking_client_waits_lists_and_deletes_and_http_sees_the_same_jobs(fleet):
    with Client(fleet.nats_url) as client:
        job = client.jobs.submit("puppet", X, version=1, outputs=["y"], request_id="mine")
        assert client.jobs.get(job.id, wait=PATIENCE).status == fleet.get(f"/v2/jobs/{job.id}").json["status"]
        result = client.jobs.result(job)
        assert (list(result), result["y"].tolist(), result.id) == (["y"], [[2, 3]], "mine")
        assert client.jobs.cancel(job.id).status == "succeeded" and client.jobs.list()[-1].id == job.id
        client.jobs.delete(job.id)
        assert job.id not in [one.id for one in client.jobs.list()]
        other = fleet.infer("puppet", body_of(), {"Prefer": "respond-async"}).json["id"]
        assert client.jobs.get(other, wait=PATIENCE).status == "succeeded"
        with pytest.raises(InferenceError, match=f"/v2/jobs/{other}/result"):
            client.jobs.result(other)
