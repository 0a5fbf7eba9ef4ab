"""The store and its janitor on a real broker, with no runner. The janitor is told what time it is."""

import asyncio
import contextlib
import os
import secrets
import time

import pytest

from inferfleet.gateway.jobs.webhooks.rules import WebhookRules
from inferfleet.gateway.jobs.webhooks.sender import WebhookSender
from inferfleet.gateway.options import GatewayOptions
from inferfleet.runtime.jobs.blobs import ABANDONED_SECONDS
from inferfleet.runtime.jobs.janitor import Janitor, tenants_with_jobs
from inferfleet.runtime.jobs.queue import JOB, TASK, WEBHOOK, JobLane, backlog, lane_consumers, lane_lengths
from inferfleet.runtime.jobs.service import Jobs
from inferfleet.runtime.jobs.streams import FRESH_SECONDS
from inferfleet.runtime.nats import jetstream
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.nats.stream_setup import Storage
from inferfleet.runtime.settings import Settings
from inferfleet.runtime.tally import SharedTally
from inferfleet.schemas.batches import BATCH, BatchRecord
from inferfleet.schemas.errors import QuotaExceeded
from inferfleet.schemas.jobs import (
    GROUP,
    Document,
    JobLimits,
    JobRequest,
    JobState,
    JobStatus,
    QueueEntry,
    Task,
    decode,
    encode,
)

HOUR = 3600.0
LIMITS = JobLimits(max_job_storage=16 << 20, job_timeout=10 * HOUR, job_retention=HOUR)
SMALL, LARGE = (JobRequest("a.model", "/", body=secrets.token_bytes(size)) for size in (10, 1_500_000))


@pytest.fixture(scope="module")
def broker(shared_cluster):
    shared_cluster.nats()
    return shared_cluster


@contextlib.asynccontextmanager
async def store_on(cluster, limits=LIMITS):
    bus = Bus(Settings(nats_url=cluster.nats_url, namespace=secrets.token_hex(4)), "test")
    await bus.connect()
    try:
        yield Jobs(bus, Storage, limits)
    finally:
        await bus.close()


def succeeded(body=b"result"):
    return JobState(JobStatus.SUCCEEDED, code=200, body=body)


async def is_empty(jobs):
    return not await tenants_with_jobs(jobs.bus) and not await lane_lengths(jobs.bus)


async def test_jobs_that_another_process_stored_and_that_have_left_the_queue_count_no_longer(broker):
    limits, descriptor = JobLimits(max_waiting_jobs=1), SharedTally.create(2).descriptor
    async with store_on(broker) as jobs:
        ours, theirs = (Jobs(jobs.bus, Storage, limits, SharedTally(descriptor, row)) for row in range(2))
        await ours.submit("other", SMALL)
        await theirs.submit("t", SMALL)
        await jetstream.call(jobs.bus, f"STREAM.PURGE.{ours.queue.name}", {})
        # The fault showed only where the last look was old.
        await asyncio.sleep(FRESH_SECONDS)
        await ours.submit("t", SMALL)
        with pytest.raises(QuotaExceeded, match="has 1 jobs waiting"):
            await theirs.submit("t", SMALL)
    os.close(descriptor)


async def test_racing_ends_give_a_job_one(broker):
    async with store_on(broker) as jobs:
        job = await jobs.submit("t", LARGE)
        assert await jobs.body(job) == LARGE.body
        copies = [await jobs.get("t", job.id) for _ in range(6)]
        results = [bytes([number]) * 600_000 for number in range(6)]
        won = await asyncio.gather(
            *[jobs.end(copy, succeeded(body)) for copy, body in zip(copies, results, strict=True)]
        )
        assert won.count(True) == 1 and (await jobs.cancel(job)).status == "succeeded"
        assert (await jobs.result(job))[2] == results[won.index(True)]
        await jobs.delete(job)
        assert not await tenants_with_jobs(jobs.bus)


async def test_the_janitor_removes_each_thing_in_its_time_and_nothing_else(broker):
    async with store_on(broker) as jobs:
        janitor, now = Janitor(jobs), time.time()
        waiting, ended = await jobs.submit("t", LARGE), await jobs.submit("t", SMALL)
        await jobs.end(ended, succeeded(LARGE.body))
        # What a crash leaves: a blob with no record, an entry with no job, and that of a job that has ended.
        await jobs.documents.writer("t", "file", "lost").write(LARGE.body)
        await jobs.queue.add(JobLane(JOB, "a.model", "t"), QueueEntry("0" * 32))
        await jobs.queue.take(JobLane(JOB, "a.model", "t"), 1, False)
        before = (await tenants_with_jobs(jobs.bus))["t"]["messages"]
        await janitor.sweep(now)
        assert (await tenants_with_jobs(jobs.bus))["t"]["messages"] == before
        await janitor.sweep(time.time() + ABANDONED_SECONDS + 1)
        assert (await tenants_with_jobs(jobs.bus))["t"]["messages"] == before - 2
        assert (await jobs.result(await jobs.get("t", ended.id)))[2] == LARGE.body
        await janitor.sweep(now + 2 * HOUR)
        assert await jobs.find("t", ended.id) is None
        assert await jobs.body(await jobs.get("t", waiting.id)) == LARGE.body
        for hours in 11, 13, 15:
            due = await janitor.sweep(now + hours * HOUR)
        assert await is_empty(jobs) and not await lane_consumers(jobs.bus)
        assert due <= await janitor.sweep(now + 16 * HOUR) == float("inf")


async def test_a_group_is_counted_hidden_and_kept_with_its_document(broker):
    async with store_on(broker) as jobs:
        now = time.time()
        await jobs.documents.put("t", Document(BATCH, "g", b"", now + 5 * HOUR))
        assert await jobs.documents.put("t", Document(GROUP, "g", b"", now + 5 * HOUR))
        assert not await jobs.documents.put("t", Document(GROUP, "g", b"other", now))
        for _ in range(2):
            members = await asyncio.gather(*[jobs.submit("t", SMALL, str(line), "g") for line in range(300)])
        assert await backlog(jobs.bus) == [("a.model", "t", "g", 300, 0)]
        assert [part async for part in jobs.scan("t")] == []
        for count in 20, 50:
            await asyncio.gather(*[jobs.end(job, succeeded()) for job in members[:count]])
            assert (await jobs.groups.ended("t", "g"))[0] == {"succeeded": count}
        await jobs.groups.cancel("t", "g")
        assert await jobs.groups.ended("t", "g") == ({"succeeded": 50, "cancelled": 250}, 50 * len(succeeded().body))
        await (janitor := Janitor(jobs)).sweep(now + 2 * HOUR)
        assert (await jobs.find_by_key("t", "7", "g")).status == "succeeded"
        for hours in 6, 12:
            await janitor.sweep(now + hours * HOUR)
        assert await is_empty(jobs)


async def test_a_job_whose_removal_the_broker_forgets_keeps_its_end_and_is_removed_again(broker):
    async with store_on(broker) as jobs:
        await jobs.end(job := await jobs.submit("t", SMALL), succeeded())
        await jobs.queue.delete(job.submission.entry)
        stream, janitor, later = jobs.stream_of("t"), Janitor(jobs), time.time() + 2 * HOUR
        stored = await jetstream.read(jobs.bus, stream.name, seq=job.sequence)
        await janitor.sweep(later)
        assert await jobs.find("t", job.id) is None
        # The broker writes removals to disk once a minute, and another gateway may take over meanwhile.
        for its_janitor in janitor, (janitor := Janitor(jobs)):
            await its_janitor.sweep(later + 60)
        await stream.write(stored.subject, stored.data)
        assert (await jobs.get("t", job.id)).status == "succeeded"
        for seconds in 200, 400:
            await janitor.sweep(later + seconds)
        assert await is_empty(jobs)


async def test_the_oldest_entry_is_delivered_again_if_its_consumer_is_past_it_and_nobody_runs_it(broker):
    async with store_on(broker) as jobs:
        lane, janitor, now = JobLane(JOB, "a.model", "t"), Janitor(jobs), time.time()
        passed = await jobs.submit("t", SMALL)
        # This consumer never delivers it again, and never says that it has finished with it.
        config = {"durable_name": lane.consumer, "ack_policy": "explicit", "ack_wait": 10**12}
        config["filter_subject"] = jobs.bus.names.internal("job-queue", lane.key)
        create = f"CONSUMER.DURABLE.CREATE.{jobs.queue.name}.{lane.consumer}"
        await jetstream.call(jobs.bus, create, {"stream_name": jobs.queue.name, "config": config})
        assert len((await jobs.queue.take(lane, 2, True))[0]) == 1
        await jobs.change(passed, JobState(JobStatus.RUNNING, runner="alive"))
        runner = await jobs.bus.subscribe(
            jobs.bus.names.internal("job-runner", "alive"), lambda question: jobs.bus.send(question.reply, b"yes")
        )
        for seconds in 0, 30:
            await janitor.sweep(now + seconds)
            assert (await jobs.queue.take(lane, 2, False))[0] == []
        await jobs.bus.unsubscribe(runner)
        await janitor.sweep(now + 60)
        (entry,) = (await jobs.queue.take(lane, 2, False))[0]
        assert decode(entry.data, QueueEntry).id == passed.id


async def test_a_group_that_was_not_removed_goes_with_its_batch(broker):
    async with store_on(broker) as jobs:
        now = time.time()
        await jobs.documents.put("t", Document(GROUP, "g", b"", now + 72 * HOUR))
        await jobs.documents.put("t", Document(BATCH, "g", b"", now + HOUR))
        await jobs.cancel(await jobs.submit("t", SMALL, "1", "g"))
        janitor = Janitor(jobs)
        for hours in 2, 4:
            await janitor.sweep(now + hours * HOUR)
        assert await is_empty(jobs)


async def test_a_job_whose_runner_has_died_is_queued_and_still_says_that_it_was_started(broker):
    async with store_on(broker) as jobs:
        job = await jobs.submit("t", SMALL)
        await jobs.change(job, JobState(JobStatus.RUNNING, started_at=5.0, runner="gone"))
        job = await jobs.get("t", job.id)
        assert (job.status, job.state.started_at) == ("queued", 5.0)
        assert (await jobs.cancel(job)).describe()["started_at"] == 5.0


async def test_a_tenants_documents_are_limited_by_kind(broker):
    async with store_on(broker) as jobs:
        for name in "ab":
            await jobs.documents.require_fewer("t", "file", 2)
            await jobs.documents.put("t", Document("file", name, b"", time.time() + HOUR))
        await jobs.documents.require_fewer("t", "batch", 2), await jobs.documents.require_fewer("other", "file", 2)
        with pytest.raises(QuotaExceeded, match="may have 2"):
            await jobs.documents.require_fewer("t", "file", 2)


async def test_a_job_between_two_cancelled_ones_is_still_taken(broker):
    async with store_on(broker) as jobs:
        first, middle, last = [await jobs.submit("t", SMALL) for _ in range(3)]
        # With a second subject, nats-server 2.9 searches the queue by its faulty index.
        await jobs.submit("other", SMALL)
        await jobs.cancel(last), await jobs.cancel(first)
        entries, _ = await jobs.queue.take(lane := JobLane(JOB, "a.model", "t"), 8, False)
        await Janitor(jobs).sweep(time.time())
        entries += (await jobs.queue.take(lane, 8, True))[0]
        assert [decode(entry.data, QueueEntry).id for entry in entries] == [middle.id]
        assert (await lane_lengths(jobs.bus))[lane] == 1


async def test_every_end_of_a_job_with_a_webhook_adds_a_task(broker):
    async with store_on(broker) as jobs:
        hooked = JobRequest("m", "/", webhook="http://receiver.invalid/")
        await jobs.cancel(await jobs.submit("t", hooked))
        overdue = await jobs.submit("t", hooked, expires_at=time.time() - 1)
        assert (await jobs.get("t", overdue.id)).status == "expired"
        assert await lane_lengths(jobs.bus) == {JobLane(TASK, "webhook", "t"): 2}


async def test_gateways_that_fill_one_stream_at_once_lose_nothing(broker):
    async with store_on(broker, JobLimits()) as first:
        stores = [first, *(Jobs(first.bus, Storage, JobLimits()) for _ in range(3))]

        async def submit(jobs, number):
            request = JobRequest("m", "/", body=bytes([number]) * 150_000 * (1 + number))
            return await jobs.submit("t", request), request.body

        accepted = await asyncio.gather(*[submit(stores[number % 4], number) for number in range(20)])
        assert all([await first.body(job) == body for job, body in accepted])
        assert await lane_lengths(first.bus) == {JobLane(JOB, "m", "t"): 20}


async def test_a_broker_with_little_room_refuses_jobs_early_and_drops_none(cluster):
    (config := cluster.folder / "nats.conf").write_text("jetstream { max_file_store: 64MB }")
    cluster.nats("-c", config)
    async with store_on(cluster, JobLimits()) as jobs:
        for tenant in range(12):
            await jobs.cancel(await jobs.submit(str(tenant), SMALL))
        accepted = []
        with pytest.raises(QuotaExceeded, match="max_file_store"):
            while True:
                accepted.append(await jobs.submit("t", LARGE))
        assert accepted and [await jobs.body(job) for job in accepted] == [LARGE.body] * len(accepted)
        assert await jobs.end(accepted[0], succeeded(LARGE.body))
        assert await backlog(jobs.bus) == [("a.model", "t", "", len(accepted), 0)]


async def test_undelivered_webhooks_take_only_their_tenants_share_of_the_queue(broker, monkeypatch):
    monkeypatch.setattr("inferfleet.runtime.jobs.queue.WHOLE_WEBHOOKS", 2)
    monkeypatch.setattr("inferfleet.runtime.jobs.queue._QUEUE_BYTES", 20_000)
    request, ended = JobRequest("m", "/", webhook="http://receiver.test/" + "a" * 2000), []
    async with store_on(broker) as jobs:
        with pytest.raises(QuotaExceeded, match="undelivered webhooks waiting, which is its share of the queue"):
            while len(ended) < 200:
                ended.append(await jobs.cancel(await jobs.submit("dead", request)))
        for _ in range(10):
            await jobs.submit("other", SMALL)
        entries, _ = await jobs.queue.take(JobLane(TASK, WEBHOOK, "dead"), 256, False)
        tasks = [Task.of("dead", decode(entry.data, QueueEntry)) for entry in entries]
        assert len(ended) > 10 and sum(len(task.data) > 100 for task in tasks) == 2
        # Each still tells the same, for as long as its job is kept.
        sender = WebhookSender(WebhookRules(GatewayOptions()), jobs)
        expected = [{"url": request.webhook, "job": job.describe()} for job in ended]
        assert [await sender._content_of(task) for task in tasks] == expected
        await jobs.delete(ended[-1])
        assert await sender.deliver(tasks[-1]) is None
        batch = BatchRecord("batch_1", "/v1/embeddings", "file", "24h", 0, 0, 0, webhook=request.webhook)
        await jobs.documents.put("dead", Document(BATCH, batch.id, encode(batch), time.time() + HOUR))
        content = await sender._content_of(Task("dead", b'{"batch": "batch_1"}', 0))
        assert content == {"url": batch.webhook, "batch": batch.describe()}
