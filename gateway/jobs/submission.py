"""Turns an inference request into a job, once it has passed the checks that need no model."""

from collections.abc import Awaitable, Callable, Mapping

import orjson

from ...schemas.config.model_config import is_decoupled
from ...schemas.errors import invalid
from ...schemas.jobs import JobRequest, JobTooLarge
from ...schemas.wire.generation import generates_text
from ...schemas.wire.limits import RequestLimits
from ...schemas.wire.messages import load_json
from ...schemas.wire.requests import RequestBody, decode_json
from ..budget import Claim
from ..core import Core, Target
from ..exchange import continues_sequence, find_target
from ..grants import Grant
from ..http import codec
from ..http.bodies import read_body
from ..http.codec import JSON_LENGTH_HEADER, JSON_TYPE, TIMEOUT_HEADER, Response
from ..http.compression import BodyTooLarge
from ..http.large_json import read_json
from ..http.prefer import preferences_in
from ..http.routes import Route
from ..http.server.heads import Head, Headers
from ..http.server.request import HttpRequest
from .replay import NOT_STREAMED

WEBHOOK_HEADER = "inferfleet-webhook"
_LONGEST_KEY = 255
# The headers that the routes read. No other is stored, unless it is forwarded to models.
_KEPT = {"content-type", JSON_LENGTH_HEADER, TIMEOUT_HEADER, "traceparent", "tracestate"}
# A body is stored inflated, and a result is compressed for whoever fetches it.
_NEVER_KEPT = {"content-encoding", "accept-encoding"}

# Checks a body, and returns where it goes and how many rows it has.
Check = Callable[[bytes], Awaitable[tuple[Target, int]]]


def wants_job(headers: Mapping[str, str]) -> bool:
    """Whether a request asks to be a job. Raises for a webhook on any other, whose caller would wait in vain."""
    is_wanted = "prefer" in headers and preferences_in(headers).respond_async
    if not is_wanted and WEBHOOK_HEADER in headers:
        raise invalid("Inferfleet-Webhook needs 'Prefer: respond-async'")
    return is_wanted


def check_options(core: Core, key: str | None, webhook: str | None) -> None:
    if key is not None and not 0 < len(key) <= _LONGEST_KEY:
        raise invalid(f"Idempotency-Key must have 1 to {_LONGEST_KEY} characters")
    if webhook is not None:
        core.webhooks.receiver_of(webhook)


def require_stateless(core: Core, model: str) -> None:
    if continues_sequence(core.view, model, {"sequence_id": 1}):
        raise invalid(f"model '{model}' has sequences, whose steps cannot be jobs: a job may run late, or twice")


async def submit_job(
    core: Core, http_request: HttpRequest, grant: Grant, check: Check, is_json: bool = True
) -> Response:
    head, limit = http_request.head, core.jobs.limits.max_job_bytes
    key, webhook = head.headers.get("idempotency-key"), head.headers.get(WEBHOOK_HEADER)
    check_options(core, key, webhook)
    if (timeout := head.headers.get(TIMEOUT_HEADER)) is not None:
        codec.parse_timeout(timeout)
    headers, claim = kept_headers(core, head), Claim("(jobs)", grant.tenant)
    core.require_broker()
    if grant.has_quota:
        core.quotas.take(grant)
    try:
        content = await read_body(core, http_request, claim, is_json=is_json, limit=limit)
        target, rows = await check(content)
        require_stateless(core, target.spec.name)
        request = JobRequest(target.spec.name, head.path, headers, content, grant.max_priority, rows, webhook or "")
        job = await core.jobs.submit(grant.tenant, request, key or "")
    except BodyTooLarge:
        if limit > core.settings.max_request_bytes:
            raise
        raise JobTooLarge(limit) from None
    finally:
        core.budget.release(claim)
        if grant.has_quota:
            core.quotas.release(grant)
    accepted = [JSON_TYPE, ("location", f"/v2/jobs/{job.id}"), ("preference-applied", "respond-async")]
    return 202, accepted, orjson.dumps(job.describe())


def kept_headers(core: Core, head: Head) -> Headers:
    kept, authorization = Headers(), head.headers.get("authorization", "")
    for name, value in head.headers_as_sent():
        is_forwarded = core.http_forwarding and core.http_forwarding.parameters([(name, value)], authorization)
        if name.lower() in _KEPT or (is_forwarded and name.lower() not in _NEVER_KEPT):
            kept.append((name, value.decode("latin-1")))
    return kept


async def submit_for_route(core: Core, route: Route, http_request: HttpRequest, grant: Grant) -> Response:
    """Submits a request to `infer`, `generate` or `predict`."""
    target = find_target(core, grant, route.name, route.version, "HTTP end point" if route.action == "infer" else "")
    if route.verb == "generate_stream" or (route.action == "predict" and is_decoupled(target.config)):
        raise invalid(NOT_STREAMED)

    async def check(content: bytes) -> tuple[Target, int]:
        rows, limits = 1, core.settings.limits
        if route.action == "generate":
            await read_json(_check_generate, content, generates_text(target.config), limits)
        elif route.action == "predict":
            await read_json(_check_json, content or b"{}", limits)
        elif route.action == "infer" and (json_length := http_request.head.headers.get(JSON_LENGTH_HEADER)) != "0":
            rows = await read_json(_check_inference, bytes(codec.split_body(content, json_length)[0]), limits)
        return target, max(1, min(rows, target.config["max_batch_size"]))

    return await submit_job(core, http_request, grant, check)


def _check_inference(text: bytes, limits: RequestLimits) -> int:
    body = decode_json(text, RequestBody, limits)
    if any("shared_memory_region" in (entry.parameters or ()) for entry in (*body.inputs, *(body.outputs or ()))):
        raise invalid("a job cannot use shared memory, which may be gone or on another host when it runs")
    return body.inputs[0].shape[0] if body.inputs and body.inputs[0].shape else 1


def _check_json(text: bytes, limits: RequestLimits) -> None:
    load_json(text, limits)


def _check_generate(text: bytes, is_text: bool, limits: RequestLimits) -> None:
    body = codec.load_object(text, limits)
    places = (body, body.get("parameters")) if is_text else ()
    if any(type(place) is dict and place.get("stream") in (True, [True]) for place in places):
        raise invalid(NOT_STREAMED)
