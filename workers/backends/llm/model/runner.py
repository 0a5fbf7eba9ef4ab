"""Owns the KV pool, and runs all of a step's spans through the model as one row of tokens."""

import contextlib
from typing import Any

import numpy as np

from ..libraries import torch
from ..sequence import Layout, TokenSpan
from .attention import Paging, Reads
from .families import head_shape
from .loading import Loaded
from .tiles import Limits, Tables, in_tile_order

_KIB, _MIB = 1 << 10, 1 << 20


class Runner:
    def __init__(self, loaded: Loaded, layout: Layout) -> None:
        assert layout.windows == loaded.windows
        self._model, self._device, self._dtype = loaded.model, loaded.device, loaded.model.dtype
        self._layout, self._layer_groups = layout, loaded.layer_groups
        heads, head_size = head_shape(loaded.model.config)
        slot_counts = [layout.block_counts[group] * layout.block_size for group in loaded.layer_groups]
        # For each layer. On a CPU, a page takes no memory until it is written.
        self.pools = [
            torch.empty((slots, 2 * heads, head_size), dtype=self._dtype, device=self._device) for slots in slot_counts
        ]
        slot_bytes = loaded.kv_bytes_per_token // len(self.pools)
        # A CPU wants a tile to stay in its caches, and a GPU wants few kernels.
        if self._device.type == "cpu":
            self._limits = Limits(queries=128, slots=2 * _MIB // slot_bytes, padding=256 * _KIB // slot_bytes)
        else:
            self._limits = Limits(queries=1024, slots=256 * _MIB // slot_bytes, padding=64 * _MIB // slot_bytes)

    def forward(self, spans: list[TokenSpan]) -> Any:
        """Runs the spans, and returns FP32 logits with each span's `logit_rows`, in order."""
        order = in_tile_order(spans)
        packed = [spans[index] for index in order]
        lengths = np.array([stop - start for _, start, stop in packed])
        ends = np.cumsum(lengths)
        tokens = np.array([token for sequence, start, stop in packed for token in sequence.tokens[start:stop]])
        # For each token, its span and its position.
        owners = np.repeat(np.arange(len(packed)), lengths)
        positions = np.arange(len(tokens)) + (np.array([span.stop for span in packed]) - ends)[owners]
        own_ends = zip(spans, ends[np.argsort(order)], strict=True)
        sampled = np.concatenate([np.arange(end - span.logit_rows, end) for span, end in own_ends])
        with torch.inference_mode(), self._attention_kernels():
            logits = self._model(
                input_ids=self._on_device(tokens[None]),
                position_ids=self._on_device(positions[None]),
                logits_to_keep=self._on_device(sampled),
                paging=self._paging(packed, owners, positions),
                use_cache=False,
                return_dict=True,
            ).logits
        # A copy, since a tensor from inference mode cannot be changed outside it.
        return logits[0].to(torch.float32, copy=True)

    def _paging(self, spans: list[TokenSpan], owners: np.ndarray, positions: np.ndarray) -> list[Paging]:
        groups = []
        for group, window in enumerate(self._layout.windows):
            tables = Tables(spans, group, window, self._layout.block_size)
            reads = [Reads.of(tile, self._device, self._dtype) for tile in tables.tiles(self._limits)]
            groups.append((self._on_device(tables.slots(owners, positions)), reads))
        return [Paging(pool, *groups[group]) for pool, group in zip(self.pools, self._layer_groups, strict=True)]

    def _on_device(self, array: np.ndarray) -> Any:
        return torch.from_numpy(array).to(self._device, non_blocking=True)

    def _attention_kernels(self) -> Any:
        """Chooses attention kernels. Not cuDNN's, which builds a plan for each new shape, and so for most steps."""
        if self._device.type == "cpu":
            return contextlib.nullcontext()
        kernels = torch.nn.attention.SDPBackend
        return torch.nn.attention.sdpa_kernel([kernels.EFFICIENT_ATTENTION, kernels.MATH])
