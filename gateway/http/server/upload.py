"""A body that is large, or in chunks, while it arrives."""

import asyncio
from collections.abc import Callable
from math import inf

from .heads import Dechunker, Head


class Upload:
    """Collects a body. What nobody wants is read and dropped, since a caller who is still sending sees no refusal."""

    def __init__(self, head: Head) -> None:
        self.is_whole = False
        self.dechunker = Dechunker() if head.length is None else None
        self.is_read = False
        # Whether the application has not asked for the next bytes yet.
        self.must_wait = True
        self._part_left = inf
        self._left = head.length or 0
        self._pieces: list[bytes] = []
        self._reader: tuple[asyncio.Future[bytes], Callable[[bytes], None]] | None = None

    def read_into(self, body: asyncio.Future[bytes], allow: Callable[[bytes], None], enough: float) -> None:
        """`body` gets the rest of the body, or a part as soon as that has `enough` bytes."""
        self._reader, self._part_left = (body, allow), enough
        self.is_read, self.must_wait = True, False

    def feed(self, data: bytes) -> bytes:
        """Takes in bytes, and returns those that follow the body."""
        if self.dechunker:
            piece, rest = self.dechunker.feed(data), b""
            self.is_whole = self.dechunker.is_whole
        else:
            piece, rest = data[: self._left], data[self._left :]
            self._left -= len(piece)
            self.is_whole = not self._left
        if self._reader:
            self._keep(piece, *self._reader)
        return rest

    def _keep(self, piece: bytes, body: asyncio.Future[bytes], allow: Callable[[bytes], None]) -> None:
        try:
            allow(piece)
        except Exception as error:
            self.fail(error.with_traceback(None))
            return
        self._part_left -= len(piece)
        # A caller who sends a byte at a time must not cost an object for each.
        if self._pieces and len(self._pieces[-1]) < 1024:
            piece = self._pieces.pop() + piece
        self._pieces.append(piece)
        if self.is_whole or self._part_left <= 0:
            if not body.done():
                body.set_result(b"".join(self._pieces))
            self._reader, self._pieces, self.must_wait = None, [], True

    def fail(self, error: Exception) -> None:
        if self._reader and not self._reader[0].done():
            self._reader[0].set_exception(error)
        self._reader, self._pieces = None, []
