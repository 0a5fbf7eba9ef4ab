"""A generation as a request to an engine. Some refuse fields that they do not know, so few are sent unasked."""

from typing import Any

from ....schemas.errors import invalid
from ....schemas.wire.generation import Generation
from ....schemas.wire.messages import Body
from .served import Dialect, Served

_OF_OPENAI = ("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "seed")
# With the values that ask for nothing.
_EXTENSIONS = {"top_k": 0, "min_p": 0, "repetition_penalty": 1}
# llama.cpp's seeds have 32 bits, and the highest means a random one.
_LLAMA_CPP_SEEDS = 2**32 - 1


def as_request(
    generation: Generation, served: Served, may_end_early: bool = False, has_tenants: bool = False
) -> tuple[str, Body]:
    """The route and body for a generation. One that we may end ourselves asks for the usage in every chunk.

    `has_tenants` says whether the engine has been sent any tenant's prompts.
    """
    sampling, dialect = generation.sampling, served.dialect
    body: dict[str, Any] = {
        "model": served.name,
        "messages" if generation.is_chat else "prompt": generation.prompt,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    # What the request leaves out is left out here, so that the engine's own default applies.
    body |= {name: value for name in (*_OF_OPENAI, *_EXTENSIONS) if (value := getattr(sampling, name)) is not None}
    if dialect is Dialect.OTHER:
        body = {name: value for name, value in body.items() if name not in _EXTENSIONS or value != _EXTENSIONS[name]}
    if body.get("top_k") == 0 and dialect in (Dialect.VLLM, Dialect.SGLANG):
        body["top_k"] = -1
    others = {"stop": sampling.stop, "ignore_eos": sampling.ignore_eos, "cache_salt": generation.cache_scope}
    body |= {name: value for name, value in others.items() if value}
    if sampling.logprobs is not None:
        # Asked for no alternatives, some engines leave out the token's own as well.
        count = max(1, sampling.logprobs)
        body |= {"logprobs": True, "top_logprobs": count} if generation.is_chat else {"logprobs": count}
    if dialect is Dialect.VLLM:
        body["return_token_ids"] = True
    if dialect is Dialect.LLAMA_CPP:
        _adapt_to_llama_cpp(body, generation, may_end_early, has_tenants)
    elif may_end_early and dialect is not Dialect.OTHER:
        body["stream_options"]["continuous_usage_stats"] = True
    return "/chat/completions" if generation.is_chat else "/completions", body


def _adapt_to_llama_cpp(body: dict[str, Any], generation: Generation, may_end_early: bool, has_tenants: bool) -> None:
    if generation.sampling.cache_salt:
        raise invalid("this model's engine, llama.cpp, cannot keep its cache apart by 'cache_salt'")
    if body.pop("cache_salt", None) or has_tenants:
        # Its cache is one for all, so nobody may read it once it holds a tenant's prompts.
        body["cache_prompt"] = False
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body.pop("repetition_penalty")
    if "seed" in body:
        body["seed"] %= _LLAMA_CPP_SEEDS
    if may_end_early:
        body["timings_per_token"] = True
