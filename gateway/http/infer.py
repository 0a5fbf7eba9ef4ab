"""KServe's `infer` route. It runs on callbacks, since a task would cost more than a small model does."""

import asyncio

from ...runtime.process import spawn
from ...schemas.wire.messages import Answer
from ..budget import BYTES_EACH
from ..core import Core
from ..exchange import Exchange, find_target
from . import codec, compression
from .bodies import read_body, response_to
from .codec import JSON_LENGTH_HEADER, TIMEOUT_HEADER
from .routes import Route
from .server.request import HttpRequest


class HttpInference(Exchange):
    __slots__ = ("_binary", "_http_request", "_route")

    def __init__(self, core: Core, route: Route, http_request: HttpRequest, tenant: str) -> None:
        target = find_target(core, route.name, route.version, "HTTP end point")
        Exchange.__init__(self, core, target, tenant, "http", http_request.head.headers)
        self._route, self._http_request = route, http_request

    def start(self) -> None:
        content, core = self._http_request.body, self._core
        if (
            content is None
            or "content-encoding" in self._http_request.head.headers
            or len(content) > core.settings.max_request_bytes
        ):
            spawn(self._read_and_submit(), is_vital=False)
            return
        try:
            core.budget.grow(self, BYTES_EACH + len(content))
            self._submit(content)
        except Exception as error:
            self._fail(error)

    async def _read_and_submit(self) -> None:
        try:
            self._submit(await read_body(self._core, self._http_request, self))
        except Exception as error:
            self._fail(error)

    def _submit(self, content: bytes) -> None:
        core, route, headers = self._core, self._route, self._http_request.head.headers
        json_length = headers.get(JSON_LENGTH_HEADER)
        if json_length == "0":
            request, self._binary = codec.decode_raw_request(content, core.config(route.name, route.version))
        else:
            request, self._binary = codec.decode_request(content, json_length, self.parse, core.settings.limits)
        if TIMEOUT_HEADER in headers:
            codec.apply_timeout(request, headers[TIMEOUT_HEADER])
        self.submit(request).answer.add_done_callback(self._finish)
        self._http_request.when_left(self.cancel)

    def _finish(self, outcome: asyncio.Future[Answer]) -> None:
        if error := outcome.exception():
            self._fail(error)
            return
        self.end()
        accepted = self._http_request.head.headers.get("accept-encoding")
        encoding = compression.choose_encoding(accepted) if accepted else None
        if encoding or self.classes or self.spans:
            spawn(self._finish_slowly(outcome.result(), encoding), is_vital=False)
            return
        answer = outcome.result()
        try:
            content, json_length = codec.encode_answer(self.model, self.call.request.id, answer, self._binary, ())
            head = codec.answer_head(answer, json_length)
            self.note_answer(answer)
        except Exception as error:
            self._http_request.respond(*response_to(self._core, self._http_request, error))
        else:
            self._http_request.respond_with(head, content)

    async def _finish_slowly(self, answer: Answer, encoding: str | None) -> None:
        try:
            answer = await self.apply_extensions(answer)
            request_id = self.call.request.id
            content, json_length = codec.encode_answer(self.model, request_id, answer, self._binary, self.spans)
            headers = codec.answer_headers(answer, json_length)
            if encoding:
                content = await compression.compress(content, encoding)
                headers.append(("content-encoding", encoding))
            self.note_answer(answer)
        except Exception as error:
            self._http_request.respond(*response_to(self._core, self._http_request, error))
        else:
            self._http_request.respond(200, headers, content)

    def _fail(self, error: BaseException) -> None:
        self._http_request.respond(*response_to(self._core, self._http_request, self.end_with(error)))
