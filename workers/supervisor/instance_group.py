"""One worker's instances of one model version, as one spec describes it, and the files that they load."""

import asyncio
from collections.abc import Callable

from ...runtime.catalog import Catalog
from ...runtime.logs import log
from ...runtime.nats.bus import retry
from ...runtime.process import cancel, spawn
from ...runtime.storage.stores import StoreError
from ...schemas.config.model_config import Config
from ...schemas.errors import LoadError
from ...schemas.fleet.catalog import InstanceReport, ModelSpec, State
from ..placement import Slot
from .instance_process import InstanceProcess
from .model_files import Sources

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 15.0


class InstanceGroup:
    def __init__(
        self,
        catalog: Catalog,
        sources: Sources,
        spec: ModelSpec,
        version: int,
        slots: list[Slot],
        start: Callable[[str, Slot], InstanceProcess],
        dismiss: Callable[[InstanceProcess], None],
        on_change: Callable[[], None],
    ) -> None:
        self.slots = slots
        self.instances: list[InstanceProcess] = []
        # As an instance completed it.
        self.config: Config | None = None
        # Empty until the files are here.
        self.folder = "" if spec.uploaded else sources.in_place(spec.name)
        self.is_fetching = bool(slots) and not self.folder
        self._catalog, self._sources, self._spec, self._version = catalog, sources, spec, version
        self._start, self._dismiss, self._on_change = start, dismiss, on_change
        self._log = log.bind(model=spec.name, version=version)
        self._size, self._has_slept = 0, False
        self._is_in_place, self._first_fingerprint = bool(self.folder), ""
        self._without_files = self._report(State.LOADING)
        self._fetching = spawn(self._fetch()) if self.is_fetching else None
        self._storing: asyncio.Task[None] | None = None

    def _report(self, state: State, error: str = "") -> InstanceReport:
        return InstanceReport("", self._spec.name, self._version, state, error, digest=self._digest)

    @property
    def _digest(self) -> str:
        return self._spec.digest_for(self._version)

    @property
    def reports(self) -> list[InstanceReport]:
        """Its instances' reports.

        It reads as asleep while it wakes, or a first request would make the model unready.
        """
        if not self.folder:
            return [self._without_files] if self.slots else []
        reports = [instance.report for instance in self.instances]
        is_asleep = self._has_slept and all(report.state == State.LOADING and not report.error for report in reports)
        return [self._report(State.ASLEEP), *reports] if is_asleep else reports

    def resize(self, size: int) -> None:
        self._size = size
        self._has_slept |= bool(self.slots) and not size
        while len(self.instances) > size:
            self._dismiss(self.instances.pop())
        while self.folder and len(self.instances) < size:
            self.instances.append(self._start(self.folder, self.slots[len(self.instances) % len(self.slots)]))

    def stop(self) -> None:
        for task in (self._fetching, self._storing):
            if task:
                cancel(task)
        self.config = None
        self.resize(0)

    async def _fetch(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            serving = self._catalog.view.desired.serving.get(self._spec.name)
            is_candidate, self.is_fetching = not serving or self._digest not in serving.digests, True
            try:
                self.folder = await self._sources.fetch(self._spec, self._version, must_match=is_candidate)
                self.resize(self._size)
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
            found = await self._sources.fingerprint_in_place(self._spec.name, self._version)
            self._first_fingerprint = self._first_fingerprint or found
            if found != self._first_fingerprint:
                self._log.warning("the model's files have changed since it was loaded, and a new instance loads them")

        if self._is_in_place and self._spec.fingerprints:
            spawn(check(), is_vital=False)

    async def store_config(self) -> None:
        if self.config:
            await self._catalog.store_config(self._spec, self._version, self.config)

    def check_config(self) -> None:
        """Stores the completed configuration again if the catalog dropped it at an unload that this worker missed."""
        is_missing = self.config and not self._catalog.has_config(self._spec, self._version)
        serving = self._catalog.view.desired.serving.get(self._spec.name)
        if (
            is_missing
            and serving
            and self._digest in serving.digests
            and not (self._storing and not self._storing.done())
        ):
            self._storing = spawn(retry(self.store_config, "write the catalog"))
