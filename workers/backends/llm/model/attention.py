"""Attention over the paged pool.

A layer's pool is [slots, 2 * key heads, head size]: a token's keys, and then its values.
"""

import warnings
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...huggingface.libraries import torch
from .tiles import Tile

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", UserWarning)


class Scoring(NamedTuple):
    """How the product of a query and a key becomes a score."""

    scale: float
    # Scores approach this and never pass it.
    cap: float | None


class Reader(Protocol):
    """Attends for some consecutive tokens of a step, in any layer of one group."""

    tokens: int

    def __call__(self, queries: Any, pool: Any, scoring: Scoring) -> Any:
        """Takes [tokens, heads, head size], and gives [tokens, heads * head size]."""
        ...


class Paging(NamedTuple):
    """Where one group's layers write and read in one step."""

    # For each of the step's tokens, its slot.
    writes: Any
    readers: list[Reader]


def attend(queries: Any, keys_and_values: Any, pool: Any, paging: Paging, scoring: Scoring) -> Any:
    """Writes the step's keys and values to the pool, and attends over it."""
    writes, readers = paging
    pool.index_copy_(0, writes, keys_and_values)
    if len(readers) == 1:
        return readers[0](queries, pool, scoring)
    parts = queries.split_with_sizes([reader.tokens for reader in readers])
    return torch.cat([reader(part, pool, scoring) for reader, part in zip(readers, parts, strict=True)])


def tile_reader(tile: Tile, pool: Any, heads: int) -> Reader:
    """Chooses how to read a tile from pools like this one."""
    if tile.first.shape[1] == 1 and pool.is_cpu and pool.dtype == torch.float32:
        return InPlaceReader(tile, pool, heads)
    return CopyingReader(tile, pool)


class InPlaceReader:
    """Attends for one token of each sequence, and reads keys and values where they lie. For FP32 on a CPU.

    PyTorch has no paged kernel there, but two of its kernels take rows by index. With the pool as a matrix that has a
    row for each head of each slot, the scores are a few chosen entries of queries x pool, which `sampled_addmm`
    computes, and the result is a weighted sum of chosen rows, which is `embedding_bag`.
    """

    def __init__(self, tile: Tile, pool: Any, heads: int) -> None:
        (self.tokens, width), (slots, slot_rows, self._head_size) = tile.slots.shape, pool.shape
        key_heads = slot_rows // 2
        # With 2 key heads for 4 query heads, those find slot 5's keys in rows 20 20 21 21, and its values 2 rows on.
        key_rows = (tile.slots[:, None] * slot_rows + (np.arange(heads) * key_heads // heads)[:, None]).ravel()
        self._value_rows = torch.from_numpy(key_rows + key_heads)
        self._bounds = torch.arange(0, len(key_rows) + 1, width)
        self._scores, self._mask = torch.zeros(self.tokens, heads, width), _mask(tile, pool)[:, 0]
        # It shares the memory of the scores. The kernel does not need a row's columns to be sorted or distinct.
        self._chosen = torch.sparse_csr_tensor(
            self._bounds,
            torch.from_numpy(key_rows),
            self._scores.view(-1),
            (self.tokens * heads, slots * slot_rows),
            check_invariants=False,
        )

    def __call__(self, queries: Any, pool: Any, scoring: Scoring) -> Any:
        rows, queries = pool.view(-1, self._head_size), queries.reshape(-1, self._head_size)
        torch.sparse.sampled_addmm(self._chosen, queries, rows.t(), beta=0, alpha=scoring.scale, out=self._chosen)
        weights = (_capped(self._scores, scoring.cap) + self._mask).softmax(-1).view(-1)
        sums = torch.embedding_bag(
            rows, self._value_rows, self._bounds, per_sample_weights=weights, include_last_offset=True
        )
        return sums[0].view(self.tokens, -1)


class CopyingReader:
    """Copies a tile's keys and values out of the pool, for a dense kernel. A prompt's many queries share the copy."""

    def __init__(self, tile: Tile, pool: Any) -> None:
        self.tokens = tile.first.size
        self._slots = torch.from_numpy(tile.slots.ravel()).to(pool.device, non_blocking=True)
        self._mask = _mask(tile, pool)

    def __call__(self, queries: Any, pool: Any, scoring: Scoring) -> Any:
        (sequences, _, per_sequence, width), key_heads, size = self._mask.shape, pool.shape[1] // 2, pool.shape[2]
        queries = queries.view(self.tokens, key_heads, -1, size)
        copy = pool.index_select(0, self._slots).view(sequences, width, 2, key_heads, size)
        keys, values = copy.permute(2, 0, 3, 1, 4)
        if per_sequence == 1:
            # The heads that share a key head take the place of queries.
            return self._attend(queries, keys, values, scoring).reshape(self.tokens, -1)
        # The key heads take the place of sequences, and are shared without another copy.
        shape = (key_heads, queries.shape[2], width, size)
        keys, values = keys.transpose(0, 1).expand(shape), values.transpose(0, 1).expand(shape)
        result = self._attend(queries.permute(1, 2, 0, 3), keys, values, scoring)
        return result.permute(2, 0, 1, 3).reshape(self.tokens, -1)

    def _attend(self, queries: Any, keys: Any, values: Any, scoring: Scoring) -> Any:
        if scoring.cap is None:
            attention = torch.nn.functional.scaled_dot_product_attention
            return attention(queries, keys, values, self._mask, scale=scoring.scale)
        scores = _capped((queries @ keys.mT).mul_(scoring.scale), scoring.cap).add_(self._mask)
        return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values


def _mask(tile: Tile, pool: Any) -> Any:
    """What to add to a tile's scores to hide keys: [sequences, 1, queries, keys]."""
    first, last = (torch.from_numpy(part).to(pool.device, non_blocking=True) for part in (tile.first, tile.last))
    keys = torch.arange(tile.slots.shape[1], device=pool.device)
    is_hidden = (keys < first[:, None, :, None]) | (keys > last[:, None, :, None])
    return torch.zeros_like(is_hidden, dtype=pool.dtype).masked_fill_(is_hidden, -torch.inf)


def _capped(scores: Any, cap: float | None) -> Any:
    return scores if cap is None else scores.div_(cap).tanh_().mul_(cap)
