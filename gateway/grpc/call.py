"""One gRPC call, on one HTTP/2 stream: its messages, its deadline and its status.

An ordinary unary call arrives in one read and leaves in one write, and holds nothing here. Whatever does wait counts
towards the gateway's budget, and has a limit in time.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from math import inf
from typing import NamedTuple, Protocol

from ...runtime.process import spawn
from ...schemas.errors import Code, InferenceError, cancelled, expired, invalid
from ...schemas.wire.tensor import Buffer
from ..budget import Claim
from .http2.frames import LARGEST, MOST_FRAME_BYTES, Reason
from .http2.sender import Sender, Stream
from .inbox import PREFIX
from .metadata import OK, RESPONSE_HEADERS, Metadata, trailers_of
from .receiver import Receiver, ReceiverHost

_read_prefix, _pack_prefix = PREFIX.unpack_from, PREFIX.pack


class Method(NamedTuple):
    """A method's handler, in one of two forms. It ends the call, now or later, or raises."""

    # Is given the call's only message.
    on_message: Callable[["Call", Buffer], object] | None = None
    # Reads the call's messages as it likes.
    converse: Callable[["Call"], Awaitable[None]] | None = None


class CallHost(ReceiverHost, Protocol):
    """What a call needs of its channel."""

    sender: Sender
    methods: Mapping[str, Method]
    opened: list["Call"]


class _Backlog:
    """A response that waits for its caller to read."""

    def __init__(self, tenant: str) -> None:
        self.claim, self.due, self.has_left = Claim("", tenant), inf, asyncio.Event()


class Call(Stream):
    __slots__ = (
        "_backlog",
        "_channel",
        "_method",
        "_receiver",
        "cancel",
        "deadline",
        "is_open",
        "is_working",
        "metadata",
    )
    _method: Method

    def __init__(self, channel: CallHost, metadata: Metadata) -> None:
        self._channel, self.metadata = channel, metadata
        self.deadline = None if metadata.timeout is None else channel.heard_at + metadata.timeout
        self.is_open = True
        # Whether something is being done for it, which its caller had better be there to receive.
        self.is_working = False
        # Stops that work.
        self.cancel: Callable[[], object] | None = None
        self._receiver: Receiver | None = None
        self._backlog: _Backlog | None = None

    # For methods.

    def answer(self, parts: list[Buffer], trailers: bytes = OK, model: str = "") -> None:
        """Ends the call with one message, which is `parts` joined. Until it has been read, `model` pays for it."""
        if not self.is_open:
            return
        self.cancel, size = None, sum(map(len, parts))
        if size < MOST_FRAME_BYTES and self._channel.sender.answer(
            self, RESPONSE_HEADERS, _pack_prefix(0, size) + b"".join(parts), trailers
        ):
            self.is_open = False
            if self._receiver:
                self.on_close()
            return
        if backlog := self._send(parts):
            backlog.claim.model = model
            self._channel.core.budget.force(backlog.claim, size)
        self.finish(trailers)

    async def read(self) -> Buffer | None:
        if not self.is_open:
            raise cancelled()
        return await self._receiving().read()

    async def write(self, parts: list[Buffer]) -> None:
        """Returns once the message, which is `parts` joined, has gone to the transport."""
        if self.is_open and (backlog := self._send(parts)):
            backlog.has_left.clear()
            await backlog.has_left.wait()

    def finish(self, trailers: bytes = OK) -> None:
        if not self.is_open:
            return
        if self._channel.sender.end(self, RESPONSE_HEADERS + trailers if self.unsent is None else trailers):
            self.on_close()
        else:
            self._stop()

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, InferenceError):
            error = self._channel.core.unexpected(error, self.metadata.method)
        # Its traceback would keep the request in memory until a collection.
        self.finish(trailers_of(error.with_traceback(None)))

    def run(self, work: Callable[["Call"], Awaitable[None]]) -> None:
        """Runs `work` in a task, which is cancelled if the call ends first."""
        self.cancel = spawn(self._run(work), is_vital=False).cancel

    def begin_work(self) -> None:
        if self.is_open:
            self.is_working = True
            self._channel.watch()

    # For the channel.

    def note_wait(self) -> None:
        """Charges the budget for a call that is still waiting after the read that opened it, and starts its timeout."""
        receiver = self._receiving()
        if self._method.on_message and self.is_receiving:
            receiver.start_clock()
        try:
            receiver.claim_for_call()
        except InferenceError as error:
            self.fail(error)

    def needs_watching(self, now: float, is_heard: bool) -> bool:
        """Ends the call if it has stalled, and says whether to check again.

        `is_heard` is false while reading is paused.
        """
        receiver = self._receiver if self._receiver and self._receiver.due < inf else None
        if self.unsent and self._backlog and now > self._backlog.due:
            self._channel.sender.reset(self, Reason.CANCEL)
        elif receiver and not is_heard:
            receiver.due = now + self._channel.core.options.body_timeout
        elif receiver and now > receiver.due:
            self._refuse(InferenceError(Code.DEADLINE_EXCEEDED, "the message stopped arriving (--body-timeout)"))
        return bool(self.is_working or self.unsent or receiver)

    # For the connection.

    def on_open(self) -> None:
        if self.metadata.refusal:
            self.is_open = False
            self._channel.sender.end(self, self.metadata.refusal)
            return
        method = self._method = self._channel.methods[self.metadata.method]
        self._channel.opened.append(self)
        if method.converse:
            self.run(method.converse)

    def on_data(self, data: bytes, is_last: bool) -> None:
        on_message, size = self._method.on_message, len(data) - 5
        is_whole = is_last and 0 <= size <= self.metadata.most_message_bytes and _read_prefix(data) == (0, size)
        try:
            if is_whole and on_message and not self._receiver:
                self.is_working = True
                on_message(self, data[5:])
            elif self.is_open:
                self._gather(data)
        except InferenceError as error:
            self._refuse(error)
        except Exception as error:
            self.fail(error)

    def on_progress(self) -> None:
        assert self._backlog
        self._backlog.due = time.monotonic() + self._channel.core.settings.stall_timeout
        if not self.unsent:
            self._backlog.has_left.set()

    def on_close(self) -> None:
        self._stop()
        if self._backlog:
            self._channel.core.budget.release(self._backlog.claim)

    def _receiving(self) -> Receiver:
        if self._receiver is None:
            self._receiver = Receiver(self._channel, self, self.metadata)
        return self._receiver

    def _gather(self, data: bytes) -> None:
        receiver, on_message = self._receiving(), self._method.on_message
        receiver.add(data)
        if not on_message or receiver.asks_for_more():
            return
        if receiver.inbox.missing():
            raise invalid("this method takes exactly one whole message")
        if self.is_receiving:
            return

        def hand_over(message: Buffer) -> None:
            self.cancel = None
            receiver.let_go()
            on_message(self, message)

        async def inflate_first(_: Call) -> None:
            hand_over(await self.read() or b"")

        self.is_working, receiver.due = True, inf
        self.run(inflate_first) if receiver.inbox.is_compressed else hand_over(receiver.inbox.take()[0])

    def _refuse(self, error: InferenceError) -> None:
        """Fails the call, or for a stream tells its reader, which may have earlier requests to answer first."""
        self._receiving().refuse(error) if self._method.converse else self.fail(error)

    async def _run(self, work: Callable[["Call"], Awaitable[None]]) -> None:
        limit = asyncio.timeout(None if self.deadline is None else self.deadline - time.monotonic())
        try:
            async with limit:
                await work(self)
        except Exception as error:
            self.fail(expired() if limit.expired() else error)

    def _send(self, parts: list[Buffer]) -> _Backlog | None:
        """Sends one message. Returns the backlog, or None if it has all gone."""
        if (size := sum(map(len, parts))) > LARGEST:
            raise InferenceError(Code.RESOURCE_EXHAUSTED, "the response is over 2 GiB, which is protobuf's limit")
        if self.unsent is None:
            self._channel.sender.begin(self, RESPONSE_HEADERS)
        parts = [_pack_prefix(0, size), *parts]
        self._channel.sender.send(self, [b"".join(parts)] if size < MOST_FRAME_BYTES else parts)
        if not self.unsent:
            return None
        self._backlog = self._backlog or _Backlog(self.metadata.grant.tenant)
        self.on_progress()
        self._channel.watch()
        return self._backlog

    def _stop(self) -> None:
        cancel, self.cancel, receiver, self._receiver = self.cancel, None, self._receiver, None
        self.is_open = self.is_working = False
        if receiver:
            receiver.close()
        if cancel:
            cancel()
