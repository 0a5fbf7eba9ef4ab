"""Looks at an HTTP body while it arrives or inflates, so that one over a limit is never held whole."""

from math import prod
from typing import Any

from ...schemas.wire.json_limits import JsonLimitChecker
from ...schemas.wire.limits import RequestLimits
from ...schemas.wire.messages import load_json

# Less binary data than this is not worth reading the JSON twice for.
_LARGE_BYTES = 4 << 20
_MOST_KEPT_BYTES = 1 << 20


class Inspection:
    def __init__(self, limits: RequestLimits, json_length: int | None) -> None:
        """`json_length` is None where the whole body is JSON."""
        self._limits, self._json_length = limits, json_length
        self._checker, self._seen, self._json = JsonLimitChecker(limits), 0, bytearray()

    def feed(self, piece: bytes) -> None:
        if self._json_length is None:
            self._checker.feed(piece)
            return
        if self._seen < self._json_length:
            self._checker.feed(text := piece[: self._json_length - self._seen])
            if self._json_length <= _MOST_KEPT_BYTES:
                self._json += text
        self._seen += len(piece)
        if self._json and self._seen > self._json_length + _LARGE_BYTES:
            body, self._json = load_json(self._json), bytearray()
            _check_declared(body.get("inputs") if type(body) is dict else None, self._limits)


def _check_declared(inputs: Any, limits: RequestLimits) -> None:
    """Checks the sizes that inputs declare against the limits. What is malformed is left for the parser to name."""
    if type(inputs) is not list:
        return
    if len(inputs) > limits.tensors:
        raise limits.too_many_tensors("inputs", len(inputs))
    strings = 0
    for entry in inputs:
        match entry:
            case {"name": str(name), "shape": list(shape)} if len(shape) > limits.rank:
                raise limits.too_many_sizes(name)
            case {"name": str(name), "shape": list(shape)} if all(type(n) is int and 0 <= n < 1 << 64 for n in shape):
                if (count := prod(shape)) > limits.elements:
                    raise limits.too_many_elements(name, count)
                if entry.get("datatype") == "BYTES" and (strings := strings + count) > limits.values:
                    raise limits.too_many_strings()
