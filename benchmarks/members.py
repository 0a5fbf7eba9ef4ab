"""What a fleet's own work costs as its members grow, and what callers see when a NATS node is killed.

A scheduler, a gateway for every 100 members, and workers with an instance each of a model that sleeps for 50 ms. One
worker in 100 has it under the name `hot`, and gets most requests; the others have it as `rare`, except for a third that
are `spare` and have none. A small machine could neither hold an instance for each nor keep all of them busy.
"""

import argparse
import asyncio
import itertools
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

# The roles are forked from this process, so it must have no threads.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import aiohttp
import psutil
import uvloop
from members_fleet import cpu_seconds, get, running

# Longer than a process goes on measuring itself after work.
_SETTLING_SECONDS = 4


class Load:
    """Requests at a steady rate, whether or not earlier ones have been answered, spread over the gateways."""

    def __init__(self, session, ports):
        self._session, self._ports = session, itertools.cycle(ports)
        self.calls = []

    async def run(self, rate):
        started = time.monotonic()
        for number in itertools.count():
            await asyncio.sleep(started + number / rate - time.monotonic())
            self.calls.append(asyncio.create_task(self._call(number)))

    async def _call(self, number):
        """Returns the outcome, and when it began and ended."""
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 16], "data": [number] * 16}]}
        model = "hot" if number % 50 else "rare"
        url, began = f"http://127.0.0.1:{next(self._ports)}/v2/models/{model}/infer", time.monotonic()
        async with self._session.post(url, json=body) as response:
            answer = await response.json()
        outcome = answer.get("error") or ("right" if answer["outputs"][0]["data"] == [number + 1] * 16 else "wrong")
        return outcome, began, time.monotonic()

    async def over(self, seconds):
        """Describes the requests of the next seconds."""
        first = len(self.calls)
        await asyncio.sleep(seconds)
        outcomes, began, ended = zip(*await asyncio.gather(*self.calls[first:]), strict=True)
        times = [end - start for start, end in zip(began, ended, strict=True)]
        pause = max(later - earlier for earlier, later in itertools.pairwise(sorted(ended)))
        return (
            f"{dict(Counter(outcomes))}; median {median(times) * 1e3:.0f} ms, slowest {max(times):.2f} s, "
            f"longest pause {pause:.2f} s"
        )


def deliveries(fleet):
    """By connection of a role: its role, and the messages and bytes that the brokers have delivered to it."""
    return {
        (node, one["cid"]): (one["name"].split()[1], one["out_msgs"], one["out_bytes"])
        for node in fleet.nodes
        for one in get(node, "/connz?limit=10000")["connections"]
        if one["name"].split()[1] in ("scheduler", "gateway", "worker")
    }


async def costs(fleet, seconds):
    """Describes CPU in thousandths of a core, and deliveries a second. Of several in one role, it takes the median."""
    groups = {"scheduler": [fleet.scheduler], "gateway": fleet.gateways.values(), "brokers": fleet.nodes.values()}
    for kind, processes in (("worker", fleet.workers), ("instance", fleet.instances)):
        for pid, model in processes.items():
            groups.setdefault(f"{model} {kind}", []).append(pid)

    def read():
        return time.monotonic(), {pid: cpu_seconds(pid) for pids in groups.values() for pid in pids}, deliveries(fleet)

    began, cpu, heard = await asyncio.to_thread(read)
    await asyncio.sleep(seconds)
    ended, cpu_after, heard_after = await asyncio.to_thread(read)
    used = {role: [1e3 * (cpu_after[p] - cpu[p]) / (ended - began) for p in pids] for role, pids in groups.items()}
    rates = [
        (role, (messages - heard[key][1]) / (ended - began), (size - heard[key][2]) / (ended - began))
        for key, (role, messages, size) in heard_after.items()
        if key in heard
    ]
    shares = [f"{role} {(sum if role == 'brokers' else median)(own):.1f}" for role, own in used.items()]
    each = [f"{role} {median(n for r, n, _ in rates if r == role):.1f}" for role in ("scheduler", "gateway", "worker")]
    return (
        f"millicores: {', '.join(shares)}, all {sum(map(sum, used.values())):.0f}. Messages a second to roles: "
        f"{sum(n for _, n, _ in rates):,.0f} ({sum(size for *_, size in rates) / 1e3:,.0f} kB); {', '.join(each)}"
    )


async def look(session, gateway, url):
    """Describes the median of three looks. The gateway's CPU includes its other work meanwhile."""
    looks, body = [], b""
    for _ in range(3):
        # The gateway keeps a summary for a second.
        await asyncio.sleep(1.1)
        began, cpu = time.monotonic(), cpu_seconds(gateway)
        async with session.get(url, raise_for_status=True) as response:
            body = await response.read()
        looks.append((time.monotonic() - began, cpu_seconds(gateway) - cpu))
    seconds, cpu = map(median, zip(*looks, strict=True))
    return f"{seconds * 1e3:.0f} ms, {cpu * 1e3:.0f} ms of the gateway's CPU, {len(body) / 1e3:.0f} kB"


async def measure(fleet, rate, seconds):
    port, gateway = list(fleet.gateways.items())[-1]
    await asyncio.sleep(_SETTLING_SECONDS)
    print("  idle:", await costs(fleet, seconds / 6))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        load = Load(session, fleet.gateways)
        calling = asyncio.create_task(load.run(rate))
        # An instance's first request costs more than its later ones.
        await asyncio.sleep(seconds / 2)
        spent, answers = await asyncio.gather(costs(fleet, seconds / 2), load.over(seconds / 2))
        print(f"  at {rate:g} requests a second: {spent}\n  answers: {answers}")
        print("  status:", await look(session, gateway, f"http://127.0.0.1:{port}/v2/fleet/status"))
        print("  metrics:", await look(session, gateway, f"http://127.0.0.1:{fleet.metrics_port}/metrics"))
        around = asyncio.create_task(load.over(1 + max(15, seconds / 3)))
        await asyncio.sleep(1)
        await asyncio.to_thread(fleet.kill_queue_leader)
        print("  with the queue's node killed:", await around)
        print("  logged:", fleet.logged())
        calling.cancel()
        await asyncio.gather(*load.calls)
    status = get(port, "/v2/fleet/status")
    print(f"  then: {status['roles']}, of which {len(status['silent'])} did not answer")


def write_models(repository):
    for name in ("hot", "rare"):
        shutil.copytree(Path(__file__).parent / "models/sleeper", repository / name)
    return repository


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--seconds", type=float, default=20, help="of load")
    parser.add_argument("--rate", type=float, default=0.05, help="requests a second for each member")
    parser.add_argument("--flags", default="", help="for the workers")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    for members in options.members:
        began, free = time.monotonic(), psutil.virtual_memory().available
        with (
            tempfile.TemporaryDirectory() as folder,
            running(Path(folder), write_models(Path(folder, "models")), members, shlex.split(options.flags)) as fleet,
        ):
            taken = (free - psutil.virtual_memory().available) / (1 << 30)
            print(f"{members} members, ready in {time.monotonic() - began:.0f} s and {taken:.1f} GiB")
            uvloop.run(measure(fleet, members * options.rate, options.seconds))


if __name__ == "__main__":
    main()
