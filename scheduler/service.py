"""The scheduler: keeps the desired state in step with the repositories, and tends the queues while it leads."""

import asyncio
import dataclasses
import itertools
import threading
from dataclasses import dataclass
from pathlib import Path

from ..runtime.logs import log
from ..runtime.nats.stream_setup import Storage
from ..runtime.process import StartError, first_of, spawn
from ..runtime.role import Role
from ..runtime.settings import Settings
from ..runtime.storage.named import open_named
from ..runtime.storage.stores import StoreError, in_thread
from ..schemas.fleet.catalog import DesiredState, ModelSpec, digest_of
from .leadership import Leadership
from .policy import rollout
from .repository.choices import Choices
from .repository.control import ModelControl
from .repository.reading import Repositories
from .repository.registrar import Registrar
from .repository.tidying import Tidier

# For the other members to answer a newcomer.
_LISTEN_SECONDS = 0.3
_SECOND_LOOK_SECONDS = _STORE_RETRY_SECONDS = 2.0


@dataclass(frozen=True)
class SchedulerOptions:
    model_repository: list[str]
    model: list[str]
    repository_cache: Path | None
    model_control_mode: str
    load_model: list[str]
    repository_poll_secs: float
    default_timeout: float
    queue_storage: str
    queue_replicas: int
    max_queue_bytes: int
    max_idle_queues: int
    model_config_name: str
    backend_config: list[str]


class Scheduler:
    """Writes the desired state while it is the newest scheduler, so its repositories win over those of older ones."""

    def __init__(self, settings: Settings, options: SchedulerOptions) -> None:
        self._options, self._mode = options, options.model_control_mode
        choices = Choices(options.model_config_name, options.backend_config, settings.backend_directory)
        for warning in choices.check():
            log.warning(warning)
        self._named = open_named(options.model)
        self._repositories = Repositories(
            options.model_repository,
            options.repository_cache,
            settings.namespace,
            options.default_timeout,
            follows_files=self._mode != "none",
            choices=choices,
            named=self._named,
        )
        self._role = Role(settings, "scheduler")
        self._catalog = self._role.catalog
        storage = Storage(
            options.queue_storage, options.queue_replicas, options.max_queue_bytes, options.max_idle_queues
        )
        self._registrar = Registrar(self._role, storage, self._wish)
        self._leadership = Leadership(self._role)
        self._control = ModelControl(self._role, self._registrar, self._repositories)
        # What the repositories hold, except in explicit mode, where the desired state says what is wanted.
        self._specs: dict[str, ModelSpec] = {}
        self._has_warned = False

    async def run(self) -> None:
        await self._role.join()
        await self._leadership.start()
        await self._read_at_start()
        await self._control.start()
        self._announce_models()
        is_explicit = self._mode == "explicit"
        if is_explicit or self._catalog.view.specs is not None:
            await asyncio.sleep(_LISTEN_SECONDS)
        if is_explicit:
            await self._recover_desired_state()
        wanted = [*self._options.load_model, *(model.name for model in self._named)]
        await self._registrar.start(await self._control.at_start(wanted) if is_explicit else None)
        spawn(self._say_when_ready())
        self._catalog.on_heartbeat.append(self._warn_of_a_rival)
        polling = [self._poll()] if self._mode == "poll" else []
        await first_of(self._registrar.run(), Tidier(self._role, self._registrar).run(), *polling)

    async def _say_when_ready(self) -> None:
        await self._leadership.wait_until_requests_are_heard()
        log.info("scheduler is ready", models=len(self._catalog.view.desired.serving))

    async def stop(self) -> None:
        self._leadership.stop()
        await self._role.leave()

    async def _read_at_start(self) -> None:
        def read(stop: threading.Event) -> None:
            if self._mode == "explicit":
                self._repositories.require_all()
            else:
                self._specs = self._repositories.read_all(stop)

        for tries in itertools.count():
            try:
                return await in_thread(read)
            except StoreError as error:
                if error.is_refusal:
                    raise StartError(f"--model-repository: {error}") from None
                if not tries:
                    log.warning("waiting for a repository", reason=str(error))
            await asyncio.sleep(_STORE_RETRY_SECONDS)

    async def _recover_desired_state(self) -> None:
        """Has workers restore the desired state, where the broker was emptied and the last scheduler has gone."""
        catalog, bus = self._catalog, self._role.bus
        while catalog.view.specs is None and any(member.revision for member in catalog.view.members.values()):
            bus.send(bus.names.internal("restore"))
            await catalog.next_change(_STORE_RETRY_SECONDS)

    async def _poll(self) -> None:
        while True:
            seconds = self._options.repository_poll_secs
            await asyncio.sleep(min(seconds, _SECOND_LOOK_SECONDS) if self._repositories.unsettled else seconds)
            specs = await in_thread(self._repositories.poll)
            if specs != self._specs:
                self._specs = specs
                self._announce_models()
                self._registrar.wake()

    def _announce_models(self) -> None:
        self._catalog.me.repository = digest_of([self._mode == "explicit", sorted(self._specs)])
        self._catalog.announce()

    def _wish(self, desired: DesiredState) -> DesiredState:
        if self._mode == "explicit":
            # What another mode had loaded was never asked for.
            return desired if desired.mode == self._mode else DesiredState(self._mode, serving=desired.serving)
        unloaded = desired.unloaded if self._mode == "poll" else {}
        desired = dataclasses.replace(
            desired, mode=self._mode, available=list(self._specs), unloaded=unloaded, named=[]
        )
        return rollout.want(desired, self._specs)

    def _warn_of_a_rival(self) -> None:
        schedulers = self._catalog.view.schedulers
        differs = bool(schedulers) and schedulers[-1].repository != self._catalog.me.repository
        # Two that poll see each change at different times.
        if differs and not self._has_warned and not self._registrar.is_writer and self._mode != "poll":
            log.warning("a newer scheduler has announced a different repository, which counts while it runs")
        self._has_warned = differs
