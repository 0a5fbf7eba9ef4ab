"""Blocks hold two tokens. A step is written as (sequence, start, stop) for each of its spans."""

import pytest

from support.llm.kv_harness import Bench


def test_decodes_come_first_and_prompts_share_the_rest_in_order():
    bench = Bench([None], [32], budget=4)
    a, b, c = bench.add("aa", answer=9), bench.add("bbbbbbb", answer=9), bench.add("cc", answer=9)
    assert bench.step() == [(a, 0, 2), (b, 0, 2)]
    assert bench.step() == [(a, 2, 3), (b, 2, 5)]
    assert bench.step() == [(a, 3, 4), (b, 5, 7), (c, 0, 1)]
    assert bench.scheduler.prompt_tokens == 10


def test_a_sequence_joins_as_soon_as_another_leaves():
    bench = Bench([None], [32], max_sequences=2)
    a, b, c = bench.add("a"), bench.add("b", answer=9), bench.add("c")
    assert bench.step() == [(a, 0, 1), (b, 0, 1)]
    assert bench.step() == [(b, 1, 2), (c, 0, 1)]


def test_a_burst_computes_its_shared_prefix_once():
    bench = Bench([None], [32])
    a, b, c = (bench.add("aabb" + end) for end in "xyz")
    assert bench.step() == [(a, 0, 5)]
    assert bench.step() == [(b, 4, 5), (c, 4, 5)]
    assert (b.cached, c.cached, bench.scheduler.prompt_tokens) == (4, 4, 15)


@pytest.mark.parametrize(("salt", "reuse"), [("other", True), ("", False)])
def test_nobody_waits_for_a_prefix_that_it_cannot_use(salt, reuse):
    bench = Bench([None], [32], reuse=reuse)
    a, b = bench.add("aabbx"), bench.add("aabby", salt=salt)
    assert bench.step() == [(a, 0, 5), (b, 0, 5)]


def test_a_shared_prefix_takes_room_once():
    bench = Bench([None], [7])
    a, b = bench.add("aabbccddx", answer=3), bench.add("aabbccddy")
    bench.step()
    assert bench.step() == [(a, 9, 10), (b, 8, 9)]


@pytest.mark.parametrize(("reuse", "resumes_at"), [(True, 2), (False, 0)])
def test_the_newest_is_preempted_and_recomputes_what_it_lost(reuse, resumes_at):
    bench = Bench([None], [4], reuse=reuse)
    a, b = bench.add("aa", answer=4), bench.add("bb", answer=4)
    for _ in range(3):
        bench.step()
    late = bench.add("c")
    assert bench.step() == [(a, 4, 5)]
    assert (bench.scheduler.waiting, bench.scheduler.preemptions) == ([b, late], 1)
    assert bench.step() == [(b, resumes_at, 5)]
    assert (b.cached, bench.scheduler.prompt_tokens) == (0, 4)


def test_a_small_prompt_does_not_overtake_and_the_blocked_one_is_matched_once(monkeypatch):
    bench = Bench([None], [6])
    a = bench.add("aaaa", answer=5)
    bench.step()
    large, small = bench.add("bbbbbbbb"), bench.add("c")
    assert bench.step() == [(a, 4, 5)]
    with monkeypatch.context() as patch:
        patch.setattr(bench.scheduler.cache, "match", None)
        assert [bench.step() for _ in range(3)] == [[(a, 5, 6)], [(a, 6, 7)], [(a, 7, 8)]]
    assert bench.step() == [(large, 0, 8), (small, 0, 1)]


@pytest.mark.parametrize(
    ("windows", "counts", "longest"),
    [([None], [3], 6), ([4], [2], 4), ([4], [3], None), ([3], [2], None), ([None, 4], [9, 3], 18), ([1], [1], None)],
)
def test_a_lone_sequence_reaches_the_longest_length(windows, counts, longest):
    bench = Bench(windows, counts)
    assert bench.scheduler.max_length == longest
    length = longest or 40
    bench.run("a" * length)
    bench.run("b", answer=length)
    assert bench.scheduler.preemptions == 0


def test_a_sequence_past_the_pool_is_an_error_and_not_a_wait():
    bench = Bench([None], [2])
    with pytest.raises(ValueError, match="5 tokens, and the KV pool holds 4"):
        bench.add("aabbc")
    with pytest.raises(ValueError, match="5 tokens, and the KV pool holds 4"):
        bench.run("aa", answer=9)


def test_room_counts_the_waiting_and_a_block_of_growth_for_each():
    bench = Bench([None], [8], max_sequences=3)
    has_room = bench.scheduler.has_room
    assert has_room(1000)
    bench.add("aabb", answer=9)
    assert (has_room(8), has_room(9)) == (True, False)
    bench.step()
    assert (has_room(6), has_room(7), bench.scheduler.kv_use) == (True, False, 0.25)
    bench.add("c")
    assert (has_room(2), has_room(3)) == (True, False)


def test_room_in_a_windowed_group_is_one_window_whatever_the_prompt():
    bench = Bench([4], [9], max_sequences=2)
    bench.add("a" * 50)
    assert bench.scheduler.has_room(1000)
    bench.add("b")
    assert not bench.scheduler.has_room(1)


def test_an_abort_during_the_forward_pass_stores_nothing_and_frees_all():
    bench = Bench([None, 3], [8, 8])
    sequence = bench.add("aabbc")
    bench.step(lambda: bench.abort(sequence))
    bench.scheduler.remove(sequence, 0)
    assert (bench.scheduler.kv_use, bench.nodes()) == (0, [])


def test_a_step_that_failed_is_scheduled_again():
    bench = Bench([None], [3])
    sequence = bench.add("aabbc")
    assert bench.scheduler.schedule(0) == [(sequence, 0, 5)]
    assert bench.hit("aabbc") == ""
    assert bench.step() == [(sequence, 0, 5)]


def test_a_live_sequence_keeps_its_blocks_while_an_older_background_one_has_any():
    bench = Bench([None], [8], reuse=False)
    background = bench.add("ab", answer=12, is_background=True)
    bench.step()
    live = bench.add("cd", answer=10)
    while not bench.scheduler.preemptions:
        assert live in [span.sequence for span in bench.step()]
    assert (bench.scheduler.running, bench.scheduler.waiting) == ([live], [background])
    assert bench.scheduler.has_room(1) and not bench.scheduler.has_room(1, is_background=True)
    late = bench.add("e")
    assert late in [span.sequence for span in bench.step()]
    bench.drain()
