"""A batch on a real broker, whose gateway dies after each of its writes in turn. The test stands in for the runner."""

import asyncio
import contextlib
import itertools
import json
import time
from types import SimpleNamespace

import pytest

from inferfleet.gateway.budget import Budget
from inferfleet.gateway.openai.batches.driver import drive_batch
from inferfleet.runtime.jobs.batches import batches_of, cancel_batch, keep_for_readers
from inferfleet.runtime.jobs.service import Jobs
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.nats.stream_setup import Storage
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.batches import BATCH, FILE, BatchRecord, FileRecord
from inferfleet.schemas.errors import QuotaExceeded
from inferfleet.schemas.jobs import GROUP, Document, JobLimits, JobState, JobStatus, Task, encode
from support.batch_files import EMBEDDINGS, embedding_lines

LINES = [*embedding_lines(["a"]), "broken", *embedding_lines(["b"]), *embedding_lines(["late"], "added")]
ID = "batch_1"


class Killed(BaseException):
    pass


class Gateway:
    """What the driver needs of a gateway. After `writes` of them, nothing more reaches the broker."""

    def __init__(self, bus, writes=None, models=("embedder",), **limits):
        self.jobs = Jobs(bus, Storage, JobLimits(max_job_storage=1 << 20, **limits))
        self.settings, self.budget = bus.settings, Budget(1 << 30)
        self.view = SimpleNamespace(require_specs=lambda: models)
        self._writes = writes
        calls = self.jobs.queue.calls
        calls.put, calls.delete = self._counted(calls.put), self._counted(calls.delete)

    def _counted(self, call):
        async def counted(*arguments):
            if self._writes == 0:
                raise Killed
            self._writes = self._writes and self._writes - 1
            return await call(*arguments)

        return counted


@pytest.fixture(scope="module")
def broker(shared_cluster):
    shared_cluster.nats()
    return shared_cluster


@pytest.fixture
async def bus(broker):
    await (bus := Bus(Settings(broker.nats_url), "test")).connect()
    yield bus
    await bus.close()


async def create(jobs, tenant, lines=LINES):
    writer, now = jobs.documents.writer(tenant, FILE, "input"), time.time()
    await writer.write("\n".join(lines).encode())
    # Its own time is over by when it is read.
    file = encode(FileRecord("input", "batch", 0, now))
    await jobs.documents.put(tenant, Document(FILE, "input", file, now, blob=await writer.close()))
    batch = BatchRecord(ID, EMBEDDINGS, "input", "24h", now, now + 600, 600)
    await jobs.documents.put(tenant, Document(BATCH, ID, encode(batch), now + 600))
    await keep_for_readers(jobs, tenant, "input")
    assert (await jobs.documents.get(tenant, FILE, "input")).kept_until > batch.expires_at


async def drive(gateway, jobs, tenant):
    """Runs a batch to its end. Each job answers with its own body."""
    while await drive_batch(gateway, Task(tenant, ID.encode(), 0)) is not None:
        for job in [job async for part in jobs.groups.members(tenant, ID) for job in part]:
            await jobs.end(job, JobState(JobStatus.SUCCEEDED, code=200, body=await jobs.body(job)))
            await jobs.queue.delete(job.submission.entry)


async def outcome(jobs, tenant):
    """The batch, and the lines of its files. Nothing else of it may be left."""
    (batch,) = await batches_of(jobs, tenant)
    assert not await jobs.documents.all(tenant, GROUP) and not [_ async for _ in jobs.groups.members(tenant, ID)]
    assert (await jobs.documents.get(tenant, FILE, "input")).kept_until == batch.created_at
    files = [await jobs.documents.get(tenant, FILE, name) for name in batch.file_ids]
    contents = [await jobs.blobs.read_whole(tenant, file.blob) if file else b"" for file in files]
    return batch, *([json.loads(line) for line in content.splitlines()] for content in contents)


async def test_each_line_stands_once_wherever_the_gateway_dies_and_whatever_its_successor_would_decide(bus):
    successor = Gateway(bus, models=("embedder", "added"))
    for writes in itertools.count():
        await create(jobs := successor.jobs, tenant := f"dies {writes}")
        try:
            await drive(Gateway(bus, writes), jobs, tenant)
            break
        except Killed:
            await drive(successor, jobs, tenant)
        batch, output, errors = await outcome(jobs, tenant)
        assert (batch.status, batch.completed, batch.failed) == ("completed", len(output), len(errors))
        assert sorted(str(line["custom_id"]) for line in output + errors) == ["None", "a", "b", "late"]
        assert [line["response"]["body"]["input"] for line in output] in (["a", "b"], ["a", "b", "late"])
    assert writes > 15


async def test_two_gateways_at_once_end_a_batch_as_one_does(bus):
    first, second = Gateway(bus), Gateway(bus)
    await create(first.jobs, "twice")
    await asyncio.gather(*(drive(one, one.jobs, "twice") for one in (first, second)), return_exceptions=True)
    await drive(first, first.jobs, "twice")
    _, output, errors = await outcome(first.jobs, "twice")
    assert [line["custom_id"] for line in output + errors] == ["a", "b", None, "late"]


async def test_a_batch_of_more_lines_than_may_wait_is_submitted_as_they_end(bus):
    gateway, texts = Gateway(bus, max_waiting_jobs=4), list("abcdefghij")
    await create(gateway.jobs, "few", embedding_lines(texts))
    await drive(gateway, gateway.jobs, "few")
    _, output, errors = await outcome(gateway.jobs, "few")
    assert [line["custom_id"] for line in output] == texts and not errors


async def test_lines_for_which_the_storage_has_no_more_room_go_into_the_error_file(bus):
    gateway = Gateway(bus, max_waiting_jobs=1)
    await create(jobs := gateway.jobs, "full", embedding_lines("abc"))
    await drive_batch(gateway, Task("full", ID.encode(), 0))
    await jobs.documents.writer("full", FILE, "other", is_result=True).write(bytes(1 << 20))
    await drive(gateway, jobs, "full")
    batch, output, errors = await outcome(jobs, "full")
    assert (batch.status, [line["custom_id"] for line in output + errors]) == ("completed", ["a", "b", "c"])
    assert [line["error"]["code"] for line in errors] == ["storage_limit_exceeded"] * 2


@pytest.mark.parametrize("count", [12, 30], ids=["only their copy", "the results themselves"])
async def test_a_batch_whose_results_do_not_fit_keeps_its_first_and_names_the_rest(bus, count):
    gateway, tenant, texts = Gateway(bus), f"large {count}", list(map(str, range(count)))
    await create(jobs := gateway.jobs, tenant, embedding_lines(texts))
    result = JobState(JobStatus.SUCCEEDED, code=200, body=json.dumps({"data": "x" * (1 << 20)}).encode())
    for _ in range(20):
        if await drive_batch(gateway, Task(tenant, ID.encode(), 0)) is None:
            break
        # A runner would wait for room.
        with contextlib.suppress(QuotaExceeded):
            for job in [job async for part in jobs.groups.members(tenant, ID) for job in part]:
                if not job.status.has_ended:
                    await jobs.end(job, result)
    batch, output, errors = await outcome(jobs, tenant)
    assert (batch.status, batch.completed, batch.failed) == ("completed", len(output), len(errors))
    assert len(output) >= 6 and [line["custom_id"] for line in output + errors] == texts
    for problem in (*batch.describe()["errors"]["data"], *(line["error"] for line in errors)):
        assert problem["code"] == "storage_limit_exceeded" and "--max-job-storage" in problem["message"]


async def test_a_batch_that_is_cancelled_before_its_check_runs_nothing_and_lists_every_line(bus):
    await create((gateway := Gateway(bus)).jobs, "early")
    await cancel_batch(gateway.jobs, "early", ID)
    await drive(gateway, gateway.jobs, "early")
    batch, output, errors = await outcome(gateway.jobs, "early")
    codes = ["batch_cancelled", "invalid_json_line", "batch_cancelled", "model_not_found"]
    assert (batch.status, output, [line["error"]["code"] for line in errors]) == ("cancelled", [], codes)
