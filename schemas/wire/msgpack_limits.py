"""Counts what a msgpack message holds without building any of it.

The library makes room for as many items as a list claims, so 5 KB of claims in a 1 MB message would cost it 8 GB.
"""

import contextlib
import re
from collections.abc import Iterator
from gc import get_referents as _inside
from typing import Any, NoReturn

import msgpack

from .limits import RequestLimits

# By a value's first byte: its whole size where that is fixed; else how many bytes its length or count has.
_SIZES = {
    **dict.fromkeys([*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)], 1),
    **{first: first - 0x9F for first in range(0xA0, 0xC0)},
    **dict(zip(range(0xCA, 0xD9), (5, 9, 2, 3, 5, 9, 2, 3, 5, 9, 3, 4, 6, 10, 18), strict=True)),
}
_TEXTS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_LISTS = {**dict.fromkeys(range(0x90, 0xA0), 0), 0xDC: 2, 0xDD: 4}
_MAPS = {**dict.fromkeys(range(0x80, 0x90), 0), 0xDE: 2, 0xDF: 4}
_WIDTHS = _TEXTS | _EXTENSIONS | _LISTS | _MAPS
_RUN = 32
_NUMBER = rb"[\0-\x7f\xe0-\xff\xc0\xc2\xc3]|[\xcb\xcf\xd3].{8}|[\xca\xce\xd2].{4}|[\xcd\xd1]..|[\xcc\xd0]."
_RUN_OF_NUMBERS = re.compile(rb"(?:%b){%d}" % (_NUMBER, _RUN), re.DOTALL)
_MOST_KEYS = 1024
_SHORT_LIST = 1024


def load_checked(data: bytes, limits: RequestLimits) -> Any:
    if len(data) <= limits.uncounted_bytes:
        # The usual message has short lists and is no more than five deep, which takes a tenth of the time to see.
        try:
            value = msgpack.unpackb(data, max_array_len=_SHORT_LIST, max_ext_len=0, ext_hook=_refuse_extension)
            if not _inside(*_inside(*_inside(*_inside(*_inside(value))))):
                return value
        except (ValueError, TypeError):
            pass
    check_msgpack(data, limits)
    return msgpack.unpackb(data, strict_map_key=False)


def _refuse_extension(_code: int, _data: bytes) -> NoReturn:
    """Refuses a msgpack extension, whose object refers to its class and so to much else."""
    raise ValueError


def check_msgpack(data: bytes, limits: RequestLimits) -> None:
    """Checks a message's limits. Raises InferenceError over one, and ValueError if it is shorter than it claims."""
    position = values = fields = 0
    # Items still to come in the innermost list or map, and in each of those around it.
    left, outer = 1, []
    while left or outer:
        if not left:
            left = outer.pop()
        elif left >= _RUN and (run := _RUN_OF_NUMBERS.match(data, position)):
            position, left = run.end(), left - _RUN
        elif position >= len(data):
            raise ValueError("it is cut short")
        elif size := _SIZES.get(first := data[position]):
            position, left = position + size, left - 1
        elif (width := _WIDTHS.get(first)) is None:
            raise ValueError("no value starts with this byte")
        else:
            position, left = position + 1 + width, left - 1
            count = int.from_bytes(data[position - width : position]) if width else first & 0x0F
            if first in _TEXTS or first in _EXTENSIONS:
                position += count + (first in _EXTENSIONS)
                continue
            outer.append(left)
            values, left = values + count, count
            if first in _MAPS:
                fields, left = fields + 1 + count, 2 * count
            limits.check_counts(values, fields, len(outer))


def msgpack_address(data: bytes) -> Iterator[bytes]:
    """The outermost `reply` and `id` of a message that may not be parsed, each as a map of its own."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    with contextlib.suppress(ValueError, msgpack.UnpackException):
        for _ in range(min(unpacker.read_map_header(), _MOST_KEYS)):
            start = unpacker.tell()
            unpacker.skip()
            unpacker.skip()
            if data.startswith((b"\xa5reply", b"\xa2id"), start):
                yield b"\x81" + data[start : unpacker.tell()]
