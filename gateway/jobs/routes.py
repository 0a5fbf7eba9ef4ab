"""The routes under /v2/jobs, and the one that gives a tenant its secret for webhooks."""

import asyncio
import contextlib
import re
from urllib.parse import parse_qsl

import orjson

from ...runtime.jobs.store import unknown_job
from ...schemas.errors import Code, InferenceError, invalid, quoted
from ...schemas.jobs import Job, JobStatus
from ...schemas.wire.messages import Body
from ..budget import BYTES_EACH, Claim
from ..core import Core
from ..grants import Grant, Right
from ..http import compression
from ..http.codec import JSON_TYPE, Response, error_response
from ..http.origins import refuse_other_sites
from ..http.prefer import preferences_in
from ..http.routes import Route, find_route
from ..http.server.request import HttpRequest

LONGEST_WAIT_SECONDS = 600
USUAL_PAGE, LONGEST_PAGE = 100, 1000
# A page with a filter ends here, however short it is.
_MOST_READ = 5000
_OF_LIST = ("limit", "after", "model", "status")


class JobRoutes:
    def __init__(self, core: Core) -> None:
        self._core, self._jobs = core, core.jobs
        self._waits: set[asyncio.Event] = set()

    def end_waits(self) -> None:
        for wait in self._waits:
            wait.set()

    async def answer(self, route: Route, http_request: HttpRequest, grant: Grant) -> Response:
        head = http_request.head
        query = _parse_query(head.query, ("tenant",) if route.name else ("tenant", *_OF_LIST))
        if (tenant := query.get("tenant", grant.tenant)) != grant.tenant and grant.right < Right.MANAGE:
            raise InferenceError(Code.PERMISSION_DENIED, "another tenant's jobs need the right 'manage'")
        if route.verb == "secret":
            secret = {"secret": self._core.webhooks.secret_of(tenant)}
            return 200, [JSON_TYPE, ("cache-control", "no-store")], orjson.dumps(secret)
        if head.method in ("POST", "DELETE"):
            refuse_other_sites(head.headers)
        self._core.require_broker()
        claim = Claim("(jobs)", grant.tenant)
        try:
            self._core.budget.grow(claim, BYTES_EACH // 8)
            if not route.name:
                return 200, [JSON_TYPE], orjson.dumps(await self.page(tenant, grant, query))
            job = await self.find(tenant, grant, route.name)
            if head.method == "DELETE":
                await self._jobs.delete(job)
                return 204, [], b""
            if route.verb == "cancel":
                await self._jobs.cancel(job)
            elif not job.status.has_ended and (seconds := preferences_in(head.headers).wait):
                http_request.when_left((give_up := asyncio.Event()).set)
                job = await self.wait(job, min(seconds, LONGEST_WAIT_SECONDS), give_up)
            if route.verb == "result" and job.status.has_ended:
                status, headers, content = await self._result(job, head.headers.get("accept-encoding", ""), claim)
                return status, [*headers, ("inferfleet-job-status", job.status)], content
            return 202 if route.verb == "result" else 200, [JSON_TYPE], orjson.dumps(job.describe())
        finally:
            self._core.budget.release(claim)

    async def find(self, tenant: str, grant: Grant, job_id: str) -> Job:
        if (job := await self._jobs.find(tenant, job_id)) and grant.allows(job.request.model):
            return await self._jobs.refresh(job)
        may_ask = self._core.keys.is_on and grant.right >= Right.MANAGE and tenant == grant.tenant
        raise unknown_job(job_id, ". Another tenant's needs ?tenant=NAME" if may_ask else "")

    async def wait(self, job: Job, seconds: float, give_up: asyncio.Event) -> Job:
        self._waits.add(give_up)
        try:
            return await self._jobs.wait(job, 0 if self._core.refusal else seconds, give_up)
        finally:
            self._waits.discard(give_up)

    async def _result(self, job: Job, accepted: str, claim: Claim) -> Response:
        if job.status is JobStatus.CANCELLED:
            return error_response(InferenceError(Code.CANCELLED, "the job was cancelled"))
        if job.status is JobStatus.EXPIRED:
            return error_response(InferenceError(Code.DEADLINE_EXCEEDED, job.state.error))
        self._core.budget.grow(claim, job.state.blob.size if job.state.blob else 0)
        status, headers, content = await self._jobs.result(job)
        # Only this route compresses.
        is_of_infer = (route := find_route(job.request.path)) and route.action == "infer"
        if is_of_infer and status == 200 and (encoding := compression.choose_encoding(accepted)):
            return status, [*headers, ("content-encoding", encoding)], await compression.compress(content, encoding)
        return status, headers, content

    async def page(self, tenant: str, grant: Grant, query: dict[str, str]) -> Body:
        limit, after = _number(query, "limit", USUAL_PAGE), _number(query, "after", 0)
        if not 1 <= limit <= LONGEST_PAGE:
            raise invalid(f"'limit' must be from 1 to {LONGEST_PAGE}, not {limit}")
        if (status := query.get("status")) not in (None, *JobStatus):
            raise invalid(f"'status' must be one of {', '.join(JobStatus)}, not {quoted(status)}")
        found, read = [], 0
        async with contextlib.aclosing(self._jobs.scan(tenant, after=after)) as parts:
            async for jobs in parts:
                for job in jobs:
                    model = job.request.model
                    is_wanted = (
                        grant.allows(model) and query.get("model", model) == model and status in (None, job.status)
                    )
                    if read == _MOST_READ or (is_wanted and len(found) == limit):
                        return {"jobs": found, "next": str(after)}
                    found += [job.describe()] * is_wanted
                    after, read = job.sequence, read + 1
        return {"jobs": found, "next": None}


def _parse_query(query: str, known: tuple[str, ...]) -> dict[str, str]:
    given = dict(parse_qsl(query, keep_blank_values=True))
    if unknown := [name for name in given if name not in known]:
        raise invalid(f"unknown query parameter {quoted(unknown[0])}; there are {', '.join(known)}")
    return given


def _number(query: dict[str, str], name: str, default: int) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text := query.get(name, str(default))):
        raise invalid(f"'{name}' must be a whole number, not {quoted(text)}")
    return int(text)
