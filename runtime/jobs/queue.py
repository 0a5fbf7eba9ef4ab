"""The one work queue of all jobs and tasks. Each lane has a subject, and a consumer while it is being worked on."""

import hashlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ...schemas.errors import QuotaExceeded
from ...schemas.jobs import JobBacklog, QueueEntry, Task, encode
from ...schemas.wire.messages import Body, dump_json, pack
from ..alarm import Alarm
from ..nats import jetstream
from ..nats.bus import Bus
from ..nats.stream_setup import Storage
from ..nats.wire import Message
from ..tally import SharedTally
from .calls import Calls, as_store_away, pull
from .streams import FRESH_SECONDS, OVERHEAD_BYTES, RETRY_AFTER_SECONDS, JobStream, as_token, from_token

JOB, TASK = "job", "task"
# The kind of the task that is added when a job or a batch with a webhook ends.
WEBHOOK = "webhook"
# So many of a tenant's waiting webhooks hold their event, which may be fifty times as large as a job's entry.
WHOLE_WEBHOOKS = 1000
# A runner vouches for what it holds, so this only passes when it has died.
ACK_WAIT_SECONDS = 5
_QUEUE_BYTES = 512 << 20
_PULL_SECONDS, _NOTICE_SECONDS = 1.0, 0.01
_LANES_A_NOTICE = 64

# Returns None once the task is done, or else in how many seconds it is to be called again.
Handler = Callable[[Task], Awaitable[float | None]]


class JobLane(NamedTuple):
    """Entries that are served in their order."""

    kind: str
    # A job's model, or a task's kind.
    name: str
    tenant: str
    group: str = ""

    @property
    def key(self) -> str:
        return ".".join(map(as_token, self))

    @property
    def consumer(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()[:24]

    @classmethod
    def of(cls, subject: str) -> "JobLane":
        return cls(*map(from_token, subject.split(".")[-4:]))


async def lane_lengths(bus: Bus, pattern: str = ">") -> dict[JobLane, int]:
    """How many entries each lane has, with those that are being worked on."""
    request = {"subjects_filter": bus.names.internal("job-queue", pattern)}
    info = await jetstream.look_into(bus, bus.names.job_queue_stream, "STREAM.INFO", request)
    return {JobLane.of(subject): count for subject, count in ((info and info["state"].get("subjects")) or {}).items()}


async def lane_consumers(bus: Bus) -> dict[JobLane, dict[str, Any]]:
    listed = await jetstream.list_all(bus, f"CONSUMER.LIST.{bus.names.job_queue_stream}", "consumers")
    return {JobLane.of(info["config"]["filter_subject"]): info for info in listed if info and info.get("config")}


async def backlog(bus: Bus) -> list[JobBacklog]:
    """The jobs that have not ended, for each model, tenant and group that has any."""
    lengths = await lane_lengths(bus, f"{JOB}.>")
    consumers = await lane_consumers(bus) if lengths else {}
    held = {lane: min(length, consumers.get(lane, {}).get("num_ack_pending", 0)) for lane, length in lengths.items()}
    return [JobBacklog(lane.name, lane.tenant, lane.group, lengths[lane] - n, n) for lane, n in held.items()]


class JobQueue(JobStream):
    def __init__(
        self, bus: Bus, calls: Calls, storage: Callable[[], Storage], tally: SharedTally | None = None
    ) -> None:
        self._prefix = bus.names.internal("job-queue", "")
        config = {"name": bus.names.job_queue_stream, "subjects": [self._prefix + ">"], "retention": "workqueue"}
        super().__init__(bus, calls, storage, config, 2 * _QUEUE_BYTES, tally)
        # By a task's kind.
        self.handlers: dict[str, Handler] = {}
        # By tenant, as the broker last said, with what has been admitted since.
        self._waiting, self._webhooks = Counter[str](), Counter[str]()
        self._coming = Counter[str]()
        self._unannounced: set[JobLane] = set()
        self._next_notice, self._announced_at = Alarm(self._send_notice), 0.0

    async def _look(self) -> None:
        asked_at = time.monotonic()
        lengths = await lane_lengths(self.bus)
        await super()._look()
        self._looked_at = asked_at
        self._waiting.clear()
        self._webhooks.clear()
        for lane, length in lengths.items():
            self._count(lane, length)

    def _count(self, lane: JobLane, entries: int) -> None:
        if lane.kind == JOB:
            self._waiting[lane.tenant] += entries
        elif lane[:2] == (TASK, WEBHOOK):
            self._webhooks[lane.tenant] += entries

    async def require_place(self, tenant: str, limit: int) -> None:
        """Raises if a tenant has `limit` jobs and webhooks waiting, or more than the queue has left for others."""
        self.unseen.follow(name := f"jobs of {tenant}")

        def waiting() -> int:
            jobs = self._waiting[tenant] + self._coming[tenant] + self.unseen.amount(name)
            return jobs + self._webhooks[tenant]

        def is_allowed() -> bool:
            return waiting() < min(limit, (_QUEUE_BYTES - self._used) // OVERHEAD_BYTES)

        if not await self._has_room(0, is_allowed, 0.5):
            why = "the limit (--max-waiting-jobs)" if waiting() >= limit else "its share of the queue"
            what = "jobs and undelivered webhooks" if self._webhooks[tenant] else "jobs"
            raise QuotaExceeded(f"this tenant has {waiting()} {what} waiting, which is {why}", RETRY_AFTER_SECONDS)

    async def add_job(self, lane: JobLane, job_id: str, limit: int) -> int:
        await self.require_place(tenant := lane.tenant, limit)
        self._coming[tenant] += 1
        try:
            with self.unseen.writing(1, f"jobs of {tenant}"):
                return await self.add(lane, QueueEntry(job_id))
        finally:
            self._coming[tenant] -= 1

    async def add(self, lane: JobLane, entry: QueueEntry) -> int:
        sequence = await self.write(self._prefix + lane.key, encode(entry))
        self._count(lane, 1)
        return sequence

    async def add_task(self, kind: str, tenant: str, data: bytes) -> None:
        """Has the handler of this kind called at least once, by one gateway at a time."""
        await self.add(lane := JobLane(TASK, kind, tenant), QueueEntry(data=data, created_at=time.time()))
        self.announce(lane)

    async def add_webhook(self, tenant: str, url: str, kind: str, record: Body) -> None:
        """Adds the call for a job or a batch that has ended.

        Beyond the first that wait, it holds only the id, and so takes no more room than the entry that it follows.
        """
        await self.look(time.monotonic() - FRESH_SECONDS)
        event = {"url": url, kind: record} if self._webhooks[tenant] < WHOLE_WEBHOOKS else {kind: record["id"]}
        await self.add_task(WEBHOOK, tenant, dump_json(event))

    def announce(self, lane: JobLane | None = None) -> None:
        """Tells the gateways that a lane has grown, or just that something has been stored."""
        if lane:
            self._unannounced.add(lane)
        if time.monotonic() > (due := self._announced_at + _NOTICE_SECONDS):
            self._send_notice()
        else:
            self._next_notice.set(due)

    def _send_notice(self) -> None:
        lanes, self._unannounced, self._announced_at = list(self._unannounced), set(), time.monotonic()
        for start in range(0, len(lanes) or 1, _LANES_A_NOTICE):
            self.bus.send(self.bus.names.internal("job-stored"), pack(lanes[start : start + _LANES_A_NOTICE]))

    async def take(self, lane: JobLane, count: int, has_consumer: bool) -> tuple[list[Message], bool]:
        """Takes up to `count` of a lane's entries. Also returns whether it has no more at hand."""
        if has_consumer:
            entries, is_drained = await pull(self.bus, self.name, lane.consumer, count, _PULL_SECONDS)
            if entries or is_drained:
                return entries, is_drained
        config = {"durable_name": lane.consumer, "filter_subject": self._prefix + lane.key, "ack_policy": "explicit"}
        config |= {"ack_wait": ACK_WAIT_SECONDS * 10**9, "max_deliver": -1, "max_ack_pending": -1}
        with as_store_away():
            if not await jetstream.find(self.bus, f"CONSUMER.INFO.{self.name}.{lane.consumer}"):
                operation = f"CONSUMER.DURABLE.CREATE.{self.name}.{lane.consumer}"
                await jetstream.call(self.bus, operation, {"stream_name": self.name, "config": config})
        entries, is_drained = await pull(self.bus, self.name, lane.consumer, count, _PULL_SECONDS)
        return entries, is_drained or not entries
