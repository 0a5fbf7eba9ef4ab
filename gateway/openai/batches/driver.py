"""Takes a batch through its stages, as a task that any gateway goes on with when another dies.

1. The input is checked, and a plan is stored that says of each line whether it runs. Nothing decides that again.
2. Each line that runs becomes a job, under its number as a key. So submitting it again makes no second job.
3. When all have ended, the plan is read once more to write the files. Then the plan and the jobs are removed.

Each stage may be done twice, even by two gateways at once.
"""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator

import msgspec

from ....runtime.jobs.batches import change_batch, keep_for_readers, new_id, require_document
from ....runtime.jobs.blobs import BlobGone, BlobWriter
from ....schemas.batches import (
    BATCH,
    CREATION_SECONDS,
    FILE,
    GRACE_SECONDS,
    BatchPlan,
    BatchProblem,
    BatchRecord,
    BatchStatus,
    FileRecord,
)
from ....schemas.errors import Code, InferenceError, QuotaExceeded, unknown_model
from ....schemas.jobs import GROUP, Document, JobRequest, JobStatus, Task, decode, encode
from ...budget import Claim
from ...core import Core
from ...grants import Grant, Right
from .lines import LONGEST_LINE, MOST_REQUESTS, LineChecker, PlannedLine, body_in, lines_in
from .results import ResultWriter
from .room import BYTES_A_JOB, NO_ROOM, TOO_LARGE, can_never_fit, drop_last_results

_LINES_AT_ONCE, _BYTES_AT_ONCE = 128, 2 << 20
_SHORTEST_PAUSE, _LONGEST_PAUSE, _NO_ROOM_PAUSE = 0.1, 3.0, 30.0
# How many of a tenant's batches go through one stage at a time. Each takes its part of every turn of the event loop.
_BATCHES_A_STAGE = 2
_places = weakref.WeakValueDictionary[tuple[str, str], asyncio.Semaphore]()


class _Unusable(Exception):
    """The input file as a whole cannot be run. The arguments are a code and a message."""


async def drive_batch(core: Core, task: Task) -> float | None:
    """Does what can be done for a batch now. Returns the seconds until the next look, or None once it has ended."""
    age = time.time() - task.created_at
    pause = min(max(age / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)
    documents, tenant, batch_id = core.jobs.documents, task.tenant, task.data.decode()
    if document := await documents.get(tenant, BATCH, batch_id):
        if not (batch := decode(document.data, BatchRecord)).status.has_ended:
            batch = await _Driver(core, tenant, batch).advance()
        if not batch.status.has_ended:
            return _NO_ROOM_PAUSE if batch.problem else pause
        await keep_for_readers(core.jobs, tenant, batch.input_file_id)
        if batch.webhook:
            await core.jobs.queue.add_webhook(tenant, batch.webhook, BATCH, batch.describe())
    elif age < CREATION_SECONDS:
        return pause
    if plan := await documents.get(tenant, GROUP, batch_id):
        await documents.delete(tenant, plan)
    return None


class _Driver:
    def __init__(self, core: Core, tenant: str, batch: BatchRecord) -> None:
        self._core, self._jobs, self._tenant, self._batch = core, core.jobs, tenant, batch

    async def advance(self) -> BatchRecord:
        if not self._batch.total:
            async with self._place_in("validate"):
                await self._validate()
        if self._is_running and self._batch.reads_input:
            async with self._place_in("submit"):
                await self._submit()
        if self._is_running:
            await self._save_progress()
        if not (self._is_running or self._batch.status.has_ended):
            async with self._place_in("finalize"):
                await self._finalize()
        return self._batch

    @contextlib.asynccontextmanager
    async def _place_in(self, stage: str) -> AsyncIterator[None]:
        async with _places.setdefault((self._tenant, stage), asyncio.Semaphore(_BATCHES_A_STAGE)):
            # It may have been cancelled meanwhile.
            await self._change(lambda _: None)
            yield

    @property
    def _is_running(self) -> bool:
        return self._batch.status is BatchStatus.IN_PROGRESS and time.time() < self._batch.expires_at

    async def _change(self, change: Callable[[BatchRecord], None]) -> None:
        self._batch = await change_batch(self._jobs, self._tenant, self._batch.id, change)

    async def _plan(self) -> Document:
        return await require_document(self._jobs, self._tenant, GROUP, self._batch.id)

    async def _planned_lines(self, plan: Document) -> AsyncIterator[PlannedLine]:
        assert plan.blob
        async for _, line in lines_in(self._jobs.blobs.read(self._tenant, plan.blob)):
            yield msgspec.json.decode(line, type=PlannedLine)

    @contextlib.asynccontextmanager
    async def _input_lines(self) -> AsyncIterator[AsyncIterator[tuple[int, bytes]]]:
        """The input's lines, with the memory that reading them takes. Raises NOT_FOUND where the file has gone."""
        file = await self._jobs.documents.get(self._tenant, FILE, self._batch.input_file_id)
        if not (file and file.blob):
            raise BlobGone
        self._core.budget.grow(claim := Claim("(batches)", self._tenant), min(file.blob.size, LONGEST_LINE))
        try:
            yield lines_in(self._jobs.blobs.read(self._tenant, file.blob))
        finally:
            self._core.budget.release(claim)

    async def _validate(self) -> None:
        if not await self._jobs.documents.get(self._tenant, GROUP, self._batch.id):
            writer = self._jobs.documents.writer(self._tenant, GROUP, self._batch.id)
            try:
                with _as_unusable():
                    data = encode(await self._write_plan(writer))
                    kept_until = self._batch.expires_at + 2 * GRACE_SECONDS
                    await self._put(writer, Document(GROUP, self._batch.id, data, kept_until))
            except _Unusable as error:
                await writer.discard()
                problem = BatchProblem(*error.args)
                # Another gateway may have found it usable, and begun.
                await self._change(lambda batch: None if batch.total else batch.fail(problem))
                return
        plan = decode((await self._plan()).data, BatchPlan)

        def begin(batch: BatchRecord) -> None:
            batch.total, batch.model, batch.refused = plan.total, plan.model, max(batch.refused, plan.refused)
            batch.request_bytes = plan.request_bytes
            if batch.status is BatchStatus.VALIDATING:
                batch.status = BatchStatus.IN_PROGRESS

        await self._change(begin)

    async def _put(self, writer: BlobWriter, document: Document) -> None:
        """Stores a document with what has been written, unless an earlier try has stored it."""
        document.blob = await writer.close()
        if not await self._jobs.documents.put(self._tenant, document, is_result=True):
            await writer.discard()

    async def _write_plan(self, writer: BlobWriter) -> BatchPlan:
        grant, specs = Grant(Right.INFER, "", models=self._batch.allowed_models), self._core.view.require_specs()

        def require_model(model: str) -> None:
            grant.require_model(model)
            if model not in specs:
                raise unknown_model(model)

        longest = min(LONGEST_LINE, self._jobs.limits.max_job_bytes, self._core.settings.max_request_bytes)
        checker, plan = LineChecker(self._batch.endpoint, longest, require_model), BatchPlan(0, 0, None)
        models = set[str]()
        async with self._input_lines() as lines:
            async for number, line in lines:
                if plan.total == MOST_REQUESTS:
                    raise _Unusable("too_many_requests", f"the file has more than {MOST_REQUESTS} lines")
                planned = checker.check(number, line)
                plan.total, plan.refused = plan.total + 1, plan.refused + bool(planned.code)
                if not planned.code:
                    models.add(planned.model)
                    plan.request_bytes += len(line) + BYTES_A_JOB
                await writer.write(msgspec.json.encode(planned) + b"\n")
        if not plan.total:
            raise _Unusable("empty_file", "the file has no requests")
        await self._jobs.stream_of(self._tenant).require_room(plan.request_bytes)
        plan.model = models.pop() if len(models) == 1 else None
        return plan

    async def _submit(self) -> None:
        """Submits the lines that have not been, for as long as the batch runs and its tenant may have more waiting."""
        if not self._is_running:
            return
        refusal, refused = None, self._batch.refused
        try:
            with _as_unusable():
                async with self._input_lines() as lines:
                    async for requests in self._requests_in(lines):
                        if not (await self._submit_some(requests) and self._is_running):
                            return
        except _Unusable as error:
            members = [len(jobs) async for jobs in self._jobs.groups.members(self._tenant, self._batch.id)]
            refusal, refused = BatchProblem(*error.args), self._batch.total - sum(members)

        def close_input(batch: BatchRecord) -> None:
            if batch.reads_input:
                batch.reads_input, batch.refusal, batch.refused = False, refusal, refused

        await self._change(close_input)

    async def _requests_in(self, lines: AsyncIterator[tuple[int, bytes]]) -> AsyncIterator[dict[int, JobRequest]]:
        """The requests that are still to be submitted, a few at a time, by their lines' numbers."""
        batch, plan = self._batch, self._planned_lines(await self._plan())
        requests, size = dict[int, JobRequest](), 0
        async for number, line in lines:
            if not (planned := await anext(plan)).code and number > batch.last_line:
                body, size = body_in(line), size + len(line)
                requests[number] = JobRequest(
                    planned.model, batch.endpoint, batch.headers, body, batch.max_priority, planned.rows
                )
            if len(requests) == _LINES_AT_ONCE or size >= _BYTES_AT_ONCE:
                yield requests
                requests, size = {}, 0
        if requests:
            yield requests

    async def _submit_some(self, requests: dict[int, JobRequest]) -> bool:
        """Returns False if some must wait until the tenant has fewer jobs waiting."""
        tenant, batch = self._tenant, self._batch
        calls = [self._jobs.submit(tenant, one, str(n), batch.id, batch.expires_at) for n, one in requests.items()]
        for request, outcome in zip(
            requests.values(), await asyncio.gather(*calls, return_exceptions=True), strict=True
        ):
            if isinstance(outcome, QuotaExceeded):
                # Waiting would not free any storage, since results stay until the batch ends.
                await self._jobs.stream_of(tenant).require_room(len(request.body) + _BYTES_AT_ONCE // 64)
                return False
            if isinstance(outcome, BaseException):
                raise outcome
        await self._save_progress(max(requests))
        return True

    async def _save_progress(self, last_line: int = 0) -> None:
        ended, result_bytes = await self._jobs.groups.ended(self._tenant, self._batch.id)

        def count(batch: BatchRecord) -> None:
            batch.last_line, batch.completed = max(batch.last_line, last_line), ended[JobStatus.SUCCEEDED]
            batch.failed = batch.refused + ended.total() - batch.completed
            is_done = not batch.reads_input and batch.completed + batch.failed >= batch.total
            is_full = can_never_fit(self._jobs, self._tenant, batch, ended.total(), result_bytes)
            if (is_done or is_full) and batch.status is BatchStatus.IN_PROGRESS:
                batch.status, batch.refusal = BatchStatus.FINALIZING, batch.refusal if is_done else TOO_LARGE

        await self._change(count)

    async def _finalize(self) -> None:
        def name_files(batch: BatchRecord) -> None:
            batch.file_ids, batch.reads_input = batch.file_ids or (new_id("file-"), new_id("file-")), False
            if batch.status is BatchStatus.IN_PROGRESS:
                batch.status = BatchStatus.FINALIZING

        await self._change(name_files)
        if self._batch.completed + self._batch.failed < self._batch.total:
            await self._jobs.groups.cancel(self._tenant, self._batch.id)
        results = ResultWriter(self._jobs, self._tenant, self._batch)
        try:
            await results.write(self._planned_lines(await self._plan()))
            await self._publish(results)
        except QuotaExceeded as error:
            await asyncio.gather(*(file.discard() for file in results.files))
            if not await self._make_room(sum(file.size for file in results.files)):
                problem = BatchProblem(NO_ROOM, f"its output cannot be stored: {error.message}")
                await self._change(lambda batch: setattr(batch, "problem", problem))
                if time.time() > self._batch.expires_at + GRACE_SECONDS:
                    await self._change(lambda batch: batch.fail(problem))

    async def _make_room(self, room: int) -> bool:
        """Returns False where the batch is to wait for its tenant to delete something instead."""
        jobs, tenant, batch = self._jobs, self._tenant, self._batch
        ended, result_bytes = await jobs.groups.ended(tenant, batch.id)
        if batch.refusal != TOO_LARGE and not can_never_fit(jobs, tenant, batch, ended.total(), result_bytes):
            return False
        await self._change(lambda batch: setattr(batch, "refusal", TOO_LARGE))
        return bool(await drop_last_results(jobs, tenant, batch.id, room))

    async def _publish(self, results: ResultWriter) -> None:
        # If another gateway has ended the batch meanwhile, jobs may have been removed while they were read here.
        await self._change(lambda _: None)
        batch, now = self._batch, time.time()
        kept_until = now + batch.output_seconds
        for writer, file_id, what in zip(results.files, batch.file_ids or (), ("output", "error"), strict=True):
            if writer.size and not batch.status.has_ended:
                name = f"{batch.id}_{what}.jsonl"
                file = encode(FileRecord(name, "batch_output", int(now), kept_until, batch.possible_models))
                await self._put(writer, Document(FILE, file_id, file, kept_until))
            else:
                await writer.discard()

        def end(batch: BatchRecord) -> None:
            batch.completed, batch.failed, batch.tokens = results.completed, results.failed, results.tokens
            batch.problem, status = None, BatchStatus.EXPIRED if results.has_expired else BatchStatus.COMPLETED
            batch.status = BatchStatus.CANCELLED if batch.status is BatchStatus.CANCELLING else status

        await self._change(end)


@contextlib.contextmanager
def _as_unusable() -> Iterator[None]:
    """Names the failures of reading and submitting that trying again would not mend."""
    try:
        yield
    except UnicodeDecodeError:
        raise _Unusable("invalid_encoding", "the file begins as UTF-16, and is not; save it as UTF-8") from None
    except QuotaExceeded as error:
        raise _Unusable(NO_ROOM, error.message) from None
    except InferenceError as error:
        if error.code is Code.NOT_FOUND:
            raise _Unusable("file_not_found", "the input file was deleted before it was read") from None
        if error.code is Code.INVALID_ARGUMENT:
            raise _Unusable("invalid_request", error.message) from None
        raise
