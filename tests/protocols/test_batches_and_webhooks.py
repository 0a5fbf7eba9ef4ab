"""OpenAI's Files and Batch APIs through the `openai` package, and webhooks to servers on loopback."""

import contextlib
import json
import os
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import openai
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from inferfleet.schemas.wire.names import Names
from support.batch_files import EMBEDDINGS, batch_when, embedding_lines, line_for, outcome_of, start_batch
from support.jobs import job_streams
from support.models import python_model
from support.observability.openapi import Described
from support.waiting import PATIENCE, wait_until

KEYS = "".join(f"infer s3cret-{name} tenant={name}\n" for name in ("ann", "bob", "lists", "full", "brief"))
KEYS += "infer s3cret-narrow models=embedder\ninfer s3cret-part tenant=ann models=embedder\n"
LARGEST, STORAGE = 4 << 20, 8 << 20
CONFIG = """max_batch_size: 1 input { name: "text" data_type: TYPE_STRING dims: [ 1 ] }
    output { name: "vector" data_type: TYPE_FP32 dims: [ 1 ] }
    output { name: "prompt_tokens" data_type: TYPE_INT32 dims: [ 1 ] }"""
# It notes each text, and one that begins with "gate" waits for a file of its name.
EMBEDDER = """
    import pathlib, time

    class TritonPythonModel:
        def initialize(self, args):
            self.folder = pathlib.Path(args["model_repository"])

        def execute(self, requests):
            text = requests[0].inputs()[0].as_numpy()[0, 0].decode()
            with open(self.folder / "seen", "a", encoding="utf-8") as seen:
                print(text[:50], file=seen)
            while text.startswith("gate") and not (self.folder / text).exists():
                time.sleep(0.01)
            if text == "fail":
                raise ValueError("no vector for that")
            outputs = {"vector": np.float32([[len(text)]]), "prompt_tokens": np.int32([[2]])}
            return [pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in outputs.items()])]
"""


class Receiver(ThreadingHTTPServer):
    """Keeps each call by its path, and answers with what `answers` has for that path, or 204."""

    request_queue_size = 128

    def __init__(self):
        self.calls, self.answers = defaultdict(list), {}

        class Handler(BaseHTTPRequestHandler):
            def do_POST(this):
                body = this.rfile.read(int(this.headers["content-length"] or 0))
                self.calls[this.path].append(SimpleNamespace(body=body, headers=dict(this.headers), at=time.time()))
                status, headers = self.answers.get(this.path, lambda: (204, {}))()
                with contextlib.suppress(OSError):
                    this.send_response(status)
                    for name, value in {"content-length": "0", **headers}.items():
                        this.send_header(name, value)
                    this.end_headers()

            do_GET = do_POST

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def url(self, path):
        return f"http://{self.host}{path}"

    def wait_for(self, path, count=1):
        wait_until(lambda: len(self.calls[path]) >= count, 120)
        return self.calls[path]


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.model = python_model(fleet.repository, "embedder", CONFIG, EMBEDDER)
    fleet.gated = python_model(fleet.repository, "gated", CONFIG, EMBEDDER)
    fleet.receiver, fleet.slow, fleet.unlisted = receivers = Receiver(), Receiver(), Receiver()
    (keys := fleet.folder / "keys").write_text(KEYS)
    fleet.nats(), fleet.scheduler(), fleet.worker()
    flags = ["--http-port", fleet.http_port, "--api-keys", keys, "--max-request-bytes", LARGEST]
    flags += ["--max-job-storage", STORAGE, "--webhook-hosts", f"{fleet.receiver.host},{fleet.slow.host}"]
    environment = dict.fromkeys(("http_proxy", "HTTP_PROXY"), fleet.unlisted.url("")) | {"no_proxy": "", "NO_PROXY": ""}
    fleet.process = fleet.role("gateway", *flags, environment=environment | {"INFERFLEET_WEBHOOK_SECRET": "s" * 32})
    wait_until_ready(fleet)
    yield fleet
    for receiver in receivers:
        receiver.shutdown()
        receiver.server_close()


def wait_until_ready(fleet):
    wait_until(fleet.is_ready)
    for model in "embedder", "gated":
        wait_until(lambda model=model: ask(fleet, "GET", f"/v2/models/{model}/ready").status == 200)


def ask(fleet, method, path, body=None, name="ann", **headers):
    return fleet.request(method, path, body, {"authorization": f"Bearer s3cret-{name}", **headers})


def client_of(fleet, name="ann"):
    url, direct = f"http://127.0.0.1:{fleet.http_port}/v1", openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=f"s3cret-{name}", max_retries=0, timeout=PATIENCE, http_client=direct)


@pytest.fixture(scope="module")
def client(fleet):
    return client_of(fleet)


def ids_in(lines):
    return [line["custom_id"] for line in lines]


def vectors_in(lines):
    return [line["response"]["body"]["data"][0]["embedding"] for line in lines]


def seen_by(folder):
    return (folder / "seen").read_text("utf-8").splitlines() if (folder / "seen").exists() else []


def test_a_file_comes_back_byte_for_byte_until_it_is_deleted(client):
    content, kept = os.urandom(3 << 20), {"anchor": "created_at", "seconds": 7200}
    file = client.files.create(file=("données.jsonl", content), purpose="batch", expires_after=kept)
    assert (file.filename, file.bytes, file.expires_at - file.created_at) == ("données.jsonl", len(content), 7200)
    assert client.files.retrieve(file.id) == file and client.files.content(file.id).content == content
    assert client.files.delete(file.id).deleted
    for call in client.files.retrieve, client.files.content, client.files.delete:
        with pytest.raises(openai.NotFoundError, match=f"no file '{file.id}'"):
            call(file.id)


def test_files_past_a_limit_are_refused_and_leave_nothing(fleet):
    client, almost = client_of(fleet, "full"), b"x" * (LARGEST - (200 << 10))
    form = b'--b\r\ncontent-disposition: form-data; name="file"\r\n\r\n'
    for body in form + bytes(2 * LARGEST), iter([form, bytes(LARGEST), b"x" * 100]):
        refusal = ask(fleet, "POST", "/v1/files", body, "full", **{"content-type": "multipart/form-data; boundary=b"})
        assert refusal.status == 413 and "--max-request-bytes" in refusal.json["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="'purpose' must be 'batch'"):
        client.files.create(file=almost, purpose="vision")
    first, second = (client.files.create(file=almost, purpose="batch") for _ in range(2))
    with pytest.raises(openai.RateLimitError, match="--max-job-storage"):
        client.files.create(file=almost, purpose="batch")
    batch, _, _ = outcome_of(client, start_batch(client, embedding_lines(map(str, range(1000)))))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_limit_exceeded")
    client.files.delete(first.id)
    assert client.files.create(file=almost, purpose="batch").id > second.id


def test_bad_lines_go_into_the_error_file_and_the_rest_run(fleet):
    client, good = client_of(fleet, "narrow"), ["one", "zwölf", "long"]
    lines = [
        *embedding_lines(good[:2]),
        "",
        "not JSON",
        line_for("url", {"model": "embedder", "input": "a"}, "/v1/completions"),
        *embedding_lines(["forbidden"], "gated"),
        line_for("one", {"model": "embedder", "input": "again"}),
        line_for("stream", {"model": "embedder", "input": "a", "stream": True}),
        line_for("input", {"model": "embedder", "input": 5}),
        *embedding_lines(["fail"]),
        line_for("long", {"model": "embedder", "input": "x" * 1_200_000}),
    ]
    started = start_batch(client, "\r\n".join([*lines, "", ""]).encode("utf-8-sig"), metadata={"run": "7"})
    batch, output, errors = outcome_of(client, started)
    assert (started.status, batch.status, batch.model, batch.metadata) == (
        "validating",
        "completed",
        "embedder",
        {"run": "7"},
    )
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.expires_at - batch.created_at == 86_400 and (batch.usage.input_tokens, batch.usage.total_tokens) == (
        6,
        6,
    )
    assert ids_in(output) == good and vectors_in(output) == [[3], [5], [1_200_000]]
    assert ids_in(errors) == [None, "url", "forbidden", "one", "stream", "input", "fail"]
    assert [(line["error"]["line"], line["error"]["code"]) for line in errors[:5]] == [
        *((4, "invalid_json_line"), (5, "invalid_url"), (6, "permission_denied")),
        *((7, "duplicate_custom_id"), (8, "invalid_request")),
    ]
    assert [line["response"]["status_code"] for line in errors[5:]] == [400, 500]
    assert "no vector for that" in errors[-1]["response"]["body"]["error"]["message"]
    assert [file.id for file in client.files.list(purpose="batch_output")] == sorted(
        [batch.output_file_id, batch.error_file_id], reverse=True
    )


def test_a_file_with_no_lines_or_too_many_fails_before_anything_runs(fleet, client):
    contents = [b" \r\n", "\n".join([*embedding_lines(["never"]), *["{}"] * 50_000]).encode()]
    batches = [outcome_of(client_of(fleet, "bob"), start_batch(client_of(fleet, "bob"), one))[0] for one in contents]
    assert [(batch.status, batch.errors.data[0].code) for batch in batches] == [
        ("failed", "empty_file"),
        ("failed", "too_many_requests"),
    ]
    assert "never" not in seen_by(fleet.model)


@pytest.mark.parametrize(
    ("change", "status", "said"),
    [
        ({"endpoint": "/v1/moderations"}, 400, "'endpoint' must be one of"),
        ({"completion_window": "soon"}, 400, "'completion_window'"),
        ({"completion_window": "48h"}, 400, "at most '86400s'"),
        ({"metadata": {"a": 1}}, 400, "'metadata'"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 1}}, 400, "from 3600"),
        ({"input_file_id": "file.>*"}, 404, "there is no file"),
    ],
)
def test_a_batch_that_cannot_be_made_is_refused(fleet, change, status, said):
    body = {"input_file_id": "file-0", "endpoint": EMBEDDINGS, "completion_window": "24h"} | change
    refusal = ask(fleet, "POST", "/v1/batches", body)
    assert refusal.status == status and said in refusal.json["error"]["message"]


def test_lists_are_paged_and_have_only_the_tenants_own(fleet, client):
    own = client_of(fleet, "lists")
    batches = [start_batch(own, embedding_lines([f"list {n}"], "unknown")) for n in range(3)]
    ended, _, errors = [outcome_of(own, batch) for batch in batches][-1]
    assert errors[0]["error"]["code"] == "model_not_found" and ended.output_file_id is None
    page, ids = own.batches.list(limit=2), [batch.id for batch in batches[::-1]]
    assert len(page.data) == 2 and page.has_more and [batch.id for batch in page] == ids
    for call in client.batches.retrieve, client.batches.cancel:
        with pytest.raises(openai.NotFoundError):
            call(ended.id)
    for call in client.files.content, client.files.delete:
        with pytest.raises(openai.NotFoundError):
            call(ended.error_file_id)
    api = Described(fleet, {"authorization": "Bearer s3cret-lists"})
    for path in "/v1/files", "/v1/files/{file}", "/v1/files/{file}/content", "/v1/batches", "/v1/batches/{batch}":
        assert api.call("get", path, file=ended.error_file_id, batch=ended.id).status == 200
    deleted = [own.files.delete(file.id).id for file in own.files.list(limit=1, order="asc", purpose="batch")]
    assert deleted == [batch.input_file_id for batch in batches]


def test_an_idempotency_key_makes_one_batch_whose_output_splits_into_its_lines(client):
    text, key = "a\x85b\u2028c\u2029", {"Idempotency-Key": "once"}
    file = client.files.create(file=embedding_lines([text])[0].encode(), purpose="batch")

    def create(window):
        return client.batches.create(
            input_file_id=file.id, endpoint=EMBEDDINGS, completion_window=window, extra_headers=key
        )

    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(create, ["24h"] * 4))
    ended, _, _ = outcome_of(client, batches[0])
    assert {batch.id for batch in batches} == {ended.id} and create("24h") == ended
    with pytest.raises(openai.BadRequestError, match="another request"):
        create("1h")
    assert ids_in(map(json.loads, client.files.content(ended.output_file_id).text.splitlines())) == [text]


def test_a_key_sees_no_files_and_batches_of_models_that_it_may_not_use(fleet, client):
    part = client_of(fleet, "part")
    own, _, _ = outcome_of(part, start_batch(part, embedding_lines(["own"])))
    other, _, _ = outcome_of(client, start_batch(client, embedding_lines(["other"], "gated")))
    files = (other.input_file_id, other.output_file_id)
    calls = [(call, name) for call in (part.files.retrieve, part.files.content, part.files.delete) for name in files]
    for call, name in [*calls, (part.batches.retrieve, other.id), (part.batches.cancel, other.id)]:
        with pytest.raises(openai.NotFoundError):
            call(name)
    with pytest.raises(openai.NotFoundError):
        part.batches.create(input_file_id=other.input_file_id, endpoint=EMBEDDINGS, completion_window="24h")
    listed = {one.id for one in (*part.files.list(), *part.batches.list())}
    assert {own.id, own.input_file_id, own.output_file_id} <= listed and listed.isdisjoint({other.id, *files})
    assert client.batches.retrieve(own.id) == own
    (fleet.gated / "seen").unlink()


def test_a_cancelled_batch_keeps_what_has_ended_and_runs_no_more(fleet, client):
    texts = ["before", "gate cancel", *(f"cancelled {n}" for n in range(30))]
    lines = embedding_lines(texts[:1]) + embedding_lines(texts[1:2], "gated")
    submit(fleet, text=texts[1], model="gated")
    wait_until(lambda: texts[1] in seen_by(fleet.gated))
    batch = start_batch(client, lines + embedding_lines(texts[2:], "gated"))
    batch_when(client, batch, lambda found: found.request_counts.completed)
    assert client.batches.cancel(batch.id).status == "cancelling"
    batch, output, errors = outcome_of(client, batch)
    assert batch.status == "cancelled" and batch.cancelling_at <= batch.cancelled_at and ids_in(output) == texts[:1]
    assert ids_in(errors) == texts[1:] and {line["error"]["code"] for line in errors} == {"batch_cancelled"}
    (fleet.gated / texts[1]).touch()
    outcome_of(client, start_batch(client, embedding_lines(["after"], "gated")))
    assert seen_by(fleet.gated) == [texts[1], "after"]
    assert client.batches.cancel(batch.id) == batch


def test_lines_that_have_not_ended_with_the_window_expire(fleet, client):
    batch = start_batch(client, embedding_lines(["gate expire"], "gated"), completion_window="1s")
    batch, _, errors = outcome_of(client, batch)
    (fleet.gated / "gate expire").touch()
    assert batch.status == "expired" and batch.expired_at >= batch.created_at == batch.expires_at - 1
    assert [(line["custom_id"], line["error"]["code"]) for line in errors] == [("gate expire", "batch_expired")]


def submit(fleet, webhook=None, name="ann", text="hook", model="embedder"):
    headers = {"prefer": "respond-async"} | ({"inferfleet-webhook": webhook} if webhook else {})
    return ask(fleet, "POST", EMBEDDINGS, {"model": model, "input": text}, name, **headers)


def secret_of(fleet, name="ann"):
    return ask(fleet, "GET", "/v2/webhooks/secret", name=name).json["secret"]


def test_a_webhook_is_signed_for_its_tenant_alone(fleet, client):
    fleet.receiver.answers["/done?a=%2F"] = lambda: (200, {"set-cookie": "of=ann"})
    job = submit(fleet, fleet.receiver.url("/done?a=%2F")).json
    (call,) = fleet.receiver.wait_for("/done?a=%2F")
    event = Webhook(secret_of(fleet)).verify(call.body, call.headers)
    assert (event["type"], event["data"]) == ("job.succeeded", ask(fleet, "GET", f"/v2/jobs/{job['id']}").json)
    with pytest.raises(WebhookVerificationError):
        Webhook(secret_of(fleet, "bob")).verify(call.body, call.headers)
    submit(fleet, fleet.receiver.url("/failed"), "bob", "fail")
    (call,) = fleet.receiver.wait_for("/failed")
    assert json.loads(call.body)["type"] == "job.failed" and "cookie" not in map(str.lower, call.headers)
    batch = start_batch(
        client, embedding_lines(["a"]), extra_headers={"Inferfleet-Webhook": fleet.receiver.url("/batch")}
    )
    call = fleet.receiver.wait_for("/batch")[0]
    event = client.webhooks.unwrap(call.body, call.headers, secret=secret_of(fleet))
    assert (event.type, event.data.id) == ("batch.completed", batch.id)


async def test_a_job_from_nats_calls_its_webhook(fleet):
    async with fleet.client() as client:
        job = await client.jobs.submit("embedder", {"text": [["nats"]]}, webhook=fleet.receiver.url("/nats"))
    event = json.loads(fleet.receiver.wait_for("/nats")[0].body)
    assert (event["type"], event["data"]["id"]) == ("job.succeeded", job.id)


def test_no_other_server_is_called_by_a_url_a_redirect_or_a_proxy(fleet):
    for url in fleet.unlisted.url("/"), f"http://{fleet.receiver.host}@{fleet.unlisted.host}/":
        refusal = submit(fleet, url)
        assert refusal.status == 400 and "Inferfleet-Webhook" in refusal.json["error"]["message"]
    answers = iter([(307, {"location": fleet.unlisted.url("/")}), (410, {})])
    fleet.receiver.answers["/moved"] = lambda: next(answers)
    submit(fleet, fleet.receiver.url("/moved"))
    first, second = fleet.receiver.wait_for("/moved", 2)
    assert first.body == second.body and second.at - first.at >= 1 and not fleet.unlisted.calls


def test_a_slow_receiver_holds_up_no_other(fleet):
    release = threading.Event()
    fleet.slow.answers["/slow"] = lambda: release.wait(120) and (200, {})
    jobs = {submit(fleet, fleet.slow.url("/slow")).json["id"] for _ in range(70)}
    fleet.slow.wait_for("/slow", 64)
    submit(fleet, fleet.receiver.url("/quick")), submit(fleet, fleet.slow.url("/bobs"), "bob")
    fleet.receiver.wait_for("/quick"), fleet.slow.wait_for("/bobs")
    release.set()
    wait_until(lambda: {json.loads(call.body)["data"]["id"] for call in fleet.slow.calls["/slow"]} == jobs, 90)


def test_a_batch_and_webhooks_go_on_after_the_gateway_is_killed_but_not_to_a_host_that_is_no_longer_named(
    fleet, client
):
    for receiver in fleet.receiver, fleet.slow:
        receiver.answers["/later"] = lambda: (503, {})
    jobs = [submit(fleet, receiver.url("/later")).json for receiver in (fleet.receiver, fleet.slow)]
    texts = [f"survivor {'x' * n}" for n in range(150)]
    batch = start_batch(client, embedding_lines(texts) + embedding_lines(["gate kill"], "gated"))
    wait_until(
        lambda: "gate kill" in seen_by(fleet.gated) and fleet.receiver.calls["/later"] and fleet.slow.calls["/later"]
    )
    fleet.process.kill()
    (fleet.gated / "gate kill").touch()
    fleet.process.command[-1] = fleet.receiver.host
    fleet.process.start()
    wait_until_ready(fleet)
    tries, refused_tries = len(fleet.receiver.calls["/later"]), len(fleet.slow.calls["/later"])
    calls = fleet.receiver.wait_for("/later", tries + 1)
    assert {call.headers["webhook-id"] for call in calls} == {f"msg_{jobs[0]['id']}"}
    assert Webhook(secret_of(fleet)).verify(calls[-1].body, calls[-1].headers)["data"]["id"] == jobs[0]["id"]
    _, output, errors = outcome_of(client, batch)
    assert (
        ids_in(output) == [*texts, "gate kill"] and vectors_in(output[:-1]) == [[len(t)] for t in texts] and not errors
    )
    wait_until(lambda: "may not be called" in fleet.process.log, 60)
    assert len(fleet.slow.calls["/later"]) == refused_tries


def test_nothing_of_a_batch_is_stored_after_its_retention(fleet):
    fleet.process.stop()
    fleet.process.command += ["--job-retention", "1"]
    fleet.process.start()
    wait_until_ready(fleet)
    client, lines = client_of(fleet, "brief"), "\n".join([*embedding_lines(["gate brief"], "gated"), "broken"])
    file = client.files.create(
        file=lines.encode(), purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600}
    )
    client.files.create(file=b"unused", purpose="batch")
    client.batches.create(input_file_id=file.id, endpoint=EMBEDDINGS, completion_window="24h")
    wait_until(lambda: "gate brief" in seen_by(fleet.gated))
    wait_until(lambda: ask(fleet, "DELETE", f"/v1/files/{file.id}", name="brief").status == 200)
    (fleet.gated / "gate brief").touch()
    wait_until(lambda: not job_streams(fleet)[Names("inferfleet").job_stream("brief")]["messages"], 90)
    assert not client.files.list().data and not client.batches.list().data
