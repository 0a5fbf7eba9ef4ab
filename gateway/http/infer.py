"""KServe's `infer` route. It runs on callbacks, since a task would cost more than a small model does."""

import asyncio
from typing import Any

from msgspec import Struct

from ...runtime.process import spawn
from ...runtime.queue.tickets import INLINE_LIMIT, total_bytes
from ...schemas.errors import InferenceError
from ...schemas.wire.messages import Answer, Parameters
from ...schemas.wire.requests import RequestBody, decode_json
from ..budget import BYTES_EACH
from ..core import Core
from ..describing import wait_until_described
from ..exchange import Exchange, find_target
from ..grants import Grant
from . import codec, compression
from .bodies import cut_short, forwarded_headers, read_body, response_to
from .codec import JSON_LENGTH_HEADER, TIMEOUT_HEADER
from .large_json import LARGE_TENSOR_BYTES, LARGE_TEXT_BYTES, detached, run_apart
from .routes import Route
from .server.heads import Head
from .server.request import CutShort, HttpRequest


class InferHead(Struct, frozen=True):
    """What the head of an inference request says. Most callers send the same one again and again."""

    model: str
    version: int | None
    grant: Grant
    is_compressed: bool
    json_length: str | None
    timeout: str | None
    # For the answer.
    encoding: str | None
    forwarded: Parameters

    @classmethod
    def of(cls, core: Core, route: Route, head: Head, grant: Grant) -> "InferHead":
        headers = head.headers
        encoding = compression.choose_encoding(accepted) if (accepted := headers.get("accept-encoding")) else None
        given = ("content-encoding" in headers, headers.get(JSON_LENGTH_HEADER), headers.get(TIMEOUT_HEADER))
        return cls(route.name, route.version, grant, *given, encoding, forwarded_headers(core, head))


class HttpInference(Exchange):
    __slots__ = ("_binary", "_head", "_http_request")

    def __init__(self, core: Core, head: InferHead, http_request: HttpRequest) -> None:
        target = find_target(core, head.grant, head.model, head.version, "HTTP end point")
        Exchange.__init__(self, core, target, head.grant, "http", http_request.head.headers)
        self._head, self._http_request, content = head, http_request, http_request.body
        is_unreadable = head.is_compressed or (head.json_length == "0" and not target.signature)
        if content is None or is_unreadable or len(content) > core.settings.max_request_bytes:
            if is_unreadable or not self._receive_in_place():
                spawn(self._read_and_submit(), is_vital=False)
            return
        try:
            core.budget.grow(self, BYTES_EACH + len(content))
            self._submit(content)
        except Exception as error:
            self._fail(error)

    def _receive_in_place(self) -> bool:
        """Has large binary tensors received into the shared file of their ticket, where one is at hand."""
        core, head = self._core, self._http_request.head
        length, json_length = head.length or 0, codec.json_length_in(head.headers)
        if json_length is None or not json_length + INLINE_LIMIT < length <= core.settings.max_request_bytes:
            return False
        if (room := core.producer.tickets.lend(json_length, length - json_length)) is None:
            return False

        def submit(body: asyncio.Future[Any]) -> None:
            try:
                self._submit(body.result())
            except Exception as error:
                self._fail(cut_short() if isinstance(error, CutShort) else error)
            finally:
                core.producer.tickets.give_back(room)

        try:
            core.budget.grow(self, BYTES_EACH)
        except InferenceError as error:
            core.producer.tickets.give_back(room)
            self._fail(error)
        else:
            self._http_request.read_into(room, lambda piece: core.budget.grow(self, len(piece))).add_done_callback(
                submit
            )
        return True

    async def _read_and_submit(self) -> None:
        try:
            content, body = await read_body(self._core, self._http_request, self), None
            if self._head.json_length == "0":
                await wait_until_described(self._core, self._head.model, self._head.version, trusts_file=True)
            text, _ = codec.split_body(content, self._head.json_length)
            if len(text) > LARGE_TEXT_BYTES:
                arguments = bytes(text), self.target.config, self._core.settings.limits
                body = await run_apart(codec.decode_to_bytes, *arguments, is_background=self.is_background)
            self._submit(content, body)
        except Exception as error:
            self._fail(error)

    def _submit(self, content: bytes, body: RequestBody | None = None) -> None:
        """`body` is the content's JSON, if that has been decoded already."""
        head = self._head
        if (json_length := head.json_length) == "0":
            request, self._binary = codec.decode_raw_request(content, self._core.config(head.model, head.version))
        else:
            text, attached = (content, None) if json_length is None else codec.split_body(content, json_length)
            body = body or decode_json(text, RequestBody, self._core.settings.limits)
            request = self.parse(body, attached)
            self._binary = codec.take_binary_outputs(body, request)
        if head.forwarded:
            request.parameters |= head.forwarded
        if head.timeout is not None:
            codec.apply_timeout(request, head.timeout)
        if not self.submit(request, False, self._finish).has_ended:
            self._http_request.when_left(self.cancel)

    def _finish(self, answer: Answer | InferenceError) -> None:
        if isinstance(answer, InferenceError):
            self._fail(answer)
            return
        self.end()
        if self._head.encoding or self.classes or self.spans or self._is_large(answer):
            spawn(self._finish_slowly(answer, self._head.encoding), is_vital=False)
            return
        try:
            content, json_length = codec.encode_answer(self.model, self.call.request.id, answer, self._binary, ())
            head = codec.answer_head(answer, json_length)
        except Exception as error:
            self._http_request.respond(*response_to(self._core, self._http_request, error))
        else:
            self.note_answer(answer)
            self._http_request.respond_with(head, content)

    def _is_large(self, answer: Answer) -> bool:
        outputs = answer.outputs
        return total_bytes(outputs) > LARGE_TENSOR_BYTES and self._binary.listed_bytes(outputs) > LARGE_TENSOR_BYTES

    async def _finish_slowly(self, answer: Answer, encoding: str | None) -> None:
        try:
            answer = await self.apply_extensions(answer)
            whose, how = (self.model, self.call.request.id), (self._binary, set(self.spans))
            if self._is_large(answer):
                call = codec.encode_answer, *whose, detached(answer), *how
                content, json_length = await run_apart(*call, is_background=self.is_background)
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
