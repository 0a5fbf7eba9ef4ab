"""gzip and deflate for HTTP bodies. Large ones are done off the event loop."""

import asyncio
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from ...schemas.errors import invalid, quoted

_WINDOW_BITS = {"gzip": 31, "deflate": 15}
# Reads either, as Triton does, since callers mix up their names.
_EITHER_WINDOW_BITS = 47
_INLINE_BYTES = 16 << 10
_PIECE_BYTES = 256 << 10
# A body that inflates to more is only measured at first, so that a bomb takes no more memory than this.
_KEPT_BYTES = 16 << 20

_Result = TypeVar("_Result")


class BodyTooLarge(Exception):
    pass


@functools.lru_cache(maxsize=64)
def choose_encoding(accept_encoding: str) -> str | None:
    weights: dict[str, float] = {}
    for offer in accept_encoding.lower().replace(" ", "").split(","):
        name, _, weight = offer.partition(";q=")
        try:
            weights[name] = float(weight or 1)
        except ValueError:
            continue
    best = max((*_WINDOW_BITS, "identity"), key=lambda name: weights.get(name, 0))
    return best if best in _WINDOW_BITS and weights.get(best, 0) > 0 else None


async def compress(content: bytes, encoding: str) -> bytes:
    return await _run(content, lambda: zlib.compress(content, level=1, wbits=_WINDOW_BITS[encoding]))


async def decompress(
    content: bytes, encoding: str, limit: int, inspect: Callable[[bytes], None], reserve: Callable[[int], None]
) -> bytes:
    """Inflates a body. `inspect` is given each piece, and then `reserve` the whole size. Either may raise."""
    encoding = encoding.strip().lower()
    if encoding == "identity":
        return content
    if encoding not in _WINDOW_BITS:
        raise invalid(f"Content-Encoding {quoted(encoding)} is not supported; use gzip or deflate")

    def measure() -> tuple[int, bytes | None]:
        size, kept = 0, []
        for piece in _inflate(content, encoding):
            if (size := size + len(piece)) > limit:
                raise BodyTooLarge
            inspect(piece)
            if size <= _KEPT_BYTES:
                kept.append(piece)
        return size, b"".join(kept) if size <= _KEPT_BYTES else None

    size, inflated = await _run(content, measure)
    reserve(size)
    if inflated is None:
        inflated = await asyncio.to_thread(zlib.decompress, content, _EITHER_WINDOW_BITS, size)
    return inflated


def _inflate(content: bytes, encoding: str) -> Iterator[bytes]:
    inflater, rest = zlib.decompressobj(_EITHER_WINDOW_BITS), memoryview(content)
    try:
        # zlib copies the input that it has not used, so it is given little at a time.
        while rest and not inflater.eof:
            given, rest = rest[:_PIECE_BYTES], rest[_PIECE_BYTES:]
            while not inflater.eof and (piece := inflater.decompress(given, _PIECE_BYTES)):
                given = inflater.unconsumed_tail
                yield piece
    except zlib.error as error:
        raise invalid(f"the body is not valid {encoding}: {error}") from None
    if not inflater.eof or inflater.unused_data or rest:
        raise invalid(f"the body is not one whole {encoding} stream")


async def _run(content: bytes, work: Callable[[], _Result]) -> _Result:
    return work() if len(content) < _INLINE_BYTES else await asyncio.to_thread(work)
