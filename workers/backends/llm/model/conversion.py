"""Builds a Decoder from a model that transformers has loaded.

Embeddings, activations, RoPE's frequencies and the scale of attention remain transformers' own.
"""

import contextlib
import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...huggingface.libraries import torch
from .attention import Scoring
from .decoder import Decoder, Mlp, RmsNorm, SelfAttention, Transform
from .families import head_shape
from .linear import Linear, make_linear


def convert(model: Any, as_int8: bool) -> Decoder:
    """Takes the model apart, a layer at a time, so that its weights are never all in memory twice."""
    family = (_Gpt2 if model.config.model_type == "gpt2" else _LlamaLike)(model, as_int8)
    parameter_count = sum(weight.numel() for weight in model.parameters())

    def take_layer(index: int) -> tuple[SelfAttention, Mlp]:
        layer, family.layers[index] = family.layers[index], None
        return family.attention(layer), family.mlp(layer)

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        # The largest goes first.
        head = threads.submit(make_linear, model.lm_head.weight, None, as_int8)
        layers = list(threads.map(take_layer, range(len(family.layers))))
    # glibc would keep the memory of the original weights, which is more than the new ones take.
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
    return Decoder(
        config=model.config,
        dtype=model.dtype,
        parameter_count=parameter_count,
        embed=family.embed,
        rotations=family.rotations,
        layers=layers,
        norm=family.final_norm,
        head=head.result(),
        logit_cap=family.logit_cap,
    )


class _LlamaLike:
    """Reads the families with RMS norms, RoPE and a gated MLP."""

    def __init__(self, model: Any, as_int8: bool) -> None:
        self._config, self._as_int8, body = model.config, as_int8, model.model
        self._key_heads, self._head_size = head_shape(model.config)
        self._type = model.config.model_type
        self._norms_outputs = self._type in ("gemma2", "gemma3_text")
        self.layers, embedding = body.layers, body.embed_tokens
        self.embed = lambda tokens, _positions: embedding(tokens)
        # Gemma 3 has frequencies for each type of layer.
        names: set[str | None] = set(self._config.layer_types) if self._type == "gemma3_text" else {None}
        self.rotations = {name: _rotation(body.rotary_emb, name) for name in names}
        self.final_norm = self._norm(body.norm.weight)
        self.logit_cap = self._config.final_logit_softcapping if self._norms_outputs else None

    def attention(self, layer: Any) -> SelfAttention:
        own, query_heads, head_norm = layer.self_attn, self._config.num_attention_heads, None
        if hasattr(own, "q_norm"):
            weights = [self._paired(own.q_norm.weight)] * query_heads
            head_norm = self._norm(torch.stack(weights + [self._paired(own.k_norm.weight)] * self._key_heads))
        for projection in (own.q_proj, own.k_proj):
            for parameter in projection.parameters():
                parameter.data = self._paired(parameter.data)
        return SelfAttention(
            norm=self._norm(layer.input_layernorm.weight),
            project=self._linear(own.q_proj, own.k_proj, own.v_proj),
            query_heads=query_heads,
            key_heads=self._key_heads,
            head_norm=head_norm,
            rotation=own.layer_type if self._type == "gemma3_text" else None,
            # Gemma 3 has the setting too, and transformers ignores it.
            scoring=Scoring(own.scaling, own.attn_logit_softcapping if self._type == "gemma2" else None),
            output=self._linear(own.o_proj),
            output_norm=self._norm(layer.post_attention_layernorm.weight) if self._norms_outputs else None,
        )

    def mlp(self, layer: Any) -> Mlp:
        norm = layer.pre_feedforward_layernorm if self._norms_outputs else layer.post_attention_layernorm
        return Mlp(
            norm=self._norm(norm.weight),
            expand=self._linear(layer.mlp.gate_proj, layer.mlp.up_proj),
            is_gated=True,
            activation=layer.mlp.act_fn.forward,
            output=self._linear(layer.mlp.down_proj),
            output_norm=self._norm(layer.post_feedforward_layernorm.weight) if self._norms_outputs else None,
        )

    def _norm(self, weight: Any) -> RmsNorm:
        # Gemma stores how far each weight is from 1.
        return RmsNorm(weight, self._config.rms_norm_eps, offset=float(self._type.startswith("gemma")))

    def _linear(self, *parts: Any) -> Linear:
        """Joins linear layers that have the same input."""
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        return make_linear(torch.cat([part.weight for part in parts]), bias, self._as_int8)

    def _paired(self, features: Any) -> Any:
        """Makes neighbours of the features that RoPE turns together: a head of 0 1 2 3 4 5 becomes 0 3 1 4 2 5.

        Queries and keys are reordered alike, so their products do not change.
        """
        return features.unflatten(0, (-1, 2, self._head_size // 2)).transpose(1, 2).flatten(0, 2)


class _Gpt2:
    """Reads GPT-2, which has layer norms, learned positions and a plain MLP."""

    def __init__(self, model: Any, as_int8: bool) -> None:
        self._as_int8, body = as_int8, model.transformer
        self.layers, by_token, by_position = body.h, body.wte, body.wpe
        self.embed = lambda tokens, positions: by_token(tokens) + by_position(positions)
        self.rotations: dict[str | None, Transform] = {}
        self.final_norm, self.logit_cap = body.ln_f.forward, None

    def attention(self, layer: Any) -> SelfAttention:
        return SelfAttention(
            norm=layer.ln_1.forward,
            project=self._linear(layer.attn.c_attn),
            query_heads=layer.attn.num_heads,
            key_heads=layer.attn.num_heads,
            scoring=Scoring(layer.attn.scaling, None),
            output=self._linear(layer.attn.c_proj),
        )

    def mlp(self, layer: Any) -> Mlp:
        return Mlp(
            norm=layer.ln_2.forward,
            expand=self._linear(layer.mlp.c_fc),
            is_gated=False,
            activation=layer.mlp.act.forward,
            output=self._linear(layer.mlp.c_proj),
        )

    def _linear(self, convolution: Any) -> Linear:
        return make_linear(convolution.weight.T, convolution.bias, self._as_int8)


def _rotation(rotary: Any, layer_type: str | None) -> Transform:
    cos_and_sin = functools.partial(rotary, layer_type=layer_type) if layer_type else rotary

    def turns(positions: Any) -> Any:
        # The first argument gives only the result's dtype and device. The second half of a head repeats the first.
        cos, sin = cos_and_sin(positions.float(), positions[:, None])
        return torch.complex(cos, sin).chunk(2, -1)[0]

    return turns
