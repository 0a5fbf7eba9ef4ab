"""Chooses the next token for each row of logits: bias and penalties, then temperature, top-k, top-p and min-p.

Nothing is kept between steps. A seeded draw depends on the seed and on its place in the answer alone, so neither
its neighbours nor preemption change it. Rows never mix, and only the end of `sample` waits for a GPU.
"""

import hashlib
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from ..huggingface.libraries import torch
from .decoding import Decoding
from .sequence import Sequence

# Below this a temperature is greedy, since dividing by it could overflow.
_COLDEST = 1e-5
# JSON has no infinity. OpenAI's API gives this for an impossible token.
_LEAST_LOGPROB = -9999.0
_FIRST_CANDIDATES = 256


class Draw(NamedTuple):
    sampling: Decoding
    sequence: Sequence
    # To add to the logits.
    bias: np.ndarray | None = None


class Choice(NamedTuple):
    token: int
    # These are the model's own, before penalties and temperature, and only there if asked for.
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    # Among all tokens, from 1. Only a prompt's tokens have it.
    rank: int | None = None


@torch.inference_mode()
def sample(logits: Any, draws: list[Draw]) -> list[Choice | None]:
    """Chooses a token for each row, or None where the logits are not numbers. The logits are overwritten."""
    asking = [row for row, draw in enumerate(draws) if draw.sampling.logprobs is not None]
    logprobs: Any = _rows(logits, asking).log_softmax(-1).clamp_(min=_LEAST_LOGPROB) if asking else None
    logits = logits.contiguous()
    for row, draw in enumerate(draws):
        if draw.bias is not None:
            logits[row] += _beside(logits, draw.bias)
    penalize(logits, draws)
    best, tokens = logits.max(-1)
    if warm := [row for row, draw in enumerate(draws) if draw.sampling.temperature >= _COLDEST]:
        scores = shape(_rows(logits, warm) - _rows(best, warm)[:, None], [draws[row].sampling for row in warm])
        tokens[_beside(tokens, warm)] = _race(scores, [draws[row] for row in warm])

    # One table, for one copy: the best logit, the token, its logprob, the alternatives, and their logprobs.
    width = min(max((draws[row].sampling.logprobs or 0 for row in asking), default=0), logits.shape[1])
    table = torch.stack([best.double(), tokens.double()], 1)
    if asking:
        top = logprobs.topk(width)
        parts = logprobs.gather(1, _rows(tokens, asking)[:, None]), top.indices, top.values
        table = torch.nn.functional.pad(table, (0, 1 + 2 * width))
        table[_beside(table, asking), 2:] = torch.cat([part.double() for part in parts], 1)
    return [_read(row, draw.sampling.logprobs, width) for row, draw in zip(table.tolist(), draws, strict=True)]


@torch.inference_mode()
def score(logits: Any, tokens: list[int], alternatives: int) -> list[Choice] | None:
    """Gives each row's logprob for a token that is already chosen. None if the logits are not numbers."""
    logprobs = logits.log_softmax(-1)
    if logprobs.isnan().any():
        return None
    own = logprobs.clamp_(min=_LEAST_LOGPROB).gather(1, _beside(logits, tokens)[:, None])
    ranks, top = (logprobs > own).sum(-1) + 1, logprobs.topk(min(alternatives, logits.shape[1]))
    rows = zip(tokens, own[:, 0].tolist(), top.indices.tolist(), top.values.tolist(), ranks.tolist(), strict=True)
    return [Choice(token, one, tuple(zip(ids, values, strict=True)), rank) for token, one, ids, values, rank in rows]


def _read(row: list[float], wanted: int | None, width: int) -> Choice | None:
    if not math.isfinite(row[0]):
        return None
    if wanted is None:
        return Choice(int(row[1]))
    alternatives = zip(map(int, row[3 : 3 + width]), row[3 + width :], strict=True)
    return Choice(int(row[1]), row[2], tuple(alternatives)[:wanted])


def penalize(logits: Any, draws: list[Draw]) -> None:
    """Applies the penalties in place, only at the tokens that have occurred."""
    flat, size = logits.view(-1), logits.shape[1]
    repeated, factors, answered, costs = [], [], [], []
    for row, (sampling, sequence, _) in enumerate(draws):
        if sampling.repetition_penalty != 1:
            seen = np.unique(sequence.tokens)
            repeated.append(seen + row * size)
            factors.append(np.full(len(seen), sampling.repetition_penalty, np.float32))
        if (sampling.presence_penalty or sampling.frequency_penalty) and len(sequence.tokens) > sequence.prompt_length:
            seen, counts = np.unique(sequence.tokens[sequence.prompt_length :], return_counts=True)
            answered.append(seen + row * size)
            costs.append((sampling.presence_penalty + sampling.frequency_penalty * counts).astype(np.float32))
    if repeated:
        places, factor = _beside(flat, np.concatenate(repeated)), _beside(flat, np.concatenate(factors))
        values = flat[places]
        flat[places] = torch.where(values < 0, values * factor, values / factor)
    if answered:
        flat[_beside(flat, np.concatenate(answered))] -= _beside(flat, np.concatenate(costs))


def shape(scores: Any, samplings: list[Decoding]) -> Any:
    """Applies temperature, top-k, top-p and min-p in place. A token that ties with the last one kept is kept too."""
    size = scores.shape[1]
    scores /= _beside(scores, [float(sampling.temperature) for sampling in samplings])[:, None]
    limits = [min(sampling.top_k or size, size) for sampling in samplings]
    if rows := [row for row, limit in enumerate(limits) if limit < size]:
        top = _rows(scores, rows).topk(max(limits[row] for row in rows)).values
        _drop_below(scores, rows, top.gather(1, _beside(top, [limits[row] - 1 for row in rows])[:, None]))
    if rows := [row for row, sampling in enumerate(samplings) if sampling.top_p < 1]:
        masses = _beside(scores, [float(samplings[row].top_p) for row in rows])[:, None]
        _drop_below(scores, rows, _nucleus_floors(_rows(scores, rows), masses, max(limits[row] for row in rows)))
    if rows := [row for row, sampling in enumerate(samplings) if sampling.min_p]:
        gaps = _beside(scores, [math.log(samplings[row].min_p) for row in rows])
        _drop_below(scores, rows, (_rows(scores, rows).amax(-1) + gaps)[:, None])
    return scores


def _nucleus_floors(scores: Any, masses: Any, most: int, width: int = _FIRST_CANDIDATES) -> Any:
    """For each row, the lowest score among the fewest best tokens that have its mass, of the `most` best.

    A CPU sorts a few candidates, and more for the rows that need them. A GPU sorts faster than it could be asked.
    """
    width = most if scores.is_cuda else min(width, most)
    top = scores.topk(width).values
    reached = (top - scores.logsumexp(-1, keepdim=True)).exp_().cumsum(-1)
    floors = top.gather(1, (reached < masses).sum(-1, keepdim=True).clamp_(max=width - 1))
    if width < most and (short := reached[:, -1] < masses[:, 0]).any():
        floors[short] = _nucleus_floors(scores[short], masses[short], most, width * 16)
    return floors


def _drop_below(scores: Any, rows: list[int], floors: Any) -> None:
    every_floor = scores.new_full((len(scores), 1), -math.inf)
    every_floor[_beside(scores, rows)] = floors
    scores.masked_fill_(scores < every_floor, -math.inf)


def _race(scores: Any, draws: list[Draw]) -> Any:
    """Draws a token for each row: the best score after Gumbel noise is a fair draw.

    Logits round differently in each batch. That shifts every edge of a cumulative sum, but seldom a race's winner.
    """
    noise = torch.empty_like(scores)
    if any(draw.sampling.seed is None for draw in draws):
        noise.uniform_()
    for row, (sampling, sequence, _) in enumerate(draws):
        if sampling.seed is not None:
            place = struct.pack("<qq", sampling.seed, len(sequence.tokens) - sequence.prompt_length)
            seed = int.from_bytes(hashlib.blake2b(place, digest_size=8).digest())
            noise[row].uniform_(generator=torch.Generator(scores.device).manual_seed(seed))
    return scores.sub_(noise.clamp_(min=1e-20).log_().neg_().log_()).argmax(-1)


def _rows(tensor: Any, rows: list[int]) -> Any:
    return tensor if len(rows) == len(tensor) else tensor[_beside(tensor, rows)]


def _beside(tensor: Any, values: Any) -> Any:
    return torch.as_tensor(values).to(tensor.device, non_blocking=True)
