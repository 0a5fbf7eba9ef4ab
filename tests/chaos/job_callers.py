"""Submits jobs, follows each to its end, and lists them again later. It notes what it is told, and judges nothing."""

import asyncio
import contextlib
import itertools
import json
import time
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from chaos.callers import HttpLink, header_in
from chaos.fleet import TENANTS
from inferfleet.client import InferenceError
from support.callers import body_of, floats_in

# A job that has not ended after this long is stuck.
PATIENCE_SECONDS = 120
# Over 1 MB each way.
LARGE_WIDTH = 300_000
_SUBMITTERS, _READERS = 48, 24


@dataclass(slots=True)
class Job:
    number: int
    kind: str
    tenant: str
    sent_at: float
    # Each that a 202 gave for its idempotency key.
    ids: set = field(default_factory=set)
    accepted_at: float = 0.0
    # When a cancel was answered with a record of a job that was cancelled and had not started.
    cancelled_unstarted_at: float = 0.0
    # Of its result, or of whatever kept it from having one.
    code: int = 0
    status: str = ""
    got: float | str | None = None
    read_at: float = 0.0


@dataclass
class Load:
    """The jobs of a run. The first two are a large one and one that kills its instance."""

    # Submitted, and not yet read.
    most_open: int = 3000
    large_every: int = 400
    has_batches: bool = True

    def kind_of(self, number):
        periods = {"large": self.large_every, "killer": 5000, "cancelled": 50, "raced": 10}
        return next((kind for offset, (kind, every) in enumerate(periods.items()) if number % every == offset), "plain")


class Gateways:
    """Sends a request to each gateway in turn, until one gives an answer other than 503."""

    def __init__(self, ports, first=0):
        self._links = [HttpLink(port) for port in ports[first % 2 :] + ports[: first % 2]]
        self.retries = 0

    async def call(self, *request):
        status, head, content = 0, "", b"no answer"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                for link in itertools.cycle(self._links):
                    with contextlib.suppress(InferenceError):
                        status, head, content = await link.call(*request)
                        if status != 503:
                            break
                    self.retries += 1
                    await asyncio.sleep(0.2)
        return status, head, content


class JobCallers:
    def __init__(self, fleet, retention, load):
        self.jobs, self.problems, self.resubmissions = [], [], 0
        # By id, each different end that a record has shown. Every job that was ever listed has an entry.
        self.ends = defaultdict(set)
        self._ports, self._retention, self._is_submitting = fleet.ports, retention, False
        self._room, self._accepted = asyncio.Semaphore(load.most_open), asyncio.Queue()
        self._kind_of = load.kind_of

    @contextlib.asynccontextmanager
    async def calling(self):
        self._is_submitting, all_read = True, asyncio.Event()
        async with asyncio.TaskGroup() as group:
            submitters = [group.create_task(self._submit_all(number)) for number in range(_SUBMITTERS)]
            readers = [group.create_task(self._read_all(number)) for number in range(_READERS)]
            for tenant in TENANTS:
                group.create_task(self._list_all(tenant, all_read))
            yield
            self._is_submitting = False
            await asyncio.gather(*submitters)
            for _ in readers:
                self._accepted.put_nowait(None)
            await asyncio.gather(*readers)
            all_read.set()

    async def _submit_all(self, number):
        usual, other = Gateways(self._ports, number), Gateways(self._ports, number + 1)
        while self._is_submitting:
            await self._room.acquire()
            count = len(self.jobs)
            self.jobs.append(job := Job(count, self._kind_of(count), TENANTS[count // 7 % 2], time.monotonic()))
            await asyncio.gather(
                *[self._submit(job, one) for one in ((usual, other) if job.kind == "raced" else (usual,))]
            )
            job.accepted_at = time.monotonic()
            if job.ids and job.kind == "cancelled":
                await self._cancel(job, other)
            self._accepted.put_nowait(job)

    async def _submit(self, job, gateways):
        body, data = {**body_of(-1 if job.kind == "killer" else job.number), "id": str(job.number)}, b""
        # Both tenants use each key.
        key = job.number // 14 * 7 + job.number % 7
        headers, retries = {"Prefer": "respond-async", "Idempotency-Key": key}, gateways.retries
        if job.kind == "large":
            data = (np.arange(LARGE_WIDTH, dtype="<f4") + job.number).tobytes()
            sizes = {"shape": [1, LARGE_WIDTH], "parameters": {"binary_data_size": len(data)}}
            body |= {"inputs": [{"name": "x", "datatype": "FP32", **sizes}], "parameters": {"binary_data_output": True}}
            headers["Inference-Header-Content-Length"] = len(json.dumps(body))
        data = json.dumps(body).encode() + data
        status, _, content = await gateways.call("POST", "/v2/models/quick/infer", job.tenant, data, headers)
        self.resubmissions += gateways.retries > retries
        if status == 202:
            job.ids.add(self._note(json.loads(content))["id"])
        else:
            job.code, job.got = status, content.decode()

    async def _cancel(self, job, gateways):
        status, _, content = await gateways.call("POST", f"/v2/jobs/{min(job.ids)}/cancel", job.tenant)
        if status == 200:
            if (record := self._note(json.loads(content)))["status"] == "cancelled" and not record["started_at"]:
                job.cancelled_unstarted_at = time.monotonic()
            elif not record["finished_at"]:
                self.problems.append(f"not cancelled: {record}")
        elif status != 404:
            self.problems.append(f"not cancelled: {job}: {status} {content}")

    async def _read_all(self, number):
        gateways = Gateways(self._ports, number)
        while job := await self._accepted.get():
            while job.ids:
                request = "GET", f"/v2/jobs/{min(job.ids)}/result", job.tenant, b"", {"Prefer": "wait=10"}
                job.code, head, content = await gateways.call(*request)
                job.status, job.read_at = header_in(head, "inferfleet-job-status"), time.monotonic()
                job.got = _value_in(job, head, content) if job.code == 200 else content.decode()
                if job.code != 202 or job.read_at > job.accepted_at + PATIENCE_SECONDS:
                    break
            self._room.release()

    async def _list_all(self, tenant, all_read):
        """Each pass begins where the one before the last ended, so it sees each job again after further faults."""
        gateways, starts, is_last = Gateways(self._ports), ["0", "0"], False
        while not is_last:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(all_read.wait(), self._retention / 4)
            after, is_last = starts[-2], all_read.is_set()
            while True:
                status, _, content = await gateways.call("GET", f"/v2/jobs?limit=200&after={after}", tenant)
                if status != 200:
                    self.problems.append(f"not listed: {status} {content}")
                    break
                for record in (page := json.loads(content))["jobs"]:
                    self.ends.setdefault(self._note(record)["id"], set())
                if not page["next"]:
                    break
                after = page["next"]
            starts.append(after)

    def _note(self, record):
        if record["finished_at"]:
            self.ends[record["id"]].add((record["status"], record["started_at"], record["finished_at"]))
        return record


def _value_in(job, head, content):
    """The first number of a result, or -1 if its id or its other numbers do not go with that."""
    length = int(header_in(head, "inference-header-content-length") or len(content))
    if (answer := json.loads(content[:length]))["id"] != str(job.number):
        return -1
    if job.kind != "large":
        return floats_in(answer)[0]
    y = np.frombuffer(content[length:], "<f4")
    return y[0].item() if np.array_equal(y, np.arange(LARGE_WIDTH) + y[0]) else -1
