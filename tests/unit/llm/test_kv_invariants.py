"""Random traffic on tiny pools. The bench checks every read and the books at each step."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from inferfleet.workers.backends.llm.sequence import HOLE
from support.llm.kv_harness import Bench

GROUPS = st.lists(st.tuples(st.none() | st.integers(1, 9), st.integers(2, 12)), min_size=1, max_size=3)


def longest_usable(bench, text):
    """The rule, tried on every length."""
    rows = [bench.stored(text, group) for group in range(len(bench.windows))]
    return max(
        length
        for length in range(0, min(len(text), len(rows[0]) * bench.size + 1), bench.size)
        if all(
            row[position // bench.size] != HOLE
            for row, window in zip(rows, bench.windows, strict=True)
            for position in range(max(0, length - window + 1) if window else 0, length)
        )
    )


def traffic(bench, chance, background=0.0):
    longest = min(bench.scheduler.max_length or 24, 24)
    texts = ["".join(chance.choices("a.", k=longest))]

    def abort():
        if bench.final_lengths and chance.random() < 0.05:
            bench.abort(chance.choice(list(bench.final_lengths)))

    for _ in range(30):
        bench.now += chance.random()
        while len(bench.final_lengths) < 5 and chance.random() < 0.4:
            text = chance.choice(texts)[: chance.randint(0, longest)] + "".join(chance.choices("a.", k=longest))
            texts.append(text[:longest])
            length = chance.randint(1, chance.randint(1, longest))
            salt, priority, seconds = map(chance.choice, (["", "", "", "s"], [0, 35, 35, 90], [None, 0, 3]))
            is_background = bool(background) and chance.random() < background
            bench.add(text[:length], chance.randint(1, longest - length + 1), salt, priority, seconds, is_background)
        text = chance.choice(texts)
        assert len(bench.hit(text)) == longest_usable(bench, text)
        abort()
        oldest = list(bench.final_lengths)[:1]
        spans = bench.step(abort)
        assert background or [span.sequence for span in spans[:1]] == oldest
        assert sum(span.stop - span.start for span in spans) <= bench.scheduler.token_budget


@settings(max_examples=150)
@given(GROUPS, st.integers(1, 4), st.integers(1, 16), st.integers(1, 6), st.integers(0, 2**32))
def test_every_read_is_right_and_the_books_balance(groups, block_size, budget, max_sequences, seed):
    bench = Bench(*zip(*groups, strict=True), block_size, budget, max_sequences, reuse=seed % 8 != 7)
    traffic(bench, random.Random(seed), background=0.5 * (seed % 3 == 1))
    bench.drain()
    assert bench.scheduler.kv_use == 0
    for group, pool in enumerate(bench.pools):
        bench.evict(group, *pool.idle.ranks)
    assert bench.nodes() == []


def test_that_traffic_preempts_and_hits():
    """Or the property would hold for little."""
    bench = Bench([None, 5], [12, 9], budget=8)
    chance, hits = random.Random(0), []
    add = bench.add
    bench.add = lambda *options: hits.append(add(*options))
    for _ in range(5):
        traffic(bench, chance)
    assert bench.scheduler.preemptions and any(sequence.cached for sequence in hits)
