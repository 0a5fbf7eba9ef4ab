"""Seeded runs. The seed fixes the faults and their order, though not how processes interleave."""

import argparse
import asyncio
import math
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from chaos import checker, eviction, jobs
from chaos.callers import Callers
from chaos.fleet import FAULTS, Fleet, shuffled_rounds
from chaos.job_callers import Load
from chaos.report import costs_of_faults
from support.processes import Cluster

TIMEOUT_SECONDS = 20


async def run(cluster, seed, requests, rounds, enough=math.inf):
    """Returns what went wrong, and a report. Beyond `enough` requests, the load is full only as each fault strikes."""
    fleet, dice = Fleet(cluster), random.Random(seed)
    stormy, calm = (Callers(fleet, random.Random(seed), TIMEOUT_SECONDS) for _ in range(2))
    stormy.enough = enough
    async with stormy.calling():
        faults = shuffled_rounds(FAULTS, dice, rounds, lambda: len(stormy.outcomes) < requests)
        episodes = await fleet.storm(faults, dice, stormy)
    counted, used = await settled_counts(cluster), await settled_usage(cluster)
    async with calm.calling():
        await asyncio.sleep(2)
    counted_later = await settled_counts(cluster)
    counted_later.subtract(counted)
    used_later = await settled_usage(cluster)
    used_later.subtract(used)
    problems = [
        *checker.check_answers(stormy.outcomes, episodes),
        *checker.check_answers(calm.outcomes, []),
        *checker.check_counters(counted, stormy.outcomes, len(episodes)),
        *checker.check_counters(counted_later, calm.outcomes, 0),
        *checker.check_usage(used, stormy.outcomes, len(episodes)),
        *checker.check_usage(used_later, calm.outcomes, 0),
        *checker.check_leaks(fleet, patience=TIMEOUT_SECONDS + 15),
    ]
    return problems, report(stormy.outcomes, episodes, counted)


async def settled_counts(cluster):
    while any(signal["depth"] or signal["in_flight"] for signal in cluster.get("/v2/fleet/queues").json["queues"]):
        await asyncio.sleep(0.1)
    return checker.successes(cluster)


async def settled_usage(cluster):
    """Instances report within a second, so it has settled once two readings that far apart agree."""
    before = None
    while before != (before := checker.used(cluster)):
        await asyncio.sleep(1.5)
    return before


def report(outcomes, episodes, counted):
    seen = sum(not outcome.error for outcome in outcomes)
    total = f"{len(outcomes):,} requests and steps; callers saw {seen:,} succeed, the fleet counted {counted.total():,}"
    return f"{total}\n{costs_of_faults(outcomes, episodes)}"


def main():
    runs = {
        "requests": lambda cluster: run(cluster, options.seed, options.requests, options.rounds),
        "jobs": lambda cluster: jobs.run(
            cluster, options.seed, options.jobs, options.rounds, options.retention, Load()
        ),
        "eviction": lambda cluster: eviction.run(cluster, options.seed, options.rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=runs, help="make this run, and not all three")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--requests", type=int, default=1_000_000, help="go on until this many have been sent")
    parser.add_argument("--jobs", type=int, default=100_000, help="or, in the run of jobs, this many accepted")
    parser.add_argument("--rounds", type=int, default=5, help="and until each fault has struck this often")
    parser.add_argument("--retention", type=float, default=120, help="the gateways' --job-retention")
    options, failures = parser.parse_args(), 0
    for name in [options.only] if options.only else runs:
        folder = Path(tempfile.mkdtemp(prefix=f"chaos-{name}-"))
        print(f"{name}, with seed {options.seed}; the logs stay in {folder} unless it passes", flush=True)
        with Cluster(folder) as cluster:
            problems, text = asyncio.run(runs[name](cluster))
        kinds = Counter(problem.partition(":")[0] for problem in problems)
        print(text, *problems[:20], f"{len(problems)} problems {dict(kinds) or ''}", sep="\n", flush=True)
        if problems:
            (folder / "problems").write_text("\n".join(problems))
            failures += 1
        else:
            shutil.rmtree(folder)
    return failures


if __name__ == "__main__":
    sys.exit(main())
