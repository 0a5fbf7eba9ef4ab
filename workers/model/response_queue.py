"""Carries one request's answers from any of a model's threads to the instance's event loop."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ...runtime.queue.tickets import total_bytes
from ...schemas.errors import InferenceError
from .outcomes import Outcome, Result

# One thread may feed many streams, so it is held back only by a caller who is far behind.
_MOST_BYTES = 4 << 20
_BYTES_EACH = 512


class Piece(NamedTuple):
    # None is a final mark by itself.
    outcome: Outcome | None
    is_final: bool

    @property
    def size(self) -> int:
        return _BYTES_EACH + (total_bytes(self.outcome.outputs) if isinstance(self.outcome, Result) else 0)


class SenderHandle:
    """Whoever may still answer holds it. Once nobody does, the request is failed instead of left waiting."""

    # The request is being run again, and its holders' answers no longer count.
    is_revoked = False


class ResponseQueue:
    def __init__(self, wake: Callable[["ResponseQueue"], None]) -> None:
        """`wake` is called on any thread, when there is something to take or the handle is let go."""
        # What the request fails with if it is let go unanswered.
        self.fault: InferenceError | None = None
        self.has_raised = self.is_closed = self.is_used = self.has_final = False
        # The model has asked for the request's sender.
        self.is_claimed = False
        # The work on this step goes on outside its batch, and the sequence's next step must not overtake it.
        self.holds_sequence = False
        self.on_room: Callable[[], None] | None = None
        self._wake = wake
        self._pieces: deque[Piece] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self._handle: Callable[[], SenderHandle | None] = lambda: None

    @property
    def is_full(self) -> bool:
        return self._bytes >= _MOST_BYTES

    @property
    def has_sender(self) -> bool:
        return self._handle() is not None

    def handle(self) -> SenderHandle:
        with self._changed:
            return self._handle() or self._new_handle()

    def release_sequence(self) -> None:
        if self.holds_sequence:
            self.holds_sequence = False
            self._wake(self)

    def take_back(self) -> SenderHandle | None:
        """For running the request again. None if it has been answered in part, or has ended."""
        with self._changed:
            if self.is_used or self.is_closed:
                return None
            if former := self._handle():
                former.is_revoked = True
            return self._new_handle()

    def _new_handle(self) -> SenderHandle:
        self._handle = weakref.ref(handle := SenderHandle(), lambda _: self._wake(self))
        return handle

    def put(self, piece: Piece, sender: SenderHandle | None = None) -> None:
        """Only a `sender` waits for room. What comes after the final piece, or after the request's end, is dropped."""
        with self._changed:
            while sender and not sender.is_revoked and self.is_full:
                self._changed.wait()
            if self.is_closed or self.has_final or (sender and sender.is_revoked):
                return
            self._pieces.append(piece)
            self._bytes += piece.size
            self.is_used, self.has_final, is_first = True, piece.is_final, len(self._pieces) == 1
        if is_first:
            self._wake(self)

    def take(self) -> Piece | None:
        with self._changed:
            if not self._pieces:
                return None
            piece = self._pieces.popleft()
            self._bytes -= piece.size
            self._changed.notify()
        if self.on_room and not self.is_full:
            self.on_room()
        return piece

    def close(self) -> None:
        with self._changed:
            self.is_closed, self._bytes, self._handle = True, 0, lambda: None
            self._pieces.clear()
            self._changed.notify_all()
        if self.on_room:
            self.on_room()
