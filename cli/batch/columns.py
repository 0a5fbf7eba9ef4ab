"""Decides which columns feed which of a model's inputs, and which go into the output."""

import argparse
from typing import Any, NamedTuple

from ...runtime.process import StartError
from ...schemas.errors import quoted
from .cells import CellKind, CellParser
from .reading import Record, Table

ERROR, ROW = "error", "row"
_CONSTANTS = CellParser("point", "")


class InputSource(NamedTuple):
    """Where an input's value comes from: columns, or else a --value."""

    name: str
    kind: CellKind
    columns: list[str]
    constant: str = ""


def listed(names: list[str]) -> str:
    shown = list(map(quoted, names))
    return ", ".join(shown if len(shown) <= 12 else [*shown[:8], "...", *shown[-2:]]) or "none"


def _pairs(flag: str, given: list[str], example: str) -> dict[str, str]:
    if wrong := [text for text in given if "=" not in text]:
        raise StartError(f"{flag}: {quoted(wrong[0])} is not like {example}")
    return {name: value for name, _, value in (text.partition("=") for text in given)}


class Columns:
    """A model's adapter takes a source for each of its inputs, and then calls `finish`."""

    def __init__(self, table: Table, options: argparse.Namespace) -> None:
        self._table, self._parser = table, CellParser(options.decimal, table.delimiter)
        self._chosen = _pairs("--column", options.column, "text=review")
        self._constants = _pairs("--value", options.value, "max_tokens=64")
        ids = [self._column(options.id_column, "--id-column")] if options.id_column else self._named("id")
        # Without ids, rows are numbered.
        self.has_ids = bool(ids)
        self.kept = list(dict.fromkeys([*ids, *(self._column(name, "--keep") for name in options.keep)]))
        if ERROR in self.kept:
            raise StartError(f"the output has a column {ERROR!r} of its own, so the input's cannot be kept")
        self.sources: list[InputSource] = []

    @property
    def spare(self) -> list[str]:
        """The columns that neither feed an input nor are kept."""
        used = {*self.kept, *(name for source in self.sources for name in source.columns)}
        return [name for name in self._table.columns if name not in used]

    def take(self, name: str, kind: CellKind, *aliases: str) -> InputSource | None:
        """Finds an input's source by a flag or by its name."""
        for own in (name, *aliases):
            if own in self._constants:
                return self.add(InputSource(name, kind, [], self._constants.pop(own)))
            if own in self._chosen:
                return self.add(InputSource(name, kind, self._expand(own, self._chosen.pop(own))))
        found = next(filter(None, map(self._named, (name, *aliases))), None)
        return self.add(InputSource(name, kind, found)) if found else None

    def add(self, source: InputSource) -> InputSource:
        self.sources.append(source)
        return source

    def in_file_order(self, name: str, columns: list[str]) -> list[str]:
        """Returns the columns of an input that takes them in the file's order. Raises if the file has no one order."""
        if len(columns) > 1 and not self._table.has_order(columns):
            raise StartError(
                f"the rows of {self._table.path} do not show one order for {listed(columns)}; "
                f"name each in the model's order, as in --column {name}=FIRST,SECOND"
            )
        return columns

    def missing(self, name: str, detail: str = "") -> StartError:
        has = "Its first line must be the header, and has" if self._table.is_text else "It has"
        return StartError(
            f"{self._table.path} has no column for the model's input {quoted(name)}{detail}. "
            f"{has} {listed(self._table.columns)}; "
            f"choose with --column {name}=COLUMN, or {name}=FIRST..LAST for several"
        )

    def finish(self, inputs: list[str], takes_parameters: bool = False) -> dict[str, Any]:
        """Refuses flags that name no input. Returns the other values, where they can be a request's parameters."""
        for flag, left in (("--column", self._chosen), ("--value", {} if takes_parameters else self._constants)):
            if left:
                raise StartError(f"{flag}: the model has no input {quoted(next(iter(left)))}; it has {listed(inputs)}")
        for source in [source for source in self.sources if not source.columns]:
            try:
                self.value({}, source)
            except ValueError as error:
                raise StartError(f"--value {source.name}: {error}") from None
        return {name: _CONSTANTS.parse(text, CellKind.ANY) for name, text in self._constants.items()}

    def value(self, record: Record, source: InputSource, is_optional: bool = False) -> Any:
        """A row's value for an input: a list if it has several columns, and None if it has none. Raises ValueError."""
        if not source.columns:
            return _CONSTANTS.parse(source.constant, source.kind)
        cells = list(map(record.get, source.columns))
        if len(cells) > 1 and source.kind is CellKind.NUMBER and (numbers := self._parser.quick_floats(cells)):
            return numbers
        for index, cell in enumerate(cells):
            if type(cell) is not str or (source.kind is CellKind.ANY and not self._table.is_text):
                continue
            try:
                is_left_out = is_optional and self._table.is_text and not cell
                cells[index] = None if is_left_out else self._parser.parse(cell, source.kind)
            except ValueError as error:
                raise type(error)(f"column {quoted(source.columns[index])}: {error}") from None
        return cells if len(cells) > 1 else cells[0]

    def notes(self) -> list[str]:
        """Says what was decided without a flag and is not plain from the names."""
        notes = [
            f"{quoted(source.name)} is read from {listed(source.columns)}"
            for source in self.sources
            if source.columns and source.columns != [source.name]
        ]
        if self._table.is_text and (untyped := [s.name for s in self.sources if s.kind is CellKind.ANY and s.columns]):
            notes.append(f"the model gives no type for {listed(untyped)}, so a cell that is JSON, as 7 is, is not text")
        notes += [f"sent as parameters: {listed(list(self._constants))}"] if self._constants else []
        return notes + ([f"columns that are not used: {listed(self.spare)}"] if self.spare else [])

    def _named(self, name: str) -> list[str]:
        """The column of that name, or else the only one that differs from it in case."""
        columns = self._table.columns
        found = [name] if name in columns else [own for own in columns if own.casefold() == name.casefold()]
        return found if len(found) == 1 else []

    def _column(self, name: str, flag: str) -> str:
        if not (found := self._named(name.strip())):
            raise StartError(
                f"{flag}: {self._table.path} has no column {quoted(name)}; it has {listed(self._table.columns)}"
            )
        return found[0]

    def _expand(self, name: str, text: str) -> list[str]:
        columns, chosen = self._table.columns, list[str]()
        for part in [text] if text in columns else text.split(","):
            first, is_range, last = (part, "", "") if part in columns else part.partition("..")
            start, end = (columns.index(self._column(own, "--column")) for own in (first, last if is_range else first))
            if end < start:
                raise StartError(f"--column: {quoted(last)} comes before {quoted(first)} in {self._table.path}")
            chosen += self.in_file_order(name, columns[start : end + 1])
        return chosen
