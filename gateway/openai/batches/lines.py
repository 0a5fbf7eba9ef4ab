"""Reads a batch's input file: its lines from pieces of any size, and the request in each."""

import asyncio
import io
import re
from collections.abc import AsyncIterator, Callable, Iterator

import msgspec
import webencodings

from ....schemas.errors import Code, InferenceError, quoted

MOST_REQUESTS = 50_000
LONGEST_LINE = 16 << 20
LONGEST_CUSTOM_ID = 512
_LINE = re.compile(rb"([^\n]*)(\s*\n|\Z)")
_LONGEST_MESSAGE = 300
_BYTES_A_TURN = 32 << 10
_MODEL_CODES = {
    Code.NOT_FOUND: "model_not_found",
    Code.PERMISSION_DENIED: "permission_denied",
    Code.INVALID_ARGUMENT: "invalid_request",
}


class LineSplitter:
    """Finds the lines that are not blank, as UTF-8, with their numbers."""

    def __init__(self, longest: int) -> None:
        """A line of more than `longest` bytes is cut off after one more."""
        self._longest = longest
        # Bytes that are not UTF-8 must fail only their own line.
        self._decoder = webencodings.IncrementalDecoder(webencodings.UTF8, "surrogateescape")
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._line, self._number = bytearray(), 1

    def feed(self, piece: bytes) -> Iterator[tuple[int, bytes]]:
        """An empty piece ends the file. Raises UnicodeDecodeError for UTF-16 that is broken."""
        text = self._newlines.decode(self._decoder.decode(piece, not piece), not piece)
        for match in _LINE.finditer(text.encode(errors="surrogatepass")):
            self._line += match[1][: self._longest + 1 - len(self._line)]
            if match[2] or not piece:
                line = bytes(self._line)
                # Files that were joined have a byte-order mark where each began.
                if line := line if len(line) > self._longest else line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield self._number, line
                self._line, self._number = bytearray(), self._number + match[2].count(b"\n")


async def lines_in(chunks: AsyncIterator[bytes]) -> AsyncIterator[tuple[int, bytes]]:
    """A file's lines with their numbers. Other callers have their turn after every few."""
    splitter = LineSplitter(LONGEST_LINE)
    async for chunk in chunks:
        for start in range(0, len(chunk), _BYTES_A_TURN):
            for numbered in splitter.feed(chunk[start : start + _BYTES_A_TURN]):
                yield numbered
            await asyncio.sleep(0)
    for numbered in splitter.feed(b""):
        yield numbered


class PlannedLine(msgspec.Struct, array_like=True):
    """What is decided about a line before anything runs. One with a `code` goes straight to the error file."""

    number: int
    custom_id: str | None = None
    model: str = ""
    code: str = ""
    message: str = ""
    # The texts that it embeds, for its tenant's share of the model.
    rows: int = 1


class _Named(msgspec.Struct):
    custom_id: str


class _Request(msgspec.Struct):
    method: str
    url: str
    body: msgspec.Raw


class _Body(msgspec.Struct):
    model: str
    stream: bool | None = None
    input: msgspec.Raw = msgspec.Raw()


def body_in(line: bytes) -> bytes:
    """The body of a line that has passed its check, as it was written."""
    return bytes(msgspec.json.decode(line, type=_Request).body)


class LineChecker:
    """Checks a file's lines in order. The rest of a body is checked when it runs, and is not built here."""

    def __init__(self, endpoint: str, longest: int, require_model: Callable[[str], None]) -> None:
        self._endpoint, self._longest, self._require_model = endpoint, longest, require_model
        self._first_lines: dict[str, int] = {}

    def check(self, number: int, line: bytes) -> PlannedLine:
        planned = PlannedLine(number)
        try:
            refusal = self._refusal_of(planned, line)
        except msgspec.ValidationError as error:
            refusal = "invalid_request", str(error)
        except (msgspec.DecodeError, RecursionError) as error:
            refusal = "invalid_json_line", f"it is not one JSON object: {error}"
        except UnicodeDecodeError:
            refusal = "invalid_json_line", "it is not valid UTF-8; save the file as UTF-8"
        except InferenceError as error:
            if error.code not in _MODEL_CODES:
                raise
            refusal = _MODEL_CODES[error.code], error.message
        if refusal:
            planned.code, planned.message = refusal[0], f"line {number}: {refusal[1][:_LONGEST_MESSAGE]}"
        return planned

    def _refusal_of(self, planned: PlannedLine, line: bytes) -> tuple[str, str] | None:
        if len(line) > self._longest:
            return "line_too_long", f"it is over the limit of {self._longest} bytes"
        if not 0 < len(custom_id := msgspec.json.decode(line, type=_Named).custom_id) <= LONGEST_CUSTOM_ID:
            return "invalid_request", f"'custom_id' must have from 1 to {LONGEST_CUSTOM_ID} characters"
        planned.custom_id = custom_id
        if (first := self._first_lines.setdefault(custom_id, planned.number)) != planned.number:
            return "duplicate_custom_id", f"line {first} has the same 'custom_id'"
        request = msgspec.json.decode(line, type=_Request)
        if request.method != "POST":
            return "invalid_method", f"'method' must be 'POST', not {quoted(request.method)}"
        if request.url != self._endpoint:
            return "invalid_url", f"'url' must be the batch's endpoint '{self._endpoint}', not {quoted(request.url)}"
        try:
            body = msgspec.json.decode(request.body, type=_Body)
        except msgspec.ValidationError as error:
            return "invalid_request", f"'body': {error}"
        if body.stream:
            return "invalid_request", "'stream' cannot be true in a batch"
        self._require_model(body.model)
        planned.model = body.model
        if self._endpoint == "/v1/embeddings":
            # Counted by their quotes, since the list may be far too long to build.
            texts = bytes(body.input)
            planned.rows = max(1, (texts.count(b'"') - texts.replace(b"\\\\", b"").count(b'\\"')) // 2)
        return None
