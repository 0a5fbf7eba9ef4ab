"""The form that an answer must have, in each engine's fields."""

import re

from ....schemas.wire.generation import Generation
from ....schemas.wire.messages import Body
from .served import Dialect, unsupported

_REGEX_SYNTAX = re.compile(r"[\\.^$*+?()\[\]{}|]")


def structure_fields(generation: Generation, dialect: Dialect) -> Body:
    if not (structure := generation.sampling.structure):
        return {}
    kind, value, path = structure
    if dialect is Dialect.LLAMA_CPP:
        if generation.chat.callable_functions:
            # It would never call one.
            raise unsupported(dialect, f"'{path.partition('.')[0]}' together with 'tools'")
        if kind == "choice":
            return {"grammar": "root ::= " + " | ".join(map(_gbnf_literal, value))}
        if kind != "json":
            # It has grammars, but answers freely when it cannot parse one.
            raise unsupported(dialect, f"'{path}'")
        # Its completions ignore `response_format`.
        return {"json_schema": value}
    if kind == "json":
        return {"response_format": _response_format(generation.sampling.response_format, value, dialect)}
    if dialect is not Dialect.SGLANG:
        return {"structured_outputs": {kind: value}}
    if kind == "choice":
        return {"regex": "(" + "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", text) for text in value) + ")"}
    return {"ebnf" if kind == "grammar" else kind: value}


def _response_format(given: Body | None, schema: Body, dialect: Dialect) -> Body:
    if given and given["type"] == "json_object":
        return {"type": "json_object"}
    described = given["json_schema"] if given else {}
    described = described | {"name": described.get("name") or "answer", "schema": schema}
    if dialect is Dialect.SGLANG:
        # For some models it only shows a schema that is not strict.
        described["strict"] = True
    return {"type": "json_schema", "json_schema": described}


def _gbnf_literal(text: str) -> str:
    return '"' + "".join(letter if letter.isalnum() else f"\\U{ord(letter):08X}" for letter in text) + '"'
