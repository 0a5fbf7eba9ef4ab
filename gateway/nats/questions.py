"""What a gateway answers on NATS, apart from calls: the signals for autoscalers, and the index for `inferfleet up`."""

import zlib
from collections.abc import Awaitable, Callable

from ...runtime.nats.bus import Bus
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...schemas.errors import InferenceError
from ...schemas.wire.messages import dump_json, failure_body
from ..control import Control
from ..core import Core


async def answer_questions(bus: Bus, core: Core, control: Control) -> None:
    async def queues() -> bytes:
        try:
            return dump_json(await core.queues())
        except InferenceError as error:
            return dump_json(failure_body("", error))

    async def index() -> bytes:
        """The repository index, compressed since it could outgrow a message. Empty while it is not known."""
        try:
            return zlib.compress(dump_json(await control.index(False)))
        except InferenceError:
            return b""

    await _answer(bus, bus.names.queues, queues)
    await _answer(bus, bus.names.internal("index"), index)


async def _answer(bus: Bus, subject: str, find: Callable[[], Awaitable[bytes]]) -> None:
    async def send(reply: str) -> None:
        bus.send(reply, await find())

    def hear(message: Message) -> None:
        if bus.may_answer(message.reply):
            spawn(send(message.reply), is_vital=False)

    await bus.subscribe(subject, hear, queue="gateways")
