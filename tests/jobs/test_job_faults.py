"""Jobs outlive every process, and leave nothing behind."""

import contextlib
import json

import numpy as np
import psutil

from support.callers import floats_in
from support.jobs import JobCaller, stored_messages
from support.models import Puppet
from support.ports import free_port
from support.processes import is_alive
from support.releases import Releases
from support.waiting import wait_until


def test_accepted_jobs_survive_a_kill_of_every_process_of_up(cluster):
    puppet, caller = Puppet(cluster.repository), JobCaller(cluster)
    up = cluster.up()
    assert floats_in(caller.result(ended := caller.submit(value=5.0)).json) == [6.0]
    jobs = [caller.submit("puppet", f"job-{number}", number, gate="go") for number in range(40)]
    wait_until(lambda: "job-0" in puppet.started)
    values = np.arange(700_000, dtype="<f4")
    large = caller.post("/v2/models/puppet/infer", values.tobytes(), {"inference-header-content-length": "0"}).json[
        "id"
    ]
    family = [psutil.Process(up.pid), *up.descendants()]
    for act in psutil.Process.suspend, psutil.Process.kill:
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)
    wait_until(lambda: not any(map(is_alive, family)))
    puppet.open("go")
    cluster.up()
    assert [floats_in(caller.result(job).json) for job in (ended, *jobs)] == [[6.0], *([n + 1] for n in range(40))]
    result = caller.result(large)
    length = int(result.headers["inference-header-content-length"])
    assert json.loads(result.content[:length])["outputs"][0]["name"] == "y"
    assert result.content[length : length + values.nbytes] == (values + 1).tobytes()


def test_a_long_job_runs_once_and_outlives_its_gateways(cluster):
    puppet, caller = Puppet(cluster.repository, config="max_batch_size: 8"), JobCaller(cluster)
    cluster.nats(), cluster.scheduler("--default-timeout", 1), cluster.worker("--max-instances", 1)
    first = cluster.gateway("--drain-timeout", 0.2)
    # It is asleep until the job comes.
    wait_until(lambda: cluster.is_ready("puppet"))
    long = caller.submit("puppet", "long", gate="long")
    wait_until(lambda: "long" in puppet.started)
    second = JobCaller(cluster, port=(port := free_port()))
    cluster.role("gateway", "--http-port", port)
    # Longer than the default timeout, and than either queue waits for an acknowledgement.
    assert caller.call("GET", f"/v2/jobs/{long}", headers={"prefer": "wait=6"}).json["status"] == "running"
    assert puppet.started == ["long"]
    wait_until(lambda: "gateway is ready" in cluster.processes[-1].log)
    assert first.stop() == 0
    wait_until(lambda: puppet.started == ["long", "long"])
    puppet.open("long")
    assert second.end_of(long)["status"] == "succeeded" and puppet.started == ["long", "long"]


def test_jobs_wait_for_their_model_and_for_nats(cluster):
    model, caller = Releases(cluster, "model").publish(1, release=1), JobCaller(cluster)
    broker = cluster.nats()
    cluster.scheduler("--model-control-mode=explicit", "--load-model=model"), cluster.gateway()
    wait_until(lambda: "gateway is ready" in cluster.processes[-1].log and model.entries.get("1", [None])[0])
    job = caller.submit("model", gate="run")
    model.unload()
    broker.kill(), broker.start()
    wait_until(lambda: caller.record(job).get("status") == "queued" and model.entries)
    cluster.worker()
    wait_until(lambda: cluster.get("/v2/fleet/status").json.get("roles", {}).get("worker"))
    model.publish(1, release=2).load()
    wait_until(lambda: model.is_at("run"))
    broker.kill()
    model.open("run")
    broker.start()
    wait_until(lambda: caller.record(job).get("status") == "succeeded")
    assert floats_in(caller.result(job).json)[0] == 2


def test_a_job_whose_gateway_and_model_have_gone_is_queued_and_named_in_the_status(cluster):
    model, caller = Releases(cluster, "model").publish(1, release=1), JobCaller(cluster)
    cluster.nats(), cluster.scheduler("--model-control-mode=explicit", "--load-model=model")
    gateway = cluster.gateway()
    wait_until(lambda: "gateway is ready" in gateway.log and model.entries.get("1", [None])[0])
    worker = cluster.worker()
    job = caller.submit("model", gate="run")
    wait_until(lambda: model.is_at("run"))
    assert caller.record(job)["status"] == "running"
    gateway.kill(), worker.kill()
    gateway.start()
    wait_until(lambda: gateway.log.count("gateway is ready") == 2)
    model.unload()
    wait_until(lambda: caller.record(job).get("status") == "queued")

    def problems():
        return [(one["title"], one["models"]) for one in cluster.get("/v2/fleet/status").json["problems"]]

    wait_until(lambda: ("jobs are waiting", ["model"]) in problems())


def test_jobs_expire_and_the_storage_returns_to_empty(cluster):
    puppet, caller = Puppet(cluster.repository), JobCaller(cluster)
    Puppet(cluster.repository, "unserved")
    cluster.nats(), cluster.scheduler(), cluster.worker("--models=puppet")
    cluster.gateway("--job-timeout", 2, "--job-retention", 1)
    cluster.wait_for("puppet")
    # One is never taken, and one never ends.
    for job in caller.submit("unserved"), caller.submit("puppet", "endless", gate="never"):
        response = caller.result(job)
        assert response.status == 404 or (response.status, "--job-timeout" in response.json["error"]) == (504, True)
    jobs = [caller.submit(model, width=width) for model in ("puppet", "unserved") for width in (1, 200_000)]
    caller.delete(caller.submit("unserved"))
    wait_until(lambda: stored_messages(cluster) == 0)
    assert {caller.call("GET", f"/v2/jobs/{job}").status for job in jobs} == {404}
    assert puppet.started.count("endless") <= 1
