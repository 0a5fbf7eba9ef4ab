"""Cuts a call's bytes into messages. Each has five bytes before it: whether it is compressed, and its size."""

import struct
from collections.abc import Callable

from ...schemas.errors import Code, InferenceError, invalid, quoted
from ...schemas.wire.tensor import Buffer
from ..http.compression import BodyTooLarge, decompress

PREFIX = struct.Struct(">BI")
_COPIED_BYTES = 64 << 10


def _too_large(limit: int) -> InferenceError:
    message = f"the message is over this method's limit of {limit} bytes (see --max-request-bytes)"
    return InferenceError(Code.RESOURCE_EXHAUSTED, message)


class Inbox:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._bytes = bytearray()

    def __len__(self) -> int:
        return len(self._bytes)

    @property
    def is_compressed(self) -> bool:
        return self._bytes[0] == 1

    def add(self, data: bytes) -> None:
        self._bytes += data

    def missing(self) -> int:
        """How many bytes the first message lacks; negative if more follow it. Raises as soon as its prefix is bad."""
        if len(self._bytes) < PREFIX.size:
            return PREFIX.size - len(self._bytes)
        is_compressed, size = PREFIX.unpack_from(self._bytes)
        if is_compressed > 1:
            raise invalid("a message must begin with 0, or with 1 if it is compressed")
        if size > self._limit:
            raise _too_large(self._limit)
        return PREFIX.size + size - len(self._bytes)

    def take(self) -> tuple[Buffer, bool]:
        """The first message, which must be whole, and whether it is compressed."""
        is_compressed, size = PREFIX.unpack_from(whole := self._bytes)
        end = PREFIX.size + size
        if size < _COPIED_BYTES or len(whole) > 2 * size:
            message = bytes(memoryview(whole)[PREFIX.size : end])
            del whole[:end]
            return message, bool(is_compressed)
        self._bytes = whole[end:]
        return memoryview(whole).toreadonly()[PREFIX.size : end], bool(is_compressed)


async def inflate(message: Buffer, encoding: str, limit: int, claim: Callable[[int], None]) -> Buffer:
    if encoding not in ("gzip", "deflate"):
        problem = f"a message is compressed, and grpc-encoding is {quoted(encoding)}; use gzip or deflate"
        raise InferenceError(Code.UNIMPLEMENTED, problem)
    try:
        inflated = await decompress(bytes(message), encoding, limit, lambda _: None, claim)
    except BodyTooLarge:
        raise _too_large(limit) from None
    return inflated if len(inflated) < _COPIED_BYTES else memoryview(inflated)
