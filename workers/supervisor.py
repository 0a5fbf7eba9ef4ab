"""The worker: runs the instances that the catalog asks for, and answers for what they hold."""

import asyncio
import time
from collections.abc import Iterator
from math import inf
from typing import Any

from nats.aio.msg import Msg

from ..runtime.bus import retry
from ..runtime.jetstream import Delivery
from ..runtime.logs import log
from ..runtime.process import spawn, wait_for_event
from ..runtime.queues import STILL_WORKING
from ..runtime.role import LiveStats, Role
from ..runtime.settings import Settings
from ..scheduler.leadership import Leadership
from ..schemas.catalog import ModelSpec, State
from ..schemas.config import Config
from ..schemas.messages import pack
from ..schemas.names import is_reply_subject
from ..schemas.sequences import has_sequences
from . import casualties
from .crew import Crew, WorkerOptions
from .keeper import Keeper
from .launch import Launch
from .ledger import Holdings
from .placement import count_cores, count_gpus, place, threads_each


class Supervisor:
    def __init__(self, settings: Settings, options: WorkerOptions) -> None:
        self._role, self._options = Role(settings, "worker"), options
        self._bus, self._catalog = self._role.bus, self._role.catalog
        self._digests: dict[str, str] | None = None
        self._crews: dict[str, Crew] = {}
        self._leaving: dict[Keeper, asyncio.Task[None]] = {}
        self._is_stopping, self._stop_by = False, inf
        self._changed = asyncio.Event()
        self._leadership = Leadership(self._role)
        self._role.live_stats.append(self._live_stats)
        self._catalog.on_change.append(self._follow_catalog)
        self._catalog.on_heartbeat.append(self._beat)

    async def run(self) -> None:
        await self._role.join()
        self._bus.on_reconnect.append(lambda: spawn(retry(self._store_again, "restore the catalog")))
        await self._bus.subscribe(self._bus.names.holdings(self._catalog.me.id), self._say_what_is_held)
        await self._leadership.start()

    async def stop(self) -> None:
        """A model stays for as long as another one here may call it."""
        self._is_stopping, self._stop_by = True, time.monotonic() + self._options.drain_timeout
        while self._crews or self._leaving:
            self._changed.clear()
            self._disband(self._not_called() if time.monotonic() < self._stop_by else list(self._crews))
            self.instance_changed()
            await wait_for_event(self._changed, max(0.05, self._stop_by - time.monotonic()))
        self._leadership.stop()
        await self._role.leave()

    def _not_called(self) -> list[str]:
        called = {model for keeper in self._leaving for model in keeper.callees}
        called |= {model for keeper in self._serving() for model in keeper.callees - {keeper.launch.spec.name}}
        # Where models call each other in a ring, one of them has to go first.
        return [name for name in self._crews if name not in called] or list(self._crews)[: not self._leaving]

    def instance_called(self, model: str) -> None:
        """A request that is finishing may call a model that has already gone."""
        spec = (self._catalog.view.specs or {}).get(model)
        was_here = spec and model in (self._digests or ()) and not spec.error and model not in self._crews
        if spec and was_here and self._is_stopping and time.monotonic() < self._stop_by:
            slots = place(spec.config, count_gpus(), self._options.cpu_fallback).slots[:1]
            self._crews[model] = Crew(self._role, self._options, spec, slots, 1, self, self._dismiss)
            self._changed.set()

    def _serving(self) -> list[Keeper]:
        return [keeper for crew in self._crews.values() for keeper in crew.keepers]

    def _keepers(self) -> list[Keeper]:
        return [*self._serving(), *self._leaving]

    def _follow_catalog(self) -> None:
        specs, only = self._catalog.view.specs, self._options.models
        if specs is not None and not self._is_stopping:
            wanted = {name: spec for name, spec in specs.items() if not only or name in only}
            if (digests := {name: spec.digest for name, spec in wanted.items()}) != self._digests:
                self._digests = digests
                self._reconcile(wanted)
        self._brief_all()

    def _brief_all(self) -> None:
        for keeper in self._serving():
            keeper.brief()

    def _reconcile(self, wanted: dict[str, ModelSpec]) -> None:
        options = self._options
        if unknown := [name for name in options.models if name not in wanted]:
            log.warning("--models names models that the fleet does not have", models=unknown)
        self._disband([n for n, crew in self._crews.items() if n not in wanted or wanted[n].digest != crew.spec.digest])
        gpus = count_gpus()
        placements = {n: place(spec.config, gpus, options.cpu_fallback) for n, spec in wanted.items() if not spec.error}
        sizes = [(options.max_instances or len(p.slots)) * len(wanted[name].versions) for name, p in placements.items()]
        threads = threads_each(count_cores(), sum(sizes))
        for name, (slots, lacks_gpu) in placements.items():
            if name in self._crews:
                continue
            if lacks_gpu:
                outcome = "running it on the CPU" if options.cpu_fallback else "not running it without --cpu-fallback"
                log.warning(f"KIND_GPU asks for a GPU that is not here; {outcome}", model=name)
            self._crews[name] = Crew(self._role, options, wanted[name], slots, threads, self, self._dismiss)
        self.instance_changed()

    def _disband(self, models: list[str]) -> None:
        for model in models:
            self._crews.pop(model).disband()
        for keeper in self._leaving:
            if keeper.launch.spec.name in models or self._is_stopping:
                keeper.kill_after(min(self._options.drain_timeout, max(0, self._stop_by - time.monotonic())))

    def _dismiss(self, keeper: Keeper) -> None:
        """One that is only scaled away may take as long as its work does."""

        async def see_out() -> None:
            await keeper.wait()
            self._role.stats[keeper.launch.spec.name, keeper.launch.version].add(keeper.ledger.stats.row)
            del self._leaving[keeper]
            keeper.ledger.close()
            self._changed.set()
            self.instance_changed()

        keeper.drain()
        self._leaving[keeper] = spawn(see_out())

    def instance_changed(self) -> None:
        me, crews = self._catalog.me, self._crews
        me.instances = [*(r for crew in crews.values() for r in crew.reports), *(k.report for k in self._leaving)]
        me.bounds = {name: crew.bounds for name, crew in crews.items() if crew.bounds}
        self._catalog.announce()

    async def instance_loaded(self, launch: Launch, config: Config) -> None:
        if (crew := self._crews.get(launch.spec.name)) and crew.spec is launch.spec:
            crew.configs[launch.version] = config
            await retry(lambda: self._catalog.store_config(launch.spec, launch.version, config), "write the catalog")

    async def _store_again(self) -> None:
        for crew in list(self._crews.values()):
            await crew.store_again()

    def briefing(self, launch: Launch) -> dict[str, Any]:
        view = self._catalog.view
        reports = [*view.instances(launch.spec.name, launch.version), *self._catalog.me.instances]
        peers = {
            report.name
            for report in reports
            if (report.model, report.version) == (launch.spec.name, launch.version)
            and report.state in (State.READY, State.LOADING)
        }
        suspects = {key for member in (*view.members.values(), self._catalog.me) for key in member.suspects}
        return {"is_alone": peers <= {launch.name}, "suspects": sorted(suspects)}

    def instance_ended(self, keeper: Keeper, holdings: Holdings, cause: str) -> None:
        killer = casualties.note_suspects(self._role, holdings)
        self._catalog.announce()
        self._brief_all()
        casualties.hand_back(self._role, keeper.launch, holdings, killer, cause)

    def _beat(self) -> None:
        now = time.monotonic()
        for keeper in self._keepers():
            keeper.check(now)
            for subject in () if has_sequences(keeper.launch.spec.config) else keeper.ledger.read().everything:
                self._bus.send(subject, STILL_WORKING)
        for crew in self._crews.values():
            crew.note_capacity()

    def _say_what_is_held(self, message: Msg) -> None:
        ledgers = [
            keeper.ledger.read() for keeper in self._keepers() if keeper.launch.spec.name.encode() == message.data
        ]
        running = [Delivery.parse(subject).sequence for held in ledgers for subject in (*held.running, *held.answered)]
        waiting = [Delivery.parse(subject).sequence for held in ledgers for subject in held.waiting]
        if is_reply_subject(message.reply, self._role.settings.reply_prefix):
            self._bus.send(message.reply, pack([running, waiting]))

    def _live_stats(self) -> Iterator[LiveStats]:
        for keeper in self._keepers():
            holdings = keeper.ledger.read()
            gauges = {"running": len(holdings.running) + len(holdings.answered)}
            yield keeper.launch.spec.name, keeper.launch.version, gauges, keeper.ledger.stats
