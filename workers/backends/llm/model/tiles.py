"""Cuts a step's attention into rectangles of queries and keys, and finds the keys' slots in the pool.

A tile names only slots that hold its own sequences' tokens. Padding repeats a sequence's newest slot, because a mask
does not stop a NaN: whatever lies in the rest of the pool is never read.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..sequence import TokenSpan

# CUDA's attention kernels would otherwise copy the mask, in every layer, to align its rows.
_KEY_MULTIPLE = 8


class Limits(NamedTuple):
    # Of one span in a tile. Smaller tiles skip more of what is masked anyway.
    queries: int
    # In a tile of several sequences.
    slots: int
    # The padding that costs as much as another tile.
    padding: int


class Tile(NamedTuple):
    """One rectangle of attention. Its queries are the next sequences x queries rows of the step."""

    # [sequences, keys]
    slots: np.ndarray
    # [sequences, queries]: each query sees the keys [first, last] of its row of slots.
    first: np.ndarray
    last: np.ndarray


class Tables:
    """One layer group's blocks, for spans that come in the order of `in_tile_order`."""

    def __init__(self, spans: list[TokenSpan], group: int, window: int | None, block_size: int) -> None:
        self._block_size = block_size
        self._starts = np.array([span.start for span in spans])
        self._stops = np.array([span.stop for span in spans])
        self._window = window or int(self._stops.max())
        blocks, origins = [], []
        for sequence, start, stop in spans:
            oldest = max(0, start - self._window + 1) // block_size
            origins.append(len(blocks) - oldest)
            blocks += sequence.tables[group][oldest : (stop - 1) // block_size + 1]
        self._blocks, self._origins = np.array(blocks), np.array(origins)
        assert self._blocks.min() >= 0, "a span needs a block that its sequence has released"

    def slots(self, spans: np.ndarray, positions: np.ndarray) -> np.ndarray:
        indices, offsets = np.divmod(positions, self._block_size)
        return self._blocks[self._origins[spans] + indices] * self._block_size + offsets

    def tiles(self, limits: Limits) -> Iterator[Tile]:
        singles = int((self._stops - self._starts == 1).sum())
        for spans in _buckets(np.minimum(self._stops[:singles], self._window), limits):
            yield self._tile(spans, self._starts[spans, None])
        for span in range(singles, len(self._starts)):
            positions = np.arange(self._starts[span], self._stops[span])
            for start in range(0, len(positions), limits.queries):
                yield self._tile(np.array([span]), positions[None, start : start + limits.queries])

    def _tile(self, spans: np.ndarray, positions: np.ndarray) -> Tile:
        # With a window of 3, the queries at 5 and 6 need the keys at 3 to 6, and see [0, 2] and [1, 3] of those.
        first = np.maximum(positions - self._window + 1, 0)
        oldest, newest = first[:, :1], positions[:, -1:]
        width = -(-(int((newest - oldest).max()) + 1) // _KEY_MULTIPLE) * _KEY_MULTIPLE
        keys = np.minimum(oldest + np.arange(width), newest)
        return Tile(self.slots(spans[:, None], keys), first - oldest, positions - oldest)


def in_tile_order(spans: list[TokenSpan]) -> list[int]:
    """Orders spans: single tokens first, from the longest sequence down, so that neighbours need little padding."""
    return sorted(range(len(spans)), key=lambda index: (spans[index].stop - spans[index].start > 1, -spans[index].stop))


def _buckets(lengths: np.ndarray, limits: Limits) -> Iterator[np.ndarray]:
    """Runs of these falling lengths, each to be padded to its first."""
    start = 0
    while start < len(lengths):
        candidates = lengths[start : start + max(1, limits.slots // lengths[start])]
        count = int((np.cumsum(lengths[start] - candidates) <= limits.padding).sum())
        yield np.arange(start, start + count)
        start += count
