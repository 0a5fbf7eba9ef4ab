"""Jobs over HTTP, through two gateways with keys."""

import gzip
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.callers import body_of, floats_in
from support.jobs import JobCaller, job_streams
from support.models import X_TO_Y, Puppet, python_model
from support.pipelines import Streamer, chain, ensemble
from support.ports import free_port
from support.waiting import wait_until

TENANTS = ("ann", "pager", "flood", "few", "full", "many", "counted", "greedy")
KEYS = "".join(f"infer key-{name} tenant={name}\n" for name in TENANTS)
KEYS += """infer key-odd tenant=<b>.*.>
infer key-narrow tenant=ann models=other
infer key-slow tenant=slow rate=0.001
manage key-boss tenant=boss
"""
JOB_BYTES, STORAGE_BYTES, WAITING = 8 << 20, 24 << 20, 150
INFER = "/v2/models/puppet/infer"
STRINGS = """
    class TritonPythonModel:
        def execute(self, requests):
            return [pb_utils.InferenceResponse(self.outputs(*[t.as_numpy() for t in r.inputs()])) for r in requests]

        def outputs(self, first, second=None):
            lengths = np.float32([[len(text)] for text in (first if second is None else second).ravel()])
            text, none = np.array([[b"%%d bytes" %% lengths[0, 0]]], object), np.array([[b"[]"]], object)
            return [pb_utils.Tensor(name, {"text": text, "segments": none}.get(name, lengths)) for name in %r]
"""
INFLATER = """
    import os, time

    class TritonPythonModel:
        def execute(self, requests):
            while not os.path.exists("inflate"):
                time.sleep(0.005)
            sizes = [int(request.inputs()[0].as_numpy().item()) for request in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", np.ones((1, n), np.float32))]) for n in sizes]
"""
FUNCTIONS = """
def double(number: int) -> int:
    return 2 * number

def count(number: int):
    yield number
"""


def string_model(repository, name, inputs, outputs, kind):
    config = "max_batch_size: 4\n"
    config += "".join(f'input {{ name: "{one}" data_type: TYPE_STRING dims: [ 1 ] }}\n' for one in inputs)
    config += "".join(f'output {{ name: "{one}" data_type: TYPE_{kind} dims: [ 1 ] }}\n' for one in outputs)
    python_model(repository, name, config, STRINGS % (outputs,))


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.puppet, fleet.single = Puppet(fleet.repository), Puppet(fleet.repository, "single", "max_batch_size: 8")
    fleet.streamer = Streamer(fleet.repository)
    Puppet(fleet.repository, "steps", "max_batch_size: 2 sequence_batching {}")
    string_model(fleet.repository, "embedder", ["text"], ["embedding"], "FP32")
    string_model(fleet.repository, "ranker", ["query", "document"], ["score"], "FP32")
    string_model(fleet.repository, "listener", ["audio"], ["text", "segments"], "STRING")
    source = """
        class TritonPythonModel:
            def execute(self, requests):
                error = pb_utils.TritonError("my database is away", pb_utils.TritonError.UNAVAILABLE)
                return [pb_utils.InferenceResponse(error=error) for _ in requests]
    """
    python_model(fleet.repository, "refuser", X_TO_Y + "max_batch_size: 8", source)
    ensemble(fleet.repository, "refusing", chain("refuser"), max_batch_size=8)
    ensemble(fleet.repository, "flow", chain("streamer"))
    python_model(fleet.repository, "inflater", X_TO_Y + "max_batch_size: 8", INFLATER)
    (fleet.folder / "app.py").write_text(FUNCTIONS)
    (fleet.folder / "keys").write_text(KEYS)
    functions = ["--model=app.py:double", "--model=app.py:count"]
    flags = ["--api-keys", fleet.folder / "keys", "--http-header-forward-pattern", "x-.*", "--allow-client-shm"]
    flags += ["--max-job-bytes", "8MiB", "--max-job-storage", STORAGE_BYTES, "--max-waiting-jobs", WAITING]
    fleet.second_port = free_port()
    fleet.nats(), fleet.redis(), fleet.scheduler(*functions), fleet.worker(*functions), fleet.gateway(*flags)
    fleet.role("gateway", "--http-port", fleet.second_port, *flags)

    def is_ready(port):
        assert [process.log for process in fleet.processes if process.popen.poll() is not None] == []
        try:
            index = JobCaller(fleet, "key-boss", port).call("POST", "/v2/repository/index")
        except OSError:
            return False
        return index.status == 200 and {entry["state"] for entry in index.json} == {"READY"}

    wait_until(lambda: is_ready(fleet.http_port) and is_ready(fleet.second_port), 120)
    # A fleet that has had no job has reserved nothing for them.
    assert JobCaller(fleet, "key-ann").call("GET", "/v2/jobs").json == {"jobs": [], "next": None}
    assert job_streams(fleet) == {}
    return fleet


@pytest.fixture
def ann(fleet):
    return JobCaller(fleet, "key-ann")


def test_a_job_goes_from_accepted_to_its_result(fleet, ann):
    accepted = ann.post(INFER, {**body_of(2.0, gate="first"), "id": "first"})
    job = accepted.json["id"]
    assert (accepted.status, accepted.headers["location"]) == (202, f"/v2/jobs/{job}")
    times = {"created_at": accepted.json["created_at"], "started_at": None, "finished_at": None}
    assert accepted.json == {"id": job, "model": "puppet", "status": "queued", **times}
    wait_until(lambda: "first" in fleet.puppet.started)
    early = ann.call("GET", f"/v2/jobs/{job}/result", headers={"prefer": "wait=0"})
    assert (early.status, early.json["status"]) == (202, "running")
    elsewhere = JobCaller(fleet, "key-ann", fleet.second_port)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(elsewhere.end_of, job)
        fleet.puppet.open("first")
        end = waiting.result()
    assert end["status"] == "succeeded" and end["created_at"] <= end["started_at"] <= end["finished_at"]
    assert floats_in(elsewhere.result(job).json) == [3.0]
    assert ann.cancel(job) == end
    ann.delete(job)
    assert ann.call("GET", f"/v2/jobs/{job}").status == 404


def binary(count):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, count], "parameters": {"binary_data_size": 4 * count}}
    text = json.dumps({"inputs": [tensor], "outputs": [{"name": "y", "parameters": {"binary_data": True}}]}).encode()
    return text + np.arange(count, dtype="<f4").tobytes(), {"inference-header-content-length": str(len(text))}


def form(boundary, size, **fields):
    parts = {"model": "listener", "file": "a" * size, **fields}.items()
    body = "".join(f'--{boundary}\r\ncontent-disposition: form-data; name="{k}"\r\n\r\n{v}\r\n' for k, v in parts)
    return f"{body}--{boundary}--\r\n".encode(), {"content-type": f"multipart/form-data; boundary={boundary}"}


ZIPPED = {"content-encoding": "gzip", "accept-encoding": "deflate"}
CALLS = {
    "json": (200, INFER, {**body_of(4.0, rows=2), "id": "é"}, {}),
    "pinned": (200, "/v2/models/puppet/versions/1/infer", body_of(), {}),
    "forwarded": (200, INFER, body_of(), {"X-Colour": "red", "x-copy": "key-ann"}),
    "binary": (200, INFER, *binary(3)),
    "megabytes": (200, INFER, *binary(800_000)),
    "raw": (200, INFER, np.float32([1, 2]).tobytes(), {"inference-header-content-length": "0"}),
    "compressed": (200, INFER, gzip.compress(json.dumps(body_of(width=9000)).encode()), ZIPPED),
    "generate": (200, "/v2/models/puppet/generate", {"x": [1, 2]}, {}),
    "predict": (200, "/v2/models/double/predict", {"number": 21}, {}),
    "embeddings": (200, "/v1/embeddings", {"model": "embedder", "input": list("abcde")}, {}),
    "rerank": (200, "/v2/rerank", {"model": "ranker", "query": "q", "documents": ["a", "abc"]}, {}),
    "transcription": (200, "/v1/audio/transcriptions", *form("b", 2_000_000, response_format="text")),
    "wrong shape": (400, INFER, body_of(rows=9), {}),
    "raises": (500, INFER, body_of(**{"raise": "no"}), {}),
    "own refusal": (503, "/v2/models/refuser/infer", body_of(), {}),
    "a step's own refusal": (503, "/v2/models/refusing/infer", body_of(), {}),
    "no generator": (400, "/v1/completions", {"model": "puppet", "prompt": "a"}, {}),
    "no reranker": (400, "/v1/rerank", {"model": "puppet"}, {}),
}


@pytest.mark.parametrize(("status", "path", "body", "headers"), CALLS.values(), ids=CALLS)
def test_a_result_is_what_the_direct_call_returns(ann, status, path, body, headers):
    def essence(response):
        varying = ("date", "server-timing", "inferfleet-job-status")
        lines = [(name, value) for name, value in response.headers.items() if name not in varying]
        # A reranking has a new id each time.
        return response.status, lines, re.sub(rb'^\{"id":"[-\w]{36}"', b"", response.content)

    direct, job = ann.call("POST", path, body, headers), ann.post(path, body, headers).json["id"]
    result = ann.result(job, {"accept-encoding": headers.get("accept-encoding", "")})
    assert direct.status == status and essence(result) == essence(direct)
    assert ("server-timing" in result.headers) == ("server-timing" in direct.headers)
    record = ann.record(job)
    assert record["status"] == result.headers["inferfleet-job-status"] == ("succeeded" if status == 200 else "failed")
    assert ("error" in record) == (status != 200)
    ann.delete(job)


SHARED = {"name": "x", "datatype": "FP32", "shape": [1, 1], "parameters": {"shared_memory_region": "r"}}
REFUSALS = [
    (404, "unknown model", "/v2/models/absent/infer", body_of(), {}),
    (404, "version 2", "/v2/models/puppet/versions/2/infer", body_of(), {}),
    (404, "model_not_found", "/v1/embeddings", {"model": "absent"}, {}),
    (400, "not valid JSON", INFER, b"{", {}),
    (400, "not valid JSON", "/v2/models/double/predict", b"{", {}),
    (400, "streamed", "/v2/models/puppet/generate_stream", {"x": [1]}, {}),
    (400, "streamed", "/v2/models/count/predict", {"number": 1}, {}),
    (400, "streamed", "/v1/chat/completions", {"model": "puppet", "stream": True}, {}),
    (400, "sequences", "/v2/models/steps/infer", body_of(sequence_id=1, sequence_start=True), {}),
    (400, "shared memory", INFER, {"inputs": [SHARED]}, {}),
    (400, "Idempotency-Key", INFER, body_of(), {"idempotency-key": "k" * 256}),
    (400, "Timeout-Ms", INFER, body_of(), {"inferfleet-timeout-ms": "soon"}),
    (400, "ebhook", INFER, body_of(), {"inferfleet-webhook": "http://127.0.0.1:1/"}),
    (400, "respond-async", INFER, body_of(), {"inferfleet-webhook": "http://127.0.0.1:1/", "prefer": ""}),
    (413, "--max-job-bytes", INFER, *binary(JOB_BYTES // 4)),
    (413, "--max-job-bytes", "/v1/embeddings", gzip.compress(b" " * (JOB_BYTES + 1)), ZIPPED),
]


def test_what_cannot_be_a_job_is_refused_at_once(fleet):
    boss = JobCaller(fleet, "key-boss")
    for status, words, *request in REFUSALS:
        response = boss.post(*request)
        assert (response.status, words in response.content.decode()) == (status, True), response.content
    assert boss.call("GET", "/v2/jobs").json["jobs"] == []


def test_an_idempotency_key_makes_one_job_through_two_gateways(fleet, ann):
    callers, key = [ann, JobCaller(fleet, "key-ann", fleet.second_port)] * 8, {"idempotency-key": "a.* > é"}
    with ThreadPoolExecutor(len(callers)) as threads:
        (job,) = set(threads.map(lambda one: one.submit("puppet", "once", headers=key, width=9000), callers))
    assert ann.end_of(job)["status"] == "succeeded" and fleet.puppet.started.count("once") == 1
    for path, body in (INFER, body_of(7.0)), ("/v2/models/single/infer", {**body_of(width=9000), "id": "once"}):
        other = ann.post(path, body, key)
        assert other.status == 400 and "another request" in other.json["error"]
    assert JobCaller(fleet, "key-odd").submit(headers=key) != job
    ann.delete(job)
    assert floats_in(ann.result(ann.submit(value=7.0, headers=key)).json) == [8.0]
    forms = [form(boundary, 10) for boundary in ("one", "other")]
    answers = [ann.post("/v1/audio/transcriptions", body, kind | {"idempotency-key": "form"}) for body, kind in forms]
    assert answers[0].json["id"] == answers[1].json["id"]


def test_a_cancelled_job_never_runs_and_a_running_one_is_stopped(fleet, ann):
    blocker = ann.submit("single", "blocker", gate="never")
    wait_until(lambda: "blocker" in fleet.single.started)
    jobs = [ann.submit("single", f"cancelled-{number}") for number in range(8)]
    assert ann.record(jobs[-1])["status"] == "queued"
    for job in jobs[1:]:
        assert JobCaller(fleet, "key-ann", fleet.second_port).cancel(job)["status"] == "cancelled"
    ann.delete(jobs[0])
    assert ann.cancel(blocker)["status"] == "cancelled"
    assert ann.end_of(ann.submit("single", "after"))["status"] == "succeeded"
    assert fleet.single.has("saw-cancel") and not [one for one in fleet.single.started if one.startswith("cancelled")]
    assert ann.result(blocker).status == 499 and ann.record(blocker)["status"] == "cancelled"


def test_a_job_is_its_tenants_alone_and_no_key_is_stored(fleet, ann):
    job = ann.submit(headers={"x-copy": "key-ann", "cookie": "key-ann"})
    ann.end_of(job)
    for key in "key-odd", "key-narrow", "key-boss":
        for method, rest in ("GET", ""), ("GET", "/result"), ("POST", "/cancel"), ("DELETE", ""):
            assert JobCaller(fleet, key).call(method, f"/v2/jobs/{job}{rest}").status == 404
        assert job not in JobCaller(fleet, key).call("GET", "/v2/jobs").content.decode()
    assert JobCaller(fleet, "key-odd").call("GET", f"/v2/jobs/{job}?tenant=ann").status == 403
    assert JobCaller(fleet, "key-boss").call("GET", f"/v2/jobs/{job}?tenant=ann").json["id"] == job
    assert "?tenant=" in JobCaller(fleet, "key-boss").record(job)["error"]
    assert JobCaller(fleet).call("GET", f"/v2/jobs/{job}").status == 401
    assert [ann.call("GET", f"/v2/jobs/{name}").status for name in ("*", ">", "a%20b", "0" * 32)] == [404] * 4
    assert JobCaller(fleet, "key-narrow").post(INFER, body_of()).status == 403
    assert [JobCaller(fleet, "key-slow").post(INFER, body_of()).status for _ in range(2)] == [202, 429]
    stored = b"".join(file.read_bytes() for file in fleet.folder.glob("nats-*/**/*-jobs-*/msgs/*.blk"))
    assert job.encode() in stored and b"key-ann" not in stored


def test_the_list_is_paged_in_the_order_of_submission(fleet):
    pager = JobCaller(fleet, "key-pager")
    jobs = [pager.submit(**({"raise": "no"} if number % 5 == 0 else {})) for number in range(25)]
    found, after = [], "0"
    while after:
        page = pager.call("GET", f"/v2/jobs?limit=10&after={after}").json
        found, after = [*found, [job["id"] for job in page["jobs"]]], page["next"]
    assert found == [jobs[:10], jobs[10:20], jobs[20:]]
    list(map(pager.end_of, jobs))
    assert [job["id"] for job in pager.call("GET", "/v2/jobs?status=failed&model=puppet").json["jobs"]] == jobs[::5]
    for query in "limit=0", "limit=x", "status=done", "colour=red":
        assert pager.call("GET", f"/v2/jobs?{query}").status == 400


def test_a_flood_does_not_hold_up_another_tenant_and_is_limited(fleet):
    flood, few = JobCaller(fleet, "key-flood"), JobCaller(fleet, "key-few")
    jobs = [flood.submit("single", f"flood-{number}", gate="flood") for number in range(WAITING)]
    refusal = flood.post(INFER, body_of())
    assert refusal.status == 429 and "--max-waiting-jobs" in refusal.json["error"] and refusal.headers["retry-after"]
    late = few.submit("single", "late")
    fleet.single.open("flood")
    assert few.end_of(late)["status"] == "succeeded"
    assert {flood.end_of(job)["status"] for job in jobs} == {"succeeded"}
    order = [one for one in fleet.single.started if one.startswith(("flood", "late"))]
    assert len(order) == WAITING + 1 and order.index("late") < WAITING - 10


def test_a_full_tenant_is_refused_and_its_results_still_fit(fleet, ann):
    full, (body, headers) = JobCaller(fleet, "key-full"), binary(JOB_BYTES // 4 - 100)
    answers = [full.post(INFER, body, headers) for _ in range(2)]
    assert {full.result(answer.json["id"]).status for answer in answers} == {200}
    refusal = full.post(INFER, body, headers)
    assert refusal.status == 429 and "--max-job-storage" in refusal.json["error"]
    assert ann.end_of(ann.submit())["status"] == "succeeded"
    full.delete(answers[0].json["id"])
    assert full.post(INFER, body, headers).status == 202


def test_results_that_outgrow_the_room_wait_for_it_and_hold_nobody_else_up(fleet, ann):
    greedy, body = JobCaller(fleet, "key-greedy"), body_of(2_250_000, binary_data_output=True)
    with ThreadPoolExecutor(6) as threads:
        jobs = list(threads.map(lambda _: greedy.post("/v2/models/inflater/infer", body).json["id"], range(6)))
    fleet.folder.joinpath("inflate").touch()

    def ended():
        return [job for job in jobs if greedy.record(job).get("finished_at")]

    wait_until(lambda: len(ended()) >= 3)
    assert ann.result(ann.submit("inflater")).status == 200
    while jobs:
        jobs.remove(job := wait_until(ended)[0])
        assert len(greedy.result(job).content) > 9_000_000
        greedy.delete(job)


def test_a_job_counts_once_in_its_tenants_usage(fleet):
    counted = JobCaller(fleet, "key-counted")
    for job in [counted.submit(headers={"idempotency-key": str(number % 3)}) for number in range(6)]:
        counted.result(job)
    usage = wait_until(lambda: [u for u in counted.call("GET", "/v2/fleet/usage").json["usage"] if u["requests"] >= 3])
    assert [(entry["model"], entry["requests"], entry["failures"]) for entry in usage] == [("puppet", 3, 0)]


def test_a_job_that_kills_its_instance_fails_alone(fleet):
    many = JobCaller(fleet, "key-many")
    jobs = [many.submit("puppet", f"near-{n}", n, gate="kill", **({"die": 1} if n == 3 else {})) for n in range(8)]
    fleet.puppet.open("kill")
    assert "died 3 times" in many.end_of(jobs.pop(3))["error"]
    assert [floats_in(many.result(job).json) for job in jobs] == [[n + 1] for n in range(8) if n != 3]
    assert fleet.puppet.started.count("near-3") == 3


@pytest.mark.parametrize("model", ["streamer", "flow"])
def test_a_job_that_kills_its_instance_after_answering_is_not_tried_for_ever(fleet, ann, model):
    job = ann.post(f"/v2/models/{model}/generate", {"id": model, "x": [1], "count": 1, "die": True}).json["id"]
    assert ann.end_of(job)["status"] == "failed"
    # A death that outran the answer is counted by the worker instead.
    assert 3 <= fleet.streamer.notes(model).count("started") <= 9
