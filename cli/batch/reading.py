"""Reads the rows of an input file, one at a time."""

import abc
import argparse
import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

import msgspec
import webencodings

from ...runtime.process import StartError
from ...schemas.errors import InferenceError, quoted
from ...schemas.wire.messages import load_json

Record = dict[str, Any]
# The cells of a row, and why it cannot be scored, if that is known already.
Line = tuple[Record, str]

_MOST_COLUMNS = 1 << 17
_LONGEST_CELL = 1 << 26
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError. Whole numbers of any size stay exact, as ids must, and NaN is a number."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        try:
            return load_json(text.encode() if isinstance(text, str) else text)
        except InferenceError:
            raise ValueError(str(error)) from None


class Table(abc.ABC):
    """An input file. Making one reads it through, so that a file that is broken halfway is refused at the start."""

    path: Path
    columns: list[str]
    rows: int
    # Whether every cell is text, so that an empty one may stand for no value.
    is_text = False
    delimiter = ""

    @abc.abstractmethod
    def lines(self, wanted: Collection[str]) -> Iterator[Line]:
        """Yields each row that is not blank. It has at least those of the `wanted` columns that the row has."""

    def has_order(self, names: list[str]) -> bool:
        """Whether the whole file shows that these columns stand in this order."""
        return True


@contextlib.contextmanager
def _text_of(path: Path, encoding: str, newline: str | None) -> Iterator[TextIO]:
    if not webencodings.lookup(encoding):
        raise StartError(f"--encoding: {quoted(encoding)} is not known; give one such as utf-8 or windows-1252")
    with path.open("rb") as file:
        codec = webencodings.decode(file.read(3), encoding, "ignore")[1].codec_info.name
    try:
        with path.open(encoding=codec, newline=newline) as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 10]
        raise StartError(
            f"{path} is not valid {codec} near {quoted(near)}; save it as UTF-8, "
            "or give --encoding, such as windows-1252 for Excel's plain CSV"
        ) from None


class JsonLines(Table):
    def __init__(self, path: Path, options: argparse.Namespace) -> None:
        self.path, self._encoding, self.rows = path, options.encoding, 0
        names: Record = {}
        first_fault, self._widest, self._is_regular = "", list[str](), True
        for record, fault in self.lines(()):
            self.rows, first_fault = self.rows + 1, first_fault or fault
            if record and (own := list(record)) != self._widest:
                self._is_regular, self._widest = not names, max(self._widest, own, key=len)
                names.update(dict.fromkeys(own))
            if len(names) > _MOST_COLUMNS:
                raise StartError(f"{path} has over {_MOST_COLUMNS} different fields")
        if not names:
            raise StartError(f"{path} needs a JSON object on each line, but {first_fault or 'it has no fields'}")
        # A field that the first rows lack keeps its place among the others.
        self.columns = list(dict.fromkeys([*self._widest, *names]))

    def has_order(self, names: list[str]) -> bool:
        places = {name: place for place, name in enumerate(names)}
        rows = () if self._is_regular else self.lines(names)
        orders = ([places[name] for name in record if name in places] for record, _ in rows)
        return places.keys() <= set(self._widest) and all(order == sorted(order) for order in orders)

    def lines(self, wanted: Collection[str]) -> Iterator[Line]:
        with _text_of(self.path, self._encoding, None) as file:
            for number, line in enumerate(file, 1):
                # Files that were joined may each have brought a byte-order mark.
                if not (line := line.removeprefix("\ufeff").strip()):
                    continue
                try:
                    record = parse_json(line)
                except ValueError as error:
                    yield {}, f"line {number} is not JSON: {error}"
                else:
                    yield (
                        (record, "")
                        if type(record) is dict
                        else ({}, f"line {number} holds {quoted(record)}, not an object")
                    )


class Csv(Table):
    is_text = True

    def __init__(self, path: Path, options: argparse.Namespace) -> None:
        self.path, self._encoding = path, options.encoding
        csv.field_size_limit(_LONGEST_CELL)
        self._learn_dialect(options.delimiter)
        rows = self._rows()
        self._header = [name.strip() for name in next(rows, [])]
        # Spreadsheets add columns with no name at the end, and pandas one at the start.
        self.columns = [name for name in self._header if name]
        self._check_header()
        self.rows = sum(1 for _ in rows)

    def _learn_dialect(self, given: str | None) -> None:
        """Only the header is sniffed, since the cells' text could mislead."""
        with _text_of(self.path, self._encoding, None) as file:
            first = next((line for line in file if line.strip()), "")
        # Excel's way to name the separator.
        named = re.fullmatch(r'sep=([^"\n])\n', first)
        self._lines_skipped, self._skips_spaces = 1 if named else 0, False
        self.delimiter = given or (named[1] if named else "\t" if self.path.suffix.lower() == ".tsv" else ",")
        with contextlib.suppress(csv.Error):
            sniffed = csv.Sniffer().sniff(first[:4096], self.delimiter if given or named else ",;\t|")
            self.delimiter, self._skips_spaces = sniffed.delimiter, sniffed.skipinitialspace

    def _check_header(self) -> None:
        names = self.columns
        if not names:
            raise StartError(f"{self.path} is empty; its first line must name the columns")
        if "\0" in "".join(names):
            raise StartError(f"{self.path} has zero bytes; save it as UTF-8, or give --encoding, such as utf-16le")
        # pandas numbers the columns that have no names.
        numbers = [name for name in names if _NUMBER.fullmatch(name)]
        if len(numbers) >= max(1, len(names) - 1) and numbers != list(map(str, range(len(numbers)))):
            raise StartError(
                f"{self.path} begins with numbers, such as {numbers[0]}; its first line must name the columns"
            )
        if len(set(names)) < len(names):
            raise StartError(
                f"{self.path} has two columns named {quoted(max(names, key=names.count))} in its first line"
            )

    def _rows(self) -> Iterator[list[str]]:
        with _text_of(self.path, self._encoding, "") as file:
            reader = csv.reader(file, delimiter=self.delimiter, skipinitialspace=self._skips_spaces, strict=True)
            last = 0
            try:
                for cells in itertools.islice(reader, self._lines_skipped, None):
                    last = reader.line_num
                    if any(map(str.strip, cells)):
                        yield cells
            except csv.Error as error:
                raise StartError(
                    f"{self.path}: the row that begins on line {last + 1} is not CSV: {error}. "
                    'A cell that starts with a quote must end with one, and write others as ""'
                ) from None

    def lines(self, wanted: Collection[str]) -> Iterator[Line]:
        header = self._header
        named = max(index for index, name in enumerate(header) if name) + 1
        for cells in itertools.islice(self._rows(), 1, None):
            # A separator too many or too few has moved cells into other columns.
            is_sound = len(cells) >= named and not "".join(cells[named:]).strip()
            fault = "" if is_sound else f"the row has {len(cells)} cells, and the header names {named}"
            yield dict(zip(header, cells, strict=False)), fault
