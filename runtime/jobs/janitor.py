"""Ends the jobs whose time is over, and removes what has been kept long enough or was left half-written.

Records of one kind fall due in the order in which they were stored, so it reads each once and sleeps until the next.
Whatever it does may be done twice, by two gateways at once.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from math import inf
from typing import Any

from ...schemas.batches import BATCH
from ...schemas.jobs import GROUP, Document, Job, JobRecord, Submission, decode
from ..nats import jetstream
from ..nats.bus import Bus
from ..nats.jetstream import Stored
from .blobs import ABANDONED_SECONDS
from .calls import as_store_away
from .queue_janitor import QueueJanitor
from .service import Jobs
from .streams import from_token

# nats-server 2.9 may take a minute to write a removal to disk, and forgets it if it is killed meanwhile.
_SETTLING_SECONDS = 90.0


async def tenants_with_jobs(bus: Bus) -> dict[str, dict[str, Any]]:
    """The state of each tenant's stream that holds anything."""
    streams = await jetstream.list_all(bus, "STREAM.LIST", "streams", {"subject": bus.names.internal("jobs", ">")})
    states = {from_token(info["config"]["subjects"][0].split(".")[-2]): info["state"] for info in streams}
    return {tenant: state for tenant, state in states.items() if state["messages"]}


@dataclass
class _Progress:
    """How far one tenant's stream has been swept, by the kind of record."""

    # Then all is read again, in case a record that was passed over has lost its use.
    restarts_at: float
    last_sequence: int = 0
    next: defaultdict[str, int] = field(default_factory=lambda: defaultdict(lambda: 1))
    due: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class Janitor:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._bus, self._limits = jobs, jobs.bus, jobs.limits
        self._progress: dict[str, _Progress] = {}
        # By tenant: when the latest removal of a submission will be on disk.
        self._settled_at: dict[str, float] = {}
        self.queue = QueueJanitor(jobs)

    async def sweep(self, now: float) -> float:
        """Does what is due, and returns when more will be, unless something is stored meanwhile."""
        with as_store_away():
            due = now if await self.queue.sweep(now) else inf
            states = await tenants_with_jobs(self._bus)
        self._progress = {t: p for t, p in self._progress.items() if t in states and now < p.restarts_at}
        self._settled_at = {tenant: at for tenant, at in self._settled_at.items() if tenant in states}
        for tenant, state in states.items():
            due = min(due, await self._sweep_tenant(tenant, state["last_seq"], now))
        return due

    async def _sweep_tenant(self, tenant: str, last_sequence: int, now: float) -> float:
        restarts_at = now + max(self._limits.job_retention, ABANDONED_SECONDS / 3)
        progress = self._progress.setdefault(tenant, _Progress(restarts_at))
        has_grown = last_sequence != progress.last_sequence
        for kind, visit in ("submission", self._expire), ("state", self._remove), ("chunk", self._remove_orphan):
            if progress.due[kind] <= now or (has_grown and progress.due[kind] == inf):
                progress.due[kind] = await self._advance(tenant, progress, kind, visit, now)
        if has_grown or progress.due["document"] <= now:
            documents = await self._jobs.documents.all(tenant)
            # Groups come last, so that one goes with its batch.
            for document in sorted(documents, key=lambda document: document.kind == GROUP):
                if document.kept_until <= now or await self._has_lost_its_batch(tenant, document):
                    await self._jobs.documents.delete(tenant, document)
            progress.due["document"] = min((d.kept_until for d in documents if d.kept_until > now), default=inf)
        progress.last_sequence = last_sequence
        return min(progress.restarts_at, *progress.due.values())

    async def _has_lost_its_batch(self, tenant: str, document: Document) -> bool:
        """A batch removes its group as it ends, but the broker may have forgotten that."""
        return document.kind == GROUP and not await self._jobs.documents.get(tenant, BATCH, document.id)

    async def _advance(
        self,
        tenant: str,
        progress: _Progress,
        kind: str,
        visit: Callable[[str, list[Stored], float], Awaitable[float]],
        now: float,
    ) -> float:
        """Visits the records of a kind that are due. `visit` returns when it must see them again, or `inf`."""
        parts = self._jobs.stream_of(tenant).scan(f"{kind}.>", progress.next[kind], headers_only=kind != "submission")
        again_at = inf
        async with contextlib.aclosing(parts):
            async for part in parts:
                times = [self._due_at(kind, stored) for stored in part]
                count = next((index for index, due in enumerate(times) if due > now), len(part))
                if count:
                    again_at = min(again_at, await visit(tenant, part[:count], now))
                    if again_at == inf:
                        progress.next[kind] = part[count - 1].sequence + 1
                if count < len(part):
                    return times[count] if again_at == inf else again_at
        return again_at

    def _due_at(self, kind: str, stored: Stored) -> float:
        if kind == "submission":
            return decode(stored.data, Submission).expires_at
        return stored.stored_at + (self._limits.job_retention if kind == "state" else ABANDONED_SECONDS)

    async def _expire(self, tenant: str, submissions: list[Stored], _: float) -> float:
        async def expire(stored: Stored) -> None:
            group = from_token(stored.subject.split(".")[-2])
            job = Job(tenant, group, decode(stored.data, Submission), stored.sequence)
            await self._jobs.read_state(job)
            if job.submission.digest and not await self._jobs.find(tenant, job.id, group):
                # The broker has forgotten its removal, and a later job has had its key.
                await self._jobs.delete_submission(job)
            else:
                await self._jobs.expire(job)

        await asyncio.gather(*map(expire, submissions))
        return inf

    async def _remove(self, tenant: str, states: list[Stored], now: float) -> float:
        """Removes ended jobs, and their states at a later sweep: a job that came back without one would be queued."""
        settles_at = now + min(_SETTLING_SECONDS, self._limits.job_retention)
        # At first it is not known what another gateway has just removed.
        settled_at = self._settled_at.setdefault(tenant, settles_at)

        async def remove(stored: Stored, group: str, job_id: str) -> float:
            if (job := await self._jobs.find(tenant, job_id, group)) is None:
                if now < settled_at:
                    return settled_at
                await self._jobs.stream_of(tenant).delete(stored.sequence)
                return inf
            await self._jobs.read_state(job)
            if stored.sequence < job.revision:
                await self._jobs.stream_of(tenant).delete(stored.sequence)
            if not job.status.has_ended or job.revision != stored.sequence:
                return inf
            self._settled_at[tenant] = settles_at
            await self._jobs.delete_submission(job)
            return settles_at

        keys = [(one, from_token(one.subject.split(".")[-2]), one.subject.split(".")[-1]) for one in states]
        kept = {
            group
            for group in {key[1] for key in keys}
            if group and await self._jobs.documents.get(tenant, GROUP, group)
        }
        return min(await asyncio.gather(*[remove(*key) for key in keys if key[1] not in kept]), default=inf)

    async def _remove_orphan(self, tenant: str, chunks: list[Stored], now: float) -> float:
        stream = self._jobs.stream_of(tenant)
        for owner, token in dict.fromkeys(
            tuple(c.subject.removeprefix(stream.prefix + "chunk.").rsplit(".", 2)[:2]) for c in chunks
        ):
            _, record = await stream.read(owner, JobRecord)
            if not (record and record.blob and record.blob.token == token):
                parts = stream.scan(f"chunk.{owner}.{token}.*", headers_only=True)
                orphans = [stored async for part in parts for stored in part]
                if orphans and (abandoned_at := orphans[-1].stored_at + ABANDONED_SECONDS) > now:
                    return abandoned_at
                await asyncio.gather(*[stream.delete(stored.sequence) for stored in orphans])
        return inf
