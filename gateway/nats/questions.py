"""What a gateway answers on NATS, apart from calls: autoscalers' signals, tenants' weights, and the index for `up`."""

import zlib
from collections.abc import Awaitable, Callable

import msgpack

from ...runtime.nats.bus import Bus
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...schemas.errors import InferenceError
from ...schemas.wire.messages import dump_json, failure_body, pack
from ..control import Control
from ..core import Core
from ..grants import KEYLESS, Grant
from ..keys import invalid_key
from .producers import sender_of


async def answer_questions(bus: Bus, core: Core, control: Control) -> None:
    def grant_of(message: Message) -> Grant:
        if message.subject == bus.names.queues:
            return KEYLESS
        if not (user := sender_of(message)):
            raise invalid_key()
        return core.keys.grant_of_user(user)

    async def queues(message: Message) -> bytes:
        try:
            return dump_json(await core.queues(grant_of(message)))
        except InferenceError as error:
            return dump_json(failure_body("", error))

    async def index(_: Message) -> bytes:
        """The repository index, compressed since it could outgrow a message. Empty while it is not known."""
        # With nothing loaded yet, the index would not show that a load has no worker to wait for.
        if not any(member.role == "worker" for member in core.view.members.values()):
            return b""
        try:
            return zlib.compress(dump_json(await control.index(KEYLESS, False)))
        except InferenceError:
            return b""

    async def weights(message: Message) -> bytes:
        return pack(core.keys.weights_of(msgpack.unpackb(message.data)))

    # A gateway without keys may stand beside those with, and would take every weight for 1.
    if core.keys.is_on:
        await _answer(bus, bus.names.internal("weights"), weights)
    await _answer(bus, bus.names.queues, queues)
    await _answer(bus, bus.names.unchecked("queues", "all"), queues)
    await _answer(bus, bus.names.internal("index"), index)


async def _answer(bus: Bus, subject: str, find: Callable[[Message], Awaitable[bytes]]) -> None:
    async def send(message: Message) -> None:
        bus.send(message.reply, await find(message))

    def hear(message: Message) -> None:
        if bus.may_answer(message.reply):
            spawn(send(message), is_vital=False)

    await bus.subscribe(subject, hear, queue="gateways")
