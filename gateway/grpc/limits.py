"""Counts what a protobuf message holds before it is parsed, since two bytes of an empty tensor then cost a hundred."""

import functools
import re
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from ...schemas.wire.limits import RequestLimits
from ...schemas.wire.tensor import Buffer

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_PACKED_SIZES = {FieldDescriptor.TYPE_FLOAT: 4, FieldDescriptor.TYPE_DOUBLE: 8}
_TEXT_TYPES = (FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_STRING)
_CONTINUING = bytes(range(0x80, 0x100))
_PIECE_BYTES = 1 << 20
_RUN = 64


def check_protobuf(descriptor: Any, data: Buffer, limits: RequestLimits) -> None:
    """Checks a message's limits. Raises InferenceError over one, and ValueError if the message is broken."""
    position = values = fields = 0
    # The messages that `position` is in, each with its end.
    around = [(descriptor.fields_by_number, len(data))]
    while around:
        known, end = around[-1]
        if position >= end:
            around.pop()
            continue
        start = position
        tag, position = read_varint(data, position)
        field = known.get(tag >> 3)
        if tag & 7 != _SIZED:
            position = read_varint(data, position)[1] if tag & 7 == _VARINT else position + _FIXED_SIZES.get(tag & 7, 0)
            fields += 1
        else:
            size, position = read_varint(data, position)
            if position + size > end:
                raise ValueError("a field runs past the end")
            if field and field.message_type:
                around.append((field.message_type.fields_by_number, position + size))
                fields, size = fields + 1, 0
            elif not field or not field.is_repeated:
                fields += 1
            elif field.type not in _TEXT_TYPES:
                values, fields = values + _count_packed(field.type, data, position, size, limits.values), fields + 1
            elif end - start >= 2 * _RUN and size < 0x80 and (run := _short_strings(tag).match(data, start, end)):
                values, position, size = values + _RUN, run.end(), 0
            else:
                values += 1
            position += size
        limits.check_counts(values, fields, len(around))


def read_varint(data: Buffer, start: int, most_bytes: int = 10) -> tuple[int, int]:
    """Reads a varint. Returns the number, and where it ends."""
    number = 0
    for place, byte in enumerate(data[start : start + most_bytes]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise ValueError("a number does not end")


def _count_packed(kind: int, data: Buffer, start: int, size: int, enough: int) -> int:
    if kind in _PACKED_SIZES:
        return size // _PACKED_SIZES[kind]
    count = 0
    for piece in range(start, start + size, _PIECE_BYTES):
        count += len(bytes(data[piece : min(piece + _PIECE_BYTES, start + size)]).translate(None, _CONTINUING))
        if count > enough:
            break
    return count


@functools.cache
def _short_strings(tag: int) -> re.Pattern[bytes]:
    """A pattern for a run of one field's strings under 128 bytes. One by one, millions would take many seconds."""
    sized = b"|".join(b"\\x%02x.{%d}" % (size, size) for size in range(0x80))
    return re.compile(b"(?:\\x%02x(?:%b)){%d}" % (tag, sized, _RUN), re.DOTALL)
