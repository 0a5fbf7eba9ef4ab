"""One term as the leader: a sweeper or a router for each model that has work, and next to nothing for the others.

Each model is tended by a task, or is idle with a watch on its queue, or has no queue.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from ..runtime.logs import log
from ..runtime.nats.bus import retry
from ..runtime.nats.clock import BrokerClock
from ..runtime.process import cancel, spawn
from ..runtime.queue import queues
from ..runtime.queue.arrivals import Arrivals
from ..runtime.role import Role
from ..schemas.config.sequences import has_sequences
from ..schemas.fleet.catalog import ModelSpec
from .on_demand_queues import OnDemandQueues
from .policy.cancellations import Cancellations
from .sequences.routers import Routers
from .sweeper.sweeper import Sweeper


class Tending:
    def __init__(self, role: Role, clock: BrokerClock, cancellations: Cancellations, routers: Routers) -> None:
        self.sweepers: dict[str, Sweeper] = {}
        self._role, self._catalog, self._clock = role, role.catalog, clock
        self._cancellations, self._routers = cancellations, routers
        self._specs: dict[str, ModelSpec] = {}
        # By model, what its task was started for. A model is left out until it is known whether it has a queue.
        self._terms: dict[str, object] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        # Stateless models with a queue and no task, longest idle first, each with the last number in its queue.
        self._idle: dict[str, int] = {}
        self._arrivals = Arrivals(role.bus, self._hear_arrival)
        self._queues = OnDemandQueues(role, self._hear_request)
        # Whether queues are made on demand; and whether they have been in this term, so that any may be missing.
        self._is_on_demand = self._opens_queues = False
        self._measuring = spawn(retry(clock.measure, "read the broker's clock"))
        self._listing: asyncio.Task[None] | None = None
        self.follow(None)

    @property
    def hears_every_model(self) -> bool:
        return self._terms.keys() >= self._specs.keys()

    def end(self) -> None:
        for task in filter(None, (self._measuring, self._listing)):
            cancel(task)
        for model in list(self._terms):
            self._forget(model)
        self._arrivals.close()

    def follow(self, changed: set[str] | None) -> None:
        """Takes the models that stand differently in the catalog, or None for any."""
        view = self._catalog.view
        if view.specs is not None and view.specs is not self._specs:
            self._specs, self._is_on_demand = view.specs, self._catalog.storage.is_on_demand(view.desired)
            self._opens_queues |= self._is_on_demand
            for model in self._terms.keys() - self._specs.keys():
                self._forget(model)
            if self._listing:
                cancel(self._listing)
            if not self._is_on_demand:
                self._terms = dict.fromkeys(self._specs) | self._terms
            elif self._specs.keys() - self._terms.keys():
                self._listing = spawn(retry(self._find_queues, "list the queues"))
        for model in list(self._terms) if changed is None else changed & self._terms.keys():
            self._follow_model(model)

    async def _find_queues(self) -> None:
        queued = await queues.queued_models(self._role.bus)
        for model in self._specs.keys() - self._terms.keys():
            self._terms[model] = None
            if model not in queued and not has_sequences(self._specs[model].config):
                self._queues.stand_in_for(model)
            self._follow_model(model)

    def _follow_model(self, model: str) -> None:
        spec, view = self._specs[model], self._catalog.view
        is_routed = has_sequences(spec.config)
        terms = (spec.digest, self._is_on_demand, is_routed and view.draining_versions(model))
        is_changed, self._terms[model] = terms != self._terms[model], terms
        has_no_queue = self._queues.stands_in_for(model) and model not in self._tasks
        if has_no_queue and self._is_on_demand and not is_routed:
            is_changed = False
        if is_changed:
            self._stop(model)
        if is_changed or ((has_no_queue or is_routed) and model in view.running_models):
            self._start(model)

    def _hear_request(self, model: str) -> None:
        self._start(model, is_called=True)

    def _hear_arrival(self, model: str, is_live: bool) -> None:
        if not is_live:
            self._arrivals.forget(model)
        if sweeper := self.sweepers.get(model):
            sweeper.hear_arrival(is_live)
        else:
            self._start(model, is_called=True)

    def _start(self, model: str, *, is_called: bool = False) -> None:
        if model not in self._tasks:
            last = self._idle.pop(model, 0 if self._queues.stands_in_for(model) else None)
            self._tasks[model] = spawn(self._tend(self._specs[model], last, is_called))

    def _stop(self, model: str) -> None:
        self._routers.stop(model)
        self.sweepers.pop(model, None)
        if task := self._tasks.pop(model, None):
            cancel(task)

    def _forget(self, model: str) -> None:
        self._stop(model)
        self._arrivals.forget(model)
        self._queues.forget(model)
        self._idle.pop(model, None)
        del self._terms[model]

    async def _tend(self, spec: ModelSpec, last: int | None, is_called: bool) -> None:
        async def sweep() -> None:
            sweeper = self.sweepers[model] = Sweeper(self._role, self._clock, spec, self._cancellations, last)
            if is_called:
                sweeper.hear_arrival(is_live=True)
            await asyncio.wait([self._measuring])
            await sweeper.run(self._arrivals, self.sweepers.__len__)

        async def route() -> None:
            self._arrivals.forget(model)
            await self._routers.route(spec, may_rest=self._is_on_demand, is_called=is_called)

        model, is_routed = spec.name, has_sequences(spec.config)
        # Also where it should exist: another member may have led meanwhile, or died halfway through a change.
        if self._queues.stands_in_for(model) or (self._opens_queues and not is_routed):
            await self._queues.open(spec)
        await _until_it_ends(route if is_routed else sweep, model)
        if self._tasks.get(model) is asyncio.current_task():
            del self._tasks[model]
            if sweeper := self.sweepers.pop(model, None):
                self._idle[model] = sweeper.last_stored
            elif model in self._catalog.view.running_models:
                self._start(model)
            self._arrivals.watch(model)

    def remove_spare_queues(self) -> None:
        if self._is_on_demand and len(self._idle) > (most := self._catalog.storage.idle_queues):
            running = self._catalog.view.running_models
            unused = [model for model in self._idle if model not in running]
            for model in unused[: max(0, len(unused) - most)]:
                self._arrivals.forget(model)
                self._tasks[model] = spawn(self._remove_queue(model, self._idle.pop(model)))

    async def _remove_queue(self, model: str, last: int) -> None:
        has_gone = await self._queues.remove(model)
        if self._tasks.get(model) is asyncio.current_task():
            del self._tasks[model]
            if not has_gone:
                self._idle[model] = last
            if not has_gone or model in self._catalog.view.running_models:
                self._start(model)


async def _until_it_ends(work: Callable[[], Coroutine[Any, Any, None]], model: str) -> None:
    while True:
        try:
            return await work()
        except Exception:
            log.exception("tending a queue failed; starting again", model=model)
            await asyncio.sleep(1)
