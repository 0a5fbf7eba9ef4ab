"""KServe's `infer` route. It runs on callbacks, since a task would cost more than a small model does."""

from ...runtime.process import spawn
from ...runtime.queue.tickets import total_bytes
from ...schemas.errors import InferenceError
from ...schemas.wire.messages import Answer
from ...schemas.wire.requests import RequestBody, decode_json
from ..budget import BYTES_EACH
from ..core import Core
from ..exchange import Exchange, find_target
from . import codec, compression
from .bodies import read_body, response_to
from .codec import JSON_LENGTH_HEADER, TIMEOUT_HEADER
from .large_json import LARGE_TENSOR_BYTES, LARGE_TEXT_BYTES, detached, run_apart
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
            content, body = await read_body(self._core, self._http_request, self), None
            text, _ = codec.split_body(content, self._http_request.head.headers.get(JSON_LENGTH_HEADER))
            if len(text) > LARGE_TEXT_BYTES:
                body = await run_apart(codec.decode_to_bytes, bytes(text), self._core.settings.limits)
            self._submit(content, body)
        except Exception as error:
            self._fail(error)

    def _submit(self, content: bytes, body: RequestBody | None = None) -> None:
        """`body` is the content's JSON, if that has been decoded already."""
        core, route, headers = self._core, self._route, self._http_request.head.headers
        if (json_length := headers.get(JSON_LENGTH_HEADER)) == "0":
            request, self._binary = codec.decode_raw_request(content, core.config(route.name, route.version))
        else:
            text, attached = (content, None) if json_length is None else codec.split_body(content, json_length)
            body = body or decode_json(text, RequestBody, core.settings.limits)
            request = self.parse(body, attached)
            self._binary = codec.take_binary_outputs(body, request)
        if TIMEOUT_HEADER in headers:
            codec.apply_timeout(request, headers[TIMEOUT_HEADER])
        if not self.submit(request, on_end=self._finish).has_ended:
            self._http_request.when_left(self.cancel)

    def _finish(self, answer: Answer | InferenceError) -> None:
        if isinstance(answer, InferenceError):
            self._fail(answer)
            return
        self.end()
        accepted = self._http_request.head.headers.get("accept-encoding")
        encoding = compression.choose_encoding(accepted) if accepted else None
        if encoding or self.classes or self.spans or self._is_large(answer):
            spawn(self._finish_slowly(answer, encoding), is_vital=False)
            return
        try:
            content, json_length = codec.encode_answer(self.model, self.call.request.id, answer, self._binary, ())
            head = codec.answer_head(answer, json_length)
            self.note_answer(answer)
        except Exception as error:
            self._http_request.respond(*response_to(self._core, self._http_request, error))
        else:
            self._http_request.respond_with(head, content)

    def _is_large(self, answer: Answer) -> bool:
        outputs = answer.outputs
        return total_bytes(outputs) > LARGE_TENSOR_BYTES and self._binary.listed_bytes(outputs) > LARGE_TENSOR_BYTES

    async def _finish_slowly(self, answer: Answer, encoding: str | None) -> None:
        try:
            answer = await self.apply_extensions(answer)
            whose, how = (self.model, self.call.request.id), (self._binary, set(self.spans))
            if self._is_large(answer):
                content, json_length = await run_apart(codec.encode_answer, *whose, detached(answer), *how)
            else:
                content, json_length = codec.encode_answer(*whose, answer, *how)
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
