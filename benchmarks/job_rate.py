"""Many small jobs through one gateway: how fast they are accepted and run, and what they do to another tenant's."""

import argparse
import asyncio
import contextlib
import json
import statistics
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import servers
import uvloop

BODY = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 16], "data": [1] * 16}]})
SUBMITTERS = 128
# Holds the model up until every job has been accepted.
GATED = """
import os, time

class TritonPythonModel(TritonPythonModel):
    def execute(self, requests):
        while os.path.exists(%r):
            time.sleep(0.05)
        return super().execute(requests)
"""


@contextlib.asynccontextmanager
async def caller(server, key):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.url).port)

    async def call(line, prefer="", body=""):
        head = f"{line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\nPrefer: {prefer}\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        said = (await reader.readuntil(b"\r\n\r\n")).lower()
        answer = await reader.readexactly(int(said.partition(b"content-length:")[2].split()[0]))
        assert said.startswith(b"http/1.1 20"), answer
        return json.loads(answer or b"{}")

    with contextlib.closing(writer):
        yield call


async def submit(call):
    return (await call("POST /v2/models/small/infer", "respond-async", BODY))["id"]


async def finish(call, job):
    assert (await call(f"GET /v2/jobs/{job}", "wait=600"))["status"] == "succeeded"


def cpu_and_memory(server):
    parts = psutil.Process(server.process.pid).children()
    named = {"nats" if "nats" in part.name() else part.cmdline()[-1]: part for part in parts}
    return {
        name: (sum(named[name].cpu_times()[:2]), named[name].memory_info().rss >> 20) for name in ("gateway", "nats")
    }


@contextlib.contextmanager
def timed(server, what, count):
    before, started = cpu_and_memory(server), time.monotonic()
    yield
    rate, after = count / (time.monotonic() - started), cpu_and_memory(server)
    costs = [
        f"{name} {(cpu - before[name][0]) / count * 1e6:.0f} us and {mib} MiB" for name, (cpu, mib) in after.items()
    ]
    print(f"{what} {rate:.0f} a second; {', '.join(costs)}", flush=True)


async def measure(server, gate, count):
    async def submitter():
        async with caller(server, "flood") as call:
            return [await submit(call) for _ in range(count // SUBMITTERS)][-1]

    async def visitor(waits):
        async with caller(server, "few") as call:
            while True:
                await asyncio.sleep(0.5)
                started = time.monotonic()
                await finish(call, await submit(call))
                waits.append(time.monotonic() - started)

    async with caller(server, "flood") as call, asyncio.TaskGroup() as tasks:
        with timed(server, "accepted", count):
            last = await asyncio.gather(*[submitter() for _ in range(SUBMITTERS)])
        started = time.monotonic()
        await call("GET /v2/jobs")
        print(f"a page of the list takes {time.monotonic() - started:.3f} s")
        gate.unlink()
        await finish(call, (await call("GET /v2/jobs?limit=1"))["jobs"][0]["id"])
        visiting = tasks.create_task(visitor(waits := []))
        with timed(server, "run", count):
            for job in last:
                await finish(call, job)
        visiting.cancel()
    print(f"another tenant's job meanwhile: median {statistics.median(waits):.3f} s, longest {max(waits):.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=102_400)
    options = parser.parse_args()
    with servers.repository_of("small") as repository:
        (keys := Path(repository, "keys")).write_text("infer flood\ninfer few\n")
        (gate := Path(repository, "gate")).touch()
        source = Path(repository, "small", "1", "model.py")
        source.write_text(source.read_text() + GATED % str(gate))
        with servers.inferfleet(repository, "--api-keys", keys, "--gateway-processes=1") as server:
            uvloop.run(measure(server, gate, options.jobs))


if __name__ == "__main__":
    main()
