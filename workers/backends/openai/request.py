"""A generation as a request to an engine. Some refuse fields that they do not know, so few are sent unasked."""

from typing import Any

from ....schemas.errors import invalid
from ....schemas.generation import Generation, Sampling
from ....schemas.messages import Body
from .served import Dialect, Served

_WHEN_SET = ("presence_penalty", "frequency_penalty", "seed", "stop", "top_k", "repetition_penalty")
_WHEN_SET += ("ignore_eos", "cache_salt")
_UNSET = Sampling()
# llama.cpp's seeds have 32 bits, and the highest means a random one.
_LLAMA_CPP_SEEDS = 2**32 - 1


def as_request(generation: Generation, served: Served, may_end_early: bool = False) -> tuple[str, Body]:
    """Its route and body. One that we may end ourselves asks for the usage in every chunk."""
    sampling, dialect = generation.sampling, served.dialect
    body: dict[str, Any] = {
        "model": served.name,
        "messages" if generation.is_chat else "prompt": generation.prompt,
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
    }
    body |= {name: value for name in _WHEN_SET if (value := getattr(sampling, name)) != getattr(_UNSET, name)}
    if sampling.logprobs is not None:
        # Asked for no alternatives, some engines leave out the token's own as well.
        count = max(1, sampling.logprobs)
        body |= {"logprobs": True, "top_logprobs": count} if generation.is_chat else {"logprobs": count}
    if dialect is Dialect.VLLM:
        body["return_token_ids"] = True
    if dialect is Dialect.LLAMA_CPP:
        _adapt_to_llama_cpp(body, may_end_early)
    elif may_end_early and dialect is not Dialect.OTHER:
        body["stream_options"]["continuous_usage_stats"] = True
    return "/chat/completions" if generation.is_chat else "/completions", body


def _adapt_to_llama_cpp(body: dict[str, Any], may_end_early: bool) -> None:
    if "cache_salt" in body:
        raise invalid("this model's engine, llama.cpp, cannot keep its cache apart by 'cache_salt'")
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body.pop("repetition_penalty")
    if "seed" in body:
        body["seed"] %= _LLAMA_CPP_SEEDS
    if may_end_early:
        body["timings_per_token"] = True
