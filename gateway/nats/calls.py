"""Ordinary NATS request/reply. The request is queued with the caller's reply subject, so an instance answers it."""

import asyncio
import contextlib
from collections.abc import Callable

from nats import errors as nats_errors
from nats.aio.subscription import Subscription

from ...client.outbox import refusal_in
from ...runtime.nats.bus import BROKER_ERRORS
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...runtime.queue.envelope import Envelope
from ...runtime.role import Role
from ...schemas.config.model_config import is_decoupled
from ...schemas.errors import Code, InferenceError, bad_subject, invalid
from ...schemas.wire.messages import Body, address_in, decode, encode, id_of, looks_like_json
from ...schemas.wire.names import split_subject
from ..exchange import count_refusal, decoupled_refusal
from ..grants import KEYLESS, Grant
from .key_limits import KeyLimits


def encode_to_queue(body: Body, is_json: bool) -> bytes:
    try:
        return encode(body, is_json)
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid(f"the body cannot be queued: {error}") from None


class CallForwarder:
    def __init__(self, role: Role, limits: KeyLimits) -> None:
        self._bus, self._role, self._limits = role.bus, role, limits
        self._subscription: Subscription | None = None
        self._forwarding: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._subscription = await self._bus.subscribe(self._bus.names.every("call"), self._hear, queue="gateways")

    async def stop(self) -> None:
        """Stops taking calls. Those that have reached this gateway are still forwarded."""
        with contextlib.suppress(*BROKER_ERRORS):
            if self._subscription and self._bus.is_connected:
                await self._subscription.drain()
        await asyncio.gather(*self._forwarding)

    def _hear(self, message: Message) -> None:
        self.forward(message, message.subject)

    def forward(self, message: Message, subject: str, authorize: Callable[[Body], Grant] | None = None) -> None:
        """Queues a call to `subject`. `authorize` gives its sender's grant, or raises. The fleet's user needs none."""
        if self._bus.may_answer(message.reply):
            self._forwarding.add(task := spawn(self._forward(message, subject, authorize), is_vital=False))
            task.add_done_callback(self._forwarding.discard)

    async def _forward(self, message: Message, subject: str, authorize: Callable[[Body], Grant] | None) -> None:
        envelope, body = Envelope(message.reply, "", looks_like_json(message.data)), None
        (model, lane), grant, counted = split_subject(subject), KEYLESS, None
        try:
            body, _ = decode(message.data, self._bus.settings.limits)
            envelope.id = id_of(body)
            if lane is None:
                raise bad_subject(subject)
            if authorize:
                lane, body = self._limits.restrict(grant := authorize(body), model, lane, body)
            spec, version = self._role.catalog.view.resolve(model, lane)
            if is_decoupled(self._role.catalog.view.config_of(spec, version)):
                raise decoupled_refusal("NATS request/reply")
            body = {**body, "reply": message.reply, "grouped": False}
            data = encode_to_queue(body, envelope.is_json)
            if counted := self._limits.admit(grant, model, lane, body):
                await self._limits.listen(counted)
            await self._store(model, self._bus.names.infer(model, lane), data)
        except InferenceError as error:
            if counted:
                self._limits.end(counted)
            if body is None:
                envelope.id = id_of(address_in(message.data))
            envelope.send_failure(self._bus, error)
            count_refusal(self._role, model, lane.version if lane else None, error, grant.tenant)

    async def _store(self, model: str, subject: str, data: bytes) -> None:
        try:
            refusal = refusal_in(await self._bus.request(subject, data), model)
        except nats_errors.NoRespondersError:
            refusal = InferenceError(Code.UNAVAILABLE, f"the queue of model '{model}' does not answer")
        except nats_errors.MaxPayloadError:
            refusal = invalid(f"with its reply subject the request is over NATS's limit, {self._bus.max_payload} bytes")
        except BROKER_ERRORS:
            refusal = InferenceError(Code.UNAVAILABLE, "NATS did not acknowledge the request")
        if refusal:
            raise refusal
