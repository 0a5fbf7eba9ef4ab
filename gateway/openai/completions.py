"""Runs a request for completions, or for chat completions."""

import contextlib

import orjson

from ...schemas.errors import Code, InferenceError, invalid
from ...schemas.wire.generation import Progress, as_inputs, parse_progress
from ...schemas.wire.messages import Request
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


async def gather(fanout: Fanout, order: Order, reply: Reply) -> Response:
    wholes = [Progress() for _ in range(len(order.generations) * order.choices_each)]
    headers: Headers = []
    async with contextlib.aclosing(fanout.answers()) as answers:
        async for index, answer in answers:
            wholes[index].add(parse_progress(answer.outputs, answer.parameters))
            headers = headers or served_headers(answer.served, answer.queue_us)
    if not all(whole.finish for whole in wholes):
        raise _unfinished()
    return 200, [JSON_TYPE, *headers], orjson.dumps(reply.body(wholes))


async def stream(fanout: Fanout, order: Order, reply: Reply, http_request: HttpRequest) -> None:
    unfinished = len(order.generations) * order.choices_each
    async with contextlib.aclosing(fanout.answers()) as answers:
        async for index, answer in answers:
            progress = parse_progress(answer.outputs, answer.parameters)
            unfinished -= progress.finish is not None
            headers = () if http_request.is_streaming else served_headers(answer.served, answer.queue_us)
            if (event := reply.event(index, progress)) and not await send_event(
                http_request, orjson.dumps(event), 200, headers
            ):
                return
    if unfinished:
        raise _unfinished()
    if order.streams_usage:
        await send_event(http_request, orjson.dumps(reply.usage_event()))


def _unfinished() -> InferenceError:
    return InferenceError(Code.INTERNAL, "the model ended its answer without a finish reason")
