"""Stores jobs, and changes their states. Any gateway may die between two of its writes, so their order matters.

- A job's entry in the queue is written first, and its submission last. So a job that exists is also queued.
- A state is only ever replaced by one who has read it, and an end is never replaced. So a job ends once.
- The entry is removed last of all. So whatever follows an end is done again if it was cut short.
"""

import asyncio
import contextlib
import hashlib
import re
import secrets
import time
from collections.abc import AsyncGenerator, Callable

from msgspec.structs import replace

from ...schemas.errors import Code, InferenceError, QuotaExceeded, invalid, quoted
from ...schemas.jobs import (
    ID_DIGITS,
    NAME_DIGITS,
    Job,
    JobLimits,
    JobRequest,
    JobState,
    JobStatus,
    JobTooLarge,
    QueueEntry,
    Submission,
    decode,
    encode,
)
from ..nats.bus import BROKER_ERRORS, Bus
from ..nats.stream_setup import Storage
from ..process import wait_for_event
from ..tally import SharedTally
from .blobs import Blobs
from .calls import Calls, as_store_away
from .queue import JOB, JobLane, JobQueue
from .streams import TenantStream, as_token

# On a state, so that a group is counted without reading its results.
STATUS_HEADER, SIZE_HEADER = "Inferfleet-Status", "Inferfleet-Size"
# The questions that a runner answers.
HOLDS, STOP = b"holds", b"stop"
# A runner waits this long for the submission that belongs to an entry.
SUBMISSION_SECONDS = 15.0
_INLINE_BYTES, _HASHED_INLINE_BYTES = 16 << 10, 1 << 20
_ID = re.compile(f"[0-9a-f]{{{ID_DIGITS}}}")
# In case the notice of an end is lost.
_LOOK_AGAIN_SECONDS = 3.0
_ASK_SECONDS = 2.0


def unknown_job(job_id: str, hint: str = "") -> InferenceError:
    message = f"there is no job {quoted(job_id)}; it may have been deleted, or be too old{hint}"
    return InferenceError(Code.NOT_FOUND, message)


def lane_of(job: Job) -> JobLane:
    return JobLane(JOB, job.request.model, job.tenant, job.group)


def _name_for(tenant: str, group: str, key: str) -> str:
    return hashlib.sha256(encode([tenant, group, key])).hexdigest()[:NAME_DIGITS]


def _submission_key(group: str, job_id: str) -> str:
    return f"submission.{as_token(group)}.{job_id[:NAME_DIGITS]}"


def _state_key(job: Job) -> str:
    return f"state.{as_token(job.group)}.{job.id}"


class JobStore:
    def __init__(
        self, bus: Bus, storage: Callable[[], Storage], limits: JobLimits, tally: SharedTally | None = None
    ) -> None:
        """With a `tally`, its limits are shared with the gateway's other processes."""
        self.bus, self.limits = bus, limits
        self._storage, self._calls = storage, Calls(bus)
        self._streams: dict[str, TenantStream] = {}
        self.queue = JobQueue(bus, self._calls, storage, tally)
        self.blobs = Blobs(self.stream_of, self.queue.announce)

    def stream_of(self, tenant: str) -> TenantStream:
        if (stream := self._streams.get(tenant)) is None:
            limit = self.limits.max_job_storage
            stream = self._streams[tenant] = TenantStream(self.queue, self._storage, tenant, limit)
        return stream

    async def submit(
        self, tenant: str, request: JobRequest, key: str = "", group: str = "", expires_at: float = 0.0
    ) -> Job:
        """Stores a job, and returns it. For a `key` that a stored job has, it returns that one."""
        if len(request.body) > self.limits.max_job_bytes:
            raise JobTooLarge(self.limits.max_job_bytes)
        job_id, digest = secrets.token_hex(ID_DIGITS // 2), b""
        if key:
            job_id = _name_for(tenant, group, key) + job_id[NAME_DIGITS:]
            is_small = len(request.body) < _HASHED_INLINE_BYTES
            digest = request.digest() if is_small else await asyncio.to_thread(request.digest)
        while not (key and (job := await self._named(tenant, group, job_id))):
            now = round(time.time(), 6)
            submission = Submission(job_id, request, now, expires_at or now + self.limits.job_timeout, digest=digest)
            if await self._add(job := Job(tenant, group, submission, 0)):
                return job
        if job.submission.digest != digest:
            raise invalid(f"the Idempotency-Key {quoted(key)} belongs to the job {job.id}, which has another request")
        await self.refresh(job)
        # Its first submitter may have died, and the runners given up on it, before the submission was stored.
        if not job.status.has_ended and not (await self._calls.get(self.queue.name, seq=job.submission.entry))[0]:
            await self.queue.add(lane_of(job), QueueEntry(job.id))
        self.queue.announce(lane_of(job))
        return job

    async def _add(self, job: Job) -> bool:
        """Writes a new job. False if another of its name came first."""
        stream, submission, lane = self.stream_of(job.tenant), job.submission, lane_of(job)
        key = _submission_key(job.group, job.id)
        if len(job.request.body) > _INLINE_BYTES:
            submission.blob = await self.blobs.write(job.tenant, key, job.request.body)
            submission.request = replace(job.request, body=b"")
        if (size := len(encode(submission)) + _INLINE_BYTES // 16) > self.bus.max_payload:
            raise invalid(f"apart from its body, a job must fit in {self.bus.max_payload} bytes")
        started = time.monotonic()
        try:
            submission.entry = await self.queue.add_job(lane, job.id, self.limits.max_waiting_jobs)
            await stream.require_room(size)
        except QuotaExceeded:
            await self._remove_parts(job)
            raise
        try:
            job.sequence = await stream.replace(key, 0, submission)
        finally:
            self.queue.announce(lane)
        if not job.sequence:
            await self._remove_parts(job)
        elif time.monotonic() - started > SUBMISSION_SECONDS / 2:
            await self.queue.add(lane, QueueEntry(job.id))
        return bool(job.sequence)

    async def _remove_parts(self, job: Job) -> None:
        await self.blobs.delete(job.tenant, job.submission.blob)
        if job.submission.entry:
            await self.queue.delete(job.submission.entry)

    async def _named(self, tenant: str, group: str, job_id: str) -> Job | None:
        sequence, submission = await self.stream_of(tenant).read(_submission_key(group, job_id), Submission)
        return submission and Job(tenant, group, submission, sequence)

    async def find(self, tenant: str, job_id: str, group: str = "") -> Job | None:
        """Reads a job without its state."""
        job = await self._named(tenant, group, job_id) if _ID.fullmatch(job_id) else None
        return job if job and job.id == job_id else None

    async def find_by_key(self, tenant: str, key: str, group: str = "") -> Job | None:
        job = await self._named(tenant, group, _name_for(tenant, group, key))
        return job and await self.refresh(job)

    async def get(self, tenant: str, job_id: str, group: str = "") -> Job:
        if (job := await self.find(tenant, job_id, group)) is None:
            raise unknown_job(job_id)
        return await self.refresh(job)

    async def read_state(self, job: Job) -> None:
        job.revision, state = await self.stream_of(job.tenant).read(_state_key(job), JobState)
        job.state = state or JobState()

    async def refresh(self, job: Job) -> Job:
        """Reads a job's state, and ends the job if its time is over."""
        await self.read_state(job)
        if not job.status.has_ended and time.time() > job.submission.expires_at:
            await self.expire(job)
        return await self.as_shown(job)

    async def as_shown(self, job: Job) -> Job:
        """Has a job whose runner has died read as queued. Nobody stores that for as long as its model is away."""
        if job.status is JobStatus.RUNNING and not await self.ask_runner(job, HOLDS):
            revision = job.revision
            await self.read_state(job)
            if job.revision == revision:
                job.state.status = JobStatus.QUEUED
        return job

    async def scan(self, tenant: str, group: str = "", after: int = 0) -> AsyncGenerator[list[Job], None]:
        """The jobs whose `sequence` is above `after`, oldest first."""
        async with contextlib.aclosing(
            self.stream_of(tenant).scan(f"submission.{as_token(group)}.*", after + 1)
        ) as parts:
            async for part in parts:
                jobs = [Job(tenant, group, decode(stored.data, Submission), stored.sequence) for stored in part]
                yield await asyncio.gather(*map(self.refresh, jobs))

    async def wait(self, job: Job, seconds: float, give_up: asyncio.Event | None = None) -> Job:
        """Waits until a job has ended, but no longer than this, or than until `give_up` is set."""
        deadline, rung, has_ended = time.monotonic() + seconds, give_up or asyncio.Event(), False

        def hear(_: object) -> None:
            nonlocal has_ended
            has_ended = True
            rung.set()

        with as_store_away():
            subscription = await self.bus.subscribe(self.bus.names.internal("job-ended", job.id), hear)
        try:
            while not (job := await self.get(job.tenant, job.id, job.group)).status.has_ended:
                if (left := deadline - time.monotonic()) <= 0 or (rung.is_set() and not has_ended):
                    break
                await wait_for_event(rung, min(left, _LOOK_AGAIN_SECONDS))
            return job
        finally:
            await self.bus.unsubscribe(subscription)

    async def body(self, job: Job) -> bytes:
        blob = job.submission.blob
        return await self.blobs.read_whole(job.tenant, blob) if blob else job.request.body

    async def result(self, job: Job) -> tuple[int, list[tuple[str, str]], bytes]:
        """The response of a job that has succeeded or failed."""
        state = job.state
        return (
            state.code,
            state.headers,
            await self.blobs.read_whole(job.tenant, state.blob) if state.blob else state.body,
        )

    async def change(self, job: Job, state: JobState) -> bool:
        """Replaces the state that `job` has, unless that is an end. If another is stored by now, it reads that."""
        if job.status.has_ended:
            return False
        headers = {STATUS_HEADER: state.status.value, SIZE_HEADER: str(state.size)}
        if revision := await self.stream_of(job.tenant).replace(_state_key(job), job.revision, state, **headers):
            job.revision, job.state = revision, state
        else:
            await self.read_state(job)
        return bool(revision)

    async def end(self, job: Job, state: JobState) -> bool:
        """Gives a job this end, unless it has one. Raises QuotaExceeded while there is no room for a result."""
        if len(state.body) > _INLINE_BYTES:
            blob = await self.blobs.write(job.tenant, _state_key(job), state.body, is_result=True)
            state = replace(state, body=b"", blob=blob)
        elif state.body:
            await self.stream_of(job.tenant).require_room(len(state.body), is_result=True)
        while not job.status.has_ended:
            state.started_at, state.finished_at = job.state.started_at, round(time.time(), 6)
            state.runner = job.state.runner
            if await self.change(job, state):
                self.bus.send(self.bus.names.internal("job-ended", job.id))
                return True
            if not job.revision:
                # It has been deleted.
                break
        await self.blobs.delete(job.tenant, state.blob)
        return False

    async def follow_up(self, job: Job) -> None:
        """Does what follows a job's end, after which its entry can go."""
        if job.request.webhook:
            await self.queue.add_webhook(job.tenant, job.request.webhook, JOB, job.describe())
        await self.blobs.delete(job.tenant, job.submission.blob)

    async def cancel(self, job: Job) -> Job:
        return await self._stop(job, JobState(JobStatus.CANCELLED))

    async def expire(self, job: Job) -> Job:
        return await self._stop(job, job.expiry())

    async def _stop(self, job: Job, end: JobState) -> Job:
        if await self.end(job, end):
            if job.state.runner:
                # It answers once it has told the model.
                await self.ask_runner(job, STOP)
            await self.follow_up(job)
            await self.queue.delete(job.submission.entry)
        return job

    async def ask_runner(self, job: Job, question: bytes) -> bool | None:
        """Whether the gateway that has claimed a job is running it. None if it does not answer."""
        subject = self.bus.names.internal("job-runner", job.state.runner)
        with contextlib.suppress(*BROKER_ERRORS):
            return bool((await self.bus.request(subject, b"%b %b" % (question, job.id.encode()), _ASK_SECONDS)).data)
        return None

    async def delete(self, job: Job) -> None:
        """Removes a job, after cancelling it if it has not ended.

        The state of one that has just been cancelled is kept, since nothing else stops a runner that has read the job.
        """
        await self.cancel(job)
        await self.delete_submission(job)
        is_recent = time.time() - (job.state.finished_at or 0) < SUBMISSION_SECONDS
        if job.revision and not (is_recent and job.status is JobStatus.CANCELLED):
            await self.stream_of(job.tenant).delete(job.revision)

    async def delete_submission(self, job: Job) -> None:
        """Removes all of an ended job but its state, which nobody can then find."""
        await self.blobs.delete(job.tenant, job.submission.blob)
        await self.blobs.delete(job.tenant, job.state.blob)
        await self.stream_of(job.tenant).delete(job.sequence)
