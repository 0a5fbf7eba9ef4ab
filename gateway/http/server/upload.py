"""A body that is large, or in chunks, while it arrives."""

import asyncio
import os
from collections.abc import Callable
from math import inf
from typing import Any

from ....schemas.wire.tensor import Buffer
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
        self._reader: tuple[asyncio.Future[Any], Callable[[Any], None]] | None = None
        # Where the whole body goes, in place of `_pieces`.
        self.room: memoryview | None = None

    def read_into(
        self, body: asyncio.Future[Any], allow: Callable[[Any], None], enough: float, room: memoryview | None
    ) -> None:
        """`body` gets the rest of the body, or a part as soon as that has `enough` bytes."""
        self._reader, self._part_left, self.room = (body, allow), enough, room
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
        if self.room:
            self.room[(end := len(self.room) - self._left) - len(piece) : end] = piece
        if self._reader:
            self._keep(piece, *self._reader)
        return rest

    def receive(self, descriptor: int) -> int:
        """Reads what a socket has of the body straight into the room, and returns how much that was."""
        assert self.room and self._reader
        rest = self.room[-self._left :]
        try:
            size = os.readv(descriptor, [rest])
        except OSError:
            return 0  # Nothing has come, or the connection has broken, which its transport will see too.
        self._left -= size
        self.is_whole = not self._left
        self._keep(rest[:size], *self._reader)
        return size

    def _keep(self, piece: Buffer, body: asyncio.Future[Any], allow: Callable[[Any], None]) -> None:
        try:
            allow(piece)
        except Exception as error:
            self.fail(error.with_traceback(None))
            return
        self._part_left -= len(piece)
        if not self.room:
            # A caller who sends a byte at a time must not cost an object for each.
            is_joined = self._pieces and len(self._pieces[-1]) < 1024
            self._pieces.append(self._pieces.pop() + piece if is_joined else bytes(piece))
        if self.is_whole or self._part_left <= 0:
            if not body.done():
                body.set_result(self.room or b"".join(self._pieces))
            self._reader, self._pieces, self.room, self.must_wait = None, [], None, True

    def fail(self, error: Exception) -> None:
        if self._reader and not self._reader[0].done():
            self._reader[0].set_exception(error)
        self._reader, self._pieces, self.room = None, [], None
