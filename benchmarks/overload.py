"""Open-loop load on a model of known capacity, beside real Triton. Callers send their deadline, and hang up at it."""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import time
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import servers
import uvloop

CAPACITY, DEADLINE = 200, 0.25
# Triton ignores a request's timeout unless a policy allows it. This one suits this model and deadline.
TUNED = "default_queue_policy { max_queue_size: 24 default_timeout_microseconds: 150000 allow_timeout_override: true }"


async def call(port, idle, number):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 16], "data": [number] * 16}
    body = json.dumps({"inputs": [tensor], "parameters": {"timeout": int(DEADLINE * 1e6)}}).encode()
    writer = None
    try:
        async with asyncio.timeout(DEADLINE):
            reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
            writer.write(
                b"POST /v2/models/steady/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
                % (len(body), body)
            )
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            answer = json.loads(await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0])))
    except TimeoutError:
        if writer:
            writer.close()
        return "late"
    idle.append((reader, writer))
    if "error" in answer:
        return "refused"
    assert answer["outputs"][0]["data"] == [number + 1] * 16
    return "in time"


async def offer(port, rate, seconds, seed):
    """Poisson arrivals."""
    dice, idle, calls, started = random.Random(seed), [], [], time.monotonic()
    due = started
    while (due := due + dice.expovariate(rate)) < started + seconds:
        await asyncio.sleep(due - time.monotonic())
        calls.append(asyncio.ensure_future(call(port, idle, len(calls))))
    outcomes = Counter(await asyncio.gather(*calls))
    for _, writer in idle:
        writer.close()
    return outcomes


@contextlib.contextmanager
def serving(start, policy):
    with servers.repository_of("steady") as repository:
        config = Path(repository, "steady", "config.pbtxt")
        config.write_text(config.read_text().replace("dynamic_batching { }", f"dynamic_batching {{ {policy} }}"))
        with start(repository) as server:
            yield urlsplit(server.url).port


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=10)
    options = parser.parse_args()
    sides = {
        "inferfleet": (servers.inferfleet, ""),
        "Triton": (servers.triton, ""),
        "Triton, tuned": (servers.triton, TUNED),
    }
    for load in (0.8, 3):
        runs = {name: [] for name in sides}
        for seed in range(options.rounds):
            for name, side in sides.items():
                # A fresh server each time, so that no backlog and nothing learned carries over.
                with serving(*side) as port:
                    runs[name].append(uvloop.run(offer(port, load * CAPACITY, options.seconds, seed)))
        for name, outcomes in runs.items():
            shares = [outcome["in time"] / ((options.seconds + DEADLINE) * CAPACITY) for outcome in outcomes]
            print(
                f"{load}x capacity  {name:14} {statistics.median(shares):.0%} of capacity in time "
                f"({min(shares):.0%} to {max(shares):.0%})   {dict(sum(outcomes, Counter()))}",
                flush=True,
            )


if __name__ == "__main__":
    main()
