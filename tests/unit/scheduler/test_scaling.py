"""How many instances are wanted, whose they are, and when they go."""

from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.scheduler.policy.scaling import Damper, share_of
from inferfleet.schemas.fleet.signals import wanted_instances

counts = st.integers(0, 1000)
rates = st.integers(0, 100_000).map(lambda hundredths: hundredths / 100)
capacities = st.none() | st.floats(1e-3, 1e6)
ranges = st.tuples(st.integers(0, 3), st.integers(1, 5)).map(lambda pair: (min(pair), max(pair)))
fleets = st.dictionaries(st.sampled_from("abcde"), ranges, min_size=1)


@pytest.mark.parametrize(
    ("depth", "in_flight", "arrivals", "capacity", "for_sequences", "wanted"),
    [
        (0, 0, 0, 10, 0, 0),
        (500, 1, 100, None, 0, 1),
        (0, 1, 0, 10, 0, 1),
        (0, 1, 8, 10, 0, 1),
        (0, 1, 8.5, 10, 0, 2),
        (150, 0, 0, 10, 0, 3),
        (100, 2, 16, 10, 0, 4),
        (0, 0, 80, 10, 0, 10),
        (0, 0, 0, None, 3, 3),
        # A model that takes a minute.
        (1, 0, 0.25, 1 / 60, 0, 1),
        (2, 1, 0.25, 1 / 60, 0, 3),
    ],
)
def test_wanted_instances(depth, in_flight, arrivals, capacity, for_sequences, wanted):
    assert wanted_instances(depth, in_flight, arrivals, capacity, for_sequences) == wanted


@given(counts, counts, rates, capacities, st.integers(0, 5))
def test_none_is_wanted_only_without_work_and_every_sequence_has_room(depth, in_flight, rate, capacity, sequences):
    wanted = wanted_instances(depth, in_flight, rate, capacity, sequences)
    assert (wanted == 0) == (depth == in_flight == rate == sequences == 0)
    assert wanted >= sequences


@given(counts, counts, rates, capacities, counts, rates)
def test_more_load_never_wants_fewer(depth, in_flight, rate, capacity, deeper, faster):
    before = wanted_instances(depth, in_flight, rate, capacity, 0)
    assert wanted_instances(depth + deeper, in_flight, rate + faster, capacity, 0) >= before


@given(counts, counts, capacities)
def test_a_backlog_wants_no_more_instances_than_it_has_requests(depth, in_flight, capacity):
    assert wanted_instances(depth, in_flight, 0, capacity, 0) <= depth + in_flight


@given(st.integers(-3, 30), fleets)
def test_shares_keep_their_bounds_add_up_and_are_even(wanted, bounds):
    shares = {worker: share_of(wanted, worker, bounds) for worker in bounds}
    least, most = map(sum, zip(*bounds.values(), strict=True))
    assert sum(shares.values()) == min(max(wanted, least), most)
    assert all(low <= shares[worker] <= high for worker, (low, high) in bounds.items())
    with_room = [shares[worker] for worker, (_, high) in bounds.items() if shares[worker] < high]
    raised = [shares[worker] for worker, (low, _) in bounds.items() if shares[worker] > low]
    assert max(raised, default=0) <= min(with_room, default=most) + 1


@given(st.integers(0, 30), fleets)
def test_workers_agree_in_whatever_order_they_met_and_growth_moves_no_instance(wanted, bounds):
    for worker in bounds:
        share = share_of(wanted, worker, bounds)
        assert share == share_of(wanted, worker, dict(reversed(bounds.items())))
        assert share <= share_of(wanted + 1, worker, bounds)


def test_the_damper_rises_at_once_and_falls_step_by_step_after_its_delay():
    damper = Damper(10)
    history = [(1, 0), (4, 1), (2, 5), (0, 11), (0, 12), (0, 15), (0, 16), (1, 17)]
    assert [damper.follow(wanted, now) for wanted, now in history] == [1, 4, 4, 4, 2, 2, 0, 1]


def test_a_load_that_comes_and_goes_within_the_delay_changes_nothing():
    damper = Damper(10)
    assert {damper.follow(0 if now % 10 else 3, now) for now in range(100)} == {3}


@given(st.integers(1, 20), st.lists(st.tuples(st.integers(0, 5), st.integers(0, 8))))
def test_the_damper_gives_the_most_that_was_wanted_within_its_delay(delay, steps):
    damper, history = Damper(delay), []
    for (wanted, _), now in zip(steps, accumulate(pause for _, pause in steps), strict=True):
        history.append((wanted, now))
        assert damper.follow(wanted, now) == max(count for count, then in history if now - then <= delay)
