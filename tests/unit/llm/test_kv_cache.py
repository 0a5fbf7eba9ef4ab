"""Blocks hold two tokens, so "aabbcc" is three blocks. A new pool hands out blocks 0, 1, 2 and so on."""

import pytest

from inferfleet.workers.backends.llm.kv.ranking import Ranking
from inferfleet.workers.backends.llm.sequence import HOLE
from support.llm.kv_harness import Bench

FULL, WINDOWED = 0, 1
FIVE = "aabbccddee"


def started(bench, text, **options):
    """The first span and the tables of a new sequence, which then ends."""
    sequence, tables = bench.add(text, **options), []
    (span,) = bench.step(lambda: tables.extend(list(table) for table in sequence.tables))
    return span[1:], tables


def test_whole_blocks_of_the_shared_prefix_are_reused():
    bench = Bench([None], [8])
    bench.run("aabbcc")
    assert started(bench, "aabbcx!") == ((4, 7), [[0, 1, 3, 4]])
    assert [bench.hit(text) for text in ("aabbcc!", "aabbcx!", "aabx!", "bbcc!")] == ["aabbcc", "aabbcx", "aa", ""]


def test_the_last_token_is_always_computed():
    bench = Bench([None], [8])
    bench.run("aabbcc")
    assert started(bench, "aabbcc") == ((4, 6), [[0, 1, 3]])
    assert bench.stored("aabbcc") == [0, 1, 2]


def test_an_answer_is_reused_by_the_next_turn():
    bench = Bench([None], [8])
    bench.run("aab", answer=4)
    assert bench.run("aab....next").cached == len("aab...")


def test_salts_share_nothing():
    bench = Bench([None], [8])
    bench.run("aabb", salt="mine")
    assert [bench.hit("aabb!", salt) for salt in ("mine", "yours", "")] == ["aabb", "", ""]


def test_without_reuse_nothing_is_kept():
    bench = Bench([None, 3], [8, 8], reuse=False)
    assert [bench.run(FIVE).cached for _ in range(2)] == [0, 0]
    assert bench.nodes() == []


def test_five_blocks_are_reused_with_a_window_of_three_and_the_first_evicted():
    bench = Bench([None, 6], [8, 8])
    bench.run(FIVE)
    bench.evict(WINDOWED, 0)
    assert bench.stored(FIVE, WINDOWED) == [HOLE, 1, 2, 3, 4]
    span, tables = started(bench, FIVE + "!")
    assert (span, tables[FULL][:5], tables[WINDOWED][:5]) == ((10, 11), [0, 1, 2, 3, 4], [HOLE, HOLE, 2, 3, 4])


def test_blocks_after_holes_stay_stored_and_are_found():
    bench = Bench([None, 3], [8, 8])
    bench.run(FIVE)
    bench.evict(WINDOWED, 0, 1, 3)
    assert bench.stored(FIVE, WINDOWED) == [HOLE, HOLE, 2, HOLE, 4]
    assert [bench.hit(FIVE[:length] + "!") for length in (2, 4, 6, 8, 10)] == ["", "", "aabbcc", "aabbcc", FIVE]


def test_a_sequence_that_starts_with_holes_stores_what_follows_them():
    bench = Bench([3], [8])
    bench.run("aabbcc")
    bench.evict(0, 0, 1)
    assert bench.run(FIVE).cached == 6
    assert [block != HOLE for block in bench.stored(FIVE)] == [False, False, True, True, True]


def test_one_length_must_suit_every_group():
    """Alone, the full group has four blocks and the windowed one five. But at four the window has a hole."""
    bench = Bench([None, 3], [8, 8])
    bench.run(FIVE)
    bench.evict(FULL, 4)
    bench.evict(WINDOWED, 2, 3)
    assert bench.hit(FIVE + "!") == "aabb"


def test_two_windows_can_each_rule_out_the_others_best():
    bench = Bench([3, 5], [8, 8])
    bench.run(FIVE)
    bench.evict(0, 4, 2)
    bench.evict(1, 2)
    assert bench.hit(FIVE + "!") == "aabb"


@pytest.mark.parametrize(("window", "hit"), [(3, "aabbcc"), (4, "aa"), (5, "aa")])
def test_the_window_includes_the_current_token(window, hit):
    """Token 6 reads from token 7 - window on, and tokens 2 and 3 are gone."""
    bench = Bench([window], [8])
    bench.run("aabbcc")
    bench.evict(0, 1)
    assert bench.hit("aabbcc!") == hit


def test_eviction_detaches_one_block_and_recomputing_it_restores_the_rest():
    bench = Bench([None], [8])
    bench.run(FIVE)
    bench.evict(FULL, 1)
    assert (bench.stored(FIVE), bench.hit(FIVE + "!")) == ([0, HOLE, 2, 3, 4], "aa")
    bench.run("aabb")
    assert bench.hit(FIVE + "!") == FIVE


def test_placeholders_go_with_the_last_block_below_them():
    bench = Bench([3], [8])
    bench.run("aabbcc")
    bench.evict(0, 0, 1)
    assert bench.stored("aabbcc") == [HOLE, HOLE, 2]
    bench.evict(0, 2)
    assert bench.nodes() == []


def test_a_long_generation_holds_one_window_and_recycles_its_own_blocks():
    bench = Bench([4], [5])
    bench.run("xxy")
    bench.add("aa", answer=60)
    held = set()
    while bench.step():
        held.add(len(bench.pools[0].holders))
    assert max(held) == 2
    assert (bench.stored("xx"), bench.scheduler.preemptions) == ([0], 0)


def test_a_released_block_that_another_has_taken_is_not_read_as_the_old_one():
    bench = Bench([3], [6])
    first = bench.add("aabbccdd", answer=2)
    bench.step()
    assert (first.tables, bench.hit("aa!")) == ([[HOLE, HOLE, HOLE, 3]], "aa")
    second = bench.add("xxy", answer=3)
    bench.step()
    assert (second.tables, bench.stored("aabb"), bench.hit("aa!")) == ([[5, 0]], [HOLE, 1], "")
    bench.drain()
    assert bench.run("aa!").cached == 0


def test_leaving_the_window_drops_the_priority_and_its_timer():
    bench = Bench([3], [4])
    bench.run("xx", priority=1)
    bench.run("aa", priority=90, seconds=5)
    assert bench.run("aabb", priority=90).cached == 2
    # A timer that was still set would now raise "aa" to the default.
    bench.now = 10
    bench.run("yyz")
    assert (bench.stored("xx"), bench.stored("aabb")) == ([0], [HOLE, 2])


def test_a_block_that_leaves_one_window_stays_in_another():
    bench = Bench([5], [12])
    bench.run("aabb")
    ahead, behind = bench.add("aabbccdd", answer=9), bench.add("aabbx", answer=9, priority=80)
    bench.step()
    assert (ahead.tables[0][:2], behind.tables[0][:2]) == ([HOLE, HOLE], [0, 1])
    bench.abort(behind)
    assert [bench.pools[0].idle.ranks[block][0] for block in (0, 1)] == [80, 80]


@pytest.mark.parametrize("length", range(1, 11))
def test_the_same_prompt_hits_again_though_its_end_has_left_the_window(length):
    bench = Bench([None, 4], [16, 16])
    bench.run(FIVE[:length], answer=8)
    assert bench.run(FIVE[:length]).cached == (length - 1) // 2 * 2


def eviction_order(bench, *texts):
    order = []
    for _ in texts:
        bench.pools[0].take(bench.now)
        order += [text for text in texts if text not in order and len(bench.stored(text)) < len(text) // 2]
    return order


def test_eviction_is_by_priority_and_then_least_recent_use():
    bench = Bench([None], [5])
    for text, priority in ("aa", 90), ("bb", 35), ("cc", 35), ("dd", 10), ("bb!", 35):
        bench.run(text, priority=priority)
    bench.pools[0].take(0)
    assert eviction_order(bench, "aa", "bb", "cc", "dd") == ["dd", "cc", "bb", "aa"]


def test_a_prefix_is_evicted_from_its_end():
    bench = Bench([None], [3])
    bench.run("aabbcc")
    assert eviction_order(bench, "aa", "aabb", "aabbcc") == ["aabbcc", "aabb", "aa"]


@pytest.mark.parametrize(("now", "order"), [(4.9, ["cc", "bb", "aa"]), (5, ["aa", "bb", "cc"])])
def test_a_priority_lasts_for_its_duration(now, order):
    bench = Bench([None], [3])
    bench.run("aa", priority=90, seconds=5)
    bench.run("bb")
    bench.run("cc", priority=10, seconds=5)
    bench.now = now
    assert eviction_order(bench, "aa", "bb", "cc") == order


@pytest.mark.parametrize(
    ("again", "order"), [({}, ["aa", "bb"]), ({"priority": 90, "seconds": 5}, ["bb", "aa"])], ids=["read", "renewed"]
)
def test_reading_a_prefix_neither_lowers_nor_prolongs_its_priority(again, order):
    bench = Bench([None], [3])
    bench.run("aa", priority=90, seconds=5)
    bench.run("bb", priority=50)
    bench.now = 4
    bench.run("aa!", **again)
    assert bench.pools[0].idle.ranks[0][0] == 90
    bench.now = 6
    bench.pools[0].take(6)
    assert eviction_order(bench, "aa", "bb") == order


@pytest.mark.parametrize(("priority", "priorities"), [(90, [90, 35]), (10, [10, 10])])
def test_an_answer_ranks_no_higher_than_the_default_or_its_prompt(priority, priorities):
    bench = Bench([None], [3])
    bench.run("aa", answer=3, priority=priority)
    assert [bench.pools[0].idle.ranks[block][0] for block in bench.stored("aa..")] == priorities


def test_two_sequences_that_compute_one_block_end_up_sharing_it():
    bench = Bench([None], [8])
    first, second = bench.add("aa", answer=5), bench.add("aa", answer=5)
    assert [span[1:] for span in bench.step()] == [(0, 2), (0, 2)]
    assert (first.tables, second.tables, bench.pools[0].holders) == ([[0]], [[0]], {0: 2})
    bench.abort(first)
    bench.drain()


def test_a_ranking_does_not_grow_with_its_history():
    ranking = Ranking()
    for turn in range(1000):
        ranking.put(turn % 3, float(turn))
    assert ranking.lowest() == 1
    assert len(ranking._heap) < 30
