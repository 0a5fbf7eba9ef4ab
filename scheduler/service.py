"""The scheduler: makes the queues and the catalog match the repository, and tends the queues while it leads."""

import asyncio
import hashlib
from dataclasses import dataclass
from pathlib import Path

from ..runtime import jetstream, queues
from ..runtime.bus import retry
from ..runtime.clock import BrokerClock
from ..runtime.folders import local_folders
from ..runtime.logs import log
from ..runtime.process import cancel, spawn
from ..runtime.queues import Storage
from ..runtime.role import Role
from ..runtime.settings import Settings
from ..schemas.catalog import ModelSpec
from ..schemas.messages import pack
from .cancellations import Cancellations
from .declaring import declare
from .leadership import Leadership
from .repository import read_repository
from .sweeper import Sweeper


@dataclass(frozen=True)
class SchedulerOptions:
    model_repository: list[str]
    repository_cache: Path | None
    model_control_mode: str
    load_model: list[str]
    repository_poll_secs: float
    default_timeout: float
    queue_storage: str
    queue_replicas: int
    max_queue_bytes: int


class Scheduler:
    """Where schedulers' repositories differ, the newest scheduler's counts, for as long as it runs."""

    def __init__(self, settings: Settings, options: SchedulerOptions) -> None:
        self._role = Role(settings, "scheduler")
        self._bus, self._catalog = self._role.bus, self._role.catalog
        self._storage = Storage(options.queue_storage, options.queue_replicas, options.max_queue_bytes)
        self._specs = read_repository(local_folders(options.model_repository)[0], options.default_timeout)
        self._digests = {spec.name: spec.digest for spec in self._specs}
        self._catalog.me.repository = hashlib.sha256(pack(self._digests)).hexdigest()[:16]
        self._leadership = Leadership(self._role)
        self._must_declare = asyncio.Event()
        self._retiring: asyncio.Task[None] | None = None
        self._has_warned = False

    async def run(self) -> None:
        await self._role.join()
        # The broker may have come back empty.
        self._bus.on_reconnect.append(lambda: self._is_newest() and self._must_declare.set())
        await self._leadership.start()
        await self._declare()
        log.info("scheduler is ready", models=len(self._specs))
        self._catalog.on_heartbeat.append(self._compare_repositories)
        while True:
            await self._must_declare.wait()
            await self._declare()

    async def stop(self) -> None:
        self._leadership.stop()
        await self._role.leave()

    async def _declare(self) -> None:
        self._must_declare.clear()
        await retry(lambda: declare(self._role, self._storage, self._specs), "create the queues")

    def _is_newest(self) -> bool:
        me, members = self._catalog.me, self._catalog.view.members.values()
        return all((other.started_at, other.id) <= (me.started_at, me.id) for other in members if other.repository)

    def _compare_repositories(self) -> None:
        view, mine = self._catalog.view, self._catalog.me.repository
        if {name: spec.digest for name, spec in (view.specs or {}).items()} != self._digests:
            self._stop_retiring()
            if self._is_newest():
                self._must_declare.set()
            elif not self._has_warned:
                self._has_warned = True
                log.warning("a newer scheduler has announced a different repository, which counts while it runs")
        elif self._catalog.has_heard_everyone and all(m.repository in ("", mine) for m in view.members.values()):
            self._has_warned = False
            self._retiring = self._retiring or spawn(retry(self._retire_queues, "remove unused queues"))
        else:
            self._stop_retiring()

    def _stop_retiring(self) -> None:
        """Another scheduler may want the very queue that is being removed."""
        if self._retiring:
            cancel(self._retiring)
        self._retiring = None

    async def _retire_queues(self) -> None:
        """What is still queued for a model that has left the repository is told so."""
        for model in await queues.queued_models(self._bus) - self._digests.keys():
            if model not in (self._catalog.view.specs or {}):
                await Sweeper(self._role, BrokerClock(self._bus), ModelSpec(model), Cancellations()).sweep_until_empty()
            # It may have come back meanwhile.
            if model not in (self._catalog.view.specs or {}):
                await jetstream.find(self._bus, f"STREAM.DELETE.{self._bus.names.stream(model)}")
                log.info("removed the queue of a model that is not in the repository", model=model)
