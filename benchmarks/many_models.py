"""More models than memory. Memory is the proportional set size of every process, the brokers' included."""

import argparse
import asyncio
import contextlib
import itertools
import os
import shlex
import statistics
import sys
import time
from functools import partial
from subprocess import PIPE

import aiohttp
import numpy as np
import psutil
import servers
import uvloop
from load import describe
from many_models_work import LruLoader, call, closed_loop, repository

ZIPF_MODELS, CALLERS = 120, 8


class Contender:
    def __init__(self, server, session):
        self.seconds_to_ready, self.session, self.call = server.seconds_to_ready, session, partial(call, session)
        self.server, self._top = server, psutil.Process(server.process.pid)

    def _total(self, measure):
        total = 0
        for process in (self._top, *self._top.children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError):
                total += measure(process)
        return total

    def mebibytes(self):
        return self._total(lambda process: process.memory_full_info().pss) / (1 << 20)

    def instances(self):
        return self._total(lambda process: "instance" in process.cmdline())

    def cpu_seconds(self):
        """By the clock that clock_getcpuclockid(3) names, with that of the children that have ended."""
        return self._total(lambda p: time.clock_gettime((~p.pid << 3) | 2) + sum(p.cpu_times()[2:4]))

    async def with_peak(self, work):
        """The result of some work, and the most memory that was seen meanwhile."""
        task, peak = asyncio.ensure_future(work), 0
        while not task.done():
            peak = max(peak, await asyncio.to_thread(self.mebibytes))
            await asyncio.wait([task], timeout=0.5)
        return task.result(), peak

    async def rate(self, numbers, callers, seconds, ask=None):
        started = time.monotonic()
        latencies = await closed_loop(ask or self.call, numbers, callers, seconds)
        return len(latencies) / (time.monotonic() - started), latencies


@contextlib.asynccontextmanager
async def contender(starting):
    with starting as server:
        async with aiohttp.ClientSession(server.url) as session:
            yield Contender(server, session)


def fleet(options, folder, budget=""):
    flags = shlex.split(options.flags) or (["--memory-budget", budget] if budget else [])
    return contender(servers.inferfleet(folder, *flags))


async def thousand(options):
    async with fleet(options, repository("tiny", count := options.models or 1000), "512MiB") as ours:
        rate, _ = await ours.rate(range(count), CALLERS, float("inf"))
        # Until the last sweepers have ended, and their queues have been removed.
        await asyncio.sleep(12)
        before = ours.cpu_seconds()
        await asyncio.sleep(6)
        idle = (ours.cpu_seconds() - before) / 6
        return (
            f"{count} models are ready in {ours.seconds_to_ready:.1f} s and all called in {count / rate:.1f} s; then "
            f"{ours.instances()} are loaded, and the fleet has {ours.mebibytes():.0f} MiB "
            f"and idles at {idle:.1%} of a core"
        )


async def cold(options):
    async with fleet(options, repository("tiny", count := options.models or 200), "512MiB") as ours:
        loaded, numbers, latencies = ours.instances(), reversed(range(count)), []
        first = await ours.call(next(numbers))
        for number in itertools.islice(numbers, 40):
            await asyncio.sleep(0.1)
            latencies.append(await ours.call(number))
        together = await asyncio.gather(*map(ours.call, itertools.islice(numbers, 60)))
        return (
            f"{statistics.median(latencies) * 1e3:.0f} ms at the median, {max(latencies) * 1e3:.0f} ms at the most and "
            f"{first * 1e3:.0f} ms for the first; 60 at once in {max(together):.2f} s ({loaded} were loaded before)"
        )


async def zipf_traffic(contender, options, ask=None):
    """Returns the rate, the peak of memory, and a description. The models' popularity falls as 1 / rank."""
    shares = 1 / np.arange(1, ZIPF_MODELS + 1)
    numbers = iter(np.random.default_rng(0).choice(ZIPF_MODELS, 1_000_000, p=shares / shares.sum()).tolist())
    await contender.rate(numbers, CALLERS, options.seconds / 3, ask)
    (rate, latencies), peak = await contender.with_peak(contender.rate(numbers, CALLERS, options.seconds, ask))
    median, p99 = np.percentile(latencies, [50, 99]) * 1e3
    return rate, peak, f"{rate:.1f}/s with no failure, median {median:.0f} ms, p99 {p99:.0f} ms, peak {peak:.0f} MiB"


async def our_zipf(options):
    async with fleet(options, repository("16mb", ZIPF_MODELS), "400MiB") as ours:
        return await zipf_traffic(ours, options)


async def zipf(options):
    return (await our_zipf(options))[2]


async def triton(options):
    """Triton may hold as many models as fit in the peak of our whole fleet."""
    our_rate, memory, ours = await our_zipf(options)
    starting = servers.triton(repository("16mb", ZIPF_MODELS, "triton"), "--model-control-mode=explicit")
    async with contender(starting) as theirs:
        loader, sizes = LruLoader(theirs.session, ZIPF_MODELS), []
        for number in range(4):
            await loader.call(number)
            sizes.append(theirs.mebibytes())
        loader.capacity = len(sizes) + round((memory - sizes[-1]) / ((sizes[-1] - sizes[1]) / 2))
        rate, _, described = await zipf_traffic(theirs, options, loader.call)
    return f"{our_rate / rate:.1f}x. Ours: {ours}. Triton, with {loader.capacity} loaded: {described}"


async def alternate(options, first, second):
    """Describes the second measure over the first, from rounds that take each in turn."""
    seconds = options.seconds / options.rounds / 2
    pairs = [(await first(seconds), await second(seconds)) for _ in range(options.rounds + 1)][1:]
    return describe([b / a for a, b in pairs]), statistics.median(a for a, _ in pairs)


async def compare_rates(options, first, second, busy):
    async def rate(ours, seconds):
        rates = await asyncio.gather(*(ours.rate(itertools.repeat(number), 2, seconds) for number in range(busy)))
        return sum(rate for rate, _ in rates)

    async with fleet(options, first) as one, fleet(options, second) as other:
        return await alternate(options, partial(rate, one), partial(rate, other))


async def busy(options):
    ratio, alone = await compare_rates(options, repository("busy", 1), repository("busy", 8), busy=1)
    return f"beside seven idle models, {ratio} its rate alone, {alone:.0f}/s"


async def all_busy(options):
    ratio, best = await compare_rates(options, repository("busy", 8, "one-thread"), repository("busy", 8), busy=8)
    return f"eight busy models have {ratio} the rate that they have with one thread each, {best:.0f}/s"


async def in_turn(options):
    async def cpu_each(ours, count, seconds):
        before = ours.cpu_seconds()
        answered = len(await closed_loop(ours.call, itertools.cycle(range(count)), CALLERS, seconds))
        return (ours.cpu_seconds() - before) / answered

    async with fleet(options, repository("tiny", 10)) as few, fleet(options, repository("tiny", 100)) as many:
        ratio, cpu = await alternate(options, partial(cpu_each, few, 10), partial(cpu_each, many, 100))
    return f"with 100 models a request takes {ratio} the CPU that it takes with 10, {cpu * 1e6:.0f} µs"


async def growth(options):
    figures, most = [], options.models or 10_000
    for count in (most // 10, most):
        async with fleet(options, repository("tiny", count), "512MiB") as ours:
            await ours.call(count - 1)
            figures.append(f"{count} models are ready in {ours.seconds_to_ready:.1f} s and {ours.mebibytes():.0f} MiB")
    return "; ".join(figures)


async def watching(options):
    """The time and size of each way of looking at a fleet, just after every model was called."""
    starting = servers.inferfleet(repository("tiny", count := options.models or 1000), "--memory-budget", "512MiB")
    async with contender(starting) as ours:

        async def fetch(url):
            async with ours.session.get(url) if url.startswith("/") else aiohttp.request("GET", url) as response:
                return f"{len(await response.read()) / 1e3:,.0f} kB ({response.content_length / 1e3:,.0f} sent)"

        async def run(command):
            flags = command, "--nats-url", f"nats://127.0.0.1:{ours.server.nats_port}"
            process = await asyncio.create_subprocess_exec(sys.executable, "-m", "inferfleet.cli", *flags, stdout=PIPE)
            return f"{len((await process.communicate())[0].splitlines())} lines"

        urls = "/v2/fleet/status", "/openapi.json", f"http://127.0.0.1:{ours.server.metrics_port}/metrics"
        await ours.rate(range(count), CALLERS, float("inf"))
        figures = []
        for look, what in [*((fetch, url) for url in urls), (run, "status"), (run, "doctor")]:
            seconds, size = [], ""
            for _ in range(3):
                # The gateway keeps a summary for a second.
                await asyncio.sleep(1.1 * (what == urls[0]))
                started, size = time.monotonic(), await look(what)
                seconds.append(time.monotonic() - started)
            figures.append(f"{what.rpartition('/')[2]} {statistics.median(seconds):.2f} s and {size}")
        return "; ".join(figures)


def main():
    rows = {row.__name__: row for row in (thousand, cold, zipf, triton, busy, all_busy, in_turn, growth, watching)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--seconds", type=float, default=15, help="of traffic")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", type=int, help="for the rows thousand, cold, growth and watching")
    parser.add_argument("--flags", default="", help="for `up`, in place of the row's --memory-budget")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in options.rows:
        print(f"{name}: {uvloop.run(rows[name](options))}", flush=True)


if __name__ == "__main__":
    main()
