"""While this member leads, it tends every model's queue: with a router for a sequence model, else with a sweeper."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..runtime.alarm import Alarm
from ..runtime.logs import log
from ..runtime.nats.bus import retry
from ..runtime.nats.clock import BrokerClock
from ..runtime.nats.wire import Message
from ..runtime.process import cancel, spawn
from ..runtime.queue.tickets import TicketHolder
from ..runtime.role import LiveStats, Role
from ..runtime.telemetry.recorder import QUEUED, QUEUED_BY
from ..runtime.telemetry.stats import ModelStats
from ..schemas.config.sequences import has_sequences
from ..schemas.errors import InferenceError
from ..schemas.fleet.catalog import REDIS, ModelSpec, StorageFault
from ..schemas.wire.messages import cancelled_reply, decode
from ..schemas.wire.names import split_subject
from .policy.cancellations import Cancellations
from .policy.election import leads_from
from .repository.declaring import restore
from .sequences.checkpoint import Checkpoint
from .sweeper.sweeper import Sweeper

if TYPE_CHECKING:
    from .sequences.router import Router

# Long enough to hear from the others, after joining or after this process was paused.
_LISTEN_SECONDS = 0.1
_REDIS_PATIENCE_SECONDS = 1.0


class Leadership:
    def __init__(self, role: Role) -> None:
        self._role, self._bus, self._catalog = role, role.bus, role.catalog
        self._clock, self._holder = BrokerClock(role.bus), TicketHolder(role.bus)
        # Remembered while standing by too, so that they hold after a takeover.
        self._cancellations = Cancellations()
        self._tasks: dict[str, tuple[object, asyncio.Task[None]]] = {}
        self._routers: dict[str, Router] = {}
        self._sweepers: dict[str, Sweeper] = {}
        self._checkpoints: dict[str, dict[int, Checkpoint]] = {}
        self._redis_check: asyncio.Task[None] | None = None
        self._next_review = Alarm(self._review)
        self._unopposed_since: float | None = None
        self._restoring: asyncio.Task[None] | None = None
        self._has_heard_everyone = self._is_running = False
        role.catalog.on_change.append(self._follow_catalog)
        role.catalog.on_heartbeat.append(self._beat)
        role.bus.on_disconnect.append(self._step_down)
        role.bus.on_reconnect.append(self._review)
        role.live_stats.append(self._live_stats)
        role.recorder.work_gauges = self._queued_by_tenant

    async def start(self) -> None:
        await self._holder.start()
        await self._bus.subscribe(self._bus.names.every("cancel"), self._hear_cancel)
        await self._bus.subscribe(self._bus.names.internal("reconnected"), self._hear_reconnection)
        self._is_running = True
        self._review()

    def stop(self) -> None:
        self._is_running = False
        self._step_down()

    def _hear_reconnection(self, message: Message) -> None:
        if (model := message.data.decode(errors="replace")) in self._tasks:
            spawn(self._role.storage.look_at(model))

    def _follow_catalog(self) -> None:
        self._review()
        for router in self._routers.values():
            router.follow_catalog()

    def _beat(self) -> None:
        self._review()
        is_news, self._has_heard_everyone = not self._has_heard_everyone, self._catalog.has_heard_everyone
        for router in self._routers.values():
            router.beat()
            for version_router in router.version_routers.values() if is_news else ():
                version_router.wake()
        if self._redis_check is None or self._redis_check.done():
            if self._models_without_redis():
                self._redis_check = spawn(self._check_redis())
            else:
                self._role.storage.note_redis([])

    def _models_without_redis(self) -> list[str]:
        """The models whose routers cannot reach Redis. They keep trying, so this empties by itself."""
        return [
            name for name, router in self._routers.items() if not all(d.gauges for d in router.version_routers.values())
        ]

    async def _check_redis(self) -> None:
        """Finds out why routers cannot use Redis, and announces it. A router that has only just started is no fault."""
        from redis.exceptions import RedisError

        from ..runtime.redis.access import connect

        faults = []
        try:
            async with connect(self._role.settings, _REDIS_PATIENCE_SECONDS) as redis:
                await redis.set(f"{self._bus.names.namespace}:probe", b"", ex=1)
        except (RedisError, OSError) as error:
            reason = str(error) or type(error).__name__
            faults = [StorageFault(REDIS, model, reason) for model in self._models_without_redis()]
        self._role.storage.note_redis(faults)

    def _review(self) -> None:
        now, catalog = time.monotonic(), self._catalog
        # A new worker gives the schedulers time to be heard.
        is_candidate = catalog.me.role == "scheduler" or catalog.has_heard_everyone
        if not (self._is_running and is_candidate and self._bus.is_connected):
            self._step_down()
        elif now < (my_time := leads_from(catalog.me, catalog.view.members.values(), catalog.heard_at)):
            self._step_down()
            self._next_review.set(my_time)
        else:
            self._unopposed_since = self._unopposed_since or now
            if now < self._unopposed_since + _LISTEN_SECONDS:
                self._next_review.set(self._unopposed_since + _LISTEN_SECONDS)
            else:
                if catalog.me.role == "worker" and not self._restoring:
                    self._restoring = spawn(retry(lambda: restore(self._role), "restore the queues"))
                self._tend(catalog.view.specs or {})

    def _step_down(self) -> None:
        if self._restoring:
            cancel(self._restoring)
        self._unopposed_since = self._restoring = None
        self._tend({})

    def _tend(self, specs: dict[str, ModelSpec]) -> None:
        for name, (terms, task) in list(self._tasks.items()):
            if name not in specs or self._terms_of(specs[name]) != terms:
                if router := self._routers.get(name):
                    router.end_term()
                cancel(task)
                for table in (self._tasks, self._routers, self._sweepers):
                    table.pop(name, None)
        for name in specs.keys() - self._tasks.keys():
            self._tasks[name] = (self._terms_of(specs[name]), spawn(self._keep_tending(specs[name])))
        for name in self._checkpoints.keys() - (self._catalog.view.specs or {}).keys():
            del self._checkpoints[name]

    def _terms_of(self, spec: ModelSpec) -> object:
        """The parts of a spec whose change needs a new router or sweeper."""
        return spec.digest, has_sequences(spec.config) and self._catalog.view.draining_versions(spec.name)

    async def _keep_tending(self, spec: ModelSpec) -> None:
        while True:
            try:
                await (self._route(spec) if has_sequences(spec.config) else self._sweep(spec))
            except Exception:
                log.exception("tending a queue failed; starting again", model=spec.name)
                await asyncio.sleep(1)

    async def _sweep(self, spec: ModelSpec) -> None:
        sweeper = self._sweepers[spec.name] = Sweeper(self._role, self._clock, spec, self._cancellations)
        await retry(self._clock.measure, "read the broker's clock")
        await sweeper.run()

    async def _route(self, spec: ModelSpec) -> None:
        # A fleet with no sequence model does without the Redis client's start-up time and memory.
        from ..runtime.redis.access import connect
        from .sequences.router import Router

        async def serve_a_term() -> None:
            await self._role.storage.look_at(spec.name)
            await self._clock.measure()
            router = Router(self._role, spec, redis, self._clock, self._holder, self._cancellations)
            self._routers[spec.name] = router
            await router.run(self._checkpoints.setdefault(spec.name, {}))

        log.info("routing sequences", model=spec.name)
        async with connect(self._role.settings, _REDIS_PATIENCE_SECONDS) as redis:
            while True:
                await retry(serve_a_term, f"route the sequences of {spec.name}")
                await asyncio.sleep(_LISTEN_SECONDS)
                self._review()

    def _hear_cancel(self, message: Message) -> None:
        model = split_subject(message.subject)[0]
        if reply := cancelled_reply(message.data):
            self._cancellations.add(reply, time.monotonic())
            if sweeper := self._sweepers.get(model):
                sweeper.cancel(reply)
        if router := self._routers.get(model):
            with contextlib.suppress(InferenceError):
                router.hear_cancel(decode(message.data)[0])

    def _queued_by_tenant(self) -> Iterator[tuple[str, dict[str, float]]]:
        for model, sweeper in self._sweepers.items():
            waiting = sweeper.waiting_by_tenant()
            for tenant, count in waiting.most_common(1):
                if tenant:
                    yield model, {QUEUED: waiting.total(), QUEUED_BY + tenant: count}

    def _live_stats(self) -> Iterator[LiveStats]:
        for model, router in self._routers.items():
            for version, version_router in router.version_routers.items():
                yield model, version, version_router.gauges, ModelStats()
