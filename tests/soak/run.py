"""Runs `inferfleet up` under mixed traffic, and fails unless each process is flat once it has warmed up."""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import msgpack
import psutil

from inferfleet.runtime.queue.stream_marks import MOST_NOTES
from soak.errands import ERRANDS, Callers, write_models
from soak.flatness import Sample, ends_of, growth_in
from support.processes import Cluster
from support.waiting import PATIENCE

_SAMPLES = 360


def processes_of(up):
    instances = {line["pid"]: f"instance {line['model']}" for line in up.events("instance is ready")}
    named = {"up": psutil.Process(up.pid)}
    for child in up.descendants():
        name = child.cmdline()[-1] if "inferfleet.cli" in child.cmdline() else child.name()
        named[instances.get(child.pid, name)] = child
    return named


def sample_of(process):
    memory = process.memory_info()
    # Libraries' pages come and go with the page cache.
    return Sample((memory.rss - memory.shared) / 2**20, process.num_fds())


async def soak(fleet, processes, seconds, errands):
    """Returns each process's samples, how often each errand ran, and what went wrong."""
    samples, runs, faults = defaultdict(list), Counter(), Counter()
    began = time.monotonic()

    async def repeat(callers, errand):
        dice = random.Random(errand.__name__)
        while time.monotonic() < began + seconds:
            try:
                await asyncio.wait_for(errand(callers, dice), 2 * PATIENCE)
            except Exception as error:
                faults[f"{errand.__name__}, line {line_of(error, errand)}: {error!r:.200}"] += 1
            runs[errand.__name__] += 1
            await asyncio.sleep(ERRANDS[errand] * dice.uniform(0.5, 1.5))

    async def watch():
        for number in range(1, _SAMPLES + 1):
            await asyncio.sleep(began + seconds * number / _SAMPLES - time.monotonic())
            for name, process in processes.items():
                samples[name].append(sample_of(process))
            if number % (_SAMPLES // 10) == 0:
                total = sum(own[-1].mebibytes for own in samples.values())
                print(f"{number / _SAMPLES:4.0%} {runs.total():9,} errands {total:6.0f} MiB", flush=True)

    async with Callers.of(fleet) as callers:
        await fill_the_stream_start_marks(callers.producer.connection)
        await asyncio.gather(watch(), *(repeat(callers, errand) for errand in errands))
    return samples, runs, [f"{count} times: {fault}" for fault, count in faults.most_common()]


async def fill_the_stream_start_marks(connection):
    """The broker keeps the newest so many. At this rate they would take hours to fill, and look like a leak."""
    note = msgpack.packb({"format": 1, "instance": "host-123456/streamer/1/0", "stored_at": time.time()})
    for number in range(2 * MOST_NOTES):
        send = connection.request if number % 1000 == 999 else connection.publish
        await send(f"inferfleet.fleet.begun.streamer.{10**6 + number}", note)


def line_of(error, errand):
    place = error.__traceback__
    while place and place.tb_frame.f_code is not errand.__code__:
        place = place.tb_next
    return place.tb_lineno if place else "unknown"


def report(samples, runs):
    yield ", ".join(f"{name} {count:,}" for name, count in runs.items())
    yield f"{'':20} {'MiB, warm':>10} {'at the end':>10} {'descriptors':>12} {'at the end':>10}"
    for name, own in samples.items():
        early, late = ends_of(own)
        memory = f"{early.mebibytes:10.1f} {late.mebibytes:10.1f}"
        yield f"{name:20} {memory} {early.descriptors:12.0f} {late.descriptors:10.0f}"


def main():
    by_name = {errand.__name__: errand for errand in ERRANDS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--only", nargs="+", choices=by_name, default=by_name, help="to find which errand leaks")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as fleet:
        write_models(fleet.repository)
        processes = processes_of(fleet.up("--grpc-port", fleet.grpc_port))
        errands = [by_name[name] for name in options.only]
        samples, runs, problems = asyncio.run(soak(fleet, processes, options.minutes * 60, errands))
    problems += [problem for name, own in samples.items() for problem in growth_in(name, own)]
    print(*report(samples, runs), *problems[:30], f"{len(problems)} problems", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
