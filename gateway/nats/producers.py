"""Passes on what the producers of the NATS permission set publish, with the tenant that each really is.

A queue forgets who published a message, so these producers cannot write to one. The broker hands their messages to a
gateway instead, with the sender's user in a header of its own making.
"""

import asyncio
import contextlib
import hashlib
import itertools
from functools import partial
from weakref import WeakValueDictionary

import orjson
from nats.aio.subscription import Subscription

from ...runtime.logs import Throttle, log
from ...runtime.nats.bus import BROKER_ERRORS
from ...runtime.nats.jetstream import NOT_NOW
from ...runtime.nats.wire import SENDER_HEADER, Message
from ...runtime.process import spawn
from ...runtime.queue.envelope import Envelope
from ...runtime.role import Role
from ...schemas.config.sequences import has_sequences
from ...schemas.errors import InferenceError, QuotaExceeded, bad_subject, invalid, quoted
from ...schemas.wire.messages import Body, address_in, decode, dump_json, id_of, looks_like_json
from ...schemas.wire.names import Lane, escape, producer_inbox, split_subject
from ..exchange import count_refusal
from ..grants import KEYLESS, Grant
from ..keys import Keys
from .calls import CallForwarder, encode_to_queue
from .key_limits import KeyLimits, OpenRequest, send_refusal

_MESSAGE_ID = "Nats-Msg-Id"
_NO_RESPONDERS = {"Status": "503"}
# For the headers that go with a queued request.
_HEADER_BYTES = 128
# In an acknowledgement's subject, in place of a counted request's token or of the producer's reply subject.
_NOTHING = "-"
# In place of the token, for a model that the fleet has. Its queue can only be away for a moment.
_KNOWN = "+"
_QUEUE_IS_AWAY = dump_json({"error": {"code": 503, "err_code": NOT_NOW, "description": "the queue is away; try again"}})
_throttle = Throttle(60)


def sender_of(message: Message) -> str:
    """The user who published a message that has come through the permission set, or nothing."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return str(orjson.loads((message.headers or {})[SENDER_HEADER])["user"])
    if _throttle.allows("sender"):
        log.error("NATS does not say who sent this; its import needs 'share: true'", subject=message.subject)
    return ""


class ProducerForwarder:
    def __init__(self, role: Role, keys: Keys, limits: KeyLimits, calls: CallForwarder) -> None:
        self._role, self._bus, self._keys, self._calls = role, role.bus, keys, calls
        self._subscriptions: list[Subscription] = []
        self._sequence_models: set[str] = set()
        self._acknowledgements = role.bus.new_inbox() + "."
        self._limits, self._tokens = limits, map(str, itertools.count())
        self._forwarding: set[asyncio.Task[None]] = set()
        # Counted requests whose acknowledgement has not come, by token. Those that have ended drop out.
        self._unstored: WeakValueDictionary[str, OpenRequest] = WeakValueDictionary()

    async def start(self) -> None:
        await self._bus.subscribe(self._acknowledgements + ">", self._hear_acknowledgement)
        for verb, hear in (("infer", self._hear_infer), ("call", self._hear_call), ("cancel", self._hear_cancel)):
            subject = self._bus.names.unchecked(verb)
            self._subscriptions.append(await self._bus.subscribe(subject, hear, queue="gateways"))
        self._role.catalog.on_change.append(self._follow_catalog)
        self._follow_catalog(is_first=True)

    async def stop(self) -> None:
        """Leaves the queue group. What has reached this gateway is still passed on.

        Steps are heard for as long as it is a member, since the others may leave some to it.
        """
        with contextlib.suppress(*BROKER_ERRORS):
            for subscription in self._subscriptions if self._bus.is_connected else ():
                await subscription.drain()
        await asyncio.gather(*self._forwarding)

    def _follow_catalog(self, is_first: bool = False) -> None:
        catalog = self._role.catalog
        for spec in (catalog.view.specs or {}).values() if catalog.changed is None or is_first else ():
            if has_sequences(spec.config) and spec.name not in self._sequence_models:
                self._sequence_models.add(spec.name)
                spawn(self._listen_for_steps(escape(spec.name)))

    async def _listen_for_steps(self, token: str) -> None:
        """Subscribes to a model's steps outside the queue group.

        Gateways that shared them would reorder them, so each passes on all and the queue keeps one.
        """
        for rest in (token, f"{token}.>"):
            hear = partial(self._hear_infer, only_steps=True)
            await self._bus.subscribe(self._bus.names.unchecked("infer", rest), hear)

    def _hear_infer(self, message: Message, only_steps: bool = False) -> None:
        if not (user := sender_of(message)):
            return
        subject, reports_errors = self._subject_of(message), not only_steps
        (model, lane), grant = split_subject(subject), KEYLESS
        try:
            body, is_json = decode(message.data, self._bus.settings.limits)
            is_step = type(parameters := body.get("parameters")) is dict and "sequence_id" in parameters
            if only_steps and not is_step:
                return
            self._require_own(user, "'reply'", body.get("reply"))
            if lane and lane.is_ahead:
                raise bad_subject(subject)
            grant = self.authorize(user, body)
            allowed, body = self._limits.restrict(grant, model, lane or Lane(), body)
            data = encode_to_queue(body, is_json)
            if len(data) > (room := self._bus.max_payload - _HEADER_BYTES):
                raise invalid(f"with its tenant the request is over NATS's limit, {room} bytes")
            if is_step and grant.has_quota and model in self._sequence_models:
                # Every gateway hears a step. Only one may count it, and none may queue one that another refuses.
                if not (only_steps and self._is_oldest_gateway()):
                    return
                reports_errors = True
            counted = self._limits.admit(grant, model, allowed, body)
        except InferenceError as error:
            if reports_errors:
                self._refuse(message, user, error)
                count_refusal(self._role, model, lane.version if lane else None, error, grant.tenant)
            return
        if lane and allowed != lane:
            subject = self._bus.names.infer(model, allowed)
        # The broker does not let the producer's reply subject be used as one again.
        asked = message.reply if self._bus.may_answer(message.reply) else ""
        headers = _identity_of(message, user, is_step)
        if counted:
            self._forwarding.add(task := spawn(self._store(counted, subject, data, asked, headers), is_vital=False))
            task.add_done_callback(self._forwarding.discard)
        else:
            token = _KNOWN if model in (self._role.catalog.view.specs or ()) else _NOTHING
            self._bus.send(subject, data, asked and f"{self._acknowledgements}{token}.{asked}", headers)

    async def _store(
        self, request: OpenRequest, subject: str, data: bytes, asked: str, headers: dict[str, str] | None
    ) -> None:
        await self._limits.listen(request)
        self._unstored[token := next(self._tokens)] = request
        if not self._bus.send(subject, data, f"{self._acknowledgements}{token}.{asked or _NOTHING}", headers):
            self._limits.end(self._unstored.pop(token))

    def _hear_acknowledgement(self, message: Message) -> None:
        token, _, reply = message.subject.removeprefix(self._acknowledgements).partition(".")
        request, said = self._unstored.pop(token, None), message.data
        # No answer will come for a request that was not stored.
        if request and (not said or b'"error"' in said or b'"duplicate"' in said):
            self._limits.end(request)
        if said or token != _NOTHING:
            self._acknowledge(reply, said or _QUEUE_IS_AWAY)
        else:
            self._acknowledge(reply, b"", _NO_RESPONDERS)

    def _is_oldest_gateway(self) -> bool:
        catalog = self._role.catalog
        gateways = [one for one in catalog.view.members.values() if one.role == "gateway" and not one.is_secondary]
        return min([catalog.me, *gateways], key=lambda member: (member.started_at, member.id)).id == catalog.me.id

    def _hear_call(self, message: Message) -> None:
        if user := sender_of(message):
            self._calls.forward(message, self._subject_of(message), partial(self.authorize, user))

    def _hear_cancel(self, message: Message) -> None:
        if user := sender_of(message):
            with contextlib.suppress(InferenceError):
                body, is_json = decode(message.data)
                field = "expired" if body.get("reply") is None else "reply"
                self._require_own(user, field, body.get(field))
                named = {field: body[field], "sequence_id": body.get("sequence_id")}
                named["tenant"] = self._keys.grant_of_user(user).tenant
                self._bus.send(self._subject_of(message), encode_to_queue(named, is_json))

    def _subject_of(self, message: Message) -> str:
        """The subject to which its producer published."""
        namespace, _, rest = message.subject.split(".", 2)
        return f"{namespace}.{rest}"

    def authorize(self, user: str, body: Body) -> Grant:
        if type(ticket := body.get("ticket")) is dict:
            self._require_own(user, "a ticket's 'holder'", ticket.get("holder"))
        return self._keys.grant_of_user(user)

    def _inbox_of(self, user: str) -> str:
        return producer_inbox(self._bus.settings.reply_prefix, user)

    def _is_own(self, user: str, subject: object) -> bool:
        return self._bus.may_answer(subject) and str(subject).startswith(self._inbox_of(user))

    def _require_own(self, user: str, what: str, subject: object) -> None:
        if not self._is_own(user, subject):
            raise invalid(f"{what} must be a literal subject under {self._inbox_of(user)}, not {quoted(subject)}")

    def _refuse(self, message: Message, user: str, error: InferenceError) -> None:
        # The failure comes first, since it has the error's code and a client takes whichever it hears first.
        address = address_in(message.data)
        if self._is_own(user, address.get("reply")):
            send_refusal(self._bus, Envelope(address["reply"], id_of(address), looks_like_json(message.data)), error)
        code = 429 if isinstance(error, QuotaExceeded) else 400
        self._acknowledge(message.reply, dump_json({"error": {"code": code, "description": error.message}}))

    def _acknowledge(self, reply: str, data: bytes, headers: dict[str, str] | None = None) -> None:
        if self._bus.may_answer(reply):
            self._bus.send(reply, data, "", headers)


def _identity_of(message: Message, user: str, is_step: bool) -> dict[str, str] | None:
    """The header by which a queue drops copies. One producer's ids do not clash with another's."""
    given = (message.headers or {}).get(_MESSAGE_ID)
    if not (given or is_step):
        return None
    # The broker makes a new reply subject for each message, and gives every gateway the same.
    identity = (given or message.reply).encode() or message.data
    return {_MESSAGE_ID: hashlib.sha256(b"%b\0%b" % (user.encode(), identity)).hexdigest()[:32]}
