"""Jobs, webhooks and batches, through their own routes as far as the store."""

import asyncio
import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import msgpack
import msgspec
import orjson
import yarl

from fuzz.targets.base import (
    ATTACHED,
    BODIES,
    MODEL,
    REQUEST,
    SETTINGS,
    X,
    as_json,
    form_of,
    in_both_forms,
    in_pieces,
    recording_bus,
    refusals,
    target,
)
from inferfleet.gateway.budget import Budget
from inferfleet.gateway.grants import KEYLESS
from inferfleet.gateway.http.compression import BodyTooLarge
from inferfleet.gateway.http.forms import FormReader
from inferfleet.gateway.http.routes import find_route
from inferfleet.gateway.jobs.queued_form import is_queued_form
from inferfleet.gateway.jobs.replay import Replay
from inferfleet.gateway.jobs.routes import JobRoutes
from inferfleet.gateway.jobs.submission import submit_for_route
from inferfleet.gateway.jobs.webhooks.rules import WebhookRules
from inferfleet.gateway.nats.jobs import JobSubjects
from inferfleet.gateway.openai import app
from inferfleet.gateway.openai.batches import files, routes
from inferfleet.gateway.openai.batches.lines import LineChecker, LineSplitter, PlannedLine, body_in
from inferfleet.gateway.options import GatewayOptions
from inferfleet.runtime.jobs.queue import JOB, JobLane
from inferfleet.schemas.batches import FILE, BatchRecord, FileRecord
from inferfleet.schemas.config.signature import Signature
from inferfleet.schemas.errors import unknown_model
from inferfleet.schemas.jobs import Document, Job, JobLimits, JobRequest, Submission, decode, encode
from inferfleet.schemas.wire import messages
from inferfleet.schemas.wire.requests import parse_request

WEBHOOKS = WebhookRules(GatewayOptions(webhook_hosts=["hooks.test", "[::1]:9000"], webhook_secret="s" * 32))
HOOK = "https://hooks.test/a?b=c"


class Store:
    """In place of the store of jobs, which is empty but for one file. What it is given must read back."""

    limits = JobLimits()

    def __init__(self):
        self.documents = self

    async def submit(self, tenant, request, key):
        lane = JobLane(JOB, request.model, tenant)
        assert JobLane.of(lane.key) == lane and request.rows > 0
        submission = Submission("0" * 32, request, 0, 0, digest=request.digest() + encode(key))
        assert decode(encode(submission), Submission) == submission
        if is_queued_form(request):
            parse_request(msgpack.unpackb(request.body))
            orjson.loads(request.label)
        return Job(tenant, "", submission, 1)

    async def find(self, *_):
        return None

    async def scan(self, tenant, after):
        orjson.dumps(after + 1)
        yield []

    async def get(self, tenant, kind, name):
        return Document(FILE, name, encode(FileRecord("a", "batch", 0, 1e12)), 1e12) if name == "file-a" else None


def _target(model, version):
    if model != "m":
        raise unknown_model(model, version)
    return SimpleNamespace(spec=SimpleNamespace(name="m"), config=MODEL, is_decoupled=False, signature=Signature(MODEL))


def _raise(error, _):
    raise error


def new_core(sent=None):
    core = SimpleNamespace(
        settings=SETTINGS, jobs=Store(), webhooks=WEBHOOKS, budget=Budget(1 << 30), unexpected=_raise
    )
    core.bus, core.view, core.keys = recording_bus(sent), SimpleNamespace(specs={}), SimpleNamespace(is_on=False)
    core.target, core.require_broker, core.http_forwarding = _target, lambda: None, None
    core.role = SimpleNamespace(catalog=core)
    return core


_PATHS = [f"/v2/models/m/{verb}" for verb in ("infer", "generate", "predict")]
_PATHS += ["/v1/chat/completions", "/v1/rerank", "/v1/audio/transcriptions"]


@target(
    *map(as_json, (BODIES[0], {"model": "m", "documents": ["a"], "stream": False})),
    f"Idempotency-Key: a\nInferfleet-Webhook: {HOOK}\nInferfleet-Timeout: 5\n\n".encode() + as_json({"inputs": [X]}),
    b"Inference-Header-Content-Length: 101\n\n" + as_json({"inputs": [ATTACHED]}).ljust(101) + b"abcd",
    b"Content-Type: multipart/form-data; boundary=b\n\n" + form_of(model="m", file="a"),
)
def job_submission(data):
    """Headers may come first, and then a blank line."""
    head, _, content = data.partition(b"\n\n") if b"\n\n" in data else (b"", b"", data)
    headers = re.findall(r"(?m)^([A-Za-z-]+): ([ -~\x80-\xff]*)$", head.decode("latin-1"))

    async def submit():
        for path in _PATHS:
            core, request = new_core(), Replay(JobRequest("m", path, headers), content)
            with refusals(), contextlib.suppress(BodyTooLarge):
                if route := find_route(path):
                    await submit_for_route(core, route, request, KEYLESS)
                else:
                    await app._submit(core, path, request, KEYLESS)

    asyncio.run(submit())


@target(
    *in_both_forms(
        {**REQUEST, "inputs": [{**X, "shape": [1, 1, 2]}], "idempotency_key": "k", "webhook": HOOK, "tenant": "t"}
    ),
    *in_both_forms({"job": "0" * 32, "wait": 1.5, "after": "7"}),
)
def job_message(data):
    """Each gets one answer, and none is a fault of the gateway's."""

    async def ask():
        core = new_core(sent := [])
        subjects = JobSubjects(core, JobRoutes(core), None)
        for count, action in enumerate(("submit.m.v1", "result", "list"), 1):
            await subjects._answer(SimpleNamespace(subject=f"a.jobs.{action}", reply="_INBOX.a", data=data), None)
            assert len(sent) == count and messages.decode(sent[-1][1])[0].keys() & {"job", "jobs", "error"}

    asyncio.run(ask())


@target(HOOK.encode(), b"http://[::1]:9000", b"HTTP://hooks.test:80/%20@a")
def webhook_url(data):
    """The client that calls it finds the host that was allowed. Nothing is called here."""
    with refusals():
        receiver = WEBHOOKS.receiver_of(data.decode("latin-1"))
        url = yarl.URL(receiver.url, encoded=True)
        assert (url.host, url.port) in (("hooks.test", 80), ("hooks.test", 443), ("::1", 9000)) and not url.user


_BATCH = {"input_file_id": "file-a", "endpoint": "/v1/embeddings", "completion_window": "24h", "metadata": {"a": "b"}}


@target(
    as_json(_BATCH | {"output_expires_after": {"anchor": "created_at", "seconds": 3600}}),
    form_of(file="a", purpose="batch", **{"expires_after[anchor]": "created_at", "expires_after[seconds]": 3600}),
)
def batch_body(data):
    """The request that makes a batch, or the form that uploads its file."""

    async def create():
        await routes._create(new_core(), Replay(JobRequest("", "/v1/batches"), data), KEYLESS, "")

    async def store(jobs, tenant, batch):
        assert decode(encode(batch), BatchRecord) == batch
        orjson.dumps(batch.describe())

    with refusals(), mock.patch.object(routes, "_store", store):
        asyncio.run(create())
    with refusals():
        (form := FormReader("multipart/form-data; boundary=b")).feed(data)
        encode(FileRecord(form.filenames.get("file", ""), "batch", 0, files._seconds_in(form) or 0))


_LINE = as_json({"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"model": "m", "input": ['"']}})


@target(_LINE + b"\r\n\n" + _LINE.replace(b'"a"', b'"b"'), _LINE, (_LINE.decode() + "\r{").encode("utf-16"))
def batch_lines(data):
    """The lines are the same however the file is cut, and each is planned."""

    def lines_in(pieces):
        splitter = LineSplitter(200)
        with contextlib.suppress(UnicodeDecodeError):
            return [line for piece in (*pieces, b"") for line in splitter.feed(piece)]

    lines = lines_in([data] if data else [])
    assert lines == lines_in(in_pieces(data))
    checker = LineChecker("/v1/embeddings", 200, lambda model: _target(model, None))
    for number, line in lines or ():
        planned = checker.check(number, line)
        assert msgspec.json.decode(msgspec.json.encode(planned), type=PlannedLine) == planned
        assert planned.code or body_in(line) in line
