"""Applies a key's limits to what its producer publishes.

Answers go from an instance straight to the producer, so that they outlive any gateway. To know when a request has
ended, the gateway that queued it listens to its reply subject too, and gives up at its deadline.
"""

import asyncio
import time
from dataclasses import dataclass, field
from math import inf

from nats.aio.subscription import Subscription

from ...runtime.alarm import Alarm
from ...runtime.nats.bus import Bus
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...runtime.queue.envelope import Envelope
from ...schemas.errors import InferenceError, invalid, unknown_model
from ...schemas.fleet.catalog import ModelSpec
from ...schemas.wire.limits import UNLIMITED
from ...schemas.wire.messages import Body, decode, encode, failure_body
from ...schemas.wire.names import Lane
from ..core import Core
from ..exchange import continues_sequence
from ..grants import Grant

# Marks a refusal, which ends no request even if it names the reply subject of one.
_UNQUEUED = "Inferfleet-Unqueued"
_EXPIRY_GRAIN_SECONDS = 0.1


def send_refusal(bus: Bus, envelope: Envelope, error: InferenceError) -> None:
    """Tells a producer why its request was not queued."""
    bus.send(envelope.reply, encode(failure_body(envelope.id, error), envelope.is_json), "", {_UNQUEUED: "true"})


@dataclass(eq=False)
class OpenRequest:
    """A request that counts against its key's `max_concurrent`."""

    grant: Grant
    reply: str
    deadline: float


@dataclass(slots=True)
class _Inbox:
    # More than one where a request has been published again. Each gets an answer.
    requests: list[OpenRequest] = field(default_factory=list)
    subscription: Subscription | None = None


class KeyLimits:
    def __init__(self, core: Core) -> None:
        self._core, self._bus = core, core.bus
        self._inboxes: dict[str, _Inbox] = {}
        self._expiry = Alarm(self._expire)
        self._subscribing = asyncio.Lock()

    def restrict(self, grant: Grant, model: str, lane: Lane, body: Body) -> tuple[Lane, Body]:
        """The lane and body that the key may queue. Raises if there are none."""
        grant.require_model(model)
        body = {**body, "tenant": grant.tenant}
        if grant.has_quota or grant.max_priority:
            if "pack" in body:
                raise invalid("'pack' is reserved")
            # Grouped answers invite packs, which these limits do not see into. They also go to only one of their reply
            # subjects, to which another gateway may be listening.
            body["grouped"] = False
        if grant.max_priority:
            asked, lane = lane, self._spec_of(model).lane_within(lane, grant.max_priority)
            body["max_priority"] = grant.max_priority
            if lane != asked and type(given := body.get("parameters")) is dict and given.get("priority"):
                body["parameters"] = {**given, "priority": lane.priority}
        return lane, body

    def admit(self, grant: Grant, model: str, lane: Lane, body: Body) -> OpenRequest | None:
        """Counts a request against its key's quota, or raises. Call `listen` for the result before sending."""
        if not grant.has_quota:
            return None
        spec, parameters = self._spec_of(model), body.get("parameters")
        self._core.quotas.take(grant, not continues_sequence(self._core.view, model, parameters))
        if not grant.max_concurrent:
            self._core.quotas.release(grant)
            return None
        seconds = spec.policy_of(lane).limits(parameters, spec.default_timeout).total
        request = OpenRequest(grant, body["reply"], time.monotonic() + seconds)
        self._inboxes.setdefault(request.reply, _Inbox()).requests.append(request)
        self._expiry.set(request.deadline)
        return request

    async def listen(self, request: OpenRequest) -> None:
        """Subscribes to a request's answers. Calls return in the order in which they were made."""
        async with self._subscribing:
            if (inbox := self._inboxes.get(request.reply)) and not inbox.subscription:
                inbox.subscription = await self._bus.subscribe(request.reply, self._hear_answer)
                if not inbox.requests:
                    await self._bus.unsubscribe(inbox.subscription)

    def end(self, request: OpenRequest) -> None:
        """Stops counting a request. It does nothing the second time."""
        if (inbox := self._inboxes.get(request.reply)) and request in inbox.requests:
            inbox.requests.remove(request)
            self._core.quotas.release(request.grant)
            if not inbox.requests:
                del self._inboxes[request.reply]
                if inbox.subscription:
                    spawn(self._bus.unsubscribe(inbox.subscription), is_vital=False)

    def _spec_of(self, model: str) -> ModelSpec:
        if (spec := self._core.view.require_specs().get(model)) is None:
            raise unknown_model(model)
        return spec

    def _hear_answer(self, message: Message) -> None:
        inbox = self._inboxes.get(message.subject)
        if inbox and _UNQUEUED not in (message.headers or ()) and _is_last(message.data):
            self.end(inbox.requests[0])

    def _expire(self) -> None:
        now, soonest = time.monotonic(), inf
        for request in [request for inbox in self._inboxes.values() for request in inbox.requests]:
            if request.deadline <= now:
                self.end(request)
            else:
                soonest = min(soonest, request.deadline)
        self._expiry.set(max(soonest, now + _EXPIRY_GRAIN_SECONDS))


def _is_last(answer: bytes) -> bool:
    # Most answers are no chunks, and need not be decoded.
    if b"chunk" not in answer:
        return True
    body, _ = decode(answer, UNLIMITED)
    return "chunk" not in body or bool(body.get("final"))
