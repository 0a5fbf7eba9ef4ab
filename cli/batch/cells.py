"""Turns a cell's text into the kind of value that a model takes. What could mean two things is refused."""

import contextlib
import re
from decimal import Decimal
from enum import Enum
from typing import Any

from ...schemas.errors import quoted
from .reading import parse_json

_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_SWAPPED = str.maketrans(",.", ".,")
_WITH_COMMA = re.compile(r"[-+]?[0-9.]*,[0-9]+([eE][-+]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")


class CellKind(Enum):
    TEXT = "text"
    INTEGER = "a whole number"
    NUMBER = "a number"
    BOOLEAN = "true or false"
    JSON = "JSON"
    # Of an argument with no annotation: JSON where the text is JSON, and otherwise text.
    ANY = "anything"


class UnknownDecimalMark(ValueError):
    """A number's meaning depends on --decimal, which was not given."""


class CellParser:
    def __init__(self, decimal: str | None, delimiter: str) -> None:
        self._decimal = decimal
        # Spreadsheets write semicolons where the comma is the decimal mark, and there 1.234 is over a thousand.
        self._doubts_points = decimal is None and delimiter == ";"
        self._is_plain = decimal != "comma" and not self._doubts_points

    def parse(self, text: str, kind: CellKind) -> Any:
        """Raises ValueError. Unless text is wanted, a blank cell is None, and a JSON list is a list."""
        if kind is CellKind.TEXT:
            return text
        if not (bare := text.strip()):
            return text if kind is CellKind.ANY else None
        if kind in (CellKind.NUMBER, CellKind.INTEGER, CellKind.ANY):
            bare = self._with_point(bare)
        with contextlib.suppress(ValueError, KeyError, ArithmeticError):
            if kind in (CellKind.JSON, CellKind.ANY) or bare[0] == "[":
                return parse_json(bare)
            if kind is CellKind.BOOLEAN:
                return _TRUTH[bare.lower()]
            # Python would read 1_0 as ten.
            if "_" not in bare and kind is CellKind.NUMBER:
                return float(bare)
            # pandas writes 3 as 3.0 in a column that has gaps.
            if "_" not in bare and abs(exact := Decimal(bare)) < 10**40 and exact == int(exact):
                return int(exact)
        if kind is CellKind.ANY:
            return text
        raise ValueError(f"{quoted(text)} is not {kind.value}")

    def quick_floats(self, cells: list[Any]) -> list[float] | None:
        """A row's numbers at once, if all are plain. Most of a table's time goes here."""
        try:
            return list(map(float, cells)) if self._is_plain and "_" not in "".join(cells) else None
        except (TypeError, ValueError):
            return None

    def _with_point(self, text: str) -> str:
        if self._decimal == "comma":
            return text if text[0] in '[{"' else text.translate(_SWAPPED)
        if self._decimal is None and _WITH_COMMA.fullmatch(text):
            raise UnknownDecimalMark(
                f"{quoted(text)} has a comma; give --decimal comma, or remove thousands separators"
            )
        if self._doubts_points and _MAY_BE_THOUSANDS.fullmatch(text):
            raise UnknownDecimalMark(f"{quoted(text)} may be thousands; if it has decimals, give --decimal point")
        return text
