"""Runs a router for each sequence model while this member leads. A fleet with no such model never touches Redis."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from nats.aio.msg import Msg

from ...runtime.alarm import Alarm
from ...runtime.bus import retry
from ...runtime.clock import BrokerClock
from ...runtime.logs import log
from ...runtime.process import spawn
from ...runtime.role import LiveStats, Role
from ...runtime.stats import ModelStats
from ...runtime.tickets import TicketHolder
from ...schemas.catalog import ModelSpec
from ...schemas.errors import InferenceError
from ...schemas.messages import cancelled_reply, decode
from ...schemas.names import split_subject
from ...schemas.sequences import has_sequences
from ..cancellations import Cancellations
from .election import leads_from
from .witness import Witness

if TYPE_CHECKING:
    from .router import Router

# Long enough to hear from the others, after joining or after this process was paused.
_LISTEN_SECONDS = 0.1
_REDIS_PATIENCE_SECONDS = 1.0


class Sequencer:
    def __init__(self, role: Role) -> None:
        self._role, self._bus, self._catalog = role, role.bus, role.catalog
        self._clock, self._holder = BrokerClock(role.bus), TicketHolder(role.bus)
        # Remembered while standing by too, so that they hold after a takeover.
        self._cancellations = Cancellations()
        self._specs: dict[str, ModelSpec] = {}
        self._tasks: dict[str, tuple[str, asyncio.Task[None]]] = {}
        self._routers: dict[str, Router] = {}
        self._witnesses: dict[str, dict[int, Witness]] = {}
        self._next_review = Alarm(self._review)
        self._unopposed_since: float | None = None
        self._has_heard_everyone = False
        self._listening: asyncio.Task[None] | None = None
        self._is_stopped = False
        role.catalog.on_change.append(self._follow_catalog)
        role.catalog.on_heartbeat.append(self._beat)
        role.bus.on_disconnect.append(self._step_down)
        role.live_stats.append(self._live_stats)

    def stop(self) -> None:
        self._is_stopped = True
        self._step_down()

    def _follow_catalog(self) -> None:
        self._specs = {name: s for name, s in (self._catalog.view.specs or {}).items() if has_sequences(s.config)}
        if self._specs and not self._listening:
            self._listening = spawn(self._listen())
        self._review()
        for router in self._routers.values():
            router.follow_catalog()

    async def _listen(self) -> None:
        await self._holder.start()
        await self._bus.subscribe(self._bus.names.every("cancel"), self._hear_cancel)

    def _beat(self) -> None:
        self._review()
        is_news, self._has_heard_everyone = not self._has_heard_everyone, self._catalog.has_heard_everyone
        for router in self._routers.values():
            router.beat()
            for desk in router.desks.values() if is_news else ():
                desk.wake()

    def _review(self) -> None:
        now = time.monotonic()
        if not self._specs or self._is_stopped or not self._bus.is_connected:
            self._step_down()
        elif now < (
            my_time := leads_from(self._catalog.me, self._catalog.view.members.values(), self._catalog.heard_at)
        ):
            self._step_down()
            self._next_review.set(my_time)
        else:
            self._unopposed_since = self._unopposed_since or now
            if now < self._unopposed_since + _LISTEN_SECONDS:
                self._next_review.set(self._unopposed_since + _LISTEN_SECONDS)
            else:
                self._route(self._specs)

    def _step_down(self) -> None:
        self._unopposed_since = None
        self._route({})

    def _route(self, specs: dict[str, ModelSpec]) -> None:
        for name, (digest, task) in list(self._tasks.items()):
            if name not in specs or specs[name].digest != digest:
                task.cancel()
                del self._tasks[name]
                self._routers.pop(name, None)
        for name in specs.keys() - self._tasks.keys():
            self._tasks[name] = (specs[name].digest, spawn(self._keep_routing(specs[name])))

    async def _keep_routing(self, spec: ModelSpec) -> None:
        from ...runtime.sequence_table import connect  # Costs start-up time and memory.
        from .router import Router

        async def serve_a_term() -> None:
            await self._clock.measure()
            router = self._routers[spec.name] = Router(
                self._role, spec, redis, self._clock, self._holder, self._cancellations
            )
            await router.run(self._witnesses.setdefault(spec.name, {}))

        log.info("routing sequences", model=spec.name)
        async with connect(self._role.settings.redis_url, _REDIS_PATIENCE_SECONDS) as redis:
            while True:
                try:
                    await retry(serve_a_term, f"route the sequences of {spec.name}")
                    await asyncio.sleep(_LISTEN_SECONDS)
                except Exception:
                    log.exception("the router failed; starting it again", model=spec.name)
                    await asyncio.sleep(1)
                self._review()

    def _hear_cancel(self, message: Msg) -> None:
        model = split_subject(message.subject)[0]
        if model in self._specs:
            if reply := cancelled_reply(message.data):
                self._cancellations.add(reply, time.monotonic())
            if router := self._routers.get(model):
                with contextlib.suppress(InferenceError):
                    router.hear_cancel(decode(message.data)[0])

    def _live_stats(self) -> Iterator[LiveStats]:
        for model, router in self._routers.items():
            for version, desk in router.desks.items():
                yield model, version, desk.gauges, ModelStats()
