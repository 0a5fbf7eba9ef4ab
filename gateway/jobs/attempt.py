"""One try at a job: it is claimed, sent through its route, and given its end."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from ...runtime.jobs.blobs import BlobGone
from ...runtime.jobs.calls import StoreAway
from ...runtime.jobs.queue import ACK_WAIT_SECONDS, JobLane
from ...runtime.jobs.store import HOLDS, SUBMISSION_SECONDS
from ...runtime.process import spawn
from ...schemas.errors import Code, InferenceError, QuotaExceeded
from ...schemas.jobs import Job, JobState, JobStatus
from ...schemas.wire.streams import WAS_CUT
from ..budget import BYTES_EACH, Budget, Claim
from ..core import Core
from ..grants import Grant, Right
from ..http.codec import failure
from ..http.routes import find_route
from ..http.server.request import HttpRequest
from . import queued_form
from .replay import Replay, model_seconds
from .window import Window

# A job may be what kills its gateways, but most die for other reasons.
MOST_LOST_RUNNERS = 10
# Workers count the crashes of a request only until it has begun to answer.
MOST_CUT_STREAMS = 3
_LONGEST_DELAY_SECONDS, _RETRY_SECONDS, _MEMORY_SECONDS = 60.0, 0.5, 0.02


class AttemptHost(Protocol):
    core: Core
    serve: Callable[[HttpRequest, Grant], None]
    budget: Budget
    # By tenant, the results that wait for room.
    unstored: Counter[str]
    is_stopping: bool


class Attempt:
    def __init__(self, host: AttemptHost, window: Window, lane: JobLane) -> None:
        """It has a place in the window until `leave_window`."""
        self._host, self._core, self._jobs = host, host.core, host.core.jobs
        self._window, self._lane, self._id = window, lane, ""
        self._claim = Claim(lane.name, lane.tenant)
        self._replay: Replay | None = None
        self._has_place, self._is_stopped = True, False

    async def run(self, job_id: str) -> float | None:
        """Returns None once the job's entry can go, or else in how many seconds it is to be taken again."""
        self._id = job_id
        try:
            return await self._run()
        finally:
            self._host.budget.release(self._claim)

    def stop(self) -> None:
        self._is_stopped = True
        if self._replay:
            self._replay.leave()

    async def stop_if_ended(self) -> None:
        with contextlib.suppress(InferenceError):
            if self._replay and (await self._jobs.get(self._lane.tenant, self._id, self._lane.group)).status.has_ended:
                self.stop()

    def leave_window(self) -> None:
        if self._has_place:
            self._has_place = False
            self._window.free_place()

    @property
    def _may_start(self) -> bool:
        return not (self._is_stopped or self._host.is_stopping)

    async def _run(self) -> float | None:
        if (job := await self._find()) is None:
            return None if self._may_start else 0.0
        if not self._has_place or not await self._has_memory(job):
            return 0.0
        while not job.status.has_ended:
            if time.time() > job.submission.expires_at:
                await self._jobs.end(job, job.expiry())
                break
            if job.status is JobStatus.RUNNING and await self._is_run_elsewhere(job):
                return ACK_WAIT_SECONDS
            if not self._may_start or not self._is_servable(job):
                self._window.pause(self._lane)
                return _RETRY_SECONDS
            members, me = self._core.view.members, self._core.role.catalog.me.id
            lost = job.state.lost_runners + (job.status is JobStatus.RUNNING and job.state.runner not in members)
            if lost >= MOST_LOST_RUNNERS:
                return await self._finish(job, _failed(500, f"{lost} gateways have died while they ran this job"))
            running = replace(job.state, status=JobStatus.RUNNING, runner=me, lost_runners=lost)
            running.started_at = round(time.time(), 6)
            if await self._jobs.change(job, running):
                return await self._send(job)
            if not job.revision:
                # It has been deleted.
                return ACK_WAIT_SECONDS
        if job.status.has_ended:
            await self._jobs.follow_up(job)
        return None

    async def _find(self) -> Job | None:
        """Reads the job. An entry is written before its job, whose submitter may have died since."""
        pause, waited = 0.002, 0.0
        while not (job := await self._jobs.find(self._lane.tenant, self._id, self._lane.group)):
            if waited > SUBMISSION_SECONDS or not self._may_start:
                break
            if waited > _RETRY_SECONDS:
                self.leave_window()
            await asyncio.sleep(pause)
            pause, waited = min(2 * pause, _RETRY_SECONDS), waited + pause
        return job

    async def _has_memory(self, job: Job) -> bool:
        """Waits until the job fits beside the others. False if it has been deleted or stopped by then."""
        blob, started = job.submission.blob, time.monotonic()
        while self._may_start:
            try:
                self._host.budget.grow(self._claim, BYTES_EACH + (blob.size if blob else len(job.request.body)))
            except InferenceError:
                await asyncio.sleep(max(_MEMORY_SECONDS, min(_RETRY_SECONDS, (time.monotonic() - started) / 10)))
            else:
                is_fresh = time.monotonic() - started < _RETRY_SECONDS
                return is_fresh or bool(await self._jobs.find(job.tenant, job.id, job.group))
        return False

    async def _is_run_elsewhere(self, job: Job) -> bool:
        """Whether its runner is still at it. The broker gives an entry to another after a stall or a restart."""
        catalog, runner = self._core.role.catalog, job.state.runner
        if runner == catalog.me.id or (runner not in catalog.view.members and catalog.has_heard_everyone):
            return False
        return await self._jobs.ask_runner(job, HOLDS) is not False

    def _is_servable(self, job: Job) -> bool:
        """False while its route would refuse it for now, which would count as a failure in its tenant's usage."""
        route = find_route(job.request.path)
        try:
            self._core.target(self._lane.name, route.version if route else None)
        except InferenceError as error:
            return error.code is not Code.UNAVAILABLE and self._lane.name in (self._core.view.specs or ())
        return True

    async def _send(self, job: Job) -> float | None:
        try:
            content = await self._jobs.body(job)
        except BlobGone:
            # It has ended meanwhile, or else the broker has lost a chunk.
            return await self._finish(job, _failed(500, "NATS has lost the job's request"))
        if not self._may_start:
            return await self._put_back(job)
        seconds = max(job.submission.expires_at - time.time(), 1e-3)
        grant = Grant(
            Right.INFER, job.tenant, max_priority=job.request.max_priority, is_background=True, job_seconds=seconds
        )
        self._replay = Replay(job.request, content)
        if queued_form.is_queued_form(job.request):
            spawn(queued_form.serve(self._core, self._replay, content, grant), is_vital=False)
        else:
            self._host.serve(self._replay, grant)
        outcome = await self._replay.outcome
        self._replay = None
        del content
        if outcome.code != 200:
            if self._is_stopped:
                return await self._put_back(job)
            if outcome.code == 504 and time.time() > job.submission.expires_at - _RETRY_SECONDS:
                return await self._finish(job, job.expiry())
            # The stream may be a step's, and it may be an instance that says so.
            was_cut = outcome.code == 503 and WAS_CUT in outcome.error
            job.state.cut_streams += was_cut
            if (was_cut or self._may_pass(outcome)) and job.state.cut_streams < MOST_CUT_STREAMS:
                self._window.pause(self._lane)
                return await self._put_back(job, outcome.error)
        self._window.shares.note_cost(job.tenant, model_seconds(outcome, job.request.rows))
        return await self._finish(job, outcome)

    def _may_pass(self, outcome: JobState) -> bool:
        """Whether a failure is the fleet's, and says nothing of the request."""
        spec = (self._core.view.specs or {}).get(self._lane.name)
        is_the_models = "inferfleet-instance" in dict(outcome.headers)
        return not is_the_models and (outcome.code == 503 or (outcome.code == 404 and spec is None))

    async def _put_back(self, job: Job, refusal: str = "") -> float:
        self.leave_window()
        refusals = job.state.refusals + bool(refusal)
        # It keeps `started_at`, since its model may have run it.
        queued = replace(job.state, status=JobStatus.QUEUED, runner="", refusals=refusals, refusal=refusal)
        if not await self._jobs.change(job, queued):
            # Whoever has cancelled it is still following that up.
            return ACK_WAIT_SECONDS
        return min(_LONGEST_DELAY_SECONDS, _RETRY_SECONDS * 2 ** min(refusals, 10)) if refusal else 0.0

    async def _finish(self, job: Job, end: JobState) -> float | None:
        """Stores a job's end, however long that takes: giving up would run it again."""
        self.leave_window()
        self._host.budget.force(self._claim, len(end.body))
        while True:
            try:
                if not await self._jobs.end(job, end):
                    # Whoever has ended it removes the entry, or else that comes again.
                    return ACK_WAIT_SECONDS
                break
            except QuotaExceeded:
                if len(end.body) > (most := self._jobs.stream_of(job.tenant).largest_result):
                    end = _failed(507, f"the result has {len(end.body)} bytes, and --max-job-storage leaves it {most}")
                elif time.time() > job.submission.expires_at:
                    end = job.expiry()
                else:
                    await self._wait_for_room(job.tenant)
            except StoreAway:
                await asyncio.sleep(_RETRY_SECONDS)
            if self._is_stopped:
                return await self._put_back(job)
        await self._jobs.follow_up(job)
        return None

    async def _wait_for_room(self, tenant: str) -> None:
        """Meanwhile no more of the tenant's jobs are taken."""
        self._host.unstored[tenant] += 1
        await asyncio.sleep(_RETRY_SECONDS)
        self._host.unstored[tenant] -= 1


def _failed(code: int, message: str) -> JobState:
    _, headers, body = failure(code, message)
    return JobState(JobStatus.FAILED, error=message, code=code, headers=headers, body=body)
