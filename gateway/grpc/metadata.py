"""gRPC's part of a header block: what a call says of itself, and the status with which it ends."""

import base64
import functools
from dataclasses import dataclass, field
from typing import Any, cast
from urllib.parse import quote

from ...schemas.errors import Code, InferenceError, invalid, quoted
from ...schemas.wire.messages import Answer, Parameters
from ..grants import KEYLESS, Grant
from ..http.codec import served_headers
from .http2.headers import STATUS_200, encode_block

RESPONSE_HEADERS = STATUS_200 + b"\x0f\x10\x10application/grpc"  # 31 in the static table is content-type.
OK = encode_block([("grpc-status", "0")])
ACCEPTED_ENCODINGS = encode_block([("grpc-accept-encoding", "identity,deflate,gzip")])

_NUMBERS = {
    Code.CANCELLED: 1,
    Code.UNKNOWN: 2,
    Code.INVALID_ARGUMENT: 3,
    Code.DEADLINE_EXCEEDED: 4,
    Code.NOT_FOUND: 5,
    Code.ALREADY_EXISTS: 6,
    Code.PERMISSION_DENIED: 7,
    Code.RESOURCE_EXHAUSTED: 8,
    Code.ABORTED: 10,
    Code.UNIMPLEMENTED: 12,
    Code.INTERNAL: 13,
    Code.UNAVAILABLE: 14,
    Code.UNAUTHENTICATED: 16,
}
_UNIT_SECONDS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
# Clients drop a status whose trailers pass 8 KiB, and a byte of its message can take three there.
_MOST_STATUS_BYTES = 2048
_OF_THE_PROTOCOL = {b"te", b"content-type", b"content-length", b"grpc-timeout", b"grpc-encoding"}
_OF_THE_PROTOCOL |= {b"grpc-accept-encoding", b"grpc-previous-rpc-attempts", b"triton_grpc_error"}
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


@dataclass(slots=True)
class Metadata:
    """What a call's headers say. Calls with the same header block share one."""

    method: str
    most_message_bytes: int
    # The whole response, where the call is refused unread.
    refusal: bytes | None = None
    # In seconds.
    timeout: float | None = None
    encoding: str = "identity"
    grant: Grant = KEYLESS
    # `traceparent` and `tracestate`, where they are given.
    trace: dict[str, str] = field(default_factory=dict)
    has_triton_grpc_error: bool = False
    # The parameters that its headers give to each request, and about the memory that they take.
    forwarded: Parameters | None = None
    forwarded_bytes: int = 0


def custom_metadata(fields: dict[bytes, bytes]) -> list[tuple[str, bytes]]:
    """The fields that gRPC's libraries show to a server, with binary values decoded."""
    found: list[tuple[str, bytes]] = []
    for name, value in fields.items():
        if not name.startswith(b":") and name not in _OF_THE_PROTOCOL:
            try:
                found.append((name.decode(), base64.b64decode(value + b"==") if name.endswith(b"-bin") else value))
            except ValueError:
                raise invalid(f"the metadata {quoted(name.decode())} is not base64") from None
    return found


def seconds_in(timeout: bytes) -> float | None:
    """Parses a `grpc-timeout`; None if malformed. The protocol allows eight digits, and some clients write more."""
    digits, unit = timeout[:-1], _UNIT_SECONDS.get(timeout[-1:])
    return min(int(digits) * unit, 1e9) if unit and len(digits) < 20 and digits.isdigit() else None


def trailers_of(error: InferenceError) -> bytes:
    fields = served_headers(error.served, error.served.get("queue_us", 0))
    if error.retry_after:
        fields.append(("grpc-retry-pushback-ms", str(round(error.retry_after * 1000))))
    return _status(error.code, error.message[:_MOST_STATUS_BYTES]) + _encode(fields)


def trailers_of_answer(answer: Answer) -> bytes:
    # A batch's answers share `served`, and a pack's their time in the queue, so the block is kept there.
    served, key = cast(dict[Any, Any], answer.served), ("grpc", answer.queue_us)
    if (block := served.get(key)) is None:
        block = served[key] = OK + _encode(served_headers(served, answer.queue_us))
    return block


def refusal(error: InferenceError, http_status: int = 200) -> Metadata:
    headers = RESPONSE_HEADERS if http_status == 200 else encode_block([(":status", str(http_status))])
    return Metadata("", 0, headers + ACCEPTED_ENCODINGS + trailers_of(error))


def _encode(fields: list[tuple[str, str]]) -> bytes:
    return encode_block([(name, _printable(value)) for name, value in fields])


def _printable(text: str) -> str:
    return text if text.isascii() and text.isprintable() else quote(text, _UNESCAPED, errors="replace")


# Under overload most calls end with the same few.
@functools.lru_cache(maxsize=64)
def _status(code: Code, message: str) -> bytes:
    whole_characters = message.encode(errors="replace")[:_MOST_STATUS_BYTES].decode(errors="ignore")
    # A field's value may not begin or end with a space.
    text = quote(whole_characters.strip(" "), _UNESCAPED)
    return encode_block([("grpc-status", str(_NUMBERS[code])), ("grpc-message", text)])
