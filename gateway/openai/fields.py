"""Checks on the fields of a request. A null is as good as leaving a field out."""

from collections.abc import Container

from ...schemas.errors import invalid, quoted
from ...schemas.wire.messages import Body

# Every route reads these.
_COMMON = ("model", "priority")
_HARMLESS = {
    *("user", "metadata", "store", "safety_identifier", "service_tier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# What is not supported, with the values that ask for nothing.
_NEUTRAL = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "logit_bias": [{}],
    "best_of": [1],
    "suffix": [""],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
}


def refuse_others(body: Body, known: Container[str]) -> None:
    """Refuses unknown fields, which might be meant to change the answer."""
    for name, value in body.items():
        is_served = name in known or name in _COMMON or name in _HARMLESS
        if value is not None and not is_served and value not in _NEUTRAL.get(name, ()):
            raise invalid(f"{quoted(name)} is not supported")


def flag(body: Body, name: str) -> bool:
    if (value := body.get(name)) is not None and type(value) is not bool:
        raise invalid(f"'{name}' must be true or false, not {quoted(value)}")
    return bool(value)


def whole(body: Body, name: str, least: int, most: int = 2**31 - 1) -> int | None:
    if (value := body.get(name)) is not None and not (type(value) is int and least <= value <= most):
        raise invalid(f"'{name}' must be a whole number from {least} to {most}, not {quoted(value)}")
    return value
