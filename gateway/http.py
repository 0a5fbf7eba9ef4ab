"""KServe v2 over HTTP, as an RSGI application."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from ..client.call import Chunk
from ..schemas.errors import Code, InferenceError, quoted
from ..schemas.messages import Answer, Request, dump_json, parse_request
from . import compression, generate, http_codec, http_control
from .budget import BYTES_EACH, Claim
from .compression import BodyTooLarge
from .control import Control
from .core import Core
from .departures import Departures
from .exchange import Exchange, decoupled_refusal
from .http_codec import JSON_LENGTH_HEADER, JSON_TYPE, TIMEOUT_HEADER, BinaryOutputs, Response, failure
from .routes import Route, find_route
from .sockets import Pacer

_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.ALREADY_EXISTS: 400,
    Code.NOT_FOUND: 404,
    Code.ABORTED: 409,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.RESOURCE_EXHAUSTED: 503,
    Code.DEADLINE_EXCEEDED: 504,
}
_READ_AT_ONCE_BYTES = 1 << 20
# The last asks nginx not to hold events back.
_EVENT_HEADERS = [
    ("content-type", "text/event-stream; charset=utf-8"),
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),
]


def _error_response(error: InferenceError) -> Response:
    headers = http_codec.served_headers(error.served, error.served.get("queue_us", 0))
    if (status := _STATUSES.get(error.code, 500)) == 503:
        headers.append(("retry-after", str(max(1, round(error.retry_after)))))
    return failure(status, error.message, headers)


def _cut_short() -> InferenceError:
    return InferenceError(Code.CANCELLED, "the connection closed before the body ended")


async def _discard_body(protocol: Any) -> None:
    """A caller who is still sending would otherwise see a reset connection, and not the cause."""
    with contextlib.suppress(RuntimeError):
        async for _ in protocol:
            pass


def _apply_timeout(request: Request, milliseconds: str) -> None:
    if not request.parameters.get("timeout"):
        request.parameters["timeout"] = http_codec.parse_timeout(milliseconds)


class HttpApp:
    def __init__(self, core: Core, control: Control) -> None:
        self.in_flight = 0
        self._core, self._control = core, control
        self._limit = core.settings.max_request_bytes
        self._departures = Departures(core.producer)

    async def __rsgi__(self, scope: Any, protocol: Any) -> None:
        self.in_flight += 1
        try:
            route = find_route(scope.path)
            if route is None:
                response = failure(404, f"Not Found: {quoted(scope.path)}")
            elif scope.method not in route.methods:
                response = failure(405, "Method Not Allowed", [("allow", ", ".join(route.methods))])
            elif route.action == "infer":
                response = await self._infer(route, scope.headers, protocol)
            elif route.action == "generate":
                response = await self._generate(route, scope, protocol)
            else:
                response = await self._manage(route, scope, protocol)
        except InferenceError as error:
            # Its traceback would keep the request in memory until a collection.
            response = _error_response(error.with_traceback(None))
        except BodyTooLarge:
            response = failure(413, f"the body is over the limit of {self._limit} bytes (--max-request-bytes)")
        except Exception as error:
            response = _error_response(self._core.unexpected(error, scope.path))
        finally:
            self.in_flight -= 1
        if response:
            protocol.response_bytes(*response)

    async def _infer(self, route: Route, headers: Any, protocol: Any) -> Response:
        try:
            target = self._core.target(route.name, route.version)
            if target.is_decoupled:
                raise decoupled_refusal("HTTP end point")
        except InferenceError as error:
            return await self._refuse(error, headers, protocol)
        with Exchange(self._core, target) as exchange:
            request, binary = self._decode(exchange, route, headers, await self._read(headers, protocol, exchange))
            call = exchange.submit(request)
            self._departures.watch(call, protocol)
            try:
                answer = await call.answer
            finally:
                self._departures.forget(call)
        if exchange.classes or exchange.spans:
            answer = await exchange.apply_extensions(answer)
        response_headers, content = http_codec.encode_answer(route.name, request.id, answer, binary, exchange.spans)
        if (accepted := headers.get("accept-encoding")) and (encoding := compression.choose_encoding(accepted)):
            content = await compression.compress(content, encoding)
            response_headers.append(("content-encoding", encoding))
        exchange.note_answer(answer)
        return 200, response_headers, content

    def _decode(self, exchange: Exchange, route: Route, headers: Any, content: bytes) -> tuple[Request, BinaryOutputs]:
        json_length = headers.get(JSON_LENGTH_HEADER)
        if json_length == "0":
            request, binary = http_codec.decode_raw_request(content, self._core.config(route.name, route.version))
        else:
            request, binary = http_codec.decode_request(content, json_length, exchange.parse)
        if (timeout := headers.get(TIMEOUT_HEADER)) is not None:
            _apply_timeout(request, timeout)
        return request, binary

    async def _generate(self, route: Route, scope: Any, protocol: Any) -> Response | None:
        """None once it has streamed the response itself."""
        headers = scope.headers
        try:
            target, config = self._core.target(route.name, route.version), self._core.config(route.name, route.version)
        except InferenceError as error:
            return await self._refuse(error, headers, protocol)
        with Exchange(self._core, target) as exchange:
            body = http_codec.load_object(await self._read(headers, protocol, exchange))
            request = parse_request(generate.as_inference(body, config))
            del body
            if (timeout := headers.get(TIMEOUT_HEADER)) is not None:
                _apply_timeout(request, timeout)
            call = exchange.submit_for_chunks(request)
            self._departures.watch(call, protocol)
            try:
                async with contextlib.aclosing(exchange.chunks()) as chunks:
                    if route.verb == "generate_stream":
                        return await self._send_events(exchange, chunks, scope, protocol)
                    answer = await _only_answer(chunks)
            finally:
                self._departures.forget(call)
        content = dump_json(generate.as_generated(route.name, request.id, answer))
        return 200, [JSON_TYPE, *http_codec.served_headers(answer.served, answer.queue_us)], content

    async def _send_events(
        self, exchange: Exchange, chunks: AsyncIterator[Chunk], scope: Any, protocol: Any
    ) -> Response | None:
        transport = None
        with contextlib.closing(Pacer(scope.server, scope.client)) as pacer:
            async for outcome, _ in chunks:
                if outcome is None:
                    continue
                status, data = _event_of(exchange, outcome)
                # Only the first can still set the status.
                transport = transport or protocol.response_stream(status, _EVENT_HEADERS)
                try:
                    await transport.send_bytes(data)
                except RuntimeError:
                    # The caller has left.
                    break
                await pacer.note_chunk(len(data))
        return None if transport else (200, _EVENT_HEADERS, b"")

    async def _manage(self, route: Route, scope: Any, protocol: Any) -> Response:
        claim = Claim("")
        try:
            content = await self._read(scope.headers, protocol, claim) if scope.method == "POST" else b""
            body = http_codec.load_object(content) if content.strip() else {}
            return await http_control.answer(self._core, self._control, route, body)
        finally:
            self._core.budget.release(claim)

    async def _refuse(self, error: InferenceError, headers: Any, protocol: Any) -> Response:
        if int(headers.get("content-length") or 0) > self._limit:
            raise BodyTooLarge
        await _discard_body(protocol)
        return _error_response(error)

    async def _read(self, headers: Any, protocol: Any, claim: Claim) -> bytes:
        length = headers.get("content-length")
        size = 0 if length is None else int(length)
        if size > self._limit:
            raise BodyTooLarge
        if length is None or size > _READ_AT_ONCE_BYTES:
            content = await self._read_chunks(protocol, claim)
        else:
            try:
                content = await protocol()
            except RuntimeError:
                raise _cut_short() from None
            self._core.budget.grow(claim, BYTES_EACH + size)
        if encoding := headers.get("content-encoding"):
            content = await compression.decompress(content, encoding, self._limit)
            self._core.budget.grow(claim, len(content))
        return content

    async def _read_chunks(self, protocol: Any, claim: Claim) -> bytes:
        """Only what has arrived is claimed, so a caller who stalls keeps nobody out."""
        chunks, budget = [], self._core.budget
        try:
            budget.grow(claim, BYTES_EACH)
            async for chunk in protocol:
                budget.grow(claim, len(chunk))
                chunks.append(chunk)
                if claim.size - BYTES_EACH > self._limit:
                    raise BodyTooLarge
        except RuntimeError:
            raise _cut_short() from None
        except InferenceError:
            chunks.clear()
            budget.release(claim)
            await _discard_body(protocol)
            raise
        return b"".join(chunks)


def _event_of(exchange: Exchange, outcome: Answer | InferenceError) -> tuple[int, bytes]:
    if isinstance(outcome, InferenceError):
        status, _, content = _error_response(outcome)
        return status, b"data: %b\n\n" % content
    try:
        return 200, b"data: %b\n\n" % dump_json(
            generate.as_generated(exchange.model, exchange.call.request.id, outcome)
        )
    except InferenceError as error:
        return _event_of(exchange, error)


async def _only_answer(chunks: AsyncIterator[Chunk]) -> Answer:
    answers: list[Answer] = []
    async for outcome, _ in chunks:
        if isinstance(outcome, InferenceError):
            raise outcome
        answers += [outcome] if outcome else []
        if len(answers) > 1:
            break
    if len(answers) != 1:
        raise InferenceError(
            Code.INTERNAL,
            "generate expects model to produce exactly 1 response, "
            "use generate stream for model that generates various number of responses",
        )
    return answers[0]
