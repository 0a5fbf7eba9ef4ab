"""One lane of a queue, as one instance pulls from it. At most one pull is open at a time.

Where instances take turns, the broker admits one pull for the whole lane. An instance that is refused stands by in a
queue group, and whoever stops pulling wakes one of them. It also retries, ever more slowly, in case a wake is lost.
"""

import asyncio
import contextlib
import re
import sys
import time
from collections.abc import Callable
from math import inf

from nats.aio.subscription import Subscription

from ...runtime.logs import log
from ...runtime.nats.bus import BROKER_ERRORS, Bus
from ...runtime.nats.jetstream import Delivery
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...runtime.queue.queues import takes_turns
from ...scheduler.policy.pulling import STANDING_SECONDS, Pull
from ...schemas.config.queue_policy import NO_POLICY
from ...schemas.fleet.catalog import ModelSpec
from ...schemas.wire.names import Lane

# The broker drops an expired pull without a word if a message arrives at the wrong moment.
_SILENT_EXPIRY_SECONDS = 0.05
_FIRST_RETRY_SECONDS = 0.002
_JUST_NOW_SECONDS = 0.01
# The server's max_request_batch, or the consumer's own max_batch.
_match_batch_limit = re.compile(r"Exceeded MaxRequestBatch of (\d+)").match
Delivered = tuple[Message, Delivery]


class PullConsumer:
    def __init__(
        self,
        bus: Bus,
        spec: ModelSpec,
        lane: Lane,
        on_requests: Callable[["PullConsumer", list[Delivered]], None],
        on_change: Callable[[], None],
    ) -> None:
        self.lane = lane
        self.priority = spec.rank_of(lane).level + lane.is_late / 2 - lane.is_ahead / 4
        self.policy = spec.policy_of(lane)
        # Its requests' times need no working out.
        self.is_plain = self.policy == NO_POLICY and not lane.is_ahead
        # What the broker last said was queued, and when.
        self.backlog = 0
        self.heard_at = 0.0
        self.has_pulled = False
        # Another instance's pull got in between two of this one's, so the rest of its batch goes there.
        self.was_overtaken = self._is_filling = False
        self._bus, self._on_requests, self._on_change = bus, on_requests, on_change
        self._request_subject = f"$JS.API.CONSUMER.MSG.NEXT.{bus.names.stream(spec.name)}.{lane.consumer}"
        self._turn_subject = bus.names.turn(spec.name, lane) if takes_turns(spec) and not lane.is_on_demand else None
        self._inbox = bus.new_inbox()
        self._subscription: Subscription | None = None
        self._standby: asyncio.Task[Subscription] | None = None
        self._pulls = 0
        self._is_no_wait, self._empty_at = False, 0.0
        self._credit = 0
        self._closed_until = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._has_turn = False
        self._most_requests = sys.maxsize
        self._log, self._logged_refusal = log.bind(model=spec.name, consumer=lane.consumer), ""

    @property
    def is_started(self) -> bool:
        return self._subscription is not None

    async def start(self) -> None:
        self._subscription = await self._bus.subscribe_to_runs(f"{self._inbox}.*", self._hear)

    async def stop(self) -> None:
        """Messages already on their way are still delivered."""
        self._leave_standby()
        with contextlib.suppress(*BROKER_ERRORS):
            if self._subscription and self._bus.is_connected:
                await self._subscription.drain()
        self.pass_turn()

    def reset(self) -> None:
        self._credit, self._closed_until, self.backlog, self._retry_seconds = 0, 0.0, 0, _FIRST_RETRY_SECONDS
        self._most_requests = sys.maxsize

    def free_at(self) -> float:
        """When the next pull may be sent: once the open one has ended, or a refusal has been waited out."""
        return self._closed_until if self._subscription and self._bus.is_connected else inf

    def has_open_pull(self, now: float) -> bool:
        return self._credit > 0 and now < self._closed_until

    def was_just_empty(self, now: float) -> bool:
        return now - self._empty_at < _JUST_NOW_SECONDS

    def may_hide_requests(self, now: float) -> bool:
        """Whether requests could be queued that this instance has not heard of."""
        return not self.was_just_empty(now) and (self._is_no_wait or now >= self._closed_until)

    def pull(self, pull: Pull, now: float) -> None:
        self._pulls += 1
        self._credit, self._has_turn, self._is_no_wait = min(pull.requests, self._most_requests), True, pull.no_wait
        self._closed_until = now + pull.seconds + _SILENT_EXPIRY_SECONDS
        no_wait = b"true" if pull.no_wait else b"false"
        # nats-server 2.9 offers a handed-back request to a pull that has just expired, and then forgets it until its
        # acknowledgement is overdue. So a short pull has no expiry, unless it could keep the turn from the others.
        seconds = 0 if pull.no_wait and not self._turn_subject else pull.seconds
        request = b'{"batch":%d,"expires":%d,"no_wait":%b}' % (self._credit, seconds * 1e9, no_wait)
        self._bus.send(self._request_subject, request, f"{self._inbox}.{self._pulls}")

    def pass_turn(self) -> None:
        self._is_filling = False
        if self._turn_subject and (self._has_turn or self._standby):
            self._has_turn = False
            self._leave_standby()
            # After the unsubscription, so that the turn does not come back here.
            asyncio.get_running_loop().call_soon(self._bus.send, self._turn_subject)

    def _hear(self, messages: list[Message]) -> None:
        self._on_change()
        delivered: list[Delivered] = []
        for message in messages:
            if message.reply:
                delivered.append((message, Delivery.parse(message.reply)))
            elif message.subject == f"{self._inbox}.{self._pulls}":
                self._hear_requests(delivered)
                delivered, headers = [], message.headers or {}
                self._hear_status(headers.get("Status"), headers.get("Description", ""))
        self._hear_requests(delivered)

    def _hear_requests(self, delivered: list[Delivered]) -> None:
        if not delivered:
            return
        last, credit = delivered[-1][1], self._credit
        # Requests that were handed back are not counted as pending, and seldom come alone.
        self.backlog, self.heard_at = last.pending or int(last.attempt > 1), time.monotonic()
        self._credit -= len(delivered)
        self._is_filling = True
        if self._credit <= 0 < credit:
            self._closed_until, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS
        if self._standby:
            self._leave_standby()
        self._on_requests(self, delivered)

    def _hear_status(self, status: str | None, text: str) -> None:
        if limit := _match_batch_limit(text):
            # This says nothing of the queue, so the same pull is made again at once, for fewer.
            self._most_requests, self._credit, self._closed_until = int(limit[1]), 0, 0.0
            self.has_pulled = False
            self._log.info("NATS's max_request_batch limits each pull", requests=self._most_requests)
            return
        self._credit = self.backlog = 0
        self._is_no_wait, self._empty_at = False, time.monotonic()
        if status in ("404", "408"):
            self._closed_until, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS
            return
        if text.startswith(("Exceeded MaxRequest", "Bad Request")) and text != self._logged_refusal:
            self._logged_refusal = text
            self._log.error("NATS refuses this model's pulls; see its consumer's configuration", reason=text)
        # Someone else has the turn, or the consumer does not exist yet.
        self._has_turn = False
        self.was_overtaken, self._is_filling = self._is_filling, False
        self._closed_until = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(4 * self._retry_seconds, STANDING_SECONDS)
        if self._turn_subject and not self._standby:
            self._standby = spawn(self._bus.subscribe(self._turn_subject, self._take_turn, queue="standby"))

    def _take_turn(self, _: Message) -> None:
        if self._credit <= 0:
            self._closed_until = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._on_change()

    def _leave_standby(self) -> None:
        async def leave(joining: asyncio.Task[Subscription]) -> None:
            with contextlib.suppress(*BROKER_ERRORS):
                await (await joining).unsubscribe()

        if self._standby:
            spawn(leave(self._standby))
            self._standby = None
