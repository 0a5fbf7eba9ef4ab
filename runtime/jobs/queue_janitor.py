"""Keeps the queue of jobs in order: no entry is passed over or left for ever, and no consumer outlives its use."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from ...schemas.jobs import JobStatus, QueueEntry, decode
from ..nats import jetstream
from ..nats.jetstream import Stored
from .growing import LOCK, LOCK_SECONDS
from .queue import JOB, JobLane, lane_consumers, lane_lengths
from .store import SUBMISSION_SECONDS, JobStore

_UNUSED_SECONDS, _STUCK_SECONDS = 10.0, 20.0
# An acknowledged entry leaves its stream a little later.
_SETTLING_SECONDS = 0.5
_READS_AT_ONCE = 128


class QueueJanitor:
    def __init__(self, jobs: JobStore) -> None:
        self._jobs, self._bus, self._queue = jobs, jobs.bus, jobs.queue
        # For each consumer that seems unused: how much it had delivered, and since when.
        self._unused: dict[JobLane, tuple[int, float]] = {}
        # The queue's oldest entry, and since when its consumer is known to have been past it.
        self._oldest = 0, 0.0
        self._requeueing = asyncio.Lock()

    async def sweep(self, now: float) -> bool:
        """Returns whether anything is left that needs another sweep."""
        if not await self._queue.has_messages():
            return False
        if lengths := await lane_lengths(self._bus):
            await self.requeue_skipped(lengths)
            await self._remove_old_entries(now)
        for lane in (lane for lane in lengths if lane.kind == LOCK):
            subject = self._bus.names.internal("job-queue", lane.key)
            lock = await jetstream.read(self._bus, self._queue.name, last_by_subj=subject)
            if lock and now > lock.stored_at + 4 * LOCK_SECONDS:
                await self._queue.delete(lock.sequence)
        consumers, unused, self._unused = await lane_consumers(self._bus), self._unused, {}
        if lengths and (stuck := await self._find_stuck(lengths, consumers, now)):
            del consumers[stuck]
            self._oldest = 0, now
            await self._delete_consumer(stuck)
            self._queue.announce(stuck)
        for lane, info in consumers.items():
            if lane in lengths and info["num_ack_pending"]:
                continue
            delivered, (before, since) = info["delivered"]["consumer_seq"], unused.get(lane, (-1, now))
            if delivered == before and now - since >= _UNUSED_SECONDS:
                await self._delete_consumer(lane)
            else:
                self._unused[lane] = delivered, since if delivered == before else now
        return bool(lengths or consumers)

    async def _delete_consumer(self, lane: JobLane) -> None:
        """The next one begins again with the lane's oldest entry."""
        await jetstream.find(self._bus, f"CONSUMER.DELETE.{self._queue.name}.{lane.consumer}")

    async def _find_stuck(
        self, lengths: dict[JobLane, int], consumers: dict[JobLane, dict[str, Any]], now: float
    ) -> JobLane | None:
        """The lane of the oldest entry, if its consumer has long been past it and nobody is working on it.

        nats-server 2.9 awaits a deleted entry's acknowledgement for as long as an older entry is stored. Meanwhile
        it does not say that it has finished with that older one, so `requeue_skipped` would never see it.
        """
        if (oldest := await jetstream.read_from(self._bus, self._queue.name, 1)) is None:
            return None
        info = consumers.get(lane := JobLane.of(oldest.subject))
        if not info or info["delivered"]["stream_seq"] < oldest.sequence:
            self._oldest = 0, now
            return None
        if self._oldest[0] != oldest.sequence:
            self._oldest = oldest.sequence, now
        if now < self._oldest[1] + _STUCK_SECONDS:
            return None
        if lane.kind != JOB:
            return lane if lengths.get(lane, 0) > _known_to(info) else None
        job = await self._jobs.find(lane.tenant, decode(oldest.data, QueueEntry).id, lane.group)
        return None if job and (await self._jobs.refresh(job)).status is JobStatus.RUNNING else lane

    async def requeue_skipped(self, lengths: dict[JobLane, int]) -> None:
        """Stores again what a consumer has passed over, as happens before nats-server 2.10.25 after two cancels."""
        async with self._requeueing:
            consumers = await lane_consumers(self._bus)
            passed = {
                lane: _passed_by(info) for lane, info in consumers.items() if lengths.get(lane, 0) > _known_to(info)
            }
            if not passed:
                return
            last, skipped = max(passed.values()), list[int]()
            async for stored in self._entries():
                if stored.sequence > last:
                    break
                if stored.sequence <= passed.get(JobLane.of(stored.subject), 0):
                    skipped.append(stored.sequence)
            await asyncio.sleep(_SETTLING_SECONDS if skipped else 0)
            for stored in await jetstream.read_all(self._bus, self._queue.name, skipped[:_READS_AT_ONCE]):
                await self._queue.write(stored.subject, stored.data)
                await self._queue.delete(stored.sequence)
                self._queue.announce(JobLane.of(stored.subject))

    async def _remove_old_entries(self, now: float) -> None:
        """Removes what a crash has left in the lane of a model that never serves again, where no runner looks."""
        async for stored in self._entries():
            if now < stored.stored_at + self._jobs.limits.job_timeout + 2 * SUBMISSION_SECONDS:
                return
            if (lane := JobLane.of(stored.subject)).kind != JOB:
                continue
            if job := await self._jobs.find(lane.tenant, decode(stored.data, QueueEntry).id, lane.group):
                await self._jobs.read_state(job)
                if not job.status.has_ended:
                    continue
                await self._jobs.follow_up(job)
            await self._queue.delete(stored.sequence)

    async def _entries(self) -> AsyncIterator[Stored]:
        """Every entry, oldest first. A search by subject would miss those that a consumer misses."""
        sequence = 1
        while first := await jetstream.read_from(self._bus, self._queue.name, sequence):
            yield first
            sequence = first.sequence + _READS_AT_ONCE
            for stored in await jetstream.read_all(self._bus, self._queue.name, range(first.sequence + 1, sequence)):
                yield stored


def _known_to(consumer: dict[str, Any]) -> int:
    return consumer["num_pending"] + consumer["num_ack_pending"]


def _passed_by(consumer: dict[str, Any]) -> int:
    """The number up to which a consumer has finished."""
    return consumer["ack_floor" if consumer["num_ack_pending"] else "delivered"]["stream_seq"]
