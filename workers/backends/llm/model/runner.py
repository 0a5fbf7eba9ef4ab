"""Owns the KV pool, and runs all of a step's spans through the model as one row of tokens."""

import contextlib
from typing import Any

import numpy as np

from .....runtime.logs import log
from ....cuda.faults import exit_if_gpu_is_lost
from ...huggingface.libraries import torch
from ..sequence import Layout, Sequence, TokenSpan
from .attention import Paging, tile_reader
from .families import head_shape
from .graphs import KERNEL_BLOCK_SIZE, DecodeGraphs, kernel_obstacle
from .loading import Loaded
from .tiles import Limits, Tables, in_tile_order

_KIB, _MIB = 1 << 10, 1 << 20
# Of the hidden states' norm. Two kernels round differently in 16 bits, but reading the wrong keys changes far more.
_GRAPH_TOLERANCE = 0.1


class Runner:
    def __init__(self, loaded: Loaded, layout: Layout) -> None:
        assert layout.windows == loaded.windows
        self._model, self._device = loaded.model, loaded.device
        self._layout, self._layer_groups = layout, loaded.layer_groups
        heads, head_size = head_shape(loaded.model.config)
        slot_counts = [layout.block_counts[group] * layout.block_size for group in loaded.layer_groups]
        # For each layer. On a CPU, a page takes no memory until it is written.
        self.pools = [
            torch.empty((slots, 2 * heads, head_size), dtype=loaded.model.dtype, device=self._device)
            for slots in slot_counts
        ]
        slot_bytes = loaded.kv_bytes_per_token // len(self.pools)
        # A CPU wants a tile to stay in its caches, and a GPU wants few kernels.
        if self._device.type == "cpu":
            self._limits = Limits(queries=128, slots=2 * _MIB // slot_bytes, padding=256 * _KIB // slot_bytes)
        else:
            self._limits = Limits(queries=1024, slots=256 * _MIB // slot_bytes, padding=64 * _MIB // slot_bytes)
        self.graphs = self._capture_graphs(loaded) if self._device.type == "cuda" else None

    def forward(self, spans: list[TokenSpan]) -> Any:
        """Runs the spans, and returns FP32 logits with each span's `logit_rows`, in order."""
        with torch.inference_mode():
            if self.graphs and self.graphs.can_run(spans):
                hidden, ends = self.graphs.hidden_states(spans), np.arange(len(spans)) + 1
            else:
                hidden, ends = self._run_eagerly(spans)
        wanted = np.concatenate([np.arange(end - span.logit_rows, end) for span, end in zip(spans, ends, strict=True)])
        # Outside inference mode, since the caller could not change a tensor from inside it.
        return self._model.logits(hidden[self._on_device(wanted)])

    def _run_eagerly(self, spans: list[TokenSpan]) -> tuple[Any, np.ndarray]:
        """Returns the hidden states of all tokens, and where among them each span ends."""
        order = in_tile_order(spans)
        packed = [spans[index] for index in order]
        lengths = np.array([stop - start for _, start, stop in packed])
        ends = np.cumsum(lengths)
        tokens = np.array([token for sequence, start, stop in packed for token in sequence.tokens[start:stop]])
        # For each token, its span and its position.
        owners = np.repeat(np.arange(len(packed)), lengths)
        positions = np.arange(len(tokens)) + (np.array([span.stop for span in packed]) - ends)[owners]
        pagings = self._pagings(packed, owners, positions)
        with self._attention_kernels():
            hidden = self._model.hidden_states(self._on_device(tokens), self._on_device(positions), self.pools, pagings)
        return hidden, ends[np.argsort(order)]

    def _pagings(self, spans: list[TokenSpan], owners: np.ndarray, positions: np.ndarray) -> list[Paging]:
        groups = []
        for group, window in enumerate(self._layout.windows):
            tables = Tables(spans, group, window, self._layout.block_size)
            pool, heads = self.pools[self._layer_groups.index(group)], self._model.config.num_attention_heads
            readers = [tile_reader(tile, pool, heads) for tile in tables.tiles(self._limits)]
            groups.append(Paging(self._on_device(tables.slots(owners, positions)), readers))
        return [groups[group] for group in self._layer_groups]

    def _capture_graphs(self, loaded: Loaded) -> DecodeGraphs | None:
        """Captures the decode graphs and checks them, or logs why decoding goes without."""
        if not (obstacle := kernel_obstacle(loaded)) and self._layout.block_size % KERNEL_BLOCK_SIZE:
            obstacle = f"block_size is not a multiple of {KERNEL_BLOCK_SIZE}"
        if obstacle:
            log.info("decoding without CUDA graphs", reason=obstacle)
            return None
        try:
            with torch.inference_mode():
                graphs = DecodeGraphs(loaded, self._layout, self.pools)
                self._check(graphs, loaded)
        except Exception as error:
            exit_if_gpu_is_lost()
            log.warning("decoding without CUDA graphs, which failed", reason=f"{type(error).__name__}: {error}")
            return None
        return graphs

    def _check(self, graphs: DecodeGraphs, loaded: Loaded) -> None:
        """Raises unless a padded graph decodes like the eager path, for a sequence whose blocks are out of order."""
        length = min(self._layout.block_size + 4, loaded.context_length)
        tokens = [position % loaded.vocab_size for position in range(length)]
        sequence = Sequence(tokens, length, tables=[[1, 0] for _ in self._layout.windows])
        self._run_eagerly([TokenSpan(sequence, 0, length)])
        spans = [TokenSpan(sequence, position, position + 1) for position in (length - 1, length // 2, 1)]
        hidden, ends = self._run_eagerly(spans)
        expected = hidden[self._on_device(ends - 1)].float()
        error = float(((graphs.hidden_states(spans) - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error < _GRAPH_TOLERANCE:
            raise ArithmeticError(f"a trial step differs from the eager one by {error:.0%}")

    def _on_device(self, array: np.ndarray) -> Any:
        return torch.from_numpy(array).to(self._device, non_blocking=True)

    def _attention_kernels(self) -> Any:
        """Chooses attention kernels. Not cuDNN's, which builds a plan for each new shape, and so for most steps."""
        if self._device.type == "cpu":
            return contextlib.nullcontext()
        kernels = torch.nn.attention.SDPBackend
        return torch.nn.attention.sdpa_kernel([kernels.EFFICIENT_ATTENTION, kernels.MATH])
