"""One worker's instances of one model version, and the files that they load.

While a candidate changes only the instance groups, the instances that it wants run beside those that serve, and the
two share as many as they can. So whichever stays, only the difference is started or stopped.
"""

import asyncio
import dataclasses
from collections.abc import Callable
from itertools import cycle, islice
from typing import NamedTuple

from ...runtime.catalog import Catalog
from ...runtime.logs import log
from ...runtime.nats.bus import retry
from ...runtime.process import cancel, spawn
from ...runtime.storage.stores import StoreError
from ...schemas.config.model_config import Config
from ...schemas.errors import LoadError
from ...schemas.fleet.catalog import InstanceReport, ModelSpec, State
from ..placement import Slot, match_slots
from .instance_process import InstanceProcess
from .model_files import Sources

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 15.0
_BEST_FIRST = (State.READY, State.LOADING, State.TRIPPED, State.FAILED)


class GroupTarget(NamedTuple):
    """The instances that one spec asks of a worker."""

    spec: ModelSpec
    slots: list[Slot]
    size: int


class InstanceGroup:
    def __init__(
        self,
        catalog: Catalog,
        sources: Sources,
        spec: ModelSpec,
        version: int,
        start: Callable[[ModelSpec, int, str, Slot], InstanceProcess],
        dismiss: Callable[[InstanceProcess], None],
        on_change: Callable[[], None],
    ) -> None:
        self.version = version
        # As an instance completed it.
        self.config: Config | None = None
        # Empty until the files are here.
        self.folder = "" if spec.uploaded else sources.in_place(spec.name)
        self.is_fetching = False
        self._catalog, self._sources, self._spec = catalog, sources, spec
        self._start, self._dismiss, self._on_change = start, dismiss, on_change
        self._log = log.bind(model=spec.name, version=version)
        self._target, self._update = GroupTarget(spec, [], 0), GroupTarget(spec, [], 0)
        # The instances of each of those two.
        self._current: list[InstanceProcess] = []
        self._updated: list[InstanceProcess] = []
        self._has_slept = False
        self._is_in_place, self._first_fingerprint = bool(self.folder), ""
        self._without_files = self._report(State.LOADING)
        self._fetching: asyncio.Task[None] | None = None
        self._storing: asyncio.Task[None] | None = None

    def _report(self, state: State, error: str = "") -> InstanceReport:
        return InstanceReport("", self._spec.name, self.version, state, error, digest=self._digest)

    @property
    def _digest(self) -> str:
        return self._spec.digest_for(self.version)

    @property
    def instances(self) -> list[InstanceProcess]:
        return list(dict.fromkeys([*self._current, *self._updated]))

    @property
    def reports(self) -> list[InstanceReport]:
        """Its instances' reports.

        It reads as asleep while it wakes, or a first request would make the model unready.
        """
        if not self.folder:
            report = dataclasses.replace(self._without_files, is_in_candidate=bool(self._update.slots))
            return [report] if self._target.slots or self._update.slots else []
        reports = [instance.report for instance in self.instances]
        is_idle = all(i.report.state == State.LOADING and not i.report.error for i in self._current)
        return [self._report(State.ASLEEP), *reports] if self._has_slept and is_idle else reports

    def follow(self, target: GroupTarget, update: GroupTarget | None = None) -> None:
        """Starts and stops instances to meet the target. `update` is a candidate's, for the same version."""
        is_regrouped, before = target.slots != self._target.slots, self.instances
        self._target, self._update = target, update or GroupTarget(target.spec, [], 0)
        self._has_slept = bool(target.slots) and (self._has_slept or not target.size)
        if self.folder:
            # One that has failed is replaced only for a change, or it would be tried for ever.
            self._current = self._fill(target, _not_failed(before) if is_regrouped else before)
            self._updated = self._fill(self._update, [*self._updated, *_not_failed(self._current)])
        elif not self._fetching and (target.slots or self._update.slots):
            self.is_fetching, self._fetching = True, spawn(self._fetch())
        for instance in dict.fromkeys([*before, *self.instances]):
            instance.report.is_in_candidate = instance in self._updated
            if instance not in self._current and instance not in self._updated:
                self._dismiss(instance)

    def _fill(self, target: GroupTarget, at_hand: list[InstanceProcess]) -> list[InstanceProcess]:
        """The instances for a target: the healthiest of those at hand that fit, and new ones for the rest."""
        at_hand = sorted(dict.fromkeys(at_hand), key=lambda instance: _BEST_FIRST.index(instance.report.state))
        wanted = list(islice(cycle(target.slots), target.size))
        kept, missing = match_slots([instance.launch.slot for instance in at_hand], wanted)
        started = [self._start(target.spec, self.version, self.folder, slot) for slot in missing]
        return [at_hand[position] for position in kept] + started

    def stop(self) -> None:
        for task in (self._fetching, self._storing):
            if task:
                cancel(task)
        self.config = None
        self.follow(GroupTarget(self._spec, [], 0))

    async def _fetch(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            serving = self._catalog.view.desired.serving.get(self._spec.name)
            is_candidate, self.is_fetching = not serving or self._digest not in serving.digests, True
            try:
                self.folder = await self._sources.fetch(self._spec, self.version, must_match=is_candidate)
                self.follow(self._target, self._update)
            # The last two come from a worker that is out of descriptors or threads.
            except (StoreError, OSError, RuntimeError) as error:
                if self._without_files.state != State.ABSENT:
                    self._log.error("cannot fetch the model's files yet; still trying", reason=str(error))
                self._without_files = self._report(State.ABSENT, f"a worker cannot fetch its files: {error}")
            except LoadError as error:
                self._log.error("model failed to load", reason=str(error))
                self._without_files = self._report(State.FAILED, str(error))
            self.is_fetching = False
            self._on_change()
            if self.folder or self._without_files.state == State.FAILED:
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def check_files(self) -> None:
        """Warns if the model's files have been overwritten, since a new instance cannot load the earlier ones."""

        async def check() -> None:
            found = await self._sources.fingerprint_in_place(self._spec.name, self.version)
            self._first_fingerprint = self._first_fingerprint or found
            if found != self._first_fingerprint:
                self._log.warning("the model's files have changed since it was loaded, and a new instance loads them")

        if self._is_in_place and self._spec.fingerprints:
            spawn(check(), is_vital=False)

    async def store_config(self) -> None:
        if self.config:
            await self._catalog.store_config(self._spec, self.version, self.config)

    def check_config(self) -> None:
        """Stores the completed configuration again if the catalog dropped it at an unload that this worker missed."""
        is_missing = self.config and not self._catalog.has_config(self._spec, self.version)
        serving = self._catalog.view.desired.serving.get(self._spec.name)
        if (
            is_missing
            and serving
            and self._digest in serving.digests
            and not (self._storing and not self._storing.done())
        ):
            self._storing = spawn(retry(self.store_config, "write the catalog"))


def _not_failed(instances: list[InstanceProcess]) -> list[InstanceProcess]:
    return [instance for instance in instances if instance.report.state != State.FAILED]
