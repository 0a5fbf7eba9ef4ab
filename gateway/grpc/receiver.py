"""The messages of a call that has to wait for them: what they hold of the budget, their window, and their patience."""

import asyncio
import time
from math import inf
from typing import Protocol

from ...schemas.errors import Code, InferenceError, cancelled, invalid
from ...schemas.wire.tensor import Buffer
from ..budget import Claim
from ..core import Core
from .http2.connection import STREAM_WINDOW, Connection
from .http2.sender import Stream
from .inbox import Inbox, inflate
from .metadata import Metadata

# Shares of the budget, as a model has one. No model's name has a slash.
_WAITING, _ARRIVING = "/waiting", "/arriving"
_BYTES_EACH = 4 << 10
# A message that arrives slower than this uses up its --body-timeout.
_LEAST_BYTES_A_SECOND = 16 << 10


class ReceiverHost(Protocol):
    """What a receiver needs of its channel."""

    core: Core
    connection: Connection[Metadata]
    heard_at: float

    def watch(self) -> None: ...


class Receiver:
    def __init__(self, channel: ReceiverHost, stream: Stream, metadata: Metadata) -> None:
        self._channel, self._stream, self._metadata = channel, stream, metadata
        self._budget, self._patience = channel.core.budget, channel.core.options.body_timeout
        self.inbox = Inbox(metadata.most_message_bytes)
        # When the call is given up, unless more arrives.
        self.due = inf
        tenant = metadata.grant.tenant
        self._itself, self._arrived = Claim(_WAITING, tenant), Claim(_ARRIVING, tenant)
        # Why no more can be read.
        self._fault: InferenceError | None = None
        self._reader: asyncio.Future[None] | None = None

    def claim_for_call(self) -> None:
        self._claim(self._itself, _BYTES_EACH + self._metadata.forwarded_bytes)

    def add(self, data: bytes) -> None:
        if self._fault:
            return
        self._claim(self._arrived, len(data))
        self.inbox.add(data)
        if self.due < inf:
            self.due = min(self.due + len(data) / _LEAST_BYTES_A_SECOND, self._channel.heard_at + self._patience)
        if self._reader and not self.asks_for_more():
            self._wake_reader()

    def asks_for_more(self) -> bool:
        """Opens the window if the first message is not whole and more can come. Returns whether it did."""
        if (missing := self.inbox.missing()) <= 0 or not self._stream.is_receiving:
            return False
        self._channel.connection.allow(self._stream, max(missing, STREAM_WINDOW // 2))
        # A stream may be silent between messages for as long as it likes.
        if self.inbox:
            self.start_clock()
        return True

    def start_clock(self) -> None:
        if self.due == inf:
            self.due = time.monotonic() + self._patience
            self._channel.watch()

    async def read(self) -> Buffer | None:
        """The next message, or None after the last. It counts towards the budget until the one after is asked for."""
        self.let_go()
        try:
            while not self._fault and self.asks_for_more():
                self._reader = asyncio.get_running_loop().create_future()
                await self._reader
        finally:
            self.due, self._reader = inf, None
        if self._fault:
            raise InferenceError(self._fault.code, self._fault.message)
        if not self.inbox:
            return None
        if self.inbox.missing() > 0:
            raise invalid("the call ended in the middle of a message")
        message, is_compressed = self.inbox.take()
        if not is_compressed:
            return message
        encoding, limit = self._metadata.encoding, self._metadata.most_message_bytes
        return await inflate(message, encoding, limit, lambda size: self._claim(self._arrived, size))

    def let_go(self) -> None:
        """Releases the budget of the messages that have been taken."""
        self._budget.release(self._arrived)
        self._budget.force(self._arrived, len(self.inbox))

    def refuse(self, error: InferenceError) -> None:
        """Drops what has arrived and whatever will. `read` raises the error."""
        self._fault, self.due, self.inbox = error.with_traceback(None), inf, Inbox(0)
        self._budget.release(self._arrived)
        self._wake_reader()

    def close(self) -> None:
        self.refuse(cancelled())
        self._budget.release(self._itself)

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
        self._reader = None

    def _claim(self, claim: Claim, size: int) -> None:
        if self._fault:
            raise cancelled()
        try:
            self._budget.grow(claim, size)
        except InferenceError:
            message = "the gateway holds too many calls whose messages are still arriving (--max-buffered-bytes)"
            raise InferenceError(Code.RESOURCE_EXHAUSTED, message) from None
