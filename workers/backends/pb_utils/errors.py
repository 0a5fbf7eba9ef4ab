"""Errors as a model makes and sees them."""

from enum import IntEnum

from .text import text


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class _ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = _ErrorCode

    def __init__(self, message: str, code: int = _ErrorCode.INTERNAL) -> None:
        self._message, self._code = text(message, "message"), _ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> _ErrorCode:
        return self._code
