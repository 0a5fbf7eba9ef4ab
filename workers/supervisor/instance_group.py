"""One worker's instances of one model version, and the files that they load.

While a candidate changes only the instance groups, the instances that it wants run beside those that serve, and the
two share as many as they can. So whichever stays, only the difference is started or stopped.

A group starts no instance by itself. It says which it lacks, and the memory manager starts each once there is room.
"""

import asyncio
import dataclasses
import time
from itertools import cycle, islice
from math import inf
from typing import NamedTuple, Protocol

from ...runtime.catalog import Catalog
from ...runtime.logs import log
from ...runtime.nats.bus import retry
from ...runtime.process import cancel, spawn
from ...runtime.storage.stores import StoreError
from ...scheduler.policy.memory.demand import Need
from ...schemas.config.model_config import Config, backend_of
from ...schemas.errors import LoadError
from ...schemas.fleet.catalog import InstanceReport, ModelSpec, State
from ..placement import Slot, match_slots
from .instance_process import InstanceProcess
from .model_files import Sources
from .replaced_files import FilesReplaced

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 15.0
_BEST_FIRST = (State.READY, State.LOADING, State.TRIPPED, State.FAILED)


class GroupTarget(NamedTuple):
    """The instances that one spec asks of a worker."""

    spec: ModelSpec
    slots: list[Slot]
    size: int


class Demand(NamedTuple):
    """Why a version is awake."""

    need: Need
    since: float
    # The requests that wait for it, and the oldest one's deadline.
    backlog: int = 0
    deadline: float = inf
    # Whether it reads as ready while it loads, as a sleeping model must, or a first request would make it unready.
    is_quiet: bool = False
    # Whether it loads whatever becomes of its queue.
    is_kept: bool = False

    @classmethod
    def now(cls, need: Need, *, is_quiet: bool = False) -> "Demand":
        return cls(need, time.monotonic(), is_quiet=is_quiet, is_kept=need is not Need.SPARE)


class GroupHost(Protocol):
    def start_instance(self, spec: ModelSpec, version: int, folder: str, slot: Slot) -> InstanceProcess: ...
    def dismiss(self, instance: InstanceProcess) -> None: ...
    def group_lacks(self, group: "InstanceGroup") -> None: ...
    def instance_changed(self) -> None: ...


class InstanceGroup:
    def __init__(self, catalog: Catalog, sources: Sources, spec: ModelSpec, version: int, host: GroupHost) -> None:
        self.model, self.version, self.digest = spec.name, version, spec.digest_for(version)
        self.backend = backend_of(spec.config)
        # As an instance completed it.
        self.config: Config | None = None
        # Empty until the files are here.
        self.folder = "" if spec.uploaded else sources.in_place(spec.name)
        self.is_in_place, self.is_fetching = bool(self.folder), False
        # None while it sleeps.
        self.demand: Demand | None = None
        # The slots that want an instance, and why the first cannot have one.
        self.missing: list[Slot] = []
        self.refusal = self.memory_held_by = ""
        # Instances that take nothing new, so that they can be evicted.
        self.closed: set[InstanceProcess] = set()
        self._catalog, self._sources, self._spec, self._host = catalog, sources, spec, host
        self._log = log.bind(model=spec.name, version=version)
        self._target, self._update = GroupTarget(spec, [], 0), GroupTarget(spec, [], 0)
        # The instances of each of those two.
        self._current: list[InstanceProcess] = []
        self._updated: list[InstanceProcess] = []
        self._missing_in_update: list[Slot] = []
        self._is_without_room = False
        self._without_files = self._report(State.LOADING)
        self._fetching: asyncio.Task[None] | None = None
        self._storing: asyncio.Task[None] | None = None

    def _report(self, state: State, error: str = "", *, is_in_candidate: bool = False) -> InstanceReport:
        report = InstanceReport("", self.model, self.version, state, error, digest=self.digest)
        report.is_in_candidate = is_in_candidate
        return report

    @property
    def instances(self) -> list[InstanceProcess]:
        return list(dict.fromkeys([*self._current, *self._updated]))

    @property
    def has_instance(self) -> bool:
        return bool(self._current or self._updated)

    @property
    def is_in_use(self) -> bool:
        return bool(self.demand and self.demand.backlog) or any(i.report.capacity for i in self._current)

    @property
    def reports(self) -> list[InstanceReport]:
        is_updated = bool(self._update.slots)
        if not (self._target.slots or is_updated):
            return []
        if self.demand and (self.refusal or self._without_files.error):
            failure = self._report(State.FAILED, self.refusal) if self.refusal else self._without_files
            return [dataclasses.replace(failure, is_in_candidate=is_updated)]
        reports = [
            dataclasses.replace(instance.report, state=State.DRAINING) if instance in self.closed else instance.report
            for instance in self.instances
        ]
        if self.demand and (self.missing or not self.folder):
            is_in_candidate = bool(self._missing_in_update) if self.folder else is_updated
            if self.has_instance or is_in_candidate or not (self.folder and self.demand.is_quiet):
                reports.append(self._report(State.LOADING, is_in_candidate=is_in_candidate))
        is_unloaded = all(
            i in self.closed or not (i.report.error or i.report.state == State.READY) for i in self._current
        )
        is_asleep = is_unloaded and (not self.demand or self.demand.is_quiet or self.closed or not self._target.size)
        # A candidate for which there is no more room has nothing left to prove.
        if is_asleep or (is_updated and not (self._updated or self._missing_in_update) and self.folder):
            reports.insert(0, self._report(State.ASLEEP, is_in_candidate=is_updated and not self._updated))
            reports[0].memory_held_by = self.memory_held_by
        return reports

    def follow(self, target: GroupTarget, update: GroupTarget | None = None) -> None:
        """Stops instances, and asks for others, to meet the target. `update` is a candidate's, for the same version."""
        update, is_regrouped = update or GroupTarget(target.spec, [], 0), target.slots != self._target.slots
        self._is_without_room &= (target[1:], update[1:]) == (self._target[1:], self._update[1:])
        self._target, self._update = target, update
        # One that has failed is replaced only for a change, or it would be tried for ever.
        self._arrange(_not_failed(self.instances) if is_regrouped else self.instances)

    def wake(self, demand: Demand | None) -> None:
        """With None, it goes to sleep."""
        self.demand, self._is_without_room = demand, False
        self._arrange(self.instances)

    def start(self, slot: Slot) -> InstanceProcess:
        """Starts an instance in one of the `missing` slots."""
        is_for_update = slot in self._missing_in_update and self.missing.count(slot) == self._missing_in_update.count(
            slot
        )
        spec = self._update.spec if is_for_update else self._target.spec
        instance = self._host.start_instance(spec, self.version, self.folder, slot)
        self._arrange([*self.instances, instance], instance)
        return instance

    def evict(self, instance: InstanceProcess, *, is_wanted_again: bool) -> None:
        self._arrange([other for other in self.instances if other is not instance])
        if not is_wanted_again:
            self.decline()

    def decline(self) -> None:
        """Makes do with the instances that it has. With none, it goes to sleep."""
        self._is_without_room, self.demand = self.has_instance, self.demand if self.has_instance else None
        self._arrange(self.instances)

    def ask_again(self) -> None:
        """Asks once more for the instances for which there was no room."""
        if self._is_without_room:
            self.wake(self.demand)

    def _arrange(self, at_hand: list[InstanceProcess], new: InstanceProcess | None = None) -> None:
        before, is_awake = self.instances, bool(self.demand and self.folder)
        kept = [instance for instance in self._updated if instance in at_hand]
        self._current, missing = _fill(self._target, at_hand, is_awake)
        at_hand = [*kept, *_not_failed(self._current), *([new] if new else [])]
        self._updated, self._missing_in_update = _fill(self._update, at_hand, is_awake)
        self.missing = [*missing, *match_slots(missing, self._missing_in_update)[1]]
        if self._is_without_room:
            self.missing, self._missing_in_update = [], []
        if not self.missing:
            self.refusal = self.memory_held_by = ""
        if self.demand and not (self.folder or self._fetching) and (self._target.slots or self._update.slots):
            self.is_fetching, self._fetching = True, spawn(self._fetch())
        for instance in dict.fromkeys([*before, *self.instances]):
            instance.report.is_in_candidate = instance in self._updated
            if instance not in self._current and instance not in self._updated:
                self.closed.discard(instance)
                self._host.dismiss(instance)
        self._host.group_lacks(self)

    def stop(self) -> None:
        for task in (self._fetching, self._storing):
            if task:
                cancel(task)
        self.config, self.is_fetching = None, False
        self.wake(None)

    async def _fetch(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            serving = self._catalog.view.desired.serving.get(self._spec.name)
            is_candidate, self.is_fetching = not serving or self.digest not in serving.digests, True
            try:
                self.folder = await self._sources.fetch(self._spec, self.version, must_match=is_candidate)
                self._without_files = self._report(State.LOADING)
                self._arrange([])
            except FilesReplaced as error:
                state, pause = State.TRIPPED if error.is_refusal else State.LOADING, error.pause
                self._without_files = self._report(state, str(error))
            # The last two come from a worker that is out of descriptors or threads.
            except (StoreError, OSError, RuntimeError) as error:
                if self._without_files.state != State.ABSENT:
                    self._log.error("cannot fetch the model's files yet; still trying", reason=str(error))
                self._without_files = self._report(State.ABSENT, f"a worker cannot fetch its files: {error}")
            except LoadError as error:
                self._log.error("model failed to load", reason=str(error))
                self._without_files = self._report(State.FAILED, str(error))
            self.is_fetching = False
            self._host.instance_changed()
            if self.folder or self._without_files.state == State.FAILED:
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def count_bytes(self) -> int:
        return self._sources.bytes_in(self.folder, self.model, self.version)

    async def store_config(self, *, if_missing: bool = False) -> None:
        if self.config:
            await self._catalog.store_config(self._spec, self.version, self.config, if_missing=if_missing)

    def check_config(self) -> None:
        """Stores the completed configuration again if the catalog dropped it at an unload that this worker missed."""
        is_missing = self.config and not self._catalog.has_config(self._spec, self.version)
        serving = self._catalog.view.desired.serving.get(self._spec.name)
        if (
            is_missing
            and serving
            and self.digest in serving.digests
            and not (self._storing and not self._storing.done())
        ):
            self._storing = spawn(retry(self.store_config, "write the catalog"))


def _fill(
    target: GroupTarget, at_hand: list[InstanceProcess], is_awake: bool
) -> tuple[list[InstanceProcess], list[Slot]]:
    """The healthiest instances at hand that fit a target, and the slots that are left."""
    at_hand = sorted(dict.fromkeys(at_hand), key=lambda instance: _BEST_FIRST.index(instance.report.state))
    wanted = list(islice(cycle(target.slots), target.size if is_awake else 0))
    kept, missing = match_slots([instance.launch.slot for instance in at_hand], wanted)
    return [at_hand[position] for position in kept], missing


def _not_failed(instances: list[InstanceProcess]) -> list[InstanceProcess]:
    return [instance for instance in instances if instance.report.state != State.FAILED]
