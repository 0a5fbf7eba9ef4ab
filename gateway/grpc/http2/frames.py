"""The wire's vocabulary. Kinds and flags are plain numbers, since they are compared for every frame."""

import struct
from enum import IntEnum

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20

# Every peer takes frames of this size. We send and take none larger, which bounds what half a frame can hold.
MOST_FRAME_BYTES = 16_384
DEFAULT_WINDOW = 65_535
# The largest window, and the largest stream id.
LARGEST = (1 << 31) - 1

# The payload's size and the frame's kind in one word, then the flags and the stream.
HEAD = struct.Struct(">IBI")
WORD = struct.Struct(">I")
SETTING = struct.Struct(">HI")


class Setting(IntEnum):
    ENABLE_PUSH = 2
    MAX_CONCURRENT_STREAMS = 3
    INITIAL_WINDOW_SIZE = 4
    MAX_FRAME_SIZE = 5
    MAX_HEADER_LIST_SIZE = 6


class Reason(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class Violation(Exception):
    """The peer broke the protocol in a way that ends the connection."""

    def __init__(self, message: str, reason: Reason = Reason.PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.reason = reason


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def header_frames(stream_id: int, block: bytes, flags: int) -> bytes:
    if len(block) <= MOST_FRAME_BYTES:
        return frame(HEADERS, flags | END_HEADERS, stream_id, block)
    first, *middle, last = (block[at : at + MOST_FRAME_BYTES] for at in range(0, len(block), MOST_FRAME_BYTES))
    continued = b"".join(frame(CONTINUATION, 0, stream_id, part) for part in middle)
    return frame(HEADERS, flags, stream_id, first) + continued + frame(CONTINUATION, END_HEADERS, stream_id, last)


def unpadded(payload: bytes) -> bytes:
    if not payload or payload[0] >= len(payload):
        raise Violation("a frame has more padding than payload")
    return payload[1 : len(payload) - payload[0]]


def require_size(payload: bytes, size: int) -> None:
    if len(payload) != size:
        raise Violation(f"a frame has {len(payload)} bytes where its kind has {size}", Reason.FRAME_SIZE_ERROR)


def initial_window_in(settings: bytes, window: int) -> int:
    """Checks the peer's settings, and returns its initial window, the only one that matters to this server."""
    require_size(settings, len(settings) - len(settings) % SETTING.size)
    for setting, value in SETTING.iter_unpack(settings):
        if setting == Setting.INITIAL_WINDOW_SIZE:
            if (window := value) > LARGEST:
                raise Violation("the initial window is too large", Reason.FLOW_CONTROL_ERROR)
        elif (setting == Setting.ENABLE_PUSH and value > 1) or (
            setting == Setting.MAX_FRAME_SIZE and not MOST_FRAME_BYTES <= value < 1 << 24
        ):
            raise Violation(f"{Setting(setting).name} cannot be {value}")
    return window
