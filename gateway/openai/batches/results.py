"""Writes a batch's output and error files, in which each line of its input stands once, in the input's order."""

import asyncio
from collections.abc import AsyncIterator

import msgspec
import orjson

from ....runtime.jobs.blobs import BlobWriter
from ....runtime.jobs.service import Jobs
from ....schemas.batches import FILE, BatchProblem, BatchRecord, BatchStatus, BatchTokens
from ....schemas.jobs import Job, JobStatus
from ....schemas.wire.messages import Body
from .lines import PlannedLine
from .room import TOO_LARGE

_READ_AT_ONCE = 64
_EXPIRED = BatchProblem("batch_expired", "the completion window ended before this request did")
_CANCELLED = BatchProblem("batch_cancelled", "the batch was cancelled before this request ended")


class _Details(msgspec.Struct):
    cached_tokens: int = 0


class _Usage(msgspec.Struct):
    """Has the names of /v1/responses, and those of the other routes."""

    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _Details | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Answer(msgspec.Struct):
    usage: _Usage | None = None


def _as_line(entry: Body) -> bytes:
    """Escapes the characters that JSON allows in a string, and that Python's `splitlines` takes for line ends."""
    line = orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)
    for character in "" if line.isascii() else "\x85\u2028\u2029":
        line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return line


class ResultWriter:
    def __init__(self, jobs: Jobs, tenant: str, batch: BatchRecord) -> None:
        self._jobs, self._tenant, self._batch = jobs, tenant, batch
        # Of the output, and of the errors.
        self.files: list[BlobWriter] = [
            jobs.documents.writer(tenant, FILE, name, True) for name in batch.file_ids or ()
        ]
        self.completed = self.failed = 0
        self.tokens = BatchTokens()
        self.has_expired = False

    async def write(self, plan: AsyncIterator[PlannedLine]) -> None:
        lines: list[PlannedLine] = []
        async for line in plan:
            lines.append(line)
            if len(lines) == _READ_AT_ONCE:
                await self._write_some(lines)
                lines = []
        await self._write_some(lines)

    async def _write_some(self, lines: list[PlannedLine]) -> None:
        for line, job in zip(lines, await asyncio.gather(*map(self._job_of, lines)), strict=True):
            is_good = job is not None and job.status is JobStatus.SUCCEEDED
            self.completed, self.failed = self.completed + is_good, self.failed + (not is_good)
            entry = {"id": f"{self._batch.id.replace('_', '_req_')}_{line.number}", "custom_id": line.custom_id}
            entry |= await self._outcome_of(line, job)
            await self.files[not is_good].write(_as_line(entry))
            await self.files[is_good].keep()

    async def _job_of(self, line: PlannedLine) -> Job | None:
        job = None if line.code else await self._jobs.find_by_key(self._tenant, str(line.number), self._batch.id)
        # A gateway that was taken for dead may have submitted it late.
        return job and (job if job.status.has_ended else await self._jobs.cancel(job))

    async def _outcome_of(self, line: PlannedLine, job: Job | None) -> Body:
        if job and job.state.code:
            status, _, body = await self._jobs.result(job)
            if job.status is JobStatus.SUCCEEDED:
                self._count(msgspec.json.decode(body, type=_Answer).usage or _Usage())
            response = {"status_code": status, "request_id": job.id, "body": orjson.Fragment(body)}
            return {"response": response, "error": None}
        problem = BatchProblem(line.code, line.message) if line.code else self._why_unanswered(job)
        self.has_expired |= problem is _EXPIRED
        return {"response": None, "error": {"code": problem.code, "message": problem.message, "line": line.number}}

    def _why_unanswered(self, job: Job | None) -> BatchProblem:
        if (refusal := self._batch.refusal) and (job is None or refusal == TOO_LARGE):
            return refusal
        return _CANCELLED if self._batch.status is BatchStatus.CANCELLING else _EXPIRED

    def _count(self, usage: _Usage) -> None:
        self.tokens.input += usage.input_tokens + usage.prompt_tokens
        self.tokens.output += usage.output_tokens + usage.completion_tokens
        self.tokens.cached += (usage.input_tokens_details or usage.prompt_tokens_details or _Details()).cached_tokens
