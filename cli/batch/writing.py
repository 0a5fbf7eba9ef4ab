"""Writes the results as JSON lines or CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec

from .columns import ERROR
from .reading import Record, parse_json

# Excel has 16,384.
_MOST_COLUMNS = 8192
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NEGATIVE = re.compile(r"-[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")
_NESTED = frozenset({list, dict})


class Results(NamedTuple):
    # Yields each row's result as a line of JSON, and may be called again.
    lines: Callable[[], Iterator[bytes]]
    # The columns that come from the input.
    kept: list[str]
    # The outputs that are known beforehand, with the datatype of those that are tensors.
    fields: dict[str, str]

    def records(self) -> Iterator[Record]:
        return map(parse_json, self.lines())


def as_json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def write_json_lines(results: Results, file: BinaryIO) -> None:
    file.writelines(results.lines())


def write_csv(results: Results, file: BinaryIO, delimiter: str) -> None:
    """An output that has one shape in every row gets a column for each value. Any other is JSON in one cell."""
    shapes: Record = dict.fromkeys(results.fields, ...)
    for record in results.records():
        for name, value in record.items():
            if value is not None and name != ERROR and name not in results.kept:
                shape, known = _shape_of(value), shapes.get(name, ...)
                shapes[name] = shape if known is ... or known == shape else None
    headings = {name: list(_headings(name, None if shape is ... else shape)) for name, shape in shapes.items()}
    spread = {name: len(own) for name, own in headings.items() if own != [name] and 0 < len(own) <= _MOST_COLUMNS}
    names = [*results.kept, *shapes, ERROR]

    text = io.TextIOWrapper(file, "utf-8", newline="")
    # Quotes also keep a semicolon inside its cell where a spreadsheet takes that for the separator.
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([_cell(own) for name in names for own in (headings[name] if name in spread else [name])])
    for record in results.records():
        row: list[Any] = []
        for name in names:
            value = record.get(name)
            if name not in spread:
                row.append(_cell(value))
            else:
                row += [None] * spread[name] if value is None else _cells(value, shapes[name])
        writer.writerow(row)
    text.detach()


def _shape_of(value: Any) -> Any:
    """None for a single value, a count for a flat list, and otherwise a list or a map of shapes."""
    if type(value) is dict:
        return {name: _shape_of(one) for name, one in value.items()}
    if type(value) is list:
        return len(value) if _NESTED.isdisjoint(map(type, value)) else list(map(_shape_of, value))
    return None


def _parts(shape: Any) -> Any:
    return shape.items() if type(shape) is dict else enumerate([None] * shape if type(shape) is int else shape)


def _headings(name: str, shape: Any) -> Iterator[str]:
    if shape is None:
        yield name
    else:
        for key, part in _parts(shape):
            yield from _headings(f"{name}.{key}", part)


def _cells(value: Any, shape: Any) -> list[Any]:
    if shape is None:
        return [_cell(value)]
    if type(shape) is int:
        return list(map(_cell, value)) if str in map(type, value) else value
    return [cell for key, part in _parts(shape) for cell in _cells(value[key], part)]


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula, unless an apostrophe stands before it."""
    if type(value) is str:
        return f"'{value}" if _FORMULA.match(value) and not _NEGATIVE.fullmatch(value) else value
    return as_json_text(value) if type(value) in _NESTED else value
