"""A heap of blocks in which any block can be moved or taken out, in amortized logarithmic time."""

import heapq
from typing import Generic, TypeVar

Rank = TypeVar("Rank", float, tuple[int, int])


class Ranking(Generic[Rank]):
    def __init__(self) -> None:
        self.ranks: dict[int, Rank] = {}
        # An entry that disagrees with `ranks` is stale, and is skipped.
        self._heap: list[tuple[Rank, int]] = []

    def put(self, block: int, rank: Rank) -> None:
        self.ranks[block] = rank
        heapq.heappush(self._heap, (rank, block))
        if len(self._heap) > 2 * len(self.ranks) + 16:
            self._heap = [(rank, block) for block, rank in self.ranks.items()]
            heapq.heapify(self._heap)

    def discard(self, block: int) -> None:
        self.ranks.pop(block, None)

    def lowest(self) -> int:
        """The block with the lowest rank. There must be one."""
        while self.ranks.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][1]
