"""The jobs and batches that have not ended. However many there are, only the first few of a few lanes are read."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple, TypeVar

from ...runtime.jobs.queue import JOB, TASK, JobLane, backlog, lane_lengths
from ...runtime.jobs.service import Jobs
from ...runtime.nats import jetstream
from ...runtime.nats.bus import BROKER_ERRORS, Bus
from ...schemas.batches import BATCH, BatchRecord
from ...schemas.errors import InferenceError
from ...schemas.jobs import JobBacklog, QueueEntry, decode

_MOST_JOBS, _MOST_BATCHES = 10, 20
_PATIENCE_SECONDS = 2.0


@dataclass
class JobCount:
    model: str
    tenant: str
    # With the lines of batches.
    waiting: int = 0
    running: int = 0


@dataclass
class OpenJob:
    id: str
    model: str
    tenant: str
    status: str
    created_at: float
    started_at: float | None


@dataclass
class OpenBatch:
    id: str
    # None until its file has been checked, and where its lines name several.
    model: str | None
    tenant: str
    status: str
    created_at: float
    total: int
    completed: int
    failed: int


@dataclass
class JobSummary:
    # The longest first.
    counts: list[JobCount]
    # The running ones first.
    oldest: list[OpenJob]
    batches: list[OpenBatch]


Item = TypeVar("Item", OpenJob, OpenBatch)


class JobLanes(NamedTuple):
    """The lengths of the queue's lanes, from which every key's summary is read."""

    jobs: list[JobBacklog]
    batches: dict[JobLane, int]


async def read_lanes(bus: Bus) -> JobLanes | None:
    """None where they cannot be read."""
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return JobLanes(*await asyncio.gather(backlog(bus), lane_lengths(bus, f"{TASK}.{BATCH}.>")))
    except BROKER_ERRORS:
        return None


async def read_jobs(
    store: Jobs, lanes: JobLanes | None, tenant: str | None = None, models: frozenset[str] | None = None
) -> JobSummary | None:
    """Sums up one tenant's work on some models, or with None everyone's. Returns None where it cannot be read."""
    if lanes is None:
        return None
    own = [one for one in lanes.jobs if tenant in (None, one.tenant) and (models is None or one.model in models)]
    counts = {(one.model, one.tenant): JobCount(one.model, one.tenant) for one in own}
    for one in own:
        counts[one.model, one.tenant].waiting += one.waiting
        counts[one.model, one.tenant].running += one.running
    single = sorted((one for one in own if not one.group), key=lambda one: (-one.running, -one.waiting))
    of_jobs = {JobLane(JOB, one.model, one.tenant): one.waiting + one.running for one in single}
    of_batches = {lane: length for lane, length in lanes.batches.items() if tenant in (None, lane.tenant)}
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            jobs, batches = await asyncio.gather(
                _read_heads(store.bus, of_jobs, _MOST_JOBS, lambda lane, entry: _job(store, lane.tenant, entry.id)),
                _read_heads(
                    store.bus, of_batches, _MOST_BATCHES, lambda lane, entry: _batch(store, lane.tenant, entry, models)
                ),
            )
    except (*BROKER_ERRORS, InferenceError):
        return None
    return JobSummary(
        counts=sorted(counts.values(), key=lambda count: (-count.waiting - count.running, count.model, count.tenant)),
        oldest=sorted(jobs, key=lambda job: (job.started_at is None, job.created_at)),
        batches=sorted(batches, key=lambda batch: batch.created_at),
    )


async def _read_heads(
    bus: Bus, lengths: dict[JobLane, int], most: int, read: Callable[[JobLane, QueueEntry], Awaitable[Item | None]]
) -> list[Item]:
    """Reads what the oldest entries stand for. The lanes take turns, so that a long one hides no other."""
    turns = [lane for turn in range(most) for lane, length in lengths.items() if turn < length][:most]

    async def read_lane(lane: JobLane, count: int) -> list[Item | None]:
        entries, subject, after = list[QueueEntry](), bus.names.internal("job-queue", lane.key), 0
        for _ in range(count):
            if not (
                stored := await jetstream.read(bus, bus.names.job_queue_stream, seq=after + 1, next_by_subj=subject)
            ):
                break
            after = stored.sequence
            entries.append(decode(stored.data, QueueEntry))
        return await asyncio.gather(*(read(lane, entry) for entry in entries))

    parts = await asyncio.gather(*starmap(read_lane, Counter(turns).items()))
    # A job can have two entries.
    return list({item.id: item for part in parts for item in part if item}.values())


async def _job(store: Jobs, tenant: str, job_id: str) -> OpenJob | None:
    if job := await store.find(tenant, job_id):
        await store.read_state(job)
        await store.as_shown(job)
    if not job or job.status.has_ended:
        return None
    started_at = job.state.started_at if job.status == "running" else None
    return OpenJob(job.id, job.request.model, tenant, job.status.value, job.submission.created_at, started_at)


async def _batch(store: Jobs, tenant: str, task: QueueEntry, models: frozenset[str] | None) -> OpenBatch | None:
    document = await store.documents.get(tenant, BATCH, task.data.decode())
    if not document or (batch := decode(document.data, BatchRecord)).status.has_ended or not batch.is_within(models):
        return None
    progress = batch.total, batch.completed, batch.failed
    return OpenBatch(batch.id, batch.model, tenant, batch.status.value, batch.created_at, *progress)
