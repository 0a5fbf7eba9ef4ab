"""Counts what a JSON text holds without building any of it, since three bytes of `{},` cost 72 once parsed.

It does not judge the syntax. Up to a text's first fault it sees what a parser sees, and a parser builds nothing after.
"""

import re
from collections.abc import Iterator
from itertools import accumulate, islice

from .limits import UNLIMITED, RequestLimits
from .tensor import Buffer

_PIECE_BYTES = 128 << 10
_MARKS = b'"[]{}:'
_OTHERS = bytes(set(range(256)) - set(_MARKS + b","))
# As signed bytes, 1 and -1.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ADDRESS = re.compile(rb'"(?:reply|id)"\s{0,64}:\s{0,64}(?:"(?:[^"\\]|\\.){0,8192}+"|-?[0-9]{1,20})')
_MOST_CANDIDATES = 64


class JsonLimitChecker:
    """Takes a JSON text in parts, and raises as soon as it is over a limit."""

    def __init__(self, limits: RequestLimits) -> None:
        self._limits = limits
        self._values = self._fields = self._quotes = 0
        self.depth = 0
        self._is_escaped = False

    @property
    def is_in_string(self) -> bool:
        return self._quotes % 2 == 1

    def feed(self, part: Buffer) -> None:
        for start in range(0, len(part), _PIECE_BYTES):
            # Past either of these it is no JSON, and counting on would only take time.
            if self.depth >= 0 and self._quotes <= 2 * (self._values + self._fields + 2):
                self._count(bytes(part[start : start + _PIECE_BYTES]))

    def _count(self, piece: bytes) -> None:
        if self._is_escaped or b"\\" in piece:
            piece = piece[self._is_escaped :].replace(b"\\\\", b"")
            self._is_escaped = piece.endswith(b"\\")
            piece = piece.replace(b'\\"', b"")
        deepest = self.depth
        # Most pieces of a large body are all numbers, or the inside of one string.
        if any(mark in piece for mark in _MARKS):
            parts = piece.translate(None, _OTHERS).split(b'"')
            marks = b"".join(parts[self.is_in_string :: 2])
            self._quotes += len(parts) - 1
            maps, steps = marks.count(b"{"), marks.translate(_STEPS, b",:")
            opened = steps.count(1)
            self._values += marks.count(b",") + opened
            self._fields += marks.count(b":") + maps
            if self.depth + opened > self._limits.nesting:
                deepest = max(accumulate(memoryview(steps).cast("b"), initial=self.depth))
            self.depth += 2 * opened - len(steps)
        elif not self.is_in_string:
            self._values += piece.count(b",")
        self._limits.check_counts(self._values, self._fields, deepest)


def check_json(text: Buffer, limits: RequestLimits) -> None:
    if len(text) > limits.uncounted_bytes or (text := bytes(text)).count(b"[") + text.count(b"{") > limits.nesting:
        JsonLimitChecker(limits).feed(text)


def json_address(text: bytes) -> Iterator[bytes]:
    """The outermost `reply` and `id` of a text that may not be parsed, each as an object of its own."""
    checker, position = JsonLimitChecker(UNLIMITED), 0
    for match in islice(_ADDRESS.finditer(text), _MOST_CANDIDATES):
        checker.feed(memoryview(text)[position : match.start()])
        position = match.start()
        if checker.depth == 1 and not checker.is_in_string:
            yield b"{" + match[0] + b"}"
