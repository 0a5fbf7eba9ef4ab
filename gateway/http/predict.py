"""The `predict` route: plain JSON in and out, for models that describe themselves by a schema."""

import codecs
import contextlib
from collections.abc import AsyncIterator

from ...client.call import Chunk
from ...schemas.config.model_config import is_decoupled
from ...schemas.config.predict import INPUT, takes_json
from ...schemas.errors import InferenceError, invalid
from ...schemas.wire.json_limits import JsonLimitChecker
from ...schemas.wire.limits import RequestLimits
from ...schemas.wire.messages import Answer, Request
from ...schemas.wire.tensor import Tensor, join_strings, split_strings
from ..core import Core
from ..describing import find_described_target
from ..exchange import Exchange
from ..grants import Grant
from . import codec
from .bodies import forwarded_headers, read_body
from .codec import JSON_TYPE, TIMEOUT_HEADER, Response, error_response
from .events import EVENT_HEADERS, send_event
from .large_json import read_json
from .routes import Route
from .server.request import HttpRequest


async def answer_predict(core: Core, route: Route, http_request: HttpRequest, grant: Grant) -> Response | None:
    """Runs one call. Returns its response, or None if it has streamed that itself."""
    target, headers = await find_described_target(core, grant, route.name, route.version), http_request.head.headers
    with Exchange(core, target, grant, "http", headers) as exchange:
        if not takes_json(config := core.config(route.name, route.version)):
            raise invalid(f"model '{route.name}' takes tensors and not plain JSON; use infer or generate")
        content = await read_body(core, http_request, exchange) or b"{}"
        data = await read_json(_as_tensor_data, content, core.settings.limits, is_background=grant.is_background)
        request = Request([Tensor(INPUT, "BYTES", (1, 1), data)], parameters=forwarded_headers(core, http_request.head))
        if (timeout := headers.get(TIMEOUT_HEADER)) is not None:
            codec.apply_timeout(request, timeout)
        exchange.submit_for_chunks(request)
        http_request.when_left(exchange.cancel)
        async with contextlib.aclosing(exchange.chunks()) as chunks:
            if is_decoupled(config):
                return await _send_events(chunks, http_request)
            outcome = (await anext(chunks)).outcome
            if not isinstance(outcome, Answer):
                raise outcome or invalid(f"model '{route.name}' gave no answer")
    return 200, [JSON_TYPE, *codec.served_headers(outcome.served, outcome.queue_us)], _result_in(outcome)


def _as_tensor_data(content: bytes, limits: RequestLimits) -> bytes:
    """Checks a body against the limits here, since to the model's instance it is one string."""
    JsonLimitChecker(limits).feed(content := bytes(content).removeprefix(codecs.BOM_UTF8))
    return join_strings([content])


def _result_in(answer: Answer) -> bytes:
    return bytes(split_strings(answer.outputs[0].data)[0])


async def _send_events(chunks: AsyncIterator[Chunk], http_request: HttpRequest) -> Response | None:
    async for outcome, _ in chunks:
        if isinstance(outcome, InferenceError):
            if not http_request.is_streaming:
                return error_response(outcome)
            # A result may be any JSON, so only the event's type can tell an error from one.
            await http_request.stream(b"event: error\n")
            await send_event(http_request, error_response(outcome)[2])
        elif outcome and not await send_event(http_request, _result_in(outcome)):
            break
    return None if http_request.is_streaming else (200, EVENT_HEADERS, b"")
