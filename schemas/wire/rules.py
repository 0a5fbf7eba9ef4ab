"""Checks a map of named options against a table of rules. A null counts as left out."""

import contextlib
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple

from ..errors import InferenceError, invalid, quoted
from .limits import DEFAULT_LIMITS
from .messages import Body, load_json

_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    # Completes "must be".
    wording: str
    # What a value that comes as text is converted to.
    kind: type = str
    # The same in JSON Schema, for the API's description.
    schema: Body | None = None


FLAG = Rule(lambda value: type(value) is bool, "true or false", bool, {"type": "boolean"})
TEXT = Rule(lambda value: type(value) is str, "a string")
LIST = Rule(lambda value: type(value) is list, "a list")
MAP = Rule(lambda value: type(value) is dict, "a map", dict, {"type": "object", "additionalProperties": {}})


def whole(least: int, most: int = 2**31 - 1) -> Rule:
    wording, schema = f"a whole number from {least} to {most}", {"type": "integer", "minimum": least, "maximum": most}
    return Rule(lambda v: type(v) is int and least <= v <= most, wording, int, schema)


def number(least: float, most: float) -> Rule:
    wording, schema = f"a number from {least} to {most}", {"type": "number", "minimum": least, "maximum": most}
    return Rule(lambda v: type(v) in (int, float) and least <= v <= most, wording, float, schema)


def text(least: int, most: int) -> Rule:
    wording = f"a string of {least} to {most} characters" if least else f"a string of up to {most} characters"
    schema = {"type": "string", "minLength": least, "maxLength": most}
    return Rule(lambda v: type(v) is str and least <= len(v) <= most, wording, str, schema)


def list_of(each: Rule, most: int, least: int = 0) -> Rule:
    def holds(value: Any) -> bool:
        return type(value) in (list, tuple) and least <= len(value) <= most and all(map(each.holds, value))

    schema = {"type": "array", "items": each.schema, "minItems": least, "maxItems": most}
    return Rule(holds, f"a list of {least} to {most} items, each {each.wording}", list, schema)


def require(value: Any, rule: Rule, path: str) -> Any:
    if not rule.holds(value):
        # A list or a map is quoted only by its kind, which may be the right one.
        found = "" if type(value) is rule.kind and rule.kind in (list, dict) else f", not {quoted(value)}"
        raise invalid(f"'{path}' must be {rule.wording}{found}")
    return value


def checked(given: Body, rules: dict[str, Rule], noun: str) -> Body:
    """The options that are not null, with tuples for lists. Raises for one that is unknown or breaks its rule."""
    values = {name: value for name, value in given.items() if value is not None}
    for name, value in values.items():
        if name not in rules:
            raise invalid(f"there is no {noun} {quoted(name)}; they are {', '.join(rules)}")
        require(value, rules[name], name)
    return {name: tuple(value) if type(value) is list else value for name, value in values.items()}


def converted(given: Body, rules: dict[str, Rule]) -> Body:
    """Converts values to their rules' types, as Triton's vLLM backend does: "0.1" is 0.1, and "[1]" is a list.

    What would change its meaning is left for `checked` to refuse.
    """
    return {name: _convert(value, rules[name].kind) if name in rules else value for name, value in given.items()}


def _convert(value: Any, kind: type) -> Any:
    if kind is bool and type(value) not in (list, dict):
        return _TRUTH.get(str(value).lower(), value)
    if kind is not str and type(value) is str:
        with contextlib.suppress(ValueError, InferenceError):
            return load_json(value.encode(), DEFAULT_LIMITS) if kind in (list, dict) else kind(value)
    return int(value) if kind is int and type(value) is float and value.is_integer() else value


def given_fields(options: Any) -> Body:
    """The fields of a dataclass that differ from their defaults."""
    return {one.name: value for one in fields(options) if (value := getattr(options, one.name)) != one.default}
