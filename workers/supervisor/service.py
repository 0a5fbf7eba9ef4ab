"""The worker: runs the instances that the catalog asks for, and answers for what they hold."""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Set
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
from ...runtime.telemetry.kernel import count_cores
from ...runtime.telemetry.recorder import BATCH_AGE
from ...runtime.telemetry.vitals import Vitals
from ...scheduler.leadership import Leadership
from ...scheduler.policy.identity import conflict
from ...scheduler.policy.memory.demand import Need
from ...scheduler.repository.declaring import restore
from ...schemas.config.model_config import Config
from ...schemas.config.sequences import has_sequences
from ...schemas.fleet.catalog import DesiredState, InstanceReport, ModelSpec, State
from ...schemas.wire.messages import pack
from ...schemas.wire.names import escape
from ..launch import Fate, Launch
from ..ledger import BUSY_SINCE, Holdings
from ..placement import Slot, threads_each
from ..shared_weights import remove_unused_weights
from . import crash_recovery
from .gpu_meter import GpuMeter
from .gpus import find_gpus, may_have_gpus
from .health import TimeLimits
from .instance_group import Demand, InstanceGroup
from .instance_process import InstanceProcess
from .launcher import Launcher
from .memory.footprints import GPU
from .memory.manager import MemoryManager
from .memory.measuring import HOST
from .model_files import Sources
from .model_manager import WorkerOptions
from .model_set import ModelSet
from .rate_limiter import RateLimiter


async def _tidy_shared_weights() -> None:
    # The worker may be out of threads.
    with contextlib.suppress(RuntimeError):
        await in_thread(lambda _: remove_unused_weights())


class Supervisor:
    def __init__(self, settings: Settings, options: WorkerOptions) -> None:
        self._role, self._options = Role(settings, "worker"), options
        self._bus, self._catalog = self._role.bus, self._role.catalog
        self._sources = Sources(self._bus, options.model_repository, options.model, options.repository_cache)
        self._desired: DesiredState | None = None
        self._numbers: dict[tuple[str, int], Iterator[int]] = defaultdict(itertools.count)
        self._launcher = Launcher()
        self._limiter = RateLimiter(options.rate_limit, options.rate_limit_resource, self._callees_of)
        flags = {HOST: options.memory_budget, GPU: options.gpu_memory_budget}
        self._memory = MemoryManager(self._role, self, {kind: size for kind, size in flags.items() if size})
        self._models = ModelSet(
            self._role, options, self._memory.footprints, self._new_group, self._still_running, self.instance_changed
        )
        self._managers = self._models.managers
        # The digests of the versions that have served here.
        self._proven: set[str] = set()
        self._announcement_is_due = self._has_unused_copies = False
        # By model, as last announced.
        self._own_reports: dict[str, list[InstanceReport]] = {}
        self._leaving: dict[InstanceProcess, asyncio.Task[None]] = {}
        self._stop_by = inf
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
        await self._models.waker.start()
        await self._leadership.start()
        # A worker that was killed has left its copies.
        await _tidy_shared_weights()

    def _restore(self, _: Message) -> None:
        spawn(retry(lambda: restore(self._role), "restore the queues"))

    async def stop(self) -> None:
        """Drains every instance. A model stays for as long as another one here may call it."""
        self._models.is_stopping, self._stop_by = True, time.monotonic() + self._options.drain_timeout
        self._catalog.me.loads_on_demand = False
        for model in self._models.specs.keys() - self._managers.keys():
            self._models.remove(model)
        while self._managers or self._leaving:
            self._changed.clear()
            for model in self._not_called() if time.monotonic() < self._stop_by else list(self._managers):
                self._models.remove(model)
            for instance in self._leaving:
                instance.kill_after(max(0, self._stop_by - time.monotonic()))
            self._announce()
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
        self._memory.replan()
        spec = self._models.specs.get(model)
        if spec and self._models.is_stopping and time.monotonic() < self._stop_by:
            for version in self._models.sleeping(model):
                self._models.wake(spec, version, Demand.now(Need.LIVE))
            self._changed.set()

    def _serving(self) -> list[InstanceProcess]:
        return [instance for manager in self._managers.values() for instance in manager.instances]

    def _instances(self) -> list[InstanceProcess]:
        return [*self._serving(), *self._leaving]

    def _follow_catalog(self) -> None:
        view = self._catalog.view
        # Before the revision is announced, so that a replaced instance has stopped pulling by then.
        self._brief_all(self._catalog.changed)
        if view.specs is not None and view.desired is not self._desired and not self._models.is_stopping:
            self._desired, self._has_unused_copies = view.desired, True
            self._models.follow(view.desired)
            self._memory.footprints.keep_only(digests := self._models.digests or set())
            self._proven &= digests
            self._sources.follow(view.desired, digests)
        if self._catalog.me.revision != view.desired.revision:
            self._catalog.me.revision = view.desired.revision
            self._announce()

    def _brief_all(self, models: Set[str] | None = None) -> None:
        for instance in self._instances():
            if models is None or instance.launch.spec.name in models:
                instance.brief()

    def _new_group(self, spec: ModelSpec, version: int) -> InstanceGroup:
        return InstanceGroup(self._catalog, self._sources, spec, version, self)

    def group_lacks(self, group: InstanceGroup) -> None:
        self._memory.follow(group)

    def group_changed(self, group: InstanceGroup) -> None:
        self._models.settle(group.model)

    def _still_running(self, model: str, version: int) -> int:
        held = [i.ledger.read() for i in self._leaving if (i.launch.spec.name, i.launch.version) == (model, version)]
        return sum(len(own.running) + len(own.answered) for own in held)

    def start_instance(self, spec: ModelSpec, version: int, folder: str, slot: Slot) -> InstanceProcess:
        name = f"{self._catalog.me.id}/{escape(spec.name)}/{version}/{next(self._numbers[spec.name, version])}"
        # Instances of one model are busy together. Other models take cores only while they are busy: see `CoreShares`.
        peers = self._options.max_instances or len(self._models.place(spec).slots)
        threads = 1 if self._models.is_stopping else threads_each(count_cores(), peers)
        is_limited, refusal = (
            bool(self._limiter.needs(spec, slot)),
            self._limiter.refusal(spec, self._models.place(spec).slots),
        )
        sharing = peers > 1, self._options.memory_budget, self._options.gpu_memory_budget
        launch = Launch(self._role.settings, spec, version, folder, slot, threads, name, is_limited, *sharing)
        limits = TimeLimits.of(spec.config, self._options.hang_timeout)
        instance = InstanceProcess(launch, self, self._launcher, limits, refusal, self._has_slept(launch))
        if is_limited and not refusal:
            self._limiter.add(instance)
            instance.when_done(self._limiter.remove)
        return instance

    def _has_slept(self, launch: Launch) -> bool:
        """Whether this wakes a version that has served here. Its load may then fail for a passing reason."""
        group, serving = self._group_of(launch), self._models.specs.get(launch.spec.name)
        is_waking = group and group.demand and group.demand.is_quiet and not group.has_instance
        return bool(is_waking and serving and serving.digest == launch.spec.digest and launch.digest in self._proven)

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

    def dismiss(self, instance: InstanceProcess) -> None:
        """Drains an instance. Unless the worker is stopping, it may take as long as its work does."""

        async def see_out() -> None:
            await instance.wait()
            if instance.launch.has_peers:
                await _tidy_shared_weights()
            self._role.stats[instance.launch.spec.name, instance.launch.version].add(instance.ledger.stats.used_slots())
            del self._leaving[instance]
            instance.ledger.close()
            self._has_unused_copies |= instance.launch.digest not in (self._models.digests or ())
            self._changed.set()
            self.instance_changed()

        self._memory.instance_leaves(instance)
        instance.drain()
        self._leaving[instance] = spawn(see_out())

    def instance_changed(self) -> None:
        """Announces the instances, once the events at hand have all been heard."""
        if not self._announcement_is_due:
            self._announcement_is_due = True
            asyncio.get_running_loop().call_soon(lambda: self._announcement_is_due and self._announce())

    def _announce(self) -> None:
        if not self._models.is_stopping:
            self._models.start_more(self._memory.wanting)
        self._announcement_is_due, me, managers = False, self._catalog.me, self._managers
        me.instances = [
            *(r for manager in managers.values() for r in manager.reports),
            *(i.report for i in self._leaving),
        ]
        self._own_reports = {}
        for report in me.instances:
            self._own_reports.setdefault(report.model, []).append(report)
        me.bounds = {name: manager.bounds for name, manager in managers.items() if manager.bounds}
        self._catalog.announce()
        if self._has_unused_copies and not self._models.is_stopping:
            self._remove_unused_copies()

    def _remove_unused_copies(self) -> None:
        is_fetching = any(group.is_fetching for manager in self._managers.values() for group in manager.groups.values())
        if self._models.digests is not None and not is_fetching:
            self._has_unused_copies = False
            self._sources.keep_only(self._models.digests, [instance.launch.folder for instance in self._leaving])

    def instance_starting(self, launch: Launch) -> None:
        self._memory.account.begin_load(launch.name)

    async def check_files(self, launch: Launch) -> None:
        await self._sources.check_in_place(launch.spec, launch.version)

    async def instance_loaded(self, launch: Launch, config: Config | None) -> None:
        """There is no `config` while another model has this one's name."""
        await self._sources.note_load(launch.spec, launch.version)
        await self._memory.instance_loaded(launch.name)
        if config and (group := self._group_of(launch)):
            group.config = config
            self._proven.add(launch.digest)
            if self._catalog.view.completed.get(launch.digest) != config:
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
            return {
                **briefing,
                "is_paused": self._memory.holds_back(launch.name),
                "is_newest": launch.version == spec.versions[-1],
            }
        return {**briefing, "is_paused": True}

    def instance_ended(self, instance: InstanceProcess, holdings: Holdings, cause: str) -> None:
        killer = crash_recovery.quarantine(self._role, holdings)
        if holdings.running:
            self._announce()
            self._brief_all()
        else:
            self.instance_changed()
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
        self._memory.beat()
        self._models.yield_to_others()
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
