"""The leader's routers: it runs each from term to term, and finds out why they cannot use Redis."""

import asyncio
import importlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ...runtime.logs import log
from ...runtime.nats.bus import retry
from ...runtime.nats.clock import BrokerClock
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...runtime.queue.tickets import TicketHolder
from ...runtime.role import LiveStats, Role
from ...runtime.telemetry.stats import ModelStats
from ...schemas.fleet.catalog import REDIS, ModelSpec, StorageFault
from ...schemas.wire.messages import pack
from ..policy.cancellations import Cancellations
from .checkpoint import Checkpoint

if TYPE_CHECKING:
    from .router import Router

_BETWEEN_TERMS_SECONDS = 0.1
_REDIS_PATIENCE_SECONDS = 1.0
_NO_SEQUENCES = pack({"cursor": 0, "sequences": [], "was_live": False})


class Routers:
    def __init__(
        self, role: Role, clock: BrokerClock, cancellations: Cancellations, review: Callable[[], None]
    ) -> None:
        """`review` is called between terms, and stops the routers if this member no longer leads."""
        self.by_model: dict[str, Router] = {}
        self.holder = TicketHolder(role.bus)
        self._role, self._bus, self._catalog = role, role.bus, role.catalog
        self._clock, self._cancellations, self._review = clock, cancellations, review
        self._checkpoints: dict[str, dict[int, Checkpoint]] = {}
        # The models whose routers may end for want of work; and for each that has none, who answers inquiries.
        self._may_rest: set[str] = set()
        self._resting: dict[str, int] = {}
        self._redis_check: asyncio.Task[None] | None = None
        self._has_heard_everyone = False
        self._reading = asyncio.Semaphore(32)
        role.live_stats.append(self._live_stats)

    async def route(self, spec: ModelSpec, *, may_rest: bool, is_called: bool) -> None:
        """With `may_rest`, it returns once the model has no instance, no sequence and no step."""
        self.stop(model := spec.name)
        if not may_rest or is_called or model in self._catalog.view.running_models or await self._has_sequences(spec):
            self._may_rest |= {model} if may_rest else set()
            await self._serve_terms(spec)
            self.stop(model)
        self._resting[model] = self._bus.tap(self._bus.names.inquiries(model), self._answer_for_the_resting)

    def stop(self, model: str) -> None:
        self._may_rest.discard(model)
        self._bus.untap(self._resting.pop(model, 0))
        if router := self.by_model.pop(model, None):
            router.end_term()

    async def _has_sequences(self, spec: ModelSpec) -> bool:
        found = list(self._checkpoints.get(spec.name, {}).values())

        async def read() -> None:
            async with self._reading:
                found.extend(
                    [await Checkpoint.read(self._bus, self._bus.names.checkpoint(spec.name, v)) for v in spec.versions]
                )

        await retry(read, f"route the sequences of {spec.name}")
        return any(checkpoint.live or checkpoint.broken or checkpoint.all_are_broken for checkpoint in found)

    async def _serve_terms(self, spec: ModelSpec) -> None:
        # A fleet with no sequence model does without the Redis client's start-up time and memory. On a busy host
        # the import takes seconds, for which this member must not fall silent.
        await asyncio.to_thread(importlib.import_module, "redis.asyncio")
        from ...runtime.redis.access import connect
        from .router import Router

        async def serve_a_term() -> None:
            await self._role.storage.look_at(spec.name)
            await self._clock.measure()
            router = Router(self._role, spec, redis, self._clock, self.holder, self._cancellations)
            self.by_model[spec.name] = router
            await router.run(self._checkpoints.setdefault(spec.name, {}))

        log.info("routing sequences", model=spec.name)
        async with connect(self._role.settings, _REDIS_PATIENCE_SECONDS) as redis:
            while True:
                await retry(serve_a_term, f"route the sequences of {spec.name}")
                if self._has_no_work(spec.name):
                    return
                await asyncio.sleep(_BETWEEN_TERMS_SECONDS)
                self._review()

    def _has_no_work(self, model: str) -> bool:
        is_unused = model in self._may_rest and model not in self._catalog.view.running_models
        return is_unused and model in self.by_model and self.by_model[model].is_idle

    def _answer_for_the_resting(self, inquiry: Message) -> None:
        if self._bus.may_answer(inquiry.reply):
            self._bus.send(inquiry.reply, _NO_SEQUENCES)

    def follow(self, changed: set[str] | None) -> None:
        if changed is None:
            for model in self._checkpoints.keys() - (self._catalog.view.specs or {}).keys():
                del self._checkpoints[model]
        for model in self.by_model.keys() if changed is None else changed & self.by_model.keys():
            self.by_model[model].follow_catalog()

    def beat(self) -> None:
        is_news, self._has_heard_everyone = not self._has_heard_everyone, self._catalog.has_heard_everyone
        for model, router in self.by_model.items():
            router.beat()
            for version_router in router.version_routers.values() if is_news else ():
                version_router.wake()
            if self._has_no_work(model):
                router.end_term()
        if self._redis_check is None or self._redis_check.done():
            if self._models_without_redis():
                self._redis_check = spawn(self._check_redis())
            else:
                self._role.storage.note_redis([])

    def _models_without_redis(self) -> list[str]:
        """The models whose routers cannot reach Redis. They keep trying, so this empties by itself."""
        routers = self.by_model.items()
        return [model for model, router in routers if not all(own.gauges for own in router.version_routers.values())]

    async def _check_redis(self) -> None:
        """Finds out why routers cannot use Redis, and announces it. A router that has only just started is no fault."""
        from redis.exceptions import RedisError

        from ...runtime.redis.access import connect

        faults = []
        try:
            async with connect(self._role.settings, _REDIS_PATIENCE_SECONDS) as redis:
                await redis.set(f"{self._bus.names.namespace}:probe", b"", ex=1)
        except (RedisError, OSError) as error:
            reason = str(error) or type(error).__name__
            faults = [StorageFault(REDIS, model, reason) for model in self._models_without_redis()]
        self._role.storage.note_redis(faults)

    def _live_stats(self) -> Iterator[LiveStats]:
        for model, router in self.by_model.items():
            for version in router.version_routers:
                yield model, version, router.gauges_of(version), ModelStats()
