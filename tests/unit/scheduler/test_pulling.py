from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.scheduler.policy.batching import BatchRule, Wait
from inferfleet.scheduler.policy.pulling import STANDING_SECONDS, Pace, Pull, hand_back_at, next_pull, patience

RULE = BatchRule(8, frozenset({4, 8}), joins=True)


def among_peers(batch_seconds=1.0, **state):
    return Pace(RULE, is_alone=False, batch_seconds=batch_seconds, **state)


def pull(pace, now=0.0, held_rows=0, backlog=0, window_ends=None, has_pulled=False):
    return next_pull(pace, now, held_rows=held_rows, backlog=backlog, window_ends=window_ends, has_pulled=has_pulled)


def test_a_lone_instance_keeps_a_pull_open_for_the_rest_of_its_next_batch():
    pace = Pace(RULE, batch_seconds=1.0, running_since=0.0)
    assert pull(pace, held_rows=3) == Pull(5, STANDING_SECONDS)
    assert pull(pace, held_rows=8) is None


@pytest.mark.parametrize("is_alone", [True, False])
def test_pulls_that_bring_nothing_to_run_double_until_a_batch_starts(is_alone):
    pace, asked = Pace(RULE, is_alone, batch_seconds=1.0), []
    for pace.empty_handed_pulls in range(8):
        asked.append(pull(pace, backlog=1000).requests)
    assert asked == [8, 8, 16, 32, 64, 128, 256, 256]
    assert pull(pace, backlog=20).requests == 20
    pace.start(0.0, rows=8, requests=8)
    pace.finish(1.0)
    assert pull(pace, backlog=1000).requests == 8


def test_credit_is_counted_in_requests_of_the_size_last_seen():
    pace = Pace(RULE)
    pace.start(0.0, rows=6, requests=2)
    assert pull(pace).requests == 3


def test_a_quick_instance_pulls_several_batches_ahead_up_to_a_bound():
    assert pull(among_peers(0.001)).requests == 24
    assert pull(among_peers(0.0)).requests == 256


def test_a_quick_instance_stops_pulling_once_a_batch_turns_out_slow():
    assert pull(among_peers(0.001, running_since=0.0), now=1.0) is None


def test_an_idle_instance_among_peers_waits_for_one_request():
    assert pull(among_peers()) == Pull(1, STANDING_SECONDS)


def test_a_backlog_is_fetched_with_a_no_wait_pull_for_the_rest_of_the_batch():
    decision = pull(among_peers(), held_rows=1, backlog=100)
    assert (decision.requests, decision.no_wait) == (7, True)


def test_during_a_window_credit_reaches_the_next_preferred_size_and_ends_with_the_window():
    assert pull(among_peers(), now=10.0, held_rows=1, window_ends=10.5) == Pull(3, 0.5)


def test_a_busy_instance_makes_one_no_wait_pull_just_before_it_expects_to_finish():
    pace = among_peers(running_since=10.0)
    wait = pull(pace, now=10.0, backlog=100)
    assert wait == Wait(pytest.approx(11.0, abs=0.01))
    no_wait_pull = pull(pace, now=wait.until)
    assert (no_wait_pull.requests, no_wait_pull.no_wait) == (8, True)
    assert pull(pace, now=wait.until, has_pulled=True) is None
    # A timer that rings a little early is not set again.
    assert pull(pace, now=wait.until - 0.0005) == no_wait_pull


@pytest.mark.parametrize("batch_seconds", [None, 1.0], ids=["its first batch", "an overdue batch"])
def test_an_instance_that_cannot_tell_when_it_will_finish_takes_nothing(batch_seconds):
    assert pull(among_peers(batch_seconds, running_since=0.0), now=5.0, backlog=100) is None


def test_requests_are_held_only_around_the_expected_end_of_the_batch():
    pace = among_peers(running_since=10.0)
    assert hand_back_at(pace, 10.5) == 10.5
    assert hand_back_at(pace, 10.95) == pytest.approx(11.1)


def test_an_instance_that_is_idle_or_alone_hands_nothing_back():
    assert hand_back_at(among_peers(), 5.0) == inf
    assert hand_back_at(Pace(RULE, batch_seconds=1.0, running_since=0.0), 5.0) == inf


def test_the_estimate_of_a_batch_falls_at_once_and_rises_slowly():
    pace, estimates = Pace(RULE), []
    for seconds in (4.0, 1.0, 5.0):
        pace.finish(seconds)
        estimates.append(pace.batch_seconds)
    assert estimates == [4.0, 1.0, 2.0]


def test_announced_requests_are_awaited_less_where_a_peer_may_have_taken_them():
    assert 0 < patience(among_peers(0.001)) < patience(among_peers(1.0))


paces = st.builds(
    Pace,
    st.sampled_from([RULE, BatchRule()]),
    is_alone=st.booleans(),
    batch_seconds=st.sampled_from([None, 0.0, 0.001, 0.01, 1.0]),
    rows_per_request=st.floats(1, 8),
    running_since=st.sampled_from([None, 0.0]),
)
moments = st.sampled_from([0.0, 0.005, 0.5, 0.999, 1.0, 3.0])
states = st.fixed_dictionaries(
    {
        "held_rows": st.integers(0, 10),
        "backlog": st.sampled_from([0, 50]),
        "window_ends": st.none() | st.floats(0, 100),
        "has_pulled": st.booleans(),
    }
)


@given(paces, moments, states)
def test_every_wait_ends_and_every_pull_asks_for_something_and_expires(pace, now, state):
    decision = pull(pace, now, **state)
    if isinstance(decision, Wait):
        assert now < decision.until < inf
        decision = pull(pace, decision.until, **state)
    assert decision is None or (decision.requests > 0 and 0 < decision.seconds <= STANDING_SECONDS)


@given(paces, moments, states)
def test_an_idle_instance_that_holds_nothing_always_pulls(pace, now, state):
    pace.running_since = None
    assert isinstance(pull(pace, now, **{**state, "held_rows": 0}), Pull)


@given(paces.filter(lambda pace: not pace.is_quick), moments, states)
def test_a_slow_instance_never_asks_for_more_than_one_batch(pace, now, state):
    decision = pull(pace, now, **state)
    assert not isinstance(decision, Pull) or decision.requests + state["held_rows"] <= pace.rule.max_rows


def test_on_a_gpu_the_next_batch_is_pulled_and_started_in_time_to_be_staged():
    pace = among_peers()
    pace.start(0.0, rows=8, requests=8)
    pace.finish(1.0, staging_seconds=0.1, now=1.0)
    pace.start(10.0, rows=8, requests=8)
    assert pace.early_start == pytest.approx(10.8, abs=0.01)
    due = pull(pace, now=10.0).until
    assert due < pace.early_start and hand_back_at(pace, due) > 11.0

    pace.start(10.8, rows=8, requests=8)
    assert (pace.early_start, pace.expected_end) == (inf, 12.0)
    pace.finish(1.0, staging_seconds=0.1, now=11.5)
    assert pace.early_start == pytest.approx(12.3, abs=0.01)
