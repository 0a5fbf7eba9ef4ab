"""A live caller beside thousands of background requests, on a model of 5 ms + 2 ms a row in batches of up to 64."""

import argparse
import asyncio
import contextlib
import json
import random
import re
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import servers
import uvloop

CAPACITY, WAITING, WARM_UP_SECONDS = 64 / 0.133, 2000, 2
BODY = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]})


@contextlib.asynccontextmanager
async def over_http(server, header=""):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.url).port)
    head = f"POST /v2/models/by_rows/infer HTTP/1.1\r\nHost: localhost\r\n{header}Content-Length: {len(BODY)}\r\n\r\n"

    async def call():
        writer.write((head + BODY).encode())
        said = (await reader.readuntil(b"\r\n\r\n")).lower()
        answer = await reader.readexactly(int(said.partition(b"content-length:")[2].split()[0]))
        assert said.startswith(b"http/1.1 20"), answer

    with contextlib.closing(writer):
        yield call


async def direct(server, tasks, _requests):
    """Calls that wait in the background lane, each of which is followed by another."""

    async def caller():
        async with over_http(server, "Prefer: background\r\n") as call:
            while True:
                await call()

    return [tasks.create_task(caller()) for _ in range(WAITING)]


async def stored(server, _tasks, requests):
    """Jobs, which are all submitted first."""

    async def submitter():
        async with over_http(server, "Prefer: respond-async\r\n") as call:
            for _ in range(requests // 50):
                await call()

    await asyncio.gather(*[submitter() for _ in range(50)])
    return []


async def rows_served(server):
    metrics = await asyncio.to_thread(
        lambda: servers.HTTP.open(f"http://127.0.0.1:{server.metrics_port}/metrics").read()
    )
    return float(re.search(rb"^nv_inference_count\S* (\S+)", metrics, re.M)[1]), time.monotonic()


async def measure(server, flood, pause, seconds, instances):
    """The live caller waits for `pause` on average between an answer and its next request. None means no caller."""
    latencies, chance = [], random.Random(0)
    async with asyncio.TaskGroup() as tasks, over_http(server) as call:
        callers = await flood(server, tasks, WAITING + round(CAPACITY * instances * (seconds + 10)))
        await asyncio.sleep(WARM_UP_SECONDS)
        before, started = await rows_served(server)
        while (now := time.monotonic()) < started + seconds and pause is not None:
            await call()
            latencies.append(time.monotonic() - now)
            await asyncio.sleep(pause * chance.uniform(0.9, 1.1) if pause > 1 else pause * chance.expovariate(1))
        await asyncio.sleep(started + seconds - time.monotonic())
        after, ended = await rows_served(server)
        for caller in callers:
            caller.cancel()
    share = f"the background has {(after - before - len(latencies)) / (ended - started) / CAPACITY / instances:.0%}"
    if not latencies:
        return share
    p50, p95, most = np.percentile(latencies, [50, 95, 100]) * 1e3
    return f"{share}; of {len(latencies)} live requests, p50 {p50:.0f} ms, p95 {p95:.0f} ms, longest {most:.0f} ms"


def main():
    floods, pauses = {"direct": direct, "jobs": stored}, {"none": None, "steady": 0.0, "random": 0.1, "seldom": 11.0}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--background", nargs="+", choices=floods, default=list(floods))
    parser.add_argument("--live", nargs="+", choices=pauses, default=["none", "steady", "random"])
    parser.add_argument("--seconds", type=int, default=15)
    parser.add_argument("--instances", type=int, default=1)
    options = parser.parse_args()
    with servers.repository_of("by_rows") as repository:
        config = Path(repository, "by_rows", "config.pbtxt")
        config.write_text(config.read_text().replace("count: 1", f"count: {options.instances}"))
        for flood in options.background:
            for live in options.live:
                with servers.inferfleet(repository) as server:
                    found = uvloop.run(measure(server, floods[flood], pauses[live], options.seconds, options.instances))
                print(f"{flood}, {live}: {found}", flush=True)


if __name__ == "__main__":
    main()
