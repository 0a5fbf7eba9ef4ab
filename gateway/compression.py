"""gzip and deflate for HTTP bodies. Large ones are done off the event loop."""

import asyncio
import functools
import zlib
from collections.abc import Callable

from ..schemas.errors import invalid, quoted

_WINDOW_BITS = {"gzip": 31, "deflate": 15}
_INLINE_BYTES = 16 << 10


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


async def decompress(content: bytes, encoding: str, limit: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding == "identity":
        return content
    if encoding not in _WINDOW_BITS:
        raise invalid(f"Content-Encoding {quoted(encoding)} is not supported; use gzip or deflate")

    def inflate() -> bytes:
        inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
        try:
            inflated = inflater.decompress(content, limit + 1)
        except zlib.error as error:
            raise invalid(f"the body is not valid {encoding}: {error}") from None
        if len(inflated) > limit:
            raise BodyTooLarge
        if not inflater.eof or inflater.unused_data:
            raise invalid(f"the body is not one whole {encoding} stream")
        return inflated

    return await _run(content, inflate)


async def _run(content: bytes, work: Callable[[], bytes]) -> bytes:
    return work() if len(content) < _INLINE_BYTES else await asyncio.to_thread(work)
