"""Header blocks (RFC 7541), with the tables and codes of `hpack`.

The loop over a block's fields is ours. The library's takes longer than all the rest of a call, and cannot go on
past a list that is too large, which would end the connection's other calls.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from hpack import HPACKError
from hpack.hpack import decode_integer, encode_integer
from hpack.huffman_table import decode_huffman
from hpack.table import HeaderTable

from .frames import Reason, Violation

Head = TypeVar("Head")
Field = tuple[bytes, bytes]

STATUS_200 = b"\x88"
# Our blocks refer to no table, so one encoding serves every connection. The first on each says so.
NO_TABLE = b"\x20"

_FIELD_OVERHEAD_BYTES = 32
_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES = 16, 4096
_STATIC = HeaderTable.STATIC_TABLE
_FIRST_DYNAMIC = len(_STATIC) + 1
_NEEDED = {b":method", b":scheme", b":path"}
_FOR_HTTP_1 = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
_NAME = re.compile(rb"[!-9;-@\[-~]+")
_BAD_IN_VALUE = b"\0\r\n"


def encode_block(fields: Iterable[tuple[str, str]]) -> bytes:
    return b"".join([_name_of(name) + _string(value) for name, value in fields])


def _string(text: str) -> bytes:
    data = text.encode()
    return (bytes((len(data),)) if len(data) < 127 else bytes(encode_integer(len(data), 7))) + data


@functools.cache
def _name_of(name: str) -> bytes:
    return b"\0" + _string(name)


class HeaderReader(Generic[Head]):
    """Decodes one connection's header blocks, and caches each result for as long as the table stays the same.

    `interpret` is given a request's fields, or None if they are over `most_bytes`.
    """

    def __init__(self, interpret: Callable[[dict[bytes, bytes] | None], Head], most_bytes: int) -> None:
        self.known: dict[bytes, Head] = {}
        self._interpret, self._most_bytes = interpret, most_bytes
        self._table = HeaderTable()
        self._names: tuple[bytes, ...] | None = None

    def read(self, block: bytes) -> Head | None:
        """Decodes a header block. None if it is no well-formed request."""
        try:
            fields, has_changed_table = self._decode(block)
        except (HPACKError, IndexError):
            raise Violation("a header block is not valid HPACK", Reason.COMPRESSION_ERROR) from None
        if has_changed_table:
            self.known.clear()
        if not fields:
            return None
        # Up to here a field that is named many times is held once.
        names, values = zip(*fields, strict=True)
        size = sum(map(len, names + values)) + _FIELD_OVERHEAD_BYTES * len(fields)
        if size > self._most_bytes:
            return self._interpret(None)
        by_name, text, is_small = dict(fields), b"".join(values), size + len(block) <= _MOST_REMEMBERED_BYTES
        if names != self._names and not _are_names_of_request(names):
            return None
        if len(text.translate(None, _BAD_IN_VALUE)) < len(text) or not by_name[b":path"]:
            return None
        if by_name.get(b"te", b"trailers") != b"trailers":
            return None
        self._names = names if is_small else None
        head = self._interpret(by_name)
        if is_small and not has_changed_table:
            if len(self.known) >= _MOST_REMEMBERED:
                self.known.clear()
            self.known[block] = head
        return head

    def _decode(self, block: bytes) -> tuple[list[Field], bool]:
        table, recent = self._table, self._table.dynamic_entries
        fields: list[Field] = []
        at, end, has_changed_table = 0, len(block), False
        while at < end:
            first = block[at]
            if 0x80 < first < 0xFF:
                index = first - 0x80
                fields.append(recent[index - _FIRST_DYNAMIC] if index >= _FIRST_DYNAMIC else _STATIC[index - 1])
                at += 1
            elif first & 0x80:
                index, at = _integer_at(block, at, 7)
                fields.append(table.get_by_index(index))
            elif first & 0x60 == 0x20:
                size, at = _integer_at(block, at, 5)
                if fields or size > HeaderTable.DEFAULT_SIZE:
                    raise HPACKError
                table.maxsize, has_changed_table = size, True
            else:
                index, at = _integer_at(block, at, 6 if first & 0x40 else 4)
                name, at = (table.get_by_index(index)[0], at) if index else _string_at(block, at)
                value, at = _string_at(block, at)
                fields.append((name, value))
                if first & 0x40:
                    table.add(name, value)
                    has_changed_table = True
        return fields, has_changed_table


def _integer_at(block: bytes, at: int, bits: int) -> tuple[int, int]:
    mask = (1 << bits) - 1
    if (number := block[at] & mask) < mask:
        return number, at + 1
    number, size = decode_integer(block[at : at + 6], bits)
    return number, at + size


def _string_at(block: bytes, at: int) -> tuple[bytes, int]:
    size, start = _integer_at(block, at, 7)
    if len(data := block[start : start + size]) < size:
        raise HPACKError
    return decode_huffman(data) if block[at] & 0x80 else data, start + size


def _are_names_of_request(names: tuple[bytes, ...]) -> bool:
    pseudo = {name for name in names if name.startswith(b":")}
    ordinary = names[len(pseudo) :]
    return pseudo - {b":authority"} == _NEEDED and all(map(_NAME.fullmatch, ordinary)) and _FOR_HTTP_1.isdisjoint(names)
