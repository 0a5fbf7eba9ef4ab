"""One seeded run. The seed fixes the faults and their order, though not how processes interleave."""

import argparse
import asyncio
import itertools
import math
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from chaos import checker
from chaos.callers import Callers
from chaos.fleet import FAULTS, STATELESS, Fleet
from support.processes import Cluster

TIMEOUT_SECONDS = 20


async def run(cluster, seed, requests, rounds, enough=math.inf):
    """Returns what went wrong, and a report. Beyond `enough` requests, the load is full only as each fault strikes."""
    fleet, dice, episodes = Fleet(cluster), random.Random(seed), []
    stormy, calm = (Callers(fleet, random.Random(seed), TIMEOUT_SECONDS) for _ in range(2))
    stormy.enough = enough
    async with stormy.calling():
        faults = (fault for _ in itertools.count() for fault in dice.sample(FAULTS, len(FAULTS)))
        while len(episodes) < rounds * len(FAULTS) or len(stormy.outcomes) < requests:
            fault = next(faults)
            stormy.is_striking = True
            await asyncio.sleep(dice.uniform(1, 1.5))
            await asyncio.to_thread(cluster.samples)
            began = time.monotonic()
            asyncio.get_running_loop().call_later(1, setattr, stormy, "is_striking", False)
            await asyncio.to_thread(fleet.inflict, fault, dice)
            episodes.append(checker.Episode(fault, began, time.monotonic()))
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
    lines = [
        f"{len(outcomes):,} requests and steps; callers saw {seen:,} succeed, the fleet counted {counted.total():,}"
    ]
    notable = [outcome for outcome in outcomes if outcome.error or outcome.ended_at - outcome.sent_at > 0.01]
    for fault in FAULTS:
        touched = [o for e in episodes if e.fault == fault for o in notable if e.touches(o)]
        waits = [
            max((o.ended_at - o.sent_at for o in touched if (o.model in STATELESS) == is_stateless), default=0.01)
            for is_stateless in (True, False)
        ]
        errors = Counter(f"{o.model} {o.error.partition(':')[0]}" for o in touched if o.error)
        lines.append(f"{fault:17} longest wait {waits[0]:.1f} s, for a step {waits[1]:.1f} s   {dict(errors) or ''}")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--requests", type=int, default=1_000_000, help="go on until this many have been sent")
    parser.add_argument("--rounds", type=int, default=5, help="and until each fault has struck this often")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        problems, text = asyncio.run(run(cluster, options.seed, options.requests, options.rounds))
    print(f"seed {options.seed}", text, *problems[:20], f"{len(problems)} problems", sep="\n")
    sys.exit(bool(problems))
