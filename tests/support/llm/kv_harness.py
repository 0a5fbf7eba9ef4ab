"""A step scheduler with a runner that only notes which prefix each slot was written for, and checks every read."""

from collections import Counter
from operator import attrgetter

from inferfleet.workers.backends.llm.scheduling import StepScheduler
from inferfleet.workers.backends.llm.sequence import HOLE, Layout, Retention, Sequence


class Bench:
    """A token is a character, and an answer is all dots."""

    def __init__(self, windows, counts, block_size=2, budget=64, max_sequences=8, reuse=True):
        self.size, self.windows, self.now = block_size, windows, 0.0
        self.scheduler = StepScheduler(Layout(block_size, tuple(windows), tuple(counts)), budget, max_sequences, reuse)
        self.pools = [group.pool for group in self.scheduler.cache.groups]
        self.slots, self.final_lengths = {}, {}

    def add(self, text, answer=1, salt="", priority=35, seconds=None, is_background=False):
        sequence = Sequence(
            list(text.encode()), len(text), salt, Retention(priority, seconds), is_background=is_background
        )
        self.scheduler.add(sequence)
        self.final_lengths[sequence] = len(text) + answer
        return sequence

    def abort(self, sequence):
        self.scheduler.remove(sequence, self.now)
        del self.final_lengths[sequence]

    def step(self, meanwhile=lambda: None):
        spans = self.scheduler.schedule(self.now)
        assert all(span.is_last for span in spans[:-1]), "an older sequence was left short"
        self.forward(spans)
        meanwhile()
        self.scheduler.commit(spans)
        for span in spans:
            if span.is_last and span.sequence in self.final_lengths:
                span.sequence.tokens.append(ord("."))
                if len(span.sequence.tokens) == self.final_lengths[span.sequence]:
                    self.abort(span.sequence)
        self.check_books()
        return spans

    def drain(self):
        for _ in range(2000):
            if not self.final_lengths:
                return
            assert self.step()
        raise AssertionError("the sequences never ended")

    def run(self, text, **options):
        sequence = self.add(text, **options)
        self.drain()
        return sequence

    def hit(self, text, salt=""):
        return text[: self.scheduler.cached_length(list(text.encode()), salt)]

    def stored(self, text, group=0):
        """The group's block for each of the text's, as far as the tree has nodes."""
        path = self.scheduler.cache.root.path("", list(text.encode()), self.size, len(text) // self.size)
        return [node.blocks[group] for node in path]

    def evict(self, group, *blocks):
        """Through the pool's own eviction, with these blocks put first in line."""
        pool = self.pools[group]
        for block in blocks:
            assert block in pool.idle.ranks
            pool.idle.put(block, (-1, 0))
        for block in [pool.take(self.now) for _ in range(len(pool.free) + len(blocks))]:
            pool.release_lowest(block)
        self.check_books()

    def nodes(self):
        found = list(self.scheduler.cache.root.children.values())
        for node in found:
            found.extend(node.children.values())
        return found

    def forward(self, spans):
        """As in a layer of the model, the whole batch writes before any of it reads."""
        for group, window in enumerate(self.windows):
            for sequence, start, stop in spans:
                for position in range(start, stop):
                    slot, prefix = self._slot(sequence, group, position)
                    assert self.pools[group].holders[slot[1]] == 1 and slot[1] not in self.pools[group].nodes
                    self.slots[slot] = prefix
            for sequence, start, stop in spans:
                for position in range(max(0, start - window + 1) if window else 0, stop):
                    slot, prefix = self._slot(sequence, group, position)
                    assert self.slots[slot] == prefix

    def _slot(self, sequence, group, position):
        block = sequence.tables[group][position // self.size]
        return (group, block, position % self.size), (sequence.salt, sequence.tokens[: position + 1])

    def check_books(self):
        running, waiting, nodes = self.scheduler.running, self.scheduler.waiting, self.nodes()
        kind = attrgetter("is_background")
        assert sorted(running + waiting, key=kind) == sorted(self.final_lengths, key=kind), "not in order of arrival"
        assert waiting == sorted(waiting, key=kind), "a live sequence waits behind a background one"
        assert not any(sequence.tables or sequence.computed for sequence in waiting)
        assert sum(node.pins for node in nodes) == len(running)
        assert all(node.children or node.pins or set(node.blocks) != {HOLE} for node in nodes), "a useless placeholder"
        for group, (pool, window) in enumerate(zip(self.pools, self.windows, strict=True)):
            held = Counter(block for sequence in running for block in sequence.tables[group] if block != HOLE)
            assert pool.holders == held
            assert sorted([*pool.free, *pool.idle.ranks, *held]) == list(range(pool.size))
            in_tree = [(node.blocks[group], node) for node in nodes if node.blocks[group] != HOLE]
            assert dict(in_tree) == pool.nodes and len(in_tree) == len(pool.nodes)
            assert pool.idle.ranks.keys() == pool.nodes.keys() - held.keys()
            for sequence in running:
                read = range(max(0, sequence.computed - window + 1) if window else 0, sequence.computed)
                kept = {position for position, block in enumerate(sequence.tables[group]) if block != HOLE}
                # The block that the next token is written to may have been begun.
                assert kept - {sequence.computed // self.size} <= {position // self.size for position in read}
