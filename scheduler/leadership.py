"""Decides whether this member leads, and has it tend the models' queues for as long as it does."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from ..runtime.alarm import Alarm
from ..runtime.nats.bus import retry
from ..runtime.nats.clock import BrokerClock
from ..runtime.nats.wire import Message
from ..runtime.process import cancel, spawn
from ..runtime.role import Role
from ..runtime.telemetry.recorder import QUEUED, QUEUED_BY
from ..schemas.errors import InferenceError
from ..schemas.wire.messages import cancelled_reply, decode
from ..schemas.wire.names import split_subject
from .policy.cancellations import Cancellations
from .policy.election import leads_from
from .repository.declaring import restore
from .sequences.routers import Routers
from .tending import Tending

# Long enough to hear from the others, after joining or after this process was paused.
_LISTEN_SECONDS = 0.1


class Leadership:
    def __init__(self, role: Role) -> None:
        self._role, self._bus, self._catalog = role, role.bus, role.catalog
        self._clock = BrokerClock(role.bus)
        # Remembered while standing by too, so that they hold after a takeover.
        self._cancellations = Cancellations()
        self._routers = Routers(role, self._clock, self._cancellations, self._review)
        self._tending: Tending | None = None
        self._next_review = Alarm(self._review)
        self._unopposed_since: float | None = None
        self._restoring: asyncio.Task[None] | None = None
        self._is_running = False
        role.catalog.on_change.append(self._follow_catalog)
        role.catalog.on_heartbeat.append(self._beat)
        role.bus.on_disconnect.append(self._step_down)
        role.bus.on_reconnect.append(self._review)
        role.recorder.work_gauges = self._queued_by_tenant

    async def start(self) -> None:
        await self._routers.holder.start()
        subscribe = self._catalog.membership.subscribe_unless_following
        await subscribe(self._bus.names.every("cancel"), self._hear_cancel)
        await subscribe(self._bus.names.internal("reconnected"), self._hear_reconnection)
        self._is_running = True
        self._review()

    async def wait_until_requests_are_heard(self) -> None:
        """Where queues are made on demand, nobody hears a model's requests until the leader stands in for its queue."""
        catalog = self._catalog
        while self._unopposed_since and catalog.storage.is_on_demand(catalog.view.desired):
            if self._tending and self._tending.hears_every_model:
                return await retry(self._bus.flush, "listen for requests")
            await asyncio.sleep(_LISTEN_SECONDS / 10)

    def stop(self) -> None:
        self._is_running = False
        self._step_down()

    def _hear_reconnection(self, message: Message) -> None:
        if self._tending and (model := message.data.decode(errors="replace")) in (self._catalog.view.specs or ()):
            spawn(self._role.storage.look_at(model))

    def _follow_catalog(self) -> None:
        self._review()
        if self._tending:
            self._tending.follow(self._catalog.changed)
        self._routers.follow(self._catalog.changed)

    def _beat(self) -> None:
        self._review()
        self._routers.beat()
        if self._tending and self._catalog.has_heard_everyone:
            self._tending.remove_spare_queues()

    def _review(self) -> None:
        now, catalog, membership = time.monotonic(), self._catalog, self._catalog.membership
        # A new worker gives the schedulers time to be heard.
        is_candidate = catalog.me.role == "scheduler" or (catalog.has_heard_everyone and not membership.follows)
        if not (self._is_running and is_candidate and self._bus.is_connected):
            self._step_down()
        elif now < (my_time := leads_from(catalog.me, membership.members.values(), membership.heard_at)):
            self._step_down()
            self._next_review.set(my_time)
        else:
            self._unopposed_since = self._unopposed_since or now
            if now < self._unopposed_since + _LISTEN_SECONDS:
                self._next_review.set(self._unopposed_since + _LISTEN_SECONDS)
                return
            if catalog.me.role == "worker" and not self._restoring:
                self._restoring = spawn(retry(lambda: restore(self._role), "restore the queues"))
            if catalog.view.specs and not self._tending:
                self._tending = Tending(self._role, self._clock, self._cancellations, self._routers)

    def _step_down(self) -> None:
        if self._restoring:
            cancel(self._restoring)
        if self._tending:
            self._tending.end()
        self._unopposed_since = self._restoring = self._tending = None

    def _hear_cancel(self, message: Message) -> None:
        model = split_subject(message.subject)[0]
        if reply := cancelled_reply(message.data):
            self._cancellations.add(reply, time.monotonic())
            if self._tending and (sweeper := self._tending.sweepers.get(model)):
                sweeper.cancel(reply)
        if router := self._routers.by_model.get(model):
            with contextlib.suppress(InferenceError):
                router.hear_cancel(decode(message.data)[0])

    def _queued_by_tenant(self) -> Iterator[tuple[str, dict[str, float]]]:
        for model, sweeper in self._tending.sweepers.items() if self._tending else ():
            waiting = sweeper.waiting_by_tenant()
            for tenant, count in waiting.most_common(1):
                if tenant:
                    yield model, {QUEUED: waiting.total(), QUEUED_BY + tenant: count}
