"""Short ways to write JSON Schema and operations."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from itertools import product
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ...schemas.wire.messages import Body

JSON, EVENTS, BINARY = "application/json", "text/event-stream", "application/octet-stream"
TEXT: Body = {"type": "string"}
SOME_TEXT: Body = TEXT | {"minLength": 1}
FLAG: Body = {"type": "boolean"}
NUMBER: Body = {"type": "number"}
COUNT: Body = {"type": "integer", "minimum": 0}


def ref(name: str) -> Body:
    return {"$ref": f"#/components/schemas/{name}"}


def whole(least: int, most: int = 2**31 - 1) -> Body:
    return {"type": "integer", "minimum": least, "maximum": most}


def between(least: float, most: float) -> Body:
    return {"type": "number", "minimum": least, "maximum": most}


def one_of(*values: str) -> Body:
    return {"type": "string", "enum": list(values)}


def either(*schemas: Body) -> Body:
    return {"anyOf": list(schemas)}


def or_null(schema: Body) -> Body:
    return either(schema, {"type": "null"})


def list_of(items: Body, **limits: int) -> Body:
    return {"type": "array", "items": items, **limits}


def map_of(values: Body) -> Body:
    return {"type": "object", "additionalProperties": values}


def record(required: Mapping[str, Body], optional: Mapping[str, Body] | None = None) -> Body:
    return {"type": "object", "properties": {**required, **(optional or {})}, "required": list(required)}


def said(description: str, schema: Body) -> Body:
    return {**schema, "description": description}


def schema_of(kind: Any) -> Body:
    """The JSON Schema of a dataclass, or of one of its fields' types."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        return record({name: schema_of(hint) for name, hint in get_type_hints(kind).items()})
    if origin is UnionType:
        return either(*map(schema_of, arguments))
    if origin in (list, dict):
        return (list_of if origin is list else map_of)(schema_of(arguments[-1]))
    return {"type": {str: "string", bool: "boolean", int: "integer", float: "number", NoneType: "null"}[kind]}


@dataclass(frozen=True)
class Operation:
    method: str
    # What is in square brackets may be left out.
    path: str
    name: str
    summary: str
    # By media type.
    gives: Mapping[str, Body] = field(default_factory=dict)
    takes: Mapping[str, Body] = field(default_factory=dict)
    needs_body: bool = True
    # Whether it queues a request for a model.
    infers: bool = False
    # Its query parameters, none of which is required. Each schema has a description.
    query: Mapping[str, Body] = field(default_factory=dict)
    # The names of the described headers that it takes, besides those of inference.
    headers: tuple[str, ...] = ()

    def paths(self) -> Iterator[str]:
        pieces = re.split(r"\[(.*?)\]", self.path)
        for chosen in product(*[("", piece) if index % 2 else (piece,) for index, piece in enumerate(pieces)]):
            yield "".join(chosen)
