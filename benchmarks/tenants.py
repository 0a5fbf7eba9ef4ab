"""Tenants that compete for a model of 20 ms a request. Each caller sends its next request when it has its answer."""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import servers
import uvloop
from load import describe

from inferfleet.client import AsyncClient

MODEL_SECONDS, WARM_UP_SECONDS, MANY = 0.02, 3, 1000
KEYS = "infer flood\ninfer quiet\ninfer heavy weight=3\ninfer light\n" + "".join(f"infer t{n}\n" for n in range(MANY))
PIPELINE = """platform: "ensemble"
input [ { name: "x" data_type: TYPE_FP32 dims: [ 1 ] } ] output [ { name: "y" data_type: TYPE_FP32 dims: [ 1 ] } ]
ensemble_scheduling { step {
    model_name: "timed" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""


@contextlib.asynccontextmanager
async def over_http(server, keys, model, seconds):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.url).port)
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [seconds]}]})

    async def call():
        head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {next(keys)}\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        answer = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        assert b"outputs" in answer, answer

    with contextlib.closing(writer):
        yield call


@contextlib.asynccontextmanager
async def over_nats(server, keys, model, seconds):
    async with AsyncClient(f"nats://127.0.0.1:{server.nats_port}", api_key=next(keys)) as client:
        yield lambda: client.infer(model, {"x": np.float32([seconds])})


def cpu_seconds(server):
    family = [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children(recursive=True)]
    return sum(thread.user_time + thread.system_time for process in family for thread in process.threads())


async def compete(server, duration, groups, route=over_http, model="timed"):
    """`groups` has each one's keys, callers and seconds a request. Gives each one's latencies, and the fleet's CPU."""
    latencies, is_counted = [[] for _ in groups], False

    async def caller(own, keys, seconds):
        async with route(server, keys, model, seconds) as call:
            while True:
                started = time.monotonic()
                await call()
                if is_counted:
                    own.append(time.monotonic() - started)

    async with asyncio.TaskGroup() as tasks:
        callers = [
            tasks.create_task(caller(own, cycle, seconds))
            for own, (keys, count, seconds) in zip(latencies, groups, strict=True)
            for cycle in [itertools.cycle(keys)] * count
        ]
        await asyncio.sleep(WARM_UP_SECONDS)
        is_counted, before = True, cpu_seconds(server)
        await asyncio.sleep(duration)
        used = cpu_seconds(server) - before
        for task in callers:
            task.cancel()
    # For the cancelled to leave the queue.
    await asyncio.sleep(1)
    return latencies, used


async def flood(server, duration, **options):
    (many, few), _ = await compete(
        server, duration, [(["flood"], 100, MODEL_SECONDS), (["quiet"], 1, MODEL_SECONDS)], **options
    )
    p95, busy = np.percentile(few, 95) / MODEL_SECONDS, (len(many) + len(few)) * MODEL_SECONDS / duration
    return f"the quiet one's p95 is {p95:.1f} times the model's time, and the model is {busy:.0%} busy"


async def shares(server, duration, *groups, **options):
    latencies, _ = await compete(server, duration, groups, **options)
    first, second = (len(own) * seconds for own, (_, _, seconds) in zip(latencies, groups, strict=True))
    return f"the model's time is {first / second:.2f} to 1, and it is {(first + second) / duration:.0%} busy"


async def many_tenants(server, duration, rounds):
    async def cpu_each(count):
        (answers,), used = await compete(server, duration, [([f"t{n}" for n in range(count)], 64, MODEL_SECONDS)])
        return used / len(answers)

    pairs = [(await cpu_each(1), await cpu_each(MANY)) for _ in range(rounds)]
    one = statistics.median(first for first, _ in pairs)
    return (
        f"{describe([second / first for first, second in pairs])} the CPU of one tenant's request, {one * 1e3:.1f} ms"
    )


def main():
    weights = (["heavy"], 8, MODEL_SECONDS), (["light"], 32, MODEL_SECONDS)
    sizes = (["flood"], 16, 4 * MODEL_SECONDS), (["light"], 16, MODEL_SECONDS)
    rows = {
        "flood": flood,
        "flood-nats": lambda *given: flood(*given, route=over_nats),
        "flood-ensemble": lambda *given: flood(*given, model="pipeline"),
        "weights": lambda *given: shares(*given, *weights),
        "weights-nats": lambda *given: shares(*given, *weights, route=over_nats),
        "sizes": lambda *given: shares(*given, *sizes),
        "many": lambda *given: many_tenants(*given, options.rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--instances", type=int, default=1)
    options = parser.parse_args()
    with servers.repository_of("timed") as repository:
        config = Path(repository, "timed", "config.pbtxt")
        config.write_text(config.read_text().replace("count: 1", f"count: {options.instances}"))
        Path(repository, "pipeline", "1").mkdir(parents=True)
        Path(repository, "pipeline", "config.pbtxt").write_text(PIPELINE)
        (keys := Path(repository, "keys")).write_text(KEYS)
        with servers.inferfleet(repository, "--api-keys", keys) as server:
            for name in options.rows:
                print(f"{name}: {uvloop.run(rows[name](server, options.seconds))}", flush=True)


if __name__ == "__main__":
    main()
