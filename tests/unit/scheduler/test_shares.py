"""Fair shares in seeded simulation: one instance, a queue and its twin, and a leader that looks now and then."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

import pytest

from inferfleet.scheduler.policy.shares import Shares, excess

PASS, REPORT, WINDOW = 0.015, 0.05, 3


@dataclass
class Tenant:
    callers: int
    weight: float = 1
    seconds: float = 0.02
    starts_at: float = 0
    # Whether an answered caller sends another request.
    repeats: bool = True
    served: list = field(default_factory=list)
    waits: list = field(default_factory=list)

    def time_after(self, start):
        return sum(seconds for at, seconds in self.served if at >= start)


def simulate(seed, duration, **tenants):
    """Returns how many requests were moved."""
    dice, shares = random.Random(seed), Shares(lambda name: tenants[name].weight)
    queue, twin, unread, taken, reports = {}, deque(), [], [], Counter()
    arrivals = [
        (tenant.starts_at + dice.random() / 100, name)
        for name, tenant in tenants.items()
        for _ in range(tenant.callers)
    ]
    now = next_pass = next_report = 0.0
    running, ends_at, number, moved = None, 0.0, 0, 0
    while now < duration:
        if running and now >= ends_at:
            name, stored_at, seconds = running
            tenants[name].served.append((now, seconds)), tenants[name].waits.append(now - stored_at)
            reports.update({(name, "seconds"): seconds, (name, "ended"): 1})
            arrivals += [(now + 0.002, name)] * tenants[name].repeats
            running = None
        for _, name in sorted(arrival for arrival in arrivals if arrival[0] <= now):
            number += 1
            queue[number] = name, now, tenants[name].seconds * dice.uniform(0.5, 1.5)
            unread.append((number, name))
        arrivals = [arrival for arrival in arrivals if arrival[0] > now]
        if not running and (twin or queue):
            taken += [] if twin else [next(iter(queue))]
            running = twin.popleft() if twin else queue.pop(taken[-1])
            ends_at = now + running[2]
        if now >= next_report:
            for name in sorted({name for name, _ in reports if name}):
                shares.report(name, reports[name, "seconds"], reports[name, "ended"])
            reports, next_report = Counter(), now + REPORT
        if now >= next_pass:
            for one, name in unread:
                shares.add(0, one, name)
            for one in taken:
                shares.remove(0, one, has_started=True)
            for one in shares.overtakers(0, max(2, WINDOW - len(twin))) if len(twin) < WINDOW else ():
                twin.append(queue.pop(one))
                shares.remove(0, one, has_started=True)
                moved += 1
            unread, taken, next_pass = [], [], now + PASS
        now = min(next_pass, next_report, ends_at if running else next_pass, *(at for at, _ in arrivals))
    return moved


SEEDS = range(3)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_quiet_tenant_does_not_wait_behind_a_flood(seed):
    flood, quiet = Tenant(100), Tenant(1, starts_at=1)
    simulate(seed, 10, flood=flood, quiet=quiet)
    assert sorted(quiet.waits)[len(quiet.waits) * 95 // 100] < 5 * 0.02
    assert flood.time_after(0) + quiet.time_after(0) > 9.9 and flood.time_after(1) > 4.4


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "tenants",
    [
        [(8, 3, 0.02), (32, 1, 0.02)],
        [(100, 3, 0.02), (8, 1, 0.02)],
        [(16, 1, 0.2), (16, 1, 0.01)],
        [(50, 0.5, 0.05), (10, 2, 0.02), (200, 1, 0.02), (20, 4, 0.03)],
    ],
)
def test_each_gets_its_weights_share_of_the_time_however_many_and_large_its_requests(seed, tenants):
    named = {f"t{number}": Tenant(*one) for number, one in enumerate(tenants)}
    simulate(seed, 30, **named)
    for tenant in named.values():
        share = tenant.weight / sum(weight for _, weight, _ in tenants)
        assert tenant.time_after(5) / 25 == pytest.approx(share, rel=0.1)


@pytest.mark.parametrize("seed", SEEDS)
def test_requests_without_a_tenant_keep_their_share_though_nobody_reports_them(seed):
    simulate(seed, 200, **{"": (nobody := Tenant(20)), "named": Tenant(20)})
    assert nobody.time_after(150) == pytest.approx(25, rel=0.1)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_burst_behind_another_gets_half_and_idle_time_is_not_saved_up(seed):
    early, late = Tenant(1000, repeats=False), Tenant(1000, starts_at=10, repeats=False)
    simulate(seed, 14, early=early, late=late)
    assert early.time_after(0) - early.time_after(10) > 9.9
    assert early.time_after(10) == pytest.approx(2, rel=0.1) == late.time_after(10)


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_moves_for_one_tenant_and_little_among_equals(seed):
    assert simulate(seed, 5, alone=Tenant(50)) == 0
    crowd = {f"t{number}": Tenant(1, starts_at=number / 52, repeats=False) for number in range(300)}
    assert simulate(seed, 7, **crowd) < 15 and all(tenant.served for tenant in crowd.values())


def waiting(**counts):
    shares, names = Shares(lambda name: 1), [n for n, c in counts.items() for _ in range(c)]
    for number, name in enumerate(names):
        shares.add(0, number, name)
    return shares


def test_the_tenant_that_is_furthest_over_its_share_is_refused_first_and_its_newest():
    def refused(amount, **counts):
        names = [name for name, count in counts.items() for _ in range(count)]
        requests = [(number, name, 100 if name == "large" else 1) for number, name in enumerate(names)]
        return excess(requests, amount, lambda name: 4 if name == "heavy" else 1)

    assert refused(3, flood=6, quiet=2) == [5, 4, 3]
    assert refused(2, heavy=8, light=4) == [11, 10]
    assert refused(150, large=2, many=50) == [1, 0]
    assert sorted(refused(9, a=2, b=1)) == [0, 1, 2]


def test_a_request_waits_for_only_as_many_of_another_tenant_as_of_its_own():
    shares = waiting(flood=100, quiet=3)
    assert (shares.ahead_of(0, "quiet"), shares.ahead_of(0, "flood")) == (4, 102)
    assert shares.ahead_of(0, "unknown") == 0


def test_requests_pass_only_those_of_their_own_line():
    shares = waiting(flood=10)
    shares.add(1, 10, "quiet")
    assert shares.overtakers(0, 2) == shares.overtakers(1, 2) == []
    shares.add(0, 11, "quiet")
    assert shares.overtakers(0, 2) == [11]


def test_a_tenants_only_request_passes_even_those_that_would_share_its_batch():
    assert waiting(flood=10, quiet=1).overtakers(0, 32) == [10]
    assert waiting(flood=10, other=10).overtakers(0, 32) == []


def test_a_flood_of_requests_that_are_reported_as_free_is_not_owed_anything():
    shares = Shares(lambda name: 1, least_seconds=0.01)
    for number in range(2000):
        shares.add(0, number, "flood")
    for number in range(1000):
        shares.remove(0, number, has_started=True)
    shares.report("flood", 0.0, 1000)
    shares.add(0, 2000, "quiet")
    assert shares.overtakers(0, 3, at_once=500) == [2000]


def test_tenants_that_have_left_are_forgotten():
    shares = waiting(stays=1)
    for number in range(10_000):
        shares.report(f"t{number}", 0.01, 1)
    assert len(shares._accounts) <= 1024 and shares.counts() == {"stays": 1}
