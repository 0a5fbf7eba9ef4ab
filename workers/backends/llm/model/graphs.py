"""Decodes on a GPU by replaying CUDA graphs, whose attention is FlashAttention's paged kernel as PyTorch ships it.

A graph has fixed shapes and addresses. So there is one for each of a few batch sizes, a step is padded to the next of
those, and its inputs are copied into tensors that every replay reads.
"""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ...huggingface.libraries import torch
from ..sequence import Layout, TokenSpan
from .attention import Paging, Scoring
from .families import head_shape
from .loading import Loaded

# The kernel takes only blocks that are a multiple of this.
KERNEL_BLOCK_SIZE = 256
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)


def kernel_obstacle(loaded: Loaded) -> str | None:
    """Says why the paged kernel cannot run this model, if it cannot."""
    _, head_size = head_shape(loaded.model.config)
    if loaded.device.type != "cuda" or torch.cuda.get_device_capability(loaded.device) < (8, 0):
        return "the device is not a GPU of compute capability 8.0 or later"
    if loaded.model.dtype == torch.float32:
        return "the dtype is float32"
    if head_size % 8 or head_size > 256:
        return f"the model's heads have {head_size} features"
    if any(attention.scoring.cap for attention, _ in loaded.model.layers):
        return "the model caps its attention scores"
    return None


class BlockTableReader:
    """Attends for one token of each sequence, through a table of the blocks that it reads. It waits for nothing."""

    def __init__(self, tokens: int, window: int | None, block_size: int, most_blocks: int, device: Any) -> None:
        self.tokens, self._window, self._block_size = tokens, window, block_size
        # A window seldom starts at a block's edge.
        width = most_blocks if window is None else min(most_blocks, -(-window // block_size) + 1)
        self._table = torch.zeros((tokens, width), dtype=torch.int32, device=device)
        self._lengths = torch.ones(tokens, dtype=torch.int32, device=device)
        self._bounds = torch.arange(tokens + 1, dtype=torch.int32, device=device)
        self._kernel = importlib.import_module("torch.nn.attention.varlen").varlen_attn

    def point_at(self, tables: list[list[int]], positions: list[int]) -> None:
        """Fills the table. With blocks of 4 and a window of 3, position 9 reads blocks 1 and 2, as a length of 6."""
        table, lengths = np.zeros(self._table.shape, np.int32), []
        for row, (blocks, position) in enumerate(zip(tables, positions, strict=True)):
            first = 0 if self._window is None else max(0, position - self._window + 1) // self._block_size
            read = blocks[first : position // self._block_size + 1]
            table[row, : len(read)] = read
            lengths.append(position + 1 - first * self._block_size)
        _fill(self._table, table)
        _fill(self._lengths, lengths)

    def __call__(self, queries: Any, pool: Any, scoring: Scoring) -> Any:
        keys, values = pool.unflatten(0, (-1, self._block_size)).chunk(2, 2)
        result = self._kernel(
            queries.contiguous(),
            keys,
            values,
            cu_seq_q=self._bounds,
            # With a table, the kernel checks only this tensor's shape.
            cu_seq_k=self._bounds,
            max_q=1,
            max_k=self._table.shape[1] * self._block_size,
            scale=scoring.scale,
            # A sequence's query is aligned with its last key.
            window_size=(-1, -1) if self._window is None else (self._window - 1, 0),
            enable_gqa=True,
            seqused_k=self._lengths,
            block_table=self._table,
        )
        return result.reshape(self.tokens, -1)


class FixedStep:
    """A decode step of a fixed number of sequences, which reads its inputs from the same tensors each time."""

    def __init__(self, size: int, loaded: Loaded, layout: Layout, pools: list[Any]) -> None:
        self.size, self._model, self._pools, self._block_size = size, loaded.model, pools, layout.block_size
        # Tokens, positions, and for each group the slots to write.
        self._inputs = torch.zeros((2 + len(layout.windows), size), dtype=torch.int64, device=loaded.device)
        context_blocks = -(-loaded.context_length // layout.block_size)
        self._readers = [
            BlockTableReader(size, window, layout.block_size, min(count, context_blocks), loaded.device)
            for window, count in zip(layout.windows, layout.block_counts, strict=True)
        ]
        self._pagings = [Paging(self._inputs[2 + group], [self._readers[group]]) for group in loaded.layer_groups]

    def point_at(self, spans: list[TokenSpan]) -> None:
        """Sets the inputs. Padding repeats the last span, so it needs no block and writes what is written anyway."""
        spans = spans + spans[-1:] * (self.size - len(spans))
        positions = [span.start for span in spans]
        inputs = [[span.sequence.tokens[span.start] for span in spans], positions]
        places = [divmod(position, self._block_size) for position in positions]
        for group, reader in enumerate(self._readers):
            tables = [span.sequence.tables[group] for span in spans]
            reader.point_at(tables, positions)
            pairs = zip(tables, places, strict=True)
            inputs.append([table[index] * self._block_size + offset for table, (index, offset) in pairs])
        _fill(self._inputs, inputs)

    def run(self) -> Any:
        return self._model.hidden_states(self._inputs[0], self._inputs[1], self._pools, self._pagings)


class DecodeGraphs:
    """A graph for each batch size. Capturing writes to the pools' first slot, so it must come before any request."""

    def __init__(self, loaded: Loaded, layout: Layout, pools: list[Any]) -> None:
        self._graphs: list[tuple[FixedStep, Callable[[], Any]]] = []
        capture = _Capturer()
        # The largest is captured first, so that the others fit in its memory.
        for size in reversed(_BATCH_SIZES):
            step = FixedStep(size, loaded, layout, pools)
            self._graphs.insert(0, (step, capture(step.run)))

    def can_run(self, spans: list[TokenSpan]) -> bool:
        return len(spans) <= _BATCH_SIZES[-1] and all(stop - start == 1 for _, start, stop in spans)

    def hidden_states(self, spans: list[TokenSpan]) -> Any:
        """Gives a row for each span, which lasts until the next call."""
        step, replay = next(graph for graph in self._graphs if graph[0].size >= len(spans))
        step.point_at(spans)
        return replay()[: len(spans)]


class _Capturer:
    """Turns functions into graphs that share their memory, and of which only one may therefore run at a time."""

    def __init__(self) -> None:
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, run: Callable[[], Any]) -> Callable[[], Any]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # This restores the stream even if ending the capture raises, which torch.cuda.graph does not.
        with torch.cuda.stream(self._stream):
            # Libraries set themselves up at their first call, which cannot be captured.
            run()
            # Other threads of the process may go on using CUDA.
            with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                output = run()

        def replay() -> Any:
            graph.replay()
            return output

        return replay


def _fill(tensor: Any, values: Any) -> None:
    tensor.copy_(torch.as_tensor(values, dtype=tensor.dtype), non_blocking=True)
