"""What a connection sends, within the peer's windows. Streams that have to wait are served round-robin."""

from collections import deque
from collections.abc import Callable, Iterable

from ....schemas.wire.tensor import Buffer
from .allowance import ORDINARY_COST, Allowance
from .frames import (
    DATA,
    DEFAULT_WINDOW,
    END_HEADERS,
    END_STREAM,
    HEAD,
    HEADERS,
    LARGEST,
    MOST_FRAME_BYTES,
    RST_STREAM,
    WORD,
    Reason,
    Violation,
    frame,
    header_frames,
)
from .headers import NO_TABLE

_QUANTUM_BYTES = 64 << 10
_OUTPUT_BYTES = 512 << 10
_pack_head = HEAD.pack


class Stream:
    """One HTTP/2 stream, whose events a subclass handles. The connection sets these fields as it opens."""

    __slots__ = ("id", "is_receiving", "receive_window", "send_window", "trailers", "unsent")
    id: int
    is_receiving: bool
    receive_window: int
    send_window: int
    # None until its headers have gone.
    unsent: deque[memoryview] | None
    # They follow what is unsent.
    trailers: bytes | None

    def on_open(self) -> None:
        pass

    def on_data(self, data: bytes, is_last: bool) -> None:
        pass

    def on_progress(self) -> None:
        """Called when some or all of the data that had to wait has been sent."""

    def on_close(self) -> None:
        """Called at a reset, at the loss of the connection, or when trailers that had to wait have been sent."""


class Sender:
    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called when there is something to `take` where there was nothing."""
        self.streams: dict[int, Stream] = {}
        self.initial_window, self.allowance = DEFAULT_WINDOW, Allowance()
        # While the transport is full, data stays with its stream.
        self.is_held = False
        self._window = DEFAULT_WINDOW
        self._wake = wake
        self._output: list[Buffer] = []
        # Those with data to send and a window of their own, in round-robin order.
        self._ready: dict[int, Stream] = {}
        self._block_start = NO_TABLE

    @property
    def has_more(self) -> bool:
        return bool(self._ready) and self._window > 0 and not self.is_held

    def take(self) -> bytes:
        # So that what is put meanwhile wakes nobody.
        self._output.append(b"")
        room = _OUTPUT_BYTES
        while self._ready and room > 0 and self.has_more:
            room -= self._send_quantum(self._ready.pop(next(iter(self._ready))))
        output, self._output = self._output, []
        return b"".join(output)

    def put(self, frames: bytes) -> None:
        if not self._output:
            self._wake()
        self._output.append(frames)

    def answer(self, stream: Stream, block: bytes, data: bytes, trailers: bytes) -> bool:
        """Sends a whole response to a request that has ended. False, with nothing sent, if it would have to wait."""
        size, stream_id = len(data), stream.id
        if size > stream.send_window or size > self._window or size + len(trailers) > MOST_FRAME_BYTES:
            return False
        if self.is_held or self._block_start:
            return False
        self._window -= size
        del self.streams[stream_id]
        if not self._output:
            self._wake()
        self._output += (
            _pack_head(len(block) << 8 | HEADERS, END_HEADERS, stream_id),
            block,
            _pack_head(size << 8 | DATA, 0, stream_id),
            data,
            _pack_head(len(trailers) << 8 | HEADERS, END_HEADERS | END_STREAM, stream_id),
            trailers,
        )
        return True

    def begin(self, stream: Stream, block: bytes) -> None:
        stream.unsent = deque()
        self._put_block(stream, block, 0)

    def send(self, stream: Stream, parts: Iterable[Buffer]) -> None:
        """Sends data, which is not copied until it goes. What cannot go now stays in `stream.unsent`."""
        assert stream.unsent is not None
        stream.unsent.extend([memoryview(part) for part in parts if len(part)])
        if not self._output:
            self._wake()
            self._output.append(b"")
        if not self._ready and not self.is_held:
            self._put_data(stream)
        self._note_if_ready(stream)

    def end(self, stream: Stream, trailers: bytes) -> bool:
        """Sends the trailers. False if they have to wait, and `on_close` will follow."""
        if stream.unsent:
            stream.trailers = trailers
            return False
        self._put_block(stream, trailers, END_STREAM)
        del self.streams[stream.id]
        if stream.is_receiving:
            self.refuse(stream.id, Reason.NO_ERROR)
        return True

    def refuse(self, stream_id: int, reason: Reason) -> None:
        """Sends a reset, and counts it: one that a peer provokes frees a stream just as one that it sends does."""
        # NO_ERROR follows an answer that came before the request's end, as one for a wrong key or a deadline does.
        self.allowance.spend(ORDINARY_COST if reason is Reason.NO_ERROR else 1)
        self.put(frame(RST_STREAM, 0, stream_id, WORD.pack(reason)))

    def reset(self, stream: Stream, reason: Reason) -> None:
        self.refuse(stream.id, reason)
        self.drop(stream)

    def drop(self, stream: Stream) -> None:
        del self.streams[stream.id]
        self._ready.pop(stream.id, None)
        stream.unsent = None
        stream.on_close()

    def widen_connection(self, size: int) -> None:
        self._window += size
        if not size:
            raise Violation("a window was widened by nothing")
        if self._window > LARGEST:
            raise Violation("the connection's window is too large", Reason.FLOW_CONTROL_ERROR)

    def widen(self, stream: Stream, size: int) -> None:
        stream.send_window += size
        if not size or stream.send_window > LARGEST:
            self.reset(stream, Reason.FLOW_CONTROL_ERROR if size else Reason.PROTOCOL_ERROR)
        elif stream.unsent:
            self._note_if_ready(stream)

    def set_initial_window(self, size: int) -> None:
        change, self.initial_window = size - self.initial_window, size
        for stream in self.streams.values() if change else ():
            stream.send_window += change
            if stream.send_window > LARGEST:
                raise Violation("a stream's window is too large", Reason.FLOW_CONTROL_ERROR)
            self._note_if_ready(stream)

    def _put_block(self, stream: Stream, block: bytes, flags: int) -> None:
        self.put(header_frames(stream.id, self._block_start + block, flags))
        self._block_start = b""

    def _note_if_ready(self, stream: Stream) -> None:
        if stream.unsent and stream.send_window > 0:
            self._ready[stream.id] = stream

    def _send_quantum(self, stream: Stream) -> int:
        sent = self._put_data(stream)
        self._note_if_ready(stream)
        if not stream.unsent and stream.trailers is not None:
            self.end(stream, stream.trailers)
            stream.on_close()
        elif sent:
            stream.on_progress()
        return sent

    def _put_data(self, stream: Stream) -> int:
        unsent, sent = stream.unsent, 0
        room = min(_QUANTUM_BYTES, self._window, stream.send_window)
        while unsent and sent < room:
            part, most = unsent.popleft(), min(MOST_FRAME_BYTES, room - sent)
            if len(part) > most:
                unsent.appendleft(part[most:])
                part = part[:most]
            self._output += (_pack_head(len(part) << 8 | DATA, 0, stream.id), part)
            sent += len(part)
        self._window -= sent
        stream.send_window -= sent
        return sent
