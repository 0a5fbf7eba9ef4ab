"""Runs an order for generated text, and sends its reply whole or as events."""

import contextlib
from collections.abc import Iterable

import orjson

from ...schemas.errors import Code, InferenceError, invalid
from ...schemas.wire.generation import Progress, as_inputs, parse_progress
from ...schemas.wire.messages import Body, Request
from ..core import Core
from ..http.codec import JSON_TYPE, Headers, Response, served_headers
from ..http.events import send_event
from ..http.server.request import HttpRequest
from ..prompts import refuse_if_too_long
from .fanout import Fanout
from .orders import Order
from .replies import Reply


async def submit(core: Core, fanout: Fanout, order: Order, body_size: int) -> None:
    """Queues one request for each choice."""
    if (size := body_size * order.choices_each) > core.settings.max_request_bytes:
        raise invalid("'n' copies of the prompt are over the limit of --max-request-bytes")
    fanout.hold(size)
    await refuse_if_too_long(core.bus, fanout.target, order.generations)
    for generation in order.choices():
        fanout.submit(Request(as_inputs(generation)))


async def collect(fanout: Fanout, count: int) -> tuple[list[Progress], Headers]:
    """Each request's whole answer, and the headers that say who served the first."""
    wholes = [Progress() for _ in range(count)]
    headers: Headers = []
    async with contextlib.aclosing(fanout.answers()) as answers:
        async for index, answer in answers:
            wholes[index].add(parse_progress(answer.outputs, answer.parameters))
            headers = headers or served_headers(answer.served, answer.queue_us)
    return wholes, headers


async def gather(fanout: Fanout, order: Order, reply: Reply) -> Response:
    wholes, headers = await collect(fanout, order.choice_count)
    if not all(whole.finish for whole in wholes):
        raise _unfinished()
    return 200, [JSON_TYPE, *headers], orjson.dumps(reply.body(wholes))


async def stream(fanout: Fanout, order: Order, reply: Reply, http_request: HttpRequest) -> None:
    unfinished = order.choice_count
    async with contextlib.aclosing(fanout.answers()) as answers:
        async for index, answer in answers:
            progress = parse_progress(answer.outputs, answer.parameters)
            unfinished -= progress.finish is not None
            headers = () if http_request.is_streaming else served_headers(answer.served, answer.queue_us)
            if not await _send(http_request, reply, reply.events(index, progress), headers):
                return
    if unfinished:
        raise _unfinished()
    await end_stream(http_request, reply, reply.last_events())


async def end_stream(http_request: HttpRequest, reply: Reply, events: list[Body]) -> None:
    if await _send(http_request, reply, events) and not reply.NAMES_EVENTS:
        await send_event(http_request, b"[DONE]")


async def _send(
    http_request: HttpRequest, reply: Reply, events: list[Body], headers: Iterable[tuple[str, str]] = ()
) -> bool:
    """Sends events. False once the caller has left."""
    for event in events:
        name = event["type"] if reply.NAMES_EVENTS else ""
        if not await send_event(http_request, orjson.dumps(event), 200, headers, name):
            return False
    return True


def _unfinished() -> InferenceError:
    return InferenceError(Code.INTERNAL, "the model ended its answer without a finish reason")
