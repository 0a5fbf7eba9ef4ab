"""Checks on the fields of a request. A null is as good as leaving a field out."""

import contextlib
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

from ...schemas.errors import Code, InferenceError, invalid, quoted
from ...schemas.wire import rules
from ...schemas.wire.messages import Body

# A message about one field begins with its name.
LEADING_FIELD = re.compile(r"'([\w.\[\]]+)'(?=[ :])")

# Every route reads these.
_COMMON = ("model", "priority")
_HARMLESS = {
    *("user", "metadata", "store", "safety_identifier", "service_tier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    # vLLM's.
    *("request_id", "session_id", "guided_decoding_backend", "return_mm_kwargs", "spaces_between_special_tokens"),
}
# What some route does not support, with the values that ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    **{name: [[]] for name in ("tools", "functions", "context_management")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "response_format": [{"type": "text"}],
    "logit_bias": [{}],
    "best_of": [1],
    "suffix": [""],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "background": [False],
    # vLLM's.
    **{name: [False] for name in ("use_beam_search", "watermarking", "return_tokens_as_token_ids")},
    **{name: [False] for name in ("return_prompt_text", "return_token_offsets", "return_token_strs")},
    **{name: [{}] for name in ("media_io_kwargs", "mm_processor_kwargs", "vllm_xargs")},
    **{name: [{}] for name in ("kv_transfer_params", "ec_transfer_params")},
    "length_penalty": [1],
    "logits_processors": [[]],
    "routed_experts_prompt_start": [0],
    "stream_interval": [1],
    "thinking_token_budget": [-1],
    "truncation_side": ["left"],
    # llama.cpp's.
    "parse_special": [True],
    "with_pieces": [False],
}


def refuse_others(body: Body, known: Container[str]) -> None:
    """Refuses unknown fields, which might be meant to change the answer."""
    for name, value in body.items():
        is_served = name in known or name in _COMMON or name in _HARMLESS
        if value is not None and not is_served and value not in _NEUTRAL.get(name, ()):
            raise invalid(f"{quoted(name)} is not supported")


def picked(body: Body, names: Container[str]) -> Body:
    return {name: value for name, value in body.items() if name in names and value is not None}


def _optional(body: Body, name: str, rule: rules.Rule) -> Any:
    return None if body.get(name) is None else rules.require(body[name], rule, name)


def flag(body: Body, name: str) -> bool:
    return bool(_optional(body, name, rules.FLAG))


def whole(body: Body, name: str, least: int, most: int = 2**31 - 1) -> int | None:
    return _optional(body, name, rules.whole(least, most))


def mapping(body: Body, name: str) -> Body:
    return _optional(body, name, rules.MAP) or {}


def are_token_ids(value: Any) -> bool:
    return type(value) is list and all(type(token) is int and 0 <= token < 2**31 for token in value)


@contextlib.contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Makes a refusal name a field as its caller wrote it. `names` maps parts of a generation's paths to a body's."""
    try:
        yield
    except InferenceError as error:
        if not (names and error.code is Code.INVALID_ARGUMENT and (field := LEADING_FIELD.match(error.message))):
            raise
        path = field[1]
        for ours, theirs in names.items():
            path = path.replace(ours, theirs)
        raise invalid(f"'{path}'{error.message[field.end() :]}") from None
