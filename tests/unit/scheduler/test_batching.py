from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.scheduler.policy.batching import BatchRule, MemoryLimit, Start, Urgency, Wait, background_share, plan
from inferfleet.scheduler.policy.costs import Costs
from inferfleet.schemas.config.model_config import fill_batching_defaults
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.fleet.catalog import BACKGROUND


@dataclass(eq=False)
class Queued:
    rows: int = 1
    key: str = "a"
    stored_at: float = 0.0
    level: int = 2


def rule_of(text):
    config, _ = parse_config(text.encode(), "config.pbtxt")
    fill_batching_defaults(config)
    return BatchRule.of(config)


def rule(max_rows=8, preferred=(), window=0.0):
    return BatchRule(max_rows, frozenset(preferred or [max_rows]), window, joins=True)


def taken(waiting, rule, now=0.0):
    """The positions in the queue of the requests that run."""
    decision = plan(waiting, rule, now)
    assert isinstance(decision, Start)
    return [waiting.index(request) for request in decision.batch]


def test_a_rule_is_read_from_the_configuration():
    text = "max_batch_size: 8 dynamic_batching { preferred_batch_size: [2, 4] max_queue_delay_microseconds: 1500 }"
    assert rule_of(text) == rule(8, [2, 4], 0.0015)


def test_the_preferred_size_defaults_to_max_batch_size():
    assert rule_of("max_batch_size: 8 dynamic_batching {}") == rule(8, [8])


@pytest.mark.parametrize("text", ["max_batch_size: 8", "dynamic_batching { max_queue_delay_microseconds: 9 }"])
def test_requests_run_alone_without_both_max_batch_size_and_dynamic_batching(text):
    assert taken([Queued(), Queued()], rule_of(text)) == [0]


@pytest.mark.parametrize(
    ("rows", "preferred", "requests"),
    [
        pytest.param([1], [], 1, id="a lone request runs at once"),
        pytest.param([1] * 3, [], 3, id="a partial batch runs whole"),
        pytest.param([1] * 20, [], 8, id="a backlog runs as a full batch"),
        pytest.param([3, 3, 3, 1], [], 2, id="a request is neither split nor overtaken"),
        pytest.param([1] * 7, [2, 4, 8], 4, id="the largest preferred size that can be made"),
        pytest.param([1] * 8, [4], 4, id="the preferred size, although more would fit"),
        pytest.param([1] * 3, [4], 3, id="less than any preferred size"),
        pytest.param([2, 1, 3], [2, 4], 1, id="an exact preferred size beats a larger batch"),
        pytest.param([3, 3], [4], 1, id="stops short of overshooting every preferred size"),
        pytest.param([6, 1], [4], 1, id="a request above every preferred size runs alone"),
    ],
)
def test_without_a_delay_a_batch_is_formed_from_what_is_there(rows, preferred, requests):
    assert taken([Queued(count) for count in rows], rule(8, preferred)) == list(range(requests))


def test_a_partial_batch_waits_for_the_window_of_its_oldest_request():
    waiting = [Queued(stored_at=10), Queued(stored_at=14)]
    assert plan(waiting, rule(window=5), now=14.9) == Wait(15)
    assert taken(waiting, rule(window=5), now=15) == [0, 1]


def test_the_window_counts_from_the_oldest_request_when_an_urgent_one_is_ahead_of_it():
    assert plan([Queued(stored_at=14), Queued(stored_at=10)], rule(window=5), now=14) == Wait(15)


@pytest.mark.parametrize(
    ("rows", "preferred", "requests"),
    [
        pytest.param([4, 4], [], 2, id="a full batch"),
        pytest.param([1, 1, 1], [2, 8], 2, id="a preferred size"),
        pytest.param([5, 5], [], 1, id="a batch that the next request does not fit in"),
        pytest.param([6], [4], 1, id="a request above every preferred size"),
    ],
)
def test_the_window_is_cut_short_by(rows, preferred, requests):
    assert taken([Queued(count) for count in rows], rule(8, preferred, window=5)) == list(range(requests))


def test_once_the_window_has_passed_all_that_fits_runs_whatever_is_preferred():
    waiting = [Queued() for _ in range(10)]
    assert len(taken(waiting, rule(8, [4], window=5), now=4)) == 4
    assert len(taken(waiting, rule(8, [4], window=5), now=5)) == 8


def test_a_request_of_another_shape_is_passed_over_and_does_not_end_the_batch():
    assert taken([Queued(key=key) for key in "abab"], rule()) == [0, 2]


def test_other_shapes_cut_the_window_short_only_once_a_batch_of_rows_is_waiting():
    assert plan([Queued(key=key) for key in "abb"], rule(4, window=5), now=0) == Wait(5)
    assert taken([Queued(key=key) for key in "abbb"], rule(4, window=5)) == [0]


def test_rows_to_preferred_counts_to_the_next_size():
    assert [rule(8, [2, 6]).rows_to_preferred(rows) for rows in (0, 1, 2, 5, 6, 7)] == [2, 1, 4, 1, 0, 0]


@st.composite
def situations(draw):
    limit = draw(st.integers(1, 8))
    sizes, times = st.integers(1, limit), st.integers(0, 10)
    waiting = draw(st.lists(st.builds(Queued, sizes, st.sampled_from("aab"), times), min_size=1, max_size=12))
    return waiting, rule(limit, draw(st.sets(sizes)), draw(st.sampled_from([0, 3, 20])))


@given(situations(), st.integers(10, 40))
def test_a_batch_is_the_front_of_one_shape_and_never_over_max_batch_size(situation, now):
    waiting, rule = situation
    decision = plan(waiting, rule, now)
    batch = (plan(waiting, rule, decision.until) if isinstance(decision, Wait) else decision).batch
    assert batch[0] is waiting[0]
    assert batch == [request for request in waiting if request.key == waiting[0].key][: len(batch)]
    assert sum(request.rows for request in batch) <= rule.max_rows


@given(situations())
def test_every_wait_ends_and_every_request_runs_within_its_window(situation):
    waiting, rule = situation
    now = 10
    while waiting:
        decision = plan(waiting, rule, now)
        if isinstance(decision, Wait):
            assert now < decision.until <= waiting[0].stored_at + rule.window
            now = decision.until
            decision = plan(waiting, rule, now)
        assert waiting[0] in decision.batch
        waiting = [request for request in waiting if request not in decision.batch]


def test_after_running_out_of_memory_batches_stay_small_for_a_while():
    rule, limit = BatchRule(8, frozenset({8}), joins=True), MemoryLimit()
    assert limit.apply(rule, 0.0) == rule
    limit.lower_to(3, 100.0)
    assert [limit.apply(rule, now).max_rows for now in (100.0, 109.0, 111.0)] == [3, 3, 8]


def sizes_beside_urgent_work(seconds, urgent_at, times, level=2):
    """The batches of a model with a long backlog at a lower level, which learns its costs as it goes."""
    urgency, costs, sizes = Urgency(), Costs(64), []
    for now in times:
        waiting = [Queued(level=1, stored_at=now - 0.02)] * (now in urgent_at) + [Queued(level=level)] * 200
        sizes.append(rows := urgency.apply(rule(64), waiting, costs, now).max_rows)
        costs.learn(rows, rows, seconds(rows), now)
    return sizes


def test_batches_are_short_while_a_more_urgent_level_is_active_and_full_again_afterwards():
    sizes = sizes_beside_urgent_work(lambda rows: 0.005 + 0.002 * rows, {2}, [0, 1, 2, 3, 4, 5, 11, 13])
    assert sizes == [64, 64, 32, 16, 8, 11, 11, 64]


@pytest.mark.parametrize("seconds", [lambda rows: 0.1, lambda rows: 0.0001 * rows], ids=["flat", "quick"])
def test_batches_stay_full_where_a_shorter_one_would_gain_little(seconds):
    assert sizes_beside_urgent_work(seconds, {1}, range(6))[2:] == [64] * 4


def test_urgent_requests_themselves_fill_their_batches():
    urgency, costs = Urgency(), Costs(64)
    costs.learn(64, 64, 0.128, 0), costs.learn(8, 8, 0.016, 0)
    assert urgency.apply(rule(64), [Queued(level=1)] * 40 + [Queued()] * 40, costs, 0).max_rows == 40


def linear(rows):
    return 0.005 + 0.00199 * rows


def test_background_batches_hold_back_a_little_for_minutes_after_a_live_request():
    sizes = sizes_beside_urgent_work(linear, {1}, [0, 1, 2, 3, 4, 5, 12, 599, 602], BACKGROUND)
    assert sizes[0] == sizes[-1] == 64 and sizes[5:8] == [11, 22, 22]


def test_a_full_batch_is_not_tried_again_every_half_minute_beside_live_callers():
    assert max(sizes_beside_urgent_work(linear, range(0, 300, 5), range(300), BACKGROUND)[5:]) == 11


@pytest.mark.parametrize(("live", "waited", "rows"), [(1, 0.02, 11), (1, 0.055, 1), (40, 0.0, 40), (90, 0.0, 64)])
def test_background_requests_fill_a_live_batch_only_while_its_answer_stays_prompt(live, waited, rows):
    costs = Costs(64)
    for size in (1, 8, 64):
        costs.learn(size, size, linear(size), 0)
    waiting = [Queued(level=0)] * live + [Queued(level=BACKGROUND)] * 64
    assert Urgency().apply(rule(64), waiting, costs, waited).max_rows == rows


def test_background_work_leaves_a_place_for_live_requests_where_there_are_several():
    assert [background_share(places) for places in (1, 2, 8, 256)] == [1, 1, 7, 224]
