"""A record that has replaced another must outlive a kill of the broker.

nats-server 2.9 writes removals to disk late, so it comes back with both records. Where a stream keeps one message a
subject it then removes one. It reads its files in the order of their names, 10 before 2, and so may remove the newer.
"""

import asyncio
import contextlib
import time

from inferfleet.runtime.catalog_records import Records
from inferfleet.runtime.jobs.janitor import Janitor, tenants_with_jobs
from inferfleet.runtime.jobs.service import Jobs
from inferfleet.runtime.nats import jetstream
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.nats.stream_setup import Storage
from inferfleet.runtime.settings import Settings
from inferfleet.runtime.telemetry import usage_store
from inferfleet.schemas.fleet.catalog import DesiredState
from inferfleet.schemas.jobs import Document, JobLimits, JobRequest, JobState, JobStatus
from support.waiting import PATIENCE

HOUR = 3600.0
LIMITS = JobLimits(job_timeout=10 * HOUR, job_retention=HOUR)
# The broker writes the first of a burst of removals at once.
NAMES = "abcdefgh"


@contextlib.asynccontextmanager
async def bus_on(cluster):
    bus = Bus(Settings(nats_url=cluster.nats_url), "test")
    await bus.connect()
    try:
        yield bus
    finally:
        await bus.close()


async def write_until_file(number, cluster, bus, stream, subject):
    """Has the broker write to its file of this number for a stream. It leaves one small message there."""
    # It would use a file again that had become empty, so small messages stay in them until the end.
    small = []
    while not any(cluster.folder.glob(f"nats-*/**/{stream}/msgs/{number}.blk")):
        assert len(small) < 400
        await jetstream.delete(bus, stream, await jetstream.store(bus, f"{subject}.large", bytes(500_000)))
        small.append(await jetstream.store(bus, f"{subject}.{number}-{len(small)}", b""))
    await jetstream.delete_all(bus, stream, small[:-1])


async def test_ends_of_jobs_and_changed_documents_are_kept_and_all_is_removed_in_its_time(cluster):
    broker, now = cluster.nats(), time.time()
    async with bus_on(cluster) as bus:
        jobs = Jobs(bus, Storage, LIMITS)
        await (stream := jobs.stream_of("t")).make()
        await write_until_file(2, cluster, bus, stream.name, stream.prefix + "filler")
        running = [await jobs.submit("t", JobRequest("m", "/")) for _ in NAMES]
        documents = [Document("file", name, b"old", now + HOUR) for name in NAMES]
        for job, document in zip(running, documents, strict=True):
            await jobs.change(job, JobState(JobStatus.RUNNING))
            await jobs.documents.put("t", document)
            await jobs.queue.delete(job.submission.entry)
        await write_until_file(10, cluster, bus, stream.name, stream.prefix + "filler")
        for job, document in zip(running, documents, strict=True):
            await jobs.end(job, JobState(JobStatus.SUCCEEDED, body=b"result"))
            document.data = b"new"
            await jobs.documents.put("t", document)
        broker.kill()
    cluster.nats()
    async with bus_on(cluster) as bus:
        jobs = Jobs(bus, Storage, LIMITS)
        assert [(await jobs.get("t", job.id)).state.body for job in running] == [b"result"] * len(NAMES)
        assert [(await jobs.documents.get("t", "file", name)).data for name in NAMES] == [b"new"] * len(NAMES)
        await jobs.documents.delete("t", documents.pop())
        assert [document.id for document in await jobs.documents.all("t")] == list(NAMES[:-1])
        # The broker may have forgotten the removal of a filler too.
        fillers = [one.sequence async for part in jobs.stream_of("t").scan("filler.>") for one in part]
        await jetstream.delete_all(bus, stream.name, fillers)
        janitor = Janitor(jobs)
        for hours in 2, 4, 6:
            await janitor.sweep(now + hours * HOUR)
        assert not await tenants_with_jobs(bus)


async def test_the_latest_usage_is_kept(cluster):
    broker, day = cluster.nats(), usage_store.today()
    async with bus_on(cluster) as bus:
        pages, filler = [usage_store.UsagePage(day) for _ in NAMES], bus.names.internal("usage", "no-day")
        stream = bus.names.usage_stream
        await usage_store.ensure(bus, Storage(), 1)
        for number in 2, 10:
            await write_until_file(number, cluster, bus, stream, filler)
            for page in pages:
                page.rows["t", "m"] = [number]
                await page.store(bus)
        # Nothing waits for the removal of the pages that these replace.
        async with asyncio.timeout(PATIENCE):
            while (await jetstream.call(bus, f"STREAM.INFO.{stream}"))["state"]["messages"] != len(pages) + 2:
                pass
        broker.kill()
    cluster.nats()
    async with bus_on(cluster) as bus:
        assert [rows async for rows in usage_store.read_rows(bus, day, day)] == [[["t", "m", 10]]] * len(pages)


async def test_a_catalog_record_that_is_written_again_after_a_kill_is_kept_from_then_on(cluster):
    async def store(bus, number, names=NAMES, **options):
        for name in names:
            await Records(bus, print).store({"per_second": number}, "capacity", name, **options)

    broker = cluster.nats()
    async with bus_on(cluster) as bus:
        await Records(bus, print).make_room_for(Storage(), DesiredState())
        for number in 2, 10:
            await write_until_file(
                number, cluster, bus, bus.names.catalog_stream, bus.names.internal("witness", "filler")
            )
            await store(bus, number)
        broker.kill()
    broker = cluster.nats()
    async with bus_on(cluster) as bus:
        # What a worker does when it has connected again, and then what the scheduler does.
        await store(bus, 10, NAMES[:4], if_missing=True)
        await Records(bus, print).remove_hidden()
        await store(bus, 10, NAMES[4:])
    broker.stop()
    cluster.nats()
    async with bus_on(cluster) as bus:
        await (records := Records(bus, lambda _: None)).load()
        assert {key: record["per_second"] for key, record in records.by_key.items()} == {
            f"capacity.{name}": 10 for name in NAMES
        }
