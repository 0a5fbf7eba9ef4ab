"""The worker: runs the instances that the catalog asks for, and answers for what they hold."""

import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..runtime import jetstream, stats
from ..runtime.bus import BROKER_ERRORS, retry
from ..runtime.envelope import open_envelope
from ..runtime.jetstream import Delivery
from ..runtime.logs import log
from ..runtime.process import spawn
from ..runtime.queues import HAND_BACK, STILL_WORKING, takes_turns
from ..runtime.role import LiveStats, Role
from ..runtime.settings import Settings
from ..scheduler.sequences.service import Sequencer
from ..schemas.catalog import CRASHES_ALLOWED, ModelSpec, State
from ..schemas.config import Config
from ..schemas.errors import Code, InferenceError
from ..schemas.names import escape
from ..schemas.sequences import has_sequences
from .keeper import Keeper
from .launch import Launch
from .ledger import Holdings
from .placement import count_cores, count_gpus, place, threads_each

_MOST_SUSPECTS = 1024


class Supervisor:
    def __init__(
        self, settings: Settings, repository: Path, models: list[str], cpu_fallback: bool, drain_seconds: float
    ) -> None:
        self._role = Role(settings, "worker")
        self._bus, self._catalog = self._role.bus, self._role.catalog
        self._repository, self._models, self._cpu_fallback = repository.absolute(), models, cpu_fallback
        self._digests: dict[str, str] | None = None
        self._keepers: dict[str, list[Keeper]] = {}
        self._leaving: dict[Keeper, asyncio.Task[None]] = {}
        self._configs: dict[tuple[str, int], tuple[ModelSpec, Config]] = {}
        self._is_stopping = False
        self._drain_seconds = drain_seconds
        self._sequencer = Sequencer(self._role)
        self._role.live_stats.append(self._live_stats)
        self._catalog.on_change.append(self._follow_catalog)
        self._catalog.on_heartbeat.append(self._vouch)

    async def run(self) -> None:
        await self._role.join()
        self._bus.on_reconnect.append(lambda: spawn(retry(self._store_configs, "restore the catalog")))

    async def stop(self) -> None:
        self._is_stopping = True
        for model in list(self._keepers):
            self._retire(model)
        self.instance_changed()
        await asyncio.gather(*self._leaving.values())
        self._sequencer.stop()
        await self._role.leave()

    def _serving(self) -> list[Keeper]:
        return [keeper for keepers in self._keepers.values() for keeper in keepers]

    def _follow_catalog(self) -> None:
        specs = self._catalog.view.specs
        if specs is not None and not self._is_stopping:
            wanted = {name: spec for name, spec in specs.items() if not self._models or name in self._models}
            if (digests := {name: spec.digest for name, spec in wanted.items()}) != self._digests:
                self._reconcile(wanted, self._digests or {})
                self._digests = digests
        for keeper in self._serving():
            keeper.brief()

    def _reconcile(self, wanted: dict[str, ModelSpec], digests: dict[str, str]) -> None:
        if unknown := [name for name in self._models if name not in wanted]:
            log.warning("--models names models that the fleet does not have", models=unknown)
        for name in list(self._keepers):
            if name not in wanted or wanted[name].digest != digests[name]:
                self._retire(name)
        gpus = count_gpus()
        placements = {n: place(spec.config, gpus, self._cpu_fallback) for n, spec in wanted.items() if not spec.error}
        instances = sum(len(placement.slots) * len(wanted[name].versions) for name, placement in placements.items())
        threads = threads_each(count_cores(), instances)
        for name, (slots, lacks_gpu) in placements.items():
            if name in self._keepers:
                continue
            if lacks_gpu:
                outcome = "running it on the CPU" if self._cpu_fallback else "not running it without --cpu-fallback"
                log.warning(f"KIND_GPU asks for a GPU that is not here; {outcome}", model=name)
            spec, folder = wanted[name], str(self._repository / name)
            prefix = f"{self._catalog.me.id}/{escape(name)}"
            self._keepers[name] = [
                Keeper(
                    Launch(self._role.settings, spec, version, folder, slot, threads, f"{prefix}/{version}/{index}"),
                    self,
                )
                for version in spec.versions
                for index, slot in enumerate(slots)
            ]
        self.instance_changed()

    def _retire(self, model: str) -> None:
        async def stop(keeper: Keeper) -> None:
            await keeper.stop(self._drain_seconds)
            self._role.stats[model, keeper.launch.version].add(keeper.ledger.stats.row)
            del self._leaving[keeper]
            self.instance_changed()

        for keeper in self._keepers.pop(model):
            self._configs.pop((model, keeper.launch.version), None)
            keeper.report.state = State.DRAINING if keeper.report.state == State.READY else State.ABSENT
            self._leaving[keeper] = spawn(stop(keeper))

    def instance_changed(self) -> None:
        self._catalog.me.instances = [keeper.report for keeper in (*self._serving(), *self._leaving)]
        self._catalog.announce()

    async def instance_loaded(self, launch: Launch, config: Config) -> None:
        if launch.spec.digest == (self._digests or {}).get(launch.spec.name):
            self._configs[launch.spec.name, launch.version] = (launch.spec, config)
            await retry(lambda: self._catalog.store_config(launch.spec, launch.version, config), "write the catalog")

    async def _store_configs(self) -> None:
        for (_, version), (spec, config) in list(self._configs.items()):
            await self._catalog.store_config(spec, version, config)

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
        """Hand back what it held. What it was running will run alone, until a request that kills is found out."""
        suspects, members = self._catalog.me.suspects, self._catalog.view.members.values()
        # Steps stay with their router, which moves them or ends their sequences.
        unfinished = [] if has_sequences(keeper.launch.spec.config) else holdings.everything
        for subject in holdings.running:
            key = Delivery.parse(subject).identity
            crashes = suspects[key] = 1 + max(member.suspects.get(key, 0) for member in (*members, self._catalog.me))
            if crashes >= CRASHES_ALLOWED and len(holdings.running) == 1 and unfinished:
                unfinished.remove(subject)
                spawn(self._give_up_on(keeper, Delivery.parse(subject), cause))
        for key in list(suspects)[:-_MOST_SUSPECTS]:
            del suspects[key]
        self._catalog.announce()
        for other in self._serving():
            other.brief()
        for subject in unfinished:
            self._bus.send(subject, HAND_BACK)
        keeper.ledger.stats.row[stats.HANDED_BACK] += len(unfinished)
        spec = keeper.launch.spec
        for lane in spec.lanes if takes_turns(spec) else ():
            self._bus.send(self._bus.names.turn(spec.name, lane))

    async def _give_up_on(self, keeper: Keeper, delivery: Delivery, cause: str) -> None:
        model = keeper.launch.spec.name
        stream = self._bus.names.stream(model)
        with contextlib.suppress(*BROKER_ERRORS):
            if stored := await jetstream.read(self._bus, stream, seq=delivery.sequence):
                envelope, _ = open_envelope(stored.data, self._role.settings.reply_prefix)
                message = f"model '{model}' died {CRASHES_ALLOWED} times while running this request, last with {cause}"
                envelope.send_failure(self._bus, InferenceError(Code.INTERNAL, message))
                await jetstream.delete(self._bus, stream, delivery.sequence)
                self._role.stats[model, keeper.launch.version].count_failure(Code.INTERNAL, from_model=True)
                log.error("gave up on a request that kills its instance", model=model, request_id=envelope.id)

    def _vouch(self) -> None:
        for keeper in (*self._serving(), *self._leaving):
            for subject in () if has_sequences(keeper.launch.spec.config) else keeper.ledger.read().everything:
                self._bus.send(subject, STILL_WORKING)

    def _live_stats(self) -> Iterator[LiveStats]:
        for keeper in (*self._serving(), *self._leaving):
            holdings = keeper.ledger.read()
            gauges = {"running": len(holdings.running) + len(holdings.answered)}
            yield keeper.launch.spec.name, keeper.launch.version, gauges, keeper.ledger.stats
