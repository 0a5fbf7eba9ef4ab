"""Reads the text of a config.pbtxt against Triton's own schema."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format

from ..errors import LoadError
from ..protos import triton_protos
from ..text import EncodingError, decode_text
from .model_config import Config

# A string that is not closed takes the rest of its line, or each later quote would read that again.
_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?|[\w.+-]+|\S""")
# Far more than the schema has. Each level holds its whole path, so the cost grows with the square.
_DEEPEST = 32


def config_schema() -> Any:
    return triton_protos("model_config_pb2").ModelConfig


def config_text(data: bytes, filename: str) -> str:
    """Decodes a config.pbtxt. A comment may be in any encoding, as in Triton."""
    try:
        return decode_text(data, filename, "replace")
    except EncodingError as error:
        raise LoadError(str(error)) from None


def parse_config(data: bytes, filename: str) -> tuple[Config, dict[str, int]]:
    """The configuration, and the line on which each field path starts."""
    text = config_text(data, filename)
    fields = list(_find_fields(text, filename))
    try:
        message = text_format.Parse(text, config_schema()())
    except text_format.ParseError as error:
        raise LoadError(_describe(error, fields, filename)) from None
    lines: dict[str, int] = {}
    for line, _, path in fields:
        lines.setdefault(path, line)
    return as_json(message), lines


def _describe(error: text_format.ParseError, fields: list[tuple[int, int, str]], filename: str) -> str:
    line, column = error.GetLine(), error.GetColumn()
    if line is None or column is None:
        line, column = (*fields[-1][:2],) if fields else (1, 1)
    # The parser sometimes quotes the whole line before it says what is wrong.
    problem = re.sub(r"^\d+(:\d+)? : ('.*': )?", "", str(error))
    field = next((path for *start, path in reversed(fields) if start <= [line, column]), "")
    if problem.startswith(("Expected identifier", 'Expected "}"', 'Expected ">"')):
        # The field before it is complete, so the fault belongs to the message around them.
        field = field.rpartition(".")[0]
    return f"{filename}:{line}: {f'{field}: ' if field else ''}{problem}"


def _find_fields(text: str, filename: str) -> Iterator[tuple[int, int, str]]:
    """Line, column and path of each field. Members of `input` and its like are numbered: `input[1].dims`."""
    # One frame for each open message: its path, its descriptor, and how often each of its fields has opened.
    stack: list[tuple[str, Any, Counter[str]]] = [("", config_schema().DESCRIPTOR, Counter())]
    names, in_list, previous = [""], [False], ""
    for line, source in enumerate(text.split("\n"), 1):
        for match in _TOKEN.finditer(source):
            token = match[0]
            if token[0] == "#":
                continue
            prefix, descriptor, opened = stack[-1]
            field = descriptor and descriptor.fields_by_name.get(names[-1])
            if problem := _fault_in_value(token, field if previous == ":" else None):
                raise LoadError(f"{filename}:{line}: {prefix}{names[-1]}: {problem}")
            if token in ("{", "<"):
                if len(stack) > _DEEPEST:
                    raise LoadError(f"{filename}:{line}: messages are nested more than {_DEEPEST} deep")
                path = prefix + names[-1] + (f"[{opened[names[-1]]}]" if field and field.is_repeated else "")
                opened[names[-1]] += 1
                yield line, match.start() + 1, path
                stack.append((path + ".", field and field.message_type, Counter()))
                names.append("")
                in_list.append(False)
            elif token in ("}", ">") and len(stack) > 1:
                yield line, match.end() + 1, prefix[:-1]
                del stack[-1], names[-1], in_list[-1]
            elif token in ("[", "]"):
                in_list[-1] = token == "["
            elif token.isidentifier() and previous != ":" and not in_list[-1]:
                names[-1] = token
                yield line, match.start() + 1, prefix + token
            elif prefix.startswith("parameters[") and names[-1] == "key" and token[0] in "\"'":
                yield line, match.start() + 1, f"parameters.{token[1:-1]}"
            previous = token


def _fault_in_value(token: str, field: Any) -> str | None:
    """Describes a fault in a value that the parser would let through, or report without a position."""
    if token[0] in "\"'" and "\N{REPLACEMENT CHARACTER}" in token:
        return "is not valid UTF-8; save the file as UTF-8"
    if field and field.enum_type:
        with contextlib.suppress(ValueError):
            if text_format.ParseEnum(field, token) not in field.enum_type.values_by_number:
                return f"{token} is not one of {', '.join(field.enum_type.values_by_name)}"
    return None


def as_json(message: Any) -> Config:
    """Converts a message to Triton's JSON: every scalar and list, 64-bit integers as numbers, and only set messages."""

    def convert(field: Any, value: Any) -> Any:
        if field.message_type:
            return as_json(value)
        return field.enum_type.values_by_number[value].name if field.enum_type else value

    result: Config = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            value_field = field.message_type.fields_by_name["value"]
            result[field.name] = {str(key): convert(value_field, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            result[field.name] = [convert(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            result[field.name] = convert(field, value)
    return result
