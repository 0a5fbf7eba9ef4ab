"""How large the KV pool and a step are: as configured, or else from the model and its device."""

import os
from typing import NamedTuple

from ....runtime.telemetry.kernel import memory_bytes, memory_of
from ....schemas.config.model_config import Config
from ....schemas.errors import ConfigError
from ....schemas.wire.generation import MAX_LENGTH
from ..huggingface.libraries import torch
from ..settings import whole_number
from .model.graphs import KERNEL_BLOCK_SIZE, kernel_obstacle
from .model.loading import Loaded
from .sequence import Layout

_CPU_POOL_BYTES, _CPU_POOL_SHARE, _GPU_POOL_SHARE = 2 << 30, 0.25, 0.5
# Of what the weights leave of a budget.
_BUDGET_SHARE = 0.5
# Each block has books in Python, which a very small model would otherwise have millions of.
_MOST_CPU_TOKENS, _MOST_GPU_TOKENS = 1 << 18, 1 << 21
_BLOCK_SIZE = 16
# Each running request holds at least one.
_FEWEST_LARGE_BLOCKS = 64
# Under half a second of one core's work. An abort waits for the step that is under way.
_STEP_OPERATIONS_PER_THREAD = 28e9


class Wanted(NamedTuple):
    """The sizes that the model's parameters ask for. 0 leaves one to be worked out."""

    max_length: int
    kv_cache_tokens: int
    block_size: int
    max_batch_tokens: int
    max_sequences: int


class Sizes(NamedTuple):
    layout: Layout
    max_batch_tokens: int
    max_sequences: int
    # The pool may allow less.
    max_length: int


def read_wanted(config: Config) -> Wanted:
    wanted = Wanted(whole_number(config, MAX_LENGTH), *(whole_number(config, name) for name in Wanted._fields[1:]))
    if wanted.max_length == 1:
        raise ConfigError(f"parameters.{MAX_LENGTH}", "must be at least 2, for a prompt and an answer")
    if 0 < wanted.kv_cache_tokens < 2 * (block_size := wanted.block_size or _BLOCK_SIZE):
        raise ConfigError("parameters.kv_cache_tokens", f"must be at least two blocks of {block_size} tokens")
    return wanted


def choose_sizes(wanted: Wanted, loaded: Loaded, threads: int, budget: int | None = None) -> Sizes:
    """`budget` is the worker's, for the memory of the model's device."""
    on_gpu = loaded.device.type == "cuda"
    max_length = min(wanted.max_length or loaded.context_length, loaded.context_length)
    max_sequences = wanted.max_sequences or (256 if on_gpu else 64)
    tokens = wanted.kv_cache_tokens or min(
        _pool_bytes(loaded, budget) // loaded.kv_bytes_per_token, _MOST_GPU_TOKENS if on_gpu else _MOST_CPU_TOKENS
    )
    block_size = wanted.block_size or _block_size(loaded, tokens)
    blocks = max(2, tokens // block_size)
    layout = Layout(block_size, tuple(loaded.windows), (blocks,) * len(loaded.windows))
    step = wanted.max_batch_tokens or (4096 if on_gpu else _cpu_step_tokens(loaded, threads))
    return Sizes(layout, step, max_sequences, max_length)


def _block_size(loaded: Loaded, pool_tokens: int) -> int:
    """Small blocks waste less and share shorter prefixes, but decoding with CUDA graphs needs large ones."""
    is_roomy = pool_tokens >= _FEWEST_LARGE_BLOCKS * KERNEL_BLOCK_SIZE
    return KERNEL_BLOCK_SIZE if is_roomy and not kernel_obstacle(loaded) else _BLOCK_SIZE


def _pool_bytes(loaded: Loaded, budget: int | None) -> int:
    if loaded.device.type == "cuda":
        torch.cuda.empty_cache()
        size = int(torch.cuda.mem_get_info(loaded.device)[0] * _GPU_POOL_SHARE)
        taken = torch.cuda.memory_reserved(loaded.device) if budget else 0
    else:
        size, taken = min(_CPU_POOL_BYTES, int(memory_bytes() * _CPU_POOL_SHARE)), memory_of(os.getpid())[0]
    return min(size, int((budget - taken) * _BUDGET_SHARE)) if budget else size


def _cpu_step_tokens(loaded: Loaded, threads: int) -> int:
    operations_per_token = 2 * loaded.model.parameter_count
    return max(16, min(512, int(threads * _STEP_OPERATIONS_PER_THREAD / operations_per_token) // 16 * 16))
