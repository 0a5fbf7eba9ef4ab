"""What `status`, the page, `cancel`, the doctor and the metrics show of jobs, and of models that do not all fit."""

import json
import os
import re
import subprocess
import sys

import openai
import pytest

from support.batch_files import embedding_lines, start_batch
from support.callers import body_of
from support.jobs import JobCaller
from support.models import Puppet, parameters, python_model
from support.observability.browser import chromium
from support.observability.openapi import Described
from support.processes import INFERFLEET
from support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is measured only on Linux")

BEN = "<b>ben</b>&.*"
KEYS = f"""infer key-ann tenant=ann
infer key-ben tenant={BEN}
manage key-boss tenant=boss
manage key-deputy models=gated
"""
HEAVY = ("a", "b", "c", "d")
BALLAST = 'BALLAST = b"x" * (60 << 20)\ntime.sleep(0.2)\n'
TEXT_TO_VECTOR = """max_batch_size: 1 input { name: "text" data_type: TYPE_STRING dims: [ 1 ] }
    output { name: "vector" data_type: TYPE_FP32 dims: [ 1 ] }"""
EMBEDDER = """
    import time

    class TritonPythonModel:
        def execute(self, requests):
            while requests[0].inputs()[0].as_numpy()[0, 0].startswith(b"wait") and not requests[0].is_cancelled():
                time.sleep(0.01)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("vector", np.float32([[1]]))])]
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet, pinned = shared_cluster, parameters(pinned="true")
    fleet.gated = Puppet(fleet.repository, "gated", f"max_batch_size: 1 {pinned}")
    python_model(fleet.repository, "embedder", f"{TEXT_TO_VECTOR} {pinned}", EMBEDDER)
    for name in HEAVY:
        with (Puppet(fleet.repository, name).folder / "1/model.py").open("a") as file:
            file.write(BALLAST)
    (keys := fleet.folder / "keys").write_text(KEYS)
    fleet.nats(), fleet.scheduler(), fleet.gateway("--api-keys", keys)
    fleet.main = fleet.worker("--memory-budget", "250MiB")
    fleet.url = f"http://127.0.0.1:{fleet.http_port}"
    wait_until(fleet.is_ready, 120)
    return fleet


def bearer(name):
    return {"authorization": f"Bearer key-{name}"}


def status(fleet, name="boss"):
    return fleet.request("GET", "/v2/fleet/status", headers=bearer(name)).json


def open_ids(fleet, name="boss"):
    jobs = status(fleet, name)["jobs"]
    return jobs and {one["id"] for one in (*jobs["oldest"], *jobs["batches"])}


def ask(fleet, *command):
    done = subprocess.run([*INFERFLEET, *command, "--nats-url", fleet.nats_url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def cancel(fleet, name, *arguments):
    command, environment = (
        [*INFERFLEET, "cancel", "--url", fleet.url, *arguments],
        {"INFERFLEET_API_KEY": f"key-{name}"},
    )
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def start_stuck_batch(fleet, name):
    """Two of its three lines end."""
    client = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=f"key-{name}")
    batch = start_batch(client, embedding_lines(["one", "two", "wait"]))
    wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed == 2)
    return client, batch.id


def test_each_key_sees_and_cancels_its_own_jobs_and_batches_and_a_manager_all(fleet):
    ann, ben = JobCaller(fleet, "key-ann"), JobCaller(fleet, "key-ben")
    running = ann.submit("gated", "first", gate="never")
    wait_until(lambda: "first" in fleet.gated.started)
    others, (client, batch) = [ben.submit("gated", gate="never") for _ in range(2)], start_stuck_batch(fleet, "ben")
    wait_until(lambda: open_ids(fleet) == {running, batch, *others})

    def counted():
        jobs = Described(fleet, bearer("boss")).call("get", "/v2/fleet/status").json["jobs"] or {"counts": []}
        counts = {(one["model"], one["tenant"]): one["waiting"] + one["running"] for one in jobs["counts"]}
        return counts == {("gated", BEN): 2, ("gated", "ann"): 1, ("embedder", BEN): 1} and jobs

    jobs = wait_until(counted)
    assert (jobs["oldest"][0]["id"], jobs["oldest"][0]["status"]) == (running, "running")
    assert wait_until(lambda: open_ids(fleet, "ann")) == {running} and "ben" not in json.dumps(status(fleet, "ann"))
    assert wait_until(lambda: open_ids(fleet, "deputy")) == {running, *others}
    text = wait_until(lambda: batch in (found := ask(fleet, "status")) and found)
    assert re.search(rf"{batch} +embedder +{re.escape(BEN)} +in_progress +\S+ +2/3", text) and running in text

    for name, wanted, why in ("ann", others[0], "403"), ("ann", batch, "403"), ("deputy", batch, "not found"):
        refused = cancel(fleet, name, wanted, "--tenant", BEN)
        assert refused.returncode == 1 and why in refused.stderr
    done = cancel(fleet, "ann", batch, running)
    assert (done.returncode, done.stdout) == (1, f"{batch}: not found\n{running}: cancelled\n")
    assert cancel(fleet, "boss", batch, *others, "--tenant", BEN).returncode == 0
    wait_until(lambda: open_ids(fleet) == set() and client.batches.retrieve(batch).status == "cancelled")


async def test_the_page_shows_progress_and_cancels_once_that_is_confirmed(fleet):
    ben = JobCaller(fleet, "key-ben")
    job, (client, batch) = ben.submit("gated", gate="never"), start_stuck_batch(fleet, "ben")
    for path in f"/v1/batches/{batch}/cancel", f"/v2/jobs/{job}/cancel":
        assert ben.call("POST", path, headers={"sec-fetch-site": "cross-site"}).status == 403
    async with chromium() as browser:
        page = await (await browser.new_context(http_credentials={"username": "", "password": "key-boss"})).new_page()
        page.set_default_timeout(2000 * PATIENCE)
        answers, posts = [False, True, True], []
        page.on("dialog", lambda dialog: dialog.accept() if answers.pop(0) else dialog.dismiss())
        page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
        await page.goto(f"{fleet.url}/ui")
        await page.locator("#jobs ol li", has_text="2 of 3 lines").filter(has_text=BEN).wait_for()
        await page.locator("#workers", has_text="of 250 MiB").wait_for()
        for wanted in job, job, batch:
            await page.get_by_label(f"Cancel {wanted}").click()
        await page.locator("#cancelled", has_text=f"{batch}: cancel").wait_for()
    assert len(posts) == 2 and ben.end_of(job)["status"] == "cancelled"
    wait_until(lambda: client.batches.retrieve(batch).status == "cancelled")


def test_slow_and_cancelled_jobs_are_no_slow_requests_and_still_count_in_tritons_statistics(fleet):
    ann = JobCaller(fleet, "key-ann")
    for job in [ann.submit("gated", sleep=0.3) for _ in range(12)]:
        assert ann.end_of(job)["status"] == "succeeded"
    report = wait_until(lambda: "12 in the background" in (found := ask(fleet, "doctor")) and found)
    assert not re.search("slow_model|slow_input|too_few_instances|timeout_too_short", report)
    assert status(fleet)["slowest"] == []
    (counted,) = fleet.request("GET", "/v2/models/gated/stats", headers=bearer("boss")).json["model_stats"]
    queue, success = (counted["inference_stats"][name] for name in ("queue", "success"))
    assert queue["count"] == success["count"] == 12 and success["ns"] >= queue["ns"] + 12 * 0.3e9


def test_the_doctor_names_thrashing_and_its_budget_ends_it(fleet):
    def call_in_turn():
        for name in HEAVY:
            assert fleet.infer(name, body_of(), bearer("ann")).status == 200

    def thrashing():
        call_in_turn(), call_in_turn()
        return [one for one in json.loads(ask(fleet, "doctor", "--json"))["findings"] if one["cause"] == "thrashing"]

    def total(metric):
        return sum(sample.value for sample in fleet.samples(metric))

    (finding,) = wait_until(thrashing, 120)
    summary = wait_until(lambda: not (found := status(fleet))["silent"] and found)
    asleep = [model for model in summary["models"] if model["is_asleep"]]
    assert asleep and all(model["footprint"]["host"] > 60 << 20 and model["state"] == "READY" for model in asleep)
    assert all(model["evictions"] and model["cold_starts"] for model in asleep)
    assert not {name for problem in summary["problems"] for name in problem["models"]} & set(HEAVY)
    assert (
        total("inferfleet_worker_memory_budget_bytes") == summary["workers"][0]["memory"]["host"]["budget"] == 250 << 20
    )
    assert total("inferfleet_model_memory_bytes") > 60 << 20 and total("inferfleet_cold_starts_total") >= 9

    budget = re.search(r"--memory-budget (\d+)MiB", finding["remedy"])[1]
    assert 250 < int(budget) < 800
    fleet.main.stop()
    evictions = total("inferfleet_evictions_total")
    fleet.worker("--memory-budget", f"{budget}MiB")
    wait_until(fleet.is_ready)
    for _ in range(3):
        call_in_turn()
    assert total("inferfleet_evictions_total") == evictions > 0
    wait_until(lambda: not any(model["is_asleep"] for model in status(fleet)["models"]))
