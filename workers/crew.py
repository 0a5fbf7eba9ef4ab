"""One worker's instances of one model: a fixed number, or as many as the fleet's load asks of it."""

import asyncio
import hashlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..runtime.bell import next_arrival
from ..runtime.bus import retry
from ..runtime.folders import local_folders
from ..runtime.logs import log
from ..runtime.process import cancel, spawn
from ..runtime.role import Role
from ..scheduler.scaling import Damper, share_of
from ..schemas.catalog import InstanceReport, ModelSpec, State
from ..schemas.config import HANG_LIMIT, Config, parameter
from ..schemas.names import escape
from .keeper import Keeper, Owner
from .launch import Launch
from .placement import Slot

_SURVEY_SECONDS = 0.5
_NOTABLE_CHANGE = 1.25


@dataclass(frozen=True)
class WorkerOptions:
    model_repository: list[str]
    repository_cache: Path | None
    models: list[str]
    cpu_fallback: bool
    drain_timeout: float
    hang_timeout: float
    min_instances: int
    # None runs what `instance_group` says.
    max_instances: int | None
    scale_down_delay: float


class Crew:
    def __init__(
        self,
        role: Role,
        options: WorkerOptions,
        spec: ModelSpec,
        slots: list[Slot],
        threads: int,
        owner: Owner,
        dismiss: Callable[[Keeper], None],
    ) -> None:
        self.spec = spec
        self.configs: dict[int, Config] = {}
        self._role, self._options, self._slots, self._threads = role, options, slots, threads
        self._owner, self._dismiss = owner, dismiss
        self._by_version: dict[int, list[Keeper]] = {version: [] for version in spec.versions}
        self._numbers = {version: itertools.count() for version in spec.versions}
        self._stored_capacity = 0.0
        self._has_slept = False
        self.bounds = [options.min_instances, options.max_instances] if options.max_instances and slots else None
        self._scaling = spawn(self._scale(*self.bounds)) if self.bounds else None
        self._resize(self._first_size(self.bounds[0]) if self.bounds else len(slots))

    @property
    def keepers(self) -> list[Keeper]:
        return [keeper for keepers in self._by_version.values() for keeper in keepers]

    @property
    def reports(self) -> list[InstanceReport]:
        """A version reads as asleep until it has woken, or its first request would make a ready model unready."""
        asleep = [
            InstanceReport("", self.spec.name, version, State.ASLEEP)
            for version, keepers in self._by_version.items()
            if self._has_slept and all(k.report.state == State.LOADING and not k.report.error for k in keepers)
        ]
        return [*asleep, *(keeper.report for keeper in self.keepers)]

    def disband(self) -> None:
        if self._scaling:
            cancel(self._scaling)
        self.bounds = None
        self._resize(0)

    def _first_size(self, least: int) -> int:
        """Callers ask for a model's inputs before they call it, so one that does not write them down loads once."""
        is_described = all(
            (self.spec.name, version) in self._role.catalog.view.configs for version in self.spec.versions
        )
        return max(least, 0 if is_described or (self.spec.config["input"] and self.spec.config["output"]) else 1)

    def _resize(self, size: int) -> None:
        self._has_slept |= bool(self.bounds) and not size
        for version, keepers in self._by_version.items():
            while len(keepers) > size:
                self._dismiss(keepers.pop())
            while len(keepers) < size:
                keepers.append(self._start(version, self._slots[len(keepers) % len(self._slots)]))

    def _start(self, version: int, slot: Slot) -> Keeper:
        spec, own_limit = self.spec, parameter(self.spec.config, HANG_LIMIT)
        name = f"{self._role.catalog.me.id}/{escape(spec.name)}/{version}/{next(self._numbers[version])}"
        folder = str(local_folders(self._options.model_repository)[0] / spec.name)
        launch = Launch(self._role.settings, spec, version, folder, slot, self._threads, name)
        return Keeper(launch, self._owner, int(own_limit) / 1e6 if own_limit else self._options.hang_timeout)

    async def _scale(self, least: int, most: int) -> None:
        damper, keepers = Damper(self._options.scale_down_delay), self._by_version[self.spec.versions[-1]]
        was_quiet = False
        while True:
            wanted = await self._wanted()
            # The survey can swallow the cancellation of a crew that is disbanded.
            if not self.bounds or self._cannot_load():
                return
            # Until the last new instance serves, the queue says nothing about whether it is enough.
            is_loading = any(keeper.report.state == State.LOADING for keeper in keepers)
            share = len(keepers) if is_loading or wanted is None else self._share_of(wanted)
            size = damper.follow(min(max(share, least), most), time.monotonic())
            if size != len(keepers):
                log.info("scaling", model=self.spec.name, instances=size, wanted_in_fleet=wanted)
                self._resize(size)
                self._owner.instance_changed()
            is_quiet = wanted == 0 and size == least
            # Twice, since a request is heard before it is stored or counted.
            if is_quiet and was_quiet:
                await next_arrival(self._role.bus, self.spec.name)
                was_quiet = False
            else:
                await asyncio.sleep(_SURVEY_SECONDS)
                was_quiet = is_quiet

    def _cannot_load(self) -> bool:
        """Putting it to sleep would call it ready. One that has loaded before is tried again after its next sleep."""
        return not self.configs and {keeper.report.state for keeper in self.keepers} == {State.FAILED}

    async def _wanted(self) -> int | None:
        signals = (await self._role.survey.take([self.spec.name])).signals
        return signals[0].wanted_instances if signals else None

    def _share_of(self, wanted: int) -> int:
        catalog, name, version = self._role.catalog, self.spec.name, self.spec.versions[-1]
        bounds = {}
        for member in {**catalog.view.members, catalog.me.id: catalog.me}.values():
            reports = [report for report in member.instances if (report.model, report.version) == (name, version)]
            is_able = member is catalog.me or not any(r.state in (State.FAILED, State.TRIPPED) for r in reports)
            if name not in member.bounds:
                wanted -= sum(report.state == State.READY for report in reports)
            elif is_able:
                bounds[self._turn_of(member.id)] = tuple(member.bounds[name])
        return share_of(wanted, self._turn_of(catalog.me.id), bounds)

    def _turn_of(self, worker: str) -> str:
        """Orders the workers differently for each model, so that the first instances of all do not land on one."""
        return hashlib.sha256(f"{worker}/{escape(self.spec.name)}".encode()).hexdigest()

    def note_capacity(self) -> None:
        """Stored in the catalog, for autoscalers to size the fleet by when no instance runs."""
        known = [k.report.capacity for k in self._by_version[self.spec.versions[-1]] if k.report.capacity]
        capacity = sum(known) / len(known) if known else 0.0
        if capacity and not 1 / _NOTABLE_CHANGE < self._stored_capacity / capacity < _NOTABLE_CHANGE:
            self._stored_capacity = capacity
            spawn(retry(self._store_capacity, "write the catalog"))

    async def _store_capacity(self) -> None:
        await self._role.catalog.store_capacity(self.spec, self._stored_capacity)

    async def store_again(self) -> None:
        if self._stored_capacity:
            await self._store_capacity()
        for version, config in list(self.configs.items()):
            await self._role.catalog.store_config(self.spec, version, config)
