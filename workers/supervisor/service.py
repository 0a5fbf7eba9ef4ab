"""The worker: runs the instances that the catalog asks for, and answers for what they hold."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from math import inf
from typing import Any

from ...runtime.logs import log
from ...runtime.nats.bus import retry
from ...runtime.nats.jetstream import Delivery, consumer_of
from ...runtime.nats.wire import Message
from ...runtime.process import spawn, wait_for_event
from ...runtime.queue.queues import STILL_WORKING
from ...runtime.role import LiveStats, Role
from ...runtime.settings import Settings
from ...runtime.storage.stores import in_thread
from ...runtime.telemetry.recorder import BATCH_AGE
from ...runtime.telemetry.vitals import Vitals
from ...scheduler.leadership import Leadership
from ...scheduler.policy.identity import conflict
from ...scheduler.repository.declaring import restore
from ...schemas.config.model_config import Config
from ...schemas.config.sequences import has_sequences
from ...schemas.fleet.catalog import InstanceReport, ModelSpec, State
from ...schemas.wire.messages import pack
from ...schemas.wire.names import escape
from ..launch import Fate, Launch
from ..ledger import BUSY_SINCE, Holdings
from ..placement import Placement, Slot, count_cores, place, threads_each
from . import crash_recovery
from .gpu_meter import GpuMeter
from .gpus import find_gpus, may_have_gpus
from .health import TimeLimits
from .instance_group import InstanceGroup
from .instance_process import InstanceProcess
from .launcher import Launcher
from .model_files import Sources
from .model_manager import ModelManager, WorkerOptions
from .rate_limiter import RateLimiter


class Supervisor:
    def __init__(self, settings: Settings, options: WorkerOptions) -> None:
        self._role, self._options = Role(settings, "worker"), options
        self._bus, self._catalog = self._role.bus, self._role.catalog
        self._sources = Sources(self._bus, options.model_repository, options.model, options.repository_cache)
        self._digests: dict[str, tuple[str, str]] | None = None
        self._unknown: list[str] = []
        self._warned: set[tuple[str, str]] = set()
        self._numbers: dict[tuple[str, int], Iterator[int]] = defaultdict(itertools.count)
        self._launcher = Launcher()
        self._limiter = RateLimiter(options.rate_limit, options.rate_limit_resource, self._callees_of)
        self._managers: dict[str, ModelManager] = {}
        # By model, as last announced.
        self._own_reports: dict[str, list[InstanceReport]] = {}
        self._leaving: dict[InstanceProcess, asyncio.Task[None]] = {}
        self._is_stopping, self._stop_by = False, inf
        self._changed = asyncio.Event()
        self._leadership = Leadership(self._role)
        self._role.live_stats.append(self._live_stats)
        self._role.instance_totals = lambda: {i.launch.name: i.totals for i in self._instances() if i.totals}
        self._role.recorder.more_gauges = self._gauges
        self._meter: GpuMeter | None = None
        self._catalog.on_change.append(self._follow_catalog)
        self._catalog.on_heartbeat.append(self._beat)

    async def run(self) -> None:
        me = self._catalog.me
        # Before it joins, so that it never places a model without knowing.
        if may_have_gpus() and (gpus := await in_thread(lambda _: find_gpus())):
            log.info("found GPUs", gpus=[f"{gpu.name} ({gpu.uuid})" for gpu in gpus])
            me.gpus = [gpu.uuid for gpu in gpus]
        await self._role.join()
        if me.gpus:
            self._meter = GpuMeter(self._bus, me.gpus)
            await self._meter.listen(me.id)
        self._bus.on_reconnect.append(lambda: spawn(retry(self._store_again, "restore the catalog")))
        await self._bus.subscribe(self._bus.names.holdings(me.id), self._say_what_is_held)
        await self._bus.subscribe(self._bus.names.internal("restore"), self._restore, queue="workers")
        await self._leadership.start()

    def _restore(self, _: Message) -> None:
        spawn(retry(lambda: restore(self._role), "restore the queues"))

    async def stop(self) -> None:
        """Drains every instance. A model stays for as long as another one here may call it."""
        self._is_stopping, self._stop_by = True, time.monotonic() + self._options.drain_timeout
        while self._managers or self._leaving:
            self._changed.clear()
            for model in self._not_called() if time.monotonic() < self._stop_by else list(self._managers):
                self._managers.pop(model).stop()
            for instance in self._leaving:
                instance.kill_after(max(0, self._stop_by - time.monotonic()))
            self.instance_changed()
            # Models that are asleep, or have no device here, leave nothing to wait for.
            if self._leaving:
                await wait_for_event(self._changed, max(0.05, self._stop_by - time.monotonic()))
        self._leadership.stop()
        await self._role.leave()

    def _not_called(self) -> list[str]:
        called = {model for instance in self._leaving for model in instance.callees}
        called |= {model for instance in self._serving() for model in instance.callees - {instance.launch.spec.name}}
        # Where models call each other in a ring, one of them has to go first.
        return [name for name in self._managers if name not in called] or list(self._managers)[: not self._leaving]

    def _callees_of(self, model: str) -> set[str]:
        spec = self._catalog.view.desired.serving.get(model)
        called = {name for i in self._instances() if i.launch.spec.name == model for name in i.callees}
        return called.union(dict(spec.steps) if spec else ())

    def instance_called(self, model: str) -> None:
        """Starts a model again during shutdown, if a request that is finishing calls it after it has gone."""
        # The model may be waiting for resources that its caller holds.
        self._limiter.grant()
        spec = (self._catalog.view.specs or {}).get(model)
        was_here = spec and model in (self._digests or ()) and not spec.error and model not in self._managers
        if spec and was_here and self._is_stopping and time.monotonic() < self._stop_by:
            self._managers[model] = self._new_manager()
            self._managers[model].follow(spec)
            self._changed.set()

    def _serving(self) -> list[InstanceProcess]:
        return [instance for manager in self._managers.values() for instance in manager.instances]

    def _instances(self) -> list[InstanceProcess]:
        return [*self._serving(), *self._leaving]

    def _follow_catalog(self) -> None:
        view, only = self._catalog.view, self._options.models
        # Before the revision is announced, so that a replaced instance has stopped pulling by then.
        self._brief_all()
        if view.specs is not None and not self._is_stopping:
            wanted = {name: spec for name, spec in view.specs.items() if not only or name in only}
            digests = {n: (spec.digest, view.desired.candidates.get(n, spec).digest) for n, spec in wanted.items()}
            if digests != self._digests:
                self._digests = digests
                self._reconcile({name: spec for name, spec in wanted.items() if not spec.error})
        if self._catalog.me.revision != view.desired.revision:
            self._catalog.me.revision = view.desired.revision
            self.instance_changed()

    def _brief_all(self) -> None:
        for instance in self._instances():
            instance.brief()

    def _reconcile(self, wanted: dict[str, ModelSpec]) -> None:
        options, desired = self._options, self._catalog.view.desired
        unknown = [name for name in options.models if name not in desired.serving and name not in desired.available]
        if unknown and unknown != self._unknown:
            log.warning("--models names models that the fleet does not have", models=unknown)
        self._unknown = unknown
        for name in self._managers.keys() - wanted.keys():
            self._managers.pop(name).stop()
        self._note_missing_gpus([*wanted.values(), *(c for name, c in desired.candidates.items() if name in wanted)])
        for name, spec in wanted.items():
            if name not in self._managers:
                self._managers[name] = self._new_manager()
            self._managers[name].follow(spec, desired.candidates.get(name))
        self.instance_changed()

    def _place(self, spec: ModelSpec) -> Placement:
        return place(spec.config, len(self._catalog.me.gpus), self._options.cpu_fallback)

    def _note_missing_gpus(self, specs: list[ModelSpec]) -> None:
        """Warns of models that lack a GPU: once each, however many versions and changes it has while loaded."""
        placed = [(spec, self._place(spec)) for spec in specs]
        warnings = {(spec.name, placement.warning) for spec, placement in placed if placement.warning}
        for model, warning in sorted(warnings - self._warned):
            log.warning(warning, model=model)
        self._warned = warnings
        self._catalog.me.unplaced = {digest: p.reason for spec, p in placed if p.reason for digest in spec.digests}

    def _new_manager(self) -> ModelManager:
        # A stopping worker starts a model only for the last calls of another.
        most = 1 if self._is_stopping else None
        return ModelManager(self._role, self._options, self, self._new_group, lambda s: self._place(s).slots[:most])

    def _new_group(self, spec: ModelSpec, version: int) -> InstanceGroup:
        return InstanceGroup(
            self._catalog, self._sources, spec, version, self._new_instance, self._dismiss, self.instance_changed
        )

    def _new_instance(self, spec: ModelSpec, version: int, folder: str, slot: Slot) -> InstanceProcess:
        name = f"{self._catalog.me.id}/{escape(spec.name)}/{version}/{next(self._numbers[spec.name, version])}"
        # Instances of one model are busy together. Other models take cores only while they are busy: see `CoreShares`.
        peers = self._options.max_instances or len(self._place(spec).slots)
        threads = 1 if self._is_stopping else threads_each(count_cores(), peers)
        is_limited, refusal = (
            bool(self._limiter.needs(spec, slot)),
            self._limiter.refusal(spec, self._place(spec).slots),
        )
        launch = Launch(self._role.settings, spec, version, folder, slot, threads, name, is_limited)
        limits = TimeLimits.of(spec.config, self._options.hang_timeout)
        instance = InstanceProcess(launch, self, self._launcher, limits, refusal)
        if is_limited and not refusal:
            self._limiter.add(instance)
            instance.when_done(self._limiter.remove)
        return instance

    def instance_wants_turn(self, instance: InstanceProcess, wants_turn: bool) -> None:
        self._limiter.follow(instance, wants_turn)

    def _group_of(self, launch: Launch) -> InstanceGroup | None:
        manager = self._managers.get(launch.spec.name)
        return manager.groups.get(launch.digest) if manager else None

    def _fate_of(self, launch: Launch) -> Fate:
        desired = self._catalog.view.desired
        spec, candidate = desired.serving.get(launch.spec.name), desired.candidates.get(launch.spec.name)
        if spec and launch.digest in spec.digests:
            return Fate.SERVING
        if candidate and launch.digest in candidate.digests:
            return Fate.CANDIDATE
        # Live sequences can only go on while the model has a router.
        is_same_kind = spec and has_sequences(spec.config) == has_sequences(launch.spec.config)
        return Fate.REPLACED if is_same_kind else Fate.UNLOADED

    def _dismiss(self, instance: InstanceProcess) -> None:
        """Drains an instance. Unless the worker is stopping, it may take as long as its work does."""

        async def see_out() -> None:
            await instance.wait()
            self._role.stats[instance.launch.spec.name, instance.launch.version].add(instance.ledger.stats.row)
            del self._leaving[instance]
            instance.ledger.close()
            self._changed.set()
            self.instance_changed()

        instance.drain()
        self._leaving[instance] = spawn(see_out())

    def instance_changed(self) -> None:
        me, managers = self._catalog.me, self._managers
        me.instances = [
            *(r for manager in managers.values() for r in manager.reports),
            *(i.report for i in self._leaving),
        ]
        self._own_reports = {}
        for report in me.instances:
            self._own_reports.setdefault(report.model, []).append(report)
        me.bounds = {name: manager.bounds for name, manager in managers.items() if manager.bounds}
        self._catalog.announce()
        groups = [group for manager in managers.values() for group in manager.groups.values()]
        if self._digests is not None and not self._is_stopping and not any(group.is_fetching for group in groups):
            self._sources.keep_only([*(group.folder for group in groups), *(i.launch.folder for i in self._leaving)])

    def instance_starting(self, launch: Launch) -> None:
        if group := self._group_of(launch):
            group.check_files()

    async def instance_loaded(self, launch: Launch, config: Config) -> None:
        if group := self._group_of(launch):
            group.config = config
            await retry(group.store_config, "write the catalog")

    async def _store_again(self) -> None:
        for manager in list(self._managers.values()):
            await manager.store_again()

    def briefing(self, launch: Launch) -> dict[str, Any]:
        view = self._catalog.view
        known = (*view.instances(launch.spec.name, launch.version), *self._own_reports.get(launch.spec.name, ()))
        reports = {report.name: report for report in known}
        peers = [r.state for r in reports.values() if r.digest == launch.digest and r.name != launch.name]
        quarantined = {key for member in (*view.members.values(), self._catalog.me) for key in member.quarantined}
        fate, spec = self._fate_of(launch), view.desired.serving.get(launch.spec.name)
        briefing = {
            "is_alone": not {State.READY, State.LOADING} & {*peers},
            "quarantined": sorted(quarantined),
            "fate": fate,
        }
        if (own := reports.get(launch.name)) and own.identity:
            briefing |= {"conflict": conflict(own, reports.values()), "ready_peers": peers.count(State.READY)}
        if spec and fate is Fate.SERVING:
            return {**briefing, "is_paused": False, "is_newest": launch.version == spec.versions[-1]}
        return {**briefing, "is_paused": True}

    def instance_ended(self, instance: InstanceProcess, holdings: Holdings, cause: str) -> None:
        killer = crash_recovery.quarantine(self._role, holdings)
        self._catalog.announce()
        self._brief_all()
        crash_recovery.hand_back(self._role, instance.launch, holdings, killer, cause)

    def instance_sampled(self, launch: Launch, pid: int, vitals: Vitals, notes: dict[str, Any]) -> None:
        self._role.recorder.keep_vitals(launch.name, "instance", launch.spec.name, pid, vitals, notes)

    def instance_metered(self, launch: Launch, usage: dict[str, list[Any]]) -> None:
        self._role.usage.add(launch.spec.name, launch.version, usage.items())

    def _gauges(self) -> Iterator[tuple[str, dict[str, float]]]:
        gpus, uses = self._catalog.me.gpus, self._meter.latest_use() if self._meter else {}
        for instance in self._instances():
            state, slot = instance.report.state, instance.launch.slot
            gauges = {"ready": float(state in (State.READY, State.DRAINING))}
            if slot.kind == "GPU" and slot.device < len(gpus) and (use := uses.get(gpus[slot.device])) is not None:
                gauges |= {"gpus": 1, "gpu_use": use}
            yield instance.launch.spec.name, gauges

    def _beat(self) -> None:
        now = time.monotonic()
        self._launcher.check()
        # Once for all of them, since each announcement has every member of the fleet rebuild its view.
        if sum([instance.check(now) for instance in self._instances()]):
            self.instance_changed()
        for instance in self._instances():
            for subject in () if has_sequences(instance.launch.spec.config) else instance.ledger.read().everything:
                self._bus.send(subject, STILL_WORKING)
        for manager in self._managers.values():
            manager.note_capacity()
            for group in manager.groups.values():
                group.check_config()

    def _say_what_is_held(self, message: Message) -> None:
        ledgers = [
            instance.ledger.read()
            for instance in self._instances()
            if instance.launch.spec.name.encode() == message.data
        ]
        running = [Delivery.parse(subject).sequence for held in ledgers for subject in (*held.running, *held.answered)]
        waiting = [Delivery.parse(subject).sequence for held in ledgers for subject in held.waiting]
        if self._bus.may_answer(message.reply):
            self._bus.send(message.reply, pack([running, waiting]))

    def _live_stats(self) -> Iterator[LiveStats]:
        for instance in self._instances():
            holdings = instance.ledger.read()
            started = holdings.running + holdings.answered
            gauges = {"running": len(started)}
            if in_background := sum(["background" in consumer_of(subject) for subject in started]):
                gauges["in_background"] = in_background
            gauges["loading"] = int(instance.report.state == State.LOADING)
            if (began := instance.ledger.vitals[BUSY_SINCE]) and (age := int(time.monotonic() - began)):
                gauges[BATCH_AGE + instance.launch.name] = age
            yield instance.launch.spec.name, instance.launch.version, gauges, instance.ledger.stats
