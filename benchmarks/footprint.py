"""`inferfleet up` with one small model: time to ready, memory after load, and CPU while idle."""

import statistics
import time
from pathlib import Path

import psutil
import servers
from beside_triton import body_of, small
from load import requests_per_second

RUNS, IDLE_SECONDS = 3, 10


def cpu_seconds(processes):
    # Finer than the kernel's 10 ms ticks.
    files = [file for process in processes for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def measure(repository):
    with servers.inferfleet(repository) as server:
        requests_per_second(f"{server.url}/v2/models/small/infer", body_of(small()[1]), 64, 3)
        top = psutil.Process(server.process.pid)
        family = [top, *top.children(recursive=True)]
        time.sleep(1)
        before = cpu_seconds(family)
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(family) - before) / IDLE_SECONDS
        return server.seconds_to_ready, sum(process.memory_info().rss for process in family) / 1e6, idle


def main():
    with servers.repository_of("small") as repository:
        ready, memory, idle = map(statistics.median, zip(*(measure(repository) for _ in range(RUNS)), strict=True))
    print(f"ready in {ready:.2f} s   {memory:.0f} MB resident in all   idle at {idle:.2%} of a core")


if __name__ == "__main__":
    main()
