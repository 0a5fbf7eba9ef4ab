"""Triton's `generate` and `generate_stream` routes."""

import contextlib
from collections.abc import AsyncIterator

from ...client.call import Chunk
from ...runtime.queue.tickets import total_bytes
from ...schemas.errors import Code, InferenceError, invalid
from ...schemas.wire.generation import generates_text, parse_generation
from ...schemas.wire.messages import Answer
from ..core import Core
from ..describing import find_described_target
from ..exchange import Exchange
from ..grants import Grant
from ..prompts import refuse_if_too_long
from . import codec
from .bodies import forwarded_headers, read_body
from .codec import JSON_TYPE, TIMEOUT_HEADER, Response, error_response
from .events import EVENT_HEADERS, send_event
from .large_json import LARGE_TENSOR_BYTES, detached, read_json, run_apart
from .routes import Route
from .server.request import HttpRequest


async def answer_generate(core: Core, route: Route, http_request: HttpRequest, grant: Grant) -> Response | None:
    """Runs a generate request. Returns its response, or None if it has streamed that itself."""
    target, limits = await find_described_target(core, grant, route.name, route.version), core.settings.limits
    with Exchange(core, target, grant, "http", http_request.head.headers) as exchange:
        config = core.config(route.name, route.version)
        content = await read_body(core, http_request, exchange)
        request = await read_json(codec.decode_generate, content, config, limits, is_background=grant.is_background)
        del content
        request.parameters |= forwarded_headers(core, http_request.head)
        if (timeout := http_request.head.headers.get(TIMEOUT_HEADER)) is not None:
            codec.apply_timeout(request, timeout)
        if generates_text(config):
            generation = parse_generation(request)
            if generation.is_streamed and route.verb == "generate":
                raise invalid("'stream' must be false for generate, which gives one answer; use generate_stream")
            await refuse_if_too_long(core.bus, target, [generation])
        exchange.submit_for_chunks(request)
        http_request.when_left(exchange.cancel)
        with core.keepalives.watch(http_request.connection.socket if generates_text(config) else None):
            async with contextlib.aclosing(exchange.chunks()) as chunks:
                if route.verb == "generate_stream":
                    return await _send_events(exchange, chunks, http_request)
                answer = await _only_answer(chunks)
    return 200, [JSON_TYPE, *codec.served_headers(answer.served, answer.queue_us)], await _encode(exchange, answer)


async def _encode(exchange: Exchange, answer: Answer) -> bytes:
    whose = exchange.model, exchange.call.request.id
    lists = ("token_ids", "prompt_token_ids") if generates_text(exchange.target.config) else ()
    if total_bytes(answer.outputs) > LARGE_TENSOR_BYTES:
        return await run_apart(
            codec.encode_generated, *whose, detached(answer), lists, is_background=exchange.is_background
        )
    return codec.encode_generated(*whose, answer, lists)


async def _send_events(exchange: Exchange, chunks: AsyncIterator[Chunk], http_request: HttpRequest) -> Response | None:
    async for outcome, _ in chunks:
        if outcome is not None and not await send_event(http_request, *await _event_of(exchange, outcome)):
            break
    return None if http_request.is_streaming else (200, EVENT_HEADERS, b"")


async def _event_of(exchange: Exchange, outcome: Answer | InferenceError) -> tuple[bytes, int]:
    if isinstance(outcome, InferenceError):
        status, _, content = error_response(outcome)
        return content, status
    try:
        return await _encode(exchange, outcome), 200
    except InferenceError as error:
        return await _event_of(exchange, error)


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
