"""Which requests of mixed lengths run together, and what is learned about their cost."""

import random
from dataclasses import dataclass
from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferfleet.scheduler.policy.admission import model_seconds
from inferfleet.scheduler.policy.lengths import (
    Budget,
    choose,
    hopeless,
    rows_ahead,
    seconds_for_all,
    shape_of,
    to_share,
)
from inferfleet.scheduler.policy.shape_costs import ShapeCosts

BUDGET = Budget(rows=16, tokens=16384)


@dataclass(eq=False)
class Request:
    length: int
    rows: int = 1
    key: int = 0
    priority: float = 0
    deadline: float = inf
    stored_at: float = 0.0


def cpu(rows, length):
    """A batch costs as much as ten tokens."""
    return 0.001 + 0.0001 * rows * length


def gpu(rows, length):
    return 0.005 + 1e-6 * rows * length


def row_by_row(rows, length):
    return rows * cpu(1, length)


def taught(device):
    costs = ShapeCosts()
    for rows in (1, 2, 4, 8, 16):
        for length in (4, 16, 64, 256):
            costs.learn(rows, length, device(rows, length))
    return costs


CPU, GPU = taught(cpu), taught(gpu)


def chosen(lengths, costs, budget=BUDGET):
    return [request.length for request in choose([Request(length) for length in lengths], budget, costs, 0)]


def test_a_cpu_gets_tight_batches_and_a_gpu_large_ones():
    lengths = [20, 200, 22, 90, 19, 5]
    assert chosen(lengths, CPU) == [20, 22, 19]
    assert chosen(lengths, GPU) == lengths


def test_a_gpus_batch_is_filled_though_another_must_follow():
    assert len(chosen(range(20, 40), GPU)) == 16


def test_padding_counts_against_the_budget_and_one_over_it_runs_alone():
    assert chosen([10, 10, 10, 30], GPU, Budget(16, 100)) == [10, 10, 10]
    assert chosen([101, 1, 101], GPU, Budget(16, 100)) == [101]


def test_a_less_urgent_request_rides_along_only_where_it_takes_no_place_and_adds_no_length():
    urgent, short, long = Request(10), Request(9, priority=1), Request(11, priority=1)
    assert choose([urgent, long, short], BUDGET, GPU, 0) == [urgent, short]
    other = Request(200)
    assert choose([urgent, other, short], BUDGET, CPU, 0) == [urgent]


def test_a_batch_is_no_slower_than_its_members_deadlines_allow():
    # Each row takes 10 ms.
    waiting = [Request(100, deadline=0.045), *[Request(100) for _ in range(9)]]
    assert len(choose(waiting, BUDGET, CPU, 0)) == 3


def test_only_a_request_that_is_too_long_for_its_time_is_refused_and_never_the_only_one():
    short, long = Request(10, deadline=0.02), Request(250, deadline=0.02)
    assert hopeless([short, long], BUDGET, CPU, 0, 0) == [long]
    assert hopeless([long], BUDGET, CPU, 0, 0) == hopeless([short, long], BUDGET, ShapeCosts(), 0, 0) == []


def test_under_overload_a_request_needs_time_for_a_batch():
    old, new = Request(100, deadline=0.03, stored_at=-0.17), Request(100, deadline=0.2)
    assert hopeless([old, new], BUDGET, CPU, 0, 0) == []
    assert hopeless([old, new], BUDGET, CPU, 50, 0) == [old]


def test_beside_peers_it_looks_no_further_than_it_will_soon_run_and_shares_the_oldest():
    assert rows_ahead(16, 0, is_alone=True) == 64 and rows_ahead(1000, 0, is_alone=True) == 1000
    assert [rows_ahead(16, rate, is_alone=False) for rate in (1, 100, 1e6)] == [16, 25, 64]
    assert [to_share("abcd", idle) for idle in (0, 1, 3, 9)] == ["", "ab", "abc", "abcd"]


@pytest.mark.parametrize("device", [cpu, gpu, row_by_row])
def test_costs_are_learned_through_a_cold_start_and_noise(device):
    costs, chance = ShapeCosts(), random.Random(0)
    costs.learn(1, 10, 5.0)
    for _ in range(200):
        rows, length = chance.randint(1, 16), int(4 * 64 ** chance.random())
        costs.learn(rows, length, device(rows, length) * chance.uniform(0.85, 1.15))
    for shape in [(1, 8), (4, 30), (16, 200)]:
        assert costs.seconds(*shape) == pytest.approx(device(*shape), rel=0.2)


def serve(device, policy):
    """32 callers, each of whom asks again when answered. Returns the seconds for each request, and the mean batch."""
    chance, costs = random.Random(1), ShapeCosts()
    arrivals = (Request(min(256, max(4, round(chance.lognormvariate(3.18, 0.8))))) for _ in range(1500))
    waiting, seconds, batches = [next(arrivals) for _ in range(32)], 0, 0
    while waiting:
        batch = policy(waiting, costs)
        costs.learn(*shape_of(batch), taken := device(*shape_of(batch)))
        seconds, batches = seconds + taken, batches + 1
        waiting = [r for r in waiting if r not in batch] + [r for _, r in zip(batch, arrivals, strict=False)]
    return seconds, 1500 / batches


@pytest.mark.parametrize(("device", "sizes"), [(cpu, (2, 6)), (gpu, (14, 16)), (row_by_row, (1, 2))])
def test_starting_from_nothing_it_finds_the_batches_that_suit_the_device(device, sizes):
    seconds, size = serve(device, lambda waiting, costs: choose(waiting, BUDGET, costs, 0))
    alone, padded = (serve(device, lambda waiting, _, n=n: waiting[:n])[0] for n in (1, 16))
    assert sizes[0] <= size <= sizes[1] and seconds < 1.03 * min(alone, padded)


def test_capacity_is_that_of_the_best_batches():
    requests = [Request(length) for length in (10, 200, 10)]
    assert seconds_for_all(requests, BUDGET, CPU) == pytest.approx(cpu(2, 10) + cpu(1, 200), rel=0.05)


requests = st.builds(
    Request,
    length=st.integers(0, 300),
    rows=st.integers(1, 4),
    key=st.integers(0, 1),
    priority=st.sampled_from([0, 0, 1]),
    deadline=st.sampled_from([inf, inf, 0.001, 0.03]),
)


@settings(max_examples=80)
@given(
    st.lists(requests, min_size=1, max_size=16),
    st.builds(Budget, st.integers(1, 12), st.integers(1, 2000)),
    st.sampled_from([CPU, GPU, ShapeCosts()]),
)
def test_every_batch_keeps_every_rule_until_all_have_run(waiting, budget, costs):
    waiting.sort(key=lambda request: request.priority)
    while waiting:
        batch = choose(waiting, budget, costs, 0)
        (rows, length), first = shape_of(batch), waiting[0]
        assert batch[0] is first and batch == [request for request in waiting if request in batch]
        assert {request.key for request in batch} == {first.key}
        if len(batch) > 1:
            assert rows <= budget.rows and rows * length <= budget.tokens
            assert not costs or costs.seconds(rows, length) <= model_seconds(min(r.deadline for r in batch))
        waiting = [request for request in waiting if request not in batch]
        assert not any(r.key == first.key and r.priority < batch[-1].priority for r in waiting)
        assert length == max(request.length for request in batch if request.priority == first.priority)
