from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.scheduler.policy.job_shares import JobShares, WindowSize, least_window

AMOUNTS = st.floats(0.5, 4)


@given(st.dictionaries(st.sampled_from("abcd"), st.tuples(AMOUNTS, AMOUNTS), min_size=2), st.integers(1, 50))
def test_the_models_time_is_shared_by_weight_whatever_a_job_costs(tenants, count):
    shares, dealt = JobShares(), Counter()
    for tenant, (_, cost) in tenants.items():
        shares.note_cost(tenant, cost)
    while dealt.total() < 200:
        dealt += shares.deal(count, {tenant: weight for tenant, (weight, _) in tenants.items()})
    used = [dealt[tenant] * cost / weight for tenant, (weight, cost) in tenants.items()]
    assert max(used) - min(used) <= max(cost / weight for weight, cost in tenants.values()) + 1e-6


def test_a_newcomer_is_next_and_has_saved_nothing_up():
    shares = JobShares()
    shares.deal(1000, {"flood": 1})
    assert shares.deal(1, {"flood": 1, "new": 1}) == {"new": 1}
    assert shares.deal(100, {"flood": 1, "new": 1})["new"] == pytest.approx(50, abs=1)


def test_places_that_a_tenant_could_not_fill_are_not_held_against_it():
    shares = JobShares()
    shares.give_back("few", shares.deal(100, {"few": 1})["few"], 1)
    assert shares.deal(10, {"flood": 1, "few": 1})["few"] == 5


def test_the_window_holds_two_batches_and_what_ends_while_it_is_refilled():
    assert [least_window(*given) for given in ((1, 1), (128, 1), (128, 2), (1, 5))] == [2, 256, 128, 1]
    size = WindowSize()
    for millisecond in range(2000):
        size.note_end(millisecond / 1000)
    assert size.at(2, 128) == pytest.approx(128 + 200, abs=2)
    assert (size.at(2, 0), size.at(2, 10**6), size.at(60, 128)) == (0, 4096, 128)
