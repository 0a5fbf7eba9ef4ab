"""OpenAI's Files and Batch APIs, through the `openai` package."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from inferfleet.schemas.wire.names import Names
from support.batch_files import EMBEDDINGS, batch_when, embedding_lines, line_for, outcome_of, start_batch
from support.jobs import job_streams
from support.observability.openapi import Described
from support.waiting import wait_until

from .fleet import LARGEST, ask, client_of, ids_in, seen_by, submit, vectors_in, wait_until_ready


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
