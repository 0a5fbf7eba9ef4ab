"""The scheduler: makes the queues and the catalog match the repository, sweeps the queues, and routes sequences."""

import asyncio
from pathlib import Path

from nats.aio.msg import Msg

from ..runtime import jetstream, queues
from ..runtime.bus import retry
from ..runtime.clock import BrokerClock
from ..runtime.logs import log
from ..runtime.process import spawn
from ..runtime.queues import Storage
from ..runtime.role import Role
from ..runtime.settings import Settings
from ..schemas.messages import cancelled_reply
from ..schemas.names import split_subject
from ..schemas.sequences import has_sequences
from .repository import read_repository
from .sequences.service import Sequencer
from .sweeper import Sweeper


class Scheduler:
    def __init__(self, settings: Settings, repository: Path, storage: Storage, default_timeout: float) -> None:
        self._role = Role(settings, "scheduler")
        self._bus = self._role.bus
        self._storage = storage
        self._specs = read_repository(repository, default_timeout)
        self._clock = BrokerClock(self._bus)
        self._sweepers = {
            spec.name: Sweeper(self._role, self._clock, spec.name)
            for spec in self._specs
            if not has_sequences(spec.config)
        }
        self._sequencer = Sequencer(self._role)
        self._reconnected = asyncio.Event()

    async def run(self) -> None:
        await self._role.join()
        self._bus.on_reconnect.append(self._reconnected.set)
        await self._bus.subscribe(self._bus.names.every("cancel"), self._hear_cancel)
        await retry(self._declare, "create the queues")
        log.info("scheduler is ready", models=len(self._specs))
        async with asyncio.TaskGroup() as tasks:
            for sweeper in self._sweepers.values():
                tasks.create_task(sweeper.run())
            spawn(retry(self._retire_queues, "remove unused queues"))
            while True:
                await self._reconnected.wait()
                self._reconnected.clear()
                # The broker may have come back empty.
                await retry(self._declare, "create the queues")
                for sweeper in self._sweepers.values():
                    sweeper.wake()

    async def stop(self) -> None:
        self._sequencer.stop()
        await self._role.leave()

    async def _declare(self) -> None:
        for spec in self._specs:
            await queues.ensure_queue(self._bus, self._storage, spec)
        await self._role.catalog.store_models(self._storage, self._specs)
        await self._clock.measure()

    async def _retire_queues(self) -> None:
        """What is still queued for a model that has left the repository is told so."""
        for model in await queues.queued_models(self._bus) - {spec.name for spec in self._specs}:
            await Sweeper(self._role, self._clock, model).sweep_until_empty()
            await jetstream.find(self._bus, f"STREAM.DELETE.{self._bus.names.stream(model)}")
            log.info("removed the queue of a model that is not in the repository", model=model)

    def _hear_cancel(self, message: Msg) -> None:
        sweeper, reply = self._sweepers.get(split_subject(message.subject)[0]), cancelled_reply(message.data)
        if sweeper and reply:
            sweeper.cancel(reply)
