"""Tracks which KV blocks each sequence holds, and which prefixes can be reused.

1. A prefix of length L is usable if every group has the blocks that token L reads. With holes, that says nothing
   about a shorter one, so each length is judged for all groups at once.
2. A block is stored as soon as it is full, and never written again.
3. Between steps a sequence holds just the blocks that its next token reads.
"""

from typing import NamedTuple

from .....schemas.wire.sampling import DEFAULT_CACHE_PRIORITY
from ..sequence import HOLE, Layout, Retention, Sequence
from .pool import BlockPool
from .radix import Node


class Group(NamedTuple):
    pool: BlockPool
    window: int | None
    block_size: int

    def first_read(self, position: int) -> int:
        """The first block that a token reads. With blocks of 2 and a window of 4, token 6 reads [3, 7), so block 1."""
        return 0 if self.window is None else max(0, position - self.window + 1) // self.block_size

    def most_held(self, length: int) -> int:
        """How many blocks it takes to reach this length a token at a time. A window seldom starts at a block's edge."""
        if self.window is not None:
            length = min(length, self.window + self.block_size - 1)
        return -(-length // self.block_size)


class KVCache:
    def __init__(self, layout: Layout, reuse: bool = True) -> None:
        self.block_size, self.reuse = layout.block_size, reuse
        self.groups = [
            Group(BlockPool(index, count), window, layout.block_size)
            for index, (window, count) in enumerate(zip(layout.windows, layout.block_counts, strict=True))
        ]
        self.root = Node(None, "", [HOLE] * len(self.groups))
        # For each open sequence, the node of its last full block.
        self._tips: dict[Sequence, Node] = {}

    @property
    def max_length(self) -> int | None:
        """The longest sequence that fits, if there is a limit.

        A group whose window slides within its pool sets none.
        """
        sizes = [(group, group.pool.size * self.block_size) for group in self.groups]
        return min((size for group, size in sizes if group.most_held(size + 1) > group.pool.size), default=None)

    def match(self, tokens: list[int], salt: str) -> list[Node]:
        """The longest usable prefix, short of the last token, whose logits are needed. It lasts until `extend`."""
        path: list[Node] = []
        usable = 0
        # For each group, the block after its latest hole.
        whole_from = [0] * len(self.groups)
        for node in self.root.path(salt, tokens, self.block_size, (len(tokens) - 1) // self.block_size):
            path.append(node)
            is_usable = True
            for index, group in enumerate(self.groups):
                if node.blocks[index] == HOLE:
                    if group.window is None:
                        return path[:usable]
                    whole_from[index] = len(path)
                is_usable &= whole_from[index] <= group.first_read(len(path) * self.block_size)
            if is_usable:
                usable = len(path)
        return path[:usable]

    def spare(self, sequences: list[Sequence], growth: int) -> list[int]:
        """For each group, the blocks left once these have all their tokens and `growth` more. For any thread."""
        spare = [group.pool.available for group in self.groups]
        for sequence in sequences:
            tables, length = sequence.tables, len(sequence.tokens) + growth
            for index, group in enumerate(self.groups):
                held = len(tables[index]) - group.first_read(sequence.computed) if tables else 0
                spare[index] -= max(0, group.most_held(length) - held)
        return spare

    def cost(self, length: int, prefix: list[Node]) -> list[int]:
        """For each group, the available blocks that a new sequence would use up. What others hold costs nothing."""
        costs = []
        for index, group in enumerate(self.groups):
            first = group.first_read(len(prefix) * self.block_size)
            shared = sum(node.blocks[index] in group.pool.holders for node in prefix[first:])
            # A window moves on from what it shares, and then needs blocks of its own.
            costs.append(group.most_held(length) - (0 if group.first_read(length) else shared))
        return costs

    def open(self, sequence: Sequence, prefix: list[Node]) -> None:
        sequence.computed = len(prefix) * self.block_size
        tables = []
        for index, group in enumerate(self.groups):
            first = group.first_read(sequence.computed)
            blocks = [node.blocks[index] for node in prefix[first:]]
            for block in blocks:
                group.pool.hold(block)
            tables.append([HOLE] * first + blocks)
        sequence.tables = tables
        self._tips[sequence] = (prefix[-1] if prefix else self.root.child(sequence.salt)).pin()

    def is_open(self, sequence: Sequence) -> bool:
        return sequence in self._tips

    def extend(self, sequence: Sequence, stop: int, now: float) -> int:
        """Takes blocks for the tokens before `stop`, or for as many as every group has room for. Returns that stop."""
        pairs = list(zip(self.groups, sequence.tables, strict=True))
        stop = min(stop, *((len(table) + group.pool.available) * self.block_size for group, table in pairs))
        for group, table in pairs:
            while len(table) * self.block_size < stop:
                table.append(group.pool.take(now))
        return stop

    def advance(self, sequence: Sequence, stop: int) -> None:
        """Notes that the tokens before `stop` are written. Storing comes first, so what leaves the window is kept."""
        start, sequence.computed = sequence.computed, stop
        if self.reuse:
            for position in range(start // self.block_size, stop // self.block_size):
                self._store(sequence, position)
        for group, table in zip(self.groups, sequence.tables, strict=True):
            # Oldest first, so the end of a prompt, which the same prompt needs again, is evicted last.
            for position in range(group.first_read(start), group.first_read(stop)):
                group.pool.release_lowest(table[position])
                table[position] = HOLE

    def close(self, sequence: Sequence, now: float) -> None:
        prompt_blocks = sequence.prompt_length // self.block_size
        # An answer is of no use without its prompt, so it never ranks higher.
        for_answer = sequence.retention if sequence.retention.priority < DEFAULT_CACHE_PRIORITY else Retention()
        for group, table in zip(self.groups, sequence.tables, strict=True):
            # Last first, so that eviction shortens a prefix instead of making a hole in it.
            for position in reversed(range(group.first_read(sequence.computed), len(table))):
                group.pool.release(table[position], sequence.retention if position < prompt_blocks else for_answer, now)
        sequence.tables = []
        self._tips.pop(sequence).unpin()

    def _store(self, sequence: Sequence, position: int) -> None:
        parent, start = self._tips[sequence], position * self.block_size
        node = self._tips[sequence] = parent.child(tuple(sequence.tokens[start : start + self.block_size])).pin()
        parent.unpin()
        for group, table in zip(self.groups, sequence.tables, strict=True):
            table[position] = group.pool.store(table[position], node)
