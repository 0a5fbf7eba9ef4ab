"""Prepares a JSON schema for llguidance, so that whatever its grammar allows is valid."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from .....schemas.wire.messages import Body
from .literals import mend_literals

_OPTIONS = {
    # Endless white space is valid JSON, and models fall into it.
    "whitespace_pattern": r"\x20|\n[\x20\t]{0,16}",
    # With \u or \/, an additional property could spell a declared one's name and take its place.
    "json_allowed_escapes": '"\\bfnrt',
}
_SCHEMAS = ("items", "additionalItems", "additionalProperties")
_LISTS, _MAPS = ("items", "prefixItems", "anyOf", "oneOf", "allOf"), ("properties", "patternProperties")
_OF_OBJECTS = {*_MAPS, "additionalProperties", "required", "minProperties"}


def enforceable(schema: Body, is_lenient: bool = False, is_one_line: bool = False) -> Body:
    """A copy of a schema with llguidance's options. Raises ValueError for what it would accept and not enforce.

    An object that lists its properties, and says nothing of others, gets no others. That is valid, and what was meant.
    """
    schema = copy.deepcopy(schema)
    parts = list(_parts(schema))
    is_merged = any(map(_combines, parts))
    for part in parts:
        _untangle_union(part, schema)
        mend_literals(part)
    # Closing the objects of a `oneOf` would hide from llguidance that they overlap.
    for part in () if is_merged or any("oneOf" in part for part in parts) else filter(_lists_all, parts):
        part.setdefault("additionalProperties", False)
    for part in () if is_lenient else parts:
        least, required = part.get("minProperties"), part.get("required")
        named = len(set(map(str, required))) if type(required) is list else 0
        is_open = part.get("additionalProperties") is not False or part.get("patternProperties")
        # The same name could be written twice.
        if is_open and isinstance(least, int | float) and least > named + 1:
            raise ValueError("minProperties can be at most one above the number of required properties")
    options = _OPTIONS | {"lenient": is_lenient, "coerce_one_of": is_lenient}
    return schema | {"x-guidance": options | {"whitespace_pattern": r"\x20"} if is_one_line else options}


def _parts(schema: Any) -> Iterator[Body]:
    """A schema and all those within it."""
    if type(schema) is not dict:
        return
    yield schema
    for name, value in schema.items():
        if type(value) is list and name in _LISTS:
            inner = value
        elif type(value) is dict and name not in ("const", "default"):
            # A $ref can point into any other map, and `$defs` is only the usual one.
            inner = [value] if name in _SCHEMAS else value.values()
        else:
            continue
        for one in inner:
            yield from _parts(one)


def _combines(part: Body) -> bool:
    """Whether a value must fit two descriptions at once, of which each may then need the other's properties."""
    count = sum(name in part for name in ("$ref", "anyOf", "oneOf", "enum", "const"))
    count += len(part["allOf"]) if type(part.get("allOf")) is list else 0
    return count + (not _OF_OBJECTS.isdisjoint(part)) > 1


def _lists_all(part: Body) -> bool:
    properties, required = part.get("properties"), part.get("required", [])
    if (
        type(properties) is not dict
        or type(required) is not list
        or part.keys() & {"patternProperties", "minProperties"}
    ):
        return False
    return bool(properties) and all(type(name) is str and name in properties for name in required)


def _untangle_union(part: Body, root: Body) -> None:
    """Turns a `oneOf` into an `anyOf` if one property tells its objects apart, as in Pydantic's tagged unions."""
    if type(part.get("oneOf")) is not list or part.keys() & {"anyOf", "required"} or not part["oneOf"]:
        return
    objects = [_resolved(one, root) for one in part["oneOf"]]
    if not all(one.get("type") == "object" and type(one.get("properties")) is dict for one in objects):
        return
    for name in objects[0]["properties"]:
        tags = [_tags(one["properties"].get(name)) for one in objects]
        if all(tags) and len(set[str]().union(*tags)) == sum(map(len, tags)):
            part["anyOf"] = part.pop("oneOf")
            if not all(type(one.get("required")) is list and name in one["required"] for one in objects):
                part["required"] = [name]
            return


def _resolved(schema: Any, root: Body) -> Body:
    """What a schema's `$ref` names among the definitions, or the schema itself. Empty if that is not a map."""
    if type(schema) is dict and "$ref" in schema:
        found = re.fullmatch(r"#/(\$defs|definitions)/([\w.-]+)", str(schema["$ref"]))
        schema = found and type(root.get(found[1])) is dict and root[found[1]].get(found[2])
    return schema if type(schema) is dict else {}


def _tags(schema: Any) -> set[str]:
    """The strings that are a schema's only values, or none."""
    values = type(schema) is dict and ([schema["const"]] if "const" in schema else schema.get("enum"))
    return set(values) if type(values) is list and all(type(value) is str for value in values) else set()
