"""What a connection receives. It keeps these rules:

- Nothing that the peer sends is held here beyond one frame and one header block.
- The connection's window is always open, so a stream that is not read holds no other back. Each stream's owner
  opens that stream's.
- Frames for a stream that has closed are ignored, since the peer may have sent them before it knew.
- Frames that make work and ask for none draw on an allowance, as does every reset that we send. A peer that spends
  it loses the connection.
"""

from collections.abc import Callable
from typing import Generic

from . import frames
from .allowance import ORDINARY_COST
from .frames import (
    ACK,
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    HAS_PRIORITY,
    HEADERS,
    LARGEST,
    MOST_FRAME_BYTES,
    PADDED,
    PREFACE,
    WINDOW_UPDATE,
    WORD,
    Reason,
    Setting,
    Violation,
    frame,
    require_size,
    unpadded,
)
from .headers import Head, HeaderReader
from .sender import Sender, Stream

MOST_STREAMS = 4096
STREAM_WINDOW = 1 << 20
# New settings may touch every stream.
_COST_OF_SETTINGS = 20
_unpack_head, _unpack_word = frames.HEAD.unpack_from, WORD.unpack_from


class Connection(Generic[Head]):
    def __init__(
        self,
        sender: Sender,
        interpret: Callable[[dict[bytes, bytes] | None], Head],
        new_stream: Callable[[Head], Stream],
        most_header_bytes: int,
    ) -> None:
        self._sender, self._streams, self._new_stream = sender, sender.streams, new_stream
        self._headers = HeaderReader(interpret, most_header_bytes)
        # A list that is only somewhat over is read, so that it fails alone.
        self._most_block_bytes = 2 * most_header_bytes + MOST_FRAME_BYTES
        self._rest = b""
        # Since when the peer has owed the rest of its greeting, of a frame or of a header block.
        self.midway_since: float | None = 0.0
        self._has_preface = False
        # The one kind of frame that may come next, if there is such.
        self._expected: int | None = frames.SETTINGS
        # Of a header block that is being continued.
        self._block, self._block_flags, self._block_stream = bytearray(), 0, 0
        self._last_id = self._last_id_before_read = self._unacknowledged = 0
        self._allowance = sender.allowance
        ours = {
            Setting.MAX_CONCURRENT_STREAMS: MOST_STREAMS,
            Setting.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
            Setting.MAX_HEADER_LIST_SIZE: min(most_header_bytes, LARGEST),
        }
        sender.put(frame(frames.SETTINGS, 0, 0, b"".join(frames.SETTING.pack(*pair) for pair in ours.items())))
        sender.put(frame(WINDOW_UPDATE, 0, 0, WORD.pack(LARGEST - frames.DEFAULT_WINDOW)))

    def receive(self, data: bytes, now: float) -> None:
        """Handles bytes from the peer. After a Violation, only `close` may be called."""
        if self._rest:
            data = self._rest + data
        self._last_id_before_read = self._last_id
        at, end, streams, allowance = 0, len(data), self._streams, self._allowance
        allowance.refill(now)
        if not self._has_preface:
            if not PREFACE.startswith(data[: len(PREFACE)]):
                raise Violation("this port speaks gRPC, over HTTP/2")
            if end < len(PREFACE):
                self._rest = data
                return
            at, self._has_preface = len(PREFACE), True
        while end - at >= 9:
            word, flags, stream_id = _unpack_head(data, at)
            size, kind, start = word >> 8, word & 0xFF, at + 9
            if size > MOST_FRAME_BYTES:
                raise Violation(f"a frame has {size} bytes", Reason.FRAME_SIZE_ERROR)
            if start + size > end:
                break
            at = start + size
            # An ordinary call's three frames come first.
            if self._expected is not None:
                self._on_expected(kind, flags, stream_id & LARGEST, data[start:at])
            elif kind == DATA:
                self._on_data(flags, stream_id & LARGEST, data[start:at])
            elif kind == HEADERS and flags == END_HEADERS:
                self._on_block(flags, stream_id & LARGEST, data[start:at])
            elif kind == WINDOW_UPDATE and size == 4 and (stream := streams.get(stream_id)):
                self._sender.widen(stream, _unpack_word(data, start)[0] & LARGEST)
            else:
                self._on_other(kind, flags, stream_id & LARGEST, data[start:at])
            if allowance.left < 0:
                raise Violation("too many resets, pings, settings or empty frames", Reason.ENHANCE_YOUR_CALM)
        self._rest = data[at:]
        if at == end and self._expected is None:
            self.midway_since = None
        elif self.midway_since is None or (at and self._expected is None) or self._last_id != self._last_id_before_read:
            self.midway_since = now
        if self._unacknowledged > LARGEST // 4:
            self._sender.put(frame(WINDOW_UPDATE, 0, 0, WORD.pack(self._unacknowledged)))
            self._unacknowledged = 0

    def allow(self, stream: Stream, size: int) -> None:
        """Lets the peer send at least `size` more bytes. Some more are allowed, so that updates are few."""
        if stream.is_receiving and stream.receive_window < min(size, LARGEST // 2):
            window = min(size + STREAM_WINDOW // 2, LARGEST)
            self._sender.put(frame(WINDOW_UPDATE, 0, stream.id, WORD.pack(window - stream.receive_window)))
            stream.receive_window = window

    def ping(self) -> None:
        self._sender.put(frame(frames.PING, 0, 0, bytes(8)))

    def forget_heads(self) -> None:
        """Has each header block interpreted afresh."""
        self._headers.known.clear()

    def ask_to_leave(self) -> None:
        """Sends GOAWAY. Streams that are on their way are still taken."""
        self._sender.put(frame(frames.GOAWAY, 0, 0, WORD.pack(LARGEST) + WORD.pack(Reason.NO_ERROR)))

    def close(self, reason: Reason, cause: str) -> None:
        self._sender.put(frame(frames.GOAWAY, 0, 0, WORD.pack(self._last_id) + WORD.pack(reason) + cause.encode()))
        for stream in list(self._streams.values()):
            self._sender.drop(stream)

    def _on_data(self, flags: int, stream_id: int, data: bytes) -> None:
        self._unacknowledged += (size := len(data))
        if flags & PADDED:
            data = unpadded(data)
        if not data and not flags & END_STREAM:
            self._allowance.spend(1)
        stream = self._streams.get(stream_id)
        if stream is None:
            self._require_opened(stream_id)
        elif not stream.is_receiving or size > stream.receive_window:
            self._sender.reset(stream, Reason.FLOW_CONTROL_ERROR if stream.is_receiving else Reason.STREAM_CLOSED)
        elif flags & END_STREAM:
            stream.is_receiving = False
            stream.on_data(data, True)
        else:
            stream.receive_window -= size
            stream.on_data(data, False)

    def _on_block(self, flags: int, stream_id: int, block: bytes) -> None:
        head = self._headers.known.get(block) or self._headers.read(block)
        if not stream_id & 1:
            raise Violation("a client's streams have odd ids")
        if stream_id <= self._last_id:
            self._on_trailers(stream_id, head is None and bool(flags & END_STREAM))
            return
        self._last_id = stream_id
        if head is None or len(self._streams) >= MOST_STREAMS:
            self._sender.refuse(stream_id, Reason.PROTOCOL_ERROR if head is None else Reason.REFUSED_STREAM)
            return
        stream = self._streams[stream_id] = self._new_stream(head)
        stream.id, stream.is_receiving = stream_id, not flags & END_STREAM
        stream.receive_window, stream.send_window = STREAM_WINDOW, self._sender.initial_window
        stream.unsent = stream.trailers = None
        stream.on_open()
        if flags & END_STREAM and stream_id in self._streams:
            stream.on_data(b"", True)

    def _on_trailers(self, stream_id: int, are_valid: bool) -> None:
        self._allowance.spend(1)
        stream = self._streams.get(stream_id)
        if stream and stream.is_receiving and are_valid:
            stream.is_receiving = False
            stream.on_data(b"", True)
        elif stream:
            self._sender.reset(stream, Reason.PROTOCOL_ERROR if stream.is_receiving else Reason.STREAM_CLOSED)
        elif not are_valid:
            raise Violation("a new stream's id must be above all earlier ones")

    def _on_expected(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if kind != self._expected or stream_id != self._block_stream:
            raise Violation("a header block was interrupted" if self._block_stream else "SETTINGS must come first")
        if kind == CONTINUATION:
            self._allowance.spend(1)
            self._add_to_block(flags, payload)
        else:
            self._expected = None
            self._on_other(kind, flags, stream_id, payload)

    def _add_to_block(self, flags: int, part: bytes) -> None:
        self._block += part
        if len(self._block) > self._most_block_bytes:
            raise Violation("the metadata is far over the limit of --max-header-bytes", Reason.ENHANCE_YOUR_CALM)
        if flags & END_HEADERS:
            block, stream_id = bytes(self._block), self._block_stream
            self._block, self._block_stream, self._expected = bytearray(), 0, None
            self._on_block(self._block_flags, stream_id, block)

    def _on_other(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if kind in (frames.PUSH_PROMISE, CONTINUATION):
            raise Violation("a PUSH_PROMISE or a CONTINUATION came unasked")
        if kind <= frames.GOAWAY and (kind >= frames.SETTINGS) != (stream_id == 0):
            raise Violation("a frame for the connection names a stream, or one for a stream names none")
        match kind:
            case frames.HEADERS:
                part = unpadded(payload) if flags & PADDED else payload
                if flags & HAS_PRIORITY:
                    require_size(part[:5], 5)
                self._block_flags, self._block_stream, self._expected = flags, stream_id, CONTINUATION
                self._add_to_block(flags, part[5:] if flags & HAS_PRIORITY else part)
            case frames.WINDOW_UPDATE:
                require_size(payload, 4)
                size = _unpack_word(payload)[0] & LARGEST
                if not stream_id:
                    self._sender.widen_connection(size)
                elif stream := self._require_opened(stream_id):
                    self._sender.widen(stream, size)
            case frames.RST_STREAM:
                require_size(payload, 4)
                if stream := self._require_opened(stream_id):
                    # A caller who waited before giving up is no burden, however often that happens under overload.
                    self._allowance.spend(1 if stream_id > self._last_id_before_read else ORDINARY_COST)
                    self._sender.drop(stream)
            case frames.SETTINGS if flags & ACK:
                require_size(payload, 0)
            case frames.SETTINGS:
                self._allowance.spend(_COST_OF_SETTINGS)
                self._sender.set_initial_window(frames.initial_window_in(payload, self._sender.initial_window))
                self._sender.put(frame(kind, ACK, 0))
            case frames.PING:
                require_size(payload, 8)
                if not flags & ACK:
                    # Some clients ping once in each round trip, to size their windows.
                    self._allowance.spend(ORDINARY_COST if self._last_id_before_read else 1)
                    self._sender.put(frame(kind, ACK, 0, payload))
            case frames.PRIORITY:
                require_size(payload, 5)
                self._allowance.spend(1)
            case frames.GOAWAY:
                require_size(payload[:8], 8)
            case _:
                self._allowance.spend(1)

    def _require_opened(self, stream_id: int) -> Stream | None:
        """Looks up a stream that the peer must have opened. None if it has closed since."""
        if stream_id > self._last_id or not stream_id & 1:
            raise Violation(f"stream {stream_id} was never opened")
        return self._streams.get(stream_id)
