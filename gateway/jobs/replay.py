"""A stored request, as the routes see a live one."""

import asyncio
import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import orjson

from ...runtime.process import spawn
from ...schemas.jobs import JobRequest, JobState, JobStatus
from ...schemas.wire.tensor import Buffer
from ..http.codec import failure
from ..http.server.heads import Head, Headers
from ..http.server.request import CutShort, HttpRequest

NOT_STREAMED = "a job has one result, so it cannot be streamed"
# The routes do more of their work apart for a body that they have to read.
_PIECE_BYTES = 256 << 10
_LONGEST_ERROR = 2000
_NO_CONNECTION: Any = SimpleNamespace(socket=None)


class Replay(HttpRequest):
    """Its `outcome` is the end that the route's response makes of the job."""

    __slots__ = ("_content", "outcome")

    def __init__(self, request: JobRequest, content: bytes) -> None:
        headers = dict[str, str]()
        for name, value in request.headers:
            key, value = name.lower(), value.strip(" \t")
            headers[key] = f"{headers[key]}, {value}" if key in headers else value
        data = "".join(["\r\n", *[f"{name}: {value}\r\n" for name, value in request.headers], "\r\n"]).encode("latin-1")
        head = Head("POST", request.path, "", headers, len(content), False, True, False, data)
        super().__init__(_NO_CONNECTION, head, content if len(content) <= _PIECE_BYTES else None)
        self._content = content
        self.outcome: asyncio.Future[JobState] = asyncio.get_running_loop().create_future()

    def leave(self) -> None:
        """Cancels the request, as a caller does by leaving."""
        if not self.has_left:
            self.has_left = True
            if self.on_departure:
                self.on_departure()

    def read(self, allow: Callable[[bytes], None]) -> asyncio.Future[bytes]:
        async def feed() -> bytes:
            for start in range(0, len(self._content), _PIECE_BYTES):
                allow(self._content[start : start + _PIECE_BYTES])
                await asyncio.sleep(0)
            if self.has_left:
                raise CutShort
            return self._content

        return spawn(feed(), is_vital=False)

    def read_into(self, room: memoryview, allow: Callable[[Buffer], None]) -> asyncio.Future[Any]:
        return self.read(allow)

    def respond_with(self, head: bytes, content: bytes) -> None:
        self.on_departure = None
        if self.outcome.done():
            return
        first, *lines, _ = head.decode().split("\r\n")
        code, headers = int(first[9:12]), [(name, value) for name, _, value in (line.partition(": ") for line in lines)]
        status, error = (JobStatus.SUCCEEDED, "") if code == 200 else (JobStatus.FAILED, _message_in(content))
        self.outcome.set_result(JobState(status, error=error, code=code, headers=headers, body=bytes(content)))

    def begin_stream(self, status: int, headers: Headers) -> None:
        self.is_streaming = True
        self.leave()
        self.respond(*failure(400, NOT_STREAMED))

    def end_stream(self, *, is_whole: bool = True) -> None:
        self.respond(*failure(400, NOT_STREAMED))


def _message_in(content: bytes) -> str:
    """The message of an error as KServe, OpenAI or Cohere writes it."""
    error = (body := orjson.loads(content)).get("error", body)
    return (error if type(error) is str else error["message"])[:_LONGEST_ERROR]


def model_seconds(outcome: JobState, rows: int) -> float:
    """A job's part of the time that its batch took, or 0 where its response does not say."""
    headers = dict(outcome.headers)
    with contextlib.suppress(KeyError, ZeroDivisionError):
        _queue, *stages = headers["server-timing"].split(", ")
        return (
            sum([float(stage.partition("=")[2]) for stage in stages])
            / 1000
            * rows
            / int(headers["inferfleet-batch-size"])
        )
    return 0.0
