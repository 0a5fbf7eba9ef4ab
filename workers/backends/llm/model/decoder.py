"""The forward pass of every family that is served, over one row of tokens.

A small model's decode step would spend as long calling PyTorch as reading its weights, so a layer makes few calls:
one product gives queries, keys and values, one gives both halves of a gated MLP, and results change in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...huggingface.libraries import torch
from .attention import Paging, Scoring, attend
from .linear import Linear

Transform = Callable[[Any], Any]


class RmsNorm:
    """Divides the last dimension by its root mean square and multiplies it by `weight + offset`, in FP32."""

    def __init__(self, weight: Any, epsilon: float, offset: float) -> None:
        self._weight, self._epsilon, size = weight.float() + offset, epsilon, weight.shape[-1]
        self._is_cpu_fp32 = weight.is_cpu and weight.dtype == torch.float32
        self._gain, self._floor = self._weight * size**0.5, torch.tensor((size * epsilon) ** 0.5)

    def __call__(self, rows: Any) -> Any:
        if self._is_cpu_fp32:
            # On a CPU, rms_norm is made of twice as many operations as this.
            return (rows * self._gain).div_(torch.linalg.vector_norm(rows, 2, -1, True).hypot_(self._floor))
        normal = torch.nn.functional.rms_norm(rows.float(), rows.shape[-1:], eps=self._epsilon)
        return normal.mul_(self._weight).to(rows.dtype)


@dataclass(frozen=True, slots=True)
class SelfAttention:
    """The first half of a layer. It gives what is to be added to the hidden state."""

    norm: Transform
    # Gives the query heads, the key heads and the value heads, in that order.
    project: Linear
    query_heads: int
    key_heads: int
    scoring: Scoring
    output: Linear
    output_norm: Transform | None = None
    # For the query heads and key heads together.
    head_norm: Transform | None = None
    # Which of the decoder's rotations it uses, if that has several.
    rotation: str | None = None

    def __call__(self, hidden: Any, turns: Any | None, pool: Any, paging: Paging) -> Any:
        heads = self.project(self.norm(hidden)).view(hidden.shape[0], -1, pool.shape[2])
        if turns is not None:
            self._rotate(heads.narrow(1, 0, self.query_heads + self.key_heads), turns)
        queries, keys_and_values = heads.split_with_sizes((self.query_heads, 2 * self.key_heads), 1)
        change = self.output(attend(queries, keys_and_values, pool, paging, self.scoring))
        return self.output_norm(change) if self.output_norm else change

    def _rotate(self, heads: Any, turns: Any) -> None:
        """Applies RoPE in place. Features that turn together are neighbours, so each pair is one complex number."""
        turned = (self.head_norm(heads) if self.head_norm else heads).float()
        turned.view(torch.complex64).mul_(turns)
        if turned is not heads:
            heads.copy_(turned)


@dataclass(frozen=True, slots=True)
class Mlp:
    """The second half of a layer. It gives what is to be added to the hidden state."""

    norm: Transform
    # If it is gated, this gives the gates and then what they let through.
    expand: Linear
    is_gated: bool
    activation: Transform
    output: Linear
    output_norm: Transform | None = None

    def __call__(self, hidden: Any) -> Any:
        wide = self.expand(self.norm(hidden))
        if self.is_gated:
            gates, values = wide.chunk(2, 1)
            change = self.output(self.activation(gates).mul_(values))
        else:
            change = self.output(self.activation(wide))
        return self.output_norm(change) if self.output_norm else change


@dataclass(frozen=True)
class Decoder:
    """A causal language model that keeps its keys and values in a paged pool."""

    # transformers' own.
    config: Any
    dtype: Any
    parameter_count: int
    # From tokens and their positions to [tokens, hidden size].
    embed: Callable[[Any, Any], Any]
    # Each goes from positions to complex factors of [tokens, 1, head size / 2].
    rotations: dict[str | None, Transform]
    layers: list[tuple[SelfAttention, Mlp]]
    norm: Transform
    head: Linear
    logit_cap: float | None

    def hidden_states(self, tokens: Any, positions: Any, pools: list[Any], pagings: list[Paging]) -> Any:
        """Runs the tokens through the layers, each of which has a pool and a paging."""
        hidden = self.embed(tokens, positions)
        turns = {name: rotation(positions) for name, rotation in self.rotations.items()}
        for (attention, mlp), pool, paging in zip(self.layers, pools, pagings, strict=True):
            hidden.add_(attention(hidden, turns.get(attention.rotation), pool, paging))
            hidden.add_(mlp(hidden))
        return hidden

    def logits(self, hidden: Any) -> Any:
        """Gives FP32 logits for some rows of the hidden states."""
        logits = self.head(self.norm(hidden)).float()
        return logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap) if self.logit_cap else logits
