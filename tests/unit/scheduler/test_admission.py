"""Learned costs, admission control, triage, and queue policies. Time is passed in."""

import random
from dataclasses import dataclass
from math import inf

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from inferfleet.gateway.admission import Admission
from inferfleet.gateway.budget import Budget, Claim
from inferfleet.scheduler.policy.admission import Supply, latest_start, triage
from inferfleet.scheduler.policy.batching import BatchRule, Start, Wait, plan
from inferfleet.scheduler.policy.costs import Costs
from inferfleet.schemas.config.queue_policy import NO_POLICY, Limits, QueuePolicy
from inferfleet.schemas.errors import InferenceError

RULE = BatchRule(8, frozenset({8}), joins=True)


@dataclass(eq=False)
class Held:
    stored_at: float
    deadline: float
    rows: int = 1
    key: None = None


def learned(max_rows=8, **seconds_by_rows):
    costs = Costs(max_rows)
    for rows, seconds in seconds_by_rows.items():
        costs.learn(int(rows[1:]), int(rows[1:]), seconds, 0)
    return costs


def test_costs_between_seen_sizes_are_interpolated_and_larger_ones_get_their_chance():
    costs = learned(_1=0.01, _3=0.03)
    assert [costs.seconds(rows) for rows in (1, 2, 8)] == pytest.approx([0.01, 0.02, 0.03])
    assert costs.requests_per_second == pytest.approx(8 / 0.03)
    assert [costs.rows_within(seconds) for seconds in (0.001, 0.025, 1)] == [1, 2, 8]


def test_a_cold_start_or_one_slow_batch_is_not_believed():
    costs = learned(_1=5.0)
    costs.learn(1, 1, 0.01, 1)
    assert costs.seconds(1) == 0.01
    costs.learn(1, 1, 5.0, 2)
    assert costs.seconds(1) < 0.013


def test_a_size_that_no_longer_runs_is_forgotten():
    costs = learned(_8=5.0)
    costs.learn(1, 1, 0.01, 31)
    assert costs.seconds(8) == 0.01


def test_admission_refuses_by_the_work_ahead_and_says_when_to_come_back():
    supply = Supply(per_second=100, most_running=8)
    assert supply.refusal("m", 24, Limits(0.25)) is None
    assert supply.refusal("m", 299, Limits(0.25)).retry_after == 3
    assert supply.refusal("m", 24, Limits(300, in_queue=0.1)).code == "RESOURCE_EXHAUSTED"


def test_admission_refuses_nothing_while_an_instance_may_be_free_or_nothing_is_known():
    assert Supply(per_second=0.01, most_running=8).refusal("m", 7, Limits(0.001)) is None
    assert Supply().refusal("m", 10_000, Limits(0.001)) is None


def test_admission_counts_other_gateways_and_only_levels_that_go_first():
    admission = Admission("m")
    admission.supply, admission.own[2] = Supply(100, 1), 10
    admission.hear_lengths({2: 50})
    admission.check(1, Limits(0.25), NO_POLICY)
    for level in (2, 3):
        with pytest.raises(InferenceError, match="the 50 requests ahead"):
            admission.check(level, Limits(0.25), NO_POLICY)
    with pytest.raises(InferenceError, match="Exceeds maximum queue size"):
        admission.check(2, Limits(300), QueuePolicy(max_size=49))


def test_a_flooded_model_takes_at_most_half_of_a_gateways_memory():
    budget, taken = Budget(100 << 20), 0
    with pytest.raises(InferenceError, match="max-buffered-bytes"):
        while True:
            budget.grow(Claim("flooded"), 1 << 20)
            taken += 1
    assert 40 < taken <= 50
    for _ in range(15):
        budget.grow(Claim("other"), 1 << 20)
    budget.grow(Claim("huge"), 1 << 30)


def test_a_window_closes_in_time_for_a_deadline():
    rule, request = BatchRule(8, frozenset({8}), window=10, joins=True), Held(0, 1)
    closes_at = latest_start(learned(_1=0.2), 1, request)
    assert 0.4 < closes_at < 0.8
    assert (plan([request], rule, 0, closes_at), plan([request], rule, closes_at, closes_at)) == (
        Wait(closes_at),
        Start([request]),
    )


def test_a_batch_shrinks_to_save_one_request_when_the_others_have_time():
    waiting = [Held(-10, 0.03), *(Held(0, 300) for _ in range(7))]
    assert triage(waiting, RULE, learned(_1=0.01, _8=0.08), 100, 0) == ([], 2)


def test_under_overload_the_oldest_are_given_up_for_a_full_batch():
    waiting = [Held(-0.2, 0.03), Held(-0.1, 0.15)]
    assert triage(waiting, RULE, learned(_1=0.01, _8=0.08), 100, 0) == (waiting[:1], 8)


def test_the_only_request_runs_whatever_was_learned():
    assert triage([Held(0, 0.01)], RULE, learned(_1=5.0), 0, 0).refused == []


@settings(max_examples=40)
@example(64, 0.0023, 0.0035, 11)
@given(st.sampled_from([8, 64]), st.floats(0.002, 0.03), st.floats(0.0005, 0.005), st.integers(0, 100))
def test_at_three_times_capacity_triage_alone_keeps_the_model_usefully_busy(max_rows, fixed, each, seed):
    rule, costs, dice = BatchRule(max_rows, frozenset({max_rows}), joins=True), Costs(max_rows), random.Random(seed)
    best = min(max_rows, int((0.125 - fixed) / each))
    capacity = best / (fixed + each * best)
    now, arrival, queue, in_time = 0.0, 0.0, [], 0
    while now < 6:
        while arrival <= now:
            queue.append(Held(arrival, arrival + 0.25))
            arrival += dice.expovariate(3 * capacity)
        refused, limit = triage(queue[:max_rows], rule, costs, len(queue[max_rows:]), now)
        queue = [request for request in queue if request not in refused] if refused else queue
        if not queue:
            now = arrival
        elif not refused:
            batch, queue = queue[:limit], queue[limit:]
            costs.learn(len(batch), len(batch), seconds := fixed + each * len(batch), now := now + seconds)
            in_time += sum(now <= request.deadline for request in batch)
    assert in_time >= 0.9 * capacity * now


@pytest.mark.parametrize(
    ("policy", "timeout", "limits"),
    [
        (QueuePolicy(), 0, (9, inf)),
        (QueuePolicy(timeout=1), 0, (9, 1)),
        (QueuePolicy(timeout=1), 5_000_000, (5, 1)),
        (QueuePolicy(timeout=1, delays=True), 500_000, (0.5, 1)),
        (QueuePolicy(timeout=1, delays=True, allows_override=True), 500_000, (9, 0.5)),
    ],
)
def test_a_policy_limits_the_wait_and_a_timeout_the_whole(policy, timeout, limits):
    assert policy.limits({"timeout": timeout}, 9) == Limits(*limits)
