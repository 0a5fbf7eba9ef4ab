"""A generation as a request to an engine. Some refuse fields that they do not know, so few are sent unasked."""

from typing import Any

from ....schemas.wire.generation import Generation
from ....schemas.wire.messages import Body
from ....schemas.wire.rules import given_fields
from .chat import chat_fields
from .served import Dialect, Served, unsupported
from .structure import structure_fields

_OF_OPENAI = ("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "seed")
# With the values that ask for nothing.
_EXTENSIONS = {"top_k": 0, "min_p": 0, "repetition_penalty": 1}
# Sent under these names, unless they have their defaults.
_OF_VLLM = (
    *("ignore_eos", "logit_bias", "min_tokens", "stop_token_ids", "include_stop_str_in_output", "skip_special_tokens"),
    *("allowed_token_ids", "bad_words", "add_special_tokens", "truncate_prompt_tokens", "prompt_logprobs"),
    "return_token_ids",
)
_NOT_IN_SGLANG = {"allowed_token_ids", "bad_words", "add_special_tokens", "truncate_prompt_tokens", "prompt_logprobs"}
# What an engine would ignore, or would not send back in a form that is known.
_UNSUPPORTED = {
    Dialect.VLLM: set(),
    Dialect.SGLANG: _NOT_IN_SGLANG,
    Dialect.LLAMA_CPP: set(_OF_VLLM) - {"ignore_eos", "logit_bias"},
    Dialect.TENSORRT_LLM: {"prompt_logprobs", "return_token_ids"},
    Dialect.OTHER: {"prompt_logprobs", "return_token_ids"},
}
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
        **(chat_fields(generation, dialect) if generation.is_chat else {"prompt": generation.prompt}),
        **structure_fields(generation, dialect),
        **_fields_of_vllm(generation, dialect),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    # What the request leaves out is left out here, so that the engine's own default applies.
    body |= {name: value for name in (*_OF_OPENAI, *_EXTENSIONS) if (value := getattr(sampling, name)) is not None}
    if dialect is Dialect.OTHER:
        body = {name: value for name, value in body.items() if name not in _EXTENSIONS or value != _EXTENSIONS[name]}
    if body.get("top_k") == 0 and dialect in (Dialect.VLLM, Dialect.SGLANG):
        body["top_k"] = -1
    others = {"stop": sampling.stop, "cache_salt": generation.cache_scope}
    body |= {name: value for name, value in others.items() if value}
    if sampling.logprobs is not None:
        # Asked for no alternatives, some engines leave out the token's own as well.
        count = max(1, sampling.logprobs)
        body |= {"logprobs": True, "top_logprobs": count} if generation.is_chat else {"logprobs": count}
    if may_end_early and dialect not in (Dialect.LLAMA_CPP, Dialect.OTHER):
        body["stream_options"]["continuous_usage_stats"] = True
    if dialect is Dialect.VLLM:
        _adapt_to_vllm(body)
    elif dialect is Dialect.SGLANG:
        _adapt_to_sglang(body)
    elif dialect is Dialect.LLAMA_CPP:
        _adapt_to_llama_cpp(body, generation, may_end_early, has_tenants)
    return "/chat/completions" if generation.is_chat else "/completions", body


def _fields_of_vllm(generation: Generation, dialect: Dialect) -> Body:
    given = given_fields(generation.sampling)
    fields = {name: given[name] for name in _OF_VLLM if name in given}
    # Every engine adds them to a text and to nothing else.
    if fields.get("add_special_tokens") is isinstance(generation.prompt, str):
        del fields["add_special_tokens"]
    if refused := fields.keys() & _UNSUPPORTED[dialect]:
        raise unsupported(dialect, f"'{min(refused)}'")
    return fields


def _adapt_to_vllm(body: dict[str, Any]) -> None:
    body["return_token_ids"] = True
    if "truncate_prompt_tokens" in body:
        body["truncation_side"] = "left"
    if "prompt_logprobs" in body:
        # Its streams have no place for them, and it generates at least one token, which the reader then drops.
        body |= {"stream": False, "max_tokens": max(1, body["max_tokens"])}
        del body["stream_options"]


def _adapt_to_sglang(body: dict[str, Any]) -> None:
    if "include_stop_str_in_output" in body:
        body["no_stop_trim"] = body.pop("include_stop_str_in_output")
    if "messages" in body and "return_token_ids" in body:
        raise unsupported(Dialect.SGLANG, "'return_token_ids' in a chat")


def _adapt_to_llama_cpp(body: dict[str, Any], generation: Generation, may_end_early: bool, has_tenants: bool) -> None:
    if generation.sampling.cache_salt:
        raise unsupported(Dialect.LLAMA_CPP, "'cache_salt'")
    if body.pop("cache_salt", None) or has_tenants:
        # Its cache is one for all, so nobody may read it once it holds a tenant's prompts.
        body["cache_prompt"] = False
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body.pop("repetition_penalty")
    if "seed" in body:
        body["seed"] %= _LLAMA_CPP_SEEDS
    if may_end_early:
        body["timings_per_token"] = True
