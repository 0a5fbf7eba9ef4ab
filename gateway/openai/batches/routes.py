"""Hands the requests under /v1/files and /v1/batches to their routes, and has those of batches."""

import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qsl

import orjson

from ....runtime.jobs.batches import batches_of, cancel_batch, keep_for_readers, new_id, require_document
from ....runtime.jobs.calls import as_store_away
from ....runtime.jobs.queue import TASK, JobLane, lane_lengths
from ....runtime.jobs.service import Jobs
from ....runtime.jobs.streams import RETRY_AFTER_SECONDS
from ....schemas.batches import (
    BATCH,
    BATCH_KEY,
    CREATION_SECONDS,
    ENDPOINTS,
    FILE,
    GRACE_SECONDS,
    BatchKey,
    BatchRecord,
)
from ....schemas.errors import Code, InferenceError, QuotaExceeded, invalid, quoted
from ....schemas.jobs import Document, decode, encode
from ....schemas.wire.messages import Body
from ...budget import Claim
from ...core import Core
from ...grants import Grant, Right
from ...http.bodies import read_body
from ...http.codec import JSON_TYPE, TIMEOUT_HEADER, Response, load_object
from ...http.large_json import read_json
from ...http.origins import refuse_other_sites
from ...http.server.request import HttpRequest
from ...jobs.submission import WEBHOOK_HEADER, check_options, kept_headers
from ..errors import failure
from . import files
from .fields import kept_seconds, page_of, query_of

USUALLY_LISTED, MOST_LISTED, MOST_OPEN, MOST_KEPT = 20, 100, 256, 10_000
MOST_PAIRS, LONGEST_KEY, LONGEST_VALUE = 16, 64, 512
WINDOW = "([1-9][0-9]{0,5})([hms])"
# These are about the request that makes a batch. Its lines get only the headers that are forwarded to models.
_OF_THE_CALL = ("content-type", TIMEOUT_HEADER, "traceparent", "tracestate")
_FIELDS = ("input_file_id", "endpoint", "completion_window", "metadata", "output_expires_after")


async def _create(core: Core, http_request: HttpRequest, grant: Grant, _: str) -> Body:
    claim = Claim("(batches)", grant.tenant)
    try:
        body = await read_json(load_object, await read_body(core, http_request, claim), core.settings.limits)
    finally:
        core.budget.release(claim)
    if unknown := [name for name, value in body.items() if name not in _FIELDS and value is not None]:
        raise invalid(f"{quoted(unknown[0])} is not supported")
    if (endpoint := body.get("endpoint")) not in ENDPOINTS:
        raise invalid(f"'endpoint' must be one of {', '.join(ENDPOINTS)}, not {quoted(endpoint)}")
    if type(file_id := body.get("input_file_id")) is not str:
        raise invalid(f"'input_file_id' must be a file's id, not {quoted(file_id)}")
    jobs, now, window = core.jobs, time.time(), body.get("completion_window")
    expires_at = now + _seconds_in(window, jobs.limits.job_timeout)
    kept = kept_seconds(body.get("output_expires_after"), "output_expires_after") or jobs.limits.job_retention
    batch = BatchRecord(new_id("batch_"), endpoint, file_id, str(window), now, expires_at, kept, _metadata_in(body))
    batch.allowed_models, batch.max_priority = grant.models, grant.max_priority
    head = http_request.head
    batch.headers = [(name, value) for name, value in kept_headers(core, head) if name.lower() not in _OF_THE_CALL]
    key, webhook = head.headers.get("idempotency-key"), head.headers.get(WEBHOOK_HEADER)
    check_options(core, key, webhook)
    batch.webhook = webhook or ""
    # A batch counts once against its key's limits, as a job does when it is submitted.
    if grant.has_quota:
        core.quotas.take(grant)
        core.quotas.release(grant)
    if key:
        asked = [body, batch.webhook, grant.models and sorted(grant.models)]
        batch.id = await _id_for_key(jobs, grant.tenant, key, orjson.dumps(asked, option=orjson.OPT_SORT_KEYS), batch)
        if earlier := await jobs.documents.get(grant.tenant, BATCH, batch.id):
            return decode(earlier.data, BatchRecord).describe()
    await require_document(jobs, grant.tenant, FILE, file_id, grant.models)
    await _store(jobs, grant.tenant, batch)
    return batch.describe()


async def _id_for_key(jobs: Jobs, tenant: str, key: str, asked: bytes, batch: BatchRecord) -> str:
    """The id of the batch that an Idempotency-Key belongs to: this one's, unless another has been or is being made."""
    name, digest = hashlib.sha256(key.encode(errors="replace")).hexdigest(), hashlib.sha256(asked).digest()
    kept_until = batch.expires_at + max(jobs.limits.job_retention, batch.output_seconds)
    while True:
        if stored := await jobs.documents.get(tenant, BATCH_KEY, name):
            earlier = decode(stored.data, BatchKey)
            is_made = await jobs.documents.get(tenant, BATCH, earlier.batch_id)
            if is_made and earlier.digest != digest:
                raise invalid(f"the Idempotency-Key {quoted(key)} belongs to a batch that has another request")
            if is_made or (earlier.digest == digest and time.time() < earlier.created_at + CREATION_SECONDS):
                return earlier.batch_id
        else:
            await jobs.documents.require_fewer(tenant, BATCH_KEY, 2 * MOST_KEPT)
        own = encode(BatchKey(batch.id, digest, batch.created_at))
        if await jobs.documents.put(
            tenant, Document(BATCH_KEY, name, own, kept_until, stored.revision if stored else 0)
        ):
            return batch.id


async def _store(jobs: Jobs, tenant: str, batch: BatchRecord) -> None:
    await jobs.documents.require_fewer(tenant, BATCH, MOST_KEPT)
    with as_store_away():
        open_batches = await lane_lengths(jobs.bus, JobLane(TASK, BATCH, tenant).key)
    if sum(open_batches.values()) >= MOST_OPEN:
        raise QuotaExceeded(f"this tenant has {MOST_OPEN} batches that have not ended", RETRY_AFTER_SECONDS)
    if batch.webhook:
        await jobs.queue.require_place(tenant, jobs.limits.max_waiting_jobs)
    document = Document(BATCH, batch.id, encode(batch), batch.expires_at + 2 * GRACE_SECONDS)
    await jobs.stream_of(tenant).require_room(len(document.data))
    # In this order, a batch that exists is sure to be run.
    await jobs.queue.add_task(BATCH, tenant, batch.id.encode())
    await jobs.documents.put(tenant, document, is_result=True)
    await keep_for_readers(jobs, tenant, batch.input_file_id)


def _seconds_in(window: Any, most: float) -> int:
    if not (match := type(window) is str and re.fullmatch(WINDOW, window)):
        raise invalid(f"'completion_window' must be a time such as '24h', '30m' or '90s', not {quoted(window)}")
    if (seconds := int(match[1]) * {"h": 3600, "m": 60, "s": 1}[match[2]]) > most:
        raise invalid(f"'completion_window' can be at most '{most:.0f}s' (--job-timeout), not {quoted(window)}")
    return seconds


def _metadata_in(body: Body) -> dict[str, str] | None:
    if (pairs := body.get("metadata")) is None:
        return None
    is_small = type(pairs) is dict and len(pairs) <= MOST_PAIRS and all(len(key) <= LONGEST_KEY for key in pairs)
    if not (is_small and all(type(value) is str and len(value) <= LONGEST_VALUE for value in pairs.values())):
        sizes = f"{MOST_PAIRS} keys of up to {LONGEST_KEY} characters to strings of up to {LONGEST_VALUE}"
        raise invalid(f"'metadata' must map at most {sizes}")
    return pairs


async def _list(core: Core, http_request: HttpRequest, grant: Grant, _: str) -> Body:
    batches = [batch.describe() for batch in await batches_of(core.jobs, grant.tenant, grant.models)]
    return page_of(batches, query_of(http_request), USUALLY_LISTED, MOST_LISTED)


async def _retrieve(core: Core, _: HttpRequest, grant: Grant, batch_id: str) -> Body:
    document = await require_document(core.jobs, grant.tenant, BATCH, batch_id, grant.models)
    return decode(document.data, BatchRecord).describe()


async def _cancel(core: Core, http_request: HttpRequest, grant: Grant, batch_id: str) -> Body:
    tenant = dict(parse_qsl(http_request.head.query, keep_blank_values=True)).get("tenant", grant.tenant)
    if tenant != grant.tenant and grant.right < Right.MANAGE:
        raise InferenceError(Code.PERMISSION_DENIED, "another tenant's batches need the right 'manage'")
    await require_document(core.jobs, tenant, BATCH, batch_id, grant.models)
    return (await cancel_batch(core.jobs, tenant, batch_id)).describe()


# Each is given the id in its path, and returns None once it has streamed its response.
ROUTES: dict[str, dict[str, Callable[[Core, HttpRequest, Grant, str], Awaitable[Body | None]]]] = {
    "/v1/files": {"GET": files.list_all, "POST": files.create},
    "/v1/files/{}": {"GET": files.retrieve, "DELETE": files.delete},
    "/v1/files/{}/content": {"GET": files.send_content},
    "/v1/batches": {"GET": _list, "POST": _create},
    "/v1/batches/{}": {"GET": _retrieve},
    "/v1/batches/{}/cancel": {"POST": _cancel},
}


async def answer_batches(core: Core, path: str, http_request: HttpRequest, grant: Grant) -> Response | None:
    head, parts = http_request.head, path.split("/")
    name, parts[3:4] = "".join(parts[3:4]), ["{}"] * (len(parts) > 3)
    if (methods := ROUTES.get("/".join(parts))) is None:
        return failure(404, f"Not Found: {quoted(head.path)}")
    if head.method not in methods:
        return failure(405, "Method Not Allowed", headers=[JSON_TYPE, ("allow", ", ".join(methods))])
    if head.method != "GET":
        refuse_other_sites(head.headers)
    core.require_broker()
    try:
        answer = await methods[head.method](core, http_request, grant, name)
    except files.FileTooLarge as error:
        return failure(413, str(error))
    except InferenceError as error:
        if error.code is not Code.NOT_FOUND:
            raise
        return failure(404, error.message, "not_found")
    return None if answer is None else (200, [JSON_TYPE], orjson.dumps(answer))
