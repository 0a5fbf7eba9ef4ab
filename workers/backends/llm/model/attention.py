"""Attention over the paged pool, which transformers' layers call in place of their own."""

from typing import Any, NamedTuple

from ..libraries import torch, transformers
from .tiles import Tile

_NAME = "inferfleet"


class Reads(NamedTuple):
    """A tile's indexes and mask, on the device."""

    # [sequences * keys]
    slots: Any
    # [sequences, 1, queries, keys], to add to the scores.
    mask: Any

    @classmethod
    def of(cls, tile: Tile, device: Any, dtype: Any) -> "Reads":
        slots, first, last = (torch.from_numpy(part).to(device, non_blocking=True) for part in tile)
        keys = torch.arange(slots.shape[1], device=device)
        is_hidden = (keys < first[:, None, :, None]) | (keys > last[:, None, :, None])
        mask = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
        return cls(slots.flatten(), mask)


class Paging(NamedTuple):
    """What one layer needs for one step."""

    # [slots, 2 * key heads, head size]: a token's keys, and then its values.
    pool: Any
    # For each of the step's tokens, its slot.
    writes: Any
    reads: list[Reads]


def register_attention() -> str:
    """Registers paged attention, and returns its name.

    transformers builds no masks for a name that it does not know.
    """
    transformers.AttentionInterface.register(_NAME, _paged_attention)
    return _NAME


def _paged_attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: None,
    *,
    paging: list[Paging],
    scaling: float,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Any, None]:
    """Attends over the pool. Takes [1, heads, tokens, head size], and gives [1, tokens, heads, head size]."""
    pool, writes, reads = paging[module.layer_idx]
    pool.index_copy_(0, writes, torch.cat((key[0].transpose(0, 1), value[0].transpose(0, 1)), 1))
    key_heads, size = key.shape[1], key.shape[3]
    query = query[0].transpose(0, 1)
    outputs, row = [], 0
    for slots, mask in reads:
        sequences, _one, queries, width = mask.shape
        own = query[row : row + sequences * queries].view(sequences * queries, key_heads, -1, size)
        keys, values = pool.index_select(0, slots).view(sequences, width, 2, key_heads, size).permute(2, 0, 3, 1, 4)
        if queries == 1:
            # The heads that share a key head take the place of queries.
            outputs.append(_attend(own, keys, values, mask, scaling, softcap))
        else:
            # The key heads take the place of sequences, and are shared without a copy.
            shape = (key_heads, own.shape[2], width, size)
            keys, values = keys.transpose(0, 1).expand(shape), values.transpose(0, 1).expand(shape)
            outputs.append(_attend(own.permute(1, 2, 0, 3), keys, values, mask, scaling, softcap).permute(2, 0, 1, 3))
        row += sequences * queries
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).reshape(1, row, -1, size), None


def _attend(query: Any, keys: Any, values: Any, mask: Any, scaling: float, softcap: float | None) -> Any:
    if softcap is None:
        return torch.nn.functional.scaled_dot_product_attention(query, keys, values, mask, scale=scaling)
    scores = (query @ keys.mT).mul_(scaling / softcap).tanh_().mul_(softcap).add_(mask)
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
