"""The heads of requests and responses, to and from bytes."""

import contextlib
import functools
import time
from dataclasses import dataclass
from email.utils import formatdate
from http import HTTPStatus
from urllib.parse import quote, unquote

import httptools

Headers = list[tuple[str, str]]
# Each API key has a head of its own.
REMEMBERED_HEADS, REMEMBERED_BYTES = 2048, 2048
_MOST_FRAMING_BYTES = 64 << 10
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}
_VISIBLE = bytes(range(0x20, 0x7F)).decode()
# Stands for the real head, since llhttp would stop at one that offers an upgrade.
_CHUNKED = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"


class BadRequest(Exception):
    """The request is not valid HTTP, so the connection cannot go on."""


@dataclass(frozen=True, slots=True, eq=False)
class Head:
    """A parsed request line and headers. Requests with the same bytes may share one."""

    method: str
    # With its escapes undone.
    path: str
    query: str
    # By lower-case name.
    headers: dict[str, str]
    # None for a body in chunks.
    length: int | None
    is_http_1_0: bool
    keeps_alive: bool
    expects_continue: bool
    data: bytes

    def headers_as_sent(self) -> list[tuple[str, bytes]]:
        """The headers in order, with the case of their names and any spaces after their values."""
        # llhttp has checked each line.
        lines = [line.partition(b":") for line in self.data.split(b"\r\n")[1:-2]]
        return [(name.decode(), value.lstrip(b" \t")) for name, _, value in lines]


class _Fields:
    def __init__(self) -> None:
        self.url, self.is_whole = b"", False
        self.headers: dict[str, list[str]] = {}

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.setdefault(name.decode().lower(), []).append(value.strip(b" \t").decode("latin-1"))

    def on_headers_complete(self) -> None:
        self.is_whole = True


def _parse(data: bytes) -> Head:
    parser = httptools.HttpRequestParser(fields := _Fields())
    try:
        # An upgrade is an offer, which a server may pass over.
        with contextlib.suppress(httptools.HttpParserUpgrade):
            parser.feed_data(data)
        url = httptools.parse_url(fields.url)
    except httptools.HttpParserError as error:
        raise BadRequest(f"this is not an HTTP/1.1 request: {str(error)[:100]}") from None
    version = parser.get_http_version()
    if not fields.is_whole or version not in ("1.0", "1.1"):
        raise BadRequest("this is not an HTTP/1.1 request")
    headers = {name: ", ".join(values) for name, values in fields.headers.items()}
    coding = headers.get("transfer-encoding")
    if coding is not None and (coding.lower() != "chunked" or version == "1.0"):
        raise BadRequest("the only Transfer-Encoding is chunked, in HTTP/1.1; compress with Content-Encoding")
    wishes = headers.get("connection", "").lower()
    return Head(
        parser.get_method().decode(),
        unquote(url.path or b"/"),
        (url.query or b"").decode("latin-1"),
        headers,
        # llhttp has checked that it is a number of 64 bits, which may still have thousands of zeros in front.
        None if coding else int(headers.get("content-length", "").lstrip("0") or 0),
        version == "1.0",
        "keep-alive" in wishes if version == "1.0" else "close" not in wishes,
        version == "1.1" and headers.get("expect", "").lower() == "100-continue",
        data,
    )


# Most callers send the same head again and again.
_parse_again = functools.lru_cache(maxsize=REMEMBERED_HEADS)(_parse)


def parse_head(data: bytes) -> Head:
    """Parses a request's line and headers. `data` ends with the blank line."""
    return _parse_again(data) if len(data) <= REMEMBERED_BYTES else _parse(data)


class Dechunker:
    """Takes the framing off a body in chunks."""

    def __init__(self) -> None:
        self.is_whole = False
        # llhttp does not say where a body ended, so a request that follows it at once cannot be found.
        self.has_overrun = False
        self._pieces: list[bytes] = []
        # Since the body last grew. They count towards no other limit, and would earn the caller time for ever.
        self._framing_bytes = 0
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(_CHUNKED)

    def feed(self, data: bytes) -> bytes:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if not self.is_whole:
                raise BadRequest(f"the body's chunks are broken: {error}") from None
            self.has_overrun = True
        pieces, self._pieces = self._pieces, []
        self._framing_bytes = 0 if pieces or self.is_whole else self._framing_bytes + len(data)
        if self._framing_bytes > _MOST_FRAMING_BYTES:
            raise BadRequest(f"the body's chunk extensions or trailers are over {_MOST_FRAMING_BYTES} bytes")
        return b"".join(pieces)

    def on_message_begin(self) -> None:
        self.has_overrun = self.is_whole

    def on_body(self, piece: bytes) -> None:
        if not self.is_whole:
            self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self.is_whole = True


@functools.lru_cache(maxsize=1)
def _date_line_at(second: float) -> bytes:
    return f"date: {formatdate(second, usegmt=True)}\r\n".encode()


def date_line() -> bytes:
    """The Date header that RFC 9110 asks of every final response. It is rendered at most once a second."""
    return _date_line_at(time.time() // 1)


def render_head(status: int, headers: Headers) -> bytes:
    """Renders the status and headers, without the date and the body's framing, so that the result can be reused.

    Values may hold a model's name, so what could end a line is escaped.
    """
    lines = [
        f"{name}: {value if value.isascii() and value.isprintable() else quote(value, _VISIBLE, errors='replace')}\r\n"
        for name, value in headers
    ]
    return ((_STATUS_LINES.get(status) or f"HTTP/1.1 {status} \r\n") + "".join(lines)).encode()
